"""Turns what an unpickled file holds besides weights into data that `weights_only=True` loads."""

import posixpath
import struct
from collections.abc import Callable
from typing import Any

import torch

from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.unpickling import MAX_DEPTH, Global, StandIn
from lightning_memopt.errors import CheckpointError

_NUMPY_SCALARS = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i", "b1": "<?"}
_MAX_NODES = 1 << 22


def mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """The same dicts, lists and tuples, with `leaf` applied to everything else."""
    if isinstance(value, dict):
        return {key: mapped(item, leaf) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(item, leaf) for item in value)
    return leaf(value)


def loaded(value: Any) -> Any:
    """With stored tensors read."""
    return mapped(value, lambda leaf: leaf.read() if isinstance(leaf, StoredTensor) else leaf)


class Simplifier:
    """Configs, paths and NumPy numbers keep their values. Any other object becomes its class name, and is noted."""

    def __init__(self) -> None:
        self.unknown: dict[str, None] = {}
        self._nodes = 0

    def __call__(self, value: Any, depth: int = 0) -> Any:
        self._nodes += 1
        if depth > 2 * MAX_DEPTH or self._nodes > _MAX_NODES:
            raise CheckpointError("its settings refer to themselves.")
        if isinstance(value, StandIn):
            return self(self._content(value), depth + 1)
        if isinstance(value, dict):
            return {self(key, depth + 1): self(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(self(item, depth + 1) for item in value)
        if value is None or isinstance(value, StoredTensor | torch.dtype | str | bytes | int | float):
            return value
        return value.name if isinstance(value, Global) else f"<{type(value).__name__}>"

    def _content(self, value: StandIn) -> Any:
        module, _, name = value.name.rpartition(".")
        attributes = value.attributes
        if module.startswith("omegaconf."):
            return attributes.get("_content", attributes.get("_val"))
        if name in ("Namespace", "SimpleNamespace"):
            return attributes
        if name == "AttributeDict" or (value.items and not attributes):
            return value.items
        if module.startswith("pathlib") and value.args:
            return posixpath.join(*value.args)
        if module.startswith("numpy") and name == "scalar" and (code := _NUMPY_SCALARS.get(value.args[0].args[0])):
            return struct.unpack(code, value.args[1])[0]
        self.unknown[value.name] = None
        return repr(value)
