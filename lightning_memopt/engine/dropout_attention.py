"""Attention with dropout on a CPU, where PyTorch has no fused kernel and keeps three copies of the score matrix.

Here scores exist a tile at a time, and the backward pass computes them again. The dropout mask is the one that
PyTorch would draw, kept as bits.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula, sdpa_backward_flop_count, sdpa_flop_count

from lightning_memopt.engine.tape import drawn_once

aten = torch.ops.aten

_TILE_ROWS = 128
_TILE_ELEMENTS = 1 << 20  # as many sequences share a tile as fit in this
_LONGEST_KEPT = 1024  # keys. Masks grow with the square of the length, so beyond this a recompute draws them again


def attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `scaled_dot_product_attention`, for tensors of four dimensions and a mask that needs no gradient."""
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    kept = _draw_bits(torch.empty(0), [*query.shape[:3], key.shape[2]], 1 - dropout_p)
    return _attention(query, key, value, attn_mask, kept, dropout_p, is_causal, scale)


@torch.library.custom_op("memopt::draw_bits", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _draw_bits(unique: Tensor, shape: list[int], probability: float) -> Tensor:
    """`torch.empty(shape).bernoulli_(probability)`, packed along the last dimension.

    The partitioner would take two calls with the same arguments for one. It never merges those of `torch.empty`.
    """
    draw = functools.partial(_fill_bits, _empty_bits(unique, shape, probability), shape, probability)
    return drawn_once(draw) if shape[-1] <= _LONGEST_KEPT else draw()


def _fill_bits(bits: Tensor, shape: list[int], probability: float) -> Tensor:
    if math.prod(shape):
        rows = bits.view(-1, bits.shape[-1])
        for part in rows.split(max(1, _TILE_ELEMENTS // shape[-1]) if _draws_in_parts() else len(rows)):
            drawn = torch.empty(len(part), shape[-1], dtype=torch.bool, device="cpu").bernoulli_(probability)
            packed = np.packbits(drawn.numpy(), axis=-1)
            part[:, : packed.shape[1]] = torch.from_numpy(packed)
    return bits


@_draw_bits.register_fake
def _empty_bits(unique: Tensor, shape: list[int], probability: float) -> Tensor:
    # A byte to spare: a size that can be 1 would cost a second compilation.
    return torch.empty(*shape[:-1], shape[-1] // 8 + 2, dtype=torch.uint8, device="cpu")


@functools.cache
def _draws_in_parts() -> bool:
    """Whether two draws give what one of their joint size gives. A build that seeds MKL for each draw does not."""
    whole, parts = torch.empty(2, 256, device="cpu")
    whole.bernoulli_(0.5, generator=torch.Generator())
    generator = torch.Generator()
    for part in parts.chunk(2):
        part.bernoulli_(0.5, generator=generator)
    return torch.equal(whole, parts)


@dataclass(frozen=True)
class _Tile:
    queries: tuple[slice, ...]  # an index into the queries, and into the output
    keys: tuple[slice, ...]  # and into the keys and values that those queries see
    weights: Tensor  # the softmax, before dropout
    kept: Tensor  # 0 or 1


def _tiles(query: Tensor, key: Tensor, mask: Tensor | None, bits: Tensor, causal: bool) -> Iterator[_Tile]:
    """`query` is scaled already."""
    batch, heads, length, _ = query.shape
    if mask is not None:
        mask = mask.expand(batch, heads, length, key.shape[2])
    future = torch.ones(_TILE_ROWS, _TILE_ROWS, dtype=torch.bool, device="cpu").triu(1)
    together = max(1, _TILE_ELEMENTS // max(1, heads * min(length, _TILE_ROWS) * key.shape[2]))
    for first in range(0, batch, together):
        for top in range(0, length, _TILE_ROWS):
            bottom = min(top + _TILE_ROWS, length)
            seen = min(bottom, key.shape[2]) if causal else key.shape[2]
            queries = (slice(first, first + together), slice(None), slice(top, bottom))
            keys = (*queries[:2], slice(seen))
            scores = query[queries] @ key[keys].mT
            if causal and seen > top:
                scores[..., top:].masked_fill_(future[: bottom - top, : seen - top], -math.inf)
            if mask is None:
                weights = torch.softmax(scores, -1, out=scores)
            else:
                part = mask[queries][..., :seen]
                scores = scores.masked_fill_(~part, -math.inf) if part.dtype == torch.bool else scores.add_(part)
                weights = aten._safe_softmax(scores, -1)  # a row that sees nothing gives zeros
            kept = torch.from_numpy(np.unpackbits(bits[queries].numpy(), axis=-1, count=seen))
            yield _Tile(queries, keys, weights, kept.to(query.dtype))


@torch.library.custom_op("memopt::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bits: Tensor,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    output = _empty_output(query, key, value)
    key, value = key.contiguous(), value.contiguous()
    for tile in _tiles(query.contiguous() * _scale(query, scale), key, mask, bits, causal):
        output[tile.queries] = tile.weights.mul_(tile.kept) @ value[tile.keys]
    return output.div_(1 - dropout)


@torch.library.custom_op("memopt::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bits: Tensor,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    query_grad, key_grad, value_grad = (tensor.zero_() for tensor in _empty_gradients(grad, query, key, value))
    scale = _scale(query, scale)
    grad, query = grad.contiguous() / (1 - dropout), query.contiguous() * scale
    key, value = key.contiguous(), value.contiguous()
    for tile in _tiles(query, key, mask, bits, causal):
        weights_grad = (grad[tile.queries] @ value[tile.keys].mT).mul_(tile.kept)
        value_grad[tile.keys].add_(tile.kept.mul_(tile.weights).mT @ grad[tile.queries])
        scores_grad = aten._softmax_backward_data(weights_grad, tile.weights, -1, grad.dtype)
        query_grad[tile.queries].add_(scores_grad @ key[tile.keys], alpha=scale)
        key_grad[tile.keys].add_(scores_grad.mT @ query[tile.queries])
    return [query_grad, key_grad, value_grad]


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


@_attention.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


@_attention_backward.register_fake
def _empty_gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (query, key, value)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


# For the planner, which sees only an operator's results.
DRAW_BITS = torch.ops.memopt.draw_bits.default
COPYING_INPUTS = (torch.ops.memopt.attention.default, torch.ops.memopt.attention_backward.default)

_attention.register_autograd(_gradients, setup_context=_save)
register_flop_formula(torch.ops.memopt.attention)(lambda *shapes, **_: sdpa_flop_count(*shapes[:3]))
register_flop_formula(torch.ops.memopt.attention_backward)(lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4]))
