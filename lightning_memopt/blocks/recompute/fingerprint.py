"""Tells cheaply whether some tensors have the values that others had."""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_memopt._compat.torch import storage_id, unobserved
from lightning_memopt.device import device_of

_FEWEST_VALUES = 1 << 10  # a tensor of up to this many is read whole
_MOST_VALUES = 1 << 16
_CHUNK = 1 << 10  # values for each pair of numbers that is kept
_INDICES = (torch.bool, torch.int64, torch.int32)
_LIMIT = 1e15  # a mask's infinities would hide the values beside them
# Of a chunk's norm. Atomic additions vary in the last bit, and rounding to 16 bits or to TF32 can magnify that.
_TOLERANCE, _COARSE_TOLERANCE = 1e-5, torch.finfo(torch.bfloat16).eps
_INDEX_TOLERANCE = 0.15  # it can also tip a maximum or a comparison the other way
# What should be zero is rounding noise, so a chunk counts as at least this large beside the usual one.
_FLOOR = 1e-2


class Sample(NamedTuple):
    kind: tuple[object, ...]
    values: Tensor | None = None  # in float32
    dtype: torch.dtype = torch.float32  # of the tensor

    @classmethod
    def of(cls, tensor: Tensor, *, is_read: bool = True) -> "Sample":
        """Call it within `unobserved`. The values may be a view."""
        if tensor.layout != torch.strided or tensor.is_nested:
            return cls((tensor.layout, tensor.dtype))
        values = _sample(tensor) if is_read and _is_data(tensor) else None
        return cls((tensor.shape, tensor.dtype, tensor.device), values, tensor.dtype)

    @classmethod
    def copied(cls, tensor: Tensor, *, is_read: bool) -> "Sample":
        """Returns one that does not keep the tensor alive."""
        with unobserved():
            sample = cls.of(tensor, is_read=is_read)
            return sample if sample.values is None else sample._replace(values=sample.values.clone())


class Fingerprint:
    """Holds shapes and dtypes, and a random projection and the norm of each chunk of a sample of the values.

    The values of the tensors at the positions `unread` are left out.
    """

    def __init__(self, tensors: Sequence[Tensor | Sample], unread: Container[int] = ()) -> None:
        self._kinds: list[tuple[object, ...]] = []
        self._is_index: dict[torch.device, list[bool]] = defaultdict(list)  # for each chunk
        self._has_16_bits = False
        parts: dict[torch.device, list[Tensor]] = defaultdict(list)
        with unobserved():
            for position, each in enumerate(tensors):
                kind, values, dtype = (
                    each if isinstance(each, Sample) else Sample.of(each, is_read=position not in unread)
                )
                self._kinds.append(kind)
                if values is not None:  # in chunks of its own, since one tensor's large values would hide another's
                    parts[values.device] += values, _zeros(values.device)[: -len(values) % _CHUNK]
                    self._is_index[values.device] += [dtype in _INDICES] * -(-len(values) // _CHUNK)
                    self._has_16_bits |= dtype.itemsize == 2
            self._numbers = {device: _projected(torch.cat(each)) for device, each in parts.items()}

    @property
    def could_use_tf32(self) -> bool:
        return not self._has_16_bits and any(device_of(device).uses_atomics for device in self._numbers)

    def differs_from(self, other: "Fingerprint", *, uses_tf32: bool = False) -> Tensor:
        """Returns a boolean on the tensors' device, so that the caller chooses when to wait for it."""
        is_alike = self._kinds == other._kinds and self._is_index == other._is_index
        if not is_alike or not self._numbers:
            return torch.tensor(not is_alike, device="cpu")
        verdicts = []
        with unobserved():
            for device, one in self._numbers.items():
                two, norms = other._numbers[device], one[1]
                least = _FLOOR * norms.clamp(max=_CHUNK**0.5).nanmean()
                allowed = norms.maximum(least) * self._tolerance(device, uses_tf32)
                verdicts.append((((one - two).abs() > allowed) | (one.isnan() != two.isnan())).any())
            return functools.reduce(torch.logical_or, verdicts)

    def _tolerance(self, device: torch.device, uses_tf32: bool) -> Tensor | float:
        if not device_of(device).uses_atomics:
            return _TOLERANCE
        tolerance = _COARSE_TOLERANCE if uses_tf32 or self._has_16_bits else _TOLERANCE
        return _by_chunk(tolerance, tuple(self._is_index[device]), device)


def _is_data(tensor: Tensor) -> bool:
    """Kernels save workspaces as bytes, and leave parts of them unwritten."""
    dtype = tensor.dtype
    is_numeric = (dtype.is_floating_point and dtype.itemsize > 1) or dtype.is_complex
    return (is_numeric or dtype in _INDICES) and tensor.numel() > 0 and storage_id(tensor) != 0


def _sample(tensor: Tensor) -> Tensor:
    """Returns evenly spaced values, about one of each row, so that a change to a single token shows."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    order, is_dense, step = _spacing(tensor.shape, tensor.stride())
    if is_dense:
        values = tensor.as_strided((-(-tensor.numel() // step),), (step,))
    else:  # a slice or an expansion
        values = tensor.permute(order)[..., ::step].reshape(-1)
        values = values[:: -(-len(values) // _MOST_VALUES)]
    return values if values.dtype == torch.float32 else values.float()


@functools.lru_cache(4096)
def _spacing(shape: torch.Size, strides: tuple[int, ...]) -> tuple[list[int], bool, int]:
    """Returns the order of the axes in memory, whether they leave no gaps there, and the step between samples."""
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    axes = [axis for axis in order if shape[axis] > 1]
    is_dense = all(strides[axis] == math.prod(shape[each] for each in axes[at + 1 :]) for at, axis in enumerate(axes))
    count, row = shape.numel(), shape[axes[-1]] if axes else 1
    step = max(min(row - 1, count // _FEWEST_VALUES), -(-count // _MOST_VALUES))
    while math.gcd(step, count) > 1:  # or it would keep to a few columns
        step += 1
    return order, is_dense, step


def _projected(values: Tensor) -> Tensor:
    chunks = values.clamp_(-_LIMIT, _LIMIT).view(-1, _CHUNK)
    norms = torch.linalg.vector_norm(chunks, dim=1)
    return torch.stack([chunks.mul_(_direction(values.device)).sum(1), norms])  # a matrix product might use TF32


@functools.lru_cache(256)
def _by_chunk(tolerance: float, is_index: tuple[bool, ...], device: torch.device) -> Tensor:
    tolerances = [_INDEX_TOLERANCE if each else tolerance for each in is_index]
    return torch.tensor(tolerances, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


@functools.cache
def _zeros(device: torch.device) -> Tensor:
    return torch.zeros(_CHUNK, dtype=torch.float32, device=device)


@functools.cache
def _direction(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_CHUNK, generator=generator, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
