"""Keeps one `fit` within `memory_budget`: chooses ZeRO before set-up, and recompute whenever a larger batch comes."""

import operator
from dataclasses import replace
from typing import Any

import torch

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt._native import return_freed_memory
from lightning_memopt._notices import Notices, listed
from lightning_memopt.device.footprint import peak_in_use, resident_bytes, size
from lightning_memopt.errors import PlanningError
from lightning_memopt.parallel.data.settings import ZeroSettings
from lightning_memopt.parallel.sharded_tensor import local_of
from lightning_memopt.planner.budget import room_on
from lightning_memopt.planner.prediction import MIB, Predictor
from lightning_memopt.planner.profile import Profile
from lightning_memopt.planner.search import Choices, Search
from lightning_memopt.planner.setting import Plan, Sharding
from lightning_memopt.report import Report
from lightning_memopt.session import Session
from lightning_memopt.trainer import first_batch, planning
from lightning_memopt.trainer.dry_run import DryRun, batch_size_of, batch_tensors

_STILL_TO_COME = 48 * MIB  # between set-up and the first batch: loaders, loggers, the sanity check
_JITTER = 6 * MIB  # of resident memory, between two runs of one program
_SPARE = 32 * MIB  # the runtime's arena grows by this much at a time
_UNTRACED_SHARE = 0.25  # of the budget, set aside for activations that could not be traced

Shapes = tuple[torch.Size, ...]


