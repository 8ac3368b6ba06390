"""Megatron-Core's `torch_dist`: PyTorch DCP with whole tensors, and with like layers and experts stacked into one."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.files import inside, read_json, reading
from lightning_memopt.checkpoint.formats import dcp
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import buckets, merging, names, ownership, run_config
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.groups import Groups
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.splits import concatenated
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor, Tiled, leading
from lightning_memopt.errors import CheckpointError, StorageError, UnknownCheckpointError

_BACKENDS = "metadata.json"
_COMMON = "common.pt"
FILES = (_BACKENDS, _COMMON, run_config.NAME, "train_state.pt")

_COMMON_ENTRY = "common_state/shard_0_1"  # where newer releases keep the same
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.(state\.(?P<kind>\w+)\.(?P<key>.+)|.*)")
_SETTINGS_OF_A_RANK = re.compile(r"(chained_\d+\.)?optimizer\.distributed\.dp_group_idx_\d+\.optimizer/shard_0_1")
_STACKED_LAYERS = re.compile(r"^((?:\w+\.)*?layers\.)(?=\D)")
_EXPERTS = re.compile(r"mlp\.experts\.(?:experts\.)?(?P<number>\d+\.)?")
_MASTERS = ("param", "fp32_param")
_LOCAL_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_TOPOLOGY = {
    "tensor_parallel": "tensor_model_parallel_size",
    "pipeline_parallel": "pipeline_model_parallel_size",
    "expert_parallel": "expert_model_parallel_size",
}


def wrote(folder: Path) -> bool:
    """Also if one of its files is lost. Other programs may have a `metadata.json` too."""
    if (folder / _COMMON).exists() and ((folder / _BACKENDS).exists() or dcp.wrote(folder)):
        return True
    try:
        return (folder / _BACKENDS).exists() and "sharded_backend" in read_json(inside(folder, _BACKENDS))
    except StorageError:
        raise
    except (CheckpointError, TypeError):
        return False


def read(folder: Path, hints: Hints) -> LogicalState:
    with reading(path := inside(folder, _BACKENDS)):
        if not path.exists():
            raise CheckpointError("it is missing, and Megatron-Core writes it last.")
        if (backend := read_json(path)["sharded_backend"]) != "torch_dist":
            raise UnknownCheckpointError(f"Megatron-Core's {backend} format is not supported. Save it as torch_dist.")
    index = dcp.Index(folder)
    saved = (
        index.load(_COMMON_ENTRY)[0] if _COMMON_ENTRY in index.entries else torch_reader.load(inside(folder, _COMMON))
    )
    args = Args.of_file(saved, hints.args, run_config.arguments(folder))
    keys = [key for key in index.entries if names.is_weight(key) and index.is_tensor(key)]
    optimizer_keys = [match for key in keys if (match := _OPTIMIZER.fullmatch(key))]
    weight_keys = {key: key for key in keys if not _OPTIMIZER.fullmatch(key)}
    model = {name: Bundle(weight, origin=folder.name) for name, weight in _tensors(index, weight_keys, args).items()}
    problem = None
    if optimizer_keys:
        try:
            model = _trained(model, index, optimizer_keys, saved.get("optimizer"), args, hints)
        except ownership.Unproven as reason:
            problem = str(reason)
    model = merging.merged([[model]], merging.VERSION, args, hints)
    topology = {name: args.size(argument) for name, argument in _TOPOLOGY.items() if args.get(argument)}
    if topology.get("expert_parallel") == 1:
        del topology["expert_parallel"]
    return merging.logical_state(
        "Megatron torch_dist", model, saved, args, hints, topology=topology, unread_optimizer=problem
    )


def _tensors(index: dcp.Index, keys: Mapping[str, str], args: Args) -> dict[str, StoredTensor]:
    """By the names and in the order of a per-rank file. `keys` lead from the model's keys to those of the index."""
    found = {name: tensor for key, entry in keys.items() for name, tensor in _unstacked(index, entry, key)}
    for gate in [name for name in found if name.endswith((".weight_w", ".bias_w"))]:  # `singleton_local_shards`
        name = gate.removesuffix("_w")
        found[name] = concatenated([found.pop(gate), found.pop(f"{name}_v")], 0, name)
    if args.get("transformer_impl") != "transformer_engine":  # whose names the files have either way
        for fused, local in _LOCAL_NORMS.items():
            found = {name.replace(fused, local): tensor for name, tensor in found.items()}
    return names.in_module_order(found)


