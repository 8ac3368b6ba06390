"""Defines the autograd node of a vocabulary projection, which takes its gradients from a deferred one in chunks."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._compat.libc import on_huge_pages
from lightning_memopt.loss.deferred import Deferred
from lightning_memopt.loss.evaluation import Pass, Projection, plainly
from lightning_memopt.loss.expression import Node, Rows, ancestors, can_read, every_row, nonzero_positions, selector
from lightning_memopt.loss.head import Head
from lightning_memopt.loss.rowwise import class_dim, rows_of

Gradients = list[Tensor | None]  # of the hidden states, the weight and the bias


class Seed(Node):
    """Passes on the gradient of a summed loss, which is `factor` times that of a prediction."""

    def __init__(self, gradient: Node, factor: Tensor | float, early: list["Early"]) -> None:
        super().__init__("seed", gradient.length, [every_row(gradient)])
        self.factor, self.early = factor, early

    def compute(self, rows: Any, inputs: list[Any]) -> Tensor:
        return inputs[0]

    def nonzero(self, inputs: list[Any]) -> Any:
        return inputs[0]


class Early(NamedTuple):
    """Holds a projection's gradients that were computed with the loss, and what they assume."""

    form: list[Any]  # of their expression
    weight: Tensor | None  # that the backward pass must find, unless nothing can write to it
    gradients: Gradients

    def holds_for(self, gradient: Rows, weight: Tensor) -> bool:
        is_unchanged = self.weight is None or not can_read(weight) or torch.equal(self.weight, weight)
        return is_unchanged and self.form == form_of(gradient)


def form_of(rows: Rows) -> list[Any]:
    """Returns what two expressions have in common if the same operators made them, on the same rows."""
    picks = [rows, *(each for node in ancestors(rows.node) for each in node.inputs)]
    return [(each.node.signature, hash(each.numbers.tobytes())) for each in picks]


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head | None, kind: type[Deferred]) -> Tensor:
    """Applies `F.linear`, and returns a `kind`, or without a `head` a plain tensor with the same autograd graph."""
    rows, shape = hidden.reshape(-1, hidden.shape[-1]), (*hidden.shape[:-1], weight.shape[0])
    shard = head and head.shard_of(weight)
    weight = shard.part() if shard else weight
    arguments: list[Any] = [rows, weight, bias]
    if torch.is_autocast_enabled(hidden.device.type) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        arguments = [None if tensor is None else tensor.to(dtype) for tensor in arguments]
    # The logits need the values of this moment. Only a copy keeps them: no hook sees a write through NumPy or by an
    # extension. Autocast has made one. So does gathering the weight, after which any rank can compute any logit alone.
    arguments[0] = rows.clone() if arguments[0] is rows else arguments[0]
    is_copy, node = bool(shard) or arguments[1] is not weight, None
    if head:
        copy = shard.joined if shard else Tensor.detach if is_copy else head.copy
        own_bias = None if bias is None else arguments[2].detach().clone()
        node = Projection(arguments[0].detach(), copy(arguments[1].detach()), own_bias, head)
    arguments[1] = arguments[1].view_as(weight)  # `F.linear` saves a view too, which `weight.data = ...` leaves alone
    return _Linear.apply(*arguments, node, is_copy, shard and shard.rows, kind, shape)


