"""The DeepSpeed configuration: ours, with the user's further settings merged in."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.data.settings import ZeroSettings

_OPTIMIZER_OFFLOAD = "zero_optimization.offload_optimizer"
_WEIGHT_OFFLOAD = "zero_optimization.offload_param"

# Elements. A bucket is extra memory on every rank, and a sub-group is what an offloaded step holds at once.
LARGEST_BUCKET = 1 << 24
SUB_GROUP = 1 << 22

# Settings that would change what is learned, or that Lightning decides, and what to use instead.
_REFUSED = {
    "optimizer": "return the optimizer from `configure_optimizers`",
    "scheduler": "return the scheduler from `configure_optimizers`",
    "train_batch_size": "the DataLoader sets the batch size",
    "train_micro_batch_size_per_gpu": "the DataLoader sets the batch size",
    "activation_checkpointing": "set `recompute`",
    "amp": "set `Trainer(precision=...)`",
    "bf16": "set `Trainer(precision=...)`",
    "bfloat16": "set `Trainer(precision=...)`",
    "fp16": "set `Trainer(precision=...)`",
    "torch_autocast": "set `Trainer(precision=...)`",
    "data_types": "set `Trainer(precision=...)`",
    "compile": "set `engine`",
    "tensor_parallel": "set `tensor_parallel`",
    f"{_OPTIMIZER_OFFLOAD}.nvme_path": "set `offload_path`",
    f"{_WEIGHT_OFFLOAD}.nvme_path": "set `offload_path`",
    **dict.fromkeys(
        (
            "hybrid_engine",
            "pipeline",
            "sequence_parallel_size",
            f"{_OPTIMIZER_OFFLOAD}.ratio",
            "zero_optimization.mics_shard_size",
            "zero_optimization.parameter_alignment",
            "zero_optimization.zenflow",
            "zero_optimization.zero_quantized_gradients",
            "zero_optimization.zero_quantized_nontrainable_weights",
            "zero_optimization.zero_quantized_weights",
        ),
        "it is not supported",
    ),
}


@dataclass(frozen=True)
class ModelSizes:
    """Element counts of whole tensors."""

    parameters: Sequence[int]
    blocks: Sequence[int]


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Settings by dotted name, without those that say "auto"."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        elif value != "auto":
            yield prefix + key, value


def check_against_strategy(settings: ZeroSettings) -> None:
    fixed = _fixed(settings)
    for name, value in leaves(settings.user_config):
        if name in fixed and value != fixed[name][0]:
            raise _conflict(name, value, fixed[name][1])
        if value and (advice := _refusal(name)) and not _is_precision_switch(name):
            raise _conflict(name, value, advice)


def check_against_trainer(settings: ZeroSettings, *, clip_norm: float, accumulate: int, precision: str) -> None:
    """A setting that repeats the Trainer's is harmless, since Lightning applies it."""
    decided = {
        "gradient_clipping": (clip_norm, "gradient_clip_val"),
        "gradient_accumulation_steps": (accumulate, "accumulate_grad_batches"),
        "bf16.enabled": (precision.startswith("bf16"), "precision"),
        "fp16.enabled": (precision.startswith("16"), "precision"),
    }
    for name, value in leaves(settings.user_config):
        if name in decided and value != decided[name][0]:
            raise _conflict(name, value, f"it contradicts the Trainer, so set `Trainer({decided[name][1]}=...)`")


def build(
    settings: ZeroSettings,
    sizes: ModelSizes | None,
    dtype: torch.dtype,
    device: torch.device,
    world_size: int,
    swap_folder: Path | None,
) -> dict[str, Any]:
    """`sizes` is None while the model is still to be built."""
    largest = max(sizes.parameters) if sizes else 1
    bucket = 2 * (min(sum(sizes.parameters) // 8, LARGEST_BUCKET) // 2 + 1) if sizes else 2
    overlaps = device.type == "cuda" and settings.offload_device(weights=True) != "nvme"
    tunable: dict[str, Any] = {
        "zero_optimization.reduce_bucket_size": bucket,
        "zero_optimization.allgather_bucket_size": bucket,
        "zero_optimization.sub_group_size": SUB_GROUP,
        "zero_optimization.stage3_param_persistence_threshold": 0,
        "zero_optimization.stage3_max_reuse_distance": 0,
        "zero_optimization.stage3_prefetch_bucket_size": max(sizes.blocks, default=0) if sizes and overlaps else 0,
        f"{_OPTIMIZER_OFFLOAD}.pin_memory": device.type == "cuda",
        f"{_WEIGHT_OFFLOAD}.pin_memory": device.type == "cuda",
    }
    if swap_folder:
        tunable |= {
            f"{_OPTIMIZER_OFFLOAD}.nvme_path": str(swap_folder),
            f"{_OPTIMIZER_OFFLOAD}.buffer_count": 5,  # weights, gradient and up to three moments
            f"{_WEIGHT_OFFLOAD}.nvme_path": str(swap_folder),
            f"{_WEIGHT_OFFLOAD}.buffer_size": -(-largest // world_size),
            f"{_WEIGHT_OFFLOAD}.buffer_count": 4,  # for weights that are read outside their modules
            f"{_WEIGHT_OFFLOAD}.max_in_cpu": 0,
        }
    # Lightning accumulates, and we scale and clip, so DeepSpeed does none of it.
    neutral = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16.enabled": dtype == torch.bfloat16,
        "fp16.enabled": dtype == torch.float16,
        "fp16.loss_scale": 1.0,
    }
    user = {name: value for name, value in leaves(settings.user_config) if value or not _refusal(name)}
    config: dict[str, Any] = {}
    for name, value in (tunable | user | neutral | {name: pair[0] for name, pair in _fixed(settings).items()}).items():
        *sections, key = name.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[key] = copy.deepcopy(value)
    for offload in ("offload_optimizer", "offload_param"):
        if config["zero_optimization"][offload]["device"] == "none":
            del config["zero_optimization"][offload]
    return config


def _fixed(settings: ZeroSettings) -> dict[str, tuple[Any, str]]:
    return {
        "zero_optimization.stage": (settings.stage, f"zero_stage={settings.stage}"),
        f"{_OPTIMIZER_OFFLOAD}.device": (settings.offload_device(weights=False), "set `offload` and `offload_path`"),
        f"{_WEIGHT_OFFLOAD}.device": (settings.offload_device(weights=True), "set `offload` and `offload_path`"),
        "zero_optimization.memory_efficient_linear": (False, "it would replace `F.linear` for the whole process"),
        "managed_gradient_accumulation": (False, "Lightning counts the accumulation"),
        "zero_allow_untested_optimizer": (True, "the strategy tests the optimizer itself"),
        "zero_force_ds_cpu_optimizer": (False, "return the optimizer you want from `configure_optimizers`"),
    }


def _refusal(name: str) -> str | None:
    return next((advice for refused, advice in _REFUSED.items() if f"{name}.".startswith(f"{refused}.")), None)


def _is_precision_switch(name: str) -> bool:
    return name in ("bf16.enabled", "fp16.enabled")


def _conflict(name: str, value: Any, reason: str) -> ConfigurationError:
    return ConfigurationError(f"`deepspeed_config` cannot set {name}={value!r}: {reason}. Remove it from the config.")
