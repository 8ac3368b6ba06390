"""Makes the files that tensors are mapped from. They have no names, so they go even with a killed process."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from lightning_memopt.device.footprint import MIB


class Mapping(mmap.mmap):
    owner: object  # lives for as long as any tensor on it


class ScratchFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        self.descriptor = file.fileno()

    def write(self, start: int, dense: Tensor, after_each_part: Callable[[], object] = bool) -> None:
        """Unlike a copy into a mapping, this reads and maps no page of the file."""
        # `Tensor.numpy` would forbid resizing its storage from then on, which FSDP2 does.
        rest = memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        while rest:
            count = os.pwrite(self.descriptor, rest[: 8 * MIB], start)
            rest, start = rest[count:], start + count
            after_each_part()

    def map(self, start: int, size: int, *, is_shared: bool) -> Mapping:
        """Unless it `is_shared`, what is written to the mapping does not reach the file."""
        return Mapping(self.descriptor, size, access=mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_COPY, offset=start)


def in_pages(count: int) -> int:
    return count + -count % mmap.PAGESIZE
