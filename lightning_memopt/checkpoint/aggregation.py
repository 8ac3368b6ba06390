"""Writes any checkpoint as one file."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_memopt._atomic import atomic_write
from lightning_memopt._notices import listed
from lightning_memopt.checkpoint import torch_writer
from lightning_memopt.checkpoint.detection import open_checkpoint
from lightning_memopt.checkpoint.formats import lightning, safetensors
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import Cast
from lightning_memopt.errors import CheckpointError, MemOptWarning


def aggregate(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    force: bool = False,
    progress: bool = False,
) -> None:
    """Merges a checkpoint into a Lightning `.ckpt`, or its weights into a `.safetensors`, a few MiB at a time.

    Args:
        source: Anything that `open_checkpoint` opens.
        destination: Appears whole or not at all.
        dtype: Casts the floating-point weights. Optimizer state keeps its precision.
        force: Replace `destination` if it exists.
        progress: Show a progress bar.
    """
    destination = Path(destination)
    if destination.suffix not in (".ckpt", safetensors.SUFFIX):
        raise CheckpointError(f"{destination} must end in .ckpt (everything) or .safetensors (weights alone).")
    if destination.is_dir():
        raise CheckpointError(f"{destination} is a folder. Choose another name for the merged file.")
    if os.path.lexists(destination) and not force:
        raise CheckpointError(f"{destination} exists. Pass --force, or force=True, to replace it.")
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise CheckpointError(f"dtype={dtype!r} is not a floating-point torch.dtype.")
    state = open_checkpoint(source)
    if dtype is not None:
        cast = {tensor: Cast(tensor, dtype) for tensor in state.weights.values() if tensor.dtype.is_floating_point}
        state = replace(state, weights={name: cast.get(tensor, tensor) for name, tensor in state.weights.items()})
    weights_alone = destination.suffix == safetensors.SUFFIX
    warn_of_omissions(state, weights_alone=weights_alone)
    total = sum(tensor.nbytes for tensor in (state.weights.values() if weights_alone else state.tensors()))
    with tqdm(total=total, desc=destination.name, unit="B", unit_scale=True, disable=not progress) as bar:
        write(state, destination, bar.update)


def write(state: LogicalState, destination: Path, progress: Callable[[int], Any] = lambda _: None) -> None:
    try:
        with atomic_write(destination) as file:
            if destination.suffix == safetensors.SUFFIX:
                safetensors.write(state.weights, file, progress)
            else:
                torch_writer.save(lightning.as_checkpoint(state, lambda tensor: tensor), file, progress)
    except OSError as error:
        raise CheckpointError(f"{destination} could not be written: {error}") from error


def warn_of_omissions(state: LogicalState, *, weights_alone: bool) -> None:
    messages = []
    if state.absent:
        messages.append(f"The checkpoint's files do not hold {listed(state.absent)}, which the model had.")
    if weights_alone and state.extra_state:
        messages.append(f"safetensors holds only tensors, so {listed(state.extra_state)} is left out.")
    if not weights_alone:
        messages += [
            f"`{key}` holds objects of {listed(classes)}. They are not unpickled, and only their class names are kept."
            for key, classes in state.unknown_objects.items()
        ]
    for message in messages:
        warnings.warn(message, MemOptWarning, stacklevel=3)
