"""Says which tensors a checksum covers, for the error that reports it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from lightning_memopt.checkpoint import torch_reader
from lightning_memopt.checkpoint.checksums import Checksum, Checksums
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError


def tensors_in(state: LogicalState | None, checksum: Checksum) -> list[str]:
    """Returns the model's names for them. For a copy that `state` does not use, returns its keys in the file."""
    names = _covered(_in_state(state), checksum) if state else []
    with suppress(CheckpointError, OSError), Checksums().collecting():
        if not names and torch_reader.is_torch_file(checksum.path):
            names = _covered(_in_tree(torch_reader.load(checksum.path), ""), checksum)
    return names


def _covered(named: Iterable[tuple[str, StoredTensor]], wanted: Checksum) -> list[str]:
    place = wanted.path, wanted.start
    return [name for name, tensor in named if any((own.path, own.start) == place for own in tensor.checksums())]


def _in_state(state: LogicalState) -> Iterator[tuple[str, StoredTensor]]:
    yield from state.weights.items()
    for optimizer in state.optimizers:
        for name, entries in optimizer.state.items():
            yield from ((f"{key} of {name}", value) for key, value in _in_tree(entries, ""))
    yield from _in_tree(state.trainer | state.extra_state, "")


def _in_tree(value: Any, path: str) -> Iterator[tuple[str, StoredTensor]]:
    if isinstance(value, StoredTensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _in_tree(item, f"{path}/{key}" if path else str(key))
