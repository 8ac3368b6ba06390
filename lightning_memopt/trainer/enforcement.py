"""Holds a run to `memory_budget` while its steps run, whatever their plans have missed."""

import gc
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.blocks.activation_offload import ActivationOffload
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.blocks.policy import Usage
from lightning_memopt.budget.plan import DROPPING, IN_BACKWARD, WHOLE
from lightning_memopt.device import HOST, device_of, heap
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.device.footprint import MIB, size
from lightning_memopt.device.mounts import is_in_memory
from lightning_memopt.device.watch import Excess, MemoryWatch
from lightning_memopt.errors import MemOptWarning, RecomputeError, summary
from lightning_memopt.optim.in_backward import OptimizerInBackward
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.report import Report
from lightning_memopt.session import Session
from lightning_memopt.trainer.budget import TRAINING, Budgeting
from lightning_memopt.trainer.planner import Choice
from lightning_memopt.trainer.undo import Undo

_RETRIES = 3
_FIRST_TIGHTENING = 0.5  # of the activations. The next goes to the tightest plan
_NEAR_MISS = 4 * MIB
_CORRECTION = 0.1  # of the activations
_NOTABLY_HIGHER = 1.1
_ROOM_FOR_SPEED = 512 * MIB  # for keeping freed memory, and for a compilation that the plan does not count


