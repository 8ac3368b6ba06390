"""Has the user's optimizer update only this rank's elements of each weight.

For the length of an update a weight's data, gradient and state are those elements. At any other time the state is in
`optimizer.state` as sharded tensors of the full shapes.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.lazy import LazyTensor
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.optim.parameters import compact, load_state, weight_names, weights_of
from lightning_memopt.optim.probe import is_known_as_elementwise
from lightning_memopt.parallel.layout import FlatCut, Layout, TensorCut, start_broadcast
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.shard import Shard
from lightning_memopt.parallel.sharded_parameter import own_data, shard_of
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded, with_full_tensors
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.torch.buckets import Tensors
from lightning_memopt.parallel.zero.torch.placement import OffloadPlacement

if TYPE_CHECKING:
    from lightning_memopt.parallel.zero.torch.fsdp import ShardedBucket


class Owner(NamedTuple):
    shard: int
    tensor: int  # counts only for a split weight that the optimizer needs whole


class Owners(dict[nn.Parameter, Owner]):
    """Says which rank steps a weight. The run's optimizers share it, so that their state is balanced together."""

    def __init__(self, shard: Group, tensor: Group) -> None:
        self.shard, self.tensor = shard, tensor
        self._sizes: dict[nn.Parameter, int] = {}

    def assign(self, sizes: Mapping[nn.Parameter, int]) -> None:
        loads = {Owner(first, second): 0 for second in range(self.tensor.size) for first in range(self.shard.size)}
        for weight, owner in self.items() if sizes else ():
            loads[owner] += self._sizes[weight] * weight.requires_grad
        for weight in sorted(sizes, key=lambda weight: (not weight.requires_grad, -sizes[weight])):
            self[weight] = owner = min(loads, key=loads.__getitem__)
            loads[owner] += sizes[weight]
        self._sizes |= sizes


@dataclass(frozen=True)
class _Described:
    """Stands for a tensor of the state on its way to the ranks that do not own it."""

    shape: torch.Size
    dtype: torch.dtype
    value: Any = None  # of a scalar on the host, which every rank keeps


