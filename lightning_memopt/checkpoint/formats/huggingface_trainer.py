"""The folders of Hugging Face's `Trainer` and of Accelerate's `save_state`: weights, optimizer, scheduler and step."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import checked_size, inside, read_json, reading
from lightning_memopt.checkpoint.formats import lightning, pretrained
from lightning_memopt.checkpoint.plain import Simplifier
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, step_count
from lightning_memopt.errors import CheckpointError

TRAINER, ACCELERATE = "Hugging Face Trainer", "Accelerate"

_TRAINER_STATE = "trainer_state.json"
_TRAINER_FILES = (_TRAINER_STATE, "optimizer.pt", "scheduler.pt", "rng_state*.pth")
_RANDOM_STATES = "random_states_*.pkl"
_ACCELERATE_FILES = (_RANDOM_STATES, "optimizer.bin", "scheduler.bin")
FILES = (*_TRAINER_FILES, *_ACCELERATE_FILES)


def wrote(folder: Path) -> bool:
    """Other programs also have an `optimizer.pt`, so it takes weights under one of Hugging Face's names as well."""
    if _has(folder, _TRAINER_STATE, _RANDOM_STATES):
        return True
    return _has(folder, *FILES) and pretrained.weights_in(folder) is not None


def read(folder: Path) -> LogicalState:
    if _has(folder, "pytorch_model_fsdp*"):
        raise CheckpointError("Accelerate's FSDP layouts are not supported. Merge with `accelerate merge-weights`.")
    if (weights := pretrained.weights_in(folder)) is None:
        raise CheckpointError("its weights are missing: there is no model.safetensors, index of shards or adapter.")
    with reading(weights):
        state = pretrained.read(weights)
    try:
        rest = _of_accelerate(folder) if _has(folder, *_ACCELERATE_FILES) else _of_trainer(folder)
    except CheckpointError as error:
        error.args = (f"{str(error).removesuffix('.')}. For the weights alone, give {weights}.",)
        raise
    if (scaler := inside(folder, "scaler.pt")).exists():
        rest["trainer"]["MixedPrecision"] = Simplifier()(torch_reader.load(scaler))
    return replace(state, **rest)


def _of_trainer(folder: Path) -> dict[str, Any]:
    if not (folder / _TRAINER_STATE).exists():
        raise CheckpointError(f"{_TRAINER_STATE}, which the Trainer writes last, is missing.")
    with reading(path := inside(folder, _TRAINER_STATE)):
        step = checked_size(read_json(path)["global_step"])
    optimizers, schedulers = _optimizers(folder, ".pt"), _schedulers(folder, ".pt")
    if not optimizers and _has(folder, "scheduler.pt", "rng_state*.pth"):  # `save_only_model` writes none of them
        raise CheckpointError("optimizer.pt is missing.")
    if (taken := _steps(optimizers) or 0) > step:  # fewer are steps that the loss scaler skipped
        raise CheckpointError(f"optimizer.pt is from another save: at step {taken}, and {_TRAINER_STATE} at {step}.")
    return _fields(TRAINER, optimizers, schedulers, step, len(list(folder.glob("rng_state*.pth"))))


def _of_accelerate(folder: Path) -> dict[str, Any]:
    if _has(folder, "model_1.safetensors", "pytorch_model_1.bin"):
        raise CheckpointError("it holds several models, which is not supported.")
    if not (world_size := len(list(folder.glob(_RANDOM_STATES)))):
        raise CheckpointError("random_states_0.pkl, which Accelerate writes last, is missing.")
    optimizers, schedulers = _optimizers(folder, ".bin"), _schedulers(folder, ".bin")
    if schedulers and not optimizers:
        raise CheckpointError("optimizer.bin is missing.")
    # Accelerate stores no step of its own, and steps a scheduler once for each process.
    step = _steps(optimizers)
    if step is None and schedulers and "last_epoch" in schedulers[0]:
        step = checked_size(schedulers[0]["last_epoch"]) // world_size
    if world_size > 1 and step and any(saved.get("last_epoch") == step * world_size for saved in schedulers):
        schedulers = []  # so the new run steps its own to the saved step
    return _fields(ACCELERATE, optimizers, schedulers, step, world_size)


def _fields(
    format: str, optimizers: list[OptimizerState], schedulers: list[dict[str, Any]], step: int | None, world_size: int
) -> dict[str, Any]:
    return {
        "format": format,
        "optimizers": optimizers,
        "trainer": {"lr_schedulers": schedulers} if schedulers else {},
        "step": step,
        "topology": {"world_size": world_size} if world_size else {},
    }


def _optimizers(folder: Path, suffix: str) -> list[OptimizerState]:
    optimizers = []
    for path in _numbered(folder, "optimizer", suffix):
        with reading(path):
            optimizers.append(lightning.stored_optimizer(torch_reader.load(path), None))
    return optimizers


def _schedulers(folder: Path, suffix: str) -> list[dict[str, Any]]:
    """Returns none if one holds an object, since only its class name would be loaded."""
    simplify = Simplifier()
    states = [dict(simplify(torch_reader.load(path))) for path in _numbered(folder, "scheduler", suffix)]
    return [] if simplify.unknown else states


def _numbered(folder: Path, stem: str, suffix: str) -> Iterator[Path]:
    names = (f"{stem}_{index}{suffix}" if index else stem + suffix for index in count())
    return takewhile(Path.exists, (inside(folder, name) for name in names))


def _steps(optimizers: list[OptimizerState]) -> int | None:
    """Adds up the optimizers' steps, as Lightning's `global_step` does."""
    counts = [[entries["step"] for entries in saved.state.values() if "step" in entries] for saved in optimizers]
    return sum(int(max(map(step_count, steps))) for steps in counts if steps) if any(counts) else None


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
