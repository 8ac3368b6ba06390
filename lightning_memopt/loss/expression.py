"""Describes a large matrix, with a row for each token, by an expression that can compute any few of its rows.

The numbers of rows are NumPy arrays, so keeping track of them never waits for a GPU.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_memopt._compat.torch import FakeTensor
from lightning_memopt.loss.head import Head

Index = np.ndarray
Mask = np.ndarray
NO_ROWS: Index = np.zeros(0, np.int64)
ALL_CLASSES = slice(None)

# An operator gives a row of zeros if its first operand has one there, or if any has, or if the first and last have.
ZeroRule = Literal["first", "any", "first and last"]

_numbers = itertools.count()


class Rows(NamedTuple):
    """Picks rows of a node, in any order and any number of times."""

    node: "Node"
    numbers: Index


class Node:
    """Stands for a matrix of `length` rows. It never changes, and neither do the values that it returns."""

    def __init__(self, name: str, length: int, inputs: Sequence[Rows] = (), heads: Iterable[Head] = ()) -> None:
        self.length, self.inputs = length, inputs
        self.number = next(_numbers)  # higher than those of its inputs
        self.heads: frozenset[Head] = frozenset(heads).union(*(each.node.heads for each in inputs))
        self.signature: int = hash((name, *(each.node.signature for each in inputs)))  # the same in each step
        self.reductions: dict[Any, Any] = {}  # each a `Reduction`, which sees every row that is computed

    def needs(self, rows: Index) -> list[Index]:
        """Returns the rows of each input that these rows are computed from."""
        return [each.numbers[rows] for each in self.inputs]

    def compute(self, rows: Index, inputs: list[Any]) -> Tensor:
        """Returns the rows, which are in ascending order. An input of which none are needed is None."""
        raise NotImplementedError

    def nonzero(self, inputs: list[Mask]) -> Mask:
        """Returns which rows may have any value but zero, given the same of each input."""
        return np.ones(self.length, bool)


class Constant(Node):
    """Holds a copy of an ordinary tensor, with the classes last. Along a dimension of size 1 it is broadcast."""

    def __init__(self, values: Tensor, tokens: Sequence[int], heads: Iterable[Head] = ()) -> None:
        super().__init__("constant", int(np.prod(tokens)), heads=heads)
        self._tokens, self._classes = tuple(tokens), values.shape[-1:]
        # The caller may write to it unseen. The copy is no larger than the result that we put off.
        self._values = values.detach()[tuple(slice(None if stride else 1) for stride in values.stride())].clone()

    def compute(self, rows: Index, inputs: list[Any]) -> Tensor:
        values = self._values
        if not values.ndim:  # with dimensions it would count for more in type promotion
            return values
        if values.shape[:-1] == self._tokens and values.is_contiguous():  # consecutive rows then take no kernel
            values = values.view(self.length, -1)[selector(rows, values.device)]
        elif values.shape[:-1].numel() > 1:
            where = zip(np.unravel_index(rows, self._tokens), values.shape, strict=False)
            values = values[tuple(on_device(index % size, values.device) for index, size in where)]
        return values.reshape(-1, values.shape[-1]).expand(len(rows), *self._classes)

    def nonzero(self, inputs: list[Mask]) -> Mask:
        if not can_read(self._values):
            return super().nonzero(inputs)
        return np.broadcast_to(torch.atleast_1d(self._values != 0).any(-1).numpy(), self._tokens).flatten()


class Apply(Node):
    """Applies a function that treats each row by itself."""

    def __init__(
        self, name: str, function: Callable[..., Tensor], inputs: Sequence[Rows], zeros: ZeroRule | None = None
    ) -> None:
        super().__init__(name, len(inputs[0].numbers), inputs)
        self._function, self._zeros = function, zeros

    def compute(self, rows: Index, inputs: list[Any]) -> Tensor:
        return self._function(*inputs)

    def nonzero(self, inputs: list[Mask]) -> Mask:
        if self._zeros is None:
            return super().nonzero(inputs)
        if self._zeros == "first":
            return inputs[0]
        return np.all(inputs, 0) if self._zeros == "any" else inputs[0] | inputs[-1]


class Write(Node):
    """Overwrites some `classes` of the rows `targets` of `base` with `values`, or adds those to them."""

    def __init__(self, base: Rows, targets: Index, classes: slice, values: Rows, *, adds: bool) -> None:
        order = np.argsort(targets, kind="stable")
        super().__init__("write", len(base.numbers), [base, Rows(values.node, values.numbers[order])])
        self._targets, self._classes, self._adds = targets[order], classes, adds

    def _hits(self, rows: Index) -> tuple[Index, Index]:
        """Returns which of the values go to `rows`, and to which of them."""
        start, stop = self._targets.searchsorted((rows[0], rows[-1] + 1))
        places = rows.searchsorted(targets := self._targets[start:stop])
        (hits,) = (rows[places] == targets).nonzero()
        return start + hits, places[hits]

    def needs(self, rows: Index) -> list[Index]:
        hits, places = self._hits(rows)
        replaces_all = not self._adds and self._classes == ALL_CLASSES and are_equal(rows[places], rows)
        return [NO_ROWS if replaces_all else self.inputs[0].numbers[rows], self.inputs[1].numbers[hits]]

    def compute(self, rows: Index, inputs: list[Any]) -> Tensor:
        base, values = inputs
        if base is None or values is None:
            return values if base is None else base
        result, places = base.clone(), on_device(self._hits(rows)[1], base.device)
        written = result[:, self._classes]
        written.index_add_(0, places, values) if self._adds else written.index_copy_(0, places, values)
        return result

    def nonzero(self, inputs: list[Mask]) -> Mask:
        mask = inputs[0].copy()
        mask[self._targets[inputs[1]]] = True
        return mask


def every_row(node: Node) -> Rows:
    return Rows(node, np.arange(node.length))


def ancestors(node: Node) -> list[Node]:
    """Returns the node and all that it is computed from, each after its inputs."""
    found, waiting = {node}, [node]
    while waiting:
        new = {each.node for each in waiting.pop().inputs} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda each: each.number)


def nonzero_positions(rows: Rows) -> Index:
    """Returns the positions in `rows` that are not known to be zero, as the gradient of an ignored token is."""
    masks: dict[Node, Mask] = {}
    for node in ancestors(rows.node):
        masks[node] = node.nonzero([masks[each.node][each.numbers] for each in node.inputs])
    return masks[rows.node][rows.numbers].nonzero()[0]


def can_read(tensor: Tensor) -> bool:
    """Returns whether the host can look at the values without waiting."""
    return tensor.is_cpu and not isinstance(tensor, FakeTensor)


def are_equal(first: Index, second: Index) -> bool:
    return first.tobytes() == second.tobytes()


def on_device(index: Index, device: torch.device) -> Tensor:
    return torch.from_numpy(index.copy()).to(device, non_blocking=True)


def selector(index: Index, device: torch.device) -> slice | Tensor:
    """Returns what picks these rows of a tensor: a slice, which copies nothing, if they are consecutive."""
    is_run = len(index) and are_equal(index, np.arange(index[0], index[0] + len(index)))
    return slice(int(index[0]), int(index[-1]) + 1) if is_run else on_device(index, device)
