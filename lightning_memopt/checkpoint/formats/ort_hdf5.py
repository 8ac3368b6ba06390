"""ORTTrainer's HDF5 files: one per rank, named by the user, with the rank stored inside."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from lightning_memopt.checkpoint import unpickling
from lightning_memopt.checkpoint.bundles import Bundle, bundled, with_bundles
from lightning_memopt.checkpoint.files import FileRange, checked_shape, decoding, inside, require_ranks, starts_with
from lightning_memopt.checkpoint.formats.ort_trainer import HDF5_MAGIC, MOMENTS, Gathered, optimizer_state, steps_taken
from lightning_memopt.checkpoint.hints import Hints, Rule
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import InFile
from lightning_memopt.errors import CheckpointError

_WEIGHTS = "model/full_precision/"
_SHARED = "shared_optimizer_state"
_SHARD_SUFFIX = re.compile(r"_(column|row)_rank_\d+$")
_SAME_IN_ALL = ("mixed_precision", "zero_stage", "world_size", "optimizer_name")


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, InFile] = {}
        self.settings: dict[str, Any] = {}
        with decoding(path), h5py.File(path if is_local(path) else FileRange(path), "r") as file:
            size = path.stat().st_size
            for name, dataset in _datasets(file, "", set()):
                if name.startswith(("model/", "optimizer/")):
                    self.tensors[name] = _in_file(path, size, name, dataset)
                else:
                    value = dataset[()]
                    self.settings[name.removeprefix("trainer_options/")] = getattr(value, "tolist", lambda v=value: v)()
            self.rank: int = self.settings["world_rank"]
            self.horizontal_size: int = self.settings.get("horizontal_parallel_size", 1)
            step = self.settings.get("train_step_info/step")
            self.signature = [self.settings[key] for key in _SAME_IN_ALL], self.horizontal_size, step

    def partitions(self) -> dict[str, tuple[tuple[int, ...], int | None]]:
        """For each weight that is cut or split: its shape on this horizontal rank, and the axis of the split."""
        found: dict[str, tuple[tuple[int, ...], int | None]] = {}
        for key, saved in self.settings.items():
            if match := re.fullmatch("partition_info/(.+)/original_dim", key):
                shape = list(checked_shape(saved))
                [flag] = np.ravel(self.settings.get(f"partition_info/{match[1]}/megatron_row_partition", -1))
                axis = {-1: None, 0: len(shape) - 1, 1: 0}[flag]
                if suffix := _SHARD_SUFFIX.search(match[1]):  # these have the shard's shape already
                    axis = 0 if suffix[1] == "row" else len(shape) - 1
                elif axis is not None:
                    shape[axis] //= self.horizontal_size
                found[_SHARD_SUFFIX.sub("", match[1])] = tuple(shape), axis
        return found


def read(path: Path, hints: Hints) -> LogicalState:
    """`path` is a folder of one checkpoint's files, or any one file."""
    shards = sorted(map(_Shard, _files_in(path) if path.is_dir() else _siblings(path)), key=lambda shard: shard.rank)
    first = shards[0].settings
    for shard in shards:
        if shard.signature != shards[0].signature:
            raise CheckpointError(f"{shard.path.name} is from another save than {shards[0].path.name}.")
    require_ranks([shard.rank for shard in shards], first["world_size"], "file")
    size = shards[0].horizontal_size
    if size < 1 or first.get("data_parallel_size", len(shards) // size) * size != len(shards):
        raise CheckpointError(f"its data- and horizontal-parallel sizes do not make {len(shards)} ranks.")

    # Data-parallel pieces first: they are flat, and only their shard's shape says how to join further.
    shards = shards if first["zero_stage"] or size > 1 else shards[:1]  # as ORT reads plain data parallelism
    parts = [_merged_zero_group(shards[rank::size]) for rank in range(size)]
    if any(part.keys() != parts[0].keys() for part in parts):
        raise CheckpointError("its horizontal-parallel ranks have different weights.")
    axes = {name: axis for shard in shards for name, (_, axis) in shard.partitions().items() if axis is not None}
    rules = _known_rules(parts[0], axes, size)
    model = {name: hints.joined(name, [part[name] for part in parts], rules[name]) for name in parts[0]}

    client = {"optimizer_name": first["optimizer_name"].decode()}
    if "user_dict" in first:
        client["user_dict"] = unpickling.load(io.BytesIO(bytes.fromhex(first["user_dict"].decode())))
    topology = {"world_size": first["world_size"], "zero_stage": first["zero_stage"]}
    topology |= {"tensor_parallel": size} if size > 1 else {}
    state = with_bundles(LogicalState.of("ORTTrainer HDF5", {}, client, topology=topology), model)
    return replace(state, step=first.get("train_step_info/optimization_step", steps_taken(state.optimizers)))


def _merged_zero_group(shards: list[_Shard]) -> dict[str, Bundle]:
    shapes = {name: shape for shard in shards for name, (shape, _) in shard.partitions().items()}

    def add(gathered: Gathered, name: str, shard: _Shard, tensor: InFile, *, may_be_cut: bool) -> None:
        gathered.add(shard.path, tensor, is_piece=may_be_cut and name in shapes and tensor.shape != shapes[name])

    gathered: dict[str, Gathered] = defaultdict(Gathered)
    entries: dict[tuple[str, str], Gathered] = defaultdict(Gathered)
    for shard in shards:
        for key, tensor in shard.tensors.items():
            if key.startswith(_WEIGHTS):
                name = _SHARD_SUFFIX.sub("", key.removeprefix(_WEIGHTS))
                add(gathered[name], name, shard, tensor, may_be_cut=True)
            elif key.startswith("optimizer/"):
                name, _, kind = key.removeprefix("optimizer/").rpartition("/")
                name, kind = _SHARD_SUFFIX.sub("", name), kind.capitalize() if name == _SHARED else kind
                add(entries[name, kind], name, shard, tensor, may_be_cut=kind in MOMENTS)
    weights = {name: tensor.whole(name, shapes.get(name)) for name, tensor in gathered.items()}
    optimizers = optimizer_state(entries, entries.pop((_SHARED, "Step"), Gathered()), weights)
    return bundled(weights, optimizers, shards[0].path.name)


def _known_rules(part: dict[str, Bundle], axes: dict[str, int], size: int) -> dict[str, Rule | None]:
    """A fused QKV is split in three strides, which no file records. So whatever may be one has no known rule."""
    columns = {name: part[name].weight.shape for name, axis in axes.items() if axis == len(part[name].weight.shape) - 1}
    fused = {shape[1] for shape in columns.values() if len(shape) == 2 and shape[1] * size == 3 * shape[0]}
    rules: dict[str, Rule | None] = {name: Split(axes[name]) if name in axes else "replicated" for name in part}
    return rules | {name: None for name, shape in columns.items() if shape[-1] in fused}


def _files_in(folder: Path, pattern: str = ".*") -> list[Path]:
    names = sorted(path.name for path in folder.iterdir() if re.fullmatch(pattern, path.name))
    return [inside(folder, name) for name in names if starts_with(folder / name, HDF5_MAGIC)]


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


def _in_file(path: Path, size: int, name: str, dataset: h5py.Dataset) -> InFile:
    offset = dataset.id.get_offset() if dataset.size else 0
    if offset is None or offset + dataset.nbytes > size:
        raise CheckpointError(f"it does not hold {name} with its shape {list(dataset.shape)}.")
    return InFile(path, offset, checked_shape(dataset.shape), torch.from_numpy(np.empty(0, dataset.dtype)).dtype)
