"""PyTorch Distributed Checkpoint, as Lightning's `FSDPStrategy` and `ModelParallelStrategy` write it."""

import io
import re
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader, unpickling
from lightning_memopt.checkpoint.files import checked_shape, inside, reading
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.checkpoint.tensors import Tiled
from lightning_memopt.errors import CheckpointError

METADATA = ".metadata"

_OPTIMIZER = re.compile(r"optim(?:izer)?(?:_(\d+))?")


def read(folder: Path) -> LogicalState:
    if (folder / "metadata.json").exists():
        raise CheckpointError("Megatron-Core checkpoints are not supported.")
    with reading(path := inside(folder, METADATA)):
        pickled = io.BytesIO(path.read_bytes())
        metadata = unpickling.load(pickled, torch_reader.SIZE_BUILDER, torch_reader.CONSTANTS).attributes
    places = {
        (index.attributes["fqn"], index.attributes.get("offset")): place.attributes
        for index, place in metadata["storage_data"].items()
    }

    def load(key: str, offset: Any) -> Any:
        place = places[key, offset]
        if place.get("transform_descriptors"):
            raise CheckpointError("compressed or otherwise transformed shards are not supported.")
        return torch_reader.load(inside(folder, place["relative_path"]), place["offset"], place["length"])

    tree: dict[Any, Any] = {}
    for key, entry in metadata["state_dict_metadata"].items():
        if "chunks" in entry.attributes:
            corners = [chunk.attributes["offsets"] for chunk in entry.attributes["chunks"]]
            tiles = [(corner, load(key, corner)) for corner in corners]
            value = Tiled(tiles, checked_shape(entry.attributes["size"]), key)
        else:
            value = load(key, None)
        _insert(tree, (metadata.get("planner_data") or {}).get(key, (key,)), value)
    tree = _with_lists(tree)

    numbered = sorted((int(match[1] or 0), key) for key in tree if (match := _OPTIMIZER.fullmatch(key)))
    optimizers = [_optimizer(tree.pop(key)) for _, key in numbered]
    weights_key = next((key for key in ("model", "state_dict") if key in tree), None)
    weights, trainer = (tree.pop(weights_key), tree) if weights_key else (tree, {})
    source = inside(folder, "meta.pt")
    if source.exists():
        trainer |= torch_reader.load(source)
    ranks = {match[1] for place in places.values() if (match := re.match(r"__(\d+)_", place["relative_path"]))}
    topology = {"world_size": len(ranks)}
    return LogicalState.of("PyTorch DCP", weights, trainer, source, optimizers=optimizers, topology=topology)


def _insert(tree: dict[Any, Any], path: Any, value: Any) -> None:
    if len(path) > unpickling.MAX_DEPTH:
        raise CheckpointError(f"it is nested more than {unpickling.MAX_DEPTH} levels deep.")
    for part in path[:-1]:
        tree = tree.setdefault(part, {})
    tree[path[-1]] = value


def _with_lists(tree: Any) -> Any:
    """A path has an integer where the saved structure had a list."""
    if not isinstance(tree, dict):
        return tree
    if tree and set(tree) == set(range(len(tree))):
        return [_with_lists(tree[index]) for index in range(len(tree))]
    return {key: _with_lists(value) for key, value in tree.items()}


def _optimizer(saved: dict[str, Any]) -> OptimizerState:
    """State is keyed by name already, so a name serves as its own position."""
    saved.setdefault("state", {})
    return lightning.stored_optimizer(saved, [list(group["params"]) for group in saved["param_groups"]])
