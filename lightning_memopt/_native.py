"""Requests to the C libraries under PyTorch. Where a function is absent, nothing happens."""

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_OMP_PAUSE_SOFT = 1


def dismiss_openmp_threads() -> None:
    """After a parallel operator PyTorch's threads spin for milliseconds. They come back with the next one."""
    if pause := _function("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


def return_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MiB resident, in the gaps between those that are alive."""
    if trim := _function("malloc_trim"):
        trim(0)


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
