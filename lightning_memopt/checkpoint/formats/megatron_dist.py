"""Megatron-Core's `torch_dist`: PyTorch DCP with whole tensors, and with like layers stacked into one."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.files import inside, read_json
from lightning_memopt.checkpoint.formats import dcp
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import merging, names, ownership
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.merging import Model
from lightning_memopt.checkpoint.splits import concatenated
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import Joined, StoredTensor, Tiled
from lightning_memopt.errors import CheckpointError

BACKENDS = "metadata.json"
COMMON = "common.pt"

_COMMON_ENTRY = "common_state/shard_0_1"  # where newer releases keep the same
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.(state\.(?P<kind>\w+)\.(?P<key>.+)|.*)")
_STACKED = re.compile(r"(?P<stack>(?:\w+\.)*?layers)\.(?P<rest>\D.*)")
_MASTERS = ("param", "fp32_param")
_LOCAL_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
# The files keep no order, and optimizer state goes by position when it is written for Megatron again.
_MODULE_ORDER = (
    *("embedding", "word_embeddings", "position_embeddings", "encoder", "decoder", "layers", "final_layernorm"),
    *("output_layer", "input_layernorm", "self_attention", "linear_proj", "linear_qkv", "q_layernorm", "k_layernorm"),
    *("pre_mlp_layernorm", "mlp", "linear_fc1", "linear_fc2", "layer_norm_weight", "layer_norm_bias", "weight", "bias"),
)


def read(folder: Path, hints: Hints) -> LogicalState:
    if (backend := read_json(inside(folder, BACKENDS))["sharded_backend"]) != "torch_dist":
        raise CheckpointError(f"Megatron-Core's {backend} format is not supported. Save it as torch_dist.")
    index = dcp.Index(folder)
    saved = (
        index.load(_COMMON_ENTRY)[0] if _COMMON_ENTRY in index.entries else torch_reader.load(inside(folder, COMMON))
    )
    args = Args.of_file(saved, hints.args)
    keys = [key for key in index.entries if names.is_weight(key)]
    optimizer_keys = [match for key in keys if (match := _OPTIMIZER.fullmatch(key))]
    weight_keys = {key: key for key in keys if index.is_tensor(key) and not _OPTIMIZER.fullmatch(key)}
    model = {name: Bundle(weight, origin=folder.name) for name, weight in _tensors(index, weight_keys, args).items()}
    problem = None
    if optimizer_keys:
        try:
            model = _trained(model, index, optimizer_keys, saved.get("optimizer"), args)
        except ownership.Unproven as reason:
            problem = str(reason)
    model = merging.merged([[model]], merging.VERSION, args, hints)
    sizes = {"tensor_parallel": "tensor_model_parallel_size", "pipeline_parallel": "pipeline_model_parallel_size"}
    topology = {name: args.size(argument) for name, argument in sizes.items() if argument in args}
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
    return {name: found[name] for name in sorted(found, key=_place)}


def _place(name: str) -> list[tuple[int, str]]:
    known = {part: place for place, part in enumerate(_MODULE_ORDER)}
    return [(int(part) if part.isdecimal() else known.get(part, len(known)), part) for part in name.split(".")]


def _unstacked(index: dcp.Index, entry: str, key: str) -> Iterator[tuple[str, StoredTensor]]:
    """Each layer is made of its own tiles, so that reading it touches no other."""
    tiles = index.tiles(entry)
    whole = Tiled(tiles, index.shape(entry), entry)
    if not (match := _STACKED.fullmatch(key)) or not whole.numel:
        yield key, whole
        return
    by_layer: dict[int, list[tuple[Any, StoredTensor]]] = {}
    for (first, *corner), tile in tiles:
        size = math.prod(tile.shape[1:])
        for layer in range(tile.shape[0] if size else 0):
            part = Joined([(tile, layer * size, (layer + 1) * size)], tile.shape[1:], entry)
            by_layer.setdefault(first + layer, []).append((corner, part))
    for layer, parts in by_layer.items():
        yield f"{match['stack']}.{layer}.{match['rest']}", Tiled(parts, whole.shape[1:], entry)


def _trained(model: Model, index: dcp.Index, matches: list[re.Match[str]], saved: Any, args: Args) -> Model:
    if not all(match["kind"] and index.is_tensor(match[0]) for match in matches):
        raise ownership.Unproven("it is in flat buckets without names, as `dp_reshardable` saves it")
    inner = saved.get("optimizer", saved) if isinstance(saved, dict) else {}
    if "param_groups" not in inner:
        raise ownership.Unproven("it does not have the settings of exactly one optimizer")
    if any(
        match["key"] not in index.entries or index.shape(match[0]) != index.shape(match["key"]) for match in matches
    ):
        raise ownership.Unproven("it is in flattened slices, as older releases saved it")
    by_kind = {
        kind: _tensors(index, {match["key"]: match[0] for match in matches if match["kind"] == kind}, args)
        for kind in sorted({match["kind"] for match in matches})
    }
    step = {"step": count} if (count := inner.get("state", {}).get("common_step")) is not None else {}
    result = dict(model)
    for name, bundle in model.items():
        if state := {kind: tensors[name] for kind, tensors in by_kind.items() if name in tensors}:
            master = next((state.pop(kind) for kind in _MASTERS if kind in state), bundle.weight)
            # megatron-core 0.16 saves `fully_reshardable` state under the wrong names if a bucket was padded.
            if not ownership.is_master_of(master, bundle.weight):
                raise ownership.Unproven(f"the float32 master of {name} is not that weight")
            group = ownership.group_of(bundle.weight, inner["param_groups"])
            result[name] = ownership.trained(bundle, master, state | step, group)
    return result
