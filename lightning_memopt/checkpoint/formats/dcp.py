"""PyTorch Distributed Checkpoint, as `zero_backend="torch"`, `FSDPStrategy` and `ModelParallelStrategy` write it."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_memopt.checkpoint import torch_reader, unpickling
from lightning_memopt.checkpoint.checksums import crc32
from lightning_memopt.checkpoint.files import checked_shape, inside, reading
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor, Tiled
from lightning_memopt.errors import CheckpointError, DamagedCheckpointError

METADATA = ".metadata"
REST = "meta.pt"
MARK = b"memopt:"  # with the token of the save, it ends each of our files of chunks
TENSOR_SECTIONS = ("state_dict", "optimizer_states", "current_model_state")  # of Lightning's dict

_TOKEN_LENGTH = 32
_OPTIMIZER = re.compile(r"optim(?:izer)?(?:_(\d+))?")


class Index:
    """What `.metadata` lists, and where the files have it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with reading(path := inside(folder, METADATA)):
            pickled = io.BytesIO(path.read_bytes())
            metadata = unpickling.load(pickled, torch_reader.SIZE_BUILDER, torch_reader.CONSTANTS).attributes
        self.entries = {key: entry.attributes for key, entry in metadata["state_dict_metadata"].items()}
        self.nested_paths = metadata.get("planner_data") or {}
        self.places = {
            (index.attributes["fqn"], index.attributes.get("offset")): place.attributes
            for index, place in metadata["storage_data"].items()
        }

    def tokens(self) -> dict[str, str | None]:
        """Returns, for each file of chunks, the token of our save that wrote it."""
        found = {}
        for name in sorted({place["relative_path"] for place in self.places.values()}):
            with inside(self._folder, name).open("rb") as file:
                file.seek(max(0, file.seek(0, io.SEEK_END) - len(MARK) - _TOKEN_LENGTH))
                end = file.read()
            found[name] = end.removeprefix(MARK).decode(errors="replace") if end.startswith(MARK) else None
        return found

    def is_tensor(self, key: str) -> bool:
        return "chunks" in self.entries[key]

    def shape(self, key: str) -> tuple[int, ...]:
        return checked_shape(self.entries[key]["size"])

    def tiles(self, key: str) -> list[tuple[Sequence[int], StoredTensor]]:
        corners = [chunk.attributes["offsets"] for chunk in self.entries[key]["chunks"]]
        return [(corner, self.load(key, corner)) for corner in corners]

    def tensor(self, key: str) -> StoredTensor:
        return Tiled(self.tiles(key), self.shape(key), key)

    def load(self, key: str, corner: Any = None) -> Any:
        place = self.places[key, corner]
        if place.get("transform_descriptors"):
            raise CheckpointError("compressed or otherwise transformed shards are not supported.")
        return torch_reader.load(inside(self._folder, place["relative_path"]), place["offset"], place["length"])


def read(folder: Path) -> LogicalState:
    source = inside(folder, REST)
    rest = torch_reader.load(source) if source.exists() else {}
    if "token" in lightning.own_section(rest):
        return _read_ours(folder, rest, source)
    index = Index(folder)
    if any(index.tokens().values()):
        raise CheckpointError(f"its {REST} is missing, or is from another save.")
    tree: dict[Any, Any] = {}
    for key in index.entries:
        value = index.tensor(key) if index.is_tensor(key) else index.load(key)
        _insert(tree, index.nested_paths.get(key, (key,)), value)
    tree = _with_lists(tree)

    numbered = sorted((int(match[1] or 0), key) for key in tree if (match := _OPTIMIZER.fullmatch(key)))
    optimizers = [_optimizer(tree.pop(key)) for _, key in numbered]
    weights_key = next((key for key in ("model", "state_dict") if key in tree), None)
    weights, trainer = (tree.pop(weights_key), tree) if weights_key else (tree, {})
    trainer |= rest
    ranks = {match[1] for place in index.places.values() if (match := re.match(r"__(\d+)_", place["relative_path"]))}
    topology = {"world_size": len(ranks)}
    return LogicalState.of("PyTorch DCP", weights, trainer, source, optimizers=optimizers, topology=topology)


def _read_ours(folder: Path, rest: dict[str, Any], source: Path) -> LogicalState:
    section = dict(lightning.own_section(rest))
    token, topology = section.pop("token"), section.pop("topology")
    if crc32((metadata := inside(folder, METADATA)).read_bytes()) != section.pop("metadata_crc32"):
        raise DamagedCheckpointError(f"{metadata} is damaged, or is from another save than {REST}.")
    index, prefix = Index(folder), f"{token}:"
    if foreign := [name for name, own in index.tokens().items() if own != token]:
        raise DamagedCheckpointError(f"{folder / foreign[0]} is damaged, truncated or from another save.")
    tensors = {key: index.tensor(key) for key in index.entries}

    def resolved(value: Any) -> Any:
        if not (isinstance(value, str) and value.startswith(prefix)):
            return value
        if (key := value.removeprefix(prefix)) not in tensors:
            raise CheckpointError(f"{METADATA} does not list {key}, so it is from another save than {REST}.")
        return tensors[key]

    saved = {key: mapped(value, resolved) if key in TENSOR_SECTIONS else value for key, value in rest.items()}
    return replace(
        lightning.state_of(saved | {lightning.KEY: section}, source), format="PyTorch DCP", topology=topology
    )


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
