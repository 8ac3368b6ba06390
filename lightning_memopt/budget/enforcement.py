"""Holds a run to `memory_budget` while its steps run, whatever their plans have missed."""

import gc
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_memopt._compat.scoped import attributes
from lightning_memopt.blocks.activation_offload import ActivationOffload
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.budget.batches import Shapes, rows_of, shapes_of
from lightning_memopt.budget.controller import TRAINING, Budgeting
from lightning_memopt.budget.excesses import Excesses
from lightning_memopt.budget.lightning import Loop
from lightning_memopt.budget.measuring import BlockTree, Measuring
from lightning_memopt.budget.plan import DROPPING, IN_BACKWARD, IN_PARTS, WHOLE
from lightning_memopt.budget.planner import Solution
from lightning_memopt.budget.undo import Undo, Writes
from lightning_memopt.budget.verdict import Verdict
from lightning_memopt.budget.wording import described_sharding
from lightning_memopt.device import HOST, device_of, heap
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.mounts import is_in_memory
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.device.tiers import PinnedMemory
from lightning_memopt.errors import OverBudgetError, RecomputeError, summary
from lightning_memopt.optim.freed_gradient import free_gradients
from lightning_memopt.optim.in_backward import OptimizerInBackward
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.report import Report
from lightning_memopt.session import Session

_RETRIES = 3  # under half the activations, under the tightest plan, and as a measured step
_NEAR_MISS = 4 * MIB
_CORRECTION = 0.1  # of the activations
_ROOM_FOR_SPEED = 512 * MIB  # for keeping freed memory, and for a compilation that the plan does not count
_SPARE_COPY = 1 / 256  # of the budget, for weights that a step might write to
_UPDATES_TO_LEARN = 3  # what it does write to. A teacher that begins as a copy does not move in the first
_NO_HOOKS = "saved tensor hooks"  # in the error of `torch.func`
_REQUEST = re.compile(r"ried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")


