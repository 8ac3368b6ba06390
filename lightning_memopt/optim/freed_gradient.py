"""Stands in for a gradient that a budget has left no room for, so that no reader takes it for None."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import TensorWithoutData, running_backward, tensors_in

aten = torch.ops.aten


class FreedGradient(TensorWithoutData):
    """Has a shape and no memory. It can be cleared and moved with its weight, and raises when it is read."""

    _weight: weakref.ref[nn.Parameter]
    _error: Callable[[], Exception]

    @staticmethod
    def like(layout: Tensor, weight: nn.Parameter, error: Callable[[], Exception], device: Any) -> "FreedGradient":
        freed = FreedGradient.laid_out_as(layout, device)
        freed._weight, freed._error = weakref.ref(weight), error
        return freed

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(each for each in tensors_in((args, kwargs)) if isinstance(each, cls))
        weight = first._weight()
        if operator in (aten.zero_.default, aten._foreach_zero_.default):
            for each in tensors_in(args):
                if not isinstance(each, cls):
                    each.zero_()
                elif (owner := each._weight()) is not None:
                    owner.grad = torch.zeros_like(owner)
            return first if operator is aten.zero_.default else None
        if operator in (aten.add_.Tensor, aten.add.Tensor) and running_backward():  # the sum is as unknown
            return first
        if operator in (aten.detach.default, aten._to_copy.default) and weight is not None:
            layout = torch.empty(first.shape, dtype=kwargs.get("dtype", first.dtype), device="meta")
            return cls.like(layout, weight, first._error, kwargs.get("device", first.device))
        raise first._error()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Is for the methods that reach no operator."""
        raise self._error()

    numpy = tolist = data_ptr = __repr__ = __reduce_ex__ = _refuse  # type: ignore[assignment]


def free_gradients(weights: Iterable[nn.Parameter], error: Callable[[], Exception]) -> None:
    for weight in filter(has_gradient, weights):
        weight.grad = FreedGradient.like(weight, weight, error, weight.device)


def has_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and type(weight.grad) is not FreedGradient
