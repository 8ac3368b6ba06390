"""Reads a user's DeepSpeed config, and sorts its settings into passed on, ignored and conflicting.

It does not import DeepSpeed, since the file is read whichever backend runs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_memopt.parallel.zero.deepspeed import keys
from lightning_memopt.parallel.zero.deepspeed.keys import OPTIMIZER_OFFLOAD, STAGE, WEIGHT_OFFLOAD
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings

Flat = dict[str, Any]  # by dotted name


def flatten(config: Mapping[str, Any]) -> Flat:
    """Returns the settings under their current dotted names, without comments, nulls and "auto"."""
    flat = dict(_leaves(config, ""))
    if isinstance(flat.get("zero_optimization"), bool):  # from before there were stages
        flat.setdefault(STAGE, int(flat.pop("zero_optimization")))
    for switch, section in keys.OFFLOAD_SWITCHES.items():
        if flat.pop(switch, False):
            flat.setdefault(f"{section}.device", "cpu")
    return {keys.ALIASES.get(name, name): value for name, value in flat.items()}


def _leaves(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if str(key).startswith(("_", "#", "//")) or value is None or value == "auto":
            continue
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass(frozen=True)
class Offload:
    """Holds the value of the `offload` option that a config asks for, and whether and where it asks for a disk."""

    what: str | None = None
    to_disk: bool = False
    path: Path | None = None


def requested_offload(flat: Flat, stage: int | None) -> Offload:
    """Reads the offload as DeepSpeed does: none at stage 0, and only the optimizer's, to the host, below stage 3."""
    is_stage_3 = stage in (3, None)
    sections = [OPTIMIZER_OFFLOAD] * (stage != 0) + [WEIGHT_OFFLOAD] * is_stage_3
    offloaded = [section for section in sections if flat.get(f"{section}.device") in ("cpu", "nvme")]
    if not offloaded:
        return Offload()
    on_disk = [section for section in offloaded if is_stage_3 and flat[f"{section}.device"] == "nvme"]
    path = next(filter(None, (_swap_path(flat, section) for section in on_disk)), None)
    return Offload("all" if WEIGHT_OFFLOAD in offloaded else "optimizer", bool(on_disk), path)


def _swap_path(flat: Flat, section: str) -> Path | None:
    path = flat.get(f"{section}.nvme_path")
    return Path(str(path)).expanduser().absolute() if path else None


@dataclass
class ConfigReview:
    """Holds what becomes of each setting. One that repeats what happens anyway is in none of the fields."""

    passed_on: Flat = field(default_factory=dict)
    ignored: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # names, by the reason
    conflicts: list[str] = field(default_factory=list)

    def refuse(self, name: str, value: Any, reason: str) -> None:
        self.conflicts.append(f"{name}={value!r}: {reason}")


def examine(settings: ZeroSettings, training: Training | None = None) -> ConfigReview:
    """Sorts the settings of `settings.user_config`. They are compared with the Trainer only for a `fit`."""
    flat, findings = flatten(settings.user_config or {}), ConfigReview()
    _compare_with_options(flat, settings, findings)
    if training and training.is_fitting:
        _compare_with_trainer(flat, training, findings)
    _refuse_unsupported(flat, findings)
    for name, value in flat.items():
        if name in keys.COMPARED or keys.section_of(name, keys.UNSUPPORTED):
            continue
        if name in keys.SECTIONS:
            if value:
                findings.refuse(name, value, "it must be an object of settings, in braces")
        elif name in keys.FIXED:
            if value != keys.FIXED[name][0]:
                findings.ignored[keys.FIXED[name][1]].append(name)
        elif reason := _why_ignored(name, settings):
            if value:  # what is switched off is not missed
                findings.ignored[reason].append(name)
        else:
            findings.passed_on[name] = value
    return findings


def _why_ignored(name: str, settings: ZeroSettings) -> str | None:
    if section := keys.section_of(name, keys.IGNORED):
        return keys.IGNORED[section]
    if not keys.section_of(name, keys.PASSED_ON):
        return "no such setting is known"
    if settings.stage == 0:
        return "stage 0 runs without DeepSpeed"
    if settings.backend == "torch":
        return "the PyTorch backend runs, without DeepSpeed"
    if settings.stage == 1 and name == "zero_optimization.overlap_comm":  # DeepSpeed would fail an assertion
        return "stage 1 reduces gradients after the backward pass"
    return None


