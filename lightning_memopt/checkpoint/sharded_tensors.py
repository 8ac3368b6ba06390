"""Puts together the DTensors or ShardedTensors that each rank has pickled, from their description alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_memopt.checkpoint.files import checked_shape
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor, Tiled, have_same_values
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError

CLASSES = ("DTensor", "ShardedTensor")

_PROBE = 256

_Corner = tuple[int, ...]
_Found = tuple[list[tuple[str, _Corner, StoredTensor]], list[str], int]  # the shards, the holders, the world size


class Sharded(Tiled):
    files: list[str]
    holders: list[str]  # the files that have one copy of it between them, also those with an empty shard
    world_size: int  # as far as the pickle shows it


def is_shard(value: Any) -> bool:
    return isinstance(value, StandIn) and "._rebuild_from_type" in value.name and _class_of(value.args[1]) in CLASSES


def joined(shards: Mapping[str, StandIn], name: str) -> Sharded:
    """`shards` are by the name of their file. Of replicas, which must begin alike, the first is taken."""
    first = next(iter(shards.values()))
    dtype, shape = first.args[2][1], checked_shape(first.args[2][2])
    find = _of_dtensors if _class_of(first.args[1]) == "DTensor" else _of_sharded_tensors
    parts, holders, world_size = find({file: shard.args[3] for file, shard in shards.items()}, shape, name)
    tiles: dict[_Corner, StoredTensor] = {}
    for file, corner, tile in parts:
        if (taken := tiles.setdefault(corner, tile)) is not tile and not have_same_values(_head(taken), _head(tile)):
            raise CheckpointError(
                f"{file} has another {name} than an earlier rank's file. It is from another save, or from a pipeline "
                "stage that numbers its layers or parameters anew, which is not supported."
            )
    if not tiles or sum(tile.numel for tile in tiles.values()) < torch.Size(shape).numel():
        raise _incomplete(shards, shape, name)
    if any(tile.dtype != dtype for tile in tiles.values()):
        raise UnknownCheckpointError(f"the shards of {name} are not of its dtype, {dtype}.")
    whole = Sharded(list(tiles.items()), shape, name)
    whole.files, whole.holders, whole.world_size = list(shards), holders, world_size
    return whole


def _head(tensor: StoredTensor) -> StoredTensor:
    return InMemory(tensor.read_flat(0, min(tensor.numel, _PROBE)))


def _class_of(value: Any) -> str:
    return value.name.rpartition(".")[2]


def _incomplete(files: Mapping[str, Any], shape: Sequence[int], name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} of shape {list(shape)} is sharded among ranks, and its {len(files)} files do not hold all of it. "
        "A rank's file is missing, or is from another save. They must be in one folder, and named alike."
    )


def _of_sharded_tensors(states: Mapping[str, Any], shape: Sequence[int], name: str) -> _Found:
    parts = [
        (file, checked_shape(shard.attributes["metadata"].attributes["shard_offsets"]), shard.attributes["tensor"])
        for file, (local_shards, *_) in states.items()
        for shard in local_shards
        if shard.attributes["tensor"].numel or not all(shape)
    ]
    group = next(iter(states.values()))[2].attributes
    return parts, list(states)[: group["local_world_size"]], group["global_world_size"]


def _of_dtensors(states: Mapping[str, Any], shape: Sequence[int], name: str) -> _Found:
    """The mesh's size is taken from the ranks' coordinates, which every release of PyTorch stores alike."""
    described = {file: StandIn(name, state=state).attributes for file, state in states.items()}
    specs = {file: attributes["_spec"].attributes for file, attributes in described.items()}
    coordinates = {file: at for file, spec in specs.items() if (at := spec["mesh"].attributes["_coordinate_on_dim"])}
    mesh = [max(axis) + 1 for axis in zip(*coordinates.values(), strict=True)]
    cuts = _cuts(next(iter(specs.values()))["placements"], mesh, name)
    parts = []
    holders: dict[_Corner, str] = {}
    for file, coordinate in coordinates.items():
        corner, sizes = [0] * len(shape), list(shape)
        for axis, dim in cuts:  # as `torch.chunk`
            share = -(-sizes[dim] // mesh[axis])
            start = min(share * coordinate[axis], sizes[dim])
            corner[dim], sizes[dim] = corner[dim] + start, min(share, sizes[dim] - start)
        if not isinstance(local := described[file]["_local_tensor"], StoredTensor):
            raise UnknownCheckpointError(f"the shards of {name} are {local!r}, which only unpickling would restore.")
        if list(local.shape) != sizes and (local.numel or all(sizes)):
            raise _incomplete(states, shape, name)
        if local.numel or not all(shape):
            parts.append((file, tuple(corner), local))
        holders.setdefault(tuple(coordinate[axis] for axis, _ in cuts), file)
    ranks = next(iter(specs.values()))["mesh"].attributes.get("_flatten_rank_map", ())
    return parts, list(holders.values()), len(ranks)


def _cuts(placements: Sequence[StandIn], mesh: Sequence[int], name: str) -> list[tuple[int, int]]:
    """Returns each axis of the mesh that cuts the tensor, with the dimension that it cuts, in the order of cutting."""
    plain, strided = [], []
    for axis, placement in enumerate(placements):
        if _class_of(placement) not in ("Replicate", "Shard", "_StridedShard"):
            raise UnknownCheckpointError(f"{name} is placed as {_class_of(placement)}, which is not supported.")
        if _class_of(placement) != "Replicate":
            settings = placement.attributes or dict(zip(("dim", "split_factor"), placement.state, strict=False))
            if _class_of(placement) == "Shard":
                plain.append((axis, settings["dim"]))
            else:
                strided.append((axis, settings["dim"], settings["split_factor"]))
    for axis, dim, pieces in reversed(strided):  # FSDP cuts what tensor parallelism has cut before
        if pieces != torch.Size(mesh[other] for other, cut in plain if cut == dim and other > axis).numel():
            raise UnknownCheckpointError(f"{name} is sharded with a stride that its ranks' files do not explain.")
        plain.append((axis, dim))
    return plain
