"""Puts a Trainer and the strategy's options in the planner's terms, and a plan in the user's."""

import importlib
import importlib.util
import json
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.budget.plan import MODES, WHOLE, Hardware, Plan, Sharding
from lightning_memopt.device import device_of, heap
from lightning_memopt.device.footprint import MIB, size
from lightning_memopt.errors import PlanningError
from lightning_memopt.options import Options
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings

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
        processes=trainer.num_devices,
    )


def batches_left(trainer: Trainer, batch_idx: int = 0) -> int | None:
    """Returns None if the run has no end, or a callback may well end it before that."""
    limits = [math.inf]
    if trainer.max_epochs not in (None, -1):
        limits.append((trainer.max_epochs - trainer.current_epoch) * trainer.num_training_batches - batch_idx)
    if trainer.max_steps != -1:
        limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    may_stop = trainer.early_stopping_callback or any(hasattr(each, "time_remaining") for each in trainer.callbacks)  # type: ignore[attr-defined]
    return None if may_stop or min(limits) == math.inf else int(min(limits))


def hardware_for(trainer: Trainer, options: Options) -> Hardware:
    if (device := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
        raise PlanningError(f"Memory can be planned for a CPU and for CUDA, but not for {device}.")
    with trainer.precision_plugin.forward_context():  # it depends on Lightning's release
        caches_casts = torch.is_autocast_cache_enabled() and not options.zero.shards_weights
    return Hardware(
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
    heap.trim()
    return device_of(device).in_use()


def as_baseline(count: int) -> int:
    """Resident memory differs a little from run to run, which should seldom change the plan."""
    return _BASELINE_STEP * -(-count // _BASELINE_STEP)


def as_set(options: Options) -> Sharding:
    """Returns the sharding that the options ask for without a budget's help."""
    return _sharding(options.zero, options.zero.stage, options.zero.offload)


def _sharding(zero: ZeroSettings, stage: int, offload: str | None) -> Sharding:
    return Sharding(stage, offload, zero.backend if stage else None)


def open_shardings(options: Options, hardware: Hardware) -> list[Sharding]:
    """Returns those that agree with what the user set, and that can save memory on this hardware."""
    zero = options.zero
    stages = range(zero.stage, 2 if options.tensor_parallel > 1 else 4) if options.stage_is_open else [zero.stage]
    can_offload = zero.offload is None and hardware.can_offload
    shardings = []
    for stage in stages:
        if stage == zero.stage or hardware.ranks > 1:
            shardings.append(_sharding(zero, stage, zero.offload))
        if can_offload and stage >= (3 if hardware.disk else 1):
            # At stage 3 the PyTorch backend offloads as much as it must, of the weights too.
            kinds = ["optimizer"] * (stage < 3 or zero.backend != "torch") + ["all"] * (stage == 3)
            shardings += [_sharding(zero, stage, offload) for offload in kinds]
    return shardings


def described(plan: Plan) -> str:
    counts = Counter(plan.recompute.values())
    modes = ", ".join(f'"{mode}" for {counts[mode]}' for mode in MODES if counts[mode])
    parts = [
        f"recompute {modes} of {counts.total()} blocks" if counts else "no blocks",
        f"ZeRO stage {plan.sharding.stage}",
    ]
    kept = f", but for {size(plan.sharding.resident)} of the state" * bool(plan.sharding.resident)
    parts += [f'offload "{plan.sharding.offload}"{kept}'] if plan.sharding.offload else []
    parts += [f"the update {plan.sharding.update}"] if plan.sharding.update != WHOLE else []
    parts += [f"{size(plan.offloaded)} of activations offloaded"] if plan.offloaded else []
    parts += [f"the loss in pieces of {plan.loss_rows} tokens"] if plan.loss_rows else []
    return "; ".join(parts)


def as_python(arguments: Mapping[str, Any]) -> str:
    """The call that builds the strategy. What is None is left out."""
    written = {name: json.dumps(value) if isinstance(value, str) else repr(value) for name, value in arguments.items()}
    return f"MemOptStrategy({', '.join(f'{name}={text}' for name, text in written.items() if text != 'None')})"


def as_budget(count: int) -> str:
    """The shortest `memory_budget` that is no less."""
    return f"{-(-count * 10 // 2**30) / 10:g}GiB" if count > 10 * 2**30 else f"{-(-count // MIB)}MiB"
