"""Finds the best plan over several choices of blocks, whether their profiles were measured or traced."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lightning_memopt.blocks.guard import Entry
from lightning_memopt.budget.plan import FINER, WHOLE, Hardware, Plan, Sharding
from lightning_memopt.budget.prediction import Predictor
from lightning_memopt.budget.profile import Profile
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.budget.state import ModelState
from lightning_memopt.device.footprint import Footprint


@dataclass(frozen=True)
class Candidate:
    """Is one choice of blocks, with what a step costs under it."""

    profiles: Sequence[Profile]  # one for each rank, where all must have the same plan
    modes: Mapping[str, Sequence[str]]  # those open to each block
    measured: Mapping[str, str] = field(default_factory=dict)  # the mode that each had in a measured step
    finer: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # what `FINER` sets, for each block

    @classmethod
    def of_state_alone(cls, activations: float, state: ModelState) -> "Candidate":
        return cls([Profile.of_state_alone(int(activations), state.trainable)], {})


@dataclass(frozen=True)
class Constraints:
    """Holds what a plan must take as it is."""

    state: ModelState
    hardware: Hardware
    shardings: Sequence[Sharding]
    baseline: int  # as for a Predictor
    held: int = 0
    updates: Sequence[str] = (WHOLE,)
    host_room: float = math.inf
    may_offload: bool = True
    least_offloaded: int = 0
    most_resident: float | None = math.inf  # None to take the shardings' own
    compiled: frozenset[str] = frozenset()

    def search(self, candidate: Candidate) -> Search:
        may_offload = self.hardware.has_tier and self.may_offload
        predictors = [
            Predictor(profile, self.state, self.hardware, self.baseline, self.compiled, self.held)
            for profile in candidate.profiles
        ]
        choices = Choices(
            candidate.modes,
            self.shardings,
            self.host_room,
            may_offload,
            self.least_offloaded * may_offload,
            self.updates,
            self.most_resident,
            candidate.measured,
        )
        return Search(predictors, choices)


@dataclass(frozen=True)
class Solution:
    candidate: Candidate
    search: Search
    plan: Plan

    @cached_property
    def footprint(self) -> Footprint:
        return self.search.footprint(self.plan)

    @property
    def peak(self) -> int:
        return self.footprint.total

    @cached_property
    def seconds(self) -> float:
        return self.search.seconds(self.plan)

    @property
    def rank(self) -> tuple[int, float]:
        """Orders plans that fit: one that frees gradients early is the last resort, however fast."""
        return self.plan.sharding.earliness, self.seconds

    @cached_property
    def spares_nothing(self) -> bool:
        return self.search.spares_nothing(self.plan)

    @cached_property
    def needs(self) -> tuple[int, Mapping[str, Entry]]:
        return self.search.needs(self.plan)

    @cached_property
    def least_activations(self) -> int:
        return self.search.least_activations(self.plan)

    @cached_property
    def modes(self) -> dict[str, str]:
        """Has those of the blocks within blocks too."""
        own = self.plan.recompute
        inner = (item for name in own if own[name] == FINER for item in self.candidate.finer[name].items())
        return {**own, **dict(inner)}


def solve(candidates: Iterable[Candidate], constraints: Constraints, limit: float) -> Solution:
    """Returns the fastest solution whose peak is within `limit`, or else the smallest."""
    solutions = []
    for candidate in candidates:
        search = constraints.search(candidate)
        solutions.append(last := Solution(candidate, search, search.fastest(limit) or search.smallest()))
        if last.peak <= limit and last.spares_nothing:
            break
    return best_of(solutions, limit)


def best_of(solutions: Sequence[Solution], limit: float) -> Solution:
    fitting = [each for each in solutions if each.peak <= limit]
    return min(fitting, key=lambda each: each.rank) if fitting else min(solutions, key=lambda each: each.peak)
