"""Puts a Trainer and the strategy's options in the planner's terms, and a plan in the user's."""

import importlib
import importlib.util
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt._native import return_freed_memory
from lightning_memopt._notices import listed
from lightning_memopt.device.footprint import in_use, size
from lightning_memopt.errors import PlanningError
from lightning_memopt.options import Options
from lightning_memopt.parallel.data import selection
from lightning_memopt.parallel.data.settings import Training, ZeroSettings
from lightning_memopt.planner.prediction import MIB
from lightning_memopt.planner.profile import Profile
from lightning_memopt.planner.search import Search
from lightning_memopt.planner.setting import HOST, MODES, Plan, Setting, Sharding
from lightning_memopt.trainer.dry_run import DryRun

_BASELINE_STEP = 16 * MIB


def training_of(trainer: Trainer) -> Training:
    is_by_value = getattr(trainer.gradient_clip_algorithm, "value", None) == "value"
    return Training(
        is_fitting=trainer.state.fn in ("fit", None),
        precision=str(trainer.precision),
        clip_norm=0.0 if is_by_value else trainer.gradient_clip_val or 0.0,
        accumulation=trainer.accumulate_grad_batches,
        is_manual=not getattr(trainer.lightning_module, "automatic_optimization", True),
        callbacks=frozenset(base.__name__ for each in trainer.callbacks for base in type(each).__mro__),  # type: ignore[attr-defined]
        broadcast_buffers=lightning.ddp_arguments(trainer.strategy).get("broadcast_buffers", True),
    )


