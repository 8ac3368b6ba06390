"""Defers the logits of a projection, and their gradient.

The autograd graph is the ordinary one: a projection, views and casts, a cross-entropy. So every hook on the way fires,
and a second use of the logits adds its gradient. But neither the logits nor their gradient have values. If the gradient
gets back to the projection unread, the projection takes its own gradients from the loss, which works in chunks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._compat.torch import FakeTensor, OpOverload, named_argument, tensors_in, version_of
from lightning_memopt._saved_tensors import is_within_checkpoint
from lightning_memopt.errors import MemOptError
from lightning_memopt.loss.cross_entropy import CrossEntropy, Projection
from lightning_memopt.loss.deferred import RESHAPES, VIEWS, Deferred, Family, factor_of

aten = torch.ops.aten

_CHOOSING = {aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.topk.default}


class Listener(Protocol):
    def chunk_rows(self, weight: Tensor) -> int:
        """Returns how many rows of logits may exist at once."""

    def on_read(self, reason: str) -> None:
        """Is called when the logits or their gradient had to be computed in full."""

    def on_loss(self) -> None:
        """Is called when a loss was computed in chunks."""

    def on_gradient(self, family: Family) -> None:
        """Is called when a gradient was deferred. What is left of it after the backward pass must be computed."""


class _Source:
    """Records one call of a vocabulary projection."""

    def __init__(self, projection: Projection, listener: Listener) -> None:
        self.projection, self.listener = projection, listener
        self.needs_gradient = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in projection
        ]


@dataclass(frozen=True)
class _Rows:
    """Describes logits as `F.linear(*values)[index] * scale + offset`. `index` has stride 0 along the classes."""

    source: _Source
    values: Projection  # detached: under ZeRO-3 the parameter itself is emptied once the head returns
    versions: list[int]
    index: Tensor
    scale: float = 1
    offset: Tensor | None = None

    @property
    def class_dim(self) -> int | None:
        dims = zip(self.index.shape, self.index.stride(), strict=True)
        return next((dim for dim, layout in enumerate(dims) if layout == (len(self.values.weight), 0)), None)

    def unchanged(self) -> Projection:
        if _versions(self.values) != self.versions:
            raise MemOptError(
                "The weight of a vocabulary projection was changed in place before its logits were used, and "
                "chunked_loss=True had put off computing them. Set chunked_loss=False."
            )
        return self.values


def _versions(projection: Projection) -> list[int]:
    return [version_of(tensor) for tensor in projection if tensor is not None]


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


class Logits(Deferred):
    meaning: _Rows

    def can_follow(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if operator is aten.add.Tensor:  # a constant for each class, as BART adds
            other = args[0]
            is_plain = type(other) in (Tensor, FakeTensor)
            is_vector = is_plain and other.ndim > 0 and other.numel() == other.shape[-1] == self.shape[-1]
            return is_vector and not kwargs and not other.requires_grad and other.ndim <= self.ndim
        return super().can_follow(operator, args, kwargs)

    def follow(self, operator: OpOverload, args: Sequence[Any], result: Tensor) -> _Rows | None:
        rows = self.meaning
        if result.element_size() < self.element_size():  # the rounding would be part of the result
            return None
        if operator in VIEWS:
            rows = replace(rows, index=operator(rows.index, *args))
            return None if rows.class_dim is None else rows
        if (factor := factor_of(operator, args)) is not None:
            return replace(
                rows, scale=rows.scale * factor, offset=None if rows.offset is None else rows.offset * factor
            )
        if operator in RESHAPES or operator is aten.add.Tensor:
            if rows.class_dim != self.ndim - 1 or result.shape[-1] != self.shape[-1]:
                return None
            if operator in RESHAPES:
                return replace(rows, index=rows.index[..., 0].reshape(*result.shape[:-1], 1).expand(result.shape))
            return replace(rows, offset=args[0].flatten() + (0 if rows.offset is None else rows.offset))
        return rows

    def reduced(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Computes the likeliest classes, as for an accuracy, a chunk of rows at a time."""
        rows, dim = self.meaning, named_argument(operator, "dim", [self, *args], kwargs)
        if (
            operator not in _CHOOSING
            or dim is None
            or dim % self.ndim != rows.class_dim
            or self.ndim < 2
            or not self.numel()
        ):
            return None
        hidden, weight, bias = rows.unchanged()
        index, results = rows.index.select(dim, 0), []
        for chunk in index.flatten().split(rows.source.listener.chunk_rows(weight)):
            with _without_autocast(self):
                logits = F.linear(hidden[chunk], weight, bias).to(self.dtype)
            logits = logits if rows.scale == 1 else logits.mul_(rows.scale)
            logits = logits if rows.offset is None else logits.add_(rows.offset)
            # With the classes where the operator looks for them.
            logits = logits.view(len(chunk), *[1] * (self.ndim - 2), -1).movedim(-1, dim)
            results.append(tensors_in(operator(logits, *args, **kwargs)))

        def joined(parts: Sequence[Tensor]) -> Tensor:
            if parts[0].ndim < self.ndim:
                return torch.cat([part.flatten() for part in parts]).view(index.shape)
            flat = torch.cat([part.movedim(dim, -1).flatten(0, -2) for part in parts])
            return flat.view(*index.shape, -1).movedim(-1, dim).contiguous()

        outputs = tuple(map(joined, zip(*results, strict=True)))
        return outputs if len(outputs) > 1 else outputs[0]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is F.cross_entropy:
            with cls.without_torch_function():
                if (loss := _cross_entropy(*args, **kwargs or {})) is not None:
                    return loss
        return super().__torch_function__(function, types, args, kwargs)


