"""Finds out how an optimizer may be split over ranks, by stepping copies of it on probe tensors."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from lightning_memopt._compat.torch import detach_optimizer_hooks, step_without_hooks, tensors_in
from lightning_memopt.device.random import keeping_random_state
from lightning_memopt.errors import first_line
from lightning_memopt.optim.hooks import takes_hooks

_ELEMENTWISE = (
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_MATRIX, _VECTOR = (160, 144), (144,)  # some optimizers factor only matrices of at least 128 x 128
_STEPS = 8


def with_groups(optimizer: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
    """Returns the same optimizer over other groups, without its state, its hooks or a scheduler's wrapper of `step`."""
    inner = object.__new__(type(optimizer))
    vars(inner).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    vars(inner).pop("step", None)
    detach_optimizer_hooks(inner)
    if hasattr(inner, "__del__"):  # DeepSpeedCPUAdam's would free the native object that both use
        vars(optimizer).setdefault("_inner_optimizers", []).append(inner)
    return inner


def is_known_as_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def why_not_elementwise(optimizer: optim.Optimizer, device: torch.device, technique: str) -> str | None:
    """Tries an unknown optimizer on the device where it will step, with shaped weights against flat slices."""
    if is_known_as_elementwise(optimizer):
        return None
    name = type(optimizer).__name__
    size = sum(torch.Size(shape).numel() for shape in (_MATRIX, _VECTOR))
    try:
        agrees = all(
            _agree(
                _Probe(optimizer, group, device).update([_MATRIX, _VECTOR], together=True),
                _Probe(optimizer, group, device).update([(1000,), (size - 1000,)], together=False),
                tolerance=1e-4,
            )
            for group in optimizer.param_groups
            if group["params"]
        )
    except Exception as error:
        return (
            f"{technique} needs an optimizer that steps on flat slices of the weights and without a closure, and "
            f"{name} cannot be stepped like that ({type(error).__name__}: {first_line(error)})"
        )
    return (
        None
        if agrees
        else f"{name} is not element-wise: it learns something else from the slices that {technique} gives it"
    )


def is_per_parameter(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """Tells whether a weight's update is the same whichever other weights the optimizer has."""
    if is_known_as_elementwise(optimizer) or type(optimizer) is optim.SparseAdam:
        return True

    def agrees(group: dict[str, Any]) -> bool:
        kinds = {_MATRIX if weight.ndim > 1 else _VECTOR for weight in group["params"]}
        probe = _Probe(optimizer, group, device, is_thorough=True)
        return _agree(
            *(probe.update(sorted(kinds) * 2, together=together) for together in (True, False)), tolerance=1e-6
        )

    try:
        return takes_hooks(optimizer) and all(agrees(group) for group in optimizer.param_groups if group["params"])
    except Exception:  # it needs a closure, or knows its weights by name
        return False


def moments_of(optimizer: optim.Optimizer) -> float:
    """Returns the size of its state, in multiples of the weights. One that cannot be probed is taken for Adam."""
    try:
        return max(
            _Probe(optimizer, group, torch.device("cpu"), is_thorough=True).state_size()
            for group in optimizer.param_groups
        )
    except Exception:
        return 2


def _agree(first: Tensor, second: Tensor, *, tolerance: float) -> bool:
    return bool((first - second).norm() < tolerance * first.norm())


class _Probe:
    """A `thorough` one also gives each tensor's gradient a scale of its own, which shows a norm over all of them."""

    def __init__(
        self, optimizer: optim.Optimizer, group: dict[str, Any], device: torch.device, *, is_thorough: bool = False
    ) -> None:
        self._optimizer, self._group, self._device, self._is_thorough = optimizer, group, device, is_thorough

    def update(self, shapes: Sequence[tuple[int, ...]], *, together: bool) -> Tensor:
        """Returns by how much a few steps move the weights, flattened."""
        generator, sizes = torch.Generator().manual_seed(0), [torch.Size(shape).numel() for shape in shapes]
        values = torch.randn(1 + _STEPS, sum(sizes), generator=generator, dtype=torch.float32, device="cpu")
        start, *gradients = values.to(self._device)
        weights = [nn.Parameter(part.view(shape).clone()) for part, shape in zip(start.split(sizes), shapes)]  # noqa: B905
        with keeping_random_state():
            optimizers = [self._over(members) for members in ([weights] if together else [[each] for each in weights])]
            for step, gradient in enumerate(gradients):
                for index, (weight, part) in enumerate(zip(weights, gradient.split(sizes), strict=True)):
                    weight.grad = part.view_as(weight) * (
                        10.0 ** (step * (index + 1) % 5 - 2) if self._is_thorough else 1
                    )
                for optimizer in optimizers:
                    step_without_hooks(optimizer)
        return torch.cat([weight.detach().flatten() for weight in weights]) - start

    def state_size(self) -> float:
        weight = nn.Parameter(torch.ones(_MATRIX, dtype=torch.float32, device=self._device))
        weight.grad, inner = torch.ones_like(weight), self._over([weight])
        with torch.random.fork_rng(devices=[]):
            step_without_hooks(inner)
        return sum(each.nbytes for each in tensors_in(inner.state[weight]) if each.ndim) / weight.nbytes

    def _over(self, weights: list[nn.Parameter]) -> optim.Optimizer:
        settings = {key: copy.copy(value) for key, value in self._group.items() if key != "params"}
        if settings.get("lr") is not None:
            settings["lr"] = 0.1  # a warm-up starts at 0
        inner = with_groups(self._optimizer, [settings | {"params": weights}])
        if self._is_thorough and callable(train := getattr(inner, "train", None)):
            train()  # schedule-free optimizers step only then
        return inner
