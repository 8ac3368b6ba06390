"""What one run of a block gave, in a form that can be compared with another run's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_memopt.blocks.rewind.reach import CONTAINERS, is_open
from lightning_memopt.blocks.rewind.snapshot import is_equal
from lightning_memopt.engine.conditions import is_autocasting

_DEPTH = 6
_MOST_VALUES = 1 << 16  # that are kept of a tensor

# Of a tensor's norm. A gradient gets more room, since rounding can tip a ReLU or a maximum the other way.
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 2e-3
_COARSE_TOLERANCE = 5e-2  # in 16 bits, or with TF32
# What should be zero is rounding noise, so a tensor counts as at least this large beside the largest one.
_VALUE_FLOOR, _GRADIENT_FLOOR = 1e-1, 1e-2


@dataclass
class _Sample:
    kind: tuple[Any, ...]
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "_Sample":
        kind = (type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad)
        flat = tensor.detach().to_dense().flatten()
        stride = len(flat) // _MOST_VALUES + 1
        while math.gcd(stride, len(flat)) > 1 < stride:  # or it would keep to a few columns
            stride += 1
        return cls(kind, flat[::stride].to("cpu", copy=True))

    @property
    def size(self) -> float:
        return _root_mean_square(self.values) if self.values.is_floating_point() else 0


@dataclass
class Outcome:
    values: list[tuple[str, Any]] = field(default_factory=list)
    gradients: list[tuple[str, Any]] = field(default_factory=list)
    random_states: dict[str, Any] = field(default_factory=dict)
    uses_tf32: bool = False

    def add(self, label: str, value: Any) -> None:
        value = torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" else value
        self.values.append((label, _Sample.of(value) if isinstance(value, Tensor) else value))

    def add_gradient(self, label: str, gradient: Tensor | None) -> None:
        self.gradients.append((f"the gradient of {label}", None if gradient is None else _Sample.of(gradient)))

    def difference_from(self, eager: "Outcome") -> str | None:
        """Names the first thing that differs by more than rounding."""
        for label, state in eager.random_states.items():
            if not is_equal(self.random_states[label], state):
                return label
        dtypes = {value.values.dtype for _, value in eager.values if isinstance(value, _Sample)}
        is_coarse = is_autocasting() or dtypes & {torch.float16, torch.bfloat16} or eager.uses_tf32
        for actual, expected, tolerance, floor in (
            (self.values, eager.values, _VALUE_TOLERANCE, _VALUE_FLOOR),
            (self.gradients, eager.gradients, _GRADIENT_TOLERANCE, _GRADIENT_FLOOR),
        ):
            sizes = [value.size for _, value in expected if isinstance(value, _Sample)]
            # A mask's huge values must not set the scale, and the first value is the block's result.
            least = floor * (max(sizes, default=0) if expected is eager.gradients else next(iter(sizes), 0))
            for (label, value), (own_label, own) in zip(expected, actual, strict=False):
                if label != own_label or not _is_close(
                    own, value, _COARSE_TOLERANCE if is_coarse else tolerance, least
                ):
                    return label
            if len(actual) != len(expected):
                return max(actual, expected, key=len)[-1][0]
        return None


def leaves(label: str, value: Any, known: set[int], depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """Takes a value apart, except for the objects in `known`, which are the same in both runs."""
    if isinstance(value, Tensor) or id(value) in known or not depth:
        yield label, value
    elif isinstance(value, dict):
        for key in sorted(value, key=str):
            yield from leaves(f"{label}.{key}", value[key], known, depth - 1)
    elif isinstance(value, (*CONTAINERS, tuple)) and not isinstance(value, set):
        yield label, (type(value).__name__, len(value))
        for item in value:
            yield from leaves(label, item, known, depth - 1)
    elif hasattr(value, "__dict__") and (
        is_open(value.__class__) or isinstance(value, torch.distributions.Distribution)
    ):
        yield label, type(value)
        yield from leaves(label, vars(value), known, depth - 1)
    else:
        yield label, value


def _is_close(actual: Any, expected: Any, tolerance: float, least: float) -> bool:
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=tolerance, abs_tol=1e-7) or repr(actual) == repr(expected)
    if not (isinstance(actual, _Sample) and isinstance(expected, _Sample)):
        return actual is expected or (type(actual) is type(expected) and is_equal(actual, expected))
    one, other = actual.values, expected.values
    if actual.kind != expected.kind:
        return False
    if one.is_complex():
        one, other = torch.view_as_real(one.resolve_conj()), torch.view_as_real(other.resolve_conj())
    if not one.is_floating_point():
        return torch.equal(one, other)
    if not torch.equal(one.isfinite(), other.isfinite()):
        return False
    return _root_mean_square(one.double() - other.double()) <= tolerance * max(_root_mean_square(other), least)


def _root_mean_square(values: Tensor) -> float:
    return float(values.double().nan_to_num(0, 0, 0).square().mean().sqrt()) if values.numel() else 0
