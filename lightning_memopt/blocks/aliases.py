"""Makes tensors that share an input's memory but not its history, and that Dynamo's guards take for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_memopt._compat.torch import base_of


class Likeness(NamedTuple):
    """Holds what is needed of a tensor to make its alias, and none of its memory."""

    requires_grad: bool
    base: tuple[torch.Size, tuple[int, ...], int] | None  # Dynamo guards on the layout of a view's base

    @classmethod
    def of(cls, tensor: Tensor) -> "Likeness":
        base = base_of(tensor)
        is_view = base is not tensor and base.dtype == tensor.dtype and base.layout == torch.strided
        return cls(tensor.requires_grad, (base.shape, base.stride(), int(base.storage_offset())) if is_view else None)

    def alias(self, data: Tensor) -> Tensor:
        data = data.detach()
        if self.base:
            try:
                base = data.as_strided(*self.base).detach().requires_grad_(self.requires_grad)
            except RuntimeError:  # a saved-tensor hook has made a smaller copy
                return data.requires_grad_(self.requires_grad)
            with torch.enable_grad():
                return base.as_strided(data.shape, data.stride(), data.storage_offset())
        return data.requires_grad_(self.requires_grad)
