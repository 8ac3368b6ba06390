"""Requests to the C libraries under PyTorch. Where a function is absent, nothing happens."""

import ctypes
import errno
import functools
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_OMP_PAUSE_SOFT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_SLACK = 1 << 25
_MADV_HUGEPAGE, _MADV_PAGEOUT, _MADV_POPULATE_WRITE = 14, 21, 23
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_HUGE_PAGE = 1 << 21
_ALWAYS_MAPPED = 1 << 25  # glibc maps a block of this size anew each time


def dismiss_openmp_threads() -> None:
    """After a parallel operator PyTorch's threads spin for milliseconds. They come back with the next one."""
    if pause := _function("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


@contextmanager
def single_threaded() -> Iterator[None]:
    """For this thread's PyTorch operators. `torch.set_num_threads` would rebuild thread pools each time."""
    threads, limit = torch.get_num_threads(), _function("omp_set_num_threads") or (lambda _: None)
    limit(1)
    try:
        yield
    finally:
        limit(threads)


def on_huge_pages(tensor: Tensor) -> Tensor:
    """For a large host tensor that is not written yet. One page fault then does the work of 512."""
    is_large = type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _ALWAYS_MAPPED
    if is_large and (advise := _function("madvise")):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        advise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped), _MADV_HUGEPAGE)
    return tensor


def return_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MiB resident, in the gaps between those that are alive."""
    if trim := _function("malloc_trim"):
        trim(0)


def page_out(address: int, size: int) -> None:
    """Gives up the pages of a mapped file that have only been read, if the process owns the file or may write it."""
    if advise := _function("madvise"):
        start = address - address % mmap.PAGESIZE
        advise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def unmap_pages(start: int, size: int) -> None:
    """Gives up the pages of anyone's mapped file. What was written to a private mapping is lost."""
    if advise := _function("madvise"):
        advise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def make_writable(address: int, size: int) -> None:
    """Maps a file's pages for writing. Raises where touching them would end the process with a bus error."""
    start, advise = address - address % mmap.PAGESIZE, _function("madvise")
    has_failed = advise and advise(
        ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_POPULATE_WRITE
    )
    if has_failed and ctypes.get_errno() == errno.EFAULT:  # before Linux 5.14 it is EINVAL
        raise OSError(errno.EIO, "the disk is full, or has failed")


def map_privately(address: int, size: int, descriptor: int) -> None:
    """Turns a shared mapping of a file into one that copies on write."""
    if remap := _function("mmap"):
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        remap(ctypes.c_void_p(address), ctypes.c_size_t(size), access, kind, descriptor, ctypes.c_long(0))


def keep_no_freed_tensors() -> None:
    """From now on glibc maps each tensor of 1 MiB or more by itself, so that a limit on addresses sees it freed."""
    if configure := _function("mallopt"):
        configure(_M_MMAP_THRESHOLD, 1 << 20)


def keep_freed_memory(keeps: bool) -> None:
    """Has glibc take all blocks from its heap and never shrink that, or go back to where its own thresholds settle."""
    if configure := _function("mallopt"):
        configure(_M_MMAP_MAX, 0 if keeps else 1 << 16)
        configure(_M_MMAP_THRESHOLD, _ALWAYS_MAPPED)
        configure(_M_TRIM_THRESHOLD, -1 if keeps else 2 * _ALWAYS_MAPPED)
    if not keeps:
        return_freed_memory()


class HeapSlack:
    """Returns freed memory only when that would raise the process's peak by more than a little.

    Buffers that come and go leave gaps that glibc seldom fills again. Returning each at once would fault it in anew.
    """

    def __init__(self, *, is_active: bool) -> None:
        self._is_active = is_active and _function("malloc_trim") is not None
        self._most_in_use = 0

    def __call__(self) -> None:
        if self._is_active and _resident_bytes() > self._most_in_use + _SLACK:
            return_freed_memory()
            self._most_in_use = max(self._most_in_use, _resident_bytes())


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """The same at short intervals, for a long call into other people's code."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(0.02):
            return_freed_memory()
        return_freed_memory()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@functools.cache
def _function(name: str) -> Any:
    return getattr(ctypes.CDLL(None, use_errno=True), name, None) if sys.platform == "linux" else None