def _unstacked(index: dcp.Index, entry: str, key: str) -> Iterator[tuple[str, StoredTensor]]:
    """Each layer and expert is made of its own tiles, so that reading it touches no other."""
    template = _STACKED_LAYERS.sub(r"\1{}.", key.replace("{", "{{").replace("}", "}}"))
    template = _EXPERTS.sub(lambda match: f"mlp.experts.local_experts.{match['number'] or '{}.'}", template)
    shape, axes = index.shape(entry), template.count(".{}.")
    if not axes or not math.prod(shape):
        yield key if axes else template.format(), index.tensor(entry)
        return
    by_place: dict[tuple[int, ...], list[tuple[Any, StoredTensor]]] = {}
    for corner, tile in index.tiles(entry):
        size = math.prod(tile.shape[axes:])
        places = product(*(range(at, at + count) for at, count in zip(corner[:axes], tile.shape, strict=False)))
        for number, place in enumerate(places if size else ()):
            part = leading(tile, tile.shape[axes:], entry, number * size)
            by_place.setdefault(place, []).append((corner[axes:], part))
    is_inside = all(0 <= at < count for place in by_place for at, count in zip(place, shape, strict=False))
    if not is_inside or len(by_place) != math.prod(shape[:axes]):
        raise CheckpointError(f"The shards do not hold {entry} with its shape {list(shape)}.")
    for place, parts in by_place.items():
        yield template.format(*place), Tiled(parts, shape[axes:], entry)


def _trained(
    model: Model, index: dcp.Index, matches: list[re.Match[str]], saved: Any, args: Args, hints: Hints
) -> Model:
    inner = [own.get("optimizer", own) for own in ownership.chained(saved) if isinstance(own, dict)]
    inner += [index.load(key)[0] for key in index.entries if _SETTINGS_OF_A_RANK.fullmatch(key)]
    if not (inner := [own for own in inner if "param_groups" in own]):
        raise ownership.Unproven("the settings of its groups are missing")
    groups = Groups([group for own in inner for group in own["param_groups"]], args)
    if all(buckets.KEY.fullmatch(match[0]) for match in matches):
        return buckets.trained(model, {match[0]: index.tensor(match[0]) for match in matches}, groups, args, hints)
    if any(
        match["key"] not in index.entries or index.shape(match[0]) != index.shape(match["key"]) for match in matches
    ):
        raise ownership.Unproven("it is in flattened slices, as older releases saved it")
    by_kind = {
        kind: _tensors(index, {match["key"]: match[0] for match in matches if match["kind"] == kind}, args)
        for kind in sorted({match["kind"] for match in matches})
    }
    step = {"step": count} if (count := inner[0].get("state", {}).get("common_step")) is not None else {}
    result = dict(model)
    for name, bundle in model.items():
        if state := {kind: tensors[name] for kind, tensors in by_kind.items() if name in tensors}:
            master = next((state.pop(kind) for kind in _MASTERS if kind in state), bundle.weight)
            # megatron-core 0.16 saves `fully_reshardable` state under the wrong names if a bucket was padded.
            if not ownership.is_master_of(master, bundle.weight):
                raise ownership.Unproven(f"the float32 master of {name} is not that weight")
            result[name] = ownership.trained(bundle, master, state | step, *groups.of(name, master.shape))
    return result
