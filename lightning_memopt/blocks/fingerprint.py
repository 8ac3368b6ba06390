"""Tells cheaply whether a tensor has the values that another one had."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_memopt._compat.torch import storage_id, unobserved

_FEWEST_VALUES = 1 << 12  # a tensor of up to this many is read whole
_MOST_VALUES = 1 << 16
_INDICES = (torch.bool, torch.int64, torch.int32)
_LIMIT = 1e15  # a mask's infinities would hide every other value
_TOLERANCE = 1e-5  # of the norm. Not 0, as some kernels add in an order that varies


class Fingerprint(NamedTuple):
    kind: tuple[object, ...]
    numbers: tuple[Tensor, ...]  # a random projection of a sample of the values, and the sample's norm
    tolerance: float


def fingerprints(tensors: Sequence[Tensor], *, with_values: Sequence[bool] | None = None) -> list[Fingerprint]:
    with unobserved():
        return list(map(_fingerprint, tensors, with_values or [True] * len(tensors)))


def differ(one: Sequence[Fingerprint], other: Sequence[Fingerprint]) -> Tensor:
    """Returns a boolean on the tensors' device, so that the caller chooses when to wait for it."""
    if [each.kind for each in one] != [each.kind for each in other]:
        return torch.tensor(True, device="cpu")
    pairs = [(first, second) for first, second in zip(one, other, strict=True) if first.numbers and second.numbers]
    if not pairs:
        return torch.tensor(False, device="cpu")
    with unobserved():
        device = pairs[0][0].numbers[0].device
        numbers = torch.stack([each.to(device) for first, second in pairs for each in first.numbers + second.numbers])
        first, second = numbers.view(-1, 2, 2).unbind(1)
        room = first[:, 1:] * max(each.tolerance for each, _ in pairs)
        return (((first - second).abs() > room) | (first.isnan() != second.isnan())).any()


def _fingerprint(tensor: Tensor, with_values: bool) -> Fingerprint:
    if tensor.layout != torch.strided or tensor.is_nested:
        return Fingerprint((tensor.layout, tensor.dtype), (), 0)
    kind, count = (tensor.shape, tensor.dtype, tensor.device), tensor.numel()
    # Kernels save workspaces as bytes and seeds as integers, and leave parts of both unwritten.
    is_data = tensor.is_floating_point() or tensor.is_complex() or (tensor.dtype in _INDICES and tensor.ndim > 0)
    if not (with_values and is_data and count and storage_id(tensor)):
        return Fingerprint(kind, (), 0)
    values = _sample(
        torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor
    )
    values = values.float().clamp(-_LIMIT, _LIMIT)
    numbers = values.dot(_direction(values.device)[: len(values)]), torch.linalg.vector_norm(values)
    is_coarse = not tensor.is_cpu and tensor.element_size() == 2
    return Fingerprint(kind, numbers, torch.finfo(tensor.dtype).eps if is_coarse else _TOLERANCE)


def _sample(tensor: Tensor) -> Tensor:
    """Returns evenly spaced values, about one of each row, so that a change to a single token shows."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous():
        return tensor.view(-1)[:: _stride(tensor.numel(), tensor.shape[-1] if tensor.ndim else 1)]
    # A slice or an expansion, which cannot be flattened without a copy.
    rows = tensor[..., :: _stride(tensor.numel(), tensor.shape[-1])].reshape(-1)
    return rows[:: -(-len(rows) // _MOST_VALUES)]


@functools.lru_cache(1024)
def _stride(count: int, row: int) -> int:
    stride = max(min(row - 1, count // _FEWEST_VALUES), -(-count // _MOST_VALUES))
    while math.gcd(stride, count) > 1:  # or it would keep to a few columns
        stride += 1
    return stride


@functools.cache
def _direction(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(_MOST_VALUES, generator=generator, dtype=torch.float32, device="cpu").to(device)
