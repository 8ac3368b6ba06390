"""Tells how large a batch is."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Shapes = tuple[torch.Size, ...]


def batch_tensors(batch: Any, depth: int = 6) -> list[Tensor]:
    """Returns the tensors in a batch, even if it is an object of the user's own class."""
    if isinstance(batch, Tensor) or not depth:
        return [batch] * isinstance(batch, Tensor)
    if not isinstance(batch, list | tuple):
        batch = (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
    return [tensor for member in batch for tensor in batch_tensors(member, depth - 1)]


def batch_size_of(batch: Any) -> int:
    return rows_of(shapes_of(batch))


def rows_of(shapes: Shapes) -> int:
    return next((shape[0] for shape in shapes if shape), 1)


def shapes_of(batch: Any) -> Shapes:
    return tuple(torch.Size([each.numel()]) if each.is_nested else each.shape for each in batch_tensors(batch))


def growth(shapes: Shapes, earlier: Shapes) -> float:
    """Returns by how much the tensor that has grown most has grown, counting no dimension that has shrunk."""
    if [*map(len, shapes)] != [*map(len, earlier)]:
        return math.inf
    pairs = zip(shapes, earlier, strict=True)
    return max(
        (math.prod(max(new / max(old, 1), 1) for new, old in zip(*pair, strict=True)) for pair in pairs), default=1
    )
