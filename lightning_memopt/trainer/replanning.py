"""Keeps the plan for one kind of step, and makes a tighter one when batches grow or a step takes more than planned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_memopt.blocks.guard import Entry
from lightning_memopt.blocks.policy import Usage
from lightning_memopt.budget.measured import measured_profile
from lightning_memopt.budget.plan import IN_BACKWARD, MODES, Plan, leanest_after_backward
from lightning_memopt.budget.profile import Profile
from lightning_memopt.errors import PlanningError
from lightning_memopt.trainer.planner import Choice, Gather, Given, Planner, Shapes, is_within, shapes_of

_STEEPEST_GROWTH = 3  # memory can grow as this power of a batch's size, as for attention between pairs


class Replanner:
    def __init__(self, planner: Planner, budget: int) -> None:
        self.planner = planner
        self.choice: Choice | None = None
        self.untraced: str | None = None  # why the step cannot be traced
        self.is_measuring = False  # the choice is the most frugal one, and its figures are not known yet
        self.is_roomy = False  # no larger budget would give a faster plan
        self.needs: tuple[int, Mapping[str, Entry]] = 0, {}
        self.tightened: set[str] = set()  # the blocks that had to be recomputed against the plan
        self._budget = self._limit = float(budget)
        self._is_due = self._is_tightest = False
        self._planned: list[tuple[Shapes, float]] = []  # each with the factor that its memory could grow by
        self.admitted: list[Shapes] = []
        self._measured: Profile | None = None

    def is_new(self, shapes: Shapes) -> bool:
        """Returns whether no batch as large has been planned for before."""
        return not any(is_within(shapes, other) for other in self.admitted)

    def is_due(self, shapes: Shapes) -> bool:
        return self._is_due or not any(
            _growth(shapes, other) ** _STEEPEST_GROWTH <= room for other, room in self._planned
        )

    def start_over(self, planner: Planner) -> None:
        """Forgets the batches so far, since the model has changed."""
        self.planner, self._planned, self.admitted, self._measured = planner, [], [], None

    def review(self, *, surely: bool = False) -> None:
        """Asks for a new plan, from what the process holds by now."""
        self._is_due |= surely or not self._is_tightest

    def tighten(self, share: float, at_least: int = 0) -> None:
        """Asks for a plan that is lower than this one by a share of its activations."""
        if self.choice and not self.is_measuring:
            activations = self.choice.search.footprint(self.choice.plan).activations
            lower = self.choice.peak - max(share * max(activations, 1), at_least)
            self._limit = max(min(self._limit, lower), 0)
            self.review()

    def offload_at_least(self, count: int) -> None:
        """Makes what a step had to offload part of the plan, so that the next one need not run short first."""
        if self.choice and count > self.choice.plan.offloaded:
            self.choice = replace(self.choice, plan=replace(self.choice.plan, offloaded=count))

    def agree(self, gather: Gather) -> None:
        """Takes on the corrections of all ranks."""
        own = self._limit, self.tightened, self.choice.plan.offloaded if self.choice else 0
        for limit, tightened, offloaded in gather(own):
            self._limit, self.tightened = min(self._limit, limit), self.tightened | tightened
            self.offload_at_least(offloaded)

    def plan(self, arguments: Sequence[Any], given: Given, *, is_new: bool) -> Choice:
        shapes, earlier = shapes_of(arguments[0]), self.choice
        if not self.untraced:
            try:
                return self._adopt(self._from_trace(arguments, given), shapes)
            except PlanningError as error:
                self.untraced = str(error)
        if self._measured and not is_new:
            return self._adopt(self._from_measurement(self._measured, shapes, given), shapes)
        layout = earlier.layout if earlier and self._measured else self.planner.frugal_layout(given)
        search = self.planner.search(
            layout, Profile.of_state_alone(0, self.planner.dry_run.state.trainable), shapes, given
        )
        everything = search.choices.may_offload * (1 << 62)
        sharding = (
            given.shardings[0]._replace(update=leanest_after_backward(given.updates))
            if not given.shardings[0].stage
            else given.shardings[0]
        )
        plan = Plan(search.choices.frugal_modes(), sharding, search.choices.most_loss_rows, offloaded=everything)
        self.choice, self.needs = Choice(layout, search, plan), (0, {})
        self.is_measuring, self.is_roomy = True, False
        return self.choice

    def learn(self, rise: int, offloaded: int, usage: Mapping[str, Usage], shapes: Shapes, given: Given) -> Choice:
        """Plans from the step that has just been measured."""
        state = self.planner.dry_run.state
        profile = measured_profile(rise, offloaded, usage, state.trainable, self.planner.hardware)
        if not self._measured or _size(profile) > _size(self._measured):
            self._measured = profile
        self.is_measuring = False
        return self._adopt(self._from_measurement(self._measured, shapes, given), shapes)

    def _from_trace(self, arguments: Sequence[Any], given: Given) -> Choice:
        """Tightens the present plan, which then still fits the earlier batches, unless only a new one would do."""
        if not (present := self.choice):
            return self.planner.choose(arguments, given, self._limit)
        modes = dict(present.plan.recompute)
        modes |= {name: max(modes[name], "layer", key=MODES.index) for name in self.tightened if name in modes}
        tighter = replace(given, layout=present.layout, earlier=replace(present.plan, recompute=modes))
        choice = self.planner.choose(arguments, tighter, self._limit)
        if (
            choice.peak > self._budget
            and (new := self.planner.choose(arguments, given, self._limit)).peak < choice.peak
        ):
            choice, self._planned = new, []
        return choice

    def _from_measurement(self, profile: Profile, shapes: Shapes, given: Given) -> Choice:
        assert self.choice
        layout = self.choice.layout
        # Nothing was measured of "selective".
        others = [mode for mode in MODES if mode != "selective" or self.planner.options.recompute]
        fixed = {name: [mode for mode in given.fixed.get(name, MODES) if mode in others] for name in layout.blocks}
        updates = [each for each in given.updates if each != IN_BACKWARD]  # the measurement has all the gradients
        search = self.planner.search(layout, profile, shapes, replace(given, fixed=fixed, updates=updates))
        return Choice(layout, search, search.fastest(self._limit) or search.smallest())

    def _adopt(self, choice: Choice, shapes: Shapes) -> Choice:
        if self._is_due or (self.choice and self.choice.layout is not choice.layout):
            self._planned = []
        search, plan = choice.search, choice.plan
        self.is_roomy = search.spares_nothing(plan)
        spare = max(self._limit - choice.peak, 0) * self.is_roomy
        self._planned.append((shapes, 1 + spare / max(search.footprint(plan).activations, search.needs(plan)[0], 1)))
        self.admitted.append(shapes)
        self.choice, self.needs, self.tightened = choice, search.needs(plan), set()
        self._is_due, self._is_tightest = False, choice.peak > self._limit
        return choice


def _growth(shapes: Shapes, planned: Shapes) -> float:
    """Returns by how much the tensor that has grown most has grown, counting no dimension that has shrunk."""
    if [*map(len, shapes)] != [*map(len, planned)]:
        return math.inf
    pairs = zip(shapes, planned, strict=True)
    return max(
        (math.prod(max(new / max(old, 1), 1) for new, old in zip(*pair, strict=True)) for pair in pairs), default=1
    )


def _size(profile: Profile) -> int:
    return int(profile.step[None].curve.max()) + sum(costs["off"].kept for costs in profile.blocks.values())
