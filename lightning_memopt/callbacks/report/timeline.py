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


@dataclass(frozen=True)
class Point:
    seconds: float
    phase: Phase
    block: str | None
    memory: Footprint

    @property
    def place(self) -> str:
        phase = "the update" if self.phase == "update" else f"the {self.phase} pass"
        return f"{phase} of {self.block}" if self.block else phase


def highest_of(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.memory.total)


def peak_by_kind(points: Sequence[Point]) -> Footprint:
    """Returns the footprint when tensors take the most.

    A CPU's total may peak later, as freed memory stays resident.
    """
    memory = max((point.memory for point in points), key=lambda memory: memory.total - memory.other)
    return replace(memory, other=memory.other + highest_of(points).memory.total - memory.total)


class Timeline:
    """Counts the state whenever the step calls `mark`, and samples the total from a thread in between.

    What is not state is either activations or other. A CPU's allocator keeps freed memory resident and hands it out
    again, so the total cannot tell them apart: a mark says what it knows of the activations, and what grows from there
    is taken for activations too, or during the update for the optimizer's.
    """

    def __init__(self, state: StateGauge, peak: PeakGauge) -> None:
        self.points: list[Point] = []
        self.phase: Phase = "forward"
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
                self.points.append(Point(moment, self.phase, self._block, self._between_marks(throughout, total)))
            self._samples.clear()

            rest = max(device_of(self._peak.device).in_use() - state.total, 0)
            activations = min(max(rest - self._held.other, at_least) if exactly is None else exactly, rest)
            self._held = replace(state, activations=activations, other=rest - activations)
            self.phase, self._block = phase, block
            self.points.append(Point(seconds, phase, block, self._held))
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