def projection_at(node: Any) -> Projection | None:
    """Returns the projection whose autograd node this is, if it is one."""
    return node.projection() if hasattr(node, "projection") else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, node: Any, is_copy: bool, own: Any, kind: Any, shape: Any
    ) -> Tensor:
        """`weight` may be only this rank's `own` rows of the node's."""
        ctx.save_for_backward(hidden, node.weight if own else weight)
        ctx.head, ctx.is_copy, ctx.own = node and node.head, is_copy, own or slice(None)
        if node is None:
            return F.linear(hidden, weight, bias).view(shape).detach()  # a view could not be written to
        ctx.projection = weakref.ref(node)  # a kept loss must not keep the weight
        layout = torch.empty(shape, dtype=hidden.dtype, device="meta")
        return kind.of(layout, hidden.device, len(shape) - 1, every_row(node))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[:3]
        with Deferred.without_torch_function():
            if ctx.head and class_dim([grad], grad.ndim) == grad.ndim - 1 and not torch.is_grad_enabled():
                return *_in_chunks(ctx, rows_of(grad, grad.shape, grad.ndim - 1), needed), *[None] * 5
            if ctx.head and isinstance(grad, Deferred) and torch.is_grad_enabled():
                grad.compute("a second derivative needed them")
            elif ctx.head and not isinstance(grad, Deferred):
                ctx.head.on_read("autograd computed their gradient in full")
        hidden, weight = ctx.saved_tensors
        grad = grad.reshape(len(hidden), len(weight))
        return (
            grad @ weight if needed[0] else None,
            grad[:, ctx.own].T @ hidden if needed[1] else None,
            grad.sum(0) if needed[2] else None,
            *[None] * 5,
        )


def _in_chunks(ctx: Any, gradient: Rows, needed: Sequence[bool]) -> Gradients:
    hidden, weight = ctx.saved_tensors
    for seed in ancestors(gradient.node):
        if isinstance(seed, Seed) and seed.early:
            early = seed.early.pop()
            if early.holds_for(gradient, weight):
                return [None if each is None else each.mul_(seed.factor) for each in early.gradients]
            ctx.head.is_predictable = False
            del early
    # It is gone if the gradient does not depend on the logits.
    projection = projection_at(ctx) or Projection(hidden.detach(), weight.detach(), None, ctx.head)
    return _gradients_of(projection, weight.detach(), gradient, needed, ctx.own)


def can_be_early(node: Any) -> bool:
    """Returns whether the gradients of a projection's autograd node can be computed with the loss.

    Autograd multiplies by the weight as it is in the backward pass, even after a write through `.data`. To learn
    whether there has been one, the host would have to wait for a GPU.
    """
    projection = node.projection()
    can_be_checked = not (_depends_on_later_weight(node) and projection.head.device.is_asynchronous)
    # In float16 the missing factor is the loss scale, which has to come first.
    return can_be_checked and projection.head.is_predictable and projection.weight.dtype != torch.float16


def computed_early(node: Any, gradient: Rows) -> Early:
    projection = node.projection()
    gradients = _gradients_of(projection, projection.weight, gradient, node.needs_input_grad[:3], node.own)
    return Early(form_of(gradient), projection.weight if _depends_on_later_weight(node) else None, gradients)


def _depends_on_later_weight(node: Any) -> bool:
    return node.needs_input_grad[0] and not node.is_copy


def _gradients_of(
    projection: Projection, weight: Tensor, gradient: Rows, needed: Sequence[bool], own: slice
) -> Gradients:
    """Returns the gradients of a projection's arguments, given each token's. The weight's is of its `own` rows."""
    hidden, dtype = projection.hidden, torch.promote_types(weight.dtype, torch.float32)
    with plainly(hidden.device):
        gradients = [
            on_huge_pages(torch.empty_like(tensor, dtype=dtype), projection.head.make_room).zero_() if wanted else None
            for tensor, wanted in zip((hidden, weight[own], weight[:, 0]), needed, strict=True)
        ]
        hidden_grad, weight_grad, bias_grad = gradients
        is_in_place = projection.head.device.is_asynchronous and weight.dtype == dtype  # which spares a kernel
        tokens = nonzero_positions(gradient)
        for positions, grad in Pass(Rows(gradient.node, gradient.numbers[tokens])).chunks(projection):
            rows = selector(tokens[positions], hidden.device)
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=dtype)
            if hidden_grad is not None and is_in_place and isinstance(rows, slice):
                torch.mm(grad, weight, out=hidden_grad[rows])
            elif hidden_grad is not None:
                values = projection.hidden_gradient(grad, weight)
                hidden_grad[rows] = values if isinstance(rows, slice) else values.to(dtype)
            if weight_grad is not None and weight.dtype == dtype:
                weight_grad.addmm_(grad[:, own].T, hidden[rows])
            elif weight_grad is not None:
                weight_grad += grad[:, own].T @ hidden[rows]
            del grad  # before the next chunk is computed
    return gradients
