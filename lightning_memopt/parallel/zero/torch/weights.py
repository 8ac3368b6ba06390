"""Gathers sharded weights for as long as they are needed, at stage 3.

Gathering needs every rank, yet one may skip a block, have more batches than another, or generate more tokens. So ranks
never gather on their own: they meet, say which weights each wants, and all gather every one that is wanted. A
rank with nothing to do keeps serving until no other has.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import active_saved_tensor_hooks, storage_id
from lightning_memopt.autograd.saved_tensors import saving_with
from lightning_memopt.device import heap
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.parallel.layout import Layout
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.shard import ADVICE
from lightning_memopt.parallel.sharded_parameter import WeightShard, own_data
from lightning_memopt.parallel.zero.interface import Activity, Job
from lightning_memopt.parallel.zero.torch.buckets import Tensors
from lightning_memopt.parallel.zero.torch.fsdp import ShardedBucket


class _Group:
    """Holds the weights that are gathered together: those of one block, or all that are in none."""

    def __init__(self, buckets: Sequence[ShardedBucket]) -> None:
        self.buckets = buckets
        self.shards: list[_FsdpShard] = []
        self.is_full = False


class _FsdpShard(WeightShard):
    group: _Group
    bucket: ShardedBucket
    owner: "ShardedWeights"

    @property
    def local(self) -> Tensor:
        return self.bucket.local(self.weight)

    def read(self, *, to_write: bool = False) -> Tensor:
        is_served = self.full is None and self.owner.is_in_step
        return self.owner.fetch(self.weight) if is_served else super().read()

    def write(self, full: Tensor) -> None:
        """To write the same values to a file again would make the disk do so."""
        if self.full is not None or not (is_on_file(self.local) and torch.equal(self.local, self.cut(full).cpu())):
            super().write(full)

    def note_change(self) -> None:
        self.owner.forget(self.group)


class ShardedWeights:
    def __init__(self, job: Job, ranks: Group, *, prefetches: bool) -> None:
        self.is_in_step = False  # so the other ranks serve its all-gathers
        self.shards: dict[nn.Parameter, _FsdpShard] = {}
        self._job, self._ranks, self._prefetches = job, ranks, prefetches
        self._groups: dict[nn.Module, _Group] = {}
        self._needed: dict[nn.Module, list[_Group]] = {job.model: []}
        self._by_address: dict[int, nn.Parameter] = {}
        self._latest: tuple[_Group, Tensors] | None = None
        self._recent: tuple[_Group | None, _Group | None] = (None, None)
        self._following: dict[tuple[_Group | None, _Group | None], _Group] = {}  # two tell forward from backward
        self._prefetched: _Group | None = None
        self._is_prefetch_stale = False

    def add(self, module: nn.Module, buckets: Iterable[ShardedBucket], names: Mapping[nn.Parameter, str]) -> None:
        """Frees each bucket's full weights before it takes the next. The model stands for what is in no block."""
        job, group = self._job, self._groups.setdefault(module, _Group([]))
        if module is job.model:
            self._needed[module] = [group]
        for bucket in buckets:
            group.buckets = [*group.buckets, bucket]
            for weight, cut in bucket.cuts.items():
                shard = self.shards[weight] = _FsdpShard(
                    weight, torch.empty(0), Layout.of(cut), names[weight], job.ranks, job.copies
                )
                shard.group, shard.bucket, shard.owner = group, bucket, self
                shard.drop_full(job.device)
                group.shards.append(shard)

    # Making weights ordinary

    @contextmanager
    def using(self, module: nn.Module) -> Iterator[None]:
        """Within this context the weights of a module, or for the model those in no block, are ordinary Parameters."""
        if module not in self._needed:
            own = {self.shards[weight].group for weight in module.parameters() if weight in self.shards}
            self._needed[module] = [group for group in self._groups.values() if group in own]
        with ExitStack() as stack:
            for group in self._needed[module]:
                if not group.is_full:
                    stack.enter_context(self._using(group))
            yield

    @contextmanager
    def _using(self, group: _Group) -> Iterator[None]:
        self._set_full(group, self._fetch(group))
        # A checkpoint's replay would keep a frozen Parameter itself, which is empty again when its turn comes.
        hooks = active_saved_tensor_hooks() if torch.is_grad_enabled() else None
        is_replay = hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
        try:
            with (
                saving_with(lambda tensor: hooks[0](tensor.detach()), hooks[1])
                if hooks and is_replay
                else nullcontext()
            ):
                yield
        finally:
            if group.is_full:
                self._latest = group, self._drop_full(group)

    @contextmanager
    def released(self) -> Iterator[None]:
        """Within this context every weight is sharded, as an update needs them."""
        full = [group for group in self._groups.values() if group.is_full]
        for group in full:
            self._drop_full(group)
        self.end_pass()
        yield
        for group in full:
            self._set_full(group, self._fetch(group))

    def gather_all(self, keep: Callable[[Tensor], Tensor] | None) -> ExitStack:
        """Makes every weight ordinary, until the result is closed. `keep` copies each to where it is to stay."""
        self.end_pass()
        stack = ExitStack()
        for group in self._groups.values():
            if not group.is_full:
                copy = (lambda _, full: keep(full)) if keep else None
                self._set_full(
                    group, {weight: full for each in group.buckets for weight, full in each.gather(copy).items()}
                )
                stack.callback(self._drop_full, group)
        return stack

    def make_ordinary(self, keep: Callable[[Tensor], Tensor]) -> None:
        """Makes every weight full for good, and frees each bucket's shards as it goes."""
        self.end_pass()
        for bucket in (bucket for group in self._groups.values() for bucket in group.buckets):
            for weight, full in bucket.gather(lambda _, full: keep(full)).items():
                self.shards[weight].set_full(full)
            bucket.free_shards()
            heap.trim()

    def _set_full(self, group: _Group, values: Tensors) -> None:
        for shard in group.shards:
            shard.set_full(values[shard.weight])
            self._by_address[storage_id(own_data(shard.weight))] = shard.weight
        group.is_full = True

    def _drop_full(self, group: _Group) -> Tensors:
        """Keeps what was written to the weights. Nothing tells of a write through `.data`, so it copies them all."""
        values = {shard.weight: own_data(shard.weight) for shard in group.shards}
        for shard in group.shards:
            self._job.require_values(shard.weight)
            shard.drop_full(self._job.device)
            with torch.inference_mode(False):
                shard.write(values[shard.weight])
        self._by_address = {address: weight for address, weight in self._by_address.items() if weight not in values}
        group.is_full = False
        return values

    # For tensors that autograd saves

    def viewed_by(self, tensor: Tensor) -> nn.Parameter | None:
        weight = self._by_address.get(address := storage_id(tensor))
        # After `weight.data = ...` the old address is free, and an activation may get it.
        is_viewed = weight is not None and weight.dtype == tensor.dtype and storage_id(own_data(weight)) == address
        return weight if is_viewed else None

    def fetch(self, weight: nn.Parameter) -> Tensor:
        group = self.shards[weight].group
        return own_data(weight) if group.is_full else self._fetch(group)[weight]

    # The all-gather schedule

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with attributes(self, is_in_step=True):
            yield
        self.serve(Activity.PAUSED)

    def serve(self, activity: Activity) -> None:
        """Serves the other ranks for as long as any is busier than `activity`."""
        while self._gather_wanted(activity) > activity:
            pass

    def end_pass(self) -> None:
        self._cancel_prefetch()
        self._latest, self._recent = None, (None, None)

    def forget(self, group: _Group) -> None:
        """Drops what was gathered before its shards changed."""
        self._is_prefetch_stale |= group is self._prefetched
        if self._latest and self._latest[0] is group:
            self._latest = None

    def _fetch(self, group: _Group) -> Tensors:
        if not (self._latest and self._latest[0] is group):
            self._latest = None
            if not self.is_in_step:
                self._job.ranks.barrier("Running a model whose weights are sharded", ADVICE)
            self._gather_wanted(Activity.WORKING, group)
        assert self._latest
        return self._latest[1]

    def _gather_wanted(self, activity: Activity, wanted: _Group | None = None) -> int:
        groups = self._groups.values()
        with torch.inference_mode(False):
            busiest, is_stale, *votes = self._ranks.highest(
                [activity, self._is_prefetch_stale, *(group is wanted for group in groups)]
            )
        for group in (group for group, vote in zip(groups, votes, strict=True) if vote):
            if is_stale or group is not self._prefetched:
                self._cancel_prefetch()
            self._prefetched = None
            values = {weight: full for bucket in group.buckets for weight, full in bucket.gather().items()}
            self._latest = (group, values) if group is wanted else self._latest
            self._prefetch_after(group)
        return busiest

    def _prefetch_after(self, group: _Group) -> None:
        """Starts on what came next last time. All ranks have seen the same all-gathers, so they choose alike."""
        self._following[self._recent], self._recent = group, (self._recent[1], group)
        if self._prefetches and (following := self._following.get(self._recent)):
            self._prefetched = following
            for bucket in following.buckets:
                bucket.prefetch()

    def _cancel_prefetch(self) -> None:
        for bucket in self._prefetched.buckets if self._prefetched else ():
            bucket.cancel_prefetch()
        self._prefetched, self._is_prefetch_stale = None, False
