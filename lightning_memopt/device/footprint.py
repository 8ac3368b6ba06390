"""Measures the memory that a device has and uses, and formats amounts of it."""

import functools
import math
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

MIB = 1 << 20

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes on one device by kind. `other` is all but tensors, plus the buffers of collectives."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __str__(self) -> str:
        largest_first = sorted(vars(self).items(), key=lambda item: -item[1])
        return ", ".join(f"{kind} {size(count)}" for kind, count in largest_first if count)


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.2f} GiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 10 * 2**20 else f"{count / 2**10:,.0f} KiB"


def in_use(device: torch.device) -> int:
    """Returns the allocated bytes on CUDA, and the process's resident bytes on a CPU."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else _process(os.getpid()).memory_info().rss


@functools.cache
def _process(pid: int) -> psutil.Process:
    """Making one takes longer than asking it."""
    return psutil.Process(pid)


def beyond_pytorch(device: torch.device) -> int:
    """Returns what a GPU holds outside PyTorch's allocator: contexts, libraries, ONNX Runtime and other processes."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def peak_in_use(device: torch.device) -> int:
    """Returns the most bytes in use since the process started, or since someone reset the count."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    found = re.search(r"VmHWM:\s*(\d+)", _STATUS.read_text()) if _STATUS.exists() else None
    return 1024 * int(found[1]) if found else in_use(device)


def resident_bytes(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Returns the bytes of the tensors' storages on `device`, having made them resident.

    Weights that `from_pretrained` maps from a file are not resident until each page is read.
    """
    plain = (tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided)
    storages = [tensor.untyped_storage() for tensor in plain if tensor.device.type == device.type]
    for storage in storages if device.type == "cpu" else ():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[:: mmap.PAGESIZE].sum()
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def capacity(device: torch.device) -> int:
    """Returns the bytes of a GPU's memory, or of the machine's unless the container or the job has a lower limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return min([psutil.virtual_memory().total, *cgroup_limits()])


def address_limit() -> float:
    """Returns the lowest limit that the kernel sets on this process's addresses, as `ulimit -v` and `-d` do."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return math.inf
    limits = [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min((limit for limit in limits if limit != psutil.RLIM_INFINITY), default=math.inf)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - in_use(device)
    return min(psutil.virtual_memory().available, capacity(device) - in_use(device))


def cgroup_limits(root: Path = _CGROUPS, membership: Path = _OWN_CGROUPS) -> Iterator[int]:
    """Yields the memory limits of this process's cgroup and of those above it, under cgroup v1 or v2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
        for folder in (path := Path(group.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                yield int((mount / folder / name).read_text())
