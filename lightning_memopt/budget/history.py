"""Keeps what has been measured of one kind of step, and the plan that follows for each size of batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_memopt.budget.batches import Shapes, growth
from lightning_memopt.budget.plan import MODES
from lightning_memopt.budget.planner import Candidate, Constraints, Solution, solve

_STEEPEST_GROWTH = 3  # memory can grow as this power of a batch's size, as for attention between pairs
_MOST_MEASUREMENTS = 16


@dataclass
class Measurement:
    shapes: Shapes
    candidates: Sequence[Candidate]
    solution: Solution
    is_stale: bool = False  # the solution is, and has to be found again

    def covers(self, shapes: Shapes, limit: float) -> bool:
        """A larger batch needs no measurement if the plan would fit it however its memory grew."""
        solution = self.solution
        spare = max(limit - solution.peak, 0) * solution.spares_nothing
        room = 1 + spare / max(solution.footprint.activations, solution.needs[0], 1)
        return growth(shapes, self.shapes) ** _STEEPEST_GROWTH <= room

    def more_for(self, shapes: Shapes) -> int:
        """Returns about how much more than this plan a step that measures such a batch will take."""
        search, planned = self.solution.search, self.solution.footprint.activations
        least = search.footprint(search.smallest()).activations
        factor = growth(shapes, self.shapes)
        return max(int(least * (factor if factor < math.inf else 2)) - planned, 0)


class History:
    def __init__(self, budget: int) -> None:
        self.measurements: list[Measurement] = []
        self.current: Measurement | None = None
        self.limit = float(budget)  # is lowered when a step takes more than planned
        self.recomputed: set[str] = set()  # the blocks that had to be, against the plan
        self.least_offloaded = 0
        self.is_due = False
        self.unmeasured = 0  # what the batch that is being measured is expected to add

    def add(self, measurement: Measurement) -> None:
        self.current, self.unmeasured = measurement, 0
        self.measurements = [*self.measurements[1 - _MOST_MEASUREMENTS :], measurement]

    def drop_latest(self) -> None:
        self.measurements.pop()
        self.current = self.measurements[-1] if self.measurements else None

    def forget(self) -> None:
        """The model, or the way that it runs, has changed."""
        self.measurements, self.current = [], None

    def review(self, *, surely: bool = False) -> None:
        """Asks for new plans, from what the process holds by now."""
        self.is_due |= surely or bool(self.current and self.current.solution.peak <= self.limit)

    def tighten(self, share: float, at_least: int = 0) -> None:
        """Asks for a plan that is lower than this one by a share of its activations."""
        if self.current:
            self.review()
            peak = self.current.solution.footprint
            self.limit = max(min(self.limit, peak.total - max(share * max(peak.activations, 1), at_least)), 0)

    def agree(self, gather: Callable[[Any], list[Any]]) -> None:
        """Takes on the corrections of all ranks, after which every plan is stale."""
        for limit, recomputed, offloaded in gather((self.limit, self.recomputed, self.least_offloaded)):
            self.limit, self.recomputed = min(self.limit, limit), self.recomputed | recomputed
            self.least_offloaded = max(self.least_offloaded, offloaded)
        self.is_due = False
        for each in self.measurements:
            each.is_stale = True

    def solve(self, candidates: Sequence[Candidate], constraints: Constraints, budget: int) -> Solution:
        def corrected(candidate: Candidate) -> Candidate:
            modes = dict(candidate.modes)
            for name in self.recomputed & modes.keys():
                modes[name] = [mode for mode in modes[name] if mode not in MODES[:2]] or modes[name]
            return replace(candidate, modes=modes)

        candidates = [*map(corrected, candidates)]
        constraints = replace(constraints, least_offloaded=self.least_offloaded)
        if self.limit < budget:  # a correction is no reason to free the gradients early
            needed = solve(candidates, constraints, budget).plan.sharding.earliness
            constraints = replace(constraints, updates=constraints.updates[: 2 + needed])
        return solve(candidates, constraints, self.limit)
