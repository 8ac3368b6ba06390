"""Computes an expression a chunk of rows at a time.

On a CPU a product is fast on a few hundred rows, and all that follows it on so few that they stay in the cache. So each
chunk is projected at once, and then goes through the rest of the expression in slices. On a GPU the host pays for each
kernel, so chunks are large and are not sliced.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._compat.libc import on_huge_pages
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.loss.expression import (
    NO_ROWS,
    Index,
    Node,
    Rows,
    ancestors,
    are_equal,
    can_read,
    on_device,
    selector,
)
from lightning_memopt.loss.head import SMALLEST_ROWS, Head, rounded_up

_CACHED = 1 << 18  # elements
_SLICES = 8  # of a chunk, at least
_CLASSES_AT_ONCE = 2048  # on a CPU the product is faster while this slice of the weight stays in the cache
_ROWS_AT_ONCE = 16  # a product of fewer rows takes as long, and is rounded differently
_MOST_PRODUCTS = 16  # of the full size, before the logits are computed once and kept


@contextmanager
def plainly(device: torch.device) -> Iterator[None]:
    """Autocast and autograd saw each operator when it was recorded, and must not see it again."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class Projection(Node):
    """Stands for `F.linear(hidden, weight, bias)`. Nothing may write to those tensors."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> None:
        super().__init__("projection", len(hidden), heads=[head])
        self.hidden, self.weight, self.bias, self.head = hidden, weight, bias, head
        self.classes, self.chunk_rows = len(weight), head.chunk_rows(weight.shape)
        # A row must be rounded alike in any company, since the gradient of `amax` looks for the value that it gave.
        self._unit = _ROWS_AT_ONCE
        if head.device.is_asynchronous:  # cuBLAS picks a kernel by the shape, so all chunks get one, and waste little
            even = -(-self.length // -(-self.length // self.chunk_rows))
            # Even chunks can be larger for fewer tokens, and then pass a budget that was planned for more.
            rows = min(self.length, self.chunk_rows) if head.is_planned else even
            self._unit = self.chunk_rows = rounded_up(rows, _ROWS_AT_ONCE)
        suits_runtime = head.matmul and weight.is_contiguous() and head.matmul.takes(self.chunk_rows, weight, hidden)
        self._matmul = head.matmul if suits_runtime else None
        self._rows_computed = 0
        self._full: Tensor | None = None

    def compute(self, rows: Index, inputs: list[Any]) -> Tensor:
        return self.project(rows, None)[: len(rows)]

    def project(self, rows: Index, buffer: Tensor | None) -> Tensor:
        """Returns a tensor that begins with these rows of the logits: `buffer`, if that is large enough."""
        if self._full is None and self._rows_computed > _MOST_PRODUCTS * self.length:
            self._full = self._product(np.arange(self.length), None)
            self.head.on_read("the step used them too many times")
        if self._full is not None:
            return self._full[on_device(rows, self.hidden.device)]
        self._rows_computed += max(len(rows), self._unit)
        self.head.chunks += 1
        return self._product(rows, buffer)

    def _product(self, rows: Index, buffer: Tensor | None) -> Tensor:
        padded = np.resize(rows, rounded_up(len(rows), self._unit))
        hidden = self.hidden[selector(padded, self.hidden.device)]
        if self.head.device.is_asynchronous:
            products = [F.linear(each, self.weight, self.bias) for each in hidden.split(self._unit)]
            return products[0] if len(products) == 1 else torch.cat(products)
        if buffer is None or len(buffer) < len(padded):
            buffer = on_huge_pages(self.hidden.new_empty(len(padded), self.classes), self.head.make_room)
        logits = buffer[: len(padded)]
        if self._matmul:
            self._matmul.multiply(hidden, self.weight.T, self.bias, out=logits)
            return buffer
        classes = _CLASSES_AT_ONCE if can_read(self.weight) else self.classes
        for some_weights, some_logits in zip(self.weight.split(classes), logits.split(classes, 1), strict=True):
            torch.mm(hidden, some_weights.T, out=some_logits)
        if self.bias is not None:
            logits += self.bias
        return buffer

    def hidden_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Returns it for the rows whose logits have this gradient."""
        return self._matmul.multiply(grad, weight) if self._matmul else grad @ weight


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
        sizes = [each.chunk_rows for each in self._projections] or [
            head.chunk_rows(head.shape) for head in rows.node.heads
        ]
        self._chunk_rows = min(sizes, default=SMALLEST_ROWS)
        self._slice_rows = max(self._chunk_rows // _SLICES, 1)
        self._is_sliced = not any(head.device.is_asynchronous for head in rows.node.heads)
        self._buffers: dict[Node, Tensor] = {}
        for projection in self._projections:
            if can_read(projection.weight):
                cached = max(_CACHED // projection.classes, 2 * torch.get_num_threads())
                self._slice_rows = min(cached, max(self._chunk_rows // 2, 1))

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields a few positions among the rows, with their values. The next ones may overwrite those."""
        return self._in_slices() if self._is_sliced else self._unsliced()

    def chunks(self, like: Projection) -> Iterator[tuple[slice, Tensor]]:
        """Yields the same in chunks, for an expression that has the shape and the dtype of `like`."""
        return self._in_chunks(like) if self._is_sliced else self._unsliced()

    def _unsliced(self) -> Iterator[tuple[slice, Tensor]]:
        start, size = 0, self._chunk_rows
        while start < len(self._numbers):
            chunk = _Slice(self._nodes, self._numbers[start : start + size])
            # A row may read its neighbours too, and one row over a chunk would take a second product.
            needed = max(map(len, chunk.rows.values()))
            if needed > self._chunk_rows and len(chunk.wanted) > 1:
                size = max(len(chunk.wanted) * self._chunk_rows // needed, 1)
            else:
                yield slice(start, start := start + len(chunk.wanted)), chunk.compute({})

    def _in_slices(self) -> Iterator[tuple[slice, Tensor]]:
        for start, slices, projected in self._chunks():
            for each in slices:
                yield slice(start, start := start + len(each.wanted)), each.compute(projected)

    def _in_chunks(self, like: Projection) -> Iterator[tuple[slice, Tensor]]:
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
        deque(Pass(Rows(rows.node, np.unique(rows.numbers[self._is_due[rows.numbers]]))).slices(), maxlen=0)
        return [kept[on_device(rows.numbers, kept.device)] for kept in self._results]
