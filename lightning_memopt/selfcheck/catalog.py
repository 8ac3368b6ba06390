"""Lists the checks for one machine, and says why any cannot run there."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_memopt.device import Accelerator, device_of

_MODES = ("off", "selective", "layer")
_PRECISIONS = {
    "cpu": ("bf16-mixed", "bf16-true", "64-true"),
    "cuda": ("bf16-mixed", "bf16-true", "16-mixed", "16-true", "64-true"),
}


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # in `checks`
    arguments: dict[str, Any] = field(default_factory=dict)
    obstacle: str | None = None
    ranks: int = 1
    is_measured: bool = False  # so nothing else may run beside it


def checks_for(device: str) -> list[Check]:
    """Returns the checks in order. Those that compile come last, so a slow machine runs out of time only on them."""
    engines = {"torch": None, "ort": _without_runtime(device), "inductor": _without_compiler(device)}
    ranks = 2 if device == "cpu" or Accelerator.count() > 1 else 1
    checks = [
        *_equality(device, "torch", engines["torch"]),
        *_equality(device, "ort", engines["ort"]),
        *_sharding(ranks),
        Check("budget", "budget", is_measured=True),
        *_speed(device, engines),
        *_equality(device, "inductor", engines["inductor"]),
        *_disk(),
    ]
    if lacking := _without("transformers"):
        return [Check(check.name, check.function, obstacle=lacking) for check in checks]
    return checks


def _equality(device: str, engine: str, obstacle: str | None) -> Iterator[Check]:
    cases = [("gpt2", mode, "32-true") for mode in _MODES]
    if engine != "inductor" or device == "cuda":  # on a CPU each would compile for most of a minute
        cases += [(model, "layer", "32-true") for model in ("resnet", "unusual")]
        cases += [("gpt2", "layer", each) for each in _PRECISIONS[device]]
    for model, mode, precision in cases:
        arguments = {"model": model, "engine": engine, "recompute": mode, "precision": precision}
        lacks_bf16 = "bf16" in precision and not device_of(device).has_bfloat16(natively=False)
        reason = obstacle or ("this GPU has no bfloat16" if lacks_bf16 else None)
        yield Check(f"equality/{engine}/{mode}/{precision}/{model}", "equality", arguments, reason)


def _sharding(ranks: int) -> Iterator[Check]:
    deepspeed, alone = _without("deepspeed"), None if ranks > 1 else "it needs two GPUs"
    on_deepspeed = {"zero_backend": "deepspeed"}
    yield Check("resume/one-device", "resuming")
    yield Check("resume/zero3-shards", "resuming", {"zero_stage": 3}, None, ranks)
    yield Check("resume/zero3-shards-deepspeed", "resuming", {"zero_stage": 3, **on_deepspeed}, deepspeed, ranks)
    yield Check("sharding/ddp", "sharding", {}, alone, ranks)
    for stage in (1, 2, 3):
        own = {"zero_stage": stage}
        yield Check(f"sharding/zero{stage}", "sharding", own, alone, ranks)
        yield Check(f"sharding/zero{stage}-deepspeed", "sharding", own | on_deepspeed, deepspeed, ranks)
    yield Check("sharding/tensor-parallel", "sharding", {"tensor_parallel": 2}, alone, ranks)
    yield Check("sharding/replicas", "sharding", {"zero_stage": 3, "zero_group_size": 1}, alone, ranks)
    yield Check("offload/optimizer", "sharding", {"zero_stage": 2, "offload": "optimizer"}, None, ranks)
    yield Check("offload/all", "sharding", {"offload": "all"}, None, ranks)
    yield Check("offload/all-deepspeed", "sharding", {"offload": "all", **on_deepspeed}, deepspeed, ranks)
    yield Check("offload/disk", "sharding", {"offload": "all", "offload_path": "swap"})


def _disk() -> Iterator[Check]:
    has_header = any(Path(prefix, "include/libaio.h").exists() for prefix in ("/usr", os.getenv("CONDA_PREFIX", "/")))
    obstacle = _without("deepspeed") or _without_compiler("cpu") or (None if has_header else "libaio is not installed")
    yield Check(
        "offload/disk-deepspeed",
        "sharding",
        {"offload": "all", "offload_path": "swap", "zero_backend": "deepspeed"},
        obstacle,
    )


def _speed(device: str, engines: dict[str, str | None]) -> Iterator[Check]:
    emulated = "an emulated GPU says nothing about speed" if "Emulated" in device_of(device).name() else None

    def measured(name: str, obstacle: str | None = None, **arguments: Any) -> Check:
        return Check(f"speed/{name}", "speed", arguments, emulated or obstacle, is_measured=True)

    for mode in _MODES:
        yield measured(f"auto/{mode}", recompute=mode)
    yield measured("torch.utils.checkpoint", peer="checkpoint")
    for engine in ("ort", "inductor") if device == "cuda" else ():
        yield measured(f"{engine}/layer", engines[engine], engine=engine, recompute="layer")
    yield measured("torch.compile", engines["inductor"], peer="compile")


def _without(*modules: str) -> str | None:
    return next((f"{name} is not installed" for name in modules if importlib.util.find_spec(name) is None), None)


def _without_runtime(device: str) -> str | None:
    if lacking := _without("onnxruntime", "onnx", "platformdirs"):
        return lacking
    has_cuda = "CUDAExecutionProvider" in importlib.import_module("onnxruntime").get_available_providers()
    return None if device == "cpu" or has_cuda else "onnxruntime-gpu is not installed"


def _without_compiler(device: str) -> str | None:
    lacking = None if shutil.which(os.getenv("CXX", "g++")) else "no C++ compiler is installed"
    return lacking or (_without("triton") if device == "cuda" else None)
