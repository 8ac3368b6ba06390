"""Shards buckets of weights with FSDP2, which stores, offloads, all-gathers and reduce-scatters them.

FSDP2 is applied to modules of our own, which only hold the buckets. On the user's modules it would replace their
Parameters and their classes, forbid copies, and hang unless every rank ran the same modules in the same order.
"""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.overrides import TorchFunctionMode

from lightning_memopt._compat.torch import (
    FSDP,
    empty_host_cache,
    finish_fsdp_reductions,
    fsdp_shards,
    initialize_fsdp,
    pin_fsdp_shards,
    start_fsdp_reduction,
    take_memory,
    users_of,
    with_local_tensor,
)
from lightning_memopt.device import device_of
from lightning_memopt.device.pinning import pin_together
from lightning_memopt.device.relocation import relocate
from lightning_memopt.device.state_files import can_stream
from lightning_memopt.parallel.layout import FlatCut, Layout, start_broadcast
from lightning_memopt.parallel.mesh import Mesh
from lightning_memopt.parallel.shard import Shard
from lightning_memopt.parallel.sharded_parameter import own_data
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, local_of
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.torch import gloo
from lightning_memopt.parallel.zero.torch.buckets import Tensors
from lightning_memopt.parallel.zero.torch.placement import OffloadPlacement


def can_shard(weight: nn.Parameter) -> bool:
    is_ordinary = type(weight) is nn.Parameter and weight.layout == torch.strided and weight.is_floating_point()
    return is_ordinary and weight.numel() > 1


class _BucketModule(nn.Module):
    """Has no forward."""


class _OffloadingInto(TorchFunctionMode):
    """Gives FSDP2's copies to the host these storages, where each would pin a block of its own."""

    def __init__(self, storages: Iterable[torch.UntypedStorage | None]) -> None:
        super().__init__()
        self._storages = iter(storages)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.to and args[1:] == (torch.device("cpu"),) and kwargs == {"non_blocking": True}:
            source, storage = args[0], next(self._storages, None)
            if storage is None or users_of(storage) or storage.nbytes() < source.nbytes:
                return source.to("cpu")  # it was frozen at first, or the user has kept its last gradient
            target = source.new_empty(0, device="cpu").set_(storage, 0, source.shape)
            return target.copy_(source, non_blocking=True)
        return function(*args, **kwargs or {})


