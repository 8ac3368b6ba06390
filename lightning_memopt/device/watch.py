"""Watches a process's memory under a budget: returns what was freed, and notes where the budget was passed."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path
from types import FrameType

import torch

from lightning_memopt._compat.python import frame_of_thread
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.device import HOST, Accelerator, device_of, heap
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.polling import Poller

_TRAINERS = {"lightning", "lightning_fabric", "lightning_memopt", "lightning_utilities", "pytorch_lightning"}
_NOT_THE_USERS = _TRAINERS | sys.stdlib_module_names | {"deepspeed", "hydra", "omegaconf", "torch"}

_FILL_RATE = 3000 * MIB  # a second, which one thread's page faults do not reach
_HUGE_PAGE_FILL_RATE = 20_000 * MIB
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.001, 0.1
_LATENCY = 0.008  # until the thread has a core and the interpreter's lock
_MOST_THREADS = 8  # more do not fault pages in any faster
_WORTH_RETURNING = 2 * MIB
_HIGHER = 1.25
_ADDRESSES_PER_BYTE = 2
_SEGMENT = 20 * MIB  # which the allocator reserves at once for a tensor of over 1 MiB
_LARGEST_CONTEXT = 1024 * MIB


@dataclass(frozen=True)
class Excess:
    peak: int
    phase: str
    code: str | None  # the user's function that was running, if it was seen


class MemoryWatch:
    """Is a CPU's. A thread returns freed memory near the budget. Further below, it is left for the next step."""

    def __init__(self, device: torch.device, budget: int, release_caches: Callable[[], None]) -> None:
        self.device, self.budget, self._memory = device, budget, device_of(device)
        self.fullest = 0  # the most that was in use with nothing left to return. Its reader resets it
        self._peak = 0
        self.phase = "during set-up"
        self._release_caches = release_caches
        is_fast = self._memory.is_host and heap.gives_huge_pages()
        self._rate = (_HUGE_PAGE_FILL_RATE if is_fast else _FILL_RATE) * min(torch.get_num_threads(), _MOST_THREADS)
        self._ceiling = budget - int(_LATENCY * self._rate)
        self._mark = self._high_water_mark()  # when last read. An earlier peak is not this run's
        self._seen = self._recent = 0  # the highest levels in this phase, and since `take_peak`
        self._code: str | None = None
        self._usual: float = budget
        self._poller: Poller | None = None
        self._after_trim = 0

    @property
    def overhead(self) -> int:
        """Is what counts against the budget although the device's `in_use` leaves it out."""
        return 0

    def level(self) -> int:
        return self._memory.in_use() + self.overhead

    def settled(self) -> int:
        """Returns the bytes in use, once what was freed has been returned."""
        heap.trim()
        if self.level() > self._ceiling:
            self._release_caches()
            heap.trim()
        self.fullest = max(self.fullest, level := self.level())
        return level

    def has_room(self, needed: int) -> bool:
        return self.level() + needed <= self.budget or self.settled() + needed <= self.budget

    def make_room(self, needed: int) -> None:
        """Does now what the thread would do on the way to so many more bytes."""
        if self.level() + needed > self._ceiling:
            self.settled()

    def enter(self, phase: str) -> Excess | None:
        """Begins a phase of the run. Returns how the one that ends has passed the budget, if it has."""
        self._read_mark()
        peak, self._peak = self._seen, max(self._peak, self._seen)
        excess = Excess(peak, self.phase, self._code) if peak > self._usual else None
        self.phase, self._seen, self._code = phase, 0, None
        # What an earlier phase has left above the budget is not this one's doing.
        stays = peak > self.budget and self.settled() > self.budget
        self._usual = max(peak, self._usual) * _HIGHER if stays and excess else self._usual if stays else self.budget
        return excess

    def peak(self) -> int:
        """Returns this run's."""
        self._read_mark()
        return max(self._peak, self._seen)

    def take_peak(self) -> tuple[int, int]:
        """Returns the most in use since the last call and what is now, without the overhead, while `measuring`."""
        self._read_mark()
        level = self._return_freed(self.level())
        peak, self._recent = max(self._recent, level), level
        return peak, level

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Within this context no freed memory is kept, so that the level is what is really needed."""
        with attributes(self, _ceiling=0):
            self._after_trim = self.settled()
            if self._poller:
                self._poller.wake()
            self.take_peak()
            yield

    def enforcing(self) -> AbstractContextManager[object]:
        """Surrounds work that has been planned for."""
        return nullcontext()

    @contextmanager
    def running(self) -> Iterator[None]:
        if HOST.address_limit() < _ADDRESSES_PER_BYTE * self.budget:  # which also counts what the heap has returned
            heap.map_each_tensor()
        self._poller = Poller("memory", partial(self._check, threading.get_ident()))
        with closing(self._poller):
            yield

    def _high_water_mark(self) -> int:
        return self._memory.peak()

    def _read_mark(self) -> None:
        """The mark is the process's, and others read it too, so it is never reset."""
        earlier, self._mark = self._mark, self._high_water_mark()
        if self._mark != earlier:
            self._seen, self._recent = max(self._seen, self._mark), max(self._recent, self._mark)

    def _return_freed(self, level: int) -> int:
        self._seen, self._recent = max(self._seen, level), max(self._recent, level)
        if level > max(self._ceiling, self._after_trim + _WORTH_RETURNING):
            level = self._after_trim = self.settled()
        self._after_trim = min(self._after_trim, level)
        return level

    def _check(self, main_thread: int) -> float:
        if (level := self.level()) > max(self.budget, self._seen):
            self._code = _users_code(frame_of_thread(main_thread))
        return min(max((self._ceiling - self._return_freed(level)) / self._rate, _SHORTEST_SLEEP), _LONGEST_SLEEP)


