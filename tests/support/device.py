"""The device and the backend of every test. `MEMOPT_TEST_DEVICE=cuda` switches to CUDA and NCCL."""

import functools
import importlib.util
import os

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from lightning_memopt.loss import head

DEVICE = os.environ.get("MEMOPT_TEST_DEVICE", "cpu")
BACKEND = {"cpu": "gloo", "cuda": "nccl"}[DEVICE]
AMPLE = {"cpu": "20GiB", "cuda": "3GiB"}[DEVICE]  # as a budget
IS_EMULATED = DEVICE == "cuda" and importlib.util.find_spec("cuda_emulator") is not None

DEFAULT_CHUNK = head._ACCELERATOR_CHUNK

needs_two_devices = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two GPUs")


class SharedGPUs(CUDAAccelerator):
    """Deals any number of ranks out to the GPUs that there are."""

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("cuda", rank % torch.cuda.device_count()) for rank in range(devices)]


def accelerator():
    return SharedGPUs() if DEVICE == "cuda" else "cpu"


def take_device(rank=0, size=1):
    if DEVICE == "cpu":
        return
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.backends.cudnn.allow_tf32 = False  # the tests' tolerances are those of float32
    head._ACCELERATOR_CHUNK = head._SMALLEST_CHUNK  # so that tiny models have several chunks of logits
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks of one host on one GPU. As two hosts they talk over the loopback interface.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")


@functools.cache
def _why_not(engine):
    cause = "the emulator cannot run it" if IS_EMULATED else "it is not installed"
    if engine == "ort":
        import onnxruntime

        is_there = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        return None if is_there and not IS_EMULATED else f"needs ONNX Runtime's CUDA provider, and {cause}"
    is_there = importlib.util.find_spec("triton")
    return None if is_there and not IS_EMULATED else f"needs Triton for Inductor, and {cause}"


def require_engine(engine):
    if DEVICE == "cuda" and engine in ("ort", "inductor") and (reason := _why_not(engine)):
        pytest.skip(reason)


def random_state():
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])])
