"""`memopt plan`: what a recipe would need, on any hardware, without its weights or its data."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch
from omegaconf import DictConfig, OmegaConf

from lightning_memopt import MemOptStrategy
from lightning_memopt.budget import sharding
from lightning_memopt.budget.baseline import process_bytes, rounded
from lightning_memopt.budget.batches import batch_size_of, batch_tensors
from lightning_memopt.budget.forecast.dry_run import DryRun
from lightning_memopt.budget.forecast.planner import Forecaster
from lightning_memopt.budget.lightning import Loop, hardware_for
from lightning_memopt.budget.lossy import lossy_savings
from lightning_memopt.budget.plan import WHOLE, Hardware, Plan
from lightning_memopt.budget.planner import Constraints, Solution
from lightning_memopt.budget.prediction import Predictor
from lightning_memopt.budget.refusal import nothing_fits
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.budget.wording import as_python, described
from lightning_memopt.cli import output
from lightning_memopt.cli.config import build, compose
from lightning_memopt.device import Accelerator
from lightning_memopt.device.footprint import MIB, size
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.optim.probe import is_per_parameter
from lightning_memopt.options import Options
from lightning_memopt.parallel.tensor.model import as_one_rank
from lightning_memopt.trainer.loop import training_of
from lightning_memopt.waiting import waiting

_HELP = """usage: memopt plan [KEY=VALUE ...]

