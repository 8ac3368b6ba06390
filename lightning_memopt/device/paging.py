"""Keeps the pages of mapped files from counting as the process's memory once they have been used."""

import mmap
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.libc import page_out, unmap_pages
from lightning_memopt._compat.torch import storage_id, tensors_in
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.polling import Poller

WINDOW = 16 * MIB
WINDOW_WITH_LATENCY = 64 * MIB  # with what an operator can map before the thread looks again

_POLL, _IDLE_POLL, _IDLE_AFTER = 0.002, 0.025, 10  # seconds
_PRIVATE_FILE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) ..-p \S+ \S+ \d+ +(/(?!dev/).*)\n((?:[A-Z].*\n)*)", re.MULTILINE)
_WRITTEN = re.compile(rb"^(Anonymous|Swap): +[1-9]", re.MULTILINE)
_READING = (Tensor.copy_, Tensor.clone, Tensor.to, Tensor.__deepcopy__)


class PagingOut(TorchFunctionMode):
    """Within this mode, a tensor of `mapped` gives up its pages after each copy that is made of it."""

    def __init__(self, mapped: Any) -> None:
        super().__init__()
        self._storages = {storage_id(each) for each in tensors_in(mapped) if type(each) is Tensor and each.is_cpu}
        self._level = _mapped_bytes()

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in args if function in _READING else ():
            if type(tensor) is Tensor and (address := storage_id(tensor)) and address in self._storages:
                page_out(address, tensor.untyped_storage().nbytes())
                if _mapped_bytes() > self._level + WINDOW:
                    _unmap_unwritten_files()
                    self._level = _mapped_bytes()
        return result


class PageWindow:
    """Has pages dropped whenever the process has mapped another window of them.

    Our own code asks as it goes. A thread asks for all other code, such as a callback, a save or one large operator.
    """

    def __init__(self, drop_pages: Callable[[], None]) -> None:
        self._drop_pages = drop_pages
        self._statistics = os.open("/proc/self/statm", os.O_RDONLY)
        weakref.finalize(self, os.close, self._statistics).atexit = False
        self._lowest, self._last_drop = self._mapped(), time.monotonic()
        self._loader: int | None = None  # the thread that reads others' files
        self._is_loader_due = False
        Poller("pages", partial(_check, weakref.ref(self)))

    def limit(self) -> None:
        level = self._mapped()
        self._lowest = min(self._lowest, level)
        if level > self._lowest + WINDOW or (self._is_loader_due and self._loader == threading.get_ident()):
            self.drop()

    def drop(self) -> None:
        self._drop_pages()
        if self._loader and self._is_over_half_full():
            for start, size, _ in _private_files("maps"):
                page_out(start, size)
            self._is_loader_due |= self._is_over_half_full()
        if self._is_loader_due and self._loader == threading.get_ident():
            self._is_loader_due = False
            _unmap_unwritten_files()
        # Libraries' pages stay. So may a few that were mapped meanwhile, which must not raise the level for good.
        self._lowest, self._last_drop = min(self._mapped(), self._lowest + WINDOW // 4), time.monotonic()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Within this context the window also covers the files that others have mapped to read weights from."""
        outer, self._loader, self._last_drop = self._loader, threading.get_ident(), time.monotonic()
        try:
            yield
        finally:
            self.drop()
            self._loader = outer

    @property
    def interval(self) -> float:
        return _POLL if time.monotonic() < self._last_drop + _IDLE_AFTER else _IDLE_POLL

    def _is_over_half_full(self) -> bool:
        return self._mapped() > self._lowest + WINDOW // 2

    def _mapped(self) -> int:
        return int(os.pread(self._statistics, 128, 0).split()[2]) * mmap.PAGESIZE


def _check(reference: weakref.ref[PageWindow]) -> float | None:
    if window := reference():
        window.limit()
    return window.interval if window else None


def _mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[2]) * mmap.PAGESIZE


def _unmap_unwritten_files() -> None:
    """Is for the files that `page_out` cannot serve, such as a colleague's checkpoint or a shared cache of models.

    Only the thread that uses them may call it, or a write could come between the look and the loss of its page.
    """
    for start, size, details in _private_files("smaps"):
        if not _WRITTEN.search(details):
            unmap_pages(start, size)


def _private_files(table: str) -> Iterator[tuple[int, int, bytes]]:
    """Yields the start, the size and the details of each large private mapping of a file that is no library."""
    for start, stop, path, details in _PRIVATE_FILE.findall(Path("/proc/self", table).read_bytes()):
        if (size := int(stop, 16) - int(start, 16)) >= WINDOW and b".so" not in path:
            yield int(start, 16), size, details
