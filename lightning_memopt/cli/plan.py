"""`memopt plan`: what a recipe would need, on any hardware, without its weights or its data."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch
from omegaconf import DictConfig, OmegaConf

from lightning_memopt import MemOptStrategy
from lightning_memopt.cli import output
from lightning_memopt.cli.config import build, compose
from lightning_memopt.device.footprint import size
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.options import Options
from lightning_memopt.parallel.tensor.model import as_one_rank
from lightning_memopt.planner.prediction import Predictor
from lightning_memopt.planner.search import Choices, Search
from lightning_memopt.planner.setting import Plan, Setting
from lightning_memopt.trainer import planning
from lightning_memopt.trainer.dry_run import DryRun, batch_size_of, batch_tensors

_HELP = """usage: memopt plan [KEY=VALUE ...]

Predicts a recipe's peak memory on each device. With `strategy.memory_budget` it finds the fastest plan that fits.
It takes the overrides of `memopt train`, and the hardware need not be here:

  memopt plan recipe=pretrain model=llama_7b trainer.accelerator=cuda trainer.devices=8 strategy.memory_budget=22GiB"""
_DEVICES = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "auto": "cuda" if torch.cuda.is_available() else "cpu"}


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
    setting = replace(planning.setting_for(trainer, options), device=device, ranks=ranks // options.tensor_parallel)
    model, batch = _without_weights(config, trainer)
    split = as_one_rank(model, options.tensor_parallel_plan, options.tensor_parallel)
    with split if options.tensor_parallel > 1 else nullcontext():
        dry_run = DryRun(model, options.layers, setting)
        search, chosen = _choose(dry_run, batch, trainer, options, setting, devices)
    parameters = sum(weight.numel() for weight in model.parameters())
    shape = " x ".join(map(str, batch_tensors(batch)[0].shape))
    heading = f"{parameters:,} parameters, {trainer.precision}, on {ranks} x {device}, with a batch of {shape} on each."
    return "\n\n".join([heading, *_sections(search, chosen, options, OmegaConf.to_object(config.strategy))])


def _hardware(trainer: DictConfig) -> tuple[str, int]:
    if (device := _DEVICES.get(trainer.accelerator)) is None:
        raise ConfigurationError(f"trainer.accelerator={trainer.accelerator} cannot be planned for. Use cpu or cuda.")
    if str(devices := trainer.devices) in ("auto", "-1"):
        devices = torch.cuda.device_count() if device == "cuda" else 1
    count = int(devices) if str(devices).isdigit() else len([one for one in str(devices).split(",") if one.strip()])
    if not count:
        raise ConfigurationError("Set `trainer.devices` to the number of devices on each node.")
    return device, count


def _without_weights(config: DictConfig, trainer: L.Trainer) -> tuple[L.LightningModule, Any]:
    data = build(config.data) if config.get("data") else None
    with torch.device("meta"):
        model = build(config.model)
        model.trainer = trainer
        model.configure_model()
    if not hasattr(owner := data or model, "example_batch"):
        raise ConfigurationError(
            f"`memopt plan` reads no data, so {type(owner).__name__} needs a method `example_batch()` that returns a "
            "batch of the largest shapes."
        )
    return model, owner.example_batch()


def _choose(
    dry_run: DryRun, batch: Any, trainer: L.Trainer, options: Options, setting: Setting, devices: int
) -> tuple[Search, Plan]:
    def search_for(choices: Choices, parts: int) -> Search:
        predictor = first if parts == 1 else replace(first, profile=dry_run.profile(batch, parts))
        return Search(
            [replace(predictor, setting=replace(setting, accumulation=setting.accumulation * parts))], choices
        )

    profile = dry_run.profile(batch)
    # This process has imported what a training process would.
    held = planning.process_bytes(torch.device("cpu"), options.engine) if setting.device == "cpu" else 0
    first = Predictor(profile, dry_run.state, setting, planning.as_baseline(held))
    if (asked := options.memory_budget) is None:
        modes = dict.fromkeys(dry_run.blocks, options.recompute or "off")
        return search_for(Choices({}), 1), Plan(modes, planning.as_set(options), None, first.useful_heap_room)
    if asked.is_share and setting.device == "cuda" and not torch.cuda.is_available():
        raise ConfigurationError(f"memory_budget={asked.written} is a share of a GPU that is not here. Give a size.")
    budget = asked.bytes_on(torch.device(setting.device, 0), devices)
    open_modes = planning.open_modes(options, setting, dry_run.blocks)
    here = torch.device(setting.device if torch.cuda.is_available() else "cpu")
    search, chosen, note = planning.choose_sharding(
        planning.open_shardings(options, setting),
        lambda shardings: search_for(Choices(open_modes, shardings), 1),
        budget,
        planning.obstacles(dry_run, profile, trainer, options, here),
    )
    if chosen is None:
        in_parts = partial(search_for, search.choices)
        raise planning.nothing_fits(options, budget, in_parts(1), batch_size_of(batch), in_parts, note)
    return search, chosen


def _sections(search: Search, chosen: Plan, options: Options, written: Any) -> list[str]:
    peak, [predictor] = search.footprint(chosen), search.predictors
    rows = [*vars(peak).items(), ("peak", peak.total)]
    rows += (
        [("in host memory", held)]
        if (held := predictor.host_bytes(chosen)) and predictor.setting.device != "cpu"
        else []
    )
    sections = [
        f"Plan: {planning.described(chosen)}.",
        "\n".join(f"  {kind:<15}{size(count):>10}" for kind, count in rows),
    ]
    if options.memory_budget and options.recompute:
        sections[0] += " The config fixes the recompute; `strategy.recompute=null` leaves it to the budget."
    defaults = MemOptStrategy.__init__.__kwdefaults__ or {}
    arguments = {name: value for name, value in written.items() if name in defaults and value != defaults[name]}
    arguments |= {"zero_stage": chosen.sharding.stage or None, "offload": chosen.sharding.offload}
    if chosen.sharding.stage and not options.zero.stage:  # a stage that is set by hand would choose differently
        arguments["zero_backend"] = chosen.sharding.backend
    return [*sections, f"strategy = {planning.as_python(arguments)}"]
