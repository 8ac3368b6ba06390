"""Finds the fastest plan that fits. It has no randomness and reads no clock."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from lightning_memopt.blocks.guard import Entry
from lightning_memopt.budget.plan import MODES, UNSHARDED, WHOLE, Plan, Sharding
from lightning_memopt.budget.prediction import Predictor, Step
from lightning_memopt.device.footprint import Footprint

_SPARE = 0.05  # of the budget
_PAGING = 16 << 20  # that mapped files may be ahead of the thread that drops their pages


@dataclass(frozen=True)
class Choices:
    """Lists what the search may choose from. Modes go from the fastest to the most frugal."""

    modes: Mapping[str, Sequence[str]]  # by block
    shardings: Sequence[Sharding] = (UNSHARDED,)
    host_room: float = math.inf
    may_offload: bool = False
    least_offloaded: int = 0
    updates: Sequence[str] = (WHOLE,)  # for a sharding of stage 0
    most_resident: float | None = None  # None to take the shardings' own
    measured: Mapping[str, str] = field(default_factory=dict)  # modes that are known to go well together

    def frugal_modes(self) -> dict[str, str]:
        return {name: modes[-1] for name, modes in self.modes.items()}


@dataclass
class Search:
    """Searches for a plan that fits every predictor, since the ranks' batches can differ."""

    predictors: Sequence[Predictor]
    choices: Choices
    _traced: list[str] = field(init=False)

    def __post_init__(self) -> None:
        traced = {name for predictor in self.predictors for name in predictor.profile.blocks}
        self._traced = [name for name in self.choices.modes if name in traced]

    def footprint(self, plan: Plan) -> Footprint:
        peaks = [predictor.peak(_as_known_to(predictor, plan)) for predictor in self.predictors]
        return max(peaks, key=lambda peak: peak.total)

    def peak(self, plan: Plan) -> int:
        return self.footprint(plan).total

    def seconds(self, plan: Plan) -> float:
        return max(predictor.seconds(_as_known_to(predictor, plan)) for predictor in self.predictors)

    def needs(self, plan: Plan) -> tuple[int, dict[str, Entry]]:
        """Returns `Predictor.needs` of the largest batch."""
        largest = max(self.predictors, key=lambda predictor: predictor.peak(_as_known_to(predictor, plan)).total)
        return largest.needs(_as_known_to(largest, plan))

    def least_activations(self, plan: Plan) -> int:
        """Returns what they take when all that autograd saves is offloaded."""
        return max(each.least_activations(_as_known_to(each, plan)) for each in self.predictors)

    def fastest(self, budget: float) -> Plan | None:
        """Gradients are freed early only if nothing else fits, since the user's code may want them."""
        starts = list(self._without_recompute())
        for earliness in sorted({start.sharding.earliness for start in starts}):
            if plan := self._fastest_from([each for each in starts if each.sharding.earliness == earliness], budget):
                return plan
        return None

    def _fastest_from(self, starts: Sequence[Plan], budget: float) -> Plan | None:
        def bound(start: Plan) -> float:
            return self.seconds(self._with_resident(start, self._most_resident(start, budget)))

        best: Plan | None = None
        for start in sorted(starts, key=bound):
            if best and bound(start) >= self.seconds(best):
                break
            plan = min(self._recomputing(start, budget), key=self.seconds, default=None)
            if plan and (not best or self.seconds(plan) < self.seconds(best)):
                best = plan
        return best

    def all_that_fit(self, budget: float) -> list[Plan]:
        """Returns the best plan of each kind, the fastest first."""
        starts = self._without_recompute()
        return sorted((plan for start in starts for plan in self._recomputing(start, budget)), key=self.seconds)

    def smallest(self) -> Plan:
        """Returns the plan with the lowest peak. `fastest` finds one for any budget from there up."""
        plans = [plan for start in self._without_recompute() for plan in self._uniform(start)]
        plans += [self._offloading(plan, 0) for plan in plans if self.choices.may_offload]
        return min([plan for plan in plans if self._fits_host(plan)] or plans, key=self._size)

    def _size(self, plan: Plan) -> tuple[int, int]:
        return self.peak(plan), -sum(MODES.index(mode) for mode in plan.recompute.values())

    def spares_nothing(self, plan: Plan) -> bool:
        """Returns whether no larger budget would give a faster plan."""
        return self.seconds(plan) <= min(map(self.seconds, self._without_recompute()))

    def _without_recompute(self) -> Iterator[Plan]:
        known = {rows for predictor in self.predictors for rows in predictor.profile.step if rows}
        loss_rows = [None, *sorted(known, reverse=True)]
        # A block that the trace did not reach may run all the same, at a cost that is not known.
        modes = self.choices.frugal_modes() | {name: self.choices.modes[name][0] for name in self._traced}
        for sharding, rows in product(self._shardings(), loss_rows):
            yield Plan(modes, sharding, rows, max(predictor.useful_heap_room for predictor in self.predictors))

    def _shardings(self) -> Iterator[Sharding]:
        for sharding in self.choices.shardings:
            least = sharding if self.choices.most_resident is None else sharding._replace(resident=0)
            yield from [least] if sharding.stage else (least._replace(update=each) for each in self.choices.updates)

    def _most_resident(self, plan: Plan, budget: float) -> float:
        if self.choices.most_resident is None or not plan.sharding.is_divisible:
            return plan.sharding.resident
        return min(self.choices.most_resident, self.predictors[0].cost(plan).offloadable(), budget)

    def _with_resident(self, plan: Plan, count: float) -> Plan:
        return replace(plan, sharding=plan.sharding._replace(resident=int(max(count, 0))))

    def _filled(self, plan: Plan, budget: float) -> Plan:
        """Keeps as much of the offloaded state on the device as the plan leaves room for."""
        if (most := self._most_resident(plan, budget)) == plan.sharding.resident:
            return plan
        peak = self.footprint(self._with_resident(plan, 1))
        # What FSDP2 holds cannot move during the run, so room must stay for larger batches.
        is_mapped = plan.sharding.is_mapped(self.predictors[0].hardware)
        room = budget - peak.total - (_PAGING if is_mapped else max(peak.activations / 2, _SPARE * budget))
        filled = self._with_resident(plan, min(most, room))
        return self._with_resident(plan, filled.sharding.resident - max(self.peak(filled) - budget, 0))

    def _uniform(self, start: Plan) -> Iterator[Plan]:
        """Yields a plan for each mode, given to all blocks that may have it. These need the fewest compilations."""
        for mode in sorted({mode for modes in self.choices.modes.values() for mode in modes}, key=MODES.index):
            modes = {name: _nearest(mode, self.choices.modes[name]) for name in self._traced}
            yield Plan(self.choices.frugal_modes() | modes, start.sharding, start.loss_rows)
        if self.choices.measured:
            modes = {name: _nearest(mode, self.choices.modes[name]) for name, mode in self.choices.measured.items()}
            yield Plan(modes, start.sharding, start.loss_rows)
        if not self.choices.modes:
            yield replace(start, heap_room=0)

    def _fits_host(self, plan: Plan) -> bool:
        return all(predictor.host_bytes(plan) <= self.choices.host_room for predictor in self.predictors)

    def _recomputing(self, start: Plan, budget: float) -> list[Plan]:
        """Starts from each uniform plan that fits, and spends what is left of the budget on speed."""
        plans = []
        for plan in self._uniform(start):
            if (peak := self.peak(plan)) <= budget - start.heap_room:
                plans.append(self._sped_up(roomy := replace(plan, heap_room=start.heap_room), budget))
                if self._most_resident(plan, budget) > plan.sharding.resident:  # the room may serve the state better
                    plans += [roomy, *[self._offloading(roomy, 0)] * self.choices.may_offload]
                elif plan.recompute == start.recompute:  # no other is faster
                    break
                continue
            if peak <= budget:
                plans.append(replace(plan, heap_room=int(budget - peak)))
            if self.choices.may_offload:
                moving = self._offloading(plan, budget - start.heap_room)
                if (room := budget - self.peak(moving)) >= 0:
                    plans.append(replace(moving, heap_room=int(min(room, start.heap_room))))
                    if self._most_resident(plan, budget) > plan.sharding.resident:
                        plans.append(self._offloading(plans[-1], 0))
        least = self.choices.least_offloaded
        plans = [self._filled(plan, budget) for plan in plans]
        return [replace(plan, offloaded=max(plan.offloaded, least)) for plan in plans if self._fits_host(plan)]

    def _offloading(self, plan: Plan, budget: float) -> Plan:
        """Offloads what is above the budget, or all that can be."""
        whole = self.peak(replace(plan, offloaded=0))
        return replace(plan, offloaded=max(int(whole - max(budget, self.peak(replace(plan, offloaded=whole)))), 0))

    def _sped_up(self, plan: Plan, budget: float) -> Plan:
        """Makes the change that saves the most time for its memory, for as long as one fits."""
        modes = dict(plan.recompute)
        steps = [
            Step(predictor, plan.sharding, _as_known_to(predictor, plan).loss_rows) for predictor in self.predictors
        ]
        kept = [predictor.kept(plan) for predictor in self.predictors]
        places, counts = {name: place for place, name in enumerate(self._traced)}, Counter(modes.values())
        changes: list[tuple[float, int, str, str, str]] = []

        def offer(name: str) -> None:
            for new in self.choices.modes[name]:
                if (gain := self._gain(name, modes[name], new)) is not None:
                    # The last blocks hold their activations for the shortest time.
                    heapq.heappush(changes, (-gain, -places[name], name, modes[name], new))

        for name in self._traced:
            offer(name)
        while changes:
            *_, name, old, new = heapq.heappop(changes)
            if modes[name] != old:
                continue
            pairs = [(step, own + _difference(step.predictor, name, old, new)) for step, own in zip(steps, kept)]  # noqa: B905
            used = counts - Counter([old]) + Counter([new])
            if all(step.footprint(curve, used).total <= budget - plan.heap_room for step, curve in pairs):
                modes[name], kept, counts = new, [curve for _, curve in pairs], used
                offer(name)
        return replace(plan, recompute=modes)

    def _gain(self, name: str, old: str, new: str) -> float | None:
        """Returns the seconds saved per byte kept, or None unless `new` comes before `old` and is no slower."""
        costs = next(
            predictor.profile.blocks[name] for predictor in self.predictors if name in predictor.profile.blocks
        )
        saved, order = costs[old].seconds - costs[new].seconds, self.choices.modes[name].index
        if order(new) >= order(old) or saved < 0:
            return None
        return float(f"{saved / max(costs[new].kept - costs[old].kept, 1):.6g}")  # equal blocks must tie


def _nearest(mode: str, allowed: Sequence[str]) -> str:
    """Returns the first of the allowed modes that keeps no more, or else the last."""
    return next((each for each in allowed if MODES.index(each) >= MODES.index(mode)), allowed[-1])


def _difference(predictor: Predictor, name: str, old: str, new: str) -> np.ndarray | int:
    costs = predictor.profile.blocks.get(name)
    return costs[new].curve - costs[old].curve if costs else 0


def _as_known_to(predictor: Predictor, plan: Plan) -> Plan:
    """Drops the plan's chunk size for a rank that did not trace it, because its batch fits in one chunk."""
    return plan if plan.loss_rows in predictor.profile.step else replace(plan, loss_rows=None)
