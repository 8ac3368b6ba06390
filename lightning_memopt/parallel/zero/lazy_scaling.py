"""Spares a gradient on a file the two passes that clipping by norm would make over it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.torch import TensorWithoutData, only_inlined, tensors_in

_DESCRIBING = {"device", "dtype", "grad_fn", "is_cpu", "is_sparse", "layout", "requires_grad", "shape", "_version"}
_MEASURING = {"dim", "is_contiguous", "numel", "size"}


class UntouchedGradient(Tensor):
    """Knows its norm, and owes a factor. At any use of its values it pays that and becomes an ordinary tensor."""

    known_norm: Tensor
    factor: Tensor | None

    @classmethod
    def mark(cls, gradient: Tensor, norm: Tensor) -> None:
        gradient.__class__ = cls
        vars(gradient).update(known_norm=norm, factor=None)

    def scale(self, factor: Tensor) -> None:
        self.known_norm = self.known_norm * factor
        self.factor = factor if self.factor is None else self.factor * factor

    def values_of(self, span: slice | None) -> Tensor:
        with TensorWithoutData.without_torch_function():
            stored = self.detach() if span is None else self.view(-1)[span]
            return stored if self.factor is None else stored * self.factor

    def stored(self) -> Tensor:
        """Returns what the file holds, which is not to be written."""
        with TensorWithoutData.without_torch_function():
            return self.detach()

    @classmethod
    @only_inlined
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not (name in _MEASURING or (name == "__get__" and function.__self__.__name__ in _DESCRIBING)):
            for tensor in tensors_in((args, kwargs)):
                make_ordinary(tensor)
        with TensorWithoutData.without_torch_function():
            return function(*args, **kwargs)


def make_ordinary(gradient: Tensor | None) -> None:
    if type(gradient) is UntouchedGradient:
        factor = gradient.factor
        vars(gradient).clear()
        gradient.__class__ = Tensor  # type: ignore[assignment]
        if factor is not None:
            with torch.no_grad():
                gradient.mul_(factor)
