"""`memopt plan`: what a recipe would need, on any hardware, without its weights or its data."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import lightning as L
import torch
from omegaconf import DictConfig, OmegaConf

from lightning_memopt import MemOptStrategy
from lightning_memopt.budget.plan import Hardware, Plan
from lightning_memopt.budget.prediction import Predictor
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.cli import output
from lightning_memopt.cli.config import build, compose
from lightning_memopt.device import Accelerator
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.options import Options
from lightning_memopt.parallel.tensor.model import as_one_rank
from lightning_memopt.trainer import planning
from lightning_memopt.trainer.dry_run import DryRun, batch_size_of, batch_tensors
from lightning_memopt.trainer.planner import Choice, Given, Planner
from lightning_memopt.trainer.refusal import nothing_fits
from lightning_memopt.trainer.sharding_choice import choose_sharding, worthwhile_updates
from lightning_memopt.waiting import waiting

_HELP = """usage: memopt plan [KEY=VALUE ...]

Predicts a recipe's peak memory on each device. With `strategy.memory_budget` it finds the fastest plan that fits.
It takes the overrides of `memopt train`, and the hardware need not be here:

  memopt plan recipe=pretrain model=llama_7b trainer.accelerator=cuda trainer.devices=8 strategy.memory_budget=22GiB"""
_ALTERNATIVES = 3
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
    ranks = devices * config.trainer.get("num_nodes", 1)
    if ranks % options.tensor_parallel:
        raise ConfigurationError(f"tensor_parallel={options.tensor_parallel} does not divide {ranks} devices.")
    here = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "logger": False, "enable_checkpointing": False}
    trainer = build(config.trainer, **here)
    options = options.with_backend(trainer.precision)
    hardware = replace(planning.hardware_for(trainer, options), device=device, ranks=ranks // options.tensor_parallel)
    model, batch = _without_weights(config, trainer)
    split = as_one_rank(model, options.tensor_parallel_plan, options.tensor_parallel)
    purpose = "traces of the step" + ", on batches up to the largest that fits" * bool(options.memory_budget)
    with split if options.tensor_parallel > 1 else nullcontext(), waiting(purpose):
        dry_run = DryRun(model, options.layers, hardware)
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
    hardware = dry_run.hardware
    if (asked := options.memory_budget) is None:
        predictor = Predictor(dry_run.profile(batch), dry_run.state, hardware, _process(hardware)[0])
        modes = dict.fromkeys(dry_run.blocks, options.recompute or "off")
        as_set = Plan(modes, planning.as_set(options), None, predictor.useful_heap_room)
        return [*_described(Search([predictor], Choices({})), as_set), _call(as_set, options, written)]
    if asked.is_share and not (hardware.is_on_host or Accelerator.count()):
        raise ConfigurationError(f"memory_budget={asked.written} is a share of a GPU that is not here. Give a size.")
    budget, planner = asked.bytes_on(torch.device(hardware.device, 0), devices), Planner(dry_run, options)
    given = Given(planning.open_shardings(options, hardware), cache(partial(_process, hardware)), hardware.accumulation)
    here = torch.device(hardware.device if Accelerator.count() else "cpu")
    given = replace(given, updates=worthwhile_updates(dry_run, trainer, here))
    choose = partial(planner.choose, [batch], limit=budget)
    choice, given, note = choose_sharding(choose, given, budget, planner, trainer, here)
    batch_size = batch_size_of(batch)
    if choice.peak > budget:

        def fits(rows: int) -> bool:
            return (
                choose(replace(given, accumulation=given.accumulation * batch_size // rows), rows=rows).peak <= budget
            )

        raise nothing_fits(planner, budget, choice, choice.peak, batch_size, fits, note)
    largest = _largest_batch(planner, batch, given, budget, choice)
    return [
        *_described(choice.search, choice.plan),
        *_alternatives(choice, budget),
        f"The largest batch that fits is {'about ' * (_step(largest) > 1)}{largest} on each device.",
        _call(choice.plan, options, written),
    ]


def _process(hardware: Hardware) -> tuple[int, int]:
    """This process has imported what a training process would."""
    held = planning.process_bytes(torch.device("cpu"), hardware.engine) if hardware.is_on_host else 0
    return planning.as_baseline(held), 0


def _largest_batch(planner: Planner, batch: Any, given: Given, budget: int, choice: Choice) -> int:
    """Each trace takes seconds. But the lowest peak grows almost in a line with the batch, so few are needed."""

    def lowest_peak(found: Choice) -> int:
        return found.search.peak(found.search.smallest())

    fitting, failing = batch_size_of(batch), math.inf
    earlier, rows = (fitting, lowest_peak(choice)), 4 * fitting
    while failing > fitting + _step(fitting):
        found = planner.choose([batch], given, 0, rows)
        peak = lowest_peak(found)
        if not found.layout.splits:  # finer blocks are better at some sizes only
            given = replace(given, layout=found.layout)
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


def _described(search: Search, plan: Plan) -> list[str]:
    peak, [predictor] = search.footprint(plan), search.predictors
    rows = [*vars(peak).items(), ("peak", peak.total)]
    on_cpu = predictor.hardware.is_on_host
    if (held := predictor.host_bytes(plan)) and not on_cpu:
        rows.append(("in host memory", held))
    if on_disk := predictor.cost(plan).disk_bytes() + plan.offloaded * on_cpu:
        rows.append(("on disk", on_disk))
    table = [f"  {kind:<15}{size(count):>10}" for kind, count in rows]
    return [f"Plan: {planning.described(plan)}.", "\n".join(["On each device, at the moment of the peak:", *table])]


def _alternatives(choice: Choice, budget: int) -> list[str]:
    """Lists the best plan of each other kind: with another sharding, other modes, or with or without offload."""
    search, best = choice.search, dict[Any, Plan]()
    for plan in (choice.plan, *search.all_that_fit(budget)):
        best.setdefault((plan.sharding[:3], frozenset(plan.recompute.values()), bool(plan.offloaded)), plan)
    lines = [
        f"  {choice.seconds / search.seconds(plan):.2f}x  {planning.described(plan)}"
        for plan in list(best.values())[1 : 1 + _ALTERNATIVES]
    ]
    return (
        ["\n".join(["The next-best plans that fit, with their predicted speed against it:", *lines])] if lines else []
    )


def _call(plan: Plan, options: Options, written: Any) -> str:
    defaults = MemOptStrategy.__init__.__kwdefaults__ or {}
    arguments = {name: value for name, value in written.items() if name in defaults and value != defaults[name]}
    arguments |= {"zero_stage": plan.sharding.stage or None, "offload": plan.sharding.offload}
    if plan.sharding.stage and not options.zero.stage:  # under bf16-true a stage that is set by hand chooses otherwise
        arguments["zero_backend"] = plan.sharding.backend
    return f"strategy = {planning.as_python(arguments)}"
