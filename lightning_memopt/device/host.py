"""The CPU, whose memory is the process's resident memory."""

import functools
import math
import mmap
import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import product
from pathlib import Path

import psutil
import torch
from torch import Tensor

from lightning_memopt.device.base import Device
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.tiers import Files, Tier

_CGROUPS = Path("/sys/fs/cgroup")
_OWN = Path("/proc/self")
_RESERVE = 32 * MIB


class Host(Device):
    is_host = True
    is_asynchronous = uses_atomics = False
    update_chunk_bytes = 4 * MIB

    def name(self) -> str:
        return _found(r"model name\s*: (.*)", Path("/proc/cpuinfo")) or platform.machine()

    def capacity(self) -> int:
        """Returns the machine's memory, unless the container or the job has a lower limit."""
        return min([psutil.virtual_memory().total, *(limit for _, limit in cgroup_limits())])

    def in_use(self) -> int:
        return _process(os.getpid()).memory_info().rss

    def free(self) -> int:
        """In a container or a job, the other ranks and the loaders' workers take from the same limit."""
        memory = psutil.virtual_memory()
        limited = [(folder, limit) for folder, limit in cgroup_limits() if limit < memory.total]
        return min([memory.available, *(limit - (cgroup_usage(folder) or self.in_use()) for folder, limit in limited)])

    def peak(self) -> int:
        found = _found(r"VmHWM:\s*(\d+)", _OWN / "status")
        return 1024 * int(found) if found else self.in_use()

    def reset_peak(self) -> bool:
        with suppress(OSError):  # some sandboxes have no such file
            (_OWN / "clear_refs").write_text("5")
            return True
        return False

    def uncounted(self) -> int:
        return 0

    def resident_bytes(self, tensors: Iterable[Tensor]) -> int:
        """Makes them resident first: weights that `from_pretrained` maps from a file are not until they are read."""
        tensors = list(tensors)
        for storage in (each for each in self._storages(tensors) if each.nbytes() >= MIB // 16):
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[:: mmap.PAGESIZE].sum()
        return super().resident_bytes(tensors)

    def address_limit(self) -> float:
        """Returns the lowest limit that the kernel sets on this process's addresses, as `ulimit -v` and `-d` do."""
        if not hasattr(psutil, "RLIMIT_AS"):
            return math.inf
        limits = [_process(os.getpid()).rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
        return min((limit for limit in limits if limit != psutil.RLIM_INFINITY), default=math.inf)

    def may_lack_addresses(self, size: int) -> bool:
        """Tells whether such a limit could refuse `size` more bytes."""
        limit = self.address_limit()
        return limit < math.inf and limit < _process(os.getpid()).memory_info().vms + size

    def reserve_addresses(self) -> AbstractContextManager[object]:
        """Under such a limit a failed step holds all addresses, and Python needs some to recover."""
        if self.address_limit() < math.inf:
            with suppress(OSError), mmap.mmap(-1, _RESERVE, mmap.MAP_PRIVATE):  # as many must be left for the step
                return mmap.mmap(-1, _RESERVE, mmap.MAP_PRIVATE)
        return nullcontext()

    def tier_below(self, folder: Path | None) -> Tier | None:
        return Files(folder) if folder else None

    def has_bfloat16(self, *, natively: bool) -> bool:
        """Few CPUs have the instructions, and none is asked."""
        return not natively

    def make_current(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    @property
    def generator(self) -> torch.Generator:
        return torch.default_generator


def cgroup_limits(root: Path = _CGROUPS, membership: Path = _OWN / "cgroup") -> Iterator[tuple[Path, int]]:
    """Yields the folders and the memory limits of this process's cgroup and of those above it, under v1 or v2.

    Above `memory.high` nothing is killed, but the kernel throttles the group.
    """
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, names = (root / "memory", ["limit_in_bytes"]) if controllers else (root, ["max", "high"])
        for folder, name in product((path := Path(group.lstrip("/")), *path.parents), names):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                yield mount / folder, int((mount / folder / f"memory.{name}").read_text())


def cgroup_usage(folder: Path) -> int | None:
    """Returns what the group's processes hold, without the cache of files, which gives way."""
    with suppress(OSError, KeyError, ValueError):
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(
            int(counts[key]) for key in (("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem"))
        )
    return None


def _found(pattern: str, path: Path) -> str | None:
    match = re.search(pattern, path.read_text()) if path.exists() else None
    return match[1] if match else None


@functools.cache
def _process(pid: int) -> psutil.Process:
    """Making one takes longer than asking it."""
    return psutil.Process(pid)