@dataclass(frozen=True)
class _FromLoss:
    """Describes `scale` times the gradient of one loss. `finish` turns that into the projection's gradients."""

    source: _Source
    finish: Callable[[float], list[Tensor | None]]
    scale: float = 1


class _Gradient(Deferred):
    """Defers the gradient of logits. It passes the reverse of each view, so only a scaling changes its meaning."""

    meaning: _FromLoss

    def can_follow(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        pads = operator in (aten.slice_backward.default, aten.select_backward.default)
        return pads or super().can_follow(operator, args, kwargs)

    def follow(self, operator: OpOverload, args: Sequence[Any], result: Tensor) -> _FromLoss:
        return replace(self.meaning, scale=self.meaning.scale * (factor_of(operator, args) or 1))


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, listener: Listener | None) -> Tensor:
    """Applies `F.linear`, and returns `Logits`, or without a `listener` a plain tensor with the same autograd graph."""
    arguments = [hidden.reshape(-1, hidden.shape[-1]).clone(), weight, bias]  # the caller may write to `hidden`
    if torch.is_autocast_enabled(hidden.device.type) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        arguments = [None if tensor is None else tensor.to(dtype) for tensor in arguments]
    source = listener and _Source(Projection._make(arguments), listener)
    return _Linear.apply(*arguments, source, (*hidden.shape[:-1], len(weight)))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, source: Any, shape: Any) -> Tensor:
        ctx.source = source
        ctx.save_for_backward(hidden, weight)
        if source is None:
            return F.linear(hidden, weight, bias).view(shape).detach()  # a view could not be written to
        values = Projection(hidden.detach(), weight.detach(), None if bias is None else bias.detach())
        index = torch.arange(len(hidden), device=hidden.device).view(*shape[:-1], 1).expand(shape)
        rows = _Rows(source, values, _versions(values), index)

        def compute() -> Tensor:
            with _without_autocast(index):
                return F.linear(*rows.unchanged()).view(shape)

        layout = torch.empty(shape, dtype=hidden.dtype, device="meta")
        return Logits.of(layout, hidden.device, Family(source.listener.on_read), rows, compute)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if isinstance(grad, _Gradient) and not grad.family.is_computed and grad.meaning.source is ctx.source:
            return *grad.meaning.finish(grad.meaning.scale), None, None
        hidden, weight = ctx.saved_tensors
        grad, needed = grad.reshape(len(hidden), len(weight)), ctx.needs_input_grad
        return (
            grad @ weight if needed[0] else None,
            grad.T @ hidden if needed[1] else None,
            grad.sum(0) if needed[2] else None,
            None,
            None,
        )