def _compare_with_options(flat: Flat, settings: ZeroSettings, findings: ConfigReview) -> None:
    if flat.get(STAGE, settings.stage) != settings.stage:
        findings.refuse(STAGE, flat[STAGE], f"the strategy's options call for zero_stage={settings.stage}")
    asked = requested_offload(flat, settings.stage)
    for section in (OPTIMIZER_OFFLOAD, WEIGHT_OFFLOAD):
        name, is_weights = f"{section}.device", section == WEIGHT_OFFLOAD
        device, actual = flat.get(name), settings.offload_device(weights=is_weights)
        if device not in (None, "none", "cpu", "nvme"):
            findings.refuse(name, device, 'use "cpu", "nvme" or "none"')
        elif device in (None, "none"):
            if actual != "none" and asked.what == "all":
                findings.ignored["the optimizer is offloaded along with the weights"].append(f"{name}='none'")
            elif actual != "none" and device:
                findings.ignored["`offload` or `memory_budget` has chosen an offload"].append(name)
        elif settings.stage < (lowest := 3 if is_weights else 1):
            findings.ignored[f"it needs stage {lowest}"].append(name)
        elif actual == "none":
            findings.refuse(name, device, f"it contradicts offload={settings.offload!r}")
        elif actual == "nvme" and not asked.to_disk:
            findings.refuse(name, device, "it contradicts `offload_path`")
        elif actual == "cpu" and asked.to_disk:
            if device == "nvme":
                findings.refuse(name, device, "give the folder, as `nvme_path` beside it or as `offload_path`")
        elif device != actual:
            reason = "all that is offloaded goes to one place, the disk"
            findings.ignored[reason if asked.to_disk else "below stage 3 offload goes to host memory"].append(name)
        if _swap_path(flat, section) not in (None, settings.offload_path):
            where = f"to {settings.offload_path}" if actual == "nvme" else "to no disk"
            findings.ignored[f"offload goes {where}"].append(f"{section}.nvme_path")


def _compare_with_trainer(flat: Flat, training: Training, findings: ConfigReview) -> None:
    """Lightning clips, accumulates and casts, so a setting that asks for something else would change the result."""
    is_bf16, is_fp16 = training.precision.startswith("bf16"), training.precision.startswith("16")
    applied: Flat = {
        "gradient_clipping": (training.clip_norm, "gradient_clip_val={}"),
        "gradient_accumulation_steps": (training.accumulation, "accumulate_grad_batches={}"),
    }
    if training.is_manual:
        for name, (actual, _) in applied.items():
            if flat.get(name, actual) != actual:
                findings.refuse(name, flat[name], "under manual optimization that is up to `training_step`")
        applied = {}
    autocast_dtype = str(flat.get("torch_autocast.dtype", ""))
    autocast = "bf16" if "bf" in autocast_dtype or (is_bf16 and not autocast_dtype) else "16"
    switches = {
        "bf16.enabled": "bf16",
        "bfloat16.enabled": "bf16",
        "fp16.enabled": "16",
        "amp.enabled": "16",
        "torch_autocast.enabled": autocast,
    }
    is_any_on = any(flat.get(name) for name in switches)
    for name, kind in switches.items():
        if flat.get(name):
            applied[name] = (is_bf16 if kind == "bf16" else is_fp16, f'precision="{kind}-mixed"')
        elif name in ("bf16.enabled", "fp16.enabled") and not is_any_on:
            applied[name] = (is_bf16 if kind == "bf16" else is_fp16, 'precision="32-true"')
    for name, (actual, argument) in applied.items():
        if (value := flat.get(name, actual)) != actual:
            reason = f'it contradicts the Trainer. Set `Trainer({argument.format(value)})`, or make it "auto"'
            findings.refuse(name, value, reason)


def _refuse_unsupported(flat: Flat, findings: ConfigReview) -> None:
    for section, reason in keys.UNSUPPORTED.items():
        inside = {name: value for name, value in flat.items() if keys.section_of(name, [section])}
        switches = {name: value for name, value in inside.items() if name.endswith((".enabled", "_size", ".stages"))}
        enabled = {name: value for name, value in switches.items() if name.endswith(".enabled")}
        for name, value in (enabled or switches or inside).items():
            is_one_rank = value == 1 and name.endswith(("_size", ".stages"))
            if value and not is_one_rank and value != keys.DEFAULTS.get(name):
                findings.refuse(name, value, reason)
                break
    for name, value in flat.items():
        if name.endswith(("dtype", "data_type")) and any(word in str(value) for word in ("fp8", "float8")):
            findings.refuse(name, value, keys.UNSUPPORTED["fp8"])
