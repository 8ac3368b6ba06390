"""The folders of Hugging Face's `Trainer` and of Accelerate's `save_state`: weights, optimizer, scheduler and step."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import checked_size, inside, read_json, reading
from lightning_memopt.checkpoint.formats import accelerate_fsdp, lightning, pretrained
from lightning_memopt.checkpoint.hints import WEIGHTS_ALONE, Hints
from lightning_memopt.checkpoint.plain import Simplifier
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, steps_taken
from lightning_memopt.errors import CheckpointError, StorageError, UnknownCheckpointError, listed

TRAINER, ACCELERATE = "Hugging Face Trainer", "Accelerate"

_TRAINER_STATE = "trainer_state.json"
_TRAINER_FILES = (_TRAINER_STATE, "optimizer.pt", "scheduler.pt", "rng_state*.pth")
_RANDOM_STATES = "random_states_*.pkl"
FILES = (*_TRAINER_FILES, _RANDOM_STATES, "optimizer.bin", "scheduler.bin", *accelerate_fsdp.FILES)


def wrote(folder: Path) -> bool:
    """Other programs also have an `optimizer.pt`, so it takes weights under one of Hugging Face's names as well."""
    if _has(folder, _TRAINER_STATE, _RANDOM_STATES, accelerate_fsdp.MODELS):
        return True
    return _has(folder, *FILES) and pretrained.weights_in(folder) is not None


def read(folder: Path, hints: Hints) -> LogicalState:
    """Without `hints.needs_optimizer`, the weights are read even if the other files cannot be."""
    if not wrote(folder):  # but is one of several models in such a folder
        folder, hints = folder.parent, replace(hints, model_key=hints.model_key or folder.name)
    if sharded := accelerate_fsdp.Model(folder, hints) if _has(folder, accelerate_fsdp.MODELS) else None:
        state = sharded.weights()
    elif (weights := pretrained.weights_in(folder)) is None:
        raise CheckpointError(
            "its weights are missing: there is no model.safetensors, index of shards, adapter or pytorch_model_fsdp."
        )
    elif _has(folder, "model_1.safetensors", "pytorch_model_1.bin"):
        raise UnknownCheckpointError("it holds several models. Give the file of one, for its weights alone.")
    else:
        hints.refuse_model_key()
        with reading(weights):
            state = pretrained.read(weights)
    if registered := sorted(path.name for path in folder.glob("custom_checkpoint_*.pkl")):
        state.caveats.append(f"What was registered with Accelerate, in {listed(registered)}, is left out.")
    is_trainers = _has(folder, *_TRAINER_FILES) and not _has(folder, _RANDOM_STATES)
    try:
        suffix = ".pt" if is_trainers else ".bin"
        optimizers = sharded.optimizers() if sharded else _optimizers(folder, suffix)
        schedulers = sharded.own(_schedulers(folder, suffix)) if sharded else _schedulers(folder, suffix)
        rest = (_of_trainer if is_trainers else _of_accelerate)(folder, optimizers, schedulers)
    except CheckpointError as error:
        if not hints.needs_optimizer and not isinstance(error, StorageError):
            return replace(state, format=TRAINER if is_trainers else ACCELERATE)
        error.args = (f"{str(error).removesuffix('.')}. {WEIGHTS_ALONE}",)
        raise
    if (scaler := inside(folder, "scaler.pt")).exists():
        rest["trainer"]["MixedPrecision"] = Simplifier()(torch_reader.load(scaler))
    return replace(state, **rest)


def _of_trainer(folder: Path, optimizers: list[OptimizerState], schedulers: list[dict[str, Any]]) -> dict[str, Any]:
    if not (folder / _TRAINER_STATE).exists():
        raise CheckpointError(f"{_TRAINER_STATE}, which the Trainer writes last, is missing.")
    with reading(path := inside(folder, _TRAINER_STATE)):
        step = checked_size(read_json(path)["global_step"])
    if not optimizers and _has(folder, "scheduler.pt", "rng_state*.pth"):  # `save_only_model` writes none of them
        raise CheckpointError(f"{_optimizer_name(folder, '.pt')} is missing.")
    if (taken := steps_taken(optimizers) or 0) > step:  # fewer are steps that the loss scaler skipped
        name = _optimizer_name(folder, ".pt")
        raise CheckpointError(f"{name} is from another save: at step {taken}, and {_TRAINER_STATE} at {step}.")
    return _fields(TRAINER, optimizers, schedulers, step, len(list(folder.glob("rng_state*.pth"))))


def _of_accelerate(folder: Path, optimizers: list[OptimizerState], schedulers: list[dict[str, Any]]) -> dict[str, Any]:
    world_size = len(list(folder.glob(_RANDOM_STATES)))
    if not world_size and (schedulers or not _has(folder, accelerate_fsdp.MODELS)):  # else `save_fsdp_model` wrote it
        raise CheckpointError("random_states_0.pkl, which Accelerate writes last, is missing.")
    if schedulers and not optimizers:
        raise CheckpointError(f"{_optimizer_name(folder, '.bin')} is missing.")
    # Accelerate stores no step of its own, and steps a scheduler once for each process.
    step = steps_taken(optimizers)
    if step is None and schedulers and "last_epoch" in schedulers[0]:
        step = checked_size(schedulers[0]["last_epoch"]) // world_size
    if world_size > 1 and step and any(saved.get("last_epoch") == step * world_size for saved in schedulers):
        schedulers = []  # so the new run steps its own to the saved step
    return _fields(ACCELERATE, optimizers, schedulers, step, world_size)


def _optimizer_name(folder: Path, suffix: str) -> str:
    return "optimizer_0 or optimizer.bin" if _has(folder, accelerate_fsdp.MODELS) else f"optimizer{suffix}"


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


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
