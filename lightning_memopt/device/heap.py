"""Decides when glibc's heap returns the pages of freed tensors. Nothing else trims or configures it.

To keep them for the next step is faster, since a page fault costs ten times as much as a write.
"""

import ctypes
import functools
import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from lightning_memopt._compat.libc import ALWAYS_MAPPED, c_function
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.polling import Poller

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEPING = {_M_MMAP_MAX: 0, _M_MMAP_THRESHOLD: ALWAYS_MAPPED, _M_TRIM_THRESHOLD: -1}
_RETURNING = {_M_MMAP_MAX: 1 << 16, _M_TRIM_THRESHOLD: 2 * ALWAYS_MAPPED}  # where glibc's thresholds settle
_GROWTH = 32 * MIB  # between two trims
_LEAST_SLACK = 96 * MIB
_SLACK, _TIGHT_SLACK = 0.25, 0.1  # of what steps need


def trim() -> None:
    """glibc keeps freed tensors of up to 32 MiB resident, in the gaps between those that are alive."""
    if malloc_trim := c_function("malloc_trim"):
        malloc_trim(0)


@contextmanager
def trimming() -> Iterator[None]:
    """Trims at short intervals, for a long call into other people's code."""

    def check() -> float:
        trim()
        return 0.02

    with closing(Poller("heap", check)):
        yield
    trim()


def map_each_tensor() -> None:
    """From now on glibc maps each tensor of 1 MiB or more by itself, so that a limit on addresses sees it freed."""
    _configure(_RETURNING | {_M_MMAP_THRESHOLD: MIB})


def gives_huge_pages() -> bool:
    """Tells whether tensors get them unasked, as a setting of the kernel's, of glibc's or of PyTorch's may have it."""
    trim()
    probe, before = torch.empty(ALWAYS_MAPPED, dtype=torch.uint8, device="cpu"), HOST.in_use()
    probe.numpy()[:: ALWAYS_MAPPED // 4] = 1  # four pages
    return HOST.in_use() - before > 3 * MIB


def _configure(settings: dict[int, int]) -> None:
    for parameter, value in settings.items() if c_function("mallopt") else ():
        c_function("mallopt")(parameter, value)


@functools.cache
def _spare_children() -> None:
    os.register_at_fork(after_in_child=_make_ordinary)


def _make_ordinary() -> None:
    """Gives a forked process, such as a loader's worker, a heap that returns large blocks when they are freed.

    It inherits the wide gaps of its parent's heap, where such a block would stay resident. So they are filled with
    blocks that are never written, and take no memory.
    """
    _configure(_RETURNING)
    trim()
    if (malloc := c_function("malloc")) and (sbrk := c_function("sbrk")) and c_function("mallopt"):
        malloc.restype = sbrk.restype = ctypes.c_size_t
        end = sbrk(ctypes.c_ssize_t(0))
        while 0 < (block := malloc(ctypes.c_size_t(ALWAYS_MAPPED))) < end - ALWAYS_MAPPED:
            pass
        c_function("free")(ctypes.c_void_p(block))


class Heap:
    """Bounds the gaps that open between live tensors, during one run on a CPU.

    A step that returns freed memory as it goes shows what steps need. The first does so, and any other that passes
    that level by more than the slack.
    """

    def __init__(self, device: torch.device, processes: int, *, is_tight: bool) -> None:
        self._is_active = device_of(device).is_host
        self._processes, self._slack = processes, _TIGHT_SLACK if is_tight else _SLACK
        self._is_keeping = self._has_stepped = False
        self._is_measuring = True
        self._needed = self._after_trim = 0

    def begin_step(self, *, may_keep: bool) -> None:
        if not (self._has_stepped and self._is_active):
            self._has_stepped = True
        elif self._is_measuring or not may_keep:
            self._needed = max(self._needed or HOST.peak(), HOST.in_use())
            self._keep(may_keep and self._has_room())
        else:
            self.limit()

    def limit(self) -> None:
        """Call it wherever tensors may have been freed, such as between blocks."""
        if not self._is_active:
            return
        level = HOST.in_use()
        if self._is_measuring:
            self._needed = self._needed and max(self._needed, level)
        elif level > self._needed + max(_LEAST_SLACK, self._slack * self._needed):
            self._keep(False)
        if self._is_measuring and level > self._after_trim + _GROWTH:
            trim()
            self._after_trim = HOST.in_use()
        self._after_trim = min(self._after_trim, level)

    def close(self) -> None:
        self._keep(False)

    def _has_room(self) -> bool:
        is_configured = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
        spare = HOST.free() / self._processes + HOST.in_use() - self._needed
        return spare > self._needed / 2 and HOST.address_limit() == math.inf and not is_configured

    def _keep(self, is_keeping: bool) -> None:
        """Has glibc take all blocks from its heap and never shrink that, or go back to where its thresholds settle."""
        self._is_measuring, was_keeping, self._is_keeping = not is_keeping, self._is_keeping, is_keeping
        if is_keeping and not was_keeping:
            _spare_children()
            _configure(_KEEPING)
        elif was_keeping and not is_keeping:
            _configure(_RETURNING)
            trim()
