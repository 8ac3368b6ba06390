"""What the planner makes of the recorded step, whatever the strategy, and what it would try next."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.budget.advice import (
    MeasuredStep,
    Moment,
    Offer,
    budget_for,
    faster_plan,
    measured_search,
    smaller_plans,
)
from lightning_memopt.budget.lightning import hardware_for
from lightning_memopt.budget.plan import Hardware, Plan, Sharding
from lightning_memopt.budget.search import Search
from lightning_memopt.budget.sharding import as_set, open_shardings
from lightning_memopt.budget.state import ModelState, state_of
from lightning_memopt.budget.wording import ACCUMULATION_CAVEAT, as_budget, as_python
from lightning_memopt.callbacks.report.recording import Recording
from lightning_memopt.callbacks.report.timeline import Point, other_of
from lightning_memopt.callbacks.report.tracker import Tracker
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.budget import room_on
from lightning_memopt.device.footprint import Footprint, size
from lightning_memopt.options import Options
from lightning_memopt.trainer.strategy import StrategyMixin

_FOLDER = "scratch"
_ROOMY = 0.8  # of the device
_MUCH = 0.25  # of the peak
_ACCUMULATION = (
    f"Half the batch size with twice the `accumulate_grad_batches` halves the activations, {ACCUMULATION_CAVEAT}."
)

GENERAL_ADVICE = (
    'Try MemOptStrategy(memory_budget="80%"). If that is too little, its error names a budget that fits. With an '
    f"`offload_path`, weights, optimizer state and activations can go to a disk. {_ACCUMULATION}"
)


@dataclass(frozen=True)
class Forecast:
    peak: Footprint
    saved: Mapping[str, int]  # by each block for the backward pass, where that is more than a measurement
    budget: int | None
    advice: str


def forecast(watch: Tracker, *, out_of_memory: bool) -> Forecast:
    """Runs nothing of the user's but a copy of the optimizer, on a probe."""
    trainer = watch.trainer
    ours = trainer.strategy if isinstance(trainer.strategy, StrategyMixin) else None
    options = (ours._options if ours else Options(engine="torch", stage_is_open=True)).usable_on(watch.device.type)
    options = replace(
        options.with_backend(trainer.precision), engine=options.engine if options.engine_is_chosen else "torch"
    )
    budgeting = ours._run.budgeting if ours else None
    choice = budgeting.training_choice if budgeting else None
    search, plan = (choice.search, choice.plan) if choice else _measured(watch, options)
    blocks = search.predictors[0].profile.blocks if choice or watch.is_cut_short else {}
    saved = {name: costs[plan.recompute[name]].kept for name, costs in blocks.items()}
    advice = _Advice(watch, options, search, plan, is_budgets=choice is not None)
    budget = budgeting.budget if budgeting else None
    text = advice.after_a_failure() if out_of_memory else advice.after_a_run(budget)
    return Forecast(search.footprint(plan), saved, budget, text)


