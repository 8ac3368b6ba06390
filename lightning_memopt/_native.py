"""Requests to the C libraries under PyTorch. Where a function is absent, nothing happens."""

import ctypes
import functools
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_OMP_PAUSE_SOFT = 1
_NEW_PAGES = 1 << 13  # 32 MiB
_NEW_PAGES_AT_CEILING = 1 << 10
_SLACK = 1 << 25
_MADV_HUGEPAGE = 14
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


class HeapLimiter:
    """Returns freed memory whenever the process has touched enough new pages. A heap that only reuses is left alone.

    With a `ceiling` it waits until resident memory is above that, and then acts on fewer pages. If that was not
    enough, it calls `last_resort`.
    """

    def __init__(self, *, is_active: bool, last_resort: Callable[[], None] | None) -> None:
        self.is_active = is_active and _function("malloc_trim") is not None
        self.ceiling: int | None = None
        self._last_resort = last_resort
        self._faults = 0

    def __call__(self, *_: Any) -> None:
        new_pages = _NEW_PAGES if self.ceiling is None else _NEW_PAGES_AT_CEILING
        is_due = self.is_active and (faults := _page_faults()) > self._faults + new_pages
        if is_due and (self.ceiling is None or _resident_bytes() > self.ceiling):
            return_freed_memory()
            self._faults = faults
            if self.ceiling and self._last_resort and _resident_bytes() > self.ceiling:
                self._last_resort()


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


def _page_faults() -> int:
    import resource  # not on every platform

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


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
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