class Budgeting:
    """Build it, and call each method, on every rank."""

    def __init__(self, trainer: Trainer, session: Session, notices: Notices) -> None:
        self._session, options, ranks = session, session.options, session.job.ranks
        assert options.memory_budget
        self._trainer, self._options, self._setting = trainer, options, planning.setting_for(trainer, options)
        self._device, self._ranks, self._notices = trainer.strategy.root_device, ranks, notices
        self._processes = ranks.size // trainer.num_nodes
        self.budget = min(ranks.gather(options.memory_budget.bytes_on(self._device, self._processes)))
        self._asked = options.memory_budget.described(self.budget)
        self.plan: Plan | None = None
        self.search: Search | None = None  # that gave the plan
        self._sharding = planning.as_set(options)
        self._planned: list[Shapes] = []
        self._compiled: set[str] = set()
        self._kept: set[str] = set()  # the blocks that cannot be recomputed
        self._peeked: dict[Shapes, Profile] = {}
        self._earlier_peak = self._planned_at = 0
        self._heap_ceiling = self.budget
        with ranks.failing_together():
            self._dry_run = DryRun(trainer.lightning_module, options.layers, self._setting)
        self._baseline = 0
        model = session.job.model
        self._predicted_already = resident_bytes(
            [*model.parameters(), *model.buffers(), *session.backend.held()[0]], self._device
        )
        if self._dry_run.state.update.is_guess:
            notices.say("optimizer", "The optimizer could not be probed, so `memory_budget` takes it for Adam.")
        if self.budget > (room := room_on(self._device, self._processes)):
            notices.say("above capacity", f"{self._asked} is more than the {size(room)} that each process has here.")

    # Before set-up

    def choose_zero(self) -> ZeroSettings:
        zero, sharding = self._options.zero, self._choose_sharding()
        self._sharding, path = sharding, zero.offload_path if sharding.offload else None
        backend = zero.backend if zero.stage else sharding.backend  # what was set by hand chooses as it always does
        return replace(zero, stage=sharding.stage, offload=sharding.offload, offload_path=path, backend=backend)

    def _choose_sharding(self) -> Sharding:
        shardings = planning.open_shardings(self._options, self._setting)
        if len(shardings) == 1:
            return self._sharding
        batch, profile, failure = None, None, None
        try:
            profile = self._dry_run.profile(batch := first_batch.peek(self._trainer))
            self._peeked[_shapes(batch)] = profile
        except PlanningError as error:
            failure = str(error)
        if failure := self._first_of_any_rank(failure):
            self._notices.say(
                "no first batch",
                f"`memory_budget` chose the ZeRO stage and offload with {_UNTRACED_SHARE:.0%} of the budget set aside "
                f"for activations, as {failure}. Set `zero_stage` if that is too little.",
            )
            profile = Profile.of_state_alone(int(self.budget * _UNTRACED_SHARE), self._dry_run.state.trainable)
        assert profile
        own = planning.obstacles(self._dry_run, profile, self._trainer, self._options, self._device)
        search, plan, note = planning.choose_sharding(
            shardings,
            lambda open_ones: self._search(profile, batch, self._choices(open_ones)),
            self.budget,
            lambda sharding: self._first_of_any_rank(own(sharding)),
        )
        if plan is None and not failure:
            raise self._refusal(profile, batch, search.choices, note)
        return (plan or search.smallest()).sharding

    def begin_setting_up(self) -> None:
        """What the process gains until the end of that, such as DDP's buckets, is part of the prediction."""
        self._predicted_already -= self._measure()

    def end_setting_up(self) -> None:
        self._predicted_already += self._measure()
        self._sharding = self._sharding._replace(backend=self._session.backend.name)

    # During the run

    def before_step(self, batch: Any) -> Plan | None:
        """Returns a new plan if one is due."""
        shapes, peak = _shapes(batch), peak_in_use(self._device)
        kept = self._session.blocks.not_replayable
        is_new, excess = self._ranks.world.highest(
            [
                not any(_is_within(shapes, planned) for planned in self._planned) or bool(kept - self._kept),
                peak if self.search and peak > self._earlier_peak else 0,
            ]
        )
        if excess:
            self._notices.say(
                "over budget",
                f"Memory peaked at {size(excess)}, above {self._asked}. The plan covers training steps, but not what "
                "callbacks, a growing data set or a larger validation batch take. Lower the budget by the difference.",
            )
        if not is_new:
            return None
        if not self._planned:  # a resumed run has its state already
            with self._session.job.splits.seals.lifted(state=True):
                state = tensors_in([list(each.state.values()) for each in self._trainer.optimizers])
                self._predicted_already += resident_bytes(map(local_of, state), self._device)
        self._kept = self._kept.union(*self._ranks.gather(kept))
        self._planned.append(shapes)
        self._planned_at = self._trainer.global_step
        with self._session.suspended():
            self.plan = self._plan_for(batch)
        self._compiled |= set(self.plan.recompute.values())
        return_freed_memory()
        self._earlier_peak = self._earlier_peak or max(peak_in_use(self._device), self.budget)
        return self.plan

    def _plan_for(self, batch: Any) -> Plan:
        choices, profile, failure = self._choices([self._sharding]), None, None
        try:
            profile = self._peeked.pop(_shapes(batch), None) or self._dry_run.profile(batch)
        except PlanningError as error:
            failure = str(error)
        if failure := self._first_of_any_rank(failure):
            self._notices.say(
                "not traced",
                f"Every block now has the most frugal recompute, but {self._asked} is not assured: {failure}.",
            )
            self.search = None
            return Plan(choices.frugal_modes(), self._sharding, choices.most_loss_rows)
        assert profile
        search = self._search(profile, batch, choices)
        if (plan := search.fastest(self.budget)) is None:
            is_open = len(planning.open_shardings(self._options, self._setting)) > 1
            note = "ZeRO was chosen before this batch was seen. Try a higher `zero_stage`." if is_open else ""
            if self._kept:
                note = f"{listed(sorted(self._kept))} cannot be recomputed; `strategy.report()` says why. {note}"
            raise self._refusal(profile, batch, search.choices, note)
        self._heap_ceiling = min(self._heap_ceiling, self.budget - search.heap_headroom - _SPARE)
        # A batch can be larger in one dimension only, and need less than an earlier one.
        self.search = max(search, self.search or search, key=lambda each: each.peak(plan))
        return plan

    @property
    def heap_ceiling(self) -> int:
        """No freed memory is kept before a plan's first update: the arena and the optimizer have yet to grow."""
        if not (self.search and self.plan) or self._trainer.global_step == self._planned_at:
            return 0
        return self._heap_ceiling

    def added_to(self, report: Report) -> Report:
        if not (self.search and self.plan):
            return replace(report, memory_budget=self.budget)
        peak, rows = self.search.peak(self.plan), self.plan.loss_rows
        return replace(report, memory_budget=self.budget, predicted_peak=peak, loss_rows=rows)

    # Searching

    def _choices(self, shardings: list[Sharding]) -> Choices:
        """A later plan only ever keeps less, so that it still fits the earlier batches."""
        modes = planning.open_modes(self._options, self._setting, self._dry_run.blocks)
        if plan := self.plan:
            modes = {name: own[own.index(plan.recompute[name]) :] for name, own in modes.items()}
        modes |= dict.fromkeys(self._kept, ("off",))
        room = min(self._ranks.gather(room_on(torch.device("cpu"), self._processes)))
        return Choices(modes, shardings, plan.loss_rows if plan else None, room)

    def _search(self, profile: Profile, batch: Any, choices: Choices, parts: int | None = None) -> Search:
        """`parts` is for advice: into how many the batch is cut."""
        if self.plan is None:  # later, what steps leave behind would count twice
            self._baseline = planning.as_baseline(max(self._ranks.gather(self._process_bytes(cautious=bool(parts)))))
        setting = replace(self._setting, accumulation=self._trainer.accumulate_grad_batches * (parts or 1))
        own = Predictor(profile, self._dry_run.state, setting, self._baseline, frozenset(self._compiled))
        is_needed = _is_among_largest(self._ranks.rank, self._ranks.gather(_shapes(batch)))
        return Search([*filter(None, self._ranks.gather(own if is_needed else None))], choices)

    def _refusal(self, whole: Profile, batch: Any, choices: Choices, note: str) -> PlanningError:
        def in_parts(parts: int) -> Search | None:
            try:
                profile = self._dry_run.profile(batch, parts)
            except PlanningError:
                profile = None
            is_traced = all(self._ranks.gather(profile is not None))
            return self._search(profile, batch, choices, parts) if profile and is_traced else None

        batch_size = max(self._ranks.gather(batch_size_of(batch)))
        search = self._search(whole, batch, choices, parts=1)
        return planning.nothing_fits(self._options, self.budget, search, batch_size, in_parts, note)

    def _first_of_any_rank(self, message: str | None) -> str | None:
        return next(filter(None, self._ranks.gather(message)), None)

    def _process_bytes(self, *, cautious: bool) -> int:
        """Without the model. A `cautious` figure also holds for the next run."""
        allowance = _STILL_TO_COME * (not self._planned) + _JITTER * cautious if self._device.type == "cpu" else 0
        return self._measure() - self._predicted_already + allowance

    def _measure(self) -> int:
        return planning.process_bytes(self._device, self._options.engine)


def _shapes(batch: Any) -> Shapes:
    return tuple(tensor.shape for tensor in batch_tensors(batch))


def _is_among_largest(rank: int, everyone: list[Shapes]) -> bool:
    """Of ranks with equal batches, the first counts."""
    own = everyone[rank]
    return everyone.index(own) == rank and not any(other != own and _is_within(own, other) for other in everyone)


def _is_within(shapes: Shapes, planned: Shapes) -> bool:
    return len(shapes) == len(planned) and all(
        len(own) == len(other) and all(map(operator.le, own, other)) for own, other in zip(shapes, planned, strict=True)
    )
