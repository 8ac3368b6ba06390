"""Tracks memory over one step, by kind."""

import threading
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Literal

from lightning_memopt.callbacks.report.gauges import PeakGauge, StateGauge
from lightning_memopt.device import device_of
from lightning_memopt.device.footprint import Footprint
from lightning_memopt.device.polling import Poller

Phase = Literal["forward", "backward", "update"]

_SHORTEST_INTERVAL = 0.001
_SAMPLES_PER_ELAPSED = 1000  # so a long step is sampled less and less often
_PLATEAU = 0.995  # of the highest total


@dataclass(frozen=True)
class Point:
    seconds: float
    phase: Phase
    block: str | None
    memory: Footprint
    stretch: int  # counts the marks before it

    @property
    def place(self) -> str:
        phase = "the update" if self.phase == "update" else f"the {self.phase} pass"
        return f"{phase} of {self.block}" if self.block else phase


def highest_of(points: Sequence[Point]) -> Point:
    """Returns the peak. On a CPU freed memory stays resident, so of a plateau it is where tensors take the most."""
    level = _PLATEAU * max(point.memory.total for point in points)
    return max((point for point in points if point.memory.total >= level), key=_in_tensors)


def other_of(points: Sequence[Point]) -> int:
    """Returns the most that the step needs beside the tensors that were seen."""
    return max(point.memory.total for point in points) - max(map(_in_tensors, points))


def _in_tensors(point: Point) -> int:
    return point.memory.total - point.memory.other


class Timeline:
    """Counts the state whenever the step calls `mark`, and samples the total from a thread in between.

    What is not state is either activations or other. A CPU's allocator keeps freed memory resident and hands it out
    again, so the total cannot tell them apart: a mark says what it knows of the activations, and what grows from there
    is taken for activations too, or during the update for the optimizer's.
    """

    def __init__(self, state: StateGauge, peak: PeakGauge) -> None:
        self.points: list[Point] = []
        self.phase: Phase = "forward"
        self.stretch = -1
        self._block: str | None = None
        self._state, self._peak = state, peak
        self._held = Footprint()  # at the latest mark
        self._samples: list[tuple[float, int]] = []  # since then
        self._lock = threading.Lock()
        peak.read()
        self._origin = time.perf_counter()
        self.mark("forward", exactly=0)
        self._poller = Poller("timeline", self._sample_between_marks)

    @property
    def activations(self) -> int:
        return self._held.activations

    def mark(self, phase: Phase, block: str | None = None, *, exactly: int | None = None, at_least: int = 0) -> None:
        """Begins a stretch of the step. `exactly` and `at_least` are bytes of activations."""
        device_of(self._peak.device).synchronize()
        with self._lock:
            self._sample()
            seconds, state = self._samples[-1][0], self._state.read()
            throughout = Footprint(*map(min, astuple(self._held), astuple(state)))
            for moment, total in self._samples if self.points else ():
                memory = self._between_marks(throughout, total)
                self.points.append(Point(moment, self.phase, self._block, memory, self.stretch))
            self._samples.clear()

            rest = max(device_of(self._peak.device).in_use() - state.total, 0)
            activations = min(max(rest - self._held.other, at_least) if exactly is None else exactly, rest)
            self._held = replace(state, activations=activations, other=rest - activations)
            self.phase, self._block, self.stretch = phase, block, self.stretch + 1
            self.points.append(Point(seconds, phase, block, self._held, self.stretch))
            self._origin = time.perf_counter() - seconds  # counting is no part of the step

    def stop(self) -> None:
        self._poller.close()
        self.mark(self.phase, self._block, exactly=0 if self.phase == "update" else None)

    def _between_marks(self, state: Footprint, total: int) -> Footprint:
        rest = max(total - state.total, 0)
        growth = max(rest - self._held.other, 0)
        if self.phase == "update":
            return replace(state, optimizer=state.optimizer + growth, other=rest - growth)
        return replace(state, activations=growth, other=rest - growth)

    def _sample_between_marks(self) -> float:
        with self._lock:
            self._sample()
        return max(_SHORTEST_INTERVAL, self._seconds() / _SAMPLES_PER_ELAPSED)

    def _sample(self) -> None:
        """Samples the total, and the high-water mark, which reveals a spike that fell between two samples."""
        before, after = self._peak.highest, self._peak.read()
        self._samples.append((self._seconds(), after if after > before else device_of(self._peak.device).in_use()))

    def _seconds(self) -> float:
        return time.perf_counter() - self._origin