@torch.compiler.disable
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Returns the chunked loss, or None to leave the call to PyTorch, as for every call that PyTorch would refuse."""
    if not isinstance(input, Logits) or input.family.is_computed or (rows := input.meaning).class_dim != 1:
        return None
    index = rows.index[:, 0]
    if (
        (target.dtype, target.shape, target.device) != (torch.int64, index.shape, input.device)
        or is_within_checkpoint()  # its replay must save the same tensors
        or (size_average, reduce) != (None, None)
        or reduction not in ("mean", "sum", "none")
        or not 0 <= label_smoothing <= 1
        or (weight is not None and (weight.requires_grad or weight.shape != input.shape[1:2]))
    ):
        return None
    counted, targets, is_counted = _counted(target.flatten(), ignore_index)
    dtype = torch.promote_types(input.dtype, torch.float32)
    chunk_rows = rows.source.listener.chunk_rows(rows.values.weight)
    loss = CrossEntropy(
        index.flatten()[counted],
        targets,
        rows.scale,
        rows.offset,
        weight,
        label_smoothing,
        dtype,
        chunk_rows,
        is_counted,
    )
    result = _Loss.apply(input, loss, counted, reduction != "none", torch.is_grad_enabled())
    if reduction == "none":
        result = result.new_zeros(target.numel()).index_copy(0, counted, result).view(target.shape)
    elif reduction == "mean":
        result = result / loss.masked(torch.ones_like(targets) if weight is None else weight[targets]).sum()
    rows.source.listener.on_loss()
    return result if torch.is_autocast_enabled(input.device.type) else result.to(input.dtype)


def _counted(targets: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the positions to compute and their targets, and on a GPU a mask of those that count."""
    is_counted = targets != ignore_index
    if _can_read(targets):
        positions = is_counted.nonzero()[:, 0]
        return positions, targets[positions], None
    return torch.arange(len(targets), device=targets.device), targets.where(is_counted, 0), is_counted


def _can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


class _Loss(torch.autograd.Function):
    """Computes the losses at the positions `counted`, or their sum."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, loss: CrossEntropy, counted: Tensor, summed: bool, training: bool) -> Tensor:
        source, values = logits.meaning.source, logits.meaning.unchanged()
        ctx.source, ctx.loss, ctx.counted, ctx.early = source, loss, counted, []
        ctx.layout = torch.empty(logits.shape, dtype=logits.dtype, device="meta")
        ctx.save_for_backward(*values)
        # The gradients of a sum are known but for one factor, so the logits need not be computed twice. In float16 that
        # factor is the loss scale, which has to come first.
        is_known = summed and len(counted) and values.weight.dtype != torch.float16
        with _without_autocast(counted):
            if training and is_known and ctx.needs_input_grad[0]:
                losses, gradients = loss.losses_and_gradients(values, source.needs_gradient)
                ctx.early.append(gradients)
            else:
                losses = loss.losses(values)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, loss, counted, layout = ctx.source, ctx.loss, ctx.counted, ctx.layout
        early, ctx.early = ctx.early, []
        factors = grad.expand(len(counted))
        is_differentiable = torch.is_grad_enabled()
        values = source.projection if is_differentiable else Projection(*ctx.saved_tensors)

        def compute() -> Tensor:
            rows = factors.new_zeros(layout[:, 0].numel(), layout.shape[1])
            with _without_autocast(grad):
                rows.index_copy_(0, counted, loss.logits_gradient(values, factors))
            return rows.view(*layout[:, 0].shape, -1).movedim(-1, 1).to(layout.dtype).contiguous()

        def finish(scale: float) -> list[Tensor | None]:
            if early:
                return [None if gradient is None else gradient.mul_(grad * scale) for gradient in early.pop()]
            with _without_autocast(grad):
                return loss.losses_and_gradients(values, source.needs_gradient, factors * scale)[1]

        if is_differentiable:
            source.listener.on_read("a second derivative needed them")
            return compute(), None, None, None, None
        family = Family(lambda reason: source.listener.on_read(reason.replace("them", "their gradient")))
        source.listener.on_gradient(family)
        return _Gradient.of(layout, grad.device, family, _FromLoss(source, finish), compute), None, None, None, None
