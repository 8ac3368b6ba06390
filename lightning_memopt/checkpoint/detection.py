"""Tells a checkpoint's format from its path."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_memopt._compat import importing
from lightning_memopt.checkpoint import folders, naming, torch_reader
from lightning_memopt.checkpoint.checksums import Checksums
from lightning_memopt.checkpoint.files import FileRange, inside, reading, starts_with
from lightning_memopt.checkpoint.formats import (
    dcp,
    deepspeed_universal,
    deepspeed_writer,
    deepspeed_zero,
    huggingface_trainer,
    lightning,
    megatron_deepspeed,
    megatron_dist,
    megatron_ranks,
    ort_flat,
    ort_trainer,
    pretrained,
    safetensors,
)
from lightning_memopt.checkpoint.hints import Hints, Splits
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError, ConfigurationError, MissingCheckpointError, listed

Reader = Callable[..., LogicalState]

_PARTS_OF_A_FOLDER = ("*_states.pt", "*.distcp", dcp.METADATA, "meta.pt", deepspeed_writer.MANIFEST)
_POINTERS = (folders.LATEST, deepspeed_universal.LATEST, megatron_ranks.TRACKER)
_ACCELERATES_DEEPSPEED = "pytorch_model"
_MEGATRON_READERS = (megatron_ranks.read, megatron_dist.read, megatron_deepspeed.read)


def open_checkpoint(
    path: str | os.PathLike[str],
    *,
    optimizer: bool = True,
    splits: Splits | None = None,
    megatron_args: Mapping[str, Any] | None = None,
) -> LogicalState:
    """Opens a checkpoint of any supported format, from its outer folder, its inner folder or any one of its files.

    Only the layout is read, and checked against the files' sizes. Nothing in them is executed. A tensor is
    compared with its checksum when it is read.

    Args:
        optimizer: With `False` the optimizer's state is left out. That is required where the files cannot prove
            which parameter it belongs to.
        splits: Globs over the names, each with how tensor parallelism has split those tensors: a dimension, one with
            its fused parts such as `"0:1,1"`, `"replicated"`, or `"first"` for replicas that may differ.
        megatron_args: Values for Megatron's saved `args`, such as `vocab_size`, where they are absent or wrong.
    """
    state = read(as_path(path), Hints.of(splits, megatron_args))
    if not optimizer:
        return replace(state, optimizers=[], unread_optimizer=None)
    if state.unread_optimizer:
        raise CheckpointError(
            f"{path} cannot prove which parameters its optimizer state belongs to: {state.unread_optimizer}. "
            "Pass --no-optimizer, or optimizer=False, to take the weights alone."
        )
    return state


def read(path: Path, hints: Hints, *, merged: bool = False, keeps_objects: bool = False) -> LogicalState:
    """With `merged`, reads what is at `path` even if newer shards wait to take its place.

    One that `keeps_objects` has stand-ins for them, which suits it only for being written out again.
    """
    with reading(path):
        reader, location = locate(path, merged=merged)
    if hints.args and reader not in _MEGATRON_READERS:
        raise ConfigurationError(f"{path} is not one of Megatron's folders, so it takes none of Megatron's arguments.")
    checksums = Checksums()
    checksums.tensors_in = partial(naming.tensors_in, None)
    with checksums.collecting(), reading(location):
        state = reader(location, hints) if reader in (*_MEGATRON_READERS, _read_hdf5) else reader(location)
        if not keeps_objects:
            state._simplify()
        state._checksums, checksums.tensors_in = checksums, partial(naming.tensors_in, state)
    hints.require_fitting(state.weights)
    return state


def _read_hdf5(path: Path, hints: Hints) -> LogicalState:
    with importing("Reading ORTTrainer's HDF5 files"):
        from lightning_memopt.checkpoint.formats import ort_hdf5

    return ort_hdf5.read(path, hints)


def locate(path: Path, *, merged: bool = False) -> tuple[Reader, Path]:
    waiting = []
    with suppress(PermissionError):  # a user may be allowed to read a file, and not to list its folder
        waiting = [shards for shards, destination in folders.waiting_shards(path.parent) if destination == path]
    if waiting and not merged:  # newer than the file, if there is one
        return locate(waiting[-1])
    if not path.exists():
        raise MissingCheckpointError(f"{path} cannot be read: it does not exist.")
    if path.is_dir() and folders.is_unfinished(path):
        raise MissingCheckpointError(
            f"{path} cannot be read: it has no `{folders.LATEST}`, so its save did not finish."
        )
    path = path.absolute()
    for outer in path.parents[:3]:
        if path.is_relative_to(outer / "zero") and (outer / deepspeed_universal.SETTINGS_FILE).is_file():
            return deepspeed_universal.read, outer
    return _locate_folder(path) if path.is_dir() else _locate_file(path)


def _locate_file(path: Path) -> tuple[Reader, Path]:
    is_pointer = path.name in _POINTERS
    if is_pointer or any(map(path.match, _PARTS_OF_A_FOLDER)):
        return _follow(path) if is_pointer else _locate_folder(path.parent)
    if path.name in (megatron_dist.BACKENDS, megatron_dist.COMMON) and _is_torch_dist(path.parent):
        return megatron_dist.read, path.parent
    if _is_megatron_rank(path.parent) and path.suffix == ".pt":
        return _locate_folder(path.parent)
    if any(map(path.match, huggingface_trainer.FILES)) and huggingface_trainer.wrote(path.parent):
        return _locate_folder(path.parent)
    if any(map(path.match, pretrained.INDEXES)):
        return pretrained.read, path
    if (index := pretrained.index_of(path)) and index.exists():
        return pretrained.read, inside(path.parent, index.name)
    if starts_with(path, ort_trainer.HDF5_MAGIC):
        return _read_hdf5, path
    if path.name.endswith(ort_flat.SUFFIX):
        return ort_flat.read, path
    if not torch_reader.is_torch_file(path) and (path.suffix == safetensors.SUFFIX or starts_with(path, b"{", 8)):
        return safetensors.read, path
    return lightning.read, path


def _locate_folder(folder: Path) -> tuple[Reader, Path]:
    if (folder / deepspeed_universal.SETTINGS_FILE).is_file():
        return deepspeed_universal.read, folder
    if (folder / deepspeed_writer.MANIFEST).exists():
        return deepspeed_zero.read, folder
    if any(folder.glob("*_states.pt")):
        return megatron_deepspeed.read if megatron_deepspeed.wrote(folder) else deepspeed_zero.read, folder
    if _is_torch_dist(folder):
        return megatron_dist.read, folder
    if (folder / dcp.METADATA).exists() or any(folder.glob("*.distcp")):
        return dcp.read, folder
    for pointer in map(folder.joinpath, _POINTERS):
        if pointer.is_file():
            return _follow(pointer)
    if _is_megatron_rank(folder):
        return megatron_ranks.read, folder.parent
    if (folder / _ACCELERATES_DEEPSPEED).is_dir():
        return _locate_folder(inside(folder, _ACCELERATES_DEEPSPEED))
    if huggingface_trainer.wrote(folder):
        return huggingface_trainer.read, folder
    files = sorted(folder.iterdir())
    if any(map(_is_megatron_rank, files)):
        return megatron_ranks.read, folder
    if any(starts_with(file, ort_trainer.HDF5_MAGIC) for file in files):
        return _read_hdf5, folder
    candidates = {ort_flat.checkpoint_name(file): file for file in files if file.name.endswith(ort_flat.SUFFIX)}
    candidates |= {file.name: file for file in files if file.suffix in (".ckpt", safetensors.SUFFIX)}
    candidates |= {file.parent.name: file.parent for file in folder.glob("*/*_model_states.pt")}
    candidates |= {inner.name: inner for inner in folder.glob("iter_*/")}
    if all(name.endswith(safetensors.SUFFIX) for name in candidates) and (weights := pretrained.weights_in(folder)):
        return pretrained.read, weights
    if not candidates:  # the Trainer's `output_dir`, and Accelerate's `checkpoints`
        candidates = {inner.name: inner for inner in sorted(folder.glob("checkpoint[-_][0-9]*/"))}
    if len(candidates) != 1:
        hint = f" Give the path of one of {listed(candidates)}." if candidates else ""
        raise CheckpointError(f"it is not a checkpoint of a known format.{hint}")
    return locate(inside(folder, candidates.popitem()[1].name))


def _is_megatron_rank(folder: Path) -> bool:
    return bool(megatron_ranks.RANK_FOLDER.fullmatch(folder.name)) and folder.is_dir()


def _is_torch_dist(folder: Path) -> bool:
    return (folder / megatron_dist.BACKENDS).exists() and any(
        (folder / name).exists() for name in (megatron_dist.COMMON, dcp.METADATA)
    )


def _follow(pointer: Path) -> tuple[Reader, Path]:
    tag = FileRange(inside(pointer.parent, pointer.name)).read(1024).decode().strip()
    tag = megatron_ranks.inner_folder(tag) if pointer.name == megatron_ranks.TRACKER else tag
    inner = inside(pointer.parent, tag)
    if not inner.is_dir() or inner.resolve() == pointer.parent.resolve():
        raise CheckpointError(f"its file `{pointer.name}` names the folder {tag!r}, which is not there.")
    return _locate_folder(inner)
