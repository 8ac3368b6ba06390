"""The DeepSpeed configuration: ours, with the user's further settings merged in."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.device import device_of
from lightning_memopt.errors import ConfigurationError, Notices
from lightning_memopt.parallel.zero.deepspeed.keys import FIXED, OPTIMIZER_OFFLOAD, STAGE, WEIGHT_OFFLOAD
from lightning_memopt.parallel.zero.deepspeed.user_config import examine
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings

# Elements. A bucket is extra memory on every rank, and a sub-group is what an offloaded step holds at once.
LARGEST_BUCKET = 1 << 24
SUB_GROUP = 1 << 22

# DeepSpeed allocates these in full, however small the model.
_BUFFERS = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.allgather_bucket_size",
    f"{WEIGHT_OFFLOAD}.buffer_size",
)


@dataclass(frozen=True)
class ModelSizes:
    """Holds the element counts of the full tensors, and of each block's together."""

    parameters: Sequence[int]
    blocks: Sequence[int]


def review(settings: ZeroSettings, training: Training, notices: Notices) -> None:
    """Raises one error for all conflicts in the user's config, or else warns once of all that has no effect."""
    findings = examine(settings, training)
    if findings.conflicts:
        lines = "".join(f"\n- {conflict}." for conflict in findings.conflicts)
        raise ConfigurationError(f"`deepspeed_config` has settings that cannot be followed. Change or remove:{lines}")
    if findings.ignored:
        lines = "".join(f"\n- {', '.join(names)}: {reason}." for reason, names in findings.ignored.items())
        notices.say("deepspeed_config", f"These settings of `deepspeed_config` have no effect here:{lines}")


def build(
    settings: ZeroSettings,
    sizes: ModelSizes | None,
    dtype: torch.dtype,
    device: torch.device,
    world_size: int,
    swap_folder: Path | None,
) -> dict[str, Any]:
    """Returns the config to give to DeepSpeed. `sizes` is None while the model is still to be built."""
    largest = max(sizes.parameters) if sizes else 1
    bucket = 2 * (min(sum(sizes.parameters) // 8, LARGEST_BUCKET) // 2 + 1) if sizes else 2
    overlaps = device_of(device).is_asynchronous and settings.offload_device(weights=True) != "nvme"
    tunable: dict[str, Any] = {
        "zero_optimization.reduce_bucket_size": bucket,
        "zero_optimization.allgather_bucket_size": bucket,
        "zero_optimization.sub_group_size": SUB_GROUP,
        "zero_optimization.stage3_param_persistence_threshold": 0,
        "zero_optimization.stage3_max_reuse_distance": 0,
        "zero_optimization.stage3_prefetch_bucket_size": max(sizes.blocks, default=0) if sizes and overlaps else 0,
        f"{OPTIMIZER_OFFLOAD}.pin_memory": device_of(device).is_asynchronous,
        f"{WEIGHT_OFFLOAD}.pin_memory": device_of(device).is_asynchronous,
    }
    tuning = _users_tuning(settings, sizes, device)
    if sizes and sizes.blocks and overlaps and not any(name.endswith("prefetch_bucket_size") for name in tuning):
        # Or each module that is called would prefetch one block further.
        tunable["zero_optimization.stage3_max_live_parameters"] = 2 * max(sizes.blocks)
    if swap_folder:
        tunable |= {
            f"{OPTIMIZER_OFFLOAD}.nvme_path": str(swap_folder),
            f"{OPTIMIZER_OFFLOAD}.buffer_count": 5,  # weights, gradient and up to three moments
            f"{WEIGHT_OFFLOAD}.nvme_path": str(swap_folder),
            f"{WEIGHT_OFFLOAD}.buffer_size": -(-largest // world_size),
            f"{WEIGHT_OFFLOAD}.buffer_count": 4,  # for weights that are read outside their modules
            f"{WEIGHT_OFFLOAD}.max_in_cpu": 0,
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
    fixed = {name: value for name, (value, _) in FIXED.items()} | {
        STAGE: settings.stage,
        f"{OPTIMIZER_OFFLOAD}.device": settings.offload_device(weights=False),
        f"{WEIGHT_OFFLOAD}.device": settings.offload_device(weights=True),
    }
    config: dict[str, Any] = {}
    for name, value in (tunable | tuning | neutral | fixed).items():
        *sections, key = name.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[key] = copy.deepcopy(value)
    for offload in ("offload_optimizer", "offload_param"):
        if config["zero_optimization"][offload]["device"] == "none":
            del config["zero_optimization"][offload]
    return config


def _users_tuning(settings: ZeroSettings, sizes: ModelSizes | None, device: torch.device) -> dict[str, Any]:
    """Returns the user's settings for DeepSpeed, less what only wastes memory on this model and device."""
    tuning = examine(settings).passed_on
    for name in _BUFFERS:
        if sizes and isinstance(tuning.get(name), int | float):
            tuning[name] = min(tuning[name], 2 * (sum(sizes.parameters) // 2 + 1))  # DeepSpeed wants it even
    return {
        name: value
        for name, value in tuning.items()
        if device_of(device).is_asynchronous or not name.endswith(".pin_memory")
    }
