"""Watches a process's memory under a budget: returns what was freed, and notes where the budget was passed."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path
from types import FrameType

import torch

from lightning_memopt._compat.python import frame_of_thread
from lightning_memopt.device import HOST, device_of, heap
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.polling import Poller

_TRAINERS = {"lightning", "lightning_fabric", "lightning_memopt", "lightning_utilities", "pytorch_lightning"}
_NOT_THE_USERS = _TRAINERS | sys.stdlib_module_names | {"deepspeed", "hydra", "omegaconf", "torch"}

_FILL_RATE = 3000 * MIB  # a second, which one thread's page faults do not reach
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.001, 0.1
_LATENCY = 0.008  # until the thread has a core and the interpreter's lock
_MOST_THREADS = 8  # more do not fault pages in any faster
_WORTH_RETURNING = 2 * MIB
_HIGHER = 1.25
_ADDRESSES_PER_BYTE = 2


@dataclass(frozen=True)
class Excess:
    peak: int
    phase: str
    code: str | None  # the user's function that was running, if it was seen


class MemoryWatch:
    """On a CPU a thread returns freed memory near the budget. Further below, it is left for the next step to reuse."""

    def __init__(self, device: torch.device, budget: int, release_caches: Callable[[], None]) -> None:
        self.device, self.budget, self._memory = device, budget, device_of(device)
        self.fullest = 0  # the most that was in use with nothing left to return. Its reader resets it
        self._release_caches = release_caches
        self._rate = _FILL_RATE * min(torch.get_num_threads(), _MOST_THREADS)
        self._ceiling = budget - int(_LATENCY * self._rate)
        self.phase = "before this run began, as while the model was built"
        self._mark = self._seen = 0  # the kernel's or the allocator's peak when last read, and the thread's since then
        self._code: str | None = None
        self._usual: float = budget
        self._poller: Poller | None = None
        self._after_trim = 0

    def level(self) -> int:
        return self._memory.in_use()

    def settled(self) -> int:
        """Returns the bytes in use, once what was freed has been returned."""
        if self._memory.is_host:
            heap.trim()
            if self._memory.in_use() > self._ceiling:
                self._release_caches()
                heap.trim()
        self.fullest = max(self.fullest, level := self._memory.in_use())
        return level

    def has_room(self, needed: int) -> bool:
        return self._memory.in_use() + needed <= self.budget or self.settled() + needed <= self.budget

    def enter(self, phase: str) -> Excess | None:
        """Begins a phase of the run. Returns how the one that ends has passed the budget, if it has."""
        # The mark is the process's, and others read it too, so it is never reset.
        earlier, self._mark = self._mark, self._memory.peak()
        peak = max(self._mark if self._mark != earlier else 0, self._seen)
        excess = Excess(peak, self.phase, self._code) if peak > self._usual else None
        self.phase, self._seen, self._code = phase, 0, None
        # What an earlier phase has left above the budget is not this one's doing.
        stays = peak > self.budget and self.settled() > self.budget
        self._usual = max(peak, self._usual) * _HIGHER if stays and excess else self._usual if stays else self.budget
        return excess

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Within this context no freed memory is kept, so that `fullest` becomes what is really needed."""
        ceiling, self._ceiling = self._ceiling, 0
        mark, self.fullest = self._memory.peak(), 0
        if self._poller:
            self._poller.wake()
        try:
            yield
        finally:
            self.settled()
            self._ceiling = ceiling
            if (peak := self._memory.peak()) > mark or not self._memory.is_host:
                self.fullest = max(self.fullest, peak)

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._memory.is_host:  # PyTorch's allocator counts only what is alive
            yield
            return
        if HOST.address_limit() < _ADDRESSES_PER_BYTE * self.budget:  # which also counts what the heap has returned
            heap.map_each_tensor()
        self._poller = Poller("memory", partial(self._check, threading.get_ident()))
        with closing(self._poller):
            yield

    def _check(self, main_thread: int) -> float:
        level, ceiling = self._memory.in_use(), self._ceiling
        if level > max(self.budget, self._seen):
            self._seen, self._code = level, _users_code(frame_of_thread(main_thread))
        if level > max(ceiling, self._after_trim + _WORTH_RETURNING):
            level = self._after_trim = self.settled()
        self._after_trim = min(self._after_trim, level)
        return min(max((ceiling - level) / self._rate, _SHORTEST_SLEEP), _LONGEST_SLEEP)


def _users_code(frame: FrameType | None) -> str | None:
    """Names the function of the user's or a recipe's that the Trainer has called, and the innermost one below that."""
    stack = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        stack.append((module if module.startswith("lightning_memopt.recipes.") else module.partition(".")[0], frame))
        # Above the command lie Hydra's launchers and sweepers.
        frame = None if module.startswith("lightning_memopt.cli.") else frame.f_back
    called = dropwhile(lambda item: item[0] not in _TRAINERS, reversed(stack))
    own = [frame for package, frame in called if package not in _NOT_THE_USERS]
    names = [
        f"`{each.f_code.co_qualname.rpartition('>.')[2]}` ({Path(inspect.getfile(each)).name}:{each.f_lineno})"
        for each in dict.fromkeys(own[:1] + own[-1:])
    ]
    return ", down in ".join(names) or None
