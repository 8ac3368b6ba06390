"""A trace runs on the CPU in eager mode. This swaps in the kernels that the real step would use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from lightning_memopt._saved_tensors import is_within_checkpoint
from lightning_memopt._torch_internals import FakeTensor
from lightning_memopt.engine.fusion import fused
from lightning_memopt.planner.setting import Setting


class Kernels(TorchFunctionMode):
    def __init__(self, setting: Setting, *, in_block: bool) -> None:
        super().__init__()
        self._setting, self._in_block = setting, in_block

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.numpy and isinstance(args[0], FakeTensor):
            return np.ones(args[0].shape, torch.empty(0, dtype=args[0].dtype).numpy().dtype)
        if is_within_checkpoint():  # its replay comes after this mode has ended, and must save the same tensors
            return function(*args, **kwargs)
        if self._setting.device == "cuda":
            if function is F.multi_head_attention_forward:  # it calls the two functions below
                with self:
                    return redispatch_function(function, types, args, kwargs)
            function = _ON_CUDA.get(function, function)
        elif self._setting.engine == "ort" and self._in_block:
            function = fused(function, args, kwargs)
        return function(*args, **kwargs)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **kwargs: Any
) -> Tensor:
    """CUDA's fused kernels draw their dropout mask again in the backward pass, so it takes no memory."""
    return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA keeps the mask as bytes."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


_ON_CUDA: dict[Any, Any] = {F.scaled_dot_product_attention: _attention, F.dropout: _dropout}
