"""Makes tensors that share an input's memory but not its history, and that Dynamo's guards take for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_memopt._compat.torch import base_of


class Likeness(NamedTuple):
    """Holds what is needed of a tensor to make its alias, and none of its memory."""

    requires_grad: bool
    strides: tuple[int, ...] | None  # they decide which kernels run, and so what autograd saves
    base: tuple[torch.Size, tuple[int, ...], int] | None  # Dynamo guards on the layout of a view's base

    @classmethod
    def of(cls, tensor: Tensor) -> "Likeness":
        base = base_of(tensor)
        is_view = base is not tensor and base.dtype == tensor.dtype and base.layout == torch.strided
        strides = tensor.stride() if tensor.layout == torch.strided and not tensor.is_nested else None
        layout = (base.shape, base.stride(), int(base.storage_offset())) if is_view else None
        return cls(tensor.requires_grad, strides, layout)

    def alias(self, data: Tensor) -> Tensor:
        data = data.detach()
        if self.strides and data.stride() != self.strides:  # a copy has closed the gaps of a slice
            return _with_strides(data, self.strides).requires_grad_(self.requires_grad)
        if self.base:
            try:
                base = data.as_strided(*self.base).detach().requires_grad_(self.requires_grad)
            except RuntimeError:  # a saved-tensor hook has made a smaller copy
                return data.requires_grad_(self.requires_grad)
            with torch.enable_grad():
                return base.as_strided(data.shape, data.stride(), data.storage_offset())
        return data.requires_grad_(self.requires_grad)


def _with_strides(data: Tensor, strides: tuple[int, ...]) -> Tensor:
    copy = data.new_empty_strided(data.shape, strides)
    unexpanded = tuple(slice(None if stride else 1) for stride in strides)
    copy[unexpanded] = data[unexpanded]
    return copy
