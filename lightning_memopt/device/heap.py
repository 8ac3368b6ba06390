"""Has glibc keep freed tensors' pages for the next step, since a page fault costs ten times as much as a write."""

import math
import os

from lightning_memopt._native import keep_freed_memory, return_freed_memory
from lightning_memopt.device import HOST
from lightning_memopt.device.footprint import MIB

_GROWTH = 32 * MIB  # between two trims
_LEAST_SLACK = 96 * MIB
_SLACK, _FRUGAL_SLACK = 0.25, 0.1  # of what steps need


class Heap:
    """Bounds the gaps that open between live tensors.

    A step that returns freed memory as it goes shows what steps need. The first does so, and any other that passes
    that level by more than the slack.
    """

    def __init__(self, processes: int, *, is_frugal: bool) -> None:
        self._processes, self._slack = processes, _FRUGAL_SLACK if is_frugal else _SLACK
        self._is_keeping = self._has_stepped = False
        self._is_measuring = True
        self._needed = self._after_trim = 0

    def begin_step(self, *, may_keep: bool) -> None:
        if not self._has_stepped:
            self._has_stepped = True
        elif self._is_measuring or not may_keep:
            self._needed = max(self._needed or HOST.peak(), HOST.in_use())
            self._keep(may_keep and self._has_room())
        else:
            self.limit()

    def limit(self) -> None:
        """Call it wherever tensors may have been freed, such as between blocks."""
        level = HOST.in_use()
        if self._is_measuring:
            self._needed = self._needed and max(self._needed, level)
        elif level > self._needed + max(_LEAST_SLACK, self._slack * self._needed):
            self._keep(False)
        if self._is_measuring and level > self._after_trim + _GROWTH:
            return_freed_memory()
            self._after_trim = HOST.in_use()
        self._after_trim = min(self._after_trim, level)

    def close(self) -> None:
        self._keep(False)

    def _has_room(self) -> bool:
        is_configured = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
        spare = HOST.free() / self._processes + HOST.in_use() - self._needed
        return spare > self._needed / 2 and HOST.address_limit() == math.inf and not is_configured

    def _keep(self, is_keeping: bool) -> None:
        self._is_measuring = not is_keeping
        if is_keeping != self._is_keeping:
            self._is_keeping = is_keeping
            keep_freed_memory(is_keeping)
