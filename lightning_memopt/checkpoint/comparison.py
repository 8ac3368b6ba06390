"""Compares what two checkpoints mean, whatever their layouts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_memopt.checkpoint.state import LogicalState, OptimizerState
from lightning_memopt.checkpoint.tensors import CHUNK_BYTES, StoredTensor

_ARRAYS = (torch.Tensor, np.ndarray)


def differences(first: LogicalState, second: LogicalState, *, atol: float, weights_only: bool) -> Iterator[str]:
    """A line for each weight, optimizer entry, hyper-parameter or step that differs."""
    by_name = all(optimizer.has_names for optimizer in (*first.optimizers, *second.optimizers))
    ours, theirs = (_entries(state, by_name=by_name, weights_only=weights_only) for state in (first, second))
    for label in ours | theirs:
        if label not in ours or label not in theirs:
            yield f"{label}: only in {'A' if label in ours else 'B'}"
        elif how := _difference(ours[label], theirs[label], atol):
            yield f"{label}: {how}"


def _entries(state: LogicalState, *, by_name: bool, weights_only: bool) -> dict[str, Any]:
    entries: dict[str, Any] = dict(state.weights)
    if not weights_only:
        if state.step is not None:
            entries["step"] = state.step
        for index, optimizer in enumerate(state.optimizers):
            entries |= {f"optimizer {index}: {label}": value for label, value in _of_optimizer(optimizer, by_name)}
    return entries


def _of_optimizer(optimizer: OptimizerState, by_name: bool) -> Iterator[tuple[str, Any]]:
    """Groups without state are left out, since ZeRO drops them."""
    groups = [group for group in optimizer.groups if not optimizer.state.keys().isdisjoint(group["params"])]
    for number, group in enumerate(groups):
        yield from ((f"{key} of group {number}", value) for key, value in group.items() if key != "params")
    names = [name for group in groups for name in group["params"] if name in optimizer.state]
    for position, name in enumerate(names):
        for key, value in optimizer.state[name].items():
            yield f"{key} of {name if by_name else f'parameter {position}'}", value


def _difference(ours: Any, theirs: Any, atol: float) -> str | None:
    if not isinstance(ours, StoredTensor) or not isinstance(theirs, StoredTensor):
        ours, theirs = (value.tolist() if isinstance(value, _ARRAYS) else value for value in (ours, theirs))
        ours, theirs = (list(value) if isinstance(value, tuple) else value for value in (ours, theirs))
        return None if ours == theirs else f"{ours} and {theirs}"
    if ours.shape != theirs.shape:
        return f"shapes {list(ours.shape)} and {list(theirs.shape)}"
    if ours.dtype != theirs.dtype and not atol:
        return f"{ours.dtype} and {theirs.dtype}"
    count, largest = 0, 0.0
    for left, right in zip(ours.chunks(CHUNK_BYTES // 8), theirs.chunks(CHUNK_BYTES // 8), strict=True):
        if left.is_floating_point() or right.is_floating_point():
            left, right = left.double(), right.double()
            unequal = ~torch.isclose(left, right, rtol=0, atol=atol, equal_nan=True)
        else:
            unequal = left != right
        if unequal.any():
            count += int(unequal.sum())
            gaps = (left[unequal].to(torch.cdouble) - right[unequal].to(torch.cdouble)).abs()
            largest = max(largest, float(gaps.nan_to_num(torch.inf, torch.inf).max()))
    return f"{count} of {ours.numel} elements differ, by up to {largest:.3g}" if count else None
