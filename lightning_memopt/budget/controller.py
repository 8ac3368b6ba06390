"""Plans one run from what its steps have measured. `enforcement.py` carries the plans out."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch.optim import Optimizer

from lightning_memopt.blocks.discovery import find_blocks
from lightning_memopt.budget import sharding as zero
from lightning_memopt.budget.baseline import Baseline
from lightning_memopt.budget.batches import Shapes
from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.history import History, Measurement
from lightning_memopt.budget.lightning import Loop
from lightning_memopt.budget.plan import UNSHARDED, WHOLE, Sharding
from lightning_memopt.budget.planner import Candidate, Constraints, Solution, solve
from lightning_memopt.budget.state import ModelState, Update, state_of
from lightning_memopt.budget.wording import as_budget, described_sharding
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.budget import room_on
from lightning_memopt.device.footprint import MIB, Footprint, size
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.device.watch import GpuWatch, MemoryWatch
from lightning_memopt.optim.probe import is_per_parameter
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.session import Session

TRAINING = "training_step"

_STILL_TO_COME = 48 * MIB  # on a CPU, between set-up and the first batch: loaders, loggers, callbacks
JITTER = 16 * MIB  # of resident memory, between two runs of one program
_HOST_SHARE = 0.8  # of what is free, for a GPU's offload. Pinned pages cannot be reclaimed
_MOST_RESHARDINGS = 4


class Budgeting:
    """Build it, and call its methods for set-up and training, on every rank."""

    def __init__(self, loop: Loop, session: Session) -> None:
        options, job = session.options, session.job
        assert options.memory_budget
        self._loop, self._session, self._options, self._ranks = loop, session, options, job.ranks
        self.hardware = replace(loop.hardware(options), is_training=job.training.is_fitting, is_enforced=True)
        processes, device = job.training.processes, device_of(job.device)
        asked = options.memory_budget.bytes_on(job.device, processes)
        if device.in_use() > asked / 4:
            gc.collect()  # an earlier run's model must not count
        self.watch = (MemoryWatch if device.is_host else GpuWatch)(job.device, asked, session.trim)
        self.budget = self.watch.budget = min(job.ranks.gather(self.watch.budget))
        self.asked = options.memory_budget.described(asked if self.hardware.is_on_host else self.budget)
        self.host_room = min(job.ranks.gather(_HOST_SHARE * HOST.share(HOST.free(), processes)))
        self._beside_steps = loop.beside_steps() if device.is_host and job.training.is_fitting else 0
        self.baseline = Baseline(session)
        self.sharding = zero.as_set(options) if job.training.is_fitting or options.zero.shards_weights else UNSHARDED
        self.next_sharding: Sharding | None = None  # that the run must move to
        self.may_offload = True
        self.notes: list[str] = []
        self.histories: dict[str, History] = {}
        self.state = self._state_of(())
        self.shardings = zero.open_shardings(options, self.hardware) if job.training.is_fitting else [self.sharding]
        self.left_out = ""  # why some shardings could not be chosen
        self._most_resident: float = math.inf  # on mapped files, where it can change at any step
        self._reshardings = 0
        self._is_per_parameter = cache(partial(is_per_parameter, device=job.device))
        self._conditions: Any = None
        self._model: set[Any] | None = None
        if asked > (room := room_on(job.device, processes) if device.is_host else self.budget) * 1.01:
            job.notices.say(
                "above capacity",
                f"memory_budget={options.memory_budget.written!r} is more than the {size(room)} "
                "that each process has here.",
            )

    def history(self, step: str) -> History:
        return self.histories.setdefault(step, History(self.budget))

    @property
    def training_choice(self) -> Solution | None:
        """Is None until the training step's memory is known."""
        return current.solution if (current := self.history(TRAINING).current) else None

    @property
    def accumulation(self) -> int:
        return self._loop.accumulation

    @property
    def host_room_for_activations(self) -> float:
        return self.host_room - cost_of(self.sharding, self.state, self.hardware).host_bytes()

    # Choosing ZeRO

    def before_optimizers(self) -> ZeroSettings:
        """Leaves out the optimizers' state, since only the Trainer may build them."""
        if not self.hardware.is_training:
            # Only weights that would take over half of the room have gone to files.
            last = zero.open_shardings(self._options, self.hardware)[-1]
            if any(self._ranks.gather(any(map(is_on_file, self._session.job.model.parameters())))):
                self.sharding = last if last.offload == "all" else self.sharding
            return self._settings() if self.sharding.offload else self._options.zero
        self.state = replace(self.state, update=Update(0, 0))
        self._leave_out_unusable(())
        self._choose_by_state()
        return self._settings()

    def with_optimizers(self, optimizers: Sequence[Optimizer], resumed: Mapping[str, Any]) -> ZeroSettings:
        """`resumed` has the sharding that a checkpoint's run had come to, and its budget."""
        if not self.hardware.is_training:
            return self._session.settings
        self.state = self._state_of(optimizers)
        if self.state.update.is_guess:
            self._session.job.notices.say(
                "optimizer", "The optimizer could not be probed, so `memory_budget` takes it for Adam."
            )
        if self._leave_out_unusable(optimizers):
            self.sharding = self.shardings[0]
        self._choose_by_state()
        budget = self._session.budget or 0
        kind = resumed.get("stage"), resumed.get("offload"), bool(resumed.get("group_size"))
        earlier = [each for each in self.shardings if each.kind == kind]
        if earlier and budget <= 1.05 * resumed.get("budget", 0):
            most = self.sharding.resident if self.sharding.offload else math.inf
            self.sharding = earlier[0]._replace(resident=int(min(resumed.get("resident", 0), most)))
        return self._settings()

    def _choose_by_state(self) -> None:
        if len(self.shardings) > 1 or self.shardings[0].is_divisible:
            held = self._held() + _STILL_TO_COME * self.hardware.is_on_host
            constraints = replace(self.constraints(TRAINING, 0), baseline=max(self._ranks.gather(held)))
            self._adopt(
                zero.by_state(replace(constraints, shardings=self.shardings), self.budget, may_move_up=self.can_move)
            )

    def _leave_out_unusable(self, optimizers: Sequence[Optimizer]) -> bool:
        """Returns whether there were any. The first sharding is the one that the options ask for."""
        job, (first, *others) = self._session.job, zero.open_shardings(self._options, self.hardware)
        about = self._options, self.hardware, job.model, job.training, optimizers
        everyone = self._ranks.gather([zero.obstacle(each, *about) for each in others])
        reasons = [next(filter(None, each), None) for each in zip(*everyone, strict=True)]
        if reason := next(filter(None, reasons), None):
            self.shardings = [first, *(each for each, why in zip(others, reasons, strict=True) if not why)]
            self.left_out = f"Some ZeRO settings were left out, as {reason}."
        return bool(reason)

    def _adopt(self, sharding: Sharding) -> None:
        """A run only ever moves to a sharding that holds less."""
        self.sharding = sharding._replace(resident=0) if sharding.is_mapped(self.hardware) else sharding
        later = self.shardings[[each.kind for each in self.shardings].index(sharding.kind) :]
        self.shardings = [
            each for each in later if each.stage >= sharding.stage and (each.offload or not sharding.offload)
        ]

    def _settings(self) -> ZeroSettings:
        return zero.settings_for(self.sharding, self._options.zero)

    @property
    def can_move(self) -> bool:
        return self._options.zero.backend != "deepspeed"

    @property
    def may_reshard(self) -> bool:
        is_open = len(self.shardings) > 1 or (self.sharding.resident and not self.sharding.is_mapped(self.hardware))
        return bool(is_open) and self.can_move and self._reshardings < _MOST_RESHARDINGS

    @contextmanager
    def resharding(self) -> Iterator[ZeroSettings]:
        assert self.next_sharding
        self._adopt(self.next_sharding)
        self.next_sharding, self._reshardings = None, self._reshardings + 1
        self._most_resident = math.inf
        self.note(f"`memory_budget` moves to {described_sharding(self.sharding)}, now that a step has been measured.")
        with self.setting_up():
            yield self._settings()
        self.histories.clear()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        with self.baseline.setting_up(), self.watch.measuring():
            yield

    # During the run

    def plan(self, step: str, shapes: Shapes) -> Solution | None:
        """Returns the plan for a step on such a batch, or None if that has to be measured."""
        history, is_training = self.history(step), step == TRAINING
        has_changed = is_training and self._model is not None and not self._model_now() <= self._model
        conditions = (self._loop.accumulation, self.updates(), self.may_offload) if is_training else self._conditions
        flags = [has_changed, history.is_due or conditions != self._conditions]
        flags += [not each.covers(shapes, history.limit) for each in history.measurements]
        has_changed, is_due, *is_larger = map(bool, self._planners(step).highest(flags))
        self._conditions = conditions
        if has_changed:
            self.state = self._state_of(self._session.optimizers)
            for each in self.histories.values():
                each.forget()
        if is_due:
            history.agree(self.gather(step))
            self.may_offload = all(self.gather(step)(self.may_offload))
        covering = [each for each, flag in zip(history.measurements, is_larger, strict=False) if not flag]
        if not covering:
            return None
        history.current = measurement = covering[0]
        if measurement.is_stale:
            measurement.solution, measurement.is_stale = self._solve(step, measurement.candidates), False
            if is_training:
                self._warn_unless_fitting(measurement)
        return measurement.solution

    def learn(self, step: str, shapes: Shapes, candidates: Sequence[Candidate]) -> Solution:
        """Returns the plan that follows from a measured step. If none fits, it is the smallest."""
        peers = self._planners(step) if self.sharding.is_in_lockstep else self._ranks.tensor
        candidates = [_for_all_ranks(each) for each in zip(*peers.gather(candidates), strict=False)]
        if step == TRAINING:
            self._model = self._model_now() | (self._model or set())  # frozen weights keep their state, and may thaw
        measurement = Measurement(shapes, candidates, self._solve(step, candidates))
        self.history(step).add(measurement)
        return measurement.solution

    def _model_now(self) -> set[Any]:
        """Returns what a measurement depends on besides the batch: weights that train, and the blocks' obstacles."""
        blocks, weights = self._session.blocks.every, self._session.job.model.parameters()
        obstacles = {(each.name, why) for each in blocks for why in (each.recompute.obstacle, each.slicing.obstacle)}
        return {weight for weight in weights if weight.requires_grad} | {each for each in obstacles if each[1]}

    def updates(self) -> tuple[str, ...]:
        """Returns the ways in which the optimizers may step now."""
        optimizers = self._session.optimizers
        is_open = self.hardware.is_training and not self.sharding.stage and self._ranks.size == 1 and optimizers
        if not is_open or self.state.trainable < zero.NOTABLE or not all(map(self._is_per_parameter, optimizers)):
            return (WHOLE,)
        return zero.worthwhile(self._loop.exact_updates(optimizers), self.state)

    def resting(self, sharding: Sharding | None = None) -> Footprint:
        return cost_of(sharding or self.sharding, self.state, self.hardware).resting()

    def movable(self) -> int:
        """Returns the most that another sharding could take off the device now."""
        return self.state.weights + self.state.trainable + self.baseline.optimizer_state()

    def resident(self, solution: Solution) -> int:
        """Returns how much of the state stays out of mapped files. It only ever shrinks, or it would go to and fro."""
        self._most_resident = min(self._most_resident, solution.plan.sharding.resident)
        return int(self._most_resident)

    def least_for_state(self) -> int:
        constraints = self.constraints(TRAINING, self._held())
        among = self.shardings if self.may_reshard else [self.sharding]
        return solve([Candidate.of_state_alone(0, self.state)], replace(constraints, shardings=among), 0).peak

    def held(self) -> int:
        """Returns what the process holds besides the model, without the watch's overhead."""
        state, planned = self.state, replace(self.resting(), gradients=self.state.trainable)
        if self.sharding.offload:
            planned = replace(planned, optimizer=int(state.update.state * state.trainable))
        return self.baseline.held(planned)

    def _held(self) -> int:
        return self.held() + self.watch.overhead + self._beside_steps

    def gather(self, step: str) -> Callable[[Any], list[Any]]:
        return self._planners(step).gather

    def _planners(self, step: str) -> Group:
        """Returns the ranks that plan such a step together. Data-parallel ones may differ in their evaluation."""
        return self._ranks.world if step == TRAINING else self._ranks.tensor

    def constraints(self, step: str, held: int | None = None) -> Constraints:
        is_training = step == TRAINING
        hardware = replace(self.hardware, is_training=is_training, accumulation=self._loop.accumulation)
        is_chosen = self._options.engine_is_chosen
        is_movable = self.sharding.is_mapped(hardware) or not self._session.is_prepared
        return Constraints(
            self.state,
            hardware if is_chosen else replace(hardware, engine="torch"),
            [self.sharding],
            0,
            max(self.gather(step)(self._held())) if held is None else held,
            updates=self.updates(),
            host_room=self.host_room,
            may_offload=self.may_offload,
            most_resident=self._most_resident if is_movable else None,
            compiled=frozenset([self._options.recompute or "layer"]),
        )

    def _solve(self, step: str, candidates: Sequence[Candidate]) -> Solution:
        return self.history(step).solve(candidates, self.constraints(step), self.budget)

    def _state_of(self, optimizers: Sequence[Optimizer]) -> ModelState:
        session = self._session
        with self._ranks.failing_together(), session.job.placements.local():
            blocks = (
                session.blocks.usual if session.is_prepared else find_blocks(session.job.model, self._options.layers)
            )
            state = state_of(session.job.model, blocks, optimizers, self.hardware)
        state = self._ranks.tensor.gather(state)[-1]  # its part of a vocabulary is the largest
        return state if self.hardware.is_training else replace(state, trainable=0)

    def note(self, line: str) -> None:
        self.notes.append(line)
        self._loop.log(line)

    def _warn_unless_fitting(self, measurement: Measurement) -> None:
        if measurement.solution.peak > self.budget and len(self.updates()) > 1:
            self._session.job.notices.say(
                "no longer fits",
                f"From step {self._loop.step} on no plan fits {self.asked}, as the gradients must now be kept or the "
                f"process holds more. The run goes on, and needs "
                f'memory_budget="{as_budget(measurement.solution.peak + JITTER)}".',
            )


def _for_all_ranks(candidates: Sequence[Candidate]) -> Candidate:
    modes: dict[str, Sequence[str]] = {}
    for name, own in (item for each in candidates for item in each.modes.items()):
        modes[name] = [mode for mode in modes.get(name, own) if mode in own]
    measured = dict(item for each in candidates for item in each.measured.items())
    return Candidate([each.profiles[0] for each in candidates], modes, measured, candidates[0].finer)