class Enforcement:
    """Build it on every rank. It uses collectives only through `Budgeting`, and only for training."""

    def __init__(self, trainer: Trainer, session: Session, budgeting: Budgeting) -> None:
        self._trainer, self._session, self._budgeting = trainer, session, budgeting
        job, folder = session.job, session.options.zero.offload_path
        self.watch = MemoryWatch(job.device, budgeting.budget, session.trim)
        with job.ranks.failing_together():
            tier = device_of(job.device).tier_below(folder) if budgeting.has_tier else None
        if tier and device_of(job.device).is_host and folder and is_in_memory(folder):
            job.notices.say("tmpfs", f"offload_path={folder} is kept in RAM, so what moves there still takes memory.")
        self._offload = ActivationOffload(tier, self.watch, self._on_full_tier) if tier else None
        self._excesses: dict[Any, Excess] = {}
        self._retries = self._most_offloaded = 0
        self._undo: Undo | None = None
        self._guard: MemoryGuard | None = None
        self._updates_in_last_step: int | None = None
        self._attempt = ExitStack()  # lasts from a step's forward pass to the end of its backward pass
        self._kind, self._update = TRAINING, WHOLE
        self._chunked: dict[Optimizer, OptimizerInBackward] = {}
        self._until_the_end = ExitStack()
        self._measured: Callable[[], None] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        if (earlier := self.watch.enter("during set-up")) and self.watch.level() <= self.watch.budget:
            self._say(earlier)
        with self.watch.running(), self._until_the_end:
            try:
                yield
            finally:
                if self._offload:
                    self._offload.close()

    # One attempt at a step

    def forward(self, kind: str, step: Callable[[MemoryGuard], Any], arguments: Sequence[Any]) -> Any:
        """Runs a step's forward pass under a plan for these arguments. Call it within `surviving`."""
        session, watch, replanner = self._session, self.watch, self._budgeting.replanner(kind)
        self._kind = kind
        if replanner.choice and not watch.has_room(replanner.needs[0]):  # something has come to stay
            replanner.review()
        if self._budgeting.plan(kind, arguments):
            session.blocks.trim()  # the engine's free chunks have the sizes of other batches
            watch.settled()
        choice = replanner.choice
        assert choice
        self._attempt.enter_context(HOST.reserve_addresses())
        self.enter(f"in `{kind}`{' or its backward pass' * (kind == TRAINING)}, at step {self._trainer.global_step}")
        self._follow(choice)
        if kind != TRAINING and (training := self._budgeting.replanner(TRAINING).choice):
            self._attempt.callback(self._follow, training)
        if kind == TRAINING:
            self._use_update(choice.plan.sharding.update)
        if self._undo is None and self._why_no_undo() is None:
            profile = choice.search.predictors[0].profile
            writes_batch = profile.writes_batch or replanner.is_measuring
            self._undo = Undo(self._trainer, arguments[0], written=profile.written, writes_batch=writes_batch)
        watch.fullest = 0
        usage = self._attempt.enter_context(session.blocks.counting()) if replanner.is_measuring else None
        if usage is not None:
            self._measure(arguments, usage)
        # A replay that gathers weights would be this rank's alone.
        may_recompute = kind == TRAINING and session.options.recompute is None and not session.has_sharded_weights
        offload = self._offload if self._budgeting.may_offload else None
        guard = self._guard = MemoryGuard(watch, replanner.needs[1], offload, may_recompute=may_recompute)
        self.before_backward()  # the step may take gradients itself
        try:
            with self._saving(kind, choice):
                output = step(guard)
        finally:
            if guard.recomputed:
                replanner.tightened |= guard.recomputed
                replanner.review()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if kind == TRAINING and self._update == IN_BACKWARD and isinstance(loss, Tensor):
            for optimizer in self._chunked.values():
                self._attempt.enter_context(optimizer.during_backward(loss, session.blocks.modules))
        return output

    def before_backward(self) -> None:
        """On a GPU a replay's verdict waits for the end of the backward pass, if the step could then be taken back."""
        if self._guard and device_of(self.watch.device).is_asynchronous:
            is_accumulating = bool(self._undo and self._undo.adds_to_gradients)
            self._guard.are_gradients_final = self._update == IN_BACKWARD or is_accumulating

    def _use_update(self, update: str) -> None:
        self._update = update
        for optimizer in self._session.optimizers if update != WHOLE or self._chunked else ():
            if optimizer not in self._chunked:
                self._chunked[optimizer] = OptimizerInBackward(optimizer, self.watch.device)
                self._until_the_end.enter_context(self._chunked[optimizer].installed())
            self._chunked[optimizer].drops_gradients = is_dropping = update in (DROPPING, IN_BACKWARD)
            if is_dropping and self._trainer.accumulate_grad_batches == 1:  # an earlier plan has left them
                optimizer.zero_grad()

    def _follow(self, choice: Choice) -> None:
        spare = self.watch.budget - choice.peak - choice.search.footprint(choice.plan).activations
        has_room = spare > _ROOM_FOR_SPEED and not self._retries and self._budgeting.replanner(self._kind).is_roomy
        on_engine = choice.layout.engine != "torch"
        self._session.use_plan(choice.layout.blocks, choice.plan, on_engine=on_engine, has_room=has_room)

    def _saving(self, kind: str, choice: Choice) -> AbstractContextManager[None]:
        if not (self._offload and self._budgeting.may_offload and kind == TRAINING):
            return nullcontext()
        headroom = choice.search.least_activations(choice.plan)
        self._offload.planned, self._offload.headroom = choice.plan.offloaded, headroom
        return self._offload.saving()

    def _measure(self, arguments: Sequence[Any], usage: Mapping[str, Usage]) -> None:
        def learn() -> None:
            rise = self.watch.fullest - self.watch.settled()
            gradients = sum(each.nbytes for each in weights if each.requires_grad) * (not had_gradients)
            offloaded = self._offload.most_away if self._offload else 0
            self._follow(self._budgeting.learn(arguments, max(rise, 0) + gradients, offloaded, usage))

        weights = list(self._session.job.model.parameters())
        settings = self._session.settings  # offloaded ones do not stay, and resident ones are planned for throughout
        had_gradients = settings.offload if settings.stage else any(weight.grad is not None for weight in weights)
        self._attempt.enter_context(self.watch.measuring())
        self._measured = learn

    # Running out of memory

    def surviving(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a step's forward and backward pass. If an allocation or a replay fails, repeats them on a new plan."""
        with ExitStack() as repeating:
            repeating.callback(self._end_step)
            for attempt in count():
                try:
                    with self._attempt:
                        result = step(*args, **kwargs)
                    break
                except Exception as error:
                    is_mismatch = isinstance(error, RecomputeError) and self._session.options.recompute is None
                    if not (is_mismatch or failed_allocation(error)):
                        raise
                    if obstacle := self._why_no_retry(attempt):
                        error.add_note(f"Under {self._budgeting.asked} the batch was not run again, as {obstacle}.")
                        raise
                    failure = None if is_mismatch else summary(error)
                assert self._undo
                repeating.enter_context(self._undo.taken_back())
                gc.collect()  # the failed step's graph
                if failure:
                    self._tighten_after(attempt, failure)
            self._correct()
        return result

    def updating(self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[], Any]) -> Any:
        """Makes an optimizer's step. Under manual optimization it lies within the training step."""
        if not (undo := self._undo):
            return step()
        replanner = self._budgeting.replanner(TRAINING)
        is_last = undo.updates + 1 == self._updates_in_last_step
        needed = sum(weight.nbytes for weight in weights_of(optimizer))
        is_planned = (
            replanner.choice and not replanner.is_measuring and replanner.choice.peak + needed <= self.watch.budget
        )
        return undo.updating(optimizer, closure, step, may_copy=bool(is_planned) and not is_last)

    def _why_no_undo(self) -> str | None:
        if self._session.job.ranks.size > 1:
            return "the other ranks had gone on with the step"
        if self._update == IN_BACKWARD and self._kind == TRAINING:
            return "some weights had been updated during its backward pass"
        return None if self._session.backend.is_repeatable else "ZeRO had taken part of its gradients"

    def _why_no_retry(self, attempt: int) -> str | None:
        if attempt == _RETRIES:
            return "it has failed under the tightest plan too. Less memory is free than the budget allows for"
        return self._undo.obstacle() if self._undo else self._why_no_undo() or "it failed before the step began"

    def _tighten_after(self, attempt: int, failure: str) -> None:
        self._budgeting.replanner(self._kind).tighten(math.inf if attempt else _FIRST_TIGHTENING)
        if device_of(self.watch.device).is_host:
            heap.map_each_tensor()
        self._retries += 1
        self._session.job.notices.say(
            "retry",
            f"An allocation failed within {self._budgeting.asked}, at step {self._trainer.global_step} ({failure}). "
            "The step was taken back, and runs again under a tighter plan.",
        )

    def _end_step(self) -> None:
        if self._undo and self._kind == TRAINING:
            self._updates_in_last_step = self._undo.updates
        self._undo = self._measured = None

    # Learning from a step

    def _correct(self) -> None:
        watch, replanner = self.watch, self._budgeting.replanner(self._kind)
        excess = self.enter(f"between two steps, after step {self._trainer.global_step}")
        self._most_offloaded = max(self._most_offloaded, self._offload.most_away if self._offload else 0)
        if self._measured:
            self._measured()
        elif (shortfall := max(watch.fullest + _NEAR_MISS, excess.peak if excess else 0) - watch.budget) > 0:
            replanner.tighten(_CORRECTION, at_least=shortfall)
        elif self._offload and replanner.choice and self._kind == TRAINING:
            replanner.offload_at_least(self._offload.most_away)

    def _on_full_tier(self, error: OSError) -> None:
        self._budgeting.may_offload = False
        self._budgeting.replanner(TRAINING).review(surely=True)
        self._session.job.notices.say(
            "tier", f"Activations can no longer be written to `offload_path` ({error}). The budget goes on without it."
        )

    # Saying so

    def enter(self, phase: str) -> Excess | None:
        """Begins a phase of the run, and warns if the last one has passed the budget."""
        if excess := self.watch.enter(phase):
            self._say(excess)
        return excess

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self.watch.phase
        self.enter(name)
        yield
        self.enter(outer)

    def _say(self, excess: Excess) -> None:
        """Each rank speaks for itself, and of each cause once, unless it takes notably more."""
        cause = re.sub(r"\d+", "", excess.code or excess.phase)
        if cause not in self._excesses or excess.peak > _NOTABLY_HIGHER * self._excesses[cause].peak:
            self._excesses[cause] = excess
            warnings.warn(self._worded(excess), MemOptWarning, stacklevel=2)

    def _worded(self, excess: Excess) -> str:
        ranks = self._session.job.ranks
        whose = f"The memory of rank {ranks.rank}" if ranks.size > 1 else "Memory"
        code = f", while it ran {excess.code}" if excess.code else ""
        return f"{whose} peaked at {size(excess.peak)}, above {self._budgeting.asked}, {excess.phase}{code}."

    def added_to(self, report: Report) -> Report:
        replanners = self._budgeting.replanners
        planned = [each.choice for each in replanners.values() if each.choice and not each.is_measuring]
        training = replanners[TRAINING].choice if TRAINING in replanners else None
        return replace(
            report,
            memory_budget=self.watch.budget,
            predicted_peak=max((choice.peak for choice in planned), default=None),
            loss_rows=training.plan.loss_rows if training else None,
            measured_peak=device_of(self.watch.device).peak(),
            offloaded_activations=self._most_offloaded,
            retried_steps=self._retries,
            budget_excesses=tuple(map(self._worded, self._excesses.values())),
            budget_notes=tuple(self._budgeting.notes),
        )
