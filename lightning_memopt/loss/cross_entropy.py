"""The cross-entropy of a projection and its gradients, a few rows of logits at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._native import on_huge_pages

SMALLEST_ROWS = 64
_SMALLEST_PIECE = 1 << 19  # elements
_CLASSES_AT_ONCE = 2048  # on a CPU the product is faster while this part of the weight stays in the cache


def piece_rows(vocabulary: int, width: int) -> int:
    """A third of the weight's size. Each piece reads the whole weight, so smaller ones would be bound by memory."""
    return SMALLEST_ROWS * -(-max(width // 3, _SMALLEST_PIECE // vocabulary, 1) // SMALLEST_ROWS)


class Projection(NamedTuple):
    """The arguments of `F.linear`, with a row of `hidden` per token; or their gradients."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class CrossEntropy:
    """Of the logits `F.linear(*projection)[rows] * scale + offset`. It leaves out those with an ignored target.

    Finding those would make the host wait for a GPU. There they stay, and `is_counted` masks them.
    """

    rows: Tensor
    targets: Tensor
    scale: float
    offset: Tensor | None
    class_weights: Tensor | None
    smoothing: float
    dtype: torch.dtype  # of the softmax
    piece_rows: int
    is_counted: Tensor | None = None

    def losses(self, projection: Projection) -> Tensor:
        losses = self._empty_losses()
        for part, logits in self._pieces(projection):
            losses[part] = self._losses_leaving_softmax(logits, self.targets[part])
        return self.masked(losses)

    def masked(self, values: Tensor) -> Tensor:
        return values if self.is_counted is None else values.where(self.is_counted, 0)

    def losses_and_gradients(
        self, projection: Projection, needed: Sequence[bool], factors: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The gradients are those of the losses' sum, each times its factor. They lack the factor `scale`."""
        hidden, weight, _ = projection
        losses = self._empty_losses()
        if self.is_counted is not None:
            factors = self.masked(torch.ones_like(losses) if factors is None else factors)
        gradients = [
            on_huge_pages(torch.empty_like(tensor, dtype=self.dtype)).zero_() if tensor is not None and wanted else None
            for tensor, wanted in zip(projection, needed, strict=True)
        ]
        hidden_grad, weight_grad, bias_grad = gradients
        for part, logits in self._pieces(projection):
            losses[part] = self._losses_leaving_softmax(logits, self.targets[part])
            grad = self._gradient(logits, self.targets[part], None if factors is None else factors[part])
            if bias_grad is not None:
                bias_grad += grad.sum(0)
            grad = grad.to(weight.dtype)
            if hidden_grad is not None:
                hidden_grad.index_copy_(0, self.rows[part], (grad @ weight).to(self.dtype))
            if weight_grad is not None and weight.dtype == self.dtype:
                weight_grad.addmm_(grad.T, hidden[self.rows[part]])
            elif weight_grad is not None:
                weight_grad += grad.T @ hidden[self.rows[part]]
        return self.masked(losses), gradients

    def logits_gradient(self, projection: Projection, factors: Tensor) -> Tensor:
        """All rows at once, and differentiable."""
        logits = self._adjusted(F.linear(projection.hidden[self.rows], *projection[1:]))
        return self._gradient(logits.softmax(1).clone(), self.targets, self.masked(factors))

    def _empty_losses(self) -> Tensor:
        return torch.empty_like(self.rows, dtype=self.dtype)

    def _pieces(self, projection: Projection) -> Iterator[tuple[slice, Tensor]]:
        hidden, weight, bias = projection
        size = self.piece_rows
        classes = _CLASSES_AT_ONCE if weight.is_cpu else len(weight)
        buffer = on_huge_pages(hidden.new_empty(min(size, len(self.rows)), len(weight)))
        for start in range(0, len(self.rows), size):
            part = slice(start, start + size)
            rows = hidden[self.rows[part]]
            logits = buffer[: len(rows)]
            for some_weights, some_logits in zip(weight.split(classes), logits.split(classes, 1), strict=True):
                torch.mm(rows, some_weights.T, out=some_logits)
            yield part, self._adjusted(logits if bias is None else logits.add_(bias))

    def _adjusted(self, logits: Tensor) -> Tensor:
        logits = logits.to(self.dtype)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits if self.offset is None else logits.add_(self.offset)

    def _shares(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """How much the target counts in each row's loss, and how much each class does through smoothing."""
        weights = logits.new_ones(logits.shape[1]) if self.class_weights is None else self.class_weights.to(self.dtype)
        return (1 - self.smoothing) * weights[targets], weights * (self.smoothing / len(weights))

    def _losses_leaving_softmax(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Overwrites `logits` with their softmax."""
        of_target, of_class = self._shares(logits, targets)
        top = logits.amax(1)
        losses = of_target * (top - logits.gather(1, targets[:, None])[:, 0])
        if self.smoothing:
            losses += of_class.sum() * top - logits @ of_class
        # The largest probability gives the log of the normalizer without a second exponential.
        return losses - (of_target + of_class.sum()) * torch.softmax(logits, 1, out=logits).amax(1).log()

    def _gradient(self, softmax: Tensor, targets: Tensor, factors: Tensor | None) -> Tensor:
        """Overwrites `softmax` with the gradient of the losses with respect to the logits."""
        of_target, of_class = self._shares(softmax, targets)
        if self.class_weights is not None:
            softmax.mul_((of_target + of_class.sum())[:, None])
        if self.smoothing:
            softmax.sub_(of_class)
        softmax.scatter_add_(1, targets[:, None], -of_target[:, None])
        return softmax if factors is None else softmax.mul_(factors[:, None])
