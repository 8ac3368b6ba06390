"""Swaps the kernels that the real step would use into a trace, which runs on the CPU in eager mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import FakeTensor, without_overrides
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint
from lightning_memopt.budget.plan import Hardware
from lightning_memopt.engine.fusion import fused

_HALVES = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in float32, and the CPU's leaves them in 16 bits.
_FLOAT32_ON_CUDA = {
    *("layer_norm", "group_norm", "norm", "normalize", "cosine_similarity", "softmax", "log_softmax", "softplus"),
    *("sum", "cumsum", "cumprod", "logsumexp", "interpolate", "pow", "__pow__", "__rpow__", "__rtruediv__"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt"),
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv"),
}


class Kernels(TorchFunctionMode):
    def __init__(self, hardware: Hardware, *, in_block: bool) -> None:
        super().__init__()
        self._hardware, self._in_block = hardware, in_block

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.numpy and isinstance(args[0], FakeTensor):
            return np.ones(args[0].shape, torch.empty(0, dtype=args[0].dtype).numpy().dtype)
        if is_within_checkpoint():  # its replay comes after this mode has ended, and must save the same tensors
            return function(*args, **kwargs)
        if not self._hardware.is_on_host:
            if function is F.multi_head_attention_forward:  # it calls attention and dropout
                with self:
                    return without_overrides(function)(*args, **kwargs)
            if getattr(function, "__name__", None) in _FLOAT32_ON_CUDA and torch.is_autocast_enabled("cpu"):
                args = [_widened(arg) for arg in args]
            function = _ON_CUDA.get(function, function)
        elif self._hardware.engine == "ort" and self._in_block:
            function = fused(function, args, kwargs)
        return function(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def has_fused_attention(dtype: torch.dtype, head_size: int, *, is_grouped: bool, is_masked: bool) -> bool:
    """Returns whether every GPU from Ampere on has a kernel for this that does not keep the scores."""
    flash = dtype in _HALVES and head_size <= 256 and not is_masked
    memory_efficient = dtype != torch.float64 and head_size * dtype.itemsize % 16 == 0 and not is_grouped
    return flash or memory_efficient


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else query.dtype
    is_grouped, is_masked = query.shape[-3:-2] != key.shape[-3:-2], attn_mask is not None
    if query.ndim == 4 and has_fused_attention(dtype, query.shape[-1], is_grouped=is_grouped, is_masked=is_masked):
        # These kernels draw their dropout mask again in the backward pass, so it takes no memory.
        return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, *args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Applies dropout with a mask of bytes, as CUDA does."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


_ON_CUDA: dict[Any, Any] = {F.scaled_dot_product_attention: _attention, F.dropout: _dropout}
