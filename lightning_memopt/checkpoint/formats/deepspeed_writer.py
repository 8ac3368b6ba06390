"""Writes one rank's files of a DeepSpeed ZeRO folder, and the manifest that says when the folder is whole."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_memopt.checkpoint import torch_writer
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.checksums import crc32_of_json
from lightning_memopt.checkpoint.files import inside, read_json
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.formats.deepspeed_model import model_file
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.rank_files import Lengths, RankFiles
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.errors import CheckpointError, DamagedCheckpointError

MANIFEST = "memopt.json"


@dataclass(frozen=True)
class FlatPartition:
    group: int  # among the groups that have a trainable weight
    shapes: dict[str, torch.Size]
    spans: dict[str, tuple[int, int]]  # this rank's part of each parameter: its offset here, and its length
    master: Tensor
    state: dict[str, Any]

    def segmented(self, value: Any) -> Any:
        """Marks where the parameters lie in the master or a moment, so that damage is traced to one of them."""
        edges = [edge for start, length in self.spans.values() for edge in (start, start + length)]
        return torch_writer.Segmented(value, edges) if isinstance(value, Tensor) and value.ndim == 1 else value


@dataclass(frozen=True)
class RankShard:
    token: str  # the same on all ranks, and different for each save
    stage: int
    rank: int  # among the data-parallel ranks
    world_size: int
    partitions: list[FlatPartition]
    groups: list[dict[str, Any]]  # the optimizer's, with names for parameters
    names: Mapping[torch.nn.Parameter, str]  # every parameter of the model
    untrained: dict[str, tuple[torch.Size, Tensor]]  # whole shape; and the data, or at stage 3 this rank's padded part
    tensor_rank: int
    tensor_size: int
    splits: dict[str, Split]  # under tensor parallelism, all of the above is about this rank's parts of these weights

    @property
    def identity(self) -> dict[str, Any]:
        place = {"tensor_rank": self.tensor_rank} if self.tensor_size > 1 else {}
        return {"token": self.token, "rank": self.rank, **place}


@dataclass(frozen=True)
class Manifest:
    token: str | None = None  # None for a folder of DeepSpeed's own
    tensor_size: int = 1
    splits: dict[str, Split] = field(default_factory=dict)


def rank_files(checkpoint: Mapping[str, Any], shard: RankShard) -> RankFiles:
    """`checkpoint` is Lightning's dict, holding the model's parameters themselves."""
    prefix = f"zero_pp_rank_{shard.rank}_mp_rank_{shard.tensor_rank:02d}"
    files = {f"{prefix}_optim_states.pt": _optimizer_file(shard, with_state="optimizer_states" in checkpoint)}
    if shard.stage == 3 or shard.rank == 0:
        name = f"{prefix}_model_states.pt" if shard.stage == 3 else model_file(shard.tensor_rank)
        files[name] = _model_file(checkpoint, shard)
    manifest: dict[str, Any] = {"version": lightning.VERSION, "token": shard.token}
    if shard.tensor_size > 1:
        splits = {name: {"dim": split.dim, "parts": split.parts} for name, split in shard.splits.items()}
        manifest |= {"tensor_parallel": shard.tensor_size, "splits": splits}
    pickles = {name: [torch_writer.pickled(contents)] for name, contents in files.items()}
    return RankFiles(pickles, partial(_write_manifest, manifest))


def _write_manifest(manifest: dict[str, Any], folder: Path, lengths: Lengths) -> None:
    manifest = manifest | {"files": {name: sum(parts) for name, parts in lengths.items()}}
    with atomic_write(folder / MANIFEST) as file:
        file.write(json.dumps(manifest | {"crc32": crc32_of_json(manifest)}, indent=1).encode())


def read_manifest(folder: Path) -> Manifest:
    """Raises unless every file that it lists is there."""
    if not (path := inside(folder, MANIFEST)).exists():
        return Manifest()
    manifest = read_json(path)
    recorded = manifest.pop("crc32", None)  # since version 3
    if recorded is not None and recorded != crc32_of_json(manifest):
        raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
    lightning.own_section({lightning.KEY: manifest})
    for name, size in manifest["files"].items():
        if not (path := inside(folder, name)).exists():
            rank = name.split("_")[3] if name.startswith("zero_") else 0
            raise CheckpointError(f"{name}, a file of rank {rank}, is missing.")
        if (actual := path.stat().st_size) != size:
            raise CheckpointError(f"{name} is truncated or from another save: it has {actual} bytes and not {size}.")
    size = manifest.get("tensor_parallel", 1)
    splits = {name: Split(split["dim"], tuple(split["parts"])) for name, split in manifest.get("splits", {}).items()}
    counts = [size, *(count for split in splits.values() for count in (len(split.parts), *split.parts))]
    if not all(type(count) is int and count > 0 for count in counts):
        raise CheckpointError(f"{MANIFEST} has a tensor-parallel size or split that is not a positive whole number.")
    return Manifest(manifest["token"], size, splits)


def _optimizer_file(shard: RankShard, *, with_state: bool) -> dict[str, Any]:
    partitions = shard.partitions
    trained = {name for partition in partitions for name in partition.shapes}
    groups = [group for group in shard.groups if not trained.isdisjoint(group["params"])]
    inner = {
        "state": {
            index: {key: partition.segmented(value) for key, value in partition.state.items()}
            for index, partition in enumerate(partitions)
            if with_state
        },
        "param_groups": [
            {**group, "params": [index for index, partition in enumerate(partitions) if partition.group == number]}
            for number, group in enumerate(groups)
        ],
    }
    zero: dict[str, Any] = {"zero_stage": shard.stage}
    if shard.stage == 3:
        masters = [partition.segmented(partition.master) for partition in partitions]
        zero |= {"partition_count": shard.world_size, "fp32_flat_groups": masters, "optimizer_state_dict": inner}
    else:
        masters = [part.segmented(part.master[: sum(size for _, size in part.spans.values())]) for part in partitions]
        zero |= {
            "partition_count": [shard.world_size] * len(partitions),
            "single_partition_of_fp32_groups": masters,
            "group_paddings": [
                len(part.master) - master.numel for part, master in zip(partitions, masters, strict=True)
            ],
            "base_optimizer_state": inner,
            "param_slice_mappings": [
                {
                    name: SimpleNamespace(start=start, numel=length)
                    for name, (start, length) in part.spans.items()
                    if length
                }
                for part in partitions
            ],
        }
    return {"optimizer_state_dict": zero, lightning.KEY: shard.identity}


def _model_file(checkpoint: Mapping[str, Any], shard: RankShard) -> dict[str, Any]:
    def name_of(value: Any) -> str | None:
        return shard.names.get(value) if isinstance(value, torch.nn.Parameter) else None

    def marked(value: Any) -> Any:
        return value if (name := name_of(value)) is None else f"{shard.token}:{name}"

    client = {key: mapped(value, marked) for key, value in checkpoint.items()}
    client[lightning.KEY] = {
        **client.get(lightning.KEY, {}),
        **shard.identity,
        "state_dict": client.pop("state_dict"),
        "param_groups": shard.groups if client.pop("optimizer_states", None) is not None else [],
    }
    state_dict = checkpoint["state_dict"]
    return client | {
        "module": {
            key: torch.empty(0, dtype=value.dtype) if shard.stage == 3 and name_of(value) else value
            for key, value in state_dict.items()
        },
        "buffer_names": [key for key, value in state_dict.items() if isinstance(value, Tensor) and not name_of(value)],
        "param_shapes": [partition.shapes for partition in shard.partitions],
        "frozen_param_shapes": {name: shape for name, (shape, _) in shard.untrained.items()},
        "frozen_param_fragments": {name: data for name, (_, data) in shard.untrained.items()},
        "shared_params": {key: name for key, value in state_dict.items() if (name := name_of(value)) and name != key},
        "global_steps": checkpoint["global_step"],
        "dp_world_size": shard.world_size,
        "mp_world_size": shard.tensor_size,
        "universal_checkpoint_info": {"universal_checkpoint_version": 0.2, **_universal_patterns(shard)},
    }


def _universal_patterns(shard: RankShard) -> dict[str, Any]:
    """Without these `ds_to_universal` would join every tensor along its first dimension."""
    if shard.tensor_size == 1:
        return {}
    shapes = {name: shape for partition in shard.partitions for name, shape in partition.shapes.items()}
    replicated, split_up = [], []
    for name, shape in shapes.items():
        pattern = f"{re.escape(name)}$"
        if not (split := shard.splits.get(name)):
            replicated.append(pattern)
            continue
        unit = shape[split.dim] * shard.tensor_size // sum(split.parts)
        whole = (*shape[: split.dim], tuple(unit * part for part in split.parts), *shape[split.dim + 1 :])
        split_up.append({"patterns": [pattern], "shape": whole, "partition_dim": split.dim})
    return {"tp_replicated_parameter_patterns": replicated, "parameter_with_sub_params": split_up}
