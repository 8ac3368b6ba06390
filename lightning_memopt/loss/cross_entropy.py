"""Computes `F.cross_entropy` and `F.nll_loss` of deferred logits with fewer products than their operators would take.

Ignored tokens are not projected. And the gradient of a sum is known but for one factor, so it is computed in the same
pass as the loss, and used if the backward pass turns out as predicted.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_memopt.loss import expression
from lightning_memopt.loss.backward import call_node
from lightning_memopt.loss.deferred import Deferred, constant
from lightning_memopt.loss.evaluation import Reduction, plainly
from lightning_memopt.loss.expression import Apply, Index, Rows, every_row, selector
from lightning_memopt.loss.projection import Early, Seed, can_be_early, computed_early, projection_at
from lightning_memopt.loss.rowwise import class_dim, rows_of


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    is_normalized: bool = False,
) -> Tensor | None:
    """Returns the loss, or None to leave the call to PyTorch's operators, as for every call that they would refuse."""
    if not isinstance(input, Deferred) or class_dim([input], input.ndim) != (dim := min(input.ndim - 1, 1)):
        return None
    is_autocast = torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64
    if (
        (target.dtype, target.shape, target.device) != (torch.int64, input.shape[:dim] + input.shape[2:], input.device)
        or (size_average, reduce) != (None, None)
        or reduction not in ("mean", "sum", "none")
        or not 0 <= label_smoothing <= 1
        or (weight is not None and (weight.requires_grad or weight.shape != (input.shape[dim],)))
        or (weight is not None and weight.dtype != input.dtype and not is_autocast)
    ):
        return None
    input = input.float() if is_autocast else input
    weight = None if weight is None else weight.to(input.dtype, copy=True)
    loss = _NegativeLogLikelihood(target.flatten().clone(), weight, ignore_index, label_smoothing)
    log_probabilities = input if is_normalized else input.log_softmax(dim)
    result = _Loss.apply(log_probabilities, loss, dim, reduction != "none", torch.is_grad_enabled())
    if reduction == "none":
        return result.view(target.shape)
    return (result / loss.total_weight() if reduction == "mean" else result).to(input.dtype)


def nll_loss(*args: Any, **kwargs: Any) -> Tensor | None:
    return cross_entropy(*args, **kwargs, is_normalized=True)


@dataclass(frozen=True)
class _NegativeLogLikelihood:
    targets: Tensor
    weight: Tensor | None
    ignore_index: int
    smoothing: float

    @cached_property
    def is_counted(self) -> Tensor:
        return self.targets != self.ignore_index

    def counted(self) -> Index:
        """Returns the positions to compute. On a GPU that is all, since finding the others would make the host wait."""
        if expression.can_read(self.targets):
            return self.is_counted.numpy().nonzero()[0]
        return np.arange(len(self.targets))

    def total_weight(self) -> Tensor:
        if self.weight is None:
            return self.is_counted.sum()
        weights = self.weight[self.targets.where(self.is_counted, 0)].where(self.is_counted, 0)
        return weights.sum(dtype=torch.promote_types(weights.dtype, torch.float32))

    def losses(self, positions: Index, rows: Tensor) -> Tensor:
        targets = self.targets[selector(positions, rows.device)]
        losses = F.nll_loss(rows, targets, self.weight, ignore_index=self.ignore_index, reduction="none")
        if not self.smoothing:
            return losses
        uniform = -(rows if self.weight is None else rows * self.weight).mean(1)
        return (1 - self.smoothing) * losses + self.smoothing * uniform.where(targets != self.ignore_index, 0)

    def gradient(self, factors: Tensor, classes: int) -> Apply:
        """Returns the gradient of the losses, weighted by `factors`, with respect to the log-probabilities."""

        def of_rows(factors: Tensor, targets: Tensor) -> Tensor:
            if not self.smoothing:  # in one kernel
                like = factors.expand(-1, classes)
                return torch.ops.aten.nll_loss_backward(
                    factors[:, 0], like, targets[:, 0], self.weight, 0, -1, like[0, 0]
                )
            shares = factors * (-self.smoothing / classes)
            result = shares.expand(-1, classes).contiguous().scatter_add_(1, targets, factors * (self.smoothing - 1))
            return result if self.weight is None else result.mul_(self.weight)

        operands = [each.where(self.is_counted, 0)[:, None] for each in (factors, self.targets)]
        return Apply("nll", of_rows, [constant(each, each.shape, 1) for each in operands], "first")


