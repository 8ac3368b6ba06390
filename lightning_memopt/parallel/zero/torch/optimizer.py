"""Has the user's optimizer update only this rank's elements of each weight.

For the length of an update a weight's data, gradient and state are those elements. At any other time the state is in
`optimizer.state` as sharded tensors of the full shapes.
"""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.optim.parameters import compact, load_state, weight_names, weights_of
from lightning_memopt.optim.probe import is_known_as_elementwise
from lightning_memopt.parallel.layout import FlatLayout, start_broadcast
from lightning_memopt.parallel.shard import Shard
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.torch.buckets import Tensors
from lightning_memopt.parallel.zero.torch.fsdp import ShardedBucket
from lightning_memopt.parallel.zero.torch.placement import OffloadPlacement


@dataclass(frozen=True)
class _Described:
    """Stands for a tensor of the state on its way to the ranks that do not own it."""

    shape: torch.Size
    dtype: torch.dtype
    value: Any = None  # of a scalar on the host, which every rank keeps


class ShardedOptimizer:
    """An element-wise optimizer steps the rows that FSDP2 gave each rank. Otherwise one rank owns each full weight."""

    def __init__(
        self,
        optimizer: Optimizer,
        job: Job,
        buckets: Mapping[nn.Parameter, ShardedBucket],
        owners: dict[nn.Parameter, int],
        placement: OffloadPlacement,
    ) -> None:
        """`owners` is shared by the run's optimizers, so that their state is balanced together."""
        self._optimizer, self._job, self._owners, self._placement = optimizer, job, owners, placement
        self._group = job.ranks.data
        self._by_rows = buckets if is_known_as_elementwise(optimizer) else {}
        self._names: dict[nn.Parameter, str] = {}
        self._ignored: Set[Tensor] = set()

    @contextmanager
    def updating(self) -> Iterator[None]:
        weights = self._assign()
        has_gradient = self._group.highest([weight.grad is not None for weight in weights])
        stepped = [weight for weight, flag in zip(weights, has_gradient, strict=True) if flag]
        with torch.no_grad():
            before = {weight: self._enter(weight) for weight in stepped}
        try:
            yield
        finally:
            updated = {weight: self._leave(weight, *before[weight]) for weight in stepped}
        with torch.no_grad():
            self._publish_weights(updated)
            self._publish_state(stepped)

    def load(self, saved: OptimizerState) -> None:
        """Each rank reads only its own elements."""
        weights = {self._names[weight]: weight for weight in self._assign()}

        def own(name: str, value: Any) -> Any:
            is_ours = isinstance(value, StoredTensor) and name in weights
            return (
                self._sharded(weights[name], LazyTensor(value) if value.shape else value.read()) if is_ours else value
            )

        entries = {name: {key: own(name, value) for key, value in each.items()} for name, each in saved.state.items()}
        load_state(self._optimizer, OptimizerState(saved.groups, entries))
        self.shard_state()

    def shard_state(self) -> None:
        """Takes over state that is full, or that an earlier run has laid out."""
        for weight in self._assign():
            if entries := self._optimizer.state.get(weight):
                entries.update(mapped(entries, partial(self._sharded, weight)))

    # Who holds what

    def _assign(self) -> list[nn.Parameter]:
        """Returns the optimizer's weights that the ranks share. Any other is stepped by every rank, as under DDP."""
        if not self._names.keys() >= set(everything := weights_of(self._optimizer)):
            self._names, self._ignored = weight_names(self._job.model), self._job.ignored().tensors
        weights = [weight for weight in everything if weight in self._names and weight not in self._ignored]
        new = [weight for weight in weights if weight not in self._owners and weight not in self._by_rows]
        loads = [0] * self._group.size
        for weight, owner in self._owners.items() if new else ():
            loads[owner] += weight.numel() * weight.requires_grad
        for weight in sorted(new, key=lambda weight: (not weight.requires_grad, -weight.numel())):
            self._owners[weight] = owner = loads.index(min(loads))
            loads[owner] += weight.numel()
        return weights

    def _layout(self, weight: nn.Parameter, shape: torch.Size | None = None) -> FlatLayout:
        if weight in self._by_rows:
            return self._by_rows[weight].layouts[weight]
        shape = weight.shape if shape is None else shape
        return FlatLayout.owned_by(self._owners[weight], shape, self._group, self._job.device)

    def _is_elsewhere(self, weight: nn.Parameter) -> bool:
        return weight not in self._by_rows and self._owners[weight] != self._group.rank

    def _own(self, weight: nn.Parameter, tensor: Tensor) -> Tensor:
        """Returns what this rank steps of a weight, its gradient or its state. That is a view where it can be."""
        layout = self._layout(weight, tensor.shape)
        if is_sharded(tensor):
            local = tensor.shard.flat_layout.move(tensor.shard.local, layout)
            local = local if tensor.shard.flat_layout.spans == layout.spans else self._placement.keep(weight, local)
        elif tensor.is_sparse:
            return tensor
        else:
            local = layout.cut(tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor)
        is_flat = weight in self._by_rows or self._is_elsewhere(weight)
        return (local if is_flat else local.view(layout.shape)).to(self._placement.device_of(weight))

    def _sharded(self, weight: nn.Parameter, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not (value.ndim or isinstance(value, ShardedTensor)):  # a fused optimizer loads its `step` beside the weight
            return value if value.is_cpu else value.to(self._placement.device_of(weight))
        if is_sharded(value) and value.shard.layout == self._layout(weight, value.shape):
            return value
        own = self._placement.keep(weight, compact(self._own(weight, value)))
        return self._wrapped(weight, own, value.shape)

    def _wrapped(self, weight: nn.Parameter, local: Tensor, shape: torch.Size) -> ShardedTensor:
        name = f"the optimizer's state for {self._names[weight]}"
        shard = Shard(local.flatten(), self._layout(weight, shape), name, self._job.ranks)
        return ShardedTensor(shard, local.new_empty(0, device=weight.device))

    # The update

    def _enter(self, weight: nn.Parameter) -> tuple[Any, ...]:
        gradient, shard = weight.grad, shard_of(weight)
        bucket = None if shard else self._by_rows.get(weight)
        values = bucket.to_update(weight) if bucket else self._own(weight, weight.detach())
        own_gradient = torch.zeros_like(values) if gradient is None else self._own(weight, gradient.detach())
        entries = self._optimizer.state.get(weight, {})
        entries.update(mapped(entries, partial(self._sharded, weight)))
        weight.grad = None
        if self._is_elsewhere(weight):
            return gradient, shard, None
        entries.update(
            mapped(entries, lambda value: self._own(weight, value) if isinstance(value, ShardedTensor) else value)
        )
        if shard:
            shard.unwrap()
        data, weight.data = weight.data, values
        weight.grad = own_gradient
        return gradient, shard, data

    def _leave(self, weight: nn.Parameter, gradient: Tensor | None, shard: Any, data: Tensor | None) -> Tensor:
        """Returns this rank's updated elements, flattened."""
        values = torch.empty(0, dtype=weight.dtype, device=self._placement.device_of(weight))
        if data is not None:
            weight.grad = None
            values, weight.data = weight.data, data
            if shard:
                shard.wrap()
        weight.grad = gradient
        return values.flatten()

    def _publish_weights(self, updated: Tensors) -> None:
        by_bucket: dict[ShardedBucket, Tensors] = {}
        waits = []
        for weight in list(updated):
            values, layout = updated.pop(weight), self._layout(weight)
            if shard := shard_of(weight):
                shard.local.copy_(layout.move(values, shard.flat_layout))
            elif weight in self._by_rows:
                by_bucket.setdefault(self._by_rows[weight], {})[weight] = values
            else:
                if not self._is_elsewhere(weight) and values.data_ptr() != weight.data_ptr():
                    weight.copy_(values.view(weight.shape))
                waits.append(start_broadcast(weight.detach(), self._owners[weight], self._group))
        for wait in waits:
            wait()
        for bucket, rows in by_bucket.items():
            bucket.publish(rows)

    def _publish_state(self, stepped: list[nn.Parameter]) -> None:
        """Wraps this rank's state, and gives the other ranks its keys, shapes and scalars."""
        states, described = self._optimizer.state, {}
        for index, weight in enumerate(stepped):
            if weight in states and not self._is_elsewhere(weight):
                if weight not in self._by_rows:
                    described[index] = mapped(states[weight], _describe)
                states[weight].update(mapped(states[weight], partial(self._rewrapped, weight)))
        if all(weight in self._by_rows for weight in stepped):
            return
        for rank, theirs in enumerate(self._group.gather(described)):
            for index, entries in theirs.items() if rank != self._group.rank else ():
                weight = stepped[index]
                states[weight] = mapped(entries, partial(self._mirrored, weight))
        # Each rank has made its own entries first, and a loop over them must meet the same ones on all.
        states.update({weight: states.pop(weight) for weight in weights_of(self._optimizer) if weight in states})

    def _rewrapped(self, weight: nn.Parameter, value: Any) -> Any:
        is_by_rows = weight in self._by_rows
        if not isinstance(value, Tensor) or (not value.ndim and (is_by_rows or value.is_cpu)):
            return value
        return self._wrapped(weight, value, weight.shape if is_by_rows else value.shape)

    def _mirrored(self, weight: nn.Parameter, value: Any) -> Any:
        if not isinstance(value, _Described):
            return value
        if value.value is not None:
            return torch.tensor(value.value, dtype=value.dtype, device="cpu")
        return self._wrapped(
            weight, torch.empty(0, dtype=value.dtype, device=self._placement.device_of(weight)), value.shape
        )


def _describe(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return _Described(value.shape, value.dtype, value.item() if value.is_cpu and not value.ndim else None)
