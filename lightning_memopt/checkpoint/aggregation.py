"""Writes any checkpoint as one file or for DeepSpeed, or Megatron's as a Hugging Face folder."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm

from lightning_memopt.checkpoint import checksums, folders, parameter_order, torch_writer
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.description import describing
from lightning_memopt.checkpoint.detection import open_checkpoint
from lightning_memopt.checkpoint.formats import deepspeed_universal, lightning, safetensors
from lightning_memopt.checkpoint.formats.universal_writer import Universal
from lightning_memopt.checkpoint.hints import Splits
from lightning_memopt.checkpoint.megatron import huggingface, vocabulary
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import Cast
from lightning_memopt.errors import CheckpointError, MemOptWarning, listed

_CONFIG = "config.json"
_MARKERS = {"huggingface": _CONFIG, "deepspeed": deepspeed_universal.LATEST}


def aggregate(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: Literal["huggingface", "deepspeed"] | None = None,
    dtype: torch.dtype | None = None,
    optimizer: bool = True,
    splits: Splits | None = None,
    megatron_args: Mapping[str, Any] | None = None,
    model_key: str | None = None,
    force: bool = False,
    progress: bool = False,
) -> None:
    """Merges a checkpoint into a Lightning `.ckpt`, or its weights into a `.safetensors`, a few MiB at a time.

    Args:
        source: Anything that `open_checkpoint` opens.
        destination: Appears whole or not at all, and only if the source's checksums hold.
        to: `"huggingface"` writes a Megatron model as a folder that `from_pretrained` opens. `"deepspeed"` writes
            any checkpoint as a Universal one, which DeepSpeed's engine resumes.
        dtype: Casts the floating-point weights. Optimizer state keeps its precision.
        optimizer: As for `open_checkpoint`, like `splits`, `megatron_args` and `model_key`.
        force: Replace `destination` if it exists.
        progress: Show a progress bar.
    """
    destination = as_path(destination)
    if to not in (None, *_MARKERS):
        raise CheckpointError(f"to={to!r} is not known. Give 'huggingface', 'deepspeed', or nothing for one file.")
    with folders.naming_failures(destination):
        if to:
            folders.require_replaceable(destination, _MARKERS[to], as_path(source), force=force)
        else:
            _require_free_file(destination, force=force)
    if dtype is not None and to == "deepspeed":
        raise CheckpointError("A Universal checkpoint is in float32, so it takes no dtype.")
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise CheckpointError(f"dtype={dtype!r} is not a floating-point torch.dtype.")
    weights_alone = to == "huggingface" or (not to and destination.suffix == safetensors.SUFFIX)
    hints = {"splits": splits, "megatron_args": megatron_args, "model_key": model_key}
    with opened(source, optimizer=optimizer and not weights_alone, **hints) as state:
        if to == "deepspeed":
            _write_universal(state, as_path(source), destination, progress=progress)
            return
        state, config = huggingface.converted(state) if to else (state, None)
        if dtype is not None:
            cast = {tensor: Cast(tensor, dtype) for tensor in state.weights.values() if tensor.dtype.is_floating_point}
            state = replace(state, weights={name: cast.get(tensor, tensor) for name, tensor in state.weights.items()})
        warn_of_omissions(state, weights_alone=weights_alone)
        total = sum(tensor.nbytes for tensor in (state.weights.values() if weights_alone else state.tensors()))
        with _bar(total, destination, progress) as bar:
            if config:
                _write_pretrained(state, config, destination, bar.update)
            else:
                write(state, destination, bar.update)


def huggingface_config(
    source: str | os.PathLike[str], *, megatron_args: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The Hugging Face configuration of the model in a Megatron checkpoint. No weight is read."""
    with opened(source, optimizer=False, megatron_args=megatron_args) as state:
        state, config = huggingface.converted(state)
    for message in state.caveats:
        warnings.warn(message, MemOptWarning, stacklevel=2)
    return config


@contextmanager
def opened(source: str | os.PathLike[str], **options: Any) -> Iterator[LogicalState]:
    """Opens the source of a conversion, which must have weights, and names it if the conversion trips over it."""
    state = open_checkpoint(source, **options)
    if not state.weights:
        unread = state.unread_weights + state.absent
        raise CheckpointError(
            f"{source} holds no weights{f' that can be read, of {listed(unread)}' if unread else ''}."
        )
    with describing(as_path(source)):
        yield state


