"""Puts together the DTensors or ShardedTensors that each rank has pickled, from their description alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_memopt.checkpoint.files import checked_shape
from lightning_memopt.checkpoint.tensors import StoredTensor, Tiled
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError

CLASSES = ("DTensor", "ShardedTensor")

_Corner = tuple[int, ...]


class Sharded(Tiled):
    """`holders` are the files that have one copy of it between them, also those with an empty shard."""

    holders: list[str]


def is_shard(value: Any) -> bool:
    return isinstance(value, StandIn) and "._rebuild_from_type" in value.name and _class_of(value.args[1]) in CLASSES


def joined(shards: Mapping[str, StandIn], name: str) -> Sharded:
    """`shards` are by the name of their file. Of replicas, the first is taken."""
    first = next(iter(shards.values()))
    dtype, shape = first.args[2][1], checked_shape(first.args[2][2])
    find = _of_dtensors if _class_of(first.args[1]) == "DTensor" else _of_sharded_tensors
    tiles, holders = find({file: shard.args[3] for file, shard in shards.items()}, shape, name)
    if not tiles or sum(tile.numel for tile in tiles.values()) < torch.Size(shape).numel():
        raise _incomplete(shards, shape, name)
    if any(tile.dtype != dtype for tile in tiles.values()):
        raise UnknownCheckpointError(f"the shards of {name} are not of its dtype, {dtype}.")
    whole = Sharded(list(tiles.items()), shape, name)
    whole.holders = holders
    return whole


def _class_of(value: Any) -> str:
    return value.name.rpartition(".")[2]


def _incomplete(files: Mapping[str, Any], shape: Sequence[int], name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} of shape {list(shape)} is sharded among ranks, and its {len(files)} files do not hold all of it. "
        "A rank's file is missing, or is from another save."
    )


def _of_sharded_tensors(
    states: Mapping[str, Any], shape: Sequence[int], name: str
) -> tuple[dict[_Corner, StoredTensor], list[str]]:
    tiles: dict[_Corner, StoredTensor] = {}
    for local_shards, *_ in states.values():
        for shard in local_shards:
            if (tile := shard.attributes["tensor"]).numel or not tiles:
                corner = checked_shape(shard.attributes["metadata"].attributes["shard_offsets"])
                tiles.setdefault(corner, tile)
    group = next(iter(states.values()))[2].attributes
    return tiles, list(states)[: group["local_world_size"]]


def _of_dtensors(
    states: Mapping[str, Any], shape: Sequence[int], name: str
) -> tuple[dict[_Corner, StoredTensor], list[str]]:
    """The mesh's size is taken from the ranks' coordinates, which every release of PyTorch stores alike."""
    described = {file: StandIn(name, state=state).attributes for file, state in states.items()}
    specs = {file: attributes["_spec"].attributes for file, attributes in described.items()}
    coordinates = {file: at for file, spec in specs.items() if (at := spec["mesh"].attributes["_coordinate_on_dim"])}
    mesh = [max(axis) + 1 for axis in zip(*coordinates.values(), strict=True)]
    cuts = _cuts(next(iter(specs.values()))["placements"], mesh, name)
    tiles: dict[_Corner, StoredTensor] = {}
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
            tiles.setdefault(tuple(corner), local)
        holders.setdefault(tuple(coordinate[axis] for axis, _ in cuts), file)
    return tiles, list(holders.values())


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
