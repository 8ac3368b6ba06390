"""What the planner expects of a running Trainer, whatever its strategy, and what it would try next."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._compat.torch import PLANNER
from lightning_memopt.budget.plan import MODES, Hardware, Plan
from lightning_memopt.budget.prediction import Predictor
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.device.budget import room_on
from lightning_memopt.device.footprint import Footprint, size
from lightning_memopt.errors import PlanningError
from lightning_memopt.options import Options
from lightning_memopt.trainer import planning
from lightning_memopt.trainer.dry_run import DryRun
from lightning_memopt.trainer.strategy import StrategyMixin

_WORTH_SAVING = 0.95  # of the peak
_WORTH_SPEEDING = 0.97  # of the step time
_ROOMY = 0.8  # of the device


@dataclass(frozen=True)
class Forecast:
    peak: Footprint
    saved: Mapping[str, int]  # by each block, for the backward pass
    budget: int | None
    advice: str


def forecast(trainer: Trainer, batch: Any, *, baseline: int, out_of_memory: bool = False) -> Forecast:
    """`baseline` is what the process held before the first step, besides weights, gradients and optimizer state."""
    strategy = trainer.strategy
    ours = strategy if isinstance(strategy, StrategyMixin) else None
    if not ours and not lightning.is_plain(strategy):
        raise PlanningError(f"There is no prediction for {type(strategy).__name__}.")
    if obstacle := PLANNER.obstacle() or lightning.obstacle_to(lightning.PLANNER, trainer):
        raise PlanningError(f"There is no prediction: {obstacle}.")
    room = 0 if out_of_memory else _ROOMY * room_on(strategy.root_device, trainer.num_devices)
    options = (
        (ours._options if ours else Options()).usable_on(strategy.root_device.type).with_backend(trainer.precision)
    )
    if ours and (budgeting := ours._run.budgeting) and (choice := budgeting.training_choice):
        search, plan = choice.search, choice.plan
        modes = dict.fromkeys(plan.recompute, (options.recompute,) if options.recompute else MODES[:3])
        advice = _advice_on_budget(Search(search.predictors, Choices(modes, [plan.sharding])), plan, room)
        return Forecast(search.footprint(plan), _saved(search.predictors[0], plan), budgeting.budget, advice)

    hardware = planning.hardware_for(trainer, options)
    with ours._run.session.suspended() if ours else nullcontext():
        predictor, blocks = _predictor(trainer, options, hardware, batch, baseline)
    shardings = planning.open_shardings(replace(options, stage_is_open=True), hardware)
    search = Search([predictor], Choices(dict.fromkeys(blocks, MODES[:3]), shardings))
    plan = Plan(
        dict.fromkeys(blocks, options.recompute or "off"),
        planning.as_set(options),
    )
    plan = replace(plan, heap_room=predictor.useful_heap_room)
    if not ours:  # only for its memory: the rates are too rough to compare two engines' times
        plain = replace(hardware, engine="torch", chunked_loss=False, replaces_checkpointing=False, is_plain=True)
        predictor, _ = _predictor(trainer, options, plain, batch, baseline)
    peak = predictor.peak(replace(plan, heap_room=predictor.useful_heap_room))
    return Forecast(peak, _saved(predictor, plan), None, _advice(search, peak, search.seconds(plan), room))


def _predictor(
    trainer: Trainer, options: Options, hardware: Hardware, batch: Any, baseline: int
) -> tuple[Predictor, list[str]]:
    dry_run = DryRun(trainer.lightning_module, options.layers, hardware)
    buckets = dry_run.state.trainable if hardware.ranks > 1 and hardware.ddp_buckets and not options.zero.stage else 0
    return Predictor(dry_run.profile(batch), dry_run.state, hardware, baseline - buckets), list(dry_run.blocks)


def _saved(predictor: Predictor, plan: Plan) -> dict[str, int]:
    return {name: costs[plan.recompute[name]].kept for name, costs in predictor.profile.blocks.items()}


def _advice(search: Search, peak: Footprint, seconds: float, room: float) -> str:
    """A faster setting if there is room for it; else the fastest of those that save memory."""
    heap_room = search.predictors[0].useful_heap_room
    plans = [
        Plan(dict.fromkeys(search.choices.modes, mode), sharding, None, heap_room)
        for sharding in search.choices.shardings
        for mode in MODES[:3]
    ]
    faster = [plan for plan in plans if search.seconds(plan) < _WORTH_SPEEDING * seconds and search.peak(plan) < room]
    smaller = [plan for plan in plans if search.peak(plan) < _WORTH_SAVING * peak.total]
    if not (candidates := [plan for plan in faster if plan in smaller] or faster or smaller):
        return _last_resort(peak)
    plan = min(candidates, key=search.seconds)
    mode = next(iter(plan.recompute.values()), "off")
    call = planning.as_python(
        {"recompute": mode, "zero_stage": plan.sharding.stage or None, "offload": plan.sharding.offload}
    )
    outcome = _outcome(search, plan, peak, seconds)
    return f"Try {call}: {outcome}. Or set `memory_budget`, which chooses for each block."


def _advice_on_budget(search: Search, plan: Plan, room: float) -> str:
    peak, seconds = search.footprint(plan), search.seconds(plan)
    other = search.fastest(room)
    if other is None or search.seconds(other) >= _WORTH_SPEEDING * seconds:
        other = search.smallest()
        if search.peak(other) >= _WORTH_SAVING * peak.total:
            return _last_resort(peak)
    budget = planning.as_budget(search.peak(other))
    return f'Try memory_budget="{budget}": {_outcome(search, other, peak, seconds)}.'


def _outcome(search: Search, plan: Plan, peak: Footprint, seconds: float) -> str:
    time = f"about {search.seconds(plan) / seconds:.2f}x the step time"
    return f"a predicted peak of {size(search.peak(plan))} against {size(peak.total)}, at {time}"


def _last_resort(peak: Footprint) -> str:
    if peak.activations > peak.weights + peak.gradients + peak.optimizer:
        return "No setting would save much more. Halve the batch size and double `accumulate_grad_batches`."
    return (
        "No recompute setting would save much more, as activations are the smaller part. To shrink the rest, spread it "
        'over more devices with `zero_stage`, or move it to a disk with offload="all" and `offload_path`.'
    )