def _require_free_file(destination: Path, *, force: bool) -> None:
    if destination.suffix not in (".ckpt", safetensors.SUFFIX):
        raise CheckpointError(f"{destination} must end in .ckpt (everything) or .safetensors (weights alone).")
    if destination.is_dir() and not folders.is_unfinished(destination):
        raise CheckpointError(f"{destination} is a folder. Choose another name for the merged file.")
    if (folders.is_taken(destination) or destination.is_symlink()) and not force:
        raise CheckpointError(f"{destination} exists. Pass --force, or force=True, to replace it.")


def _bar(total: int, destination: Path, is_shown: bool) -> tqdm:
    return tqdm(total=total, desc=destination.name, unit="B", unit_scale=True, disable=not is_shown)


def _write_universal(state: LogicalState, source: Path, destination: Path, *, progress: bool) -> None:
    if len(state.optimizers) > 1:
        raise CheckpointError(
            f"{source} has {len(state.optimizers)} optimizers, and DeepSpeed's engine has one. "
            "Pass --no-optimizer for the weights alone."
        )
    universal = Universal(parameter_order.with_names(state, source) if state.optimizers else state)
    warn_of_omissions(state, weights_alone=False)
    for message in universal.caveats():
        warnings.warn(message, MemOptWarning, stacklevel=3)
    with _bar(universal.nbytes, destination, progress) as bar:
        universal.write(destination, bar.update)


def _write_pretrained(
    state: LogicalState, config: dict[str, Any], destination: Path, progress: Callable[[int], Any]
) -> None:
    dtype = max(state.weights.values(), key=lambda tensor: tensor.numel).dtype
    with folders.atomic_folder(destination, _CONFIG) as staged, state._checksums.deferred():
        with atomic_write(staged / "model.safetensors") as file:
            safetensors.write(state.weights, file, progress)
        with atomic_write(staged / _CONFIG) as file:
            file.write(json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}, indent=2).encode())


def write(state: LogicalState, destination: Path, progress: Callable[[int], Any] = lambda _: None) -> None:
    with folders.naming_failures(destination):
        if destination.suffix != safetensors.SUFFIX:
            write_as_checkpoint(state, destination, progress)
            return
        with lightning.replacing(destination) as file, state._checksums.deferred():
            safetensors.write(state.weights, file, progress)


def write_as_checkpoint(state: LogicalState, destination: Path, progress: Callable[[int], Any] = bool) -> None:
    checkpoint = lightning.as_checkpoint(state, lambda tensor: tensor)
    if not state._classes_in_configs:  # then a config stays one, and no other object comes with it
        checkpoint |= state._configs
    with (
        lightning.replacing(destination) as file,
        state._checksums.deferred(),
        checksums.verifying_meanwhile(_unused_checksums(state)),
    ):
        torch_writer.save_as_read(checkpoint, file, progress)


def _unused_checksums(state: LogicalState) -> list[checksums.Checksum]:
    """A merge of everything also verifies what it does not copy, such as the 16-bit weights beside the masters."""
    used = {checksum for tensor in state.tensors() for checksum in tensor.checksums()}
    return [checksum for checksum in state._checksums if checksum not in used] if state.optimizers else []


def warn_of_omissions(state: LogicalState, *, weights_alone: bool) -> None:
    messages = state.all_caveats
    if unread := dict.fromkeys(state.unread_weights):
        messages.append(f"{listed(unread)} is left out: a sparse, quantized or wrapped tensor is not unpickled.")
    if state.absent:
        messages.append(f"The checkpoint's files do not hold {listed(state.absent)}, which the model had.")
    if (args := Args.of_state(state)) is not None and not args.get("vocab_size"):
        messages.append(vocabulary.UNKNOWN_SIZE)
    if weights_alone and (others := [name for name in state.extra_state if name not in unread]):
        messages.append(f"safetensors holds only tensors, so {listed(others)} is left out.")
    if weights_alone and (others := state.other_tensors):
        messages.append(f"Only the model's weights are written, so the tensors under {listed(others)} are left out.")
    if not weights_alone and state._classes_in_configs:
        messages.append(
            f"The hyper-parameters name {listed(state._classes_in_configs)}, so their configs become dicts and lists, "
            "with their interpolations unresolved."
        )
    if not weights_alone:
        messages += [
            f"`{key}` holds objects of {listed(classes)}. They are not unpickled, and only their class names are kept."
            for key, classes in state.unknown_objects.items()
        ]
    for message in messages:
        warnings.warn(message, MemOptWarning, stacklevel=3)
