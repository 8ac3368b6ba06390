"""Warns of the phases of a run that pass the budget."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_memopt.device.footprint import size
from lightning_memopt.device.watch import Excess, MemoryWatch
from lightning_memopt.parallel.zero.interface import Job

_NOTABLY_HIGHER = 1.1


class Excesses:
    """Speaks of each cause once, unless it takes notably more, and not where a refusal says more."""

    def __init__(self, watch: MemoryWatch, job: Job, asked: str) -> None:
        self._watch, self._job, self._asked = watch, job, asked
        self._highest: dict[str, Excess] = {}
        self._times: Counter[str] = Counter()
        self._waiting: list[Excess] | None = []

    def enter(self, phase: str) -> Excess | None:
        """Begins a phase of the run. Returns how the last one has passed the budget, if it has."""
        if excess := self._watch.enter(phase):
            self._say(excess) if self._waiting is None else self._waiting.append(excess)
        return excess

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._watch.phase
        self.enter(name)
        yield
        self.enter(outer)

    def hold(self) -> None:
        """Keeps them back until it is known that the budget can be met."""
        self._waiting = self._waiting or []

    def discard(self) -> None:
        self._waiting = []

    def release(self) -> None:
        waiting, self._waiting = self._waiting, None
        for excess in waiting or ():
            self._say(excess)

    def lines(self) -> tuple[str, ...]:
        return tuple(map(self._worded, self._highest.values()))

    def _say(self, excess: Excess) -> None:
        cause = re.sub(r"\d+", "", excess.code or excess.phase)
        if cause not in self._highest or excess.peak > _NOTABLY_HIGHER * self._highest[cause].peak:
            self._highest[cause], self._times[cause] = excess, self._times[cause] + 1
            self._job.notices.say((cause, self._times[cause]), self._worded(excess))

    def _worded(self, excess: Excess) -> str:
        ranks = self._job.ranks
        whose = f"The memory of rank {ranks.rank}" if ranks.size > 1 else "Memory"
        code = f", while it ran {excess.code}" if excess.code else ""
        return f"{whose} peaked at {size(excess.peak)}, above {self._asked}, {excess.phase}{code}."
