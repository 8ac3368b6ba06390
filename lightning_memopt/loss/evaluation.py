"""Computes an expression a chunk of rows at a time.

A product is fast on a few hundred rows. All that follows it is fastest on so few that they stay in the cache. So each
chunk is projected at once, and then goes through the rest of the expression in slices.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memopt._compat.torch import FakeTensor, tensors_in, version_of
from lightning_memopt._native import on_huge_pages
from lightning_memopt.loss.expression import (
    NO_ROWS,
    Index,
    Node,
    Rows,
    ancestors,
    are_equal,
    can_read,
    changed_in_place,
    on_device,
    selector,
)

SMALLEST_ROWS = 64
_SMALLEST_CHUNK = 1 << 19  # elements
_CACHED = 1 << 18  # elements
_SLICES = 8  # of a chunk, at least
_CLASSES_AT_ONCE = 2048  # on a CPU the product is faster while this slice of the weight stays in the cache
_ROWS_AT_ONCE = 16  # a product of fewer rows takes as long, and is rounded differently
_MOST_PRODUCTS = 16  # of the full size, before the logits are computed once and kept


def piece_rows(vocabulary: int, width: int) -> int:
    """Returns the rows in a chunk of logits, for a chunk a third of the weight's size.

    Each chunk reads the full weight, so smaller ones would be bound by memory bandwidth.
    """
    return SMALLEST_ROWS * -(-max(width // 3, _SMALLEST_CHUNK // vocabulary, 1) // SMALLEST_ROWS)


@contextmanager
def plainly(device: torch.device) -> Iterator[None]:
    """Autocast and autograd saw each operator when it was recorded, and must not see it again."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class Projection(Node):
    """Stands for `F.linear(hidden, weight, bias)`."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Any, *, is_saved: bool) -> None:
        """`is_saved` says that autograd has the weight too, and so forbids changing it before the backward pass."""
        super().__init__("projection", len(hidden), heads=[head])
        # Detached, since under ZeRO-3 the parameter itself is emptied once the head returns.
        self.hidden, self.head, self._is_safe = hidden.detach(), head, is_saved
        self.chunk_rows: int = head.chunk_rows(weight)
        self.classes = len(weight)
        self.bias = None if bias is None else bias.detach().clone()
        self.use_weight(weight)
        suits_runtime = (
            head.products and weight.is_contiguous() and head.products.takes(self.chunk_rows, weight, hidden)
        )
        self._products = head.products if suits_runtime else None
        self._rows_computed = 0
        self._full: Tensor | None = None

    def use_weight(self, weight: Tensor) -> None:
        self.weight, self._version = weight.detach(), version_of(weight)
        self._sample = self._sampled().clone() if can_read(weight) else None  # a write to `.data` keeps the version

    def _sampled(self) -> Tensor:
        return self.weight[:: -(-self.classes // _ROWS_AT_ONCE)]

    def require_unchanged(self) -> None:
        is_same = self._sample is None or torch.allclose(self._sample, self._sampled(), 0, 0, equal_nan=True)
        if not is_same or version_of(self.weight) != self._version:
            raise changed_in_place("The weight of a vocabulary projection")

    def keep_for_backward(self) -> None:
        """Copies a teacher's weight, which a moving average may update before the student's backward pass."""
        if not self._is_safe:
            self.require_unchanged()
            self.use_weight(self.weight.clone())
            self._is_safe = True

    def project(self, rows: Index, buffer: Tensor | None) -> Tensor:
        """Returns a tensor that begins with these rows of the logits: `buffer`, if that is large enough."""
        if self._full is None and self._rows_computed > _MOST_PRODUCTS * self.length:
            self._full = self._product(np.arange(self.length), None)
            self.head.on_read("the step used them too many times")
        if self._full is not None:
            return self._full[on_device(rows, self.hidden.device)]
        self._rows_computed += max(len(rows), _ROWS_AT_ONCE)
        self.head.chunks += 1
        return self._product(rows, buffer)

    def _product(self, rows: Index, buffer: Tensor | None) -> Tensor:
        # A row must be rounded alike in any company, since the gradient of `amax` looks for the value that it gave.
        unit = _ROWS_AT_ONCE if self.weight.is_cpu else self.chunk_rows
        padded = np.resize(rows, -(-len(rows) // unit) * unit)
        if buffer is None or len(buffer) < len(padded):
            buffer = on_huge_pages(self.hidden.new_empty(len(padded), self.classes))
        hidden, logits = self.hidden[selector(padded, self.hidden.device)], buffer[: len(padded)]
        if self._products:
            self._products.multiply(hidden, self.weight.T, self.bias, out=logits)
            return buffer
        classes = _CLASSES_AT_ONCE if can_read(self.weight) else self.classes
        for some_weights, some_logits in zip(self.weight.split(classes), logits.split(classes, 1), strict=True):
            torch.mm(hidden, some_weights.T, out=some_logits)
        if self.bias is not None:
            logits += self.bias
        return buffer

    def hidden_gradient(self, grad: Tensor) -> Tensor:
        """Returns it for the rows whose logits have this gradient."""
        return self._products.multiply(grad, self.weight) if self._products else grad @ self.weight


class _Slice:
    """Works out which rows of each node a few rows of the last one need, and then computes them."""

    def __init__(self, nodes: Sequence[Node], wanted: Index) -> None:
        self.wanted = wanted
        self.rows: dict[Node, Index] = {}
        self._needs: dict[Node, list[Index]] = {}
        requests = {nodes[-1]: [wanted]}
        for node in reversed(nodes):
            if asked := requests.get(node):
                rows = self.rows[node] = _union(asked)
                needs = self._needs[node] = node.needs(rows)
                for each, numbers in zip(node.inputs, needs, strict=True):
                    if len(numbers):
                        requests.setdefault(each.node, []).append(numbers)
        self._readers = Counter({node: len(asked) for node, asked in requests.items()})

    def compute(self, projected: dict[Node, tuple[Index, Tensor]]) -> Tensor:
        values: dict[Node, Tensor] = {}

        def read(node: Node, numbers: Index) -> Tensor | None:
            if not len(numbers):
                return None
            self._readers[node] -= 1
            return _picked(values[node] if self._readers[node] else values.pop(node), self.rows[node], numbers)

        for node, rows in reversed(self.rows.items()):
            if node in projected:
                values[node] = _picked(projected[node][1], projected[node][0], rows)
            else:
                needs = zip(node.inputs, self._needs[node], strict=True)
                values[node] = node.compute(rows, [read(each.node, numbers) for each, numbers in needs])
            for reduction in node.reductions.values():
                reduction.see(rows, values[node])
        return _picked(values[node], rows, self.wanted)


def _union(requests: list[Index]) -> Index:
    first = requests[0]
    if all(are_equal(first, other) for other in requests[1:]) and (first[1:] > first[:-1]).all():
        return first
    return np.unique(np.concatenate(requests))


def _picked(values: Tensor, rows: Index, wanted: Index) -> Tensor:
    if not values.ndim or are_equal(rows, wanted):
        return values
    return values[selector(rows.searchsorted(wanted), values.device)]


class Pass:
    """Goes once through some rows of an expression."""

    def __init__(self, rows: Rows) -> None:
        self._numbers, self._nodes = rows.numbers, ancestors(rows.node)
        self._projections = [node for node in self._nodes if isinstance(node, Projection)]
        self._buffers: dict[Node, Tensor] = {}
        self._chunk_rows = min((each.chunk_rows for each in self._projections), default=SMALLEST_ROWS)
        self._slice_rows = self._chunk_rows // _SLICES
        for projection in self._projections:
            projection.require_unchanged()
            if projection.weight.is_cpu and not isinstance(projection.weight, FakeTensor):
                self._slice_rows = min(
                    max(_CACHED // projection.classes, 2 * torch.get_num_threads()), self._chunk_rows // 2
                )

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields a few positions among the rows, with their values. The next ones may overwrite those."""
        for start, slices, projected in self._chunks():
            for each in slices:
                yield slice(start, start := start + len(each.wanted)), each.compute(projected)

    def chunks(self, like: Projection) -> Iterator[tuple[slice, Tensor]]:
        """Yields the same in chunks, for an expression that has the shape and the dtype of `like`."""
        for start, slices, projected in self._chunks():
            # Results can take the place of their logits, if no later slice reads those.
            count, read = sum(len(each.wanted) for each in slices), [each.rows.get(like, NO_ROWS) for each in slices]
            fits = all(len(rows) == len(each.wanted) for rows, each in zip(read, slices, strict=True))
            fits = fits and are_equal(projected[like][0], np.concatenate(read))
            results = projected[like][1] if fits else like.hidden.new_empty(count, like.classes)
            for each, place in zip(slices, results.split(self._slice_rows), strict=True):
                place.copy_(each.compute(projected))
            yield slice(start, start + count), results

    def _chunks(self) -> Iterator[tuple[int, list[_Slice], dict[Node, tuple[Index, Tensor]]]]:
        for start in range(0, len(self._numbers), self._chunk_rows):
            chunk, size = self._numbers[start : start + self._chunk_rows], self._slice_rows
            slices = [_Slice(self._nodes, chunk[first : first + size]) for first in range(0, len(chunk), size)]
            projected: dict[Node, tuple[Index, Tensor]] = {}
            for node in self._projections:
                if requests := [each.rows[node] for each in slices if node in each.rows]:
                    rows = np.unique(np.concatenate(requests))
                    self._buffers[node] = node.project(rows, self._buffers.get(node))
                    projected[node] = rows, self._buffers[node][: len(rows)]
            yield start, slices, projected


