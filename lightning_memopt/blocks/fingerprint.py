"""Tells cheaply whether some tensors have the values that others had."""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt._compat.torch import storage_id, unobserved

_FEWEST_VALUES = 1 << 10  # a tensor of up to this many is read whole
_MOST_VALUES = 1 << 16
_CHUNK = 1 << 10  # values for each pair of numbers that is kept
_INDICES = (torch.bool, torch.int64, torch.int32)
_LIMIT = 1e15  # a mask's infinities would hide the values beside them
_TOLERANCE = 1e-5  # of the norm. Not 0, as some kernels add in an order that varies


class Fingerprint:
    """Holds shapes and dtypes, and a random projection and the norm of each chunk of a sample of the values.

    The values of the tensors at the positions `unread` are left out.
    """

    def __init__(self, tensors: Sequence[Tensor], unread: Container[int] = ()) -> None:
        self._kinds: list[tuple[object, ...]] = []
        self._tolerance = _TOLERANCE
        samples = defaultdict(list)
        with unobserved():
            for position, tensor in enumerate(tensors):
                if tensor.layout != torch.strided or tensor.is_nested:
                    self._kinds.append((tensor.layout, tensor.dtype))
                    continue
                self._kinds.append(kind := (tensor.shape, tensor.dtype, tensor.device))
                if position not in unread and _is_data(tensor):
                    samples[kind[2]].append(_sample(tensor))
                    if not tensor.is_cpu and tensor.element_size() == 2:
                        self._tolerance = torch.finfo(torch.bfloat16).eps
            self._numbers = [_projected(torch.cat(each)) for each in samples.values()]

    def differs_from(self, other: "Fingerprint") -> Tensor:
        """Returns a boolean on the tensors' device, so that the caller chooses when to wait for it."""
        if self._kinds != other._kinds or not self._numbers:
            return torch.tensor(self._kinds != other._kinds, device="cpu")
        with unobserved():
            verdicts = [
                (((one - two).abs() > self._tolerance * one[1]) | (one.isnan() != two.isnan())).any()
                for one, two in zip(self._numbers, other._numbers, strict=True)
            ]
            return functools.reduce(torch.logical_or, verdicts)


def _is_data(tensor: Tensor) -> bool:
    """Kernels save workspaces as bytes and seeds as integers, and leave parts of both unwritten."""
    dtype = tensor.dtype
    is_numeric = (dtype.is_floating_point and dtype.itemsize > 1) or dtype.is_complex
    return (is_numeric or (dtype in _INDICES and tensor.ndim > 0)) and tensor.numel() > 0 and storage_id(tensor) != 0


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
    chunks = F.pad(values, (0, -len(values) % _CHUNK)).clamp_(-_LIMIT, _LIMIT).view(-1, _CHUNK)
    norms = torch.linalg.vector_norm(chunks, dim=1)
    return torch.stack([chunks.mul_(_direction(values.device)).sum(1), norms])  # a matrix product might use TF32


@functools.cache
def _direction(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_CHUNK, generator=generator, dtype=torch.float32, device="cpu").to(device)