class Enforcement:
    """Build it on every rank. It uses collectives only through `Budgeting` and a measured step."""

    def __init__(self, loop: Loop, session: Session, budgeting: Budgeting, reshard: Callable[[], None]) -> None:
        """`reshard` moves the run to `budgeting.next_sharding`, if there is one."""
        self._reshard = reshard
        self._loop, self._session, self._budgeting, self.watch = loop, session, budgeting, budgeting.watch
        job, folder = session.job, session.options.zero.offload_path
        with job.ranks.failing_together():
            self._tier = device_of(job.device).tier_below(folder) if budgeting.hardware.has_tier else None
        if self._tier and device_of(job.device).is_host and folder and is_in_memory(folder):
            job.notices.say("tmpfs", f"offload_path={folder} is kept in RAM, so what moves there still takes memory.")
        self._offload = ActivationOffload(self._tier, self.watch, self._on_full_tier) if self._tier else None
        self._verdict, self.excesses = Verdict(session, budgeting), Excesses(self.watch, job, budgeting.asked)
        self._retries = self._most_offloaded = 0
        self._tree: BlockTree | None = None
        self._followed: Solution | None = None
        self._writes = Writes()
        self._chunked: dict[Optimizer, OptimizerInBackward] = {}
        self._chunking = ExitStack()
        self._updates_in_last_step: int | None = None
        self._steps, self._is_in_update = 0, False
        self._updating = ExitStack()  # from the end of the optimizer's closure to the end of its step
        self.are_gradients_spent = True  # an update has used them
        self._refusal: OverBudgetError | None = None  # that waits until an update is complete
        # These last for one step.
        self._kind, self._update, self._batch = TRAINING, WHOLE, None
        self._shapes: Shapes = ()
        self._undo: Undo | None = None
        self._guard: MemoryGuard | None = None
        self._measuring: Measuring | None = None
        self._is_strict = False
        self._attempt = ExitStack()  # from a step's forward pass to the end of its backward pass

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.watch.running(), self._chunking:
            try:
                yield
            finally:
                if self._offload:
                    self._offload.close()

    def start_over(self) -> None:
        """Comes before the session gets another backend."""
        self._chunking.close()
        self._chunked, self._tree, self._followed, self._update = {}, None, None, WHOLE

    # One attempt at a step

    def forward(self, kind: str, step: Callable[[MemoryGuard], Any], batch: Any) -> Any:
        """Runs a step's forward pass under a plan for this batch, or measures it. Call it within `surviving`."""
        session, budgeting, history = self._session, self._budgeting, self._budgeting.history(kind)
        self._kind, self._batch, self._measuring = kind, batch, None
        self._shapes = shapes_of(batch)  # the step may change it
        last = history.current and history.current.solution
        if last and last.plan.sharding.earliness != 1 and not self.watch.has_room(last.needs[0]):
            history.review()  # something has come to stay, and it is not gradients that are about to be freed
        solution = None if self._is_strict else budgeting.plan(kind, self._shapes)
        if device_of(self.watch.device).is_host and HOST.may_lack_addresses(self.watch.budget):
            heap.map_each_tensor()  # or a failed attempt leaves them to the heap, in gaps that suit no other
        self._attempt.enter_context(HOST.reserve_addresses())
        self.excesses.enter(f"in `{kind}`{' or its backward pass' * (kind == TRAINING)}, at step {self._loop.step}")
        if kind != TRAINING and (training := budgeting.training_choice):
            self._attempt.callback(self._follow, training)
        if solution:
            self._prepare_planned(solution)
        else:
            self._prepare_measured()
        self.watch.fullest = 0
        offload = self._offload if budgeting.may_offload else None
        is_alone = not (session.tensor or budgeting.sharding.is_in_lockstep)  # else others would have to replay too
        may_recompute = kind == TRAINING and session.options.recompute is None and is_alone
        entries = solution.needs[1] if solution else {}
        guard = self._guard = MemoryGuard(self.watch, entries, offload, may_recompute=may_recompute and bool(solution))
        self._guard_gradients()  # the step may take gradients itself
        try:
            with offload.saving() if offload and kind == TRAINING else nullcontext():
                output = step(guard)
        finally:
            if guard.recomputed:
                history.recomputed |= guard.recomputed
                history.review()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if kind == TRAINING and self._update == IN_BACKWARD and IN_BACKWARD not in budgeting.updates():
            self._use_update(IN_PARTS)  # the step itself has changed a setting
        if kind == TRAINING and self._update == IN_BACKWARD and isinstance(loss, Tensor):
            for optimizer in self._chunked.values():
                self._attempt.enter_context(optimizer.during_backward(loss, session.blocks.modules, self._must_update))
        return output

    def _prepare_planned(self, solution: Solution) -> None:
        self._follow(solution)
        if solution.plan.sharding.earliness:
            self._free_spent_gradients()
        if self._kind == TRAINING:
            self._use_update(solution.plan.sharding.update)
        if self._offload and self._kind == TRAINING:
            self._offload.planned, self._offload.headroom = solution.plan.offloaded, solution.least_activations
            self._offload.overlaps = True
        if solution.peak <= self.watch.budget:
            self._attempt.enter_context(self.watch.enforcing())
        if self._why_no_undo() is None:
            self._allow_undo()

    def _prepare_measured(self) -> None:
        session, budgeting, is_training = self._session, self._budgeting, self._kind == TRAINING
        updates, resident = budgeting.updates(), 0
        if known := budgeting.history(self._kind).current or budgeting.history(TRAINING).current:
            more = known.more_for(self._shapes) if known is budgeting.history(self._kind).current else 0
            budgeting.history(self._kind).unmeasured = more + known.solution.footprint.activations * bool(more)
            resident = max(budgeting.resident(known.solution) - more, 0)
            if known.solution.plan.sharding.earliness or known.solution.peak + more > self.watch.budget:
                self._free_spent_gradients()
        if is_training:
            self._use_update(IN_PARTS if IN_PARTS in updates else WHOLE)
        if self._why_no_undo() is None or (is_training and not self._steps and self._offload):
            self._allow_undo()
        if isinstance(self._tier, PinnedMemory):
            self._tier.limit = budgeting.host_room_for_activations
        self._followed = None
        self._measuring = measuring = Measuring(
            session,
            budgeting,
            self._block_tree(),
            self._offload if budgeting.may_offload and is_training else None,
            resident=resident,
            is_training=is_training,
            is_strict=self._is_strict or self._verdict.is_strict,
        )
        # While the optimizer's state is still to come, the gradients have its room.
        is_needed = is_training and IN_BACKWARD in updates and measuring.missing_state < budgeting.state.trainable
        if is_needed and budgeting.least_for_state() <= self.watch.budget:
            self._use_update(IN_BACKWARD)
            measuring.meter.freed = self._freed
        if self._offload and is_training:
            self._offload.planned, self._offload.headroom, self._offload.overlaps = measuring.most_offloaded, 0, False
        self._attempt.enter_context(measuring.recording())

    def _block_tree(self) -> BlockTree:
        options = self._session.options
        is_on_engine = options.engine_is_chosen and options.engine != "torch"
        is_fixed = bool(options.layers) or is_on_engine or self._budgeting.sharding.is_in_lockstep
        self._tree = self._tree or BlockTree(self._session, is_fixed=is_fixed)
        return self._tree

    def _follow(self, solution: Solution) -> None:
        if solution is self._followed:
            return
        self._followed, session = solution, self._session
        spare = self.watch.budget - solution.peak - solution.footprint.activations
        has_room = spare > _ROOM_FOR_SPEED and not self._retries and solution.spares_nothing
        unknown = session.options.recompute or ("layer" if self._budgeting.hardware.is_training else "off")
        blocks, modes = self._block_tree().blocks_for(solution.modes, unknown)
        resident = self._budgeting.resident(solution)
        session.use_plan(blocks, modes, solution.plan.loss_rows, resident, self.watch, has_room=has_room)
        session.blocks.trim()  # the engine's free chunks have the sizes of other batches

    @property
    def _is_learning(self) -> bool:
        return self._steps < _UPDATES_TO_LEARN * self._loop.accumulation

    def _allow_undo(self) -> None:
        if self._undo:
            return
        model, writes, is_learning = self._session.job.model, self._writes, self._is_learning
        weights = list(model.parameters())
        # To read the files once more would slow each step down.
        watched = (each for each in weights if is_learning or not (self._session.mapped and is_on_file(each)))
        writes.begin_step(watched, self._batch)
        copied = set(writes.weights)
        if is_learning and self._budgeting.state.weights < _SPARE_COPY * self.watch.budget:
            copied.update(weight for weight in weights if not weight.requires_grad)
        others, writes_batch = self._loop.state_of_step(), writes.to_batch or is_learning
        self._undo = Undo(model, self._batch, others, copied, writes_batch=writes_batch)

    # Gradients and the update

    def before_backward(self) -> None:
        self.are_gradients_spent = False
        self._guard_gradients()
        if self._measuring:
            self._measuring.meter.before_backward()

    def _guard_gradients(self) -> None:
        """On a GPU a replay's verdict waits for the end of the backward pass, if the step could then be taken back."""
        if self._guard and device_of(self.watch.device).is_asynchronous:
            is_accumulating = bool(self._undo and self._undo.adds_to_gradients)
            self._guard.are_gradients_final = self._update == IN_BACKWARD or is_accumulating

    def _use_update(self, update: str) -> None:
        self._update = update
        if update != WHOLE and not self._is_in_update:
            self._hook_optimizers()
        for each in self._chunked.values():
            each.is_chunked, each.frees_gradients = update != WHOLE, update == IN_BACKWARD and not self._measuring

    def _hook_optimizers(self) -> None:
        """It has to come before their `step` begins, within which the plan is made."""
        for optimizer in set(self._session.optimizers) - self._chunked.keys():
            self._chunked[optimizer] = OptimizerInBackward(optimizer, self.watch.device, self._verdict.gradient_error())
            self._chunking.enter_context(self._chunked[optimizer].installed())

    def _free_spent_gradients(self) -> None:
        if self.are_gradients_spent and DROPPING in self._budgeting.updates():
            free_gradients(weights_of(self._session.optimizers[0]), self._verdict.gradient_error())

    def _must_update(self) -> bool:
        """A measured step updates during its backward pass only once the next gradients would not fit."""
        if not self._measuring:
            return True
        state, meter = self._budgeting.state, self._measuring.meter
        return meter.is_short_of(min(state.trainable - meter.arrived, state.outside_blocks + 2 * state.largest_block))

    def _freed(self) -> int:
        return sum(each.freed for each in self._chunked.values())

    def updating(self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[], Any]) -> Any:
        """Makes an optimizer's step. Under manual optimization it lies within the training step."""
        solution = None if self._measuring else self._budgeting.training_choice
        if undo := self._undo:
            weights = weights_of(optimizer)
            is_planned = solution and solution.peak + sum(each.nbytes for each in weights) <= self.watch.budget
            is_last = undo.updates + 1 == self._updates_in_last_step
            self._writes.updated.update(weights)
            result = undo.updating(optimizer, closure, step, may_copy=bool(is_planned) and not is_last)
        else:
            if optimizer not in self._chunked and len(self._budgeting.updates()) > 1:
                self._hook_optimizers()
            with self._updating, attributes(self, _is_in_update=True):
                result = step()
        self.are_gradients_spent = True
        for each in self._chunked.values():
            each.freed = 0
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal
        return result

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
                    failure = self._require_retry(error, attempt)
                assert self._undo
                repeating.enter_context(self._undo.taken_back())
                self._followed = None
                gc.collect()  # the failed step's graph
                if failure:
                    self._tighten_after(attempt, failure)
                if failure and self._kind == TRAINING and not self._is_in_update:
                    self._reshard()
            self._correct()
        solution = self._budgeting.training_choice
        if self._is_in_update and solution and solution.peak <= self.watch.budget:
            self._updating.enter_context(self.watch.enforcing())
        return result

    def _require_retry(self, error: Exception, attempt: int) -> str | None:
        """Raises unless the step can run again. Returns the summary of a failed allocation."""
        budgeting, failure = self._budgeting, failed_allocation(error)
        is_mismatch = isinstance(error, RecomputeError) and self._session.options.recompute is None
        refuses_hooks = _NO_HOOKS in str(error) and self._offload and budgeting.may_offload
        if not (is_mismatch or failure or refuses_hooks):
            raise error
        if refuses_hooks:
            budgeting.may_offload = False
            budgeting.note("`memory_budget` offloads no activations, as `torch.func` allows no saved-tensor hooks.")
        self._writes.look()
        is_repeatable = self._undo and refuses_hooks and self.are_gradients_spent  # no rank has begun its backward pass
        obstacle = None if is_repeatable else self._why_no_undo()
        if self._is_strict or attempt == _RETRIES:
            obstacle = "it has failed under the tightest plan too. Less memory is free than the budget allows for"
        obstacle = obstacle or (
            self._undo.obstacle(self._writes.changed()) if self._undo else "it failed before the step began"
        )
        if not obstacle:
            may_move = self._measuring and self._kind == TRAINING and budgeting.may_reshard and not self._is_in_update
            if (
                failure
                and may_move
                and self._reached(failure) > self.watch.budget >= self._reached(failure) - budgeting.movable()
            ):
                budgeting.next_sharding = budgeting.shardings[-1]
            return summary(error) if failure else None
        refusal = failure and self._measuring and self._verdict.after_failure(self._reached(failure), summary(failure))
        (refusal or error).add_note(f"Under {budgeting.asked} the batch was not run again, as {obstacle}.")
        if refusal:
            raise refusal from error
        if failure and self._measuring and len(budgeting.shardings) > 1:
            error.add_note(f"It may fit with {described_sharding(budgeting.shardings[-1])}, if you set that.")
        raise error

    def _reached(self, failure: BaseException) -> int:
        """Returns what the step would have taken with the allocation that failed, which its traceback still holds."""
        request = _REQUEST.search(str(failure))
        return self.watch.level() + (int(float(request[1]) * 1024 ** "bKMG".index(request[2][0])) if request else 0)

    def _why_no_undo(self) -> str | None:
        if self._session.job.ranks.size > 1:
            return "the other ranks had gone on with the step"
        if self._kind == TRAINING and self._update == IN_BACKWARD and (self._freed() or not self._measuring):
            return "some weights had been updated during its backward pass"
        return None if self._session.backend.is_repeatable else "ZeRO had taken part of its gradients"

    def _tighten_after(self, attempt: int, failure: str) -> None:
        self._is_strict = bool(self._measuring) or attempt == _RETRIES - 1
        if not self._measuring:
            self._budgeting.history(self._kind).tighten(math.inf if attempt else 0.5)
        if device_of(self.watch.device).is_host:
            heap.map_each_tensor()
        self._retries += 1
        self._session.job.notices.say(
            "retry",
            f"An allocation failed within {self._budgeting.asked}, at step {self._loop.step} ({failure}). "
            "The step was taken back, and runs again under a tighter plan.",
        )

    def _end_step(self) -> None:
        if self._undo and self._kind == TRAINING:
            self._updates_in_last_step = self._undo.updates
        self._steps += self._kind == TRAINING
        self._undo = self._measuring = self._batch = None
        self._is_strict = False
        self._writes.end_step()

    # Learning from a step

    def _correct(self) -> None:
        watch, history = self.watch, self._budgeting.history(self._kind)
        offloaded = self._offload.most_away if self._offload and self._kind == TRAINING else 0
        self._most_offloaded = max(self._most_offloaded, offloaded)
        if self._freed():
            self._writes.updated.update(weights_of(self._session.optimizers[0]))
        if self._measuring or self._is_learning:
            self._writes.look()
        if self._measuring:
            self._learn(self._measuring)
            return
        excess = self.excesses.enter(f"between two steps, after step {self._loop.step}")
        if (shortfall := max(watch.fullest + _NEAR_MISS, excess.peak if excess else 0) - watch.budget) > 0:
            history.tighten(_CORRECTION, at_least=shortfall)
        elif self._followed and offloaded > max(1.1 * self._followed.plan.offloaded + MIB, history.least_offloaded):
            history.least_offloaded = offloaded  # so that the next step need not run short first
            history.review()

    def _learn(self, measuring: Measuring) -> None:
        budgeting, kind = self._budgeting, self._kind
        solution = budgeting.learn(kind, self._shapes, measuring.candidates())
        refusal = self._verdict.refusal(
            kind,
            rows_of(self._shapes),
            could_take_less=measuring.meter.could_take_less,
            is_sanity_check=self._loop.is_sanity_checking,
        )
        self._measuring = None
        if self._is_strict:
            budgeting.history(kind).tighten(0.5)
        if self._tier and not solution.plan.offloaded:
            self._tier.trim()
        self._follow(solution)
        self.excesses.hold()
        self.excesses.enter(f"between two steps, after step {self._loop.step}")
        if refusal:
            self.excesses.discard()
        elif not self._verdict.pending:
            self.excesses.release()
        if kind == TRAINING:
            self._use_update(solution.plan.sharding.update)
            self._refusal = refusal if self._freed() else None  # the other weights are to be updated too
        elif training := budgeting.training_choice:
            self._follow(training)
        if refusal and not self._refusal:
            raise refusal

    def _on_full_tier(self, error: OSError) -> None:
        self._budgeting.may_offload = False
        where = "written to `offload_path`" if self._budgeting.hardware.is_on_host else "kept in host memory"
        self._session.job.notices.say(
            "tier", f"Activations can no longer be {where} ({error}). The budget goes on without it."
        )

    def added_to(self, report: Report) -> Report:
        planned = [each.solution for history in self._budgeting.histories.values() for each in history.measurements]
        training = self._budgeting.training_choice
        return replace(
            report,
            memory_budget=self.watch.budget,
            predicted_peak=max((each.peak for each in planned), default=None),
            loss_rows=training.plan.loss_rows if training else None,
            measured_peak=self.watch.peak(),
            offloaded_activations=self._most_offloaded,
            retried_steps=self._retries,
            budget_excesses=self.excesses.lines(),
            budget_notes=tuple(self._budgeting.notes),
        )
