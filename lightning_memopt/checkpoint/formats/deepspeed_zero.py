"""DeepSpeed ZeRO folders: a flat partition of each group on each rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.bundles import Bundle, combined, scalars
from lightning_memopt.checkpoint.files import reading, require_ranks
from lightning_memopt.checkpoint.formats import deepspeed_writer, lightning
from lightning_memopt.checkpoint.formats.deepspeed_model import ModelFiles, Shapes, rank_files
from lightning_memopt.checkpoint.plain import Simplifier, bounded, loaded
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState, step_count
from lightning_memopt.checkpoint.tensors import Joined, StoredTensor, joined, leading
from lightning_memopt.errors import CheckpointError

_PROBES = 8


def read(folder: Path) -> LogicalState:
    manifest = deepspeed_writer.read_manifest(folder)
    model = ModelFiles(folder, 0, manifest.tensor_size)
    if not rank_files(folder, "optim") and not model.first.get("param_shapes"):
        return _read_stage_0(model)
    first = _merge(folder, model, manifest.token, 0)
    others = [
        _merge(folder, ModelFiles(folder, rank, manifest.tensor_size), manifest.token, rank)
        for rank in range(1, manifest.tensor_size)
    ]
    bundles = first.bundles | {  # what is not split is the first rank's
        name: combined(name, [part.bundles[name] for part in (first, *others)], split.join)
        for name, split in manifest.splits.items()
        if name in first.bundles
    }
    weights = {name: bundle.weight for name, bundle in bundles.items()}
    state = {name: dict(bundle.state) for name, bundle in bundles.items() if bundle.state}
    whole = model.assemble("DeepSpeed ZeRO", weights, OptimizerState(first.groups, state), first.zero)
    if others:
        whole.topology |= {
            "world_size": model.world_size * manifest.tensor_size,
            "tensor_parallel": manifest.tensor_size,
        }
    return whole


@dataclass
class _Merged:
    """What the data-parallel ranks hold together."""

    bundles: dict[str, Bundle]
    groups: list[dict[str, Any]]
    zero: dict[str, Any]  # the first rank's optimizer dict


def _merge(folder: Path, model: ModelFiles, token: str | None, tensor_rank: int) -> _Merged:
    by_rank = rank_files(folder, "optim", tensor_rank)
    require_ranks([rank for rank, _ in by_rank], model.world_size, "optimizer file")
    shards = [OptimizerShard(path, model.is_stage_3) for _, path in by_rank]
    files = [*enumerate(zip(model.paths, model.files, strict=True)), *enumerate((s.path, s.file) for s in shards)]
    for rank, (path, file) in files if token else ():
        section = file.get(lightning.KEY) or {}
        if (section.get("token"), section.get("rank", 0), section.get("tensor_rank", 0)) != (token, rank, tensor_rank):
            raise CheckpointError(f"{path.name} is from another save or another rank.")
    require_one_save(shards, model.world_size)

    shapes = model.shapes(shards[0].file.get("param_shapes"))
    if len(shapes) != len(shards[0].masters):
        raise CheckpointError(f"{model.paths[0].name} and {shards[0].path.name} are from different models.")
    trained: dict[str, Bundle] = {}
    for index, group in enumerate(shapes):
        trained |= cut_group(shards, index, group)
    if not token and not model.is_stage_3:
        masters = {name: bundle.weight for name, bundle in trained.items()}
        _require_masters_of_this_model(shards, masters, model.first["module"])
    frozen = {name: Bundle(weight) for name, weight in model.frozen().items()}
    return _Merged(frozen | trained, model.optimizer_groups(shards[0].groups, shapes), shards[0].zero)


class OptimizerShard:
    """One rank's optimizer file, in the same terms at every stage."""

    def __init__(self, path: Path, is_stage_3: bool) -> None:
        self.path, self.is_stage_3 = path, is_stage_3
        self.file = torch_reader.load(path)
        with reading(path):
            zero = self.zero = self.file["optimizer_state_dict"]
            if zero.get("ds_zero_partition_groups"):
                raise CheckpointError("mixture-of-experts layouts are not supported.")
            self.masters: list[StoredTensor] = zero[
                "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
            ]
            inner = zero["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"]
            if isinstance(inner, list):  # `elastic_checkpoint`, and the oldest releases
                step = {"step": zero["base_optimizer_state_step"]} if zero.get("base_optimizer_state_step") else {}
                inner = {"state": {index: step | entries for index, entries in enumerate(inner)}, "param_groups": None}
            self.groups = inner["param_groups"]
            self.states = [
                {key: _scalar_or_flat(key, value) for key, value in inner["state"].get(index, {}).items()}
                for index in range(len(self.masters))
            ]
            counts = zero["partition_count"]
            self.partition_counts = set(counts) if isinstance(counts, list) else {counts}

    def signature(self) -> Any:
        """What all shards of one save agree on."""
        return list(map(scalars, self.states)), repr(loaded(Simplifier()(self.groups))), self.partition_counts


