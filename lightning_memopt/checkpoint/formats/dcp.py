"""PyTorch Distributed Checkpoint: ours under `zero_backend="torch"`, Lightning's, and any other under any keys."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from lightning_memopt.checkpoint import torch_reader, unpickling
from lightning_memopt.checkpoint.checksums import Checksum, Checksums, crc32
from lightning_memopt.checkpoint.files import (
    REQUEST_BYTES,
    FileRange,
    checked_shape,
    decoding,
    fetched,
    inside,
    reading,
)
from lightning_memopt.checkpoint.formats import lightning, nested
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor, Tiled, joined
from lightning_memopt.errors import CheckpointError, DamagedCheckpointError, UnknownCheckpointError

FORMAT = "PyTorch DCP"
METADATA = ".metadata"
METADATA_OF_A_RANK = "__*.metadata"  # from `use_collectives=False`
REST = "meta.pt"
MARK = b"memopt:"  # with the token of the save, it ends each of our files of chunks
TENSOR_SECTIONS = ("state_dict", "optimizer_states", "current_model_state")  # of Lightning's dict

_TOKEN_LENGTH = 32
_OF_LIGHTNING = re.compile(r"model|state_dict|optimizer_\d+")
_OBJECT_OF_MEGATRON = re.compile(r".+/shard_[\d.]+_[\d.]+")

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
        self.entries: dict[str, dict[str, Any]] = {}
        self.nested_paths: dict[str, Any] = {}
        self.places: dict[tuple[str, Any], dict[str, Any]] = {}
        of_ranks = [] if pickled_metadata or (folder / METADATA).exists() else sorted(folder.glob(METADATA_OF_A_RANK))
        for path in (inside(folder, name) for name in [path.name for path in of_ranks] or [METADATA]):
            with decoding(path):
                pickled = io.BytesIO(path.read_bytes() if pickled_metadata is None else pickled_metadata)
                metadata = unpickling.load(pickled, torch_reader.SIZE_BUILDER, torch_reader.CONSTANTS)
            with reading(path):
                self._add(metadata.attributes)

    def _add(self, metadata: dict[str, Any]) -> None:
        for key, described in metadata["state_dict_metadata"].items():
            entry = described.attributes
            if "chunks" in entry:
                chunks = {chunk.attributes["offsets"]: chunk.attributes for chunk in entry["chunks"]}
                entry["chunks"] = chunks | self.entries.get(key, {}).get("chunks", {})
            self.entries[key] = entry
        self.nested_paths |= metadata.get("planner_data") or {}
        for index, place in metadata["storage_data"].items():
            self.places.setdefault((index.attributes["fqn"], index.attributes.get("offset")), place.attributes)

    @property
    def world_size(self) -> int:
        matches = (re.match(r"__(\d+)_", place["relative_path"]) for place in self.places.values())
        return 1 + max((int(match[1]) for match in matches if match), default=0)

    def tree(self) -> Any:
        """Returns the dict that was saved."""
        tree: dict[Any, Any] = {}
        for key in self.entries:
            _insert(
                tree, self.nested_paths.get(key, (key,)), self.tensor(key) if self.is_tensor(key) else self.load(key)
            )
        return _with_lists(tree)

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
        return [self._tile(key, chunk) for chunk in self.entries[key]["chunks"].values()]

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
        tiles, shape = self.tiles(key), self.shape(key)
        if len(shape) == 1:  # a flat bucket may have thousands, among which `Joined` finds a range at once
            corners, parts = zip(*sorted(tiles, key=lambda tile: (tile[0], tile[1].numel)), strict=True)
            if [at for (at,) in corners] == list(accumulate((part.numel for part in parts[:-1]), initial=0)):
                return joined(parts, key, shape)
        return Tiled(tiles, shape, key)

    def load(self, key: str, corner: Any = None) -> Any:
        place = self.places[key, corner]
        if place.get("transform_descriptors"):
            raise UnknownCheckpointError("compressed or otherwise transformed shards are not supported.")
        path, size = self._file(place["relative_path"])
        return torch_reader.load(path, place["offset"], place["length"], size)


def _with_size(folder: Path, name: str) -> tuple[Path, int]:
    return (path := inside(folder, name)), path.stat().st_size


def wrote(folder: Path) -> bool:
    return (folder / METADATA).exists() or any(folder.glob("*.distcp"))


def read(folder: Path, hints: Hints) -> LogicalState:
    source = inside(folder, REST)
    rest = torch_reader.load(source) if source.exists() else {}
    if "token" in lightning.own_section(rest):
        hints.refuse_model_key()
        return _read_ours(folder, rest)
    index = Index(folder)
    if any(index.tokens().values()):
        raise CheckpointError(f"its {REST} is missing, or is from another save.")
    if any(map(_OBJECT_OF_MEGATRON.fullmatch, index.entries)):
        raise CheckpointError("Megatron-Core has written it, and its metadata.json is missing.")
    tree = index.tree()
    is_lightnings = folder.suffix == ".ckpt" and "optimizer_0" in tree and all(map(_OF_LIGHTNING.fullmatch, tree))
    lost = f"{REST}, in which Lightning keeps its loops, schedulers and callbacks, is missing."
    if is_lightnings and not rest and "state_dict" in tree and hints.model_key is None:
        raise CheckpointError(f"its {lost} To do without, pass --model-key state_dict, or model_key='state_dict'.")
    usual = ("model", "state_dict") if lightning.wrote(rest) else ()
    state = nested.state_of(FORMAT, {**tree, **({} if usual else rest)}, hints, usual_keys=usual)
    if usual:
        state.trainer, state.step = state.trainer | rest, rest.get("global_step")
    elif is_lightnings and "model" in tree:  # which other programs call it too
        state.caveats.append(f"If FSDPStrategy has written this folder, its {lost}")
    return replace(state, topology={"world_size": index.world_size})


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
    return replace(lightning.state_of(saved | {lightning.KEY: section}), format=FORMAT, topology=topology)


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
    return {key: _with_lists(tree[key]) for key in sorted(tree, key=_naturally)}


def _naturally(key: Any) -> list[tuple[int, str]]:
    """DCP's own order depends on the number of ranks."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", str(key))]
