"""Chooses a plan for a batch. It tries the usual blocks first, and finer ones and slices only if nothing fits them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import le
from typing import Any

import torch
from torch import nn

from lightning_memopt.blocks.autotune import COMPILE_SECONDS
from lightning_memopt.blocks.selection import finer, with_those_beside
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.plan import MODES, UPDATES, WHOLE, Hardware, Plan, Sharding
from lightning_memopt.budget.prediction import Predictor
from lightning_memopt.budget.profile import Profile
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.errors import PlanningError
from lightning_memopt.loss.discovery import heads_of
from lightning_memopt.options import Options
from lightning_memopt.trainer.dry_run import DryRun, batch_tensors

Shapes = tuple[torch.Size, ...]
Gather = Callable[[Any], list[Any]]

_UNTRACED_LOSS_ROWS = 256
_WORTH_LEAVING = 0.9  # of the step time on the layout before
_WORTH_SPLITTING = 0.02  # of the peak


@dataclass(frozen=True)
class Layout:
    """Says which modules are the blocks, and how they may run."""

    blocks: Mapping[str, nn.Module]
    engine: str
    may_slice: bool = False
    splits: int = 0


@dataclass(frozen=True)
class Choice:
    layout: Layout
    search: Search
    plan: Plan

    @property
    def peak(self) -> int:
        return self.search.peak(self.plan)

    @property
    def seconds(self) -> float:
        return self.search.seconds(self.plan)


@dataclass(frozen=True)
class Given:
    """Holds what a plan must take as it is."""

    shardings: Sequence[Sharding]
    process: Callable[[], tuple[int, int]]  # returns a Predictor's `baseline` and `held`
    accumulation: int = 1
    host_room: float = math.inf
    may_offload: bool = True
    layout: Layout | None = None  # the first to try
    earlier: Plan | None = None  # for that layout. A new plan keeps no more, so that it fits the earlier batches too
    fixed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the modes that are left to some blocks
    compiled: frozenset[str] = frozenset()
    steps: float = math.inf  # that the plan will serve
    updates: Sequence[str] = (WHOLE,)
    most_resident: float | None = math.inf  # None once it cannot change
    gather: Gather = lambda value: [value]  # if ranks plan together
    rank: int = 0

    def alone(self) -> "Given":
        return replace(self, gather=lambda value: [value], rank=0)


class Planner:
    """Serves one kind of step, for a run and for `memopt plan` alike."""

    def __init__(self, dry_run: DryRun, options: Options, step: str = "training_step") -> None:
        self.dry_run, self.options, self.step = dry_run, options, step
        self.hardware = replace(dry_run.hardware, is_training=step == "training_step", is_enforced=True)
        self.first_layout = Layout(dry_run.blocks, options.engine if options.engine_is_chosen else "torch")
        self._engine_layout = None  # if that is only tried for its memory
        if self.first_layout.engine != options.engine:
            self._engine_layout = Layout(dry_run.blocks, options.engine)
        self._profiles: dict[Any, Profile] = {}
        self._traced: Any = None

    def choose(self, arguments: Sequence[Any], given: Given, limit: float, rows: int | None = None) -> Choice:
        """Returns the fastest choice whose peak is within `limit`, or else the smallest.

        `arguments` are the step's. With `rows` the batch among them is taken to be of that size.
        """
        fitting: Choice | None = None
        smallest: Choice | None = None
        layout: Layout | None = given.layout or self.first_layout
        while layout:
            search = self.search(layout, self.profile(arguments, layout, given, rows), shapes_of(arguments[0]), given)
            if plan := search.fastest(limit):
                choice = Choice(layout, search, plan)
                is_faster = not fitting or _seconds(choice, given) < _WORTH_LEAVING * _seconds(fitting, given)
                fitting = choice if is_faster else fitting
                if search.spares_nothing(plan) or not (plan.sharding.offload or self._may_try_engine(layout)):
                    break
            elif fitting:
                if layout is not self._engine_layout or not fitting.plan.sharding.offload:
                    break
            else:
                choice = Choice(layout, search, search.smallest())
                smallest = choice if not smallest or choice.peak < smallest.peak else smallest
            layout = self._after(layout, choice, given)
            if layout and layout.may_slice and self._floor(layout, given) > max(limit, choice.peak):
                break  # without stage 3 the state alone takes more
        chosen = fitting or smallest
        assert chosen
        return chosen

    def profile(self, arguments: Sequence[Any], layout: Layout, given: Given, rows: int | None = None) -> Profile:
        """Raises on all ranks if one cannot trace its step."""
        modes = [module.training for module in self.dry_run.module.modules()]
        if self._traced != (traced := (shapes_of(arguments[0]), tuple(arguments[2:]), rows, modes)):
            self._traced, self._profiles = traced, {}
        key, failure = (tuple(layout.blocks), layout.engine, layout.may_slice), None
        try:
            if key not in self._profiles:
                hardware = self._hardware_of(layout)
                self._profiles[key] = self.dry_run.profile(
                    *arguments, step=self.step, blocks=layout.blocks, hardware=hardware, rows=rows
                )
        except PlanningError as error:
            failure = str(error)
        if failure := next(filter(None, given.gather(failure)), None):
            raise PlanningError(failure)
        return self._profiles[key]

    def search(self, layout: Layout, profile: Profile, shapes: Shapes, given: Given) -> Search:
        hardware = replace(self._hardware_of(layout), accumulation=given.accumulation)
        baseline, held = (max(figures) for figures in zip(*given.gather(given.process()), strict=True))
        own = Predictor(profile, self.dry_run.state, hardware, baseline, given.compiled, held)
        # What was traced of a batch says nothing new if another rank's is as large. What was measured may.
        sizes = given.gather(shapes)
        is_needed = profile.trained is None or _is_among_largest(given.rank, sizes)
        predictors = [*filter(None, given.gather(own if is_needed else None))]
        unsliced = {name for predictor in predictors for name in predictor.profile.unsliced}
        earlier = given.earlier if layout is given.layout else None
        modes = {
            name: self._modes(name, layout.may_slice and name not in unsliced, earlier, given) for name in layout.blocks
        }
        shardings = [each for each in given.shardings if not (self._gathers(each) and layout.may_slice)]
        may_offload = hardware.has_tier and given.may_offload
        rows, offloaded = (earlier.loss_rows, earlier.offloaded * may_offload) if earlier else (None, 0)
        if profile.trained is None and not hardware.is_on_host:  # without a trace, nothing tells what chunks take
            rows = _UNTRACED_LOSS_ROWS
        updates = [
            each
            for each in given.updates
            if not earlier or UPDATES.index(each) >= UPDATES.index(earlier.sharding.update)
        ]
        choices = Choices(
            modes,
            shardings,
            rows,
            given.host_room,
            may_offload,
            offloaded,
            updates or given.updates[-1:],
            given.most_resident,
        )
        return Search(predictors, choices)

    def frugal_layout(self, given: Given) -> Layout:
        """Returns the layout for a step of which nothing is known."""
        return self._with_slices(self.first_layout, given) or self.first_layout

    def _floor(self, layout: Layout, given: Given) -> int:
        search = self.search(layout, Profile.of_state_alone(0, 0), (), given)
        return search.peak(search.smallest())

    def _gathers(self, sharding: Sharding) -> bool:
        return sharding.stage == 3 and not sharding.is_mapped(self.hardware)

    def _hardware_of(self, layout: Layout) -> Hardware:
        return replace(self.hardware, engine=layout.engine, may_slice=layout.may_slice)

    def _modes(self, name: str, may_slice: bool, earlier: Plan | None, given: Given) -> tuple[str, ...]:
        chosen = self.options.recompute
        modes = ("off",) if not self.hardware.is_training else (chosen,) if chosen else MODES[:3]
        modes += tuple(SLICED) if may_slice and (not self.hardware.is_training or "layer" in modes) else ()
        modes = tuple(mode for mode in modes if mode in given.fixed.get(name, modes)) or ("off",)
        least = MODES.index(earlier.recompute[name]) if earlier else 0
        return tuple(mode for mode in modes if MODES.index(mode) >= least) or modes[-1:]

    def _may_try_engine(self, layout: Layout) -> bool:
        return layout is self.first_layout and self._engine_layout is not None

    def _after(self, layout: Layout, choice: Choice, given: Given) -> Layout | None:
        if self._may_try_engine(layout):
            return self._engine_layout
        if not layout.may_slice:  # compiling takes memory, and the runtime's arena returns little
            return self._with_slices(self.first_layout, given)
        working = choice.search.predictors[0].profile.working
        if layout.engine != "torch" or self.options.layers:
            return None
        parts = finer(layout.blocks, working, _WORTH_SPLITTING * choice.peak, layout.splits)
        return replace(layout, blocks=parts, splits=layout.splits + 1) if parts else None

    def _with_slices(self, layout: Layout, given: Given) -> Layout | None:
        """A block that gathers its weights or is split between ranks must run in step with theirs, and whole."""
        if self.options.tensor_parallel > 1 or all(map(self._gathers, given.shardings)):
            return None
        model, blocks = self.dry_run.module, layout.blocks
        if layout.engine == "torch" and not self.options.layers:
            blocks = with_those_beside(model, blocks, heads_of(model) if self.options.chunked_loss else ())
        return replace(layout, blocks=blocks, may_slice=True)


def _seconds(choice: Choice, given: Given) -> float:
    """Returns a step's time with its share of the compilations."""
    is_to_compile = choice.layout.engine != "torch" and not given.compiled
    return choice.seconds + is_to_compile * COMPILE_SECONDS * choice.search.predictors[0].profile.graphs / given.steps


def shapes_of(batch: Any) -> Shapes:
    return tuple(tensor.shape for tensor in batch_tensors(batch))


def _is_among_largest(rank: int, everyone: list[Shapes]) -> bool:
    """Of ranks with equal batches, the first counts."""
    own = everyone[rank]
    return everyone.index(own) == rank and not any(other != own and is_within(own, other) for other in everyone)


def is_within(shapes: Shapes, planned: Shapes) -> bool:
    return len(shapes) == len(planned) and all(
        len(own) == len(other) and all(map(le, own, other)) for own, other in zip(shapes, planned, strict=True)
    )