class _Loss(torch.autograd.Function):
    """Computes the loss of each token, or their sum."""

    @staticmethod
    def forward(ctx: Any, input: Deferred, loss: _NegativeLogLikelihood, dim: int, summed: bool, training: bool) -> Any:
        ctx.loss, ctx.dim, ctx.heads, ctx.kind, ctx.early = loss, dim, input.heads, type(input), []
        ctx.layout = torch.empty(input.shape, dtype=input.dtype, device="meta")
        node, numbers = rows_of(input, input.shape, dim)
        counted = loss.counted()
        losses = torch.zeros(len(numbers), dtype=input.dtype, device=input.device)
        if len(np.unique(numbers)) < len(numbers):  # a row has several targets
            node, numbers = every_row(Apply("repeat", lambda rows: rows, [Rows(node, numbers)]))
        positions = np.zeros(node.length, np.int64)
        positions[numbers] = np.arange(len(numbers))
        reduction = Reduction(lambda rows, values: loss.losses(positions[rows], values), node.length, numbers[counted])
        node.reductions[loss.targets] = reduction
        try:
            with plainly(input.device):
                if training and summed and len(counted) and input.requires_grad:
                    _compute_early(ctx, input.grad_fn, torch.ones_like(losses))
                if len(counted):
                    losses[selector(counted, input.device)] = reduction.results(Rows(node, numbers[counted]))[0]
        finally:
            del node.reductions[loss.targets]
        input.on_chunked()
        return losses.sum(dtype=torch.promote_types(input.dtype, torch.float32)) if summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        early, ctx.early = ctx.early, []
        factors = grad.to(ctx.layout.dtype).expand(ctx.loss.targets.shape)
        with Deferred.without_torch_function():
            if not (torch.is_grad_enabled() and grad.requires_grad):
                return _gradient(ctx, factors, grad, early), None, None, None, None
            per_token = factors.view(ctx.layout.select(ctx.dim, 0).shape).unsqueeze(ctx.dim)
            with torch.no_grad():
                unit = _gradient(ctx, torch.ones_like(factors), 1, [])
        return unit * per_token, None, None, None, None


def _gradient(ctx: Any, factors: Tensor, factor: Tensor | float, early: list[Early]) -> Tensor:
    seed = Seed(ctx.loss.gradient(factors, ctx.layout.shape[ctx.dim]), factor, early)
    seed.heads = ctx.heads
    return ctx.kind.of(ctx.layout, factors.device, ctx.dim, every_row(seed))


def _compute_early(ctx: Any, node: Any, ones: Tensor) -> None:
    """Predicts the gradient of the logits by calling autograd's nodes, which only extends an expression."""
    chain = []
    while not (projection := projection_at(node)):
        following = [each for each, _ in node.next_functions if each is not None]
        if len(following) != 1:
            return
        chain.append(node)
        node = following[0]
    if not can_be_early(node) or hasattr(node, "is_predicted"):
        return
    node.is_predicted, gradient = True, _gradient(ctx, ones, 1, [])
    try:
        for step in chain:
            if not isinstance(step, BackwardCFunction):  # that may have side effects, and is taken to do nothing
                gradient = call_node(step, gradient)
    except (RuntimeError, TypeError):  # such as a node with several results
        return
    last, size = gradient.ndim - 1, projection.length * projection.classes
    if class_dim([gradient], gradient.ndim) == last and gradient.numel() == size:
        ctx.early.append(computed_early(node, rows_of(gradient, gradient.shape, last)))
