"""The Python-side state that a block's forward can read and write."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import MODULE_FIELDS, buffer_table, version_of

# Deep enough for a cache's layers or a dict of lists; shallow enough to stay out of a Trainer or a data set.
_DEPTH = 5
_MUTABLE = (dict, list, set, deque)


class Snapshot:
    """Taken before a forward, so that a replay sees what the forward saw and its writes are thrown away.

    Covers the block's attributes and buffers, and the containers and plain objects among its arguments.
    """

    def __init__(self, block: nn.Module, arguments: Any) -> None:
        self._default_dtype = torch.get_default_dtype()
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._buffers: list[tuple[dict[str, Any], str, Tensor, int, Tensor]] = []
        for module in block.modules():
            self._remember(vars(module))
            for name, value in vars(module).items():
                if name not in MODULE_FIELDS and type(value) in _MUTABLE:
                    self._remember(value)
            if buffers := buffer_table(module):
                self._remember(buffers)
                self._buffers += [
                    (buffers, name, buffer, version_of(buffer), buffer.clone())
                    for name, buffer in buffers.items()
                    if buffer is not None
                ]
        self._walk(arguments, _DEPTH)

    def forget_constant_buffers(self) -> None:
        """Call after the forward. Vectors are kept regardless: batch norm writes them without raising the version."""
        self._buffers = [
            (table, name, buffer, version, value)
            for table, name, buffer, version, value in self._buffers
            if buffer.ndim < 2 or version_of(buffer) != version or not _is_large(buffer)
        ]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        present = [(container, copy.copy(container)) for container, _ in self._contents.values()]
        default_dtype = torch.get_default_dtype()
        try:
            torch.set_default_dtype(self._default_dtype)
            for container, contents in self._contents.values():
                _refill(container, contents)
            for table, name, _, _, value in self._buffers:
                table[name] = value.clone()
            yield
        finally:
            torch.set_default_dtype(default_dtype)
            for container, contents in present:
                _refill(container, contents)

    def _remember(self, container: Any) -> None:
        self._contents[id(container)] = (container, copy.copy(container))

    def _walk(self, value: Any, depth: int) -> None:
        if depth < 0 or id(value) in self._contents or isinstance(value, Tensor | ModuleType) or callable(value):
            return
        if isinstance(value, (*_MUTABLE, tuple)):
            if type(value) in _MUTABLE or type(value).__module__ == "collections":
                self._remember(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._walk(item, depth - 1)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._walk(vars(value), depth)


def _is_large(buffer: Tensor) -> bool:
    """Writes through `.data` do not raise the version either, so only what is costly to keep is trusted to it."""
    return buffer.nbytes >= 1 << 20


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        # No `clear`: another thread may be reading a module's attributes.
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
