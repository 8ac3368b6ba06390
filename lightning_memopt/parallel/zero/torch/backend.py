"""One run under ZeRO on PyTorch's own engines, from sharding the model to giving it back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.ddp import Ignored, ignored_by_ddp
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.checkpoint.rank_files import RankFiles
from lightning_memopt.device import device_of, heap
from lightning_memopt.device.relocation import Spill
from lightning_memopt.optim.parameters import weight_names
from lightning_memopt.parallel.layout import FlatCut, Layout, start_broadcast
from lightning_memopt.parallel.sharded_parameter import WeightShard, own_data, shard_of
from lightning_memopt.parallel.sharded_tensor import ShardedTensor
from lightning_memopt.parallel.zero.clipping import share_overflow
from lightning_memopt.parallel.zero.interface import Activity, Held, Job, ShardedSave, StepKind
from lightning_memopt.parallel.zero.saved_weights import saving_weights_by_reference
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.parallel.zero.torch import saving
from lightning_memopt.parallel.zero.torch.buckets import Bucket, ReplicatedBucket, in_buckets
from lightning_memopt.parallel.zero.torch.fsdp import Fsdp, ShardedBucket, can_shard
from lightning_memopt.parallel.zero.torch.optimizer import ShardedOptimizer
from lightning_memopt.parallel.zero.torch.reducer import Reducer
from lightning_memopt.parallel.zero.torch.step import ShardedStepBackend
from lightning_memopt.parallel.zero.torch.weights import ShardedWeights


class TorchBackend(ShardedStepBackend):
    """Treats a weight that FSDP2 cannot take, or that is added during the run, as stage 1 does.

    One that DDP is told to ignore stays full and on the device, and each rank steps its own.
    """

    name = "torch"
    is_repeatable = False

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        super().__init__(settings, job)
        self._is_needed = job.ranks.data.size > 1 or settings.offload is not None  # else there is nothing to shard
        self._fsdp: Fsdp | None = None
        self._weights: ShardedWeights | None = None  # at stage 3
        self._buckets: list[Bucket] = []
        self._known: set[nn.Parameter] = set()
        self._reducer = Reducer(
            self.mesh, self._before_reducing, lambda: self._fsdp.finish_reductions() if self._fsdp else None
        )
        self._copies: list[WeightShard] = []
        self._running: Sequence[nn.Parameter] = ()
        self._until_backward = ExitStack()
        self._is_mixed = job.training.precision.endswith("-mixed")
        self._is_gathered = False

    # Setting up

    def shard(
        self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]
    ) -> None:
        job, settings = self.job, self.settings
        job.shares_update = job.ranks.data.size > 1
        self._reducer.sparse = job.sparse_weights()
        if self._is_needed and (settings.stage > 1 or settings.offload):
            self._shard_with_fsdp(blocks)
        # Finding a frozen weight's 16-bit copy compares values, for which the host would wait for a GPU.
        if self._weights or (self._is_mixed and not device_of(job.device).is_asynchronous):
            self.gathering = self._running_block
        self.follow(optimizers)
        for average in averages:
            self._shard_average(average)
        self.has_sharded_weights = bool(self._weights or self._copies)
        heap.trim()

    def _shard_with_fsdp(self, blocks: Sequence[nn.Module]) -> None:
        job, names = self.job, weight_names(self.job.model)
        self._hooks.enter_context(job.process_group())
        fsdp = self._fsdp = Fsdp(job, self.mesh, self._placement, self.settings.offloads_weights(job.device))
        if self.settings.shards_weights:
            self._weights = ShardedWeights(job, self.mesh.shard, prefetches=device_of(job.device).is_asynchronous)

        def bucket_of(weights: list[nn.Parameter]) -> ShardedBucket:
            self._buckets.append(bucket := ShardedBucket(weights, names, fsdp))
            self._sharded |= dict.fromkeys(weights, bucket)
            return bucket

        apart = self._reducer.sparse | job.ignored().tensors
        grouped = {
            module: list(in_buckets(each for each in members if can_shard(each) and each not in apart))
            for module, members in _by_block(job.model, blocks).items()
        }
        for weights in chain(*grouped.values()):
            self._placement.admit(weights)
        fsdp.pin([weight for weights in chain(*grouped.values()) for weight in weights])
        for module, groups in grouped.items():
            buckets = map(bucket_of, groups)
            if self._weights and groups:
                self._weights.add(module, buckets, names)
            for bucket in buckets:
                bucket.keep_full()
            heap.trim()
        self._known |= self._sharded.keys()
        fsdp.start()

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        job = self.job
        new = [weight for weight in job.model.parameters() if weight not in self._known]
        self._known.update(new)
        ignored = job.ignored() if new else Ignored()
        for weight in new:
            weight.data = weight.data.to(job.device)
            if weight not in ignored.not_broadcast:
                start_broadcast(weight.detach(), 0, job.ranks.data)()
        self._placement.resident.update(filter(ignored.tensors.__contains__, new))
        new = [weight for weight in new if weight not in ignored.not_reduced]
        alone = [[weight] for weight in new if weight in self._reducer.sparse]
        together = in_buckets(weight for weight in new if weight not in self._reducer.sparse)
        self._buckets[:0] = [ReplicatedBucket(weights, job.ranks.data) for weights in (*alone, *together)]
        if self._is_needed or job.ranks.tensor.size > 1:
            super().follow(optimizers)

    def _shard_average(self, average: nn.Module) -> None:
        """Gives each copy the layout that its weight has at stage 3, so that their update needs no other rank."""
        job = self.job
        own = {each for module in average.modules() if job.ranks.size > 1 for each in ignored_by_ddp(module).tensors}
        cuts = {f"module.{name}": job.placements.cut_of(weight) for name, weight in job.model.named_parameters()}
        for name, weight in average.named_parameters() if self._is_needed else ():
            cut = cuts.get(name)
            if can_shard(weight) and weight not in own and (not cut or cut.shape == weight.shape):
                start_broadcast(full := weight.detach().to(job.device), 0, job.ranks.world)()
                rows = FlatCut.by_rows(cut.local_shape if cut else weight.shape, self.mesh.shard, job.device)
                local = (layout := Layout.of(cut, rows)).cut(full).to(weight.device, copy=True)
                local = files.keep(local) if (files := self._placement.files) and local.is_cpu else local
                self._copies.append(WeightShard(weight, local, layout, f"the average of {name}", job.ranks, job.copies))
                self._copies[-1].drop_full(weight.device)

    def close(self, *, in_step: bool) -> None:
        self.job.shares_update = False
        self._until_backward.close()
        self._reducer.close()
        for weight in self._known:
            if isinstance(weight.grad, ShardedTensor):
                weight.grad = None
        if in_step:
            heap.trim()
            keep = self._keeping_full(in_memory=True)
            if self._weights:
                self._weights.make_ordinary(keep)
            for shard in self._copies:
                shard.set_full(keep(shard.layout.join(shard.local)))
        fsdp, self._fsdp, self._weights = self._fsdp, None, None
        self._buckets, self._copies, self.has_sharded_weights = [], [], False
        self._sharded.clear()
        super().close(in_step=in_step)
        if fsdp and in_step:
            fsdp.close()

    # Steps

    def forward(self, step: Callable[[], Any], kind: StepKind, *, accumulating: bool) -> Any:
        self._sync_buffers(kind, accumulating=accumulating)
        weights = None if self._is_gathered else self._weights
        with ExitStack() as stack:
            if weights:
                self._until_backward.close()
                stack.enter_context(weights.stepping())
                self._until_backward.callback(weights.end_pass)
                self._until_backward.enter_context(weights.using(self.job.model))
            if weights or self._is_mixed:
                stack.enter_context(saving_weights_by_reference(self))
            output = step()
        if kind != "training" or self.job.training.is_manual or output is None:
            self._until_backward.close()
        return output

    @contextmanager
    def backward(self, loss: Tensor, *, accumulating: bool) -> Iterator[None]:
        # Replicated gradients can add up on each rank until the last micro-batch.
        buckets = [bucket for bucket in self._buckets if isinstance(bucket, ShardedBucket) or not accumulating]
        with (
            self._weights.stepping() if self._weights else nullcontext(),
            self._reducer.reducing(loss, buckets, is_last=not accumulating)
            if self._is_needed and buckets
            else nullcontext(),
        ):
            yield
        if self.job.training.precision == "16-mixed" and not accumulating:
            share_overflow(self.job)
        if not self.job.training.is_manual:
            self._until_backward.close()

    @contextmanager
    def _updating(self, optimizer: ShardedOptimizer) -> Iterator[None]:
        self.serve_all_gathers(Activity.PAUSED)
        with self._weights.released() if self._weights else nullcontext(), optimizer.updating():
            yield

    def _before_reducing(self, weights: Sequence[nn.Parameter] = ()) -> None:
        self.job.heap.limit()
        self.serve_all_gathers(Activity.PAUSED)

    def serve_all_gathers(self, activity: Activity) -> None:
        if self._weights and activity == Activity.FINISHED:
            self._weights.serve(activity)
            self._weights.end_pass()
        elif self._weights and self._weights.is_in_step and not self._is_gathered:
            self._weights.serve(activity)

    @contextmanager
    def _running_block(self, block: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            if (weights := self._weights) and not self._is_gathered:
                stack.enter_context(weights.using(block))
                if torch.is_grad_enabled() and not weights.is_in_step:  # a hook runs the model
                    stack.enter_context(saving_weights_by_reference(self))
            if self._is_mixed:
                stack.enter_context(attributes(self, _running=list(block.parameters())))
            yield

    # The source of the weights that autograd saves

    def viewed_by(self, tensor: Tensor) -> nn.Parameter | None:
        return self._weights.viewed_by(tensor) if self._weights else None

    def running(self) -> Iterable[nn.Parameter]:
        return (weight for weight in self._running if not shard_of(weight))

    def fetch(self, weight: nn.Parameter) -> Tensor:
        return self._weights.fetch(weight) if self._weights and weight in self._sharded else own_data(weight)

    # Full weights

    @contextmanager
    def gathered(self, *, fits: bool = True) -> Iterator[None]:
        if self._is_gathered or not self.has_sharded_weights:
            yield
            return
        self.serve_all_gathers(Activity.PAUSED)
        self.job.ranks.barrier("`gathered_weights()`")
        keep = None if fits else self._keeping_full(in_memory=False)
        with ExitStack() as stack:
            stack.enter_context(attributes(self, _is_gathered=True))
            if self._weights:
                stack.enter_context(self._weights.gather_all(keep))
            for shard in self._copies:
                device, full = shard.weight.device, shard.layout.join(shard.local)
                shard.set_full(keep(full) if keep else full.to(device))
                stack.callback(_shard_again, shard, device)
            yield
        heap.trim()

    def _keeping_full(self, *, in_memory: bool) -> Callable[[Tensor], Tensor]:
        """Returns a function that copies a gathered weight to the host."""
        return self.job.host_room() if in_memory else Spill(self.job.scratch, 0).keep

    def held(self) -> Held:
        return Held([shard.local for shard in self._weights.shards.values()] if self._weights else ())

    # Checkpoints

    def rank_files(self, save: ShardedSave) -> RankFiles:
        return saving.rank_files(save, self.job, self.settings.stage)

    def load_gradients(self, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        super().load_gradients({weight: saved for weight, saved in gradients.items() if weight not in self._sharded})
        for weight in filter(self._sharded.__contains__, gradients):
            part = self.job.placements.part_of(weight, gradients[weight])
            self._reducer.publish(weight, self._sharded[weight].as_gradient(weight, part))


def _by_block(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[nn.Module, list[nn.Parameter]]:
    """The model stands for the weights outside the blocks, and for those that a block shares with anything else."""
    block_of = {module: block for block in blocks for module in block.modules()}
    users: dict[nn.Parameter, set[nn.Module]] = {}
    for block in blocks:
        for weight in block.parameters():
            users.setdefault(weight, set()).add(block)
    for module in model.modules():
        for weight in module.parameters(recurse=False) if module not in block_of else ():
            users.setdefault(weight, set()).add(model)
    members: dict[nn.Module, list[nn.Parameter]] = {module: [] for module in (model, *blocks)}
    for weight in model.parameters():
        members[users[weight].pop() if len(users[weight]) == 1 else model].append(weight)
    return members


def _shard_again(shard: WeightShard, device: torch.device) -> None:
    full = shard.weight.data
    shard.drop_full(device)
    shard.write(full)
