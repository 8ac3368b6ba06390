"""Splits a model in Megatron's names for any tensor and pipeline parallelism, as per-rank files."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lightning_memopt.checkpoint.bundles import distinct_settings
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.formats.megatron_ranks import MODEL_FILE
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.megatron import names, ownership, vocabulary
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.merging import CARRIED_OVER, VERSION, shard
from lightning_memopt.checkpoint.megatron.names import Model
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import Cast
from lightning_memopt.errors import CheckpointError


def rank_files(
    model: Model, trainer: Mapping[str, Any], args: Args, tp: int, pp: int, hints: Hints
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each file's path in the iteration's folder, and what to save in it."""
    _require_whole_heads(model, args, tp)
    groups = _groups(model)
    args = Args(args.for_topology(tp, pp), ckpt_format="torch", use_dist_ckpt=False, no_save_rng=True)
    args.update(no_save_optim=not groups, use_distributed_optimizer=False)
    if rows := vocabulary.rows_of(model):
        args["padded_vocab_size"] = vocabulary.padded_size(rows, args, tp)
        model = vocabulary.with_rows(model, args["padded_vocab_size"])
    common = {key: trainer[key] for key in CARRIED_OVER if key in trainer}
    common |= {"args": Namespace(**args), "checkpoint_version": VERSION}
    for stage, members in enumerate(_stages(model, pp)):
        for rank in range(tp):
            part = {own: shard(name, model, rank, tp, hints) for own, name in members.items()}
            folder = f"mp_rank_{rank:02d}_{stage:03d}" if pp > 1 else f"mp_rank_{rank:02d}"
            yield f"{folder}/{MODEL_FILE}", common | _contents(part, groups, args, trainer.get("grad_scaler"))


def _is_older(model: Model) -> bool:
    return any(name.startswith(names.OLDER_MODEL) for name in model)


def _require_whole_heads(model: Model, args: Args, tp: int) -> None:
    if tp == 1:
        return
    if args.heads % tp:
        raise CheckpointError(f"{args.heads} attention heads do not divide among tp={tp} ranks.")
    groups = args.query_groups or _query_groups(model, args.heads)
    if groups % tp and (tp % groups or _is_older(model)):  # Megatron-Core lets several ranks share a group
        raise CheckpointError(f"{groups} query groups (key and value heads) do not divide among tp={tp} ranks.")


def _query_groups(model: Model, heads: int) -> int:
    """Queries take as many rows of the fused weight as the projection has columns. Keys and values share the rest."""
    shapes = {name.rpartition("attention.")[2]: bundle.weight.shape for name, bundle in model.items()}
    if "linear_qkv.weight" not in shapes:
        return heads
    queries = shapes["linear_proj.weight"][1]
    return max(1, heads * (shapes["linear_qkv.weight"][0] - queries) // (2 * queries))


def _stages(model: Model, pp: int) -> list[dict[str, str]]:
    """For each stage, the model's names by the stage's own."""
    if pp == 1:
        return [{name: name for name in model}]
    layers = names.layers(model)
    embedding = next(filter(names.EMBEDDING.fullmatch, model), None)
    if not embedding or len({stack for stack, _ in layers}) != 1:
        raise CheckpointError("Only a model with an embedding and one stack of layers can be cut into stages.")
    if len(layers) % pp:
        raise CheckpointError(f"{len(layers)} layers do not divide among pp={pp} stages.")
    stages: list[dict[str, str]] = [{} for _ in range(pp)]
    for name in model:
        if match := names.LAYER.fullmatch(name):
            stage, number = divmod(int(match["number"]), len(layers) // pp)
            stages[stage][f"{match['stack']}.{number}.{match['rest']}"] = name
        else:
            stages[0 if name.removeprefix(names.OLDER_MODEL).startswith("embedding.") else -1][name] = name
    if not any(name.endswith(names.OUTPUT) for name in model):
        stages[-1][names.OLDER_TIED_OUTPUT if _is_older(model) else names.OUTPUT] = embedding
    return stages


def _groups(model: Model) -> list[Mapping[str, Any]]:
    """Megatron-Core has every group on every rank, and the one with default settings first."""
    groups = distinct_settings(model)
    return sorted(groups, key=lambda group: (group.get("wd_mult") == 0, not group.get("default_config", True)))


def _contents(part: Model, groups: list[Mapping[str, Any]], args: Args, scaler: Any) -> dict[str, Any]:
    weights = {name: bundle.weight for name, bundle in part.items()}
    contents: dict[str, Any] = {}
    if groups:
        members = [[name for name, bundle in part.items() if bundle.settings == group] for group in groups]
        state = {name: dict(bundle.state) for name, bundle in part.items() if bundle.state}
        # Fused optimizers look for the step in the group, and PyTorch's in the state.
        step = next(({"step": int(entries["step"])} for entries in state.values() if "step" in entries), {})
        listed = [
            {**group, **step, "params": own, "param_names": own} for group, own in zip(groups, members, strict=True)
        ]
        contents["optimizer"] = lightning.by_position(OptimizerState(listed, state), lambda tensor: tensor)
        if dtype := torch.bfloat16 if args.get("bf16") else torch.float16 if args.get("fp16") else None:
            masters = [[weights[name] for name in own] for own in members]
            contents["optimizer"] = {"optimizer": contents["optimizer"], ownership.MASTERS: masters}
            contents["optimizer"] |= {"grad_scaler": scaler} if scaler else {}
            weights |= {name: Cast(weights[name], dtype) for own in members for name in own}
    return contents | {"model": names.nested(weights) if _is_older(part) else weights}
