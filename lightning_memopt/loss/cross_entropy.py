"""Computes the cross-entropy of a projection and its gradients, one chunk of logits at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._native import on_huge_pages

SMALLEST_ROWS = 64
_SMALLEST_CHUNK = 1 << 19  # elements
_CLASSES_AT_ONCE = 2048  # on a CPU the product is faster while this slice of the weight stays in the cache


def piece_rows(vocabulary: int, width: int) -> int:
    """Returns the rows in a chunk of logits, for a chunk a third of the weight's size.

    Each chunk reads the full weight, so smaller ones would be bound by memory bandwidth.
    """
    return SMALLEST_ROWS * -(-max(width // 3, _SMALLEST_CHUNK // vocabulary, 1) // SMALLEST_ROWS)


class Projection(NamedTuple):
    """Holds the arguments of `F.linear`, with a row of `hidden` per token, or their gradients."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class CrossEntropy:
    """Computes the cross-entropy of the logits `F.linear(*projection)[rows] * scale + offset`.

    `rows` leaves out ignored targets. On a GPU, finding those would make the host wait, so there they stay and
    `is_counted` masks them.
    """

    rows: Tensor
    targets: Tensor
    scale: float
    offset: Tensor | None
    class_weights: Tensor | None
    smoothing: float
    dtype: torch.dtype  # of the softmax
    chunk_rows: int
    is_counted: Tensor | None = None

    def losses(self, projection: Projection) -> Tensor:
        losses = self._empty_losses()
        for chunk, logits in self._chunks(projection):
            losses[chunk] = self._losses_leaving_softmax(logits, self.targets[chunk])
        return self.masked(losses)

    def masked(self, values: Tensor) -> Tensor:
        return values if self.is_counted is None else values.where(self.is_counted, 0)

    def losses_and_gradients(
        self, projection: Projection, needed: Sequence[bool], factors: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns the losses, and the gradients of their sum weighted by `factors`, not yet multiplied by `scale`."""
        hidden, weight, _ = projection
        losses = self._empty_losses()
        if self.is_counted is not None:
            factors = self.masked(torch.ones_like(losses) if factors is None else factors)
        gradients = [
            on_huge_pages(torch.empty_like(tensor, dtype=self.dtype)).zero_() if tensor is not None and wanted else None
            for tensor, wanted in zip(projection, needed, strict=True)
        ]
        hidden_grad, weight_grad, bias_grad = gradients
        for chunk, logits in self._chunks(projection):
            losses[chunk] = self._losses_leaving_softmax(logits, self.targets[chunk])
            grad = self._gradient(logits, self.targets[chunk], None if factors is None else factors[chunk])
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(weight.dtype)
            if hidden_grad is not None:
                hidden_grad.index_copy_(0, self.rows[chunk], (grad @ weight).to(self.dtype))
            if weight_grad is not None and weight.dtype == self.dtype:
                weight_grad.addmm_(grad.T, hidden[self.rows[chunk]])
            elif weight_grad is not None:
                weight_grad += grad.T @ hidden[self.rows[chunk]]
        return self.masked(losses), gradients

    def logits_gradient(self, projection: Projection, factors: Tensor) -> Tensor:
        """Returns the gradient with respect to the logits, for all rows at once and differentiably."""
        logits = self._adjusted(F.linear(projection.hidden[self.rows], *projection[1:]))
        return self._gradient(logits.softmax(1).clone(), self.targets, self.masked(factors))

    def _empty_losses(self) -> Tensor:
        return torch.empty_like(self.rows, dtype=self.dtype)

    def _chunks(self, projection: Projection) -> Iterator[tuple[slice, Tensor]]:
        hidden, weight, bias = projection
        size = self.chunk_rows
        classes = _CLASSES_AT_ONCE if weight.is_cpu else len(weight)
        buffer = on_huge_pages(hidden.new_empty(min(size, len(self.rows)), len(weight)))
        for start in range(0, len(self.rows), size):
            chunk = slice(start, start + size)
            rows = hidden[self.rows[chunk]]
            logits = buffer[: len(rows)]
            for some_weights, some_logits in zip(weight.split(classes), logits.split(classes, 1), strict=True):
                torch.mm(rows, some_weights.T, out=some_logits)
            yield chunk, self._adjusted(logits if bias is None else logits.add_(bias))

    def _adjusted(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.dtype)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits if self.offset is None else logits.add_(self.offset)

    def _label_weights(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weight of the target in each row's loss, and that of each class under label smoothing."""
        weights = logits.new_ones(logits.shape[1]) if self.class_weights is None else self.class_weights.to(self.dtype)
        return (1 - self.smoothing) * weights[targets], weights * (self.smoothing / len(weights))

    def _losses_leaving_softmax(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Overwrites `logits` with their softmax."""
        of_target, of_class = self._label_weights(logits, targets)
        top = logits.amax(1)
        losses = of_target * (top - logits.gather(1, targets[:, None])[:, 0])
        if self.smoothing:
            losses += of_class.sum() * top - logits @ of_class
        # The largest probability gives the log of the normalizer without a second exponential.
        return losses - (of_target + of_class.sum()) * torch.softmax(logits, 1, out=logits).amax(1).log()

    def _gradient(self, softmax: Tensor, targets: Tensor, factors: Tensor | None) -> Tensor:
        """Overwrites `softmax` with the gradient of the losses with respect to the logits."""
        of_target, of_class = self._label_weights(softmax, targets)
        if self.class_weights is not None:
            softmax.mul_((of_target + of_class.sum())[:, None])
        if self.smoothing:
            softmax.sub_(of_class)
        softmax.scatter_add_(1, targets[:, None], -of_target[:, None])
        return softmax if factors is None else softmax.mul_(factors[:, None])
