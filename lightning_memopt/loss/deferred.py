"""Defines tensors whose values are an expression, and are not computed until something reads them all.

As with ordinary tensors, a view shares the storage of its base. So any view works, and a write shows in all of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_memopt._compat.torch import TensorWithoutData, running_backward
from lightning_memopt.loss.evaluation import Pass, Reduction, plainly
from lightning_memopt.loss.expression import ALL_CLASSES, Apply, Constant, Index, Node, Rows, Write, every_row
from lightning_memopt.loss.head import Head


@dataclass
class DeferredStorage:
    """Stands for memory in the shape `[-1, classes, stride]`, which has the rows of `rows` along its middle."""

    rows: Rows
    classes: int
    stride: int
    values: Tensor | None = None


class Window(NamedTuple):
    """Says which part of its storage a tensor shows."""

    dim: int | None  # of the classes, unless it shows only one
    places: Index  # of its rows in the storage, in its own shape without `dim`
    classes: slice


class Deferred(TensorWithoutData):
    memory: DeferredStorage
    is_gradient: bool
    _has_data: bool

    @classmethod
    def of(cls, layout: Tensor, device: torch.device, dim: int, rows: Rows) -> Self:
        """Returns a tensor that is laid out as the dense meta tensor `layout`, and has `rows` along `dim`."""
        node, memory = rows.node, DeferredStorage(rows, layout.shape[dim], layout.stride(dim))
        window = _window(layout, memory)
        assert window
        memory.rows = Rows(node, rows.numbers[np.argsort(window.places.flatten(), kind="stable")])
        _attach_expected_reductions(node)
        return cls.over(memory, layout, device)

    @classmethod
    def over(cls, memory: DeferredStorage, layout: Tensor, device: torch.device) -> Self:
        tensor = cls.laid_out_as(layout, device)
        tensor.memory, tensor.is_gradient, tensor._has_data = memory, running_backward() is not None, False
        for head in tensor.heads:
            head.tensors[id(tensor)] = tensor
        return tensor

    @classmethod
    def holding(cls, values: Tensor, layout: Tensor, dim: int, heads: Iterable[Head]) -> Self:
        """Returns a deferred tensor for `values`, which take less memory than the shape that they are broadcast to."""
        return cls.of(layout, values.device, dim, constant(values.expand(layout.shape), layout.shape, dim, heads))

    @property
    def heads(self) -> frozenset[Head]:
        return self.memory.rows.node.heads

    def window(self) -> Window | None:
        """Returns None if the values exist, or if a view has mixed up the tokens and the classes."""
        return _window(self, self.memory) if self.memory.values is None and self.numel() else None

    def rows(self, window: Window) -> Rows:
        """Returns the rows that the window shows, in its shape."""
        node, numbers = self.memory.rows
        numbers = numbers[window.places]
        if (classes := window.classes) != ALL_CLASSES:
            node = Apply(f"classes {classes}", lambda values: values[:, classes], [every_row(node)], "first")
        return Rows(node, numbers)

    def write(self, window: Window, values: Rows, *, adds: bool = False) -> None:
        assert self.memory.values is None
        node = Write(self.memory.rows, window.places.flatten(), window.classes, values, adds=adds)
        self.memory.rows = every_row(node)
        _attach_expected_reductions(node)

    def copy_of_values(self, window: Window) -> Tensor:
        """Computes only what this tensor shows, and leaves its storage deferred."""
        node, numbers = self.rows(window)
        result = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        by_row = result.unsqueeze(-1) if window.dim is None else result.movedim(window.dim, -1)
        rows = result.new_empty(numbers.size, by_row.shape[-1])
        with plainly(self.device):
            for positions, values in Pass(Rows(node, numbers.flatten())).slices():
                rows[positions] = values
        by_row.copy_(rows.view(by_row.shape))
        self.on_chunked()
        return result

    def on_chunked(self) -> None:
        for head in self.heads:
            head.on_chunked()

    def compute(self, reason: str) -> None:
        """Computes the full storage, and reports `reason`."""
        memory = self.memory
        if memory.values is None:
            with self.without_torch_function(), plainly(self.device):
                result = torch.empty(len(memory.rows.numbers), memory.classes, dtype=self.dtype, device=self.device)
                for positions, values in Pass(memory.rows).slices():
                    result[positions] = values
                memory.values = result.view(-1, memory.stride, memory.classes).mT.contiguous()
            heads = self.heads
            memory.rows = every_row(Node("computed", 0, heads=heads))  # which lets go of the weights
            for head in heads:
                head.on_read(reason.replace("them", "their gradient") if self.is_gradient else reason)
            with self.without_torch_function():
                for tensor in [each for head in heads for each in head.tensors.values() if each.memory is memory]:
                    tensor.detach()  # any operator gives it its values, where native code finds them too

    def fill(self, reason: str) -> None:
        """From within `__torch_dispatch__`, gives this tensor its values for good."""
        self.compute(reason)
        if not self._has_data:
            assert self.memory.values is not None
            self.adopt_data(self.memory.values.as_strided(self.shape, self.stride(), self.storage_offset()))
            self._has_data = True


def constant(values: Tensor, shape: Sequence[int], dim: int, heads: Iterable[Head] = ()) -> Rows:
    """Returns the rows of an ordinary tensor that is broadcast to `shape`, except along the classes at `dim`."""
    if values.ndim:
        values = values[(None,) * (len(shape) - values.ndim)].movedim(dim, -1)
    return every_row(Constant(values, without(shape, dim), heads))


def without(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], *shape[dim + 1 :])


def _attach_expected_reductions(node: Node) -> None:
    for label, function in (item for head in node.heads for item in head.expected(node.signature).items()):
        if label not in node.reductions:
            node.reductions[label] = Reduction.of(function, node.length)


def _window(tensor: Tensor, memory: DeferredStorage) -> Window | None:
    step, span = memory.stride, memory.stride * memory.classes
    layout = list(zip(tensor.shape, tensor.stride(), strict=True))
    across = [dim for dim, (size, stride) in enumerate(layout) if size > 1 and step <= stride < span]
    if len(across) > 1 or any(layout[dim][1] % step for dim in across):
        return None
    dim = across[0] if across else None
    count, stride = (1, step) if dim is None else layout.pop(dim)
    offsets = np.array(tensor.storage_offset())
    for size, each in layout:
        offsets = offsets[..., None] + each * np.arange(size)
    firsts = offsets % span // step
    first = int(firsts.flat[0])
    last = first + (count - 1) * stride // step
    if last >= memory.classes or (firsts != first).any():
        return None
    classes = ALL_CLASSES if count == memory.classes else slice(first, last + 1, stride // step)
    return Window(dim, np.asarray(offsets // span * step + offsets % step), classes)
