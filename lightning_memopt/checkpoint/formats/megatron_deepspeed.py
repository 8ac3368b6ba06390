"""Megatron-DeepSpeed: a file for each layer of the pipeline, and ZeRO shards for each model-parallel rank."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.files import inside, require_ranks
from lightning_memopt.checkpoint.formats.deepspeed_model import flat_groups, model_file, rank_files
from lightning_memopt.checkpoint.formats.deepspeed_zero import OptimizerShard, cut_group, require_one_save
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import merging, names, ownership
from lightning_memopt.checkpoint.megatron.arguments import DEEPSPEED_EXPERTS, Args
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError

_MODEL_FILE = re.compile(r"mp_rank_(\d+)_model_states\.pt")
_LAYER_FILE = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_TIED = re.compile(r"tied_modules\.\w+\.(?P<key>.+)")
_EMBEDDING = "word_embeddings.weight"


def wrote(folder: Path) -> bool:
    """Without its pipeline engine it writes no layer files, and only the model's nesting gives it away."""
    if any(folder.glob("layer_*-model_states.pt")):
        return True
    first = inside(folder, model_file(0))
    module = torch_reader.load(first).get("module") if first.exists() else None
    return isinstance(module, dict) and isinstance(module.get("language_model"), dict)


def read(folder: Path, hints: Hints) -> LogicalState:
    if any(folder.glob("*expert*")) or any(folder.glob("expp_rank_*")):
        raise UnknownCheckpointError(DEEPSPEED_EXPERTS)
    paths = _numbered(folder, _MODEL_FILE)
    files = [torch_reader.load(path) for _, path in paths]
    if not files:
        raise CheckpointError(f"its {model_file(0)} is missing.")
    if "args" not in files[0]:
        raise UnknownCheckpointError(
            "pipeline-parallel layouts are supported only with the `args` of Megatron-DeepSpeed."
        )
    args = Args.of_file(files[0], hints.args)
    tp, pp = args.size("tensor_model_parallel_size"), args.size("pipeline_model_parallel_size", 1)
    require_ranks([numbers[0] for numbers, _ in paths], tp * pp, "model file")
    for (_, path), file in zip(paths, files, strict=True):
        if file.get("global_steps") != files[0].get("global_steps"):
            raise CheckpointError(f"{path.name} is from another save than {paths[0][1].name}.")

    if layers := _layer_files(folder, tp):
        parts, renamed = _from_layers(layers)
    else:
        modules = [names.flattened(file["module"]) for file in files[:tp]]
        parts = [
            {name: Bundle(weight, origin=path.name) for name, weight in module.items()}
            for (_, path), module in zip(paths, modules, strict=False)
        ]
        renamed = {"module." * wrappers + name: name for name in parts[0] for wrappers in range(3)}
    problem = None
    if any(folder.glob("*_optim_states.pt")):
        try:
            parts = _trained(folder, files, parts, renamed)
        except ownership.Unproven as reason:
            problem = str(reason)
    elif files[0].get("optimizer"):
        problem = "without ZeRO it goes by position"
    model = merging.merged([parts], files[0].get("checkpoint_version", 0), args, hints)
    topology = {"tensor_parallel": tp, "pipeline_parallel": pp, "data_parallel": files[0]["dp_world_size"]}
    return merging.logical_state(
        "Megatron-DeepSpeed", model, files[0], args, hints, topology=topology, unread_optimizer=problem
    )


def _numbered(folder: Path, pattern: re.Pattern[str]) -> list[tuple[list[int], Path]]:
    matches = (match for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))
    return sorted(([int(number or 0) for number in match.groups()], inside(folder, match[0])) for match in matches)


def _layer_files(folder: Path, tp: int) -> dict[int, list[Path]]:
    by_layer: dict[int, dict[int, Path]] = {}
    for (layer, rank), path in _numbered(folder, _LAYER_FILE):
        by_layer.setdefault(layer, {})[rank] = path
    for layer, paths in by_layer.items():
        require_ranks(list(paths), tp, f"file for layer {layer}")
    return {layer: list(paths.values()) for layer, paths in by_layer.items()}


