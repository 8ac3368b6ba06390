"""Tells a checkpoint's format from its path."""

import os
from collections.abc import Callable
from pathlib import Path

from lightning_memopt._notices import listed
from lightning_memopt.checkpoint import folders, torch_reader
from lightning_memopt.checkpoint.files import inside, reading, starts_with
from lightning_memopt.checkpoint.formats import (
    dcp,
    deepspeed_universal,
    deepspeed_writer,
    deepspeed_zero,
    lightning,
    ort_flat,
    ort_hdf5,
    safetensors,
)
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError

Reader = Callable[[Path], LogicalState]

_PARTS_OF_A_FOLDER = ("*_states.pt", "*.distcp", dcp.METADATA, "meta.pt", deepspeed_writer.MANIFEST)


def open_checkpoint(path: str | os.PathLike[str]) -> LogicalState:
    """Opens a checkpoint of any supported format, from its outer folder, its inner folder or any one of its files.

    Only the layout is read, and checked against the files' sizes. Nothing in them is executed.
    """
    with reading(Path(path)):
        reader, location = locate(Path(path))
    with reading(location):
        return reader(location)


def locate(path: Path) -> tuple[Reader, Path]:
    waiting = [shards for shards, destination in folders.waiting_shards(path.parent) if destination == path]
    if waiting:  # newer than the file, if there is one
        return locate(waiting[-1])
    if not path.exists():
        raise CheckpointError("it does not exist.")
    path = path.absolute()
    for outer in path.parents[:3]:
        if path.is_relative_to(outer / "zero") and (outer / deepspeed_universal.SETTINGS_FILE).is_file():
            return deepspeed_universal.read, outer
    return _locate_folder(path) if path.is_dir() else _locate_file(path)


def _locate_file(path: Path) -> tuple[Reader, Path]:
    is_pointer = path.name in (folders.LATEST, "latest_universal")
    if is_pointer or any(map(path.match, _PARTS_OF_A_FOLDER)):
        return _follow(path) if is_pointer else _locate_folder(path.parent)
    if starts_with(path, ort_hdf5.MAGIC):
        return ort_hdf5.read, path
    if path.name.endswith(ort_flat.SUFFIX):
        return ort_flat.read, path
    if not torch_reader.is_torch_file(path) and (path.suffix == safetensors.SUFFIX or starts_with(path, b"{", 8)):
        return safetensors.read, path
    return lightning.read, path


def _locate_folder(folder: Path) -> tuple[Reader, Path]:
    if (folder / deepspeed_universal.SETTINGS_FILE).is_file():
        return deepspeed_universal.read, folder
    if any(folder.glob("*_states.pt")) or (folder / deepspeed_writer.MANIFEST).exists():
        return deepspeed_zero.read, folder
    if (folder / dcp.METADATA).exists() or any(folder.glob("*.distcp")):
        return dcp.read, folder
    for pointer in (folder / folders.LATEST, folder / "latest_universal"):
        if pointer.is_file():
            return _follow(pointer)
    if (folder / "latest_checkpointed_iteration.txt").exists() or any(folder.glob("mp_rank_*/")):
        raise CheckpointError("Megatron checkpoints are not supported.")
    files = sorted(folder.iterdir())
    if any(starts_with(file, ort_hdf5.MAGIC) for file in files):
        return ort_hdf5.read, folder
    candidates = {ort_flat.checkpoint_name(file): file for file in files if file.name.endswith(ort_flat.SUFFIX)}
    candidates |= {file.name: file for file in files if file.suffix in (".ckpt", safetensors.SUFFIX)}
    candidates |= {file.parent.name: file.parent for file in folder.glob("*/*_model_states.pt")}
    if len(candidates) != 1:
        hint = f" Give the path of one of {listed(candidates)}." if candidates else ""
        raise CheckpointError(f"it is not a checkpoint of a known format.{hint}")
    return locate(inside(folder, candidates.popitem()[1].name))


def _follow(pointer: Path) -> tuple[Reader, Path]:
    with inside(pointer.parent, pointer.name).open() as file:
        tag = file.read(1024).strip()
    inner = inside(pointer.parent, tag)
    if not inner.is_dir() or inner.resolve() == pointer.parent.resolve():
        raise CheckpointError(f"its file `{pointer.name}` names the folder {tag!r}, which is not there.")
    return _locate_folder(inner)