Predicts a recipe's peak memory on each device. With `strategy.memory_budget` it finds the fastest plan that fits.
It takes the overrides of `memopt train`, and the hardware need not be here:

  memopt plan recipe=pretrain model=llama_7b trainer.accelerator=cuda trainer.devices=8 strategy.memory_budget=22GiB"""
_ALTERNATIVES = 3
# Round figures for a GPU that is not here: what lies outside the allocator, and what its process holds on the host.
_CONTEXT, _NCCL, _HOST_PROCESS = 600 * MIB, 400 * MIB, 2048 * MIB
_DEVICES = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "auto": "cuda" if Accelerator.count() else "cpu"}


def main(overrides: list[str]) -> None:
    if {"-h", "--help"} & set(overrides):
        print(_HELP)
        return
    with output.calm():
        print(plan(compose(overrides)))


def plan(config: DictConfig) -> str:
    strategy = build(config.strategy)
    if not isinstance(strategy, MemOptStrategy):
        raise ConfigurationError("`memopt plan` needs `strategy=memopt`.")
    device, devices = _hardware(config.trainer)
    options = strategy._options.usable_on(device)
    here = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "logger": False, "enable_checkpointing": False}
    trainer = build(config.trainer, **here)
    options = options.with_backend(trainer.precision)
    ranks = devices * (nodes := config.trainer.get("num_nodes", 1))
    hardware = replace(hardware_for(trainer, options, options.mesh_shape(ranks, nodes)), device=device)
    model, batch = _without_weights(config, trainer)

    def split(*, even: bool) -> AbstractContextManager[None]:
        size = options.tensor_parallel
        return as_one_rank(model, options.tensor_parallel_plan, size, even=even) if size > 1 else nullcontext()

    with split(even=options.zero.backend == "deepspeed"):
        dry_run = DryRun(model, options.layers, hardware)
    purpose = "traces of the step" + ", on batches up to the largest that fits" * bool(options.memory_budget)
    with split(even=True), waiting(purpose):
        sections = _sections(dry_run, batch, trainer, options, devices, OmegaConf.to_object(config.strategy))
    counted = getattr(model, "parameter_count", None)  # if some are packed, as 4-bit ones are
    parameters = counted() if counted else sum(weight.numel() for weight in model.parameters())
    shape = " x ".join(map(str, batch_tensors(batch)[0].shape))
    heading = f"{parameters:,} parameters, {trainer.precision}, on {ranks} x {device}, with a batch of {shape} on each."
    return "\n\n".join([heading, *sections])


def _hardware(trainer: DictConfig) -> tuple[str, int]:
    if (device := _DEVICES.get(trainer.accelerator)) is None:
        raise ConfigurationError(f"trainer.accelerator={trainer.accelerator} cannot be planned for. Use cpu or cuda.")
    if str(devices := trainer.devices) in ("auto", "-1"):
        devices = Accelerator.count() if device == "cuda" else 1
    count = int(devices) if str(devices).isdigit() else len([one for one in str(devices).split(",") if one.strip()])
    if not count:
        raise ConfigurationError("Set `trainer.devices` to the number of devices on each node.")
    return device, count


def _without_weights(config: DictConfig, trainer: L.Trainer) -> tuple[L.LightningModule, Any]:
    data = build(config.data) if config.get("data") else None
    with torch.device("meta"):
        model = build(config.model)
        trainer.strategy.connect(model)
        model.trainer = trainer
        model.configure_model()
    if not hasattr(owner := data or model, "example_batch"):
        raise ConfigurationError(
            f"`memopt plan` reads no data, so {type(owner).__name__} needs a method `example_batch()` that returns a "
            "batch of the largest shapes."
        )
    return model, owner.example_batch()


def _sections(
    dry_run: DryRun, batch: Any, trainer: L.Trainer, options: Options, devices: int, written: Any
) -> list[str]:
    hardware, state = dry_run.hardware, dry_run.state
    if (asked := options.memory_budget) is None:
        predictor = Predictor(dry_run.profile(batch), state, hardware, _process(hardware))
        modes = dict.fromkeys(dry_run.blocks, options.recompute or "off")
        as_set = Plan(modes, sharding.as_set(options), None, predictor.useful_heap_room)
        return [*_described(Search([predictor], Choices({})), as_set, devices), _call(as_set, options, written)]
    if asked.is_share and not (hardware.is_on_host or Accelerator.count()):
        raise ConfigurationError(f"memory_budget={asked.written} is a share of a GPU that is not here. Give a size.")
    budget, forecaster = asked.bytes_on(torch.device(hardware.device, 0), devices), Forecaster(dry_run, options, batch)
    constraints, note = _constraints(dry_run, trainer, options)
    best, batch_size = forecaster.solve(constraints, budget), batch_size_of(batch)

    def fits(rows: int) -> bool:
        accumulating = replace(constraints.hardware, accumulation=hardware.accumulation * batch_size // rows)
        return forecaster.solve(replace(constraints, hardware=accumulating), budget, rows).peak <= budget

    if best.peak > budget:
        lossy = lossy_savings(dry_run.module, dry_run.blocks.values(), state, best.footprint)
        raise nothing_fits(
            options,
            budget,
            best,
            step="training_step",
            needed=best.peak,
            batch_size=batch_size,
            fits=fits,
            lossy=lossy,
            note=note,
        )
    largest = _largest_batch(partial(forecaster.smallest, constraints), batch_size, budget, best)
    return [
        *_described(best.search, best.plan, devices),
        *_alternatives(best, budget),
        f"The largest batch that fits is {'about ' * (_step(largest) > 1)}{largest} on each device.",
        _call(best.plan, options, written),
    ]


def _constraints(dry_run: DryRun, trainer: L.Trainer, options: Options) -> tuple[Constraints, str]:
    """Also returns why some shardings were left out."""
    engine = options.engine if options.engine_is_chosen else "torch"
    hardware, optimizers = replace(dry_run.hardware, engine=engine, is_enforced=True), dry_run.optimizers
    first, *others = sharding.open_shardings(options, hardware)
    about = dry_run.module, training_of(trainer), optimizers
    reasons = {each: sharding.obstacle(each, options, hardware, *about) for each in others}
    shardings = [first, *(each for each in others if not reasons[each])]
    is_apart = optimizers and all(is_per_parameter(each, torch.device("cpu")) for each in optimizers)
    updates = Loop(trainer).exact_updates(optimizers) if is_apart and hardware.is_alone else (WHOLE,)
    updates = sharding.worthwhile(updates, dry_run.state)
    reason = next(filter(None, reasons.values()), None)
    constraints = Constraints(dry_run.state, hardware, shardings, _process(dry_run.hardware), updates=updates)
    return constraints, f"Some ZeRO settings were left out, as {reason}." if reason else ""


def _process(hardware: Hardware) -> int:
    """This process has imported what a training process would."""
    if hardware.is_on_host:
        return rounded(process_bytes(torch.device("cpu"), hardware.engine))
    return _CONTEXT + _NCCL * (not hardware.is_alone)


def _largest_batch(smallest_for: Callable[[int], Solution], fitting: int, budget: int, best: Solution) -> int:
    """Each trace takes seconds. But the lowest peak grows almost in a line with the batch, so few are needed."""
    failing = math.inf
    earlier, rows = (fitting, best.search.peak(best.search.smallest())), 4 * fitting
    while failing > fitting + _step(fitting):
        peak = smallest_for(rows).peak
        fitting, failing = (rows, failing) if peak <= budget else (fitting, rows)
        slope = (peak - earlier[1]) / (rows - earlier[0])
        guess = rows + (budget - peak) / slope if slope > 0 else 4 * rows
        earlier, rows = (
            (rows, peak),
            int(min(max(guess, fitting + _step(fitting)), failing - _step(fitting), 16 * rows)),
        )
    return fitting


def _step(rows: int) -> int:
    """The peak is jagged, so to find the last row of hundreds would take dozens of traces."""
    return max(1, rows // 50)


def _described(search: Search, plan: Plan, devices: int) -> list[str]:
    peak, [predictor] = search.footprint(plan), search.predictors
    rows = [*vars(peak).items(), ("peak", peak.total)]
    on_cpu = predictor.hardware.is_on_host
    if (held := predictor.host_bytes(plan)) and not on_cpu:
        rows.append(("in host memory", held))
    if on_disk := predictor.cost(plan).disk_bytes() + plan.offloaded * on_cpu:
        rows.append(("on disk", on_disk))
    table = [f"  {kind:<15}{size(count):>10}" for kind, count in rows]
    # Until it is sharded, each process has the model as it was built. At stage 3 that can lie on a disk.
    each_process = (
        peak.total if on_cpu else _HOST_PROCESS + max(held, predictor.state.weights * (plan.sharding.stage < 3))
    )
    node = f"A node with {devices} of them needs about {size(devices * each_process)} of host memory, and its loaders'."
    return [f"Plan: {described(plan)}.", "\n".join(["On each device, at the moment of the peak:", *table, node])]


def _alternatives(choice: Solution, budget: int) -> list[str]:
    """Lists the best plan of each other kind: with another sharding, other modes, or with or without offload."""
    search, best = choice.search, dict[Any, Plan]()
    for plan in (choice.plan, *search.all_that_fit(budget)):
        best.setdefault((plan.sharding.kind, frozenset(plan.recompute.values()), bool(plan.offloaded)), plan)
    lines = [
        f"  {choice.seconds / search.seconds(plan):.2f}x  {described(plan)}"
        for plan in list(best.values())[1 : 1 + _ALTERNATIVES]
    ]
    return (
        ["\n".join(["The next-best plans that fit, with their predicted speed against it:", *lines])] if lines else []
    )


def _call(plan: Plan, options: Options, written: Any) -> str:
    defaults = MemOptStrategy.__init__.__kwdefaults__ or {}
    arguments = {name: value for name, value in written.items() if name in defaults and value != defaults[name]}
    arguments |= {"zero_stage": plan.sharding.stage or None, "offload": plan.sharding.offload}
    arguments["zero_group_size"] = sharding.settings_for(plan.sharding, options.zero).group_size
    if plan.sharding.stage and not options.zero.stage:  # under bf16-true a stage that is set by hand chooses otherwise
        arguments["zero_backend"] = plan.sharding.backend
    return f"strategy = {as_python(arguments)}"
