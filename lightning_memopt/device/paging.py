"""Keeps the pages of mapped files from counting as the process's memory once they have been used."""

import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import storage_id, tensors_in
from lightning_memopt._native import page_out
from lightning_memopt.device.footprint import MIB

WINDOW = 16 * MIB
WINDOW_WITH_LATENCY = 64 * MIB  # with what an operator can map before the thread looks again

_POLL, _IDLE_POLL, _IDLE_AFTER = 0.002, 0.025, 10  # seconds
_READING = (Tensor.copy_, Tensor.clone, Tensor.to, Tensor.__deepcopy__)


class PagingOut(TorchFunctionMode):
    """Within this mode, a tensor of `mapped` gives up its pages after each copy that is made of it."""

    def __init__(self, mapped: Any) -> None:
        super().__init__()
        self._storages = {storage_id(each) for each in tensors_in(mapped) if type(each) is Tensor and each.is_cpu}

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in args if function in _READING else ():
            if type(tensor) is Tensor and (address := storage_id(tensor)) and address in self._storages:
                page_out(address, tensor.untyped_storage().nbytes())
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
        self._is_loading = False
        threading.Thread(target=_poll, args=(weakref.ref(self),), name="memopt-pages", daemon=True).start()

    def limit(self) -> None:
        level = self._mapped()
        self._lowest = min(self._lowest, level)
        if level > self._lowest + WINDOW:
            self.drop()

    def drop(self) -> None:
        self._drop_pages()
        if self._is_loading and self._mapped() > self._lowest + WINDOW // 2:
            _page_out_others_files()
        # Libraries' pages stay. So may a few that were mapped meanwhile, which must not raise the level for good.
        self._lowest, self._last_drop = min(self._mapped(), self._lowest + WINDOW // 4), time.monotonic()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Within this context the window also covers the files that others have mapped to read weights from."""
        was_loading, self._is_loading, self._last_drop = self._is_loading, True, time.monotonic()
        try:
            yield
        finally:
            self.drop()
            self._is_loading = was_loading

    @property
    def interval(self) -> float:
        return _POLL if time.monotonic() < self._last_drop + _IDLE_AFTER else _IDLE_POLL

    def _mapped(self) -> int:
        return int(os.pread(self._statistics, 128, 0).split()[2]) * mmap.PAGESIZE


def _poll(reference: weakref.ref[PageWindow]) -> None:
    while window := reference():
        window.limit()
        interval = window.interval
        del window
        time.sleep(interval)


def _page_out_others_files() -> None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, *_, path = line.split(maxsplit=5)
        if path.startswith(b"/") and access.endswith(b"p") and b".so" not in path and not path.startswith(b"/dev/"):
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if stop - start >= WINDOW:
                page_out(start, stop - start)
