"""The device and the backend of every test. `MEMOPT_TEST_DEVICE=cuda` switches to CUDA and NCCL."""

import os

import torch
from lightning.pytorch.accelerators import CUDAAccelerator

DEVICE = os.environ.get("MEMOPT_TEST_DEVICE", "cpu")
BACKEND = {"cpu": "gloo", "cuda": "nccl"}[DEVICE]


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


def take_device(rank, size):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        compute_in_float32()
    if DEVICE == "cuda" and size > torch.cuda.device_count():
        # NCCL refuses two ranks of one host on one GPU. As two hosts they talk over the loopback interface.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")


def compute_in_float32():
    """The tests' tolerances are those of float32, and cuDNN would use TF32."""
    torch.backends.cudnn.allow_tf32 = False


def random_state():
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])])
