"""Requests to the C libraries under PyTorch. Where a function is absent, nothing happens."""

import ctypes
import errno
import functools
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_OMP_PAUSE_SOFT = 1
_MADV_HUGEPAGE, _MADV_PAGEOUT, _MADV_POPULATE_WRITE = 14, 21, 23
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_HUGE_PAGE = 1 << 21
ALWAYS_MAPPED = 1 << 25  # glibc maps a block of this size anew each time


def dismiss_openmp_threads() -> None:
    """After a parallel operator PyTorch's threads spin for milliseconds. They come back with the next one."""
    if pause := c_function("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


@contextmanager
def single_threaded() -> Iterator[None]:
    """For this thread's PyTorch operators. `torch.set_num_threads` would rebuild thread pools each time."""
    threads, limit = torch.get_num_threads(), c_function("omp_set_num_threads") or (lambda _: None)
    limit(1)
    try:
        yield
    finally:
        limit(threads)


def on_huge_pages(tensor: Tensor, make_room: Callable[[int], object]) -> Tensor:
    """For a large host tensor that is not written yet. One page fault then does the work of 512.

    It fills faster than a budget's thread can return freed memory, so `make_room` gets its bytes beforehand.
    """
    is_large = type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= ALWAYS_MAPPED
    if is_large and (advise := c_function("madvise")):
        make_room(tensor.nbytes)
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        advise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped), _MADV_HUGEPAGE)
    return tensor


def page_out(address: int, size: int) -> None:
    """Gives up the pages of a mapped file that have only been read, if the process owns the file or may write it."""
    if advise := c_function("madvise"):
        start = address - address % mmap.PAGESIZE
        advise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def unmap_pages(start: int, size: int) -> None:
    """Gives up the pages of anyone's mapped file. What was written to a private mapping is lost."""
    if advise := c_function("madvise"):
        advise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def make_writable(address: int, size: int) -> None:
    """Maps a file's pages for writing. Raises where touching them would end the process with a bus error."""
    start, advise = address - address % mmap.PAGESIZE, c_function("madvise")
    has_failed = advise and advise(
        ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_POPULATE_WRITE
    )
    if has_failed and ctypes.get_errno() == errno.EFAULT:  # before Linux 5.14 it is EINVAL
        raise OSError(errno.EIO, "the disk is full, or has failed")


def map_privately(address: int, size: int, descriptor: int) -> None:
    """Turns a shared mapping of a file into one that copies on write."""
    if remap := c_function("mmap"):
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        remap(ctypes.c_void_p(address), ctypes.c_size_t(size), access, kind, descriptor, ctypes.c_long(0))


@functools.cache
def c_function(name: str) -> Any:
    return getattr(ctypes.CDLL(None, use_errno=True), name, None) if sys.platform == "linux" else None
