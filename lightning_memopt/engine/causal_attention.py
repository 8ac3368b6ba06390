"""PyTorch's fused attention on a CPU, called band by band.

The kernel skips the keys that a causal mask hides only in blocks of 512, so a short sequence costs every score.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_BAND = 128
_LONGEST = 1024


def _gains(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None) -> bool:
    is_plain = is_causal and mask is None and query.dtype == torch.float32
    return is_plain and 2 * _BAND <= query.shape[2] == key.shape[2] <= _LONGEST


@functools.cache
def _band_mask() -> Tensor:
    """That of the last band of the longest sequence. Every other is a part of it."""
    with torch.inference_mode(False):
        return torch.full((_BAND, _LONGEST), -torch.inf, dtype=torch.float32, device="cpu").triu_(_LONGEST - _BAND + 1)


def _bands(query: Tensor) -> Iterator[tuple[Any, Any, Tensor]]:
    """An index of some queries, one of the keys that they see, and the mask between them."""
    length, everything = query.shape[2], (slice(None), slice(None))
    for top in range(0, length, _BAND):
        bottom = min(top + _BAND, length)
        mask = _band_mask()[: bottom - top, _LONGEST - _BAND - top :][:, :bottom]
        yield (*everything, slice(top, bottom)), (*everything, slice(bottom)), mask


def _by_position(tensor: Tensor, dims: int = 4) -> Tensor:
    """Laid out as the kernel's own results are."""
    return torch.empty_permuted(tensor.shape[:dims], (0, 2, 1, 3)[:dims], dtype=tensor.dtype, device=tensor.device)


def _forward_in_bands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    if not _gains(query, key, is_causal, attn_mask):
        return _forward(query, key, value, dropout, is_causal, attn_mask=attn_mask, scale=scale)
    output, normalizer = torch.empty_like(query), _by_position(query, 3)
    for rows, seen, mask in _bands(query):
        output[rows], normalizer[rows] = _forward(query[rows], key[seen], value[seen], attn_mask=mask, scale=scale)
    return output, normalizer


def _backward_in_bands(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    normalizer: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not _gains(query, key, is_causal, attn_mask):
        return _backward(
            grad, query, key, value, output, normalizer, dropout, is_causal, attn_mask=attn_mask, scale=scale
        )
    query_grad, key_grad, value_grad = _by_position(query), _by_position(key).zero_(), _by_position(value).zero_()
    for rows, seen, mask in _bands(query):
        band = (grad[rows], query[rows], key[seen], value[seen], output[rows], normalizer[rows])
        query_grad[rows], of_key, of_value = _backward(*band, 0.0, False, attn_mask=mask, scale=scale)
        key_grad[seen].add_(of_key)
        value_grad[seen].add_(of_value)
    return query_grad, key_grad, value_grad


IN_BANDS: dict[Any, Any] = {_forward: _forward_in_bands, _backward: _backward_in_bands}
