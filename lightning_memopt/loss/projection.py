"""Defines the autograd node of a vocabulary projection, which takes its gradients from a deferred one in chunks."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._native import on_huge_pages
from lightning_memopt.loss.deferred import Deferred
from lightning_memopt.loss.evaluation import Pass, Projection, plainly
from lightning_memopt.loss.expression import Node, Rows, ancestors, every_row, nonzero_positions, selector
from lightning_memopt.loss.rowwise import class_dim, rows_of

if TYPE_CHECKING:
    from lightning_memopt.loss.head import Head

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
    """Holds a projection's gradients that were computed with the loss, and the form of their expression."""

    form: list[Any]
    gradients: Gradients


def form_of(rows: Rows) -> list[Any]:
    """Returns what two expressions have in common if the same operators made them, on the same rows."""
    picks = [rows, *(each for node in ancestors(rows.node) for each in node.inputs)]
    return [(each.node.signature, hash(each.numbers.tobytes())) for each in picks]


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, head: "Head | None", kind: type[Deferred]) -> Tensor:
    """Applies `F.linear`, and returns a `kind`, or without a `head` a plain tensor with the same autograd graph."""
    rows = hidden.reshape(-1, hidden.shape[-1]).clone()  # the caller may write to `hidden`
    arguments: list[Any] = [rows, weight, bias]
    if torch.is_autocast_enabled(hidden.device.type) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        arguments = [None if tensor is None else tensor.to(dtype) for tensor in arguments]
    is_saved = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in arguments)
    node = head and Projection(arguments[0], arguments[1], arguments[2], head, is_saved=is_saved)
    return _Linear.apply(*arguments, node, kind, (*hidden.shape[:-1], len(weight)))


def projection_at(node: Any) -> Projection | None:
    """Returns the projection whose autograd node this is, if it is one."""
    return node.projection() if hasattr(node, "projection") else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, node: Any, kind: Any, shape: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.head = node and node.head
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
                return *_in_chunks(ctx, rows_of(grad, grad.shape, grad.ndim - 1), needed), None, None, None
            if ctx.head and isinstance(grad, Deferred) and torch.is_grad_enabled():
                grad.compute("a second derivative needed them")
            elif ctx.head and not isinstance(grad, Deferred):
                ctx.head.on_read("autograd computed their gradient in full")
        hidden, weight = ctx.saved_tensors
        grad = grad.reshape(len(hidden), len(weight))
        return (
            grad @ weight if needed[0] else None,
            grad.T @ hidden if needed[1] else None,
            grad.sum(0) if needed[2] else None,
            *[None] * 3,
        )


def _in_chunks(ctx: Any, gradient: Rows, needed: Sequence[bool]) -> Gradients:
    if projection := projection_at(ctx):
        del projection.weight  # ZeRO-3 is about to gather another copy
    hidden, weight = ctx.saved_tensors
    if projection:
        projection.use_weight(weight)
    else:  # the gradient does not depend on the logits
        projection = Projection(hidden, weight, None, ctx.head, is_saved=True)
    for seed in ancestors(gradient.node):
        if isinstance(seed, Seed) and seed.early:
            early = seed.early.pop()
            if early.form == form_of(gradient):
                return [None if each is None else each.mul_(seed.factor) for each in early.gradients]
            ctx.head.is_predictable = False
            del early
    return gradients_of(projection, gradient, needed)


def gradients_of(projection: Projection, gradient: Rows, needed: Sequence[bool]) -> Gradients:
    """Returns the gradients of a projection's arguments, given that of each of its rows."""
    hidden, weight = projection.hidden, projection.weight
    dtype = torch.promote_types(weight.dtype, torch.float32)
    with plainly(hidden.device):
        gradients = [
            on_huge_pages(torch.empty_like(tensor, dtype=dtype)).zero_() if wanted else None
            for tensor, wanted in zip((hidden, weight, weight[:, 0]), needed, strict=True)
        ]
        hidden_grad, weight_grad, bias_grad = gradients
        tokens = nonzero_positions(gradient)
        for positions, grad in Pass(Rows(gradient.node, gradient.numbers[tokens])).chunks(projection):
            rows = selector(tokens[positions], hidden.device)
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=dtype)
            if hidden_grad is not None:
                hidden_grad[rows] = projection.hidden_gradient(grad).to(dtype)
            if weight_grad is not None and weight.dtype == dtype:
                weight_grad.addmm_(grad.T, hidden[rows])
            elif weight_grad is not None:
                weight_grad += grad.T @ hidden[rows]
    return gradients