class GpuWatch(MemoryWatch):
    """Counts what the process takes of the card. Its level is the tensors, the allocator's gaps and all outside it."""

    _memory: Accelerator

    def __init__(self, device: torch.device, budget: int, release_caches: Callable[[], None]) -> None:
        card = Accelerator(device)
        # CUDA does not tell whose memory it is. What was taken before the run, beyond a context, is another process's.
        self._others = max(card.uncounted() - _LARGEST_CONTEXT, 0)
        self._outside, self._gaps, self._most = card.uncounted() - self._others, 0, (0, 0)
        room = min(card.capacity() - self._others, card.allocator_limit() + self._outside)
        super().__init__(device, min(budget, room), release_caches)

    @property
    def overhead(self) -> int:
        return self._outside + self._gaps + _SEGMENT

    def settled(self) -> int:
        self.fullest = max(self.fullest, level := self.level())
        return level

    def enter(self, phase: str) -> Excess | None:
        excess = super().enter(phase)
        if self._mark > self.budget:  # it would hide the next excess
            self._memory.empty_cache()
            self._take_peaks()
        return excess

    def take_peak(self) -> tuple[int, int]:
        self._read_mark()
        self._memory.empty_cache()
        allocated, reserved = self._take_peaks()
        self._seen = max(self._seen, reserved + self._outside)
        self._most = max(self._most[0], allocated), max(self._most[1], reserved)
        return allocated, self._memory.in_use()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Libraries and NCCL take their memory at their first use, which shows only afterwards."""
        before = self._memory.uncounted()
        self.take_peak()
        self._most = 0, 0
        try:
            yield
        finally:
            self._outside = max(self._outside + self._memory.uncounted() - before, 0)
            self._gaps, self._mark = max(self._gaps, self._most[1] - self._most[0]), self._high_water_mark()

    def enforcing(self) -> AbstractContextManager[object]:
        return self._memory.limited_to(self.budget - self._outside)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._memory.empty_cache()
        self._take_peaks()
        yield

    def _high_water_mark(self) -> int:
        return self._memory.reserved_peak() + self._outside

    def _take_peaks(self) -> tuple[int, int]:
        peaks, self._mark = self._memory.take_peaks(), self._high_water_mark()
        return peaks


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
