"""Tells a checkpoint's format from its path."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_memopt._compat import importing
from lightning_memopt.checkpoint import description, folders, naming, torch_reader
from lightning_memopt.checkpoint.checksums import Checksums
from lightning_memopt.checkpoint.files import FileRange, decoding, inside, reading, starts_with
from lightning_memopt.checkpoint.formats import (
    accelerate_fsdp,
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
    per_rank,
    pretrained,
    safetensors,
    torch_file,
)
from lightning_memopt.checkpoint.hints import WEIGHTS_ALONE, Hints, Splits
from lightning_memopt.checkpoint.megatron import merging
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import (
    CheckpointError,
    MissingCheckpointError,
    UnknownCheckpointError,
    listed,
)

Reader = Callable[..., LogicalState]

_PARTS_OF_A_FOLDER = (
    "*_states.pt",
    "*.distcp",
    dcp.METADATA,
    dcp.METADATA_OF_A_RANK,
    dcp.REST,
    deepspeed_writer.MANIFEST,
)
_IN_AN_INNER_FOLDER = ("*/*_model_states.pt", "*/*.distcp", f"*/{per_rank.OF_VERL}")
_STEPS = ("checkpoint[-_][0-9]*/", "global_step_[0-9]*/")
_POINTERS = (folders.LATEST, deepspeed_universal.LATEST, megatron_ranks.TRACKER)
_ACCELERATES_DEEPSPEED = "pytorch_model"
_MEGATRON_READERS = (megatron_ranks.read, megatron_dist.read, megatron_deepspeed.read)
_READERS_OF_ANY_KEYS = (dcp.read, huggingface_trainer.read, per_rank.read, torch_file.read)


def open_checkpoint(
    path: str | os.PathLike[str],
    *,
    optimizer: bool = True,
    splits: Splits | None = None,
    megatron_args: Mapping[str, Any] | None = None,
    model_key: str | None = None,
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
        model_key: The entry that is the model, such as `"app.ema"`, where several could be. `"."` is the top level.
    """
    state = read(as_path(path), replace(Hints.of(splits, megatron_args, model_key), needs_optimizer=optimizer))
    if not optimizer:
        return replace(state, optimizers=[], unread_optimizer=None)
    if state.unread_optimizer:
        raise UnknownCheckpointError(
            f"{path} cannot prove which parameters its optimizer state belongs to: {state.unread_optimizer}. "
            + WEIGHTS_ALONE
        )
    return state


def read(path: Path, hints: Hints, *, merged: bool = False, keeps_objects: bool = False) -> LogicalState:
    """With `merged`, reads what is at `path` even if newer shards wait to take its place.

    One that `keeps_objects` has stand-ins for them, which suits it only for being written out again.
    """
    with description.describing(path), reading(path):
        reader, location = locate(path, merged=merged)
    if reader not in _READERS_OF_ANY_KEYS:
        hints.refuse_model_key()
    checksums = Checksums()
    checksums.tensors_in = partial(naming.tensors_in, None)
    with description.describing(location), checksums.collecting(), reading(location):
        takes_hints = reader in (*_MEGATRON_READERS, *_READERS_OF_ANY_KEYS, _read_hdf5)
        state = reader(location, hints) if takes_hints else reader(location)
        if not (state.weights or state.absent or lightning.wrote(state.trainer)):
            raise UnknownCheckpointError(f"it holds no weights. {description.of(location)}")
        if hints.args and reader not in _MEGATRON_READERS:
            state = merging.with_arguments(state, hints, path)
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
    if path.name in megatron_dist.FILES and megatron_dist.wrote(path.parent):
        return megatron_dist.read, path.parent
    if _is_megatron_rank(path.parent) and path.suffix == ".pt":
        return _locate_folder(path.parent)
    if path.match(accelerate_fsdp.MODELS):
        return huggingface_trainer.read, accelerate_fsdp.location_of(path)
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
    if per_rank.is_part(path):
        return per_rank.read, per_rank.location_of(path)
    if not torch_reader.is_torch_file(path) and (path.suffix == safetensors.SUFFIX or starts_with(path, b"{", 8)):
        return safetensors.read, path
    return torch_file.read, path


def _locate_folder(folder: Path) -> tuple[Reader, Path]:
    if deepspeed_universal.wrote(folder):
        return deepspeed_universal.read, folder
    if (folder / deepspeed_writer.MANIFEST).exists():
        return deepspeed_zero.read, folder
    if any(folder.glob("*_states.pt")):
        return megatron_deepspeed.read if megatron_deepspeed.wrote(folder) else deepspeed_zero.read, folder
    if megatron_dist.wrote(folder):
        return megatron_dist.read, folder
    if dcp.wrote(folder):
        is_accelerates = any(map(folder.match, accelerate_fsdp.FILES)) and huggingface_trainer.wrote(folder.parent)
        return (huggingface_trainer.read, accelerate_fsdp.location_of(folder)) if is_accelerates else (dcp.read, folder)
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
    if per_rank.wrote(folder):
        return per_rank.read, folder
    return _locate_within(folder, files)


def _locate_within(folder: Path, files: list[Path]) -> tuple[Reader, Path]:
    """For a folder that is no checkpoint itself, but may hold exactly one."""
    candidates = {ort_flat.checkpoint_name(file): file for file in files if file.name.endswith(ort_flat.SUFFIX)}
    candidates |= {file.name: file for file in files if file.suffix in (".ckpt", safetensors.SUFFIX)}
    candidates |= {file.parent.name: file.parent for pattern in _IN_AN_INNER_FOLDER for file in folder.glob(pattern)}
    candidates |= {inner.name: inner for inner in folder.glob("iter_*/")}
    if all(name.endswith(safetensors.SUFFIX) for name in candidates) and (weights := pretrained.weights_in(folder)):
        return pretrained.read, weights
    if not candidates:  # as the Trainer, Accelerate and verl name their steps
        candidates = {inner.name: inner for pattern in _STEPS for inner in sorted(folder.glob(pattern))}
    if len(candidates) != 1:
        hint = f"Give the path of one of {listed(sorted(candidates))}." if candidates else description.of(folder)
        raise UnknownCheckpointError(f"it is not a checkpoint of a known format. {hint}")
    return locate(inside(folder, candidates.popitem()[1].name))


def _is_megatron_rank(folder: Path) -> bool:
    return bool(megatron_ranks.RANK_FOLDER.fullmatch(folder.name)) and folder.is_dir()


def _follow(pointer: Path) -> tuple[Reader, Path]:
    with decoding(pointer):
        tag = FileRange(inside(pointer.parent, pointer.name)).read(1024).decode("utf-8-sig").strip()
    if pointer.name == megatron_ranks.TRACKER:  # which verl has too
        of_verl = f"global_step_{tag}"
        tag = of_verl if inside(pointer.parent, of_verl).is_dir() else megatron_ranks.inner_folder(tag)
    inner = inside(pointer.parent, tag)
    if not inner.is_dir() or inner.resolve() == pointer.parent.resolve():
        raise CheckpointError(f"its file `{pointer.name}` names the folder {tag!r}, which is not there.")
    with reading(inner):
        return _locate_folder(inner)
