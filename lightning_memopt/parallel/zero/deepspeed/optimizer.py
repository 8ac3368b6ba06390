"""Keeps the user's optimizer and the inner one that DeepSpeed steps in line with each other."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.deepspeed import ZeroEngine
from lightning_memopt._compat.torch import version_of
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.device import device_of, heap
from lightning_memopt.errors import ConfigurationError, listed
from lightning_memopt.optim.parameters import weight_names
from lightning_memopt.optim.probe import with_groups
from lightning_memopt.parallel.zero.deepspeed.reduction import GradientUse, ShardedGradient, by_weight
from lightning_memopt.parallel.zero.deepspeed.shards import Shards, refined
from lightning_memopt.parallel.zero.deepspeed.support import trainable
from lightning_memopt.parallel.zero.deepspeed.weights import PartitionedWeights
from lightning_memopt.parallel.zero.interface import Job


class ZeroOptimizer:
    """The original keeps its groups, so schedulers and loggers work, and shows the inner one's state as its own."""

    def __init__(
        self,
        original: Optimizer,
        blocks: Sequence[nn.Module],
        config: dict[str, Any],
        weights: PartitionedWeights,
        job: Job,
    ) -> None:
        self.original = original
        self.names = weight_names(job.model)
        self.has_stepped = self.has_gradient = False
        self._weights, self._job = weights, job
        self._members = _members_of(original)
        self._group_indices = [index for index, members in enumerate(self._members) if members]
        groups = [
            {**original.param_groups[index], "params": sorted(trainable(original.param_groups[index]), key=_is_odd)}
            for index in self._group_indices
        ]
        self._trained = [weight for group in groups for weight in group["params"]]
        self.engine = ZeroEngine(job.model, with_groups(original, groups), blocks, config)
        self.engine.optimizer.register_step_pre_hook(self._follow_original)
        if self.engine.stage == 3 and (device_of(job.device).is_host or self.engine.is_offloaded):
            self.engine.optimizer.register_step_post_hook(lambda *_: heap.trim())  # each sub-group's temporaries
        self._inner_groups = list(self.engine.optimizer.param_groups)
        self.use = GradientUse({weight: self.names[weight] for weight in self._trained}, job.ranks.world)
        self.shards = Shards(self.engine, self.names, job)
        self._shown: list[Any] = []
        self._earlier: dict[nn.Parameter, Tensor] = {}  # this rank's share of gradients that DeepSpeed does not have
        self._copies = {each for each in self._trained if job.ranks.tensor.rank and not job.placements.cut_of(each)}

    def require_unchanged(self, optimizers: Sequence[Optimizer]) -> None:
        """DeepSpeed lays out the weights only once."""
        members = [group for optimizer in optimizers for group in _members_of(optimizer)]
        if list(optimizers) == [self.original] and members == self._members:
            return
        moved = set().union(*members) ^ set().union(*self._members)
        names = [name for weight, name in self.names.items() if id(weight) in moved]
        raise ConfigurationError(
            "DeepSpeed cannot follow freezing, unfreezing, `add_param_group` or a new optimizer during `fit` "
            f'({listed(names) or "new weights"}). Set zero_backend="torch".'
        )

    def reduce(self, loss_scale: float) -> ShardedGradient:
        self.has_gradient = False
        if unused := self.use.end_step(self.engine.stage):
            self._job.notices.say(
                "unused",
                f"{listed(unused)} got no gradient in a step. DeepSpeed takes it as zero, so weight decay and momentum "
                'still move these weights, which they would not under `ddp`. Freeze them, or set zero_backend="torch".',
            )
        counted = shards = self._reduced(of_all=bool(self._copies or self._earlier))
        if self._copies:  # another rank of the tensor-parallel group counts those in the norm
            counted = [
                own for each, own in by_weight(shards, self.engine.partitions).items() if each not in self._copies
            ]
        return ShardedGradient(shards, counted, self._job, loss_scale)

    def _reduced(self, *, of_all: bool) -> list[Tensor]:
        with self._job.placements.local():
            for weight in self._trained if self.engine.stage == 1 else ():  # ranks may have used different weights
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            shards = self.engine.reduce_gradients(of_all=of_all)
        for weight, own in by_weight(shards, self.engine.partitions).items() if self._earlier else ():
            if weight in self._earlier:
                own.add_(self._earlier.pop(weight).to(own))
        for weight in self._trained:
            weight.grad = None  # a slice of a gradient would only mislead a hook
        return shards

    def accumulated_gradients(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """DeepSpeed shows them only by ending the accumulation. So they are kept aside until the real end."""
        if self.has_gradient:
            self.has_gradient, keep = False, self._job.host_room()
            views = by_weight(self._reduced(of_all=True), self.engine.partitions)
            self._earlier = {weight: keep(own) for weight, own in views.items()}
            with self._weights.collectively(), self._job.placements.local():
                self.engine.step(apply=False)
        for weight in self._trained:
            own = self._earlier.get(weight, torch.zeros(0)).float()
            own = own if own.numel() else torch.zeros(self.shards.cuts[weight].local_shape.numel())
            yield weight, self.shards.layouts[weight].on_first_rank(own)

    def load_gradients(self, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        keep, layouts = self._job.host_room(), self.shards.layouts
        shares = {weight: layouts[weight].cut(gradients[weight]) for weight in self._trained if weight in gradients}
        self._earlier = {weight: keep(own) for weight, own in shares.items() if own.numel()}
        self.use.note_earlier(shares)

    def step(self, *, apply: bool) -> None:
        with self._weights.collectively(), self._job.placements.local():
            self.adopt_changes()
            self.engine.step(apply=apply)
        self.has_stepped = True
        self._show_state()

    def adopt_changes(self) -> None:
        """Takes over what the user's code has done to the weights and to the state. A step would overwrite both."""
        is_on_disk = any(map(self.engine.is_swapped, range(len(self.engine.partitions))))
        if self._weights.have_changed or not is_on_disk:
            self.update_masters({})
        self._weights.have_changed = False
        current = self._state_as_it_is()
        if len(current) != len(self._shown) or any(
            now[0] is not then[0] or now[1:] != then[1:] for now, then in zip(current, self._shown, strict=True)
        ):
            self.load_state({self.names[weight]: entries for weight, entries in self.original.state.items() if entries})

    def load_state(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        self.shards.load_state(saved)
        self._show_state()

    def update_masters(self, precise: Mapping[nn.Parameter, StoredTensor]) -> None:
        """Brings separate master weights in line with the model's, with their extra digits or those of `precise`."""
        for index, partition in enumerate(self.engine.partitions):
            if partition.master_is_weights:
                for each in partition.slices if self.engine.stage < 3 else ():
                    # This copies nothing, unless an assignment to `.data` took the weight out of the flat buffer.
                    each.within(partition.master.data).copy_(each.parameter.data.reshape(-1)[each.start : each.stop])
                continue
            with self.engine.writing(index) as (master, _):
                for each in partition.slices:
                    own = each.within(master)
                    if each.parameter in precise:
                        own.copy_(precise[each.parameter].read_flat(each.start, each.stop))
                    own.copy_(refined(self._weights.own_elements(each.parameter, each.start, each.stop), own))

    def _show_state(self) -> None:
        self.original.state.clear()
        self.original.state.update(self.shards.state())
        self._shown = self._state_as_it_is()

    def _state_as_it_is(self) -> list[Any]:
        """A write to a sharded tensor reaches the partition by itself, unlike one to a scalar."""
        return [
            (value, key, version_of(value) if type(value) is Tensor else None)
            for entries in self.original.state.values()
            for key, value in entries.items()
        ]

    def _follow_original(self, *_: Any) -> None:
        for group, index in zip(self._inner_groups, self._group_indices, strict=True):
            group.update({key: value for key, value in self.original.param_groups[index].items() if key != "params"})


def _is_odd(weight: nn.Parameter) -> int:
    """Those go last in the flat buffer, since `view_as_complex` needs an even offset."""
    return weight.numel() % 2


def _members_of(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, trainable(group))) for group in optimizer.param_groups]