def setting_for(trainer: Trainer, options: Options) -> Setting:
    if (device := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
        raise PlanningError(f"Memory can be planned for a CPU and for CUDA, but not for {device}.")
    with trainer.precision_plugin.forward_context():  # it depends on Lightning's release
        caches_casts = torch.is_autocast_cache_enabled() and not options.zero.shards_weights
    return Setting(
        device=device,
        engine=options.engine,
        precision=str(trainer.precision),
        ranks=trainer.world_size // options.tensor_parallel,
        accumulation=trainer.accumulate_grad_batches,
        caches_casts=caches_casts,
        chunked_loss=options.chunked_loss,
        replaces_checkpointing=options.replaces_checkpointing,
        ddp_buckets=not lightning.ddp_arguments(trainer.strategy).get("gradient_as_bucket_view"),
        disk=options.zero.offload_path is not None,
    )


def process_bytes(device: torch.device, engine: str) -> int:
    """What the process holds, once it has imported the runtime and returned what it has freed."""
    if engine == "ort":
        with suppress(ImportError):  # the engine will name the extra
            importlib.import_module("onnxruntime")
    return_freed_memory()
    return in_use(device)


def as_baseline(count: int) -> int:
    """Resident memory differs a little from run to run, which should seldom change the plan."""
    return _BASELINE_STEP * -(-count // _BASELINE_STEP)


def open_modes(options: Options, setting: Setting, blocks: Iterable[str]) -> dict[str, tuple[str, ...]]:
    modes = MODES if options.recompute is None else (options.recompute,) + (HOST,) * (options.recompute == "layer")
    return dict.fromkeys(blocks, tuple(mode for mode in modes if mode != HOST or setting.device == "cuda"))


def as_set(options: Options) -> Sharding:
    """Returns the sharding that the options ask for without a budget's help."""
    return _sharding(options.zero, options.zero.stage, options.zero.offload)


def _sharding(zero: ZeroSettings, stage: int, offload: str | None) -> Sharding:
    backend = selection.planned_backend(zero, to_disk=bool(offload and zero.offload_path))
    return Sharding(stage, offload, backend if stage else None)


def open_shardings(options: Options, setting: Setting) -> list[Sharding]:
    """Returns those that agree with what the user set, and that can save memory on this hardware."""
    zero = options.zero
    stages = range(zero.stage, 2 if options.tensor_parallel > 1 else 4) if options.stage_is_open else [zero.stage]
    can_offload = zero.offload is None and (setting.disk or setting.device == "cuda")
    shardings = []
    for stage in stages:
        if stage == zero.stage or setting.ranks > 1:
            shardings.append(_sharding(zero, stage, zero.offload))
        if can_offload and stage >= (3 if setting.disk else 1):
            shardings += [_sharding(zero, stage, offload) for offload in ["optimizer", *["all"] * (stage == 3)]]
    return shardings


def choose_sharding(
    shardings: list[Sharding],
    search_among: Callable[[list[Sharding]], Search],
    budget: int,
    why_not: Callable[[Sharding], str | None],
) -> tuple[Search, Plan | None, str]:
    """Returns the fastest plan with a sharding that would run, and why others were left out. The first is as set."""
    search = search_among(shardings)
    plan = search.fastest(budget)
    if plan and plan.sharding == shardings[0]:
        return search, plan, ""
    reasons = {each: why_not(each) for each in shardings[1:]}
    if not (reason := next(filter(None, reasons.values()), None)):
        return search, plan, ""
    search = search_among([each for each in shardings if not reasons.get(each)])
    return search, search.fastest(budget), f"Some ZeRO settings were left out, as {reason}."


def obstacles(
    dry_run: DryRun, profile: Profile, trainer: Trainer, options: Options, device: torch.device
) -> Callable[[Sharding], str | None]:
    """Returns a function that says why a budget must not choose a sharding."""

    @cache
    def obstacle(backend: str, stepped_on: torch.device) -> str | None:
        unused = listed(sorted(dry_run.state.optimized - profile.trained)) if profile.trained is not None else ""
        if dry_run.state.update.is_guess:
            return "the optimizer could not be probed (set `zero_stage` to use it anyway)"
        with dry_run.own_optimizers() as optimizers:
            return selection.why_not_planned(
                backend, dry_run.module, training_of(trainer), optimizers, stepped_on, unused
            )

    def why_not(sharding: Sharding) -> str | None:
        if options.zero.stage or not sharding.backend:  # the user has asked for ZeRO, and set-up will see to it
            return None
        return obstacle(sharding.backend, torch.device("cpu") if sharding.offload else device)

    return why_not


def described(plan: Plan) -> str:
    counts = Counter(plan.recompute.values())
    modes = ", ".join(f'"{mode}" for {counts[mode]}' for mode in MODES if counts[mode])
    parts = [
        f"recompute {modes} of {counts.total()} blocks" if counts else "no blocks",
        f"ZeRO stage {plan.sharding.stage}",
    ]
    parts += [f'offload "{plan.sharding.offload}"'] if plan.sharding.offload else []
    parts += [f"the loss in pieces of {plan.loss_rows} tokens"] if plan.loss_rows else []
    return "; ".join(parts)


def as_python(arguments: Mapping[str, Any]) -> str:
    """The call that builds the strategy. What is None is left out."""
    written = {name: json.dumps(value) if isinstance(value, str) else repr(value) for name, value in arguments.items()}
    return f"MemOptStrategy({', '.join(f'{name}={text}' for name, text in written.items() if text != 'None')})"


def as_budget(count: int) -> str:
    """The shortest `memory_budget` that is no less."""
    return f"{-(-count * 10 // 2**30) / 10:g}GiB" if count > 10 * 2**30 else f"{-(-count // MIB)}MiB"


def nothing_fits(
    options: Options, budget: int, search: Search, batch_size: int, in_parts: Callable[[int], Search | None], note: str
) -> PlanningError:
    """`in_parts` gives the search for a batch that is cut into that many parts, and accumulated."""
    assert options.memory_budget
    plan, asked = search.smallest(), options.memory_budget.described(budget)
    peak = search.footprint(plan)
    lines = [
        f'{asked} is too small. The smallest that fits is memory_budget="{as_budget(peak.total)}".',
        f"That plan has {described(plan)}. At its peak: {peak}.",
    ]

    def fits(parts: int) -> bool:
        smaller = in_parts(parts)
        return smaller is not None and smaller.peak(smaller.smallest()) <= budget

    divisors = [parts for parts in range(2, batch_size + 1) if batch_size % parts == 0]
    if divisors and fits(divisors[-1]):
        parts = divisors[bisect_left(divisors, True, hi=len(divisors) - 1, key=fits)]
        accumulation = search.predictors[0].setting.accumulation * parts
        lines.append(
            f"A batch size of {batch_size // parts} with accumulate_grad_batches={accumulation} would fit, and makes "
            "the same global batch."
        )
    else:
        rest = size(replace(peak, activations=0).total)
        lines.append(
            f"No smaller batch would fit: {rest} is not activations. More devices, or an `offload_path` to a disk, "
            "would take weights and optimizer state off this one."
        )
    if options.recompute in ("off", "selective"):
        lines.append(f'recompute="{options.recompute}" is set. Leave it unset for the budget to choose.')
    return PlanningError("\n".join([*lines, note]).strip())