class ShardedOptimizer:
    """An element-wise optimizer steps the rows that FSDP2 gave each rank. Otherwise one rank owns each weight.

    Under tensor parallelism that is one rank for each part, unless the optimizer `needs_whole` weights, as Muon does.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        job: Job,
        buckets: Mapping[nn.Parameter, "ShardedBucket"],
        owners: Owners,
        placement: OffloadPlacement,
        needs_whole: bool,
    ) -> None:
        self._optimizer, self._job, self._owners, self._placement = optimizer, job, owners, placement
        self._by_rows, self._needs_whole = buckets if is_known_as_elementwise(optimizer) else {}, needs_whole
        self._names: dict[nn.Parameter, str] = {}
        self._ignored: Set[Tensor] = set()

    @contextmanager
    def updating(self) -> Iterator[None]:
        with self._job.placements.local():
            weights = self._assign()
            has_gradient = self._owners.shard.highest([weight.grad is not None for weight in weights])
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
        for weight in weights.values():
            self._map_state(weight, self._sharded)

    def take_over_state(self) -> None:
        """Takes state that the optimizer was built with, or that an earlier run has laid out."""

        def taken(weight: nn.Parameter, value: Any) -> Any:
            if (
                (cut := self._job.placements.cut_of(weight))
                and type(value) is Tensor
                and value.shape == cut.local_shape
            ):
                value = ShardedTensor(Shard(value, Layout.of(cut), self._names[weight], self._job.ranks), value)
            return self._sharded(weight, value)

        for weight in self._assign():
            self._map_state(weight, taken)

    def _map_state(self, weight: nn.Parameter, function: Any) -> None:
        if entries := self._optimizer.state.get(weight):
            entries.update(mapped(entries, partial(function, weight)))

    # Who holds what

    def _assign(self) -> list[nn.Parameter]:
        """Returns the optimizer's weights that ranks share. Any other is stepped by every rank, as under DDP."""
        if not self._names.keys() >= set(everything := weights_of(self._optimizer)):
            self._names, self._ignored = weight_names(self._job.model), self._job.ignored().tensors
        is_sharded, cut_of = self._job.shares_update or self._placement.offloads, self._job.placements.cut_of
        weights = [
            weight
            for weight in everything
            if weight in self._names and ((is_sharded and weight not in self._ignored) or cut_of(weight))
        ]
        new = (weight for weight in weights if weight not in self._owners and weight not in self._by_rows)
        self._owners.assign({weight: (cut_of(weight) or own_data(weight)).shape.numel() for weight in new})
        return weights

    def _flat_cut(self, weight: nn.Parameter, shape: torch.Size) -> FlatCut:
        """Says who steps which elements of a weight, or of one tensor-parallel rank's part of it."""
        if weight in self._by_rows:
            return self._by_rows[weight].cuts[weight]
        group = self._job.ranks.mesh.alone if weight in self._ignored else self._owners.shard
        return FlatCut.owned_by(self._owners[weight].shard % group.size, shape, group, self._job.device)

    def _layout(self, weight: nn.Parameter, shape: torch.Size) -> Layout:
        """Is that of a tensor of the state, which has this full shape."""
        cut: TensorCut | FlatCut | None = self._job.placements.cut_of(weight)
        if cut and self._needs_whole:
            cut = FlatCut.owned_by(self._owners[weight].tensor, shape, cut.group, cut.device)
        cut = cut if cut and cut.shape == shape else None
        return Layout.of(cut, self._flat_cut(weight, cut.local_shape if cut else shape))

    def _to_join(self, weight: nn.Parameter) -> TensorCut | None:
        """Returns the cut of a weight whose parts this rank and its tensor-parallel group bring to their owner."""
        return self._job.placements.cut_of(weight) if self._needs_whole and self._is_in_charge(weight) else None

    def _is_in_charge(self, weight: nn.Parameter) -> bool:
        return (
            weight in self._by_rows or weight in self._ignored or self._owners[weight].shard == self._owners.shard.rank
        )

    def _steps(self, weight: nn.Parameter) -> bool:
        cut = self._to_join(weight)
        return self._owners[weight].tensor == cut.group.rank if cut else self._is_in_charge(weight)

    def _own(self, weight: nn.Parameter, tensor: Tensor, layout: Layout) -> Tensor:
        """Returns what this rank steps of a weight, its gradient or its state. That is a view where it can be."""
        if is_sharded(tensor):
            local = tensor.shard.local
            if (moved := tensor.shard.layout.move(local, layout)) is not local:
                local = self._placement.keep(weight, moved)
        elif tensor.is_sparse:
            return tensor
        else:
            local = layout.cut(with_full_tensors(tensor))
        local = local if weight in self._by_rows else local.view(layout.cuts[-1].local_shape)
        return local.to(self._placement.device_of(weight))

    def _sharded(self, weight: nn.Parameter, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not (value.ndim or isinstance(value, ShardedTensor)):  # a fused optimizer loads its `step` beside the weight
            return value if value.is_cpu else value.to(self._placement.device_of(weight))
        layout = self._layout(weight, value.shape)
        if is_sharded(value) and value.shard.layout == layout:
            return value
        return self._wrapped(
            weight, self._placement.keep(weight, compact(self._own(weight, value, layout))), value.shape
        )

    def _wrapped(self, weight: nn.Parameter, local: Tensor, shape: torch.Size) -> ShardedTensor:
        name = f"the optimizer's state for {self._names[weight]}"
        shard = Shard(local.flatten(), self._layout(weight, shape), name, self._job.ranks)
        return ShardedTensor(shard, local.new_empty(0, device=weight.device))

    # The update, which sees the tensor-parallel parts

    def _enter(self, weight: nn.Parameter) -> tuple[Any, ...]:
        gradient, shard, layout = weight.grad, shard_of(weight), Layout.of(self._flat_cut(weight, weight.shape))
        bucket = None if shard else self._by_rows.get(weight)
        values = bucket.to_update(weight) if bucket else self._own(weight, weight.detach(), layout)
        own_gradient = torch.zeros_like(values) if gradient is None else self._own(weight, gradient.detach(), layout)
        if cut := self._to_join(weight):
            values, own_gradient = (cut.gather(each, self._owners[weight].tensor) for each in (values, own_gradient))
        self._map_state(weight, self._sharded)
        weight.grad = None
        if not self._steps(weight):
            return gradient, shard, None
        self._map_state(weight, self._unwrapped)
        if shard:
            shard.unwrap()
        data, weight.data = weight.data, values.to(device := self._placement.device_of(weight))
        weight.grad = own_gradient.to(device)
        return gradient, shard, data

    def _unwrapped(self, weight: nn.Parameter, value: Any) -> Any:
        return self._own(weight, value, value.shard.layout) if isinstance(value, ShardedTensor) else value

    def _leave(self, weight: nn.Parameter, gradient: Tensor | None, shard: Any, data: Tensor | None) -> Tensor:
        """Returns this rank's updated elements."""
        values = torch.empty(0, dtype=weight.dtype, device=self._placement.device_of(weight))
        if data is not None:
            weight.grad = None
            values, weight.data = weight.data, data
            if shard:
                shard.wrap()
        weight.grad = gradient
        return values

    def _publish_weights(self, updated: Tensors) -> None:
        by_bucket: dict[ShardedBucket, Tensors] = {}
        waits = []
        for weight in list(updated):
            values, flat, cut = updated.pop(weight), self._flat_cut(weight, weight.shape), self._to_join(weight)
            values = (cut.scatter(values, self._owners[weight].tensor) if cut else values).flatten()
            if shard := shard_of(weight):
                shard.local.copy_(Layout.of(flat).move(values, shard.layout))
            elif weight in self._by_rows:
                by_bucket.setdefault(self._by_rows[weight], {})[weight] = values
            else:
                if self._is_in_charge(weight) and values.data_ptr() != weight.data_ptr():
                    weight.copy_(values.view(weight.shape))
                waits.append(start_broadcast(weight.detach(), self._owners[weight].shard, flat.group))
        for wait in waits:
            wait()
        for bucket, rows in by_bucket.items():
            bucket.publish(rows)

    def _publish_state(self, stepped: Sequence[nn.Parameter]) -> None:
        """Wraps this rank's state, and gives the other ranks its keys, shapes and scalars."""
        states, described = self._optimizer.state, {}
        groups = [self._owners.shard, *[self._owners.tensor] * self._needs_whole]
        for index, weight in enumerate(stepped):
            if weight in states and self._steps(weight):
                self._map_state(weight, self._rewrapped)
                if weight not in self._by_rows and any(group.size > 1 for group in groups):
                    described[index] = mapped(states[weight], _describe)
        if all(weight in self._by_rows for weight in stepped):
            return
        for group in groups:
            described = {index: entries for theirs in group.gather(described) for index, entries in theirs.items()}
        for index, entries in described.items():
            if not self._steps(weight := stepped[index]):
                states[weight] = mapped(entries, partial(self._mirrored, weight))
        # Each rank has made its own entries first, and a loop over them must meet the same ones on all.
        states.update({weight: states.pop(weight) for weight in weights_of(self._optimizer) if weight in states})

    def _rewrapped(self, weight: nn.Parameter, value: Any) -> Any:
        is_by_rows = weight in self._by_rows
        if not isinstance(value, Tensor) or (not value.ndim and (is_by_rows or value.is_cpu)):
            return value
        shape, cut = weight.shape if is_by_rows else value.shape, self._job.placements.cut_of(weight)
        return self._wrapped(
            weight, value, cut.shape if cut and not self._needs_whole and shape == weight.shape else shape
        )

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
    return _Described(value.shape, value.dtype, value.item() if type(value) is Tensor else None)
