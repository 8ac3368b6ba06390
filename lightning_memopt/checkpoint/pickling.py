"""Writes what `unpickling` has read as a pickle again. An object keeps its class, which is never imported."""

import copy
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.checkpoint.unpickling import DefaultDict, Global, StandIn


def dumps(value: Any, leaf: Callable[[Any], bytes]) -> bytes:
    """`leaf` gives the opcodes for whatever is no container, stand-in or global. They must not use the memo."""
    writer = _Writer(leaf)
    writer.save(value)
    return b"".join([pickle.PROTO, b"\x02", *writer.parts, pickle.STOP])


def _global(module: str, name: str) -> Global:
    return Global(f"{module}.{name}", module)


def _call(module: str, name: str, *args: Any, items: Any = ()) -> StandIn:
    return StandIn(f"{module}.{name}", args, items=dict(items), maker=_global(module, name))


def _as_call(value: Any) -> StandIn | None:
    """Returns the call by which protocol 2 makes `value`, if it has no opcode for it."""
    if isinstance(value, OrderedDict):
        return _call("collections", "OrderedDict", items=value)
    if isinstance(value, Counter):
        return _call("collections", "Counter", dict(value))
    if isinstance(value, DefaultDict):
        return _call("collections", "defaultdict", value.factory, items=value)
    if isinstance(value, set | frozenset):
        return _call("builtins", type(value).__name__, list(value))
    if isinstance(value, Global) and "." in (inner := value.name.removeprefix(f"{value.module}.")):
        outer, _, name = inner.rpartition(".")
        return _call("builtins", "getattr", _global(value.module, outer), name)
    return value if isinstance(value, StandIn) else None


class _Writer:
    def __init__(self, leaf: Callable[[Any], bytes]) -> None:
        self.parts: list[bytes] = []
        self._leaf = leaf
        self._open_objects = 0
        self._memo: dict[int, tuple[bytes, Any]] = {}  # holds each value, so that its id stays its own

    def save(self, value: Any) -> None:
        write = self.parts.append
        if id(value) in self._memo:
            write(pickle.LONG_BINGET + self._memo[id(value)][0])
        elif call := _as_call(value):
            self._save_call(call, value)
        elif isinstance(value, Global):
            write(pickle.GLOBAL + f"{value.module}\n{value.name.removeprefix(f'{value.module}.')}\n".encode())
        elif isinstance(value, dict):
            write(pickle.EMPTY_DICT + self._remember(value))
            self._save_all(chain.from_iterable(value.items()), pickle.SETITEMS)
        elif type(value) is list:
            write(pickle.EMPTY_LIST + self._remember(value))
            self._save_all(value, pickle.APPENDS)
        elif type(value) is tuple:
            self._save_all(value, pickle.TUPLE)
        elif self._open_objects and isinstance(value, StoredTensor) and value.requires_grad is not None:
            data = copy.copy(value)  # in a module among the hyper-parameters, say; a state dict has plain tensors
            data.requires_grad = None
            self._save_call(_call("torch.nn.parameter", "Parameter", data, value.requires_grad), value)
        else:
            write(self._leaf(value))

    def _save_call(self, call: StandIn, value: Any) -> None:
        for part in (call.maker, call.args, *([call.kwargs] if call.opcode == "NEWOBJ_EX" else [])):
            self.save(part)
        self.parts.append(getattr(pickle, call.opcode))
        if id(value) in self._memo:  # its own arguments have led to it
            self.parts.append(pickle.POP)
            return self.save(value)
        self.parts.append(self._remember(value))
        if call.elements:
            self._save_all(call.elements, pickle.APPENDS)
        if call.items:
            self._save_all(chain.from_iterable(call.items.items()), pickle.SETITEMS)
        if call.state is not None:
            self._open_objects += 1
            self.save(call.state)
            self._open_objects -= 1
            self.parts.append(pickle.BUILD)

    def _save_all(self, values: Iterable[Any], opcode: bytes) -> None:
        self.parts.append(pickle.MARK)
        for value in values:
            self.save(value)
        self.parts.append(opcode)

    def _remember(self, value: Any) -> bytes:
        self._memo[id(value)] = (index := struct.pack("<I", len(self._memo))), value
        return pickle.LONG_BINPUT + index
