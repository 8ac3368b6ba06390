"""Has the user's optimizer update a few weights at a time, and a large one in slices."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import step_without_hooks
from lightning_memopt.device import device_of
from lightning_memopt.optim.freed_gradient import has_gradient
from lightning_memopt.optim.fused import can_fuse, is_fusable
from lightning_memopt.optim.probe import why_not_elementwise, with_groups


class StatePlacement:
    """Says where a weight's state is to live. This one leaves it beside the weight."""

    def empty(self, weight: nn.Parameter, like: Tensor) -> Tensor:
        """Returns room for an entry of the optimizer's state, of the shape of `weight` and the dtype of `like`."""
        return like.new_empty(weight.shape)

    def fill(self, target: Tensor, values: Tensor) -> None:
        target.copy_(values)

    def gradient(self, weight: nn.Parameter, span: slice | None) -> Tensor:
        """Returns what the optimizer should see of it."""
        assert weight.grad is not None
        return weight.grad if span is None else weight.grad.view(-1)[span]

    def expect(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        """Learns that the first of these is next to be updated, and which follow."""

    def before_part(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        """Comes right before the optimizer's call, when the weights and their state are that call's slices."""

    def after_weights(self, weights: Sequence[nn.Parameter], optimizer: Optimizer) -> None:
        """Comes when these have been updated."""


class _Start(NamedTuple):
    """Holds the optimizer as it was before this update. Each call starts from it, so counters advance only once."""

    inner: Optimizer
    fields: dict[str, Any]
    groups: list[dict[str, Any]]
    from_scaler: dict[torch.device, dict[str, Tensor]]


class ChunkedStep:
    """Serves an optimizer that treats its tensors apart. The calls run none of its hooks."""

    def __init__(self, optimizer: Optimizer, stepped_on: torch.device, placement: StatePlacement) -> None:
        self._optimizer, self._placement = optimizer, placement
        self._may_slice = why_not_elementwise(optimizer, stepped_on, "Streaming") is None
        self._start: _Start | None = None

    @contextmanager
    def instead(self) -> Iterator[None]:
        """Surrounds the optimizer's own update, which then finds no weights. The real one follows."""
        self._begin()
        idle: list[dict[str, Any]] = [_copied(group) | {"params": []} for group in self._optimizer.param_groups]
        with attributes(self._optimizer, param_groups=idle):
            yield
        try:
            self.update()
        finally:
            self._start = None

    @torch.no_grad()
    def update(self, among: set[nn.Parameter] | None = None) -> None:
        """Updates the weights that have a gradient. It may be called for some ahead of the optimizer's own step."""
        start = self._begin()
        for group, settings in zip(self._optimizer.param_groups, start.groups, strict=True):
            weights = [each for each in group["params"] if (among is None or each in among) and has_gradient(each)]
            while weights:
                self._placement.expect(weights, self._optimizer)
                part = weights[: _how_many(weights)]
                del weights[: len(part)]
                is_large = part[0].nbytes > _limit(part[0])
                if is_large and self._may_slice and self._is_flat(part[0]):
                    group.update(self._in_slices(part[0], settings))
                else:
                    with _seeing(part, [self._placement.gradient(weight, None) for weight in part]):
                        group.update(self._call(part, settings))
                self._placement.after_weights(part, self._optimizer)

    def _begin(self) -> _Start:
        if not self._start:
            inner = with_groups(self._optimizer, [])
            self._start = _Start(
                inner, dict(vars(inner)), [_copied(group) for group in self._optimizer.param_groups], {}
            )
        return self._start

    def _call(self, weights: list[nn.Parameter], settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings that the optimizer has changed."""
        inner, fields, *_ = self._begin()
        group = _copied(settings) | {"params": weights}
        vars(inner).clear()
        vars(inner).update(fields, param_groups=[group], state=self._optimizer.state)
        vars(inner).update(self._from_scaler(weights[0].device))
        if is_fusable(inner) and can_fuse(inner, group):
            group["fused"] = True
        self._placement.before_part(weights, self._optimizer)
        step_without_hooks(inner)
        torch.autograd.graph.increment_version(weights)  # a fused kernel does not
        return {
            key: value
            for key, value in group.items()
            if key not in ("params", "fused") and not _is_same(value, settings.get(key))
        }

    def _from_scaler(self, device: torch.device) -> dict[str, Tensor]:
        """Returns what a loss scaler has handed to a fused optimizer, which would copy it without waiting for it."""
        _, fields, _, copies = self._begin()
        if device not in copies:
            handed = {name: fields.get(name) for name in ("found_inf", "grad_scale")}
            copies[device] = {name: value.to(device) for name, value in handed.items() if isinstance(value, Tensor)}
        return copies[device]

    def _is_flat(self, weight: nn.Parameter) -> bool:
        entries = self._optimizer.state.get(weight, {}).values()
        tensors = [weight, weight.grad, *(each for each in entries if isinstance(each, Tensor) and each.ndim)]
        is_plain = not any(isinstance(each, list | tuple | dict) for each in entries)
        return is_plain and all(
            each is not None and each.layout == torch.strided and each.is_contiguous() and each.shape == weight.shape
            for each in tensors
        )

    def _in_slices(self, weight: nn.Parameter, settings: dict[str, Any]) -> dict[str, Any]:
        states, count = self._optimizer.state, _limit(weight) // weight.element_size()
        entries, full = states[weight], weight.data
        before, changes = dict(entries), {}
        try:
            for span in (slice(start, start + count) for start in range(0, full.numel(), count)):
                states[weight] = own = {
                    key: value.view(-1)[span] if _is_shaped(value) else _cloned(value) for key, value in before.items()
                }
                with _seeing([weight], [self._placement.gradient(weight, span)], full.view(-1)[span]):
                    changes = self._call([weight], settings)
                for key, value in own.items():
                    if not _is_shaped(value):
                        entries[key] = value
                        continue
                    if not _is_shaped(entries.get(key)):
                        entries[key] = self._placement.empty(weight, value)
                    if (target := entries[key].view(-1)[span]).data_ptr() != value.data_ptr():
                        self._placement.fill(target, value)
        finally:
            states[weight] = entries
        return changes


@contextmanager
def _seeing(
    weights: Sequence[nn.Parameter], gradients: Sequence[Tensor], values: Tensor | None = None
) -> Iterator[None]:
    """Within this context the weights have these gradients, and the one weight these `values`."""
    own, full = [weight.grad for weight in weights], weights[0].data
    if values is not None:
        weights[0].data = values
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    try:
        yield
    finally:
        if values is not None:
            if weights[0].data_ptr() != values.data_ptr():  # the optimizer has assigned to `.data`
                values.copy_(weights[0])
            weights[0].data = full
        for weight, earlier in zip(weights, own, strict=True):
            weight.grad = earlier


def _limit(weight: Tensor) -> int:
    return device_of(weight.device).update_chunk_bytes


def _how_many(weights: Sequence[nn.Parameter]) -> int:
    """Returns the length of the first part, whose weights are on one device."""
    total = 0
    for count, weight in enumerate(weights):
        if count and (total + weight.nbytes > _limit(weight) or weight.device != weights[0].device):
            return count
        total += weight.nbytes
    return len(weights)


def _is_shaped(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if type(value) in (list, dict) else value


def _copied(group: dict[str, Any]) -> dict[str, Any]:
    return {key: _cloned(value) for key, value in group.items() if key != "params"}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    return one is other or (type(one) in (list, dict) and one == other)
