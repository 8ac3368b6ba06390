"""Runs PyTorch's CUDA build on a machine without a GPU. PyTorch calls `load` as it is imported."""

import ctypes
import logging
from pathlib import Path
from typing import NamedTuple

_LIBRARIES = Path(__file__).parent.parent / "nvidia/cu13/lib"
_runtime = ctypes.CDLL(str(_LIBRARIES / "libcudart.so.13"))


class Counters(NamedTuple):
    """What this process has asked of its devices. Subtract two to get what happened between them."""

    kernels: int
    syncs: int
    bytes_to_device: int
    bytes_to_host: int
    collectives: int
    collective_bytes: int
    device_mallocs: int
    pinned_bytes: int
    emulation_ns: int

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


def counters() -> Counters:
    return Counters(*(ctypes.c_int64 * len(Counters._fields)).in_dll(_runtime, "emulator_counters"))


def load() -> None:
    import torch
    from cuda_emulator import kernels

    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):  # PyTorch opens these by their bare names.
        ctypes.CDLL(str(_LIBRARIES / name))
    operators = ctypes.CDLL(str(_LIBRARIES / "liboperators.so"))
    operators.emulator_replace_kernels()
    kernels.register(operators)
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not found" not in record.msg)
    torch._C._set_cudnn_enabled(False)
    torch._C._set_sdp_use_cudnn(False)