def _scalar_or_flat(key: str, value: Any) -> Any:
    if key == "step":
        return step_count(value)
    return value if isinstance(value, StoredTensor) and value.shape else loaded(bounded(value))


def require_one_save(shards: Sequence[OptimizerShard], world_size: int) -> None:
    signatures = [shard.signature() for shard in shards]
    usual = max(signatures[:3], key=signatures.count)
    for shard, signature in zip(shards, signatures, strict=True):
        if shard.partition_counts != {world_size} or signature != usual:
            other = shards[signatures.index(usual)].path.name
            raise CheckpointError(
                f"{shard.path.name} is from another save: its ranks, step or settings differ from {other}."
            )


def _require_masters_of_this_model(
    shards: Sequence[OptimizerShard], masters: dict[str, Any], module: dict[str, Any]
) -> None:
    """Before stage 3 the model file has the weights too, so a few elements show a shard of another run."""
    owners = {master: shard for shard in shards for master in shard.masters}
    matches: dict[OptimizerShard, list[bool]] = {shard: [] for shard in shards}
    for name, master in masters.items():
        for position in {0, master.numel // 2, master.numel - 1} if name in module and master.numel else ():
            [(flat, start, stop)] = master.runs(position, position + 1)
            seen = matches[owners[flat.runs(start, stop)[0][0]]]
            if len(seen) < _PROBES and (weight := module[name].read_flat(position, position + 1)) not in (0, 1):
                seen.append(bool(master.read_flat(position, position + 1).to(weight.dtype) == weight))
    if any(map(any, matches.values())):  # else the weights were swapped or edited before the save
        for shard, seen in matches.items():
            if seen and not any(seen):
                raise CheckpointError(f"{shard.path.name} is from another save: its weights are not the model file's.")


def cut_group(shards: Sequence[OptimizerShard], index: int, shapes: Shapes) -> dict[str, Bundle]:
    """The master weight and the state of each parameter in flat group `index`, from every data-parallel rank."""
    first = shards[0]
    gaps = paddings[index] if (paddings := first.zero.get("param_alignment_paddings")) else None

    def cut(parts: list[StoredTensor]) -> dict[str, StoredTensor]:
        return _cut_each(parts, shapes) if first.is_stage_3 else cut_joined(parts, shapes, gaps)

    def by_name(key: str, value: Any) -> dict[str, Any]:
        if isinstance(value, StoredTensor):
            return cut([shard.states[index][key] for shard in shards])
        return {name: value.clone() if hasattr(value, "clone") else value for name in shapes}

    masters = cut([shard.masters[index] for shard in shards])
    state = {key: by_name(key, value) for key, value in first.states[index].items()}
    return {
        name: Bundle(master, {key: values[name] for key, values in state.items()}, origin=first.path.name)
        for name, master in masters.items()
    }


def cut_joined(parts: list[StoredTensor], shapes: Shapes, gaps: Sequence[int] | None) -> dict[str, StoredTensor]:
    """Stages 1 and 2 lay a group's parameters end to end, and cut the result."""
    flat, tensors, offset = joined(parts, "a parameter group"), {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        tensors[name] = leading(flat, shape, name, offset)
        offset += math.prod(shape) + gap
    if flat.numel - offset >= 2 * len(parts):
        raise CheckpointError(f"its shards hold {flat.numel} elements for a group of {offset}.")
    return tensors


def _cut_each(parts: list[StoredTensor], shapes: Shapes) -> dict[str, StoredTensor]:
    """Stage 3 cuts each parameter, and lays a rank's pieces end to end."""
    tensors: dict[str, StoredTensor] = {}
    offset = 0
    for name, shape in shapes.items():
        count = math.prod(shape)
        share = -(-count // len(parts))
        runs = [(part, offset, offset + min(share, count - rank * share)) for rank, part in enumerate(parts)]
        tensors[name] = Joined(runs, shape, name)
        offset += share
    if any(part.numel != offset for part in parts):
        raise CheckpointError(
            f"its shards hold {[part.numel for part in parts]} elements where each should have {offset}."
        )
    return tensors


def _read_stage_0(model: ModelFiles) -> LogicalState:
    saved = model.first.get("optimizer") or {}
    optimizer = lightning.stored_optimizer(saved, None) if "param_groups" in saved else None
    return model.assemble("DeepSpeed", {}, optimizer, {})
