"""Turns what an unpickled file holds besides weights into plain data."""

import copy
import posixpath
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_memopt.checkpoint import arrays
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.unpickling import MAX_DEPTH, DefaultDict, Global, StandIn
from lightning_memopt.errors import CheckpointError

_MAX_NODES = 1 << 22
_DATA = StoredTensor | torch.Tensor | torch.dtype | torch.Size | str | bytes | int | float | np.ndarray | np.generic


def mapped(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """The same dicts, lists and tuples, with `leaf` applied to everything else."""
    if isinstance(value, dict):
        return {key: mapped(item, leaf) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(item, leaf) for item in value)
    return leaf(value)


def replaced(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """As `mapped`, but also for keys and sets, and each dict keeps its class and its attributes."""
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(replaced(item, leaf) for item in value)
    if not isinstance(value, dict):
        return leaf(value)
    if isinstance(value, DefaultDict) and not isinstance(factory := leaf(value.factory), StandIn | Global):
        result: dict[Any, Any] = defaultdict(factory)
    else:
        (result := copy.copy(value)).clear()
    for key, item in value.items():
        result[replaced(key, leaf)] = replaced(item, leaf)
    return result


def loaded(value: Any) -> Any:
    """With stored tensors read."""
    return replaced(value, lambda leaf: leaf.read() if isinstance(leaf, StoredTensor) else leaf)


def classes_in(value: Any) -> list[str]:
    """Returns the classes and functions that unpickling would import for `value`, besides those of NumPy's data."""
    if isinstance(value, StandIn | Global):
        simplify = Simplifier()
        is_array = value.name.startswith("numpy.") and isinstance(simplify(value), np.ndarray | np.generic)
        return [] if is_array and not simplify.unknown else [value.name]
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return []
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return list(dict.fromkeys(name for part in parts for name in classes_in(part)))


def bounded(value: Any) -> Any:
    """Returns a copy of the containers, which is safe to walk: it refuses those that refer to themselves."""
    return Simplifier(keeps_objects=True)(value)


class Simplifier:
    """Configs, paths and NumPy's data keep their values. Any other object becomes its class name, and is noted."""

    def __init__(self, *, keeps_objects: bool = False) -> None:
        self._keeps_objects = keeps_objects
        self.unknown: dict[str, None] = {}
        self._nodes = 0

    def __call__(self, value: Any, depth: int = 0) -> Any:
        self._nodes += 1
        if depth > 2 * MAX_DEPTH or self._nodes > _MAX_NODES:
            raise CheckpointError("its settings refer to themselves.")
        if self._keeps_objects and not (isinstance(value, dict) or type(value) in (list, tuple, set)):
            return value
        if isinstance(value, StandIn):
            return self(self._content(value, depth), depth + 1)
        if isinstance(value, dict):
            return {self(key, depth + 1): self(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(self(item, depth + 1) for item in value)
        if type(value) is frozenset:  # which `weights_only=True` refuses
            return self(set(value), depth)
        if value is None or isinstance(value, _DATA):
            return value
        return value.name if isinstance(value, Global) else f"<{type(value).__name__}>"

    def _content(self, value: StandIn, depth: int) -> Any:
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
        if module.startswith("numpy"):
            built = arrays.from_stand_in(value, lambda item: self(item, depth + 2))
            if built is not None:
                return built
        self.unknown[value.name] = None
        return repr(value)