class Reduction:
    """Keeps the small results of a function of each row, from whichever pass happens to compute that row."""

    def __init__(self, function: Callable[[Index, Tensor], Any], length: int, wanted: Index | None = None) -> None:
        self._function, self._length = function, length
        self._is_due = np.full(length, wanted is None)
        if wanted is not None:
            self._is_due[wanted] = True
        self._results: list[Tensor] = []

    @classmethod
    def of(cls, function: Callable[[Tensor], Any], length: int) -> "Reduction":
        return cls(lambda _, values: function(values), length)

    def see(self, rows: Index, values: Tensor) -> None:
        if (is_due := self._is_due[rows]).any():
            results = tensors_in(self._function(due := rows[is_due], _picked(values, rows, due)))
            self._results = self._results or [each.new_zeros(self._length, *each.shape[1:]) for each in results]
            for kept, result in zip(self._results, results, strict=True):
                kept[selector(due, values.device)] = result
            self._is_due[due] = False

    def results(self, rows: Rows) -> list[Tensor]:
        """Returns new tensors with the results of `rows`, whose node must have this among its `reductions`."""
        for _ in Pass(Rows(rows.node, np.unique(rows.numbers[self._is_due[rows.numbers]]))).slices():
            pass
        return [kept[on_device(rows.numbers, kept.device)] for kept in self._results]