def _measured(watch: Tracker, options: Options) -> tuple[Search, Plan]:
    assert watch.recorded
    assert watch.baseline is not None
    trainer, recording, blocks = watch.trainer, watch.recorded.recording, watch.taps.blocks
    is_ours = isinstance(trainer.strategy, StrategyMixin)
    hardware = replace(hardware_for(trainer, options), is_plain=not is_ours, is_enforced=True)
    state = state_of(trainer.lightning_module, blocks, trainer.optimizers, hardware)
    if not is_ours and not lightning.is_plain(trainer.strategy):
        state, hardware = _as_held(state, recording.timeline.points), replace(hardware, ranks=1)
    step = _step_of(recording)
    if watch.is_cut_short:
        step = step.completed({name: type(block) for name, block in blocks.items()}, state.trainable)
    # Autocast keeps its copies of the weights, whatever a block drops.
    step = replace(step, other=step.other + hardware.is_mixed * hardware.caches_casts * state.trainable // 2)
    return measured_search(step, state, hardware, as_set(options), watch.baseline)


def _as_held(state: ModelState, points: Sequence[Point]) -> ModelState:
    """Takes this rank's part for the whole model, since another strategy may have sharded it in a way of its own."""
    weights, gradients = (max(getattr(point.memory, kind) for point in points) for kind in ("weights", "gradients"))
    return replace(state, weights=weights, trainable=gradients or min(state.trainable, weights))


def _step_of(recording: Recording) -> MeasuredStep:
    points = recording.timeline.points
    moments = []
    for _, stretch in groupby(points, lambda point: point.stretch):
        highest = max(stretch, key=lambda point: point.memory.activations + point.memory.gradients)
        moments.append(Moment(highest.memory.activations, highest.memory.gradients, highest.phase == "forward"))
    return MeasuredStep(moments, recording.calls, points[-1].seconds, other_of(points))


class _Advice:
    def __init__(self, watch: Tracker, options: Options, search: Search, plan: Plan, *, is_budgets: bool) -> None:
        """A budget's own search counts all that the process takes of a GPU. The report measures only tensors."""
        self._options, self._device = options, device_of(watch.device)
        self._budget_for = partial(budget_for, device=self._device, is_whole=is_budgets or self._device.is_host)
        self._hardware = search.predictors[0].hardware
        self._is_ours = isinstance(watch.trainer.strategy, StrategyMixin)
        self._room = room_on(watch.device, watch.trainer.num_devices)
        self._reached, self._footprint = watch.peak.read(), search.footprint(plan)
        self._before = max(self._reached, self._footprint.total * (is_budgets or watch.is_cut_short))
        shardings, on_disk = _shardings(options, search)
        search = Search(search.predictors, replace(search.choices, host_room=_host_room(watch.trainer)))
        self._faster = faster_plan(search, plan, shardings, _ROOMY * self._room - self._budget_for(0))
        # What the run took beyond the prediction, in a hook or in validation, it may take under any plan.
        unexplained = max(self._reached - self._footprint.total, 0)
        offers = smaller_plans(search, plan, shardings, on_disk)
        self._smaller = [offer._replace(peak=offer.peak + unexplained) for offer in offers]

    def after_a_run(self, budget: int | None) -> str:
        first, *others = self._smaller
        saves, least = first.saves_on(self._before), self._budget_for(first.peak)
        least = min(least, budget) if budget and self._reached <= budget else least
        if saves and least != budget:
            lines = [f"Try {self._outcome(first)}."]
        else:
            lines = [
                f"The step fits {self._setting(least)}. Less may do: a budget that is too small names the smallest."
            ]
        for offer in others:
            if self._budget_for(offer.peak) < least:
                lines.append(f"With {self._tier(offer)} for the model's state, try {self._outcome(offer)}.")
        lines += [f"For speed, try {self._outcome(self._faster)}."] if self._faster else []
        return " ".join(lines + self._remarks(is_stuck=not saves))

    def after_a_failure(self) -> str:
        """What the process held is the most that it is known to get. A budget spends what is spare on speed."""
        held = min(self._reached + self._device.uncounted(), self._room)
        fitting = (offer for offer in self._smaller if self._budget_for(offer.peak) <= held)
        offer = next(fitting, self._smaller[-1])
        needed = self._budget_for(offer.peak)
        setting = self._setting(min(max(held, needed), self._room), offer)
        if needed <= held:
            line = f"Try {setting}, which the process held as it failed. The step should fit in {size(needed)}."
        else:
            line = f"Try {setting}. The step may need {size(needed)}, and the process held {size(held)} as it failed."
        return " ".join([line, *self._remarks(is_stuck=needed > held)])

    def _remarks(self, *, is_stuck: bool) -> list[str]:
        lines = [] if self._device.is_host else ["A budget also covers CUDA's context and the allocator's gaps."]
        if self._options.recompute:
            lines.append("Leave `recompute` unset, and a budget recomputes only as many blocks as it must.")
        if self._footprint.activations > _MUCH * self._footprint.total:
            if self._device.is_host and _would_gain_a_disk(self._hardware):
                lines.append("With an `offload_path`, activations can wait on a disk, for a smaller budget still.")
            lines += [_ACCUMULATION] * is_stuck
        return lines

    def _tier(self, offer: Offer) -> str:
        return "a folder on a local disk" if offer.needs_disk or self._options.zero.offload_path else "host memory"

    def _outcome(self, offer: Offer) -> str:
        return (
            f"{self._setting(self._budget_for(offer.peak), offer)}: a predicted peak of {size(offer.peak)} "
            f"against {size(self._before)}, at about {offer.slowdown:.2f}x the step time"
        )

    def _setting(self, budget: int, offer: Offer | None = None) -> str:
        """Under MemOptStrategy it gives only the options to change."""
        folder = _FOLDER if offer and offer.needs_disk else None
        call = as_python({"memory_budget": as_budget(budget), "offload_path": folder})
        return call[call.index("(") + 1 : -1] if self._is_ours else call


def _host_room(trainer: Trainer) -> float:
    return _ROOMY * HOST.share(HOST.capacity(), trainer.num_devices)


def _would_gain_a_disk(hardware: Hardware) -> bool:
    """Mapped files count towards a limit on addresses."""
    return not hardware.disk and HOST.address_limit() == math.inf


def _shardings(options: Options, search: Search) -> tuple[list[Sharding], list[Sharding]]:
    """Returns those that a budget could choose from, and those that an `offload_path` would open to it."""
    hardware, update = search.predictors[0].hardware, search.predictors[0].state.update

    def usable(hardware: Hardware) -> list[Sharding]:
        own, *others = open_shardings(options, hardware)
        exact = (each for each in others if update.is_elementwise or each.is_mapped(hardware))
        return [own, *(() if update.is_guess else exact)]

    return usable(hardware), usable(replace(hardware, disk=True))[1:] if _would_gain_a_disk(hardware) else []