def _from_layers(layers: Mapping[int, list[Path]]) -> tuple[list[Model], dict[str, str]]:
    """Each tensor-parallel rank's model under the older model's names, and those names by the pipeline's own."""
    parts: list[Model] = [{} for _ in next(iter(layers.values()))]
    renamed: dict[str, str] = {}
    blocks = 0
    for layer, paths in layers.items():
        contents = [names.flattened(torch_reader.load(path)) for path in paths]
        keys = contents[0].keys()
        # Forks put different numbers of parameterless layers in between, so a number says nothing.
        if _EMBEDDING in keys and not renamed:
            new = {key: f"language_model.embedding.{key}" for key in keys}
        elif _EMBEDDING in keys:
            new = {_EMBEDDING: names.OLDER_TIED_OUTPUT}
        elif keys == {"lm_head.weight"}:
            new = {"lm_head.weight": f"language_model.{names.OUTPUT}"}
        elif keys <= {"weight", "bias"}:
            new = {key: f"language_model.encoder.final_layernorm.{key}" for key in keys}
        else:
            new = {key: f"language_model.encoder.layers.{blocks}.{key}" for key in keys}
            blocks += 1
        for part, path, content in zip(parts, paths, contents, strict=True):
            if content.keys() != keys or not part.keys().isdisjoint(new.values()):
                raise CheckpointError(f"{path.name} is not a layer of Megatron's GPT, or is of another model.")
            part |= {name: Bundle(content[key], origin=path.name) for key, name in new.items()}
        renamed |= {f"{layer}.{key}": name for key, name in new.items()}
    for needed, what in ((f"embedding.{_EMBEDDING}", "embedding"), ("encoder.final_layernorm.weight", "final norm")):
        if names.OLDER_MODEL + needed not in parts[0]:
            raise CheckpointError(f"the layer file of its {what} is missing.")
    return parts, renamed


def _trained(folder: Path, files: list[Any], parts: list[Model], renamed: Mapping[str, str]) -> list[Model]:
    result = [dict(part) for part in parts]
    for rank, file in enumerate(files):
        stage, tensor_rank = divmod(rank, len(parts))
        part = parts[tensor_rank]
        for own, (master, state, group) in _zero_state(folder, rank, file).items():
            name = renamed.get(own)
            if tied := _TIED.fullmatch(own):
                name = f"language_model.embedding.{tied['key']}"
                if stage and tied["key"] != _EMBEDDING:
                    continue  # the last stage builds the whole module, and trains only this of it
            if name is None or name not in part:
                raise CheckpointError(f"its optimizer has the parameter {own}, which is in none of the model's files.")
            if not ownership.is_master_of(master, part[name].weight):
                raise ownership.Unproven(f"the float32 master of {own} is not the weight in {part[name].origin}")
            bundle = Bundle(master, origin=f"the ZeRO shards of mp_rank_{rank:02d}")
            bundle = ownership.trained(bundle, master, state, group)
            if not (tied and stage):
                result[tensor_rank][name] = bundle
            if tied and tied["key"] == _EMBEDDING and (stage or names.OLDER_TIED_OUTPUT in part):
                result[tensor_rank][names.OLDER_TIED_OUTPUT] = bundle
    return result


def _zero_state(folder: Path, rank: int, file: Mapping[str, Any]) -> dict[str, tuple[StoredTensor, Any, Any]]:
    """For each parameter of one model-parallel rank: its master, its state and its group."""
    paths = rank_files(folder, "optim", rank)
    require_ranks([number for number, _ in paths], file["dp_world_size"], f"ZeRO shard for mp_rank_{rank:02d}")
    shards = [OptimizerShard(path, False) for _, path in paths]
    require_one_save(shards, len(shards))
    return {
        name: (bundle.weight, bundle.state, shards[0].groups[index] if shards[0].groups else {})
        for index, shapes in enumerate(flat_groups(file.get("param_shapes") or shards[0].file["param_shapes"]))
        for name, bundle in cut_group(shards, index, shapes).items()
    }
