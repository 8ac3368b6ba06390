"""The weights in a Hugging Face folder: one file, or shards that an index lists."""

import re
from pathlib import Path

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.files import inside, read_json, reading
from lightning_memopt.checkpoint.formats import safetensors
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError, listed

INDEXES = ("*.safetensors.index.json", "*.bin.index.json")

_SINGLE_FILES = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(\.safetensors|\.bin)")


def index_of(shard: Path) -> Path | None:
    """Returns the index that a file named like a shard belongs to, which may be missing."""
    match = _SHARD.fullmatch(shard.name)
    return shard.with_name(f"{match[1]}{match[2]}.index.json") if match else None


def weights_in(folder: Path) -> Path | None:
    """Returns the file or the index that `from_pretrained` would take, or else the only index."""
    for single in _SINGLE_FILES:
        for name in (single, f"{single}.index.json"):
            if (folder / name).exists():
                return inside(folder, name)
    indexes = {index for file in folder.iterdir() if (index := index_of(file))}
    indexes.update(index for pattern in INDEXES for index in folder.glob(pattern))
    if len(indexes) > 1:
        raise CheckpointError(f"it holds several models. Give one of {listed(sorted(i.name for i in indexes))}.")
    return inside(folder, indexes.pop().name) if indexes else None


def read(path: Path) -> LogicalState:
    """Reads one file of weights, or all that an index lists."""
    if path.suffix != ".json":
        return LogicalState("safetensors" if path.suffix == safetensors.SUFFIX else "state dict", _tensors(path))
    if not path.exists():
        raise CheckpointError("this index of the shards is missing, so the save or the download did not finish.")
    places: dict[str, str] = read_json(path)["weight_map"]
    files = {name: inside(path.parent, name) for name in sorted(set(places.values()))}
    if missing := [name for name, file in files.items() if not file.exists()]:
        raise CheckpointError(f"of its {len(files)} shards, {listed(missing)} is missing.")
    weights: dict[str, StoredTensor] = {}
    for name, file in files.items():
        held, expected = _tensors(file), {key for key, place in places.items() if place == name}
        if others := sorted(expected ^ held.keys()):
            raise CheckpointError(f"{name} is from another save: it and the index disagree about {listed(others)}.")
        weights |= held
    return LogicalState("sharded safetensors" if path.match(INDEXES[0]) else "sharded state dict", weights)


def _tensors(path: Path) -> dict[str, StoredTensor]:
    with reading(path):
        if path.suffix == safetensors.SUFFIX:
            return safetensors.read(path).weights
        saved = torch_reader.load(path)
        if others := [str(name) for name, value in saved.items() if not isinstance(value, StoredTensor)]:
            raise UnknownCheckpointError(f"it is not a state dict of plain tensors: it has {listed(others)}.")
        return {str(name): tensor for name, tensor in saved.items()}
