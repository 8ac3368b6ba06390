"""Finds the mutable Python state that a block's forward can reach."""

import argparse
import collections
import contextvars
import functools
import io
import queue
import random
import threading
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    HOOK_OPTION_FIELDS,
    MODULE_FIELDS,
    buffer_table,
    forward_hook_tables,
    weight_table,
)
from lightning_memopt.blocks.rewind.variables import FRAMEWORKS, Variable, cached_scan, package_of, read, used_by

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
CONTAINERS = (dict, list, set, collections.deque)

# Deep enough for a cache's layers or a dict of lists; shallow enough to stay out of a data set.
_DEPTH = 6
_MOST_ITEMS = 256  # of a longer container only the container itself is covered
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_RECORDS = (
    SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    queue.Queue,
    threading.local,
    torch.utils.data.Dataset,
)


class Reach:
    """Follows the block's attributes and hooks, its arguments, and the globals and closures that their code names."""

    def __init__(self, block: nn.Module, arguments: Any, *, with_weights: bool) -> None:
        self.places: dict[Any, tuple[str, Any]] = {}  # each container or variable, with a name for it
        self.generators: list[tuple[str, Any]] = []
        self.tensors: list[tuple[str, Tensor | np.ndarray]] = []
        self.buffers: set[int] = set()
        self.iterators: list[str] = []
        self.names: set[str] = set()  # that the code uses
        self._with_weights = with_weights
        self._others: list[nn.Module] = []
        self._scanned: set[Any] = set()
        modules = list(block.modules())
        self._seen = set(map(id, modules))
        for module in modules:
            self._module(module, vars(module))
        for table in forward_hook_tables(modules[1:]):
            self._container("a hook", table, _DEPTH)
        for name, value in arguments.items():
            if not isinstance(value, Tensor):
                self._walk(f"argument {name}", value, _DEPTH)
        for variable, value in contextvars.copy_context().items():  # where Hugging Face's hooks collect
            self._walk(variable.name, value, _DEPTH)
        while self._others:  # such as the LightningModule, of which only the parts that the code names are followed
            module = self._others.pop()
            members = vars(module) | dict(module.named_children())
            self._module(module, {name: members[name] for name in members.keys() & self.names})

    def _module(self, module: nn.Module, members: dict[str, Any]) -> None:
        label = type(module).__name__
        self.places[id(vars(module))] = label, vars(module)
        self._code(type(module))
        for name in sorted(members.keys() - MODULE_FIELDS):
            if type(value := members[name]) not in _ATOMS:
                # The block's own is routed.
                self._walk(
                    f"{label}.{name}", getattr(value, "__wrapped__", value) if name == "forward" else value, _DEPTH
                )
        if buffers := buffer_table(module):
            self.buffers.update(map(id, buffers.values()))
            self._container(label, buffers, _DEPTH)
        for table in filter(None, map(vars(module).get, HOOK_OPTION_FIELDS)):
            self.places[id(table)] = label, table
        # `torch.func.functional_call` puts other tensors there for the time of a call.
        weights = weight_table(module)
        if weights and (self._with_weights or any(type(weight) is Tensor for weight in weights.values())):
            self.places[id(weights)] = label, weights

    def _walk(self, label: str, value: Any, depth: int) -> None:
        if type(value) in _ATOMS or id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            self.tensors.append((label, value))
        elif isinstance(value, nn.Module):
            self._others.append(value)
        elif isinstance(value, CONTAINERS):
            self._container(label, value, depth)
        elif isinstance(value, tuple):
            self._each(label, value[:_MOST_ITEMS], depth)
        elif isinstance(value, GENERATORS):
            self.generators.append((label, value))
        elif isinstance(value, np.random.Generator):
            self._walk(label, value.bit_generator, depth)
        elif isinstance(value, MethodType):
            self._each(label, (value.__func__, value.__self__), depth)
        elif isinstance(value, functools.partial):
            self._each(label, (value.func, *value.args, *value.keywords.values()), depth)
        elif isinstance(value, type | FunctionType):
            self._code(value)
        elif is_open(value.__class__):
            self._object(value, depth)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(label)
        elif isinstance(value, BuiltinMethodType):  # such as `features.append`
            self._walk(label, value.__self__, depth)

    def _each(self, label: str, values: Iterable[Any], depth: int) -> None:
        for value in values:
            self._walk(label, value, depth - 1)

    def _container(self, label: str, container: Any, depth: int) -> None:
        self.places[id(container)] = label, container
        if not container or len(container) > _MOST_ITEMS:
            return
        if not isinstance(container, dict):
            return self._each(label, container, depth)
        for key, value in container.items():
            if type(value) not in _ATOMS:
                self._walk(f"{label}.{key}" if isinstance(key, str) else label, value, depth - 1)

    def _object(self, value: Any, depth: int) -> None:
        self._code(type(value))
        if isinstance(members := getattr(value, "__dict__", None), dict):
            self._container(type(value).__name__, members, depth)
        for name in _slots(value.__class__):
            self._variable(f"{type(value).__name__}.{name}", Variable(value, name), depth)

    def _code(self, owner: type | FunctionType) -> None:
        if owner in self._scanned:
            return
        self._scanned.add(owner)
        names, variables = used_by(owner)
        self.names |= names
        for label, variable in variables:
            self._variable(label, variable, _DEPTH)

    def _variable(self, label: str, variable: Variable, depth: int) -> None:
        if (key := (id(variable.owner), variable.name)) not in self.places:
            self.places[key] = label, variable
            for value in read(variable):
                self._walk(label, value, depth - 1)


def forget_classes() -> None:
    """A class that was made in a function, as DeepSpeed's are, can keep a whole model alive from these caches."""
    for cached in (is_open, _slots, cached_scan):
        cached.cache_clear()


@functools.lru_cache(1024)
def is_open(kind: Any) -> bool:
    """Whether the attributes of such an object count as a block's state."""
    is_users = any(package_of(base) not in FRAMEWORKS for base in kind.__mro__)
    return not issubclass(kind, ModuleType | type) and (is_users or issubclass(kind, _RECORDS))


@functools.lru_cache(1024)
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if type(member).__name__ == "member_descriptor"]
