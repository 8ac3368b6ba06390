"""Plans the steps of one run for `memory_budget`, from what the process holds. `enforcement.py` carries that out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.policy import Usage
from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.plan import MODES, UNSHARDED, WHOLE, leanest_after_backward
from lightning_memopt.budget.profile import Profile
from lightning_memopt.device import device_of
from lightning_memopt.device.budget import room_on
from lightning_memopt.device.footprint import MIB, Footprint, size
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.errors import PlanningError, listed
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.session import Session
from lightning_memopt.trainer import first_batch, planning
from lightning_memopt.trainer.baseline import Baseline
from lightning_memopt.trainer.dry_run import DryRun, batch_size_of
from lightning_memopt.trainer.planner import Choice, Given, Planner, shapes_of
from lightning_memopt.trainer.refusal import nothing_fits
from lightning_memopt.trainer.replanning import Replanner
from lightning_memopt.trainer.sharding_choice import choose_sharding, worthwhile_updates

TRAINING = "training_step"

_STILL_TO_COME = 48 * MIB  # between set-up and the first batch: loaders, loggers, callbacks
_JITTER = 16 * MIB  # of resident memory, between two runs of one program
_UNTRACED_SHARE = 0.25  # of the budget, set aside for activations that could not be traced
_KEPT, _UNSLICED = MODES[:1], MODES[:3]
_NO_HOOKS = "saved tensor hooks"  # in the error of `torch.func`


class Budgeting:
    """Build it, and call its methods for set-up and training, on every rank. Ranks plan evaluation by themselves."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        options, job = session.options, session.job
        assert options.memory_budget
        self._trainer, self._session, self._options = trainer, session, options
        self._device, self._ranks, self._is_fitting = job.device, job.ranks, job.training.is_fitting
        self._processes = job.ranks.size // trainer.num_nodes
        self.budget = min(job.ranks.gather(options.memory_budget.bytes_on(self._device, self._processes)))
        self.asked = options.memory_budget.described(self.budget)
        self.may_offload = True
        self.notes: list[str] = []
        self._left_out = ""  # why some shardings could not be chosen
        self._host_room = min(job.ranks.gather(room_on(torch.device("cpu"), self._processes)))
        self._sharding = planning.as_set(options) if self._is_fitting or options.zero.shards_weights else UNSHARDED
        self._fixed: dict[str, Sequence[str]] = {}
        self._compiled: frozenset[str] = frozenset()
        self._steps = math.inf  # that are left to repay a compilation
        self._baseline = Baseline(trainer, session)
        self._trained = self._trained_now()
        self._modes = self._modes_now()  # in training
        with job.ranks.failing_together():
            self._dry_run = self._new_dry_run()
        self._updates = self._updates_now()
        self.replanners: dict[str, Replanner] = {}
        if self._is_fitting and self._dry_run.state.update.is_guess:
            job.notices.say("optimizer", "The optimizer could not be probed, so `memory_budget` takes it for Adam.")
        if self.budget > (room := room_on(self._device, self._processes)):
            job.notices.say("above capacity", f"{self.asked} is more than the {size(room)} that each process has here.")

    def replanner(self, step: str) -> Replanner:
        if step not in self.replanners:
            self.replanners[step] = Replanner(Planner(self._dry_run, self._options, step), self.budget)
        return self.replanners[step]

    @property
    def has_tier(self) -> bool:
        return self._dry_run.hardware.has_tier

    @property
    def training_choice(self) -> Choice | None:
        """Is None until the training step's memory is known."""
        replanner = self.replanner(TRAINING)
        return None if replanner.is_measuring else replanner.choice

    # Before set-up

    def choose_zero(self) -> ZeroSettings:
        zero = self._options.zero
        shardings = planning.open_shardings(self._options, self._dry_run.hardware)
        if not self._is_fitting:
            # Only weights that would take over half of the room have gone to files.
            if any(self._ranks.gather(any(map(is_on_file, self._session.job.model.parameters())))):
                self._sharding = shardings[-1] if shardings[-1].offload == "all" else self._sharding
            if not self._sharding.offload:
                return zero
        elif len(shardings) > 1 or shardings[0].is_divisible:
            process = partial(self._baseline.before_set_up, self._planned_state, _STILL_TO_COME)
            self._choose_sharding(
                replace(self._given(TRAINING), shardings=shardings, process=process, most_resident=math.inf)
            )
        sharding = self._sharding
        path = zero.offload_path if sharding.offload else None
        chosen: Any = {"stage": sharding.stage, "offload": sharding.offload, "resident": sharding.resident}
        return replace(zero, offload_path=path, **chosen)

    def _choose_sharding(self, given: Given) -> None:
        planner, batch, failure = self.replanner(TRAINING).planner, None, None
        try:
            batch = first_batch.peek(self._trainer)
        except PlanningError as error:
            failure = str(error)
        among = partial(choose_sharding, limit=self.budget, planner=planner, trainer=self._trainer, device=self._device)
        try:
            if failure := next(filter(None, given.gather(failure)), None):
                raise PlanningError(failure)
            choice, given, note = among(partial(planner.choose, [batch], limit=self.budget), given)
        except PlanningError as error:
            self._note(
                f"`memory_budget` chose the ZeRO stage and offload with {_UNTRACED_SHARE:.0%} of the budget set aside "
                f"for activations, as {error}. Set `zero_stage` if that is too little."
            )
            choice, *_ = among(partial(self._for_state_alone, planner), given)
        else:
            # Only the first batch shows exactly what fits. But set-up itself must, or nobody might hear of it.
            state = replace(choice.search.footprint(choice.plan), activations=0, other=0).total
            if choice.peak > self.budget and state + self._baseline.beyond_state(self._planned_state) > self.budget:
                raise self._refusal(planner, [batch], given, choice, note)
            self._left_out = note
        self._sharding = choice.plan.sharding._replace(update=WHOLE)

    def _for_state_alone(self, planner: Planner, given: Given) -> Choice:
        profile = Profile.of_state_alone(int(self.budget * _UNTRACED_SHARE), self._dry_run.state.trainable)
        search = planner.search(planner.first_layout, profile, (), given)
        return Choice(planner.first_layout, search, search.fastest(self.budget) or search.smallest())

    def begin_setting_up(self) -> None:
        self._baseline.for_backend = -self._baseline.beyond_state(self._planned_state)

    def end_setting_up(self) -> None:
        self._baseline.for_backend += self._baseline.beyond_state(self._planned_state)

    # During the run

    def plan(self, step: str, arguments: Sequence[Any]) -> Choice | None:
        """Returns a new choice for a step with these arguments, if one is due. Raises if a new batch cannot fit."""
        replanner, shapes = self.replanner(step), shapes_of(arguments[0])
        self._note_obstacles()
        trained = self._trained_now() if step == TRAINING else self._trained
        has_grown = not trained <= self._trained if replanner.choice else trained != self._trained
        flags = [replanner.is_due(shapes) or has_grown, replanner.is_new(shapes), has_grown]
        is_due, is_new, has_grown = map(bool, self._ranks.world.highest(flags) if step == TRAINING else flags)
        if not is_due:
            return None
        with self._session.suspended():
            if step == TRAINING:
                self._agree(replanner)
                self._modes = self._modes_now()
            if has_grown:
                self._trained = trained | self._trained if replanner.choice else trained
                self._dry_run = self._new_dry_run()
                self._updates = self._updates_now()
                for kind, each in self.replanners.items():
                    each.start_over(Planner(self._dry_run, self._options, kind))
            is_first, was_traced, is_new = replanner.choice is None, not replanner.untraced, is_new or has_grown
            choice = replanner.plan(arguments, given := self._given(step), is_new=is_new)
            if replanner.untraced and was_traced:
                self._note(f"`memory_budget` plans from a measured step, as {replanner.untraced}.")
                self.may_offload &= _NO_HOOKS not in replanner.untraced
                choice = replanner.plan(arguments, self._given(step), is_new=True)
            if is_new and not replanner.is_measuring:
                self._require_fitting(replanner.planner, arguments, given, choice, with_others=is_first)
        return self._noted(choice)

    def _note_obstacles(self) -> None:
        """Has plans do without the modes that blocks have turned out not to allow."""
        blocks = self._session.blocks.every
        found = {each.name: _UNSLICED for each in blocks if each.slicing.obstacle}
        if self._fix(found | {each.name: _KEPT for each in blocks if each.recompute.obstacle}):
            for replanner in self.replanners.values():
                replanner.review(surely=True)

    def _fix(self, found: Mapping[str, Sequence[str]]) -> bool:
        fewer = {name: modes for name, modes in found.items() if len(modes) < len(self._fixed.get(name, MODES))}
        self._fixed |= fewer
        return bool(fewer)

    def _agree(self, replanner: Replanner) -> None:
        """Ranks search together, so each must know what any has run into."""
        for fixed, compiled, may_offload in self._ranks.gather((self._fixed, self._compiled, self.may_offload)):
            self._fix(fixed)
            self._compiled, self.may_offload = self._compiled | compiled, self.may_offload and may_offload
        self._steps = min(self._ranks.gather(planning.batches_left(self._trainer) or math.inf))
        replanner.agree(self._ranks.gather)

    def learn(self, arguments: Sequence[Any], rise: int, offloaded: int, usage: Mapping[str, Usage]) -> Choice:
        """Returns the choice that follows from a measured training step. Raises if none fits."""
        self._note_obstacles()
        self._agree(replanner := self.replanner(TRAINING))
        given = self._given(TRAINING)
        choice = replanner.learn(rise, offloaded, usage, shapes_of(arguments[0]), given)
        with self._session.suspended():
            self._require_fitting(replanner.planner, arguments, given, choice, with_others=len(replanner.admitted) == 1)
        return self._noted(choice)

    def _noted(self, choice: Choice) -> Choice:
        self._sharding = self._sharding._replace(resident=choice.plan.sharding.resident)
        if choice.layout.engine != "torch":
            self._compiled |= {min(mode, "layer", key=MODES.index) for mode in choice.plan.recompute.values()}
        return choice

    def _given(self, step: str) -> Given:
        given = Given(
            [self._sharding],
            partial(self._baseline.now, self._planned_state),
            self._trainer.accumulate_grad_batches,
            self._host_room,
            self.may_offload,
            fixed=self._fixed,
            compiled=self._compiled,
            steps=self._steps,
            most_resident=self._sharding.resident if self._sharding.is_mapped(self._dry_run.hardware) else None,
        )
        if step == TRAINING:
            return replace(given, gather=self._ranks.gather, rank=self._ranks.rank, updates=self._updates)
        # Evaluation finds the gradients that training has left, and none before it.
        training = self.replanner(TRAINING).choice
        update = training.plan.sharding.update if training else leanest_after_backward(self._updates)
        return replace(given, updates=[update], steps=1)  # what an engine compiled would stay throughout training

    @property
    def _planned_state(self) -> Footprint:
        state = self._dry_run.state
        planned = replace(cost_of(self._sharding, state, self._dry_run.hardware).resting(), gradients=state.trainable)
        return (
            replace(planned, optimizer=int(state.update.state * state.trainable)) if self._sharding.offload else planned
        )

    def _trained_now(self) -> set[int]:
        return {id(weight) for weight in self._session.job.model.parameters() if weight.requires_grad}

    def _updates_now(self) -> Sequence[str]:
        is_open = self._is_fitting and not self._options.zero.stage
        return worthwhile_updates(self._dry_run, self._trainer, self._device) if is_open else (WHOLE,)

    def _modes_now(self) -> dict[nn.Module, bool]:
        return {module: module.training for module in self._session.job.model.modules()}

    def _new_dry_run(self) -> DryRun:
        hardware = planning.hardware_for(self._trainer, self._options)
        hardware = replace(hardware, is_training=self._is_fitting)
        blocks = self._session.blocks.usual if self._session.is_prepared else None
        return DryRun(self._trainer.lightning_module, self._options.layers, hardware, blocks)

    def _note(self, line: str) -> None:
        self.notes.append(line)
        lightning.package_of(self._trainer).utilities.rank_zero_info(line)

    # Refusing

    def _require_fitting(
        self, planner: Planner, arguments: Sequence[Any], given: Given, choice: Choice, *, with_others: bool
    ) -> None:
        if choice.peak > self.budget:
            # If the budget is lost already, it is for the training step to say what the run needs.
            if self._trainer.sanity_checking and given.process()[1] > self.budget:
                return
            notes = [self._left_out]
            if kept := sorted(name for name, modes in self._fixed.items() if modes == _KEPT):
                notes.append(f"{listed(kept)} cannot be recomputed; `strategy.report()` says why.")
            if self._trainer.global_step and len(planning.open_shardings(self._options, planner.hardware)) > 1:
                notes.append("ZeRO was chosen before this batch was seen. Try a higher `zero_stage`.")
            raise self._refusal(planner, arguments, given, choice, " ".join(filter(None, notes)))
        # Without a sanity check, a validation that does not fit would otherwise show only after an epoch.
        if with_others and planner.step == TRAINING and not self._trainer.num_sanity_val_steps:
            with self._ranks.failing_together():
                for other in self._others(planner, given, self.budget):
                    if other[2].peak > self.budget:
                        raise self._worded(*other, given.alone(), "")

    def _refusal(
        self, planner: Planner, arguments: Sequence[Any], given: Given, choice: Choice, note: str
    ) -> PlanningError:
        """Names the budget for the whole run, whichever kind of step needs the most."""
        given = replace(given, layout=None, earlier=None)
        other = max(self._others(planner, given, 0), key=lambda other: other[2].peak, default=None)
        if all(given.gather(bool(other and other[2].peak > choice.peak))) and other:
            return self._worded(*other, given.alone(), "")
        return self._worded(planner, arguments, choice, given, note, max(given.gather(other[2].peak if other else 0)))

    def _others(self, planner: Planner, given: Given, limit: int) -> list[tuple[Planner, Sequence[Any], Choice]]:
        """Plans, on this rank alone, for the first batches of the other kind of step in `fit`."""
        step = "validation_step" if planner.step == TRAINING else TRAINING
        found: list[tuple[Planner, Sequence[Any], Choice]] = []
        other = self.replanner(step).planner
        alone = replace(self._given(step), process=given.process, shardings=given.shardings).alone()
        with suppress(PlanningError), self._in_mode_of(step):
            for arguments in first_batch.first_arguments(self._trainer, step) if self._is_fitting else ():
                found.append((other, arguments, other.choose(arguments, alone, limit)))
        return found

    @contextmanager
    def _in_mode_of(self, step: str) -> Iterator[None]:
        with ExitStack() as stack:
            for module, is_training in self._modes.items():
                stack.enter_context(attributes(module, training=is_training and step == TRAINING))
            yield

    def _worded(
        self, planner: Planner, arguments: Sequence[Any], choice: Choice, given: Given, note: str, at_least: int = 0
    ) -> PlanningError:
        batch_size = max(given.gather(batch_size_of(arguments[0])))

        def fits(rows: int) -> bool:
            smaller = replace(given, accumulation=given.accumulation * batch_size // rows, layout=choice.layout)
            try:
                with self._in_mode_of(planner.step):
                    return planner.choose(arguments, smaller, self.budget, rows).peak <= self.budget
            except PlanningError:
                return False

        is_traced = not self.replanner(planner.step).untraced
        jitter = _JITTER * device_of(self._device).is_host * (1 if is_traced else 2)
        needed = max(choice.peak, at_least) + jitter
        return nothing_fits(planner, self.budget, choice, needed, batch_size, fits if is_traced else None, note)
