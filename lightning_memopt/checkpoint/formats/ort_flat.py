"""ORTTrainer's older files: `<prefix>.ZeRO.<rank>.<last rank>.ort.pt`, each a flat dict from `torch.save`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import inside, require_ranks
from lightning_memopt.checkpoint.formats.ort_trainer import Gathered, optimizer_state, steps_taken
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor

SUFFIX = ".ort.pt"

_SHARD = re.compile(r"(?P<prefix>.*)\.ZeRO\.(?P<rank>\d+)\.(?P<last>\d+)\.ort\.pt")
_KEY = re.compile(r"(?:(?P<kind>Moment_[12]|Update_Count)_)?(?P<name>.+?)(?P<view>_view_\d+)?")


def checkpoint_name(path: Path) -> str:
    """What the files of one checkpoint have in common."""
    return match["prefix"] if (match := _SHARD.fullmatch(path.name)) else path.name


def read(path: Path) -> LogicalState:
    paths = _all_ranks(path)
    tensors: dict[tuple[str, str], Gathered] = defaultdict(Gathered)
    client: dict[str, Any] = {}
    for shard in paths:
        saved = torch_reader.load(shard)
        if isinstance(saved.get("model"), dict):
            client = client or {key: value for key, value in saved.items() if key != "model"}
            saved = saved["model"]
        for key, tensor in saved.items():
            if isinstance(tensor, StoredTensor) and (match := _KEY.fullmatch(key)):
                is_piece = bool(match["view"]) and match["kind"] != "Update_Count"
                tensors[match["name"], match["kind"] or "weight"].add(shard, tensor, is_piece=is_piece)

    shared_step = tensors.pop(("Step", "weight"), Gathered())
    gathered = {name: tensor for (name, kind), tensor in tensors.items() if kind == "weight"}
    weights = {}
    for name, tensor in gathered.items():
        if not (name.endswith("_fp16") and name.removesuffix("_fp16") in gathered):
            copies = gathered.get(f"{name}_fp16", tensor).copies
            weights[name] = tensor.whole(name, copies[0][1].shape if copies else None)
    optimizers = optimizer_state(tensors, shared_step, weights)
    topology = {"world_size": len(paths), "zero_stage": int(bool(_SHARD.fullmatch(path.name)))}
    return LogicalState.of(
        "ORTTrainer flat",
        weights,
        client,
        optimizers=optimizers,
        step=steps_taken(optimizers),
        topology=topology,
    )


def _all_ranks(path: Path) -> list[Path]:
    if not (own := _SHARD.fullmatch(path.name)):
        return [path]
    matches = (_SHARD.fullmatch(sibling.name) for sibling in path.parent.iterdir())
    shards = sorted(
        (int(match["rank"]), match[0])
        for match in matches
        if match and (match["prefix"], match["last"]) == (own["prefix"], own["last"])
    )
    require_ranks([rank for rank, _ in shards], int(own["last"]) + 1, "file")
    return [inside(path.parent, name) for _, name in shards]
