"""PyTorch Distributed Checkpoint, as `zero_backend="torch"`, `FSDPStrategy` and `ModelParallelStrategy` write it."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.checkpoint import torch_reader, unpickling
from lightning_memopt.checkpoint.checksums import Checksum, Checksums, crc32
from lightning_memopt.checkpoint.files import REQUEST_BYTES, FileRange, checked_shape, fetched, inside, reading
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.paths import is_local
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

_Place = tuple[Path, int, int]  # a file, an offset and a length


class _Unopened(StoredTensor):
    """A chunk in a store. Each is an archive of its own, which only a rank that reads from it opens."""

    block_bytes = REQUEST_BYTES

    def __init__(self, load: Callable[[], Any], place: _Place, shape: Any, dtype: torch.dtype, key: str) -> None:
        self.shape, self.dtype = torch.Size(checked_shape(shape)), dtype
        self._load, self._place, self._key, self._owner = load, place, key, Checksums.current()
        self._stored: StoredTensor | None = None
        self._owner.unopened.append(self._opened)

    def _opened(self) -> StoredTensor:
        if self._stored is None:
            with self._owner.adding():
                stored = self._load()
            if not isinstance(stored, StoredTensor) or (stored.numel, stored.dtype) != (self.numel, self.dtype):
                raise CheckpointError(f"A chunk of {self._key} is not the one that {METADATA} describes.")
            self._stored = stored
        return self._stored

    def read_flat(self, start: int, stop: int) -> torch.Tensor:
        is_one_request = self._stored is None and stop - start == self.numel and self._place[2] <= REQUEST_BYTES
        with fetched(*self._place) if is_one_request else nullcontext():
            return self._opened().read_flat(start, stop)

    def checksums(self, start: int = 0, stop: int | None = None) -> Iterator[Checksum]:
        return self._opened().checksums(start, stop)


class Index:
    """What `.metadata` lists, and where the files have it."""

    def __init__(self, folder: Path, pickled_metadata: bytes | None = None) -> None:
        self._folder = folder
        self._file = cache(partial(_with_size, folder))
        with reading(path := inside(folder, METADATA)):
            pickled = io.BytesIO(path.read_bytes() if pickled_metadata is None else pickled_metadata)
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
            path, size = self._file(name)
            end = FileRange(path, max(0, size - len(MARK) - _TOKEN_LENGTH), size=size).read()
            found[name] = end.removeprefix(MARK).decode(errors="replace") if end.startswith(MARK) else None
        return found

    def is_tensor(self, key: str) -> bool:
        return "chunks" in self.entries[key]

    def shape(self, key: str) -> tuple[int, ...]:
        return checked_shape(self.entries[key]["size"])

    def tiles(self, key: str) -> list[tuple[Sequence[int], StoredTensor]]:
        return [self._tile(key, chunk.attributes) for chunk in self.entries[key]["chunks"]]

    def _tile(self, key: str, chunk: dict[str, Any]) -> tuple[Sequence[int], StoredTensor]:
        load = partial(self.load, key, corner := chunk["offsets"])
        if is_local(self._folder):
            return corner, load()
        place, properties = self.places[key, corner], self.entries[key]["properties"]
        path, size = self._file(place["relative_path"])
        if place["offset"] + place["length"] > size:
            raise DamagedCheckpointError(f"{path} is truncated.")
        dtype = properties.attributes.get("dtype") or properties.state[0]
        return corner, _Unopened(load, (path, place["offset"], place["length"]), chunk["sizes"], dtype, key)

    def tensor(self, key: str) -> StoredTensor:
        return Tiled(self.tiles(key), self.shape(key), key)

    def load(self, key: str, corner: Any = None) -> Any:
        place = self.places[key, corner]
        if place.get("transform_descriptors"):
            raise CheckpointError("compressed or otherwise transformed shards are not supported.")
        path, size = self._file(place["relative_path"])
        return torch_reader.load(path, place["offset"], place["length"], size)


def _with_size(folder: Path, name: str) -> tuple[Path, int]:
    return (path := inside(folder, name)), path.stat().st_size


def read(folder: Path) -> LogicalState:
    source = inside(folder, REST)
    rest = torch_reader.load(source) if source.exists() else {}
    if "token" in lightning.own_section(rest):
        return _read_ours(folder, rest)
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
    return LogicalState.of("PyTorch DCP", weights, trainer, optimizers=optimizers, topology=topology)


def _read_ours(folder: Path, rest: dict[str, Any]) -> LogicalState:
    section = dict(lightning.own_section(rest))
    token, topology = section.pop("token"), section.pop("topology")
    if crc32(pickled := (metadata := inside(folder, METADATA)).read_bytes()) != section.pop("metadata_crc32"):
        raise DamagedCheckpointError(f"{metadata} is damaged, or is from another save than {REST}.")
    index, prefix = Index(folder, pickled), f"{token}:"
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
    return replace(lightning.state_of(saved | {lightning.KEY: section}), format="PyTorch DCP", topology=topology)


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
