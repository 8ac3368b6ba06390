"""ORTTrainer's HDF5 files: one per rank, named by the user, with the rank stored inside."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from lightning_memopt.checkpoint import unpickling
from lightning_memopt.checkpoint.files import checked_shape, inside, reading, require_ranks, starts_with
from lightning_memopt.checkpoint.formats.ort_trainer import MOMENTS, Gathered, optimizer_state, steps_taken
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import InFile
from lightning_memopt.errors import CheckpointError

MAGIC = b"\x89HDF\r\n\x1a\n"

_WEIGHTS = "model/full_precision/"
_SHARED = "shared_optimizer_state"
_SAME_IN_ALL = ("mixed_precision", "zero_stage", "world_size", "optimizer_name")


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, InFile] = {}
        self.settings: dict[str, Any] = {}
        with reading(path), h5py.File(path, "r") as file:
            for name, dataset in _datasets(file, "", set()):
                if name.startswith(("model/", "optimizer/")):
                    self.tensors[name] = _in_file(path, name, dataset)
                else:
                    value = dataset[()]
                    self.settings[name.removeprefix("trainer_options/")] = getattr(value, "tolist", lambda v=value: v)()
            self.rank: int = self.settings["world_rank"]
            self.signature = [self.settings[key] for key in _SAME_IN_ALL], self.settings.get("train_step_info/step")

    def shape_if_cut(self, name: str) -> tuple[int, ...] | None:
        shape = self.settings.get(f"partition_info/{name}/original_dim")
        return None if shape is None else checked_shape(shape)


def read(path: Path) -> LogicalState:
    """`path` is a folder of one checkpoint's files, or any one file."""
    shards = sorted(map(_Shard, _files_in(path) if path.is_dir() else _siblings(path)), key=lambda shard: shard.rank)
    first = shards[0].settings
    for shard in shards:
        if shard.signature != shards[0].signature:
            raise CheckpointError(f"{shard.path.name} is from another save than {shards[0].path.name}.")
    require_ranks([shard.rank for shard in shards], first["world_size"], "file")
    if first.get("horizontal_parallel_size", 1) != 1:
        raise CheckpointError("horizontally parallel (Megatron) ORTTrainer checkpoints are not supported.")

    gathered: dict[str, Gathered] = defaultdict(Gathered)
    entries: dict[tuple[str, str], Gathered] = defaultdict(Gathered)
    shapes = {}
    for shard in shards if first["zero_stage"] else shards[:1]:
        for key, tensor in shard.tensors.items():
            if key.startswith(_WEIGHTS):
                name = key.removeprefix(_WEIGHTS)
                if (shape := shard.shape_if_cut(name)) is not None:
                    shapes[name] = shape
                gathered[name].add(shard.path, tensor, is_piece=shape is not None and first["mixed_precision"])
            elif key.startswith("optimizer/"):
                name, _, kind = key.removeprefix("optimizer/").rpartition("/")
                is_piece = kind in MOMENTS and shard.shape_if_cut(name) is not None
                entries[name, kind.capitalize() if name == _SHARED else kind].add(shard.path, tensor, is_piece=is_piece)
    weights = {name: tensor.whole(name, shapes.get(name)) for name, tensor in gathered.items()}
    optimizers = optimizer_state(entries, entries.pop((_SHARED, "Step"), Gathered()), weights)

    client = {"optimizer_name": first["optimizer_name"].decode()}
    if "user_dict" in first:
        client["user_dict"] = unpickling.load(io.BytesIO(bytes.fromhex(first["user_dict"].decode())))
    return LogicalState.of(
        "ORTTrainer HDF5",
        weights,
        client,
        None,
        optimizers=optimizers,
        step=first.get("train_step_info/optimization_step", steps_taken(optimizers)),
        topology={"world_size": first["world_size"], "zero_stage": first["zero_stage"]},
    )


def _files_in(folder: Path, pattern: str = ".*") -> list[Path]:
    names = sorted(path.name for path in folder.iterdir() if re.fullmatch(pattern, path.name))
    return [inside(folder, name) for name in names if starts_with(folder / name, MAGIC)]


def _siblings(path: Path) -> list[Path]:
    """A folder may hold several saves, so prefer the files whose names differ from this one only in the rank."""
    own = _Shard(path)
    if own.settings["world_size"] == 1:
        return [path]
    for number in reversed(list(re.finditer(r"\d+", path.name))):
        if int(number[0]) == own.rank:
            pattern = re.escape(path.name[: number.start()]) + r"\d+" + re.escape(path.name[number.end() :])
            files = _files_in(path.parent, pattern)
            if len({_Shard(file).rank for file in files}) == len(files) > 1:
                return files
    return _files_in(path.parent)


def _datasets(group: h5py.Group, prefix: str, seen: set[Any]) -> Iterator[tuple[str, h5py.Dataset]]:
    if group.id in seen or prefix.count("/") > unpickling.MAX_DEPTH:
        raise CheckpointError("its groups contain themselves, or are nested too deeply.")
    seen.add(group.id)
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise CheckpointError(f"{prefix}{name} is a link, which may lead outside the checkpoint.")
        member = group[name]
        if isinstance(member, h5py.Group):
            yield from _datasets(member, f"{prefix}{name}/", seen)
        elif member.external or member.is_virtual:
            raise CheckpointError(f"{prefix}{name} keeps its data outside the checkpoint.")
        elif member.chunks or (member.size and member.id.get_storage_size() < member.nbytes):
            raise CheckpointError(f"{prefix}{name} is chunked or has no data, which ORTTrainer does not write.")
        else:
            yield prefix + name, member


def _in_file(path: Path, name: str, dataset: h5py.Dataset) -> InFile:
    offset = dataset.id.get_offset() if dataset.size else 0
    if offset is None or offset + dataset.nbytes > path.stat().st_size:
        raise CheckpointError(f"it does not hold {name} with its shape {list(dataset.shape)}.")
    return InFile(path, offset, checked_shape(dataset.shape), torch.from_numpy(np.empty(0, dataset.dtype)).dtype)