class Fsdp:
    """Owns the buckets of one model, which share FSDP2's streams."""

    def __init__(self, job: Job, mesh: Mesh, placement: OffloadPlacement, offloads_weights: bool) -> None:
        FSDP.require()
        self.job, self.mesh, self.placement = job, mesh, placement
        self.crosses_groups = False  # whether the reduction that starts next does
        self._offloads_weights = offloads_weights
        # FSDP2's own hybrid mode keeps what has not crossed the groups out of `.grad`, and out of a checkpoint.
        self._mesh = mesh.device_mesh(job.device)["shard"]
        self._root = _BucketModule()
        self.pinned_shards: dict[nn.Parameter, torch.UntypedStorage] = {}
        self.pinned_gradients: dict[nn.Parameter, torch.UntypedStorage] = {}

    def pin(self, weights: Sequence[nn.Parameter]) -> None:
        """Takes the host memory for the offloaded ones, before they are added. FSDP2 would pin each apart."""
        job = self.job
        if not device_of(job.device).is_asynchronous or self.placement.files:
            return
        offloaded = list(filter(self.placement.is_offloaded, weights))
        trained = [weight for weight in offloaded if weight.requires_grad and job.training.is_fitting]
        ranks = self.mesh.shard.size
        try:
            storages = pin_together([each.nbytes // len(each) * -(-len(each) // ranks) for each in offloaded + trained])
        except OSError as error:
            job.notices.say("pinning", f"The offloaded state is in pageable memory, which is slower, as {error}.")
        else:
            self.pinned_shards = dict(zip(offloaded, storages, strict=False))
            self.pinned_gradients = dict(zip(trained, storages[len(offloaded) :], strict=True))

    def add(self, weights: Sequence[nn.Parameter], values: Sequence[Tensor]) -> Any:
        offload, files = self.placement.is_offloaded(weights[0]), self.placement.files_for(weights[0])
        module: Any = _BucketModule()
        for index, value in enumerate(values):
            module.register_parameter(f"weight{index}", nn.Parameter(value))
        policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
        fully_shard(module, mesh=self._mesh, offload_policy=policy)
        if weights[0] in self.pinned_shards:
            pin_fsdp_shards(module, [self.pinned_shards[weight] for weight in weights])
        for sharing in fsdp_shards(module) if files and self._offloads_weights else ():
            if files and can_stream(sharing[0]):
                relocate(sharing, files.copy_of)
        if dist.get_backend() == "gloo":
            module.set_custom_all_gather(gloo.AllGather())
            module.set_custom_reduce_scatter(gloo.ReduceScatter())
        if self.mesh.replicate.size > 1:
            module.set_all_reduce_hook(self._average_over_replicas)
        self._root.add_module(f"bucket{len(list(self._root.children()))}", module)
        return module

    def _average_over_replicas(self, shards: Tensor) -> None:
        if self.crosses_groups:
            dist.all_reduce(shards.div_(self.mesh.replicate.size), group=self.mesh.replicate.process_group)

    def start(self) -> None:
        """Follows the last `add`."""
        fully_shard(self._root, mesh=self._mesh)
        initialize_fsdp(self._root)

    def finish_reductions(self) -> None:
        finish_fsdp_reductions(self._root)

    def close(self) -> None:
        """Unpins what no bucket refers to any more."""
        del self._root
        if self.pinned_shards:
            self.pinned_shards, self.pinned_gradients = {}, {}
            device_of(self.job.device).synchronize()
            gc.collect()  # FSDP2's objects refer to each other
            empty_host_cache()


class ShardedBucket:
    """Gives each rank some rows of each weight, taken from the first rank's values."""

    def __init__(self, weights: Sequence[nn.Parameter], names: Mapping[nn.Parameter, str], fsdp: Fsdp) -> None:
        job = fsdp.job
        self.weights, self._names, self._fsdp = list(weights), names, fsdp
        self.cuts = {weight: FlatCut.by_rows(weight.shape, fsdp.mesh.shard, job.device) for weight in weights}
        self._strides = {weight: torch.empty_like(weight, device="meta").stride() for weight in weights}
        values = [weight.detach().to(job.device) for weight in weights]
        for wait in [start_broadcast(value, 0, job.ranks.data) for value in values]:
            wait()
        self._is_offloaded = fsdp.placement.is_offloaded(weights[0])
        self._module = fsdp.add(weights, [value.contiguous() for value in values])
        self._sharded: dict[nn.Parameter, Any] = dict(zip(weights, self._module.parameters(), strict=True))
        self._unsharded: dict[nn.Parameter, nn.Parameter] = {}
        self._sizes: dict[nn.Parameter, int] = {}
        self._reducing: list[nn.Parameter] = []
        self._pending: Any = None

    def local(self, weight: nn.Parameter) -> Tensor:
        with torch.no_grad():
            return self._sharded[weight].to_local().detach().flatten()

    # Gathering

    def prefetch(self) -> None:
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor could never be trained again
            self._pending = self._pending or self._module.unshard(async_op=True)

    def gather(self, keep: Callable[[nn.Parameter, Tensor], Tensor] | None = None) -> Tensors:
        """Returns what `keep` makes of each full weight. FSDP2 frees those at once, whoever still refers to them."""
        self._fsdp.job.heap.limit()
        self.prefetch()
        with torch.inference_mode(False), torch.no_grad():
            self._pending, _ = None, self._pending.wait()
            self._unsharded = dict(zip(self.weights, self._module.parameters(), strict=True))
            kept = {weight: (keep or self._take)(weight, full.detach()) for weight, full in self._unsharded.items()}
            self._module.reshard()
        return kept

    def cancel_prefetch(self) -> None:
        if self._pending:
            self.gather(lambda _, full: full)

    def _take(self, weight: nn.Parameter, full: Tensor) -> Tensor:
        if full.stride() == self._strides[weight]:
            return take_memory(full)
        return full.new_empty_strided(full.shape, self._strides[weight]).copy_(full)

    # For weights that stay full on every rank

    def keep_full(self) -> None:
        for weight in self.weights:
            weight.data = weight.data.to(self._fsdp.job.device)
        self.gather(lambda weight, full: weight.detach().copy_(full))
        self.free_shards()

    def free_shards(self) -> None:
        """They would be a second copy. Offloaded ones stay, as pinning memory is slow."""
        for weight in () if self._is_offloaded else self.weights:
            storage = self.local(weight).untyped_storage()
            self._sizes[weight] = storage.nbytes()
            storage.resize_(0)

    def to_update(self, weight: nn.Parameter) -> Tensor:
        """Returns this rank's rows of a full weight, where the optimizer steps them."""
        rows = self.cuts[weight].cut(weight.detach())
        return self.local(weight).copy_(rows) if self._is_offloaded and not rows.is_cpu else rows

    def publish(self, updated: Mapping[nn.Parameter, Tensor]) -> None:
        """Overwrites the full weights with every rank's `updated` rows."""
        for weight in self.weights:
            if weight in self._sizes:
                self._sharded[weight].to_local().untyped_storage().resize_(self._sizes[weight])
            if weight in updated:
                self.local(weight).copy_(updated[weight])
        self.gather(lambda weight, full: weight.detach().copy_(full) if weight in updated else full)
        self.free_shards()

    # Reducing

    def start_reduction(self, gradients: Tensors, earlier: Tensors, *, is_last: bool) -> None:
        mesh = self._fsdp.mesh
        self._fsdp.crosses_groups = is_last and mesh.replicate.size > 1
        with torch.no_grad():
            for weight in list(earlier) if self._fsdp.crosses_groups else ():  # so that it crosses with the rest
                full = gradients[weight] = gradients[weight].contiguous()
                self.cuts[weight].cut(full).add_(local_of(earlier.pop(weight)).to(full.device), alpha=mesh.shard.size)
            self._reducing, fresh = list(gradients), gradients.keys() - earlier.keys()
            for weight in self._reducing:
                self._unsharded[weight].grad = gradients.pop(weight).detach()
                self._sharded[weight].grad = self._to_add_to(weight, earlier.get(weight))
        pinned = self._fsdp.pinned_gradients
        storages = [pinned.get(each) for each in self.weights if each in fresh]
        with _OffloadingInto(storages) if any(each is not None for each in storages) else nullcontext():
            start_fsdp_reduction(self._module)

    def _to_add_to(self, weight: nn.Parameter, earlier: Tensor | None) -> Tensor | None:
        """FSDP2 adds the reduced gradient to the one that it finds, which may be on a file."""
        sharded, files = self._sharded[weight], self._fsdp.placement.files_for(weight)
        layout = sharded.to_local().detach()
        if earlier is not None:
            local = local_of(earlier).detach().to(layout.device).view(layout.shape)
        elif files and can_stream(layout):
            files.write(local := files.empty_like(layout), torch.zeros_like(layout))
        else:
            return None
        return with_local_tensor(sharded, local)

    def reduced(self) -> Tensors:
        """Follows `Fsdp.finish_reductions`."""
        results: Tensors = {}
        for weight in self._reducing:
            sharded = self._sharded[weight]
            results[weight], sharded.grad = self._gradient(weight, sharded.grad.to_local().flatten()), None
        self._reducing = []
        return results

    def as_gradient(self, weight: nn.Parameter, full: Tensor) -> Tensor:
        """Returns this rank's rows of a gradient that is reduced already, where a reduction would leave them."""
        files, like = self._fsdp.placement.files_for(weight), self._sharded[weight].to_local()
        local = self.cuts[weight].cut(full).to(like.device, like.dtype, copy=True)
        return self._gradient(weight, files.copy_of(local) if files and can_stream(local) else local)

    def _gradient(self, weight: nn.Parameter, local: Tensor) -> Tensor:
        name = f"the gradient of {self._names[weight]}"
        return ShardedTensor(Shard(local, Layout.of(self.cuts[weight]), name, self._fsdp.job.ranks), own_data(weight))
