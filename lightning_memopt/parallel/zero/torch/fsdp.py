"""Shards buckets of weights with FSDP2, which stores, offloads, all-gathers and reduce-scatters them.

FSDP2 is applied to modules of our own, which only hold the buckets. On the user's modules it would replace their
Parameters and their classes, forbid copies, and hang unless every rank ran the same modules in the same order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from lightning_memopt._compat.torch import (
    FSDP,
    finish_fsdp_reductions,
    fsdp_shards,
    initialize_fsdp,
    start_fsdp_reduction,
    take_memory,
    with_local_tensor,
)
from lightning_memopt.device import device_of
from lightning_memopt.device.relocation import relocate
from lightning_memopt.device.state_files import can_stream
from lightning_memopt.parallel.layout import FlatLayout, start_broadcast
from lightning_memopt.parallel.shard import Shard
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


class Fsdp:
    """Owns the buckets of one model, which share FSDP2's streams."""

    def __init__(self, job: Job, placement: OffloadPlacement, offloads_weights: bool) -> None:
        FSDP.require()
        self.job, self.placement = job, placement
        self._offloads_weights = offloads_weights
        group: Any = job.ranks.data.process_group or dist.group.WORLD
        self._mesh = DeviceMesh.from_group(group, job.device.type)
        self._root = _BucketModule()

    def add(self, values: Sequence[Tensor], *, offload: bool) -> Any:
        files = self.placement.files if offload else None
        module: Any = _BucketModule()
        for index, value in enumerate(values):
            module.register_parameter(f"weight{index}", nn.Parameter(value))
        pins = device_of(self.job.device).is_asynchronous and not files
        policy = CPUOffloadPolicy(pin_memory=pins) if offload else OffloadPolicy()
        fully_shard(module, mesh=self._mesh, offload_policy=policy)
        for sharing in fsdp_shards(module) if files and self._offloads_weights else ():
            if files and can_stream(sharing[0]):
                relocate(sharing, files.copy_of)
        if dist.get_backend() == "gloo":
            module.set_custom_all_gather(gloo.AllGather())
            module.set_custom_reduce_scatter(gloo.ReduceScatter())
        self._root.add_module(f"bucket{len(list(self._root.children()))}", module)
        return module

    def start(self) -> None:
        """Follows the last `add`."""
        fully_shard(self._root, mesh=self._mesh)
        initialize_fsdp(self._root)

    def finish_reductions(self) -> None:
        finish_fsdp_reductions(self._root)


class ShardedBucket:
    """Gives each rank some rows of each weight, taken from the first rank's values."""

    def __init__(self, weights: Sequence[nn.Parameter], names: Mapping[nn.Parameter, str], fsdp: Fsdp) -> None:
        job = fsdp.job
        self.weights, self._names, self._fsdp = list(weights), names, fsdp
        self.layouts = {weight: FlatLayout.by_rows(weight.shape, job.ranks.data, job.device) for weight in weights}
        self._strides = {weight: torch.empty_like(weight, device="meta").stride() for weight in weights}
        values = [weight.detach().to(job.device) for weight in weights]
        for wait in [start_broadcast(value, 0, job.ranks.data) for value in values]:
            wait()
        self._is_offloaded = fsdp.placement.is_offloaded(weights[0])
        self._module = fsdp.add([value.contiguous() for value in values], offload=self._is_offloaded)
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

    def start_reduction(self, gradients: Tensors, earlier: Mapping[nn.Parameter, Tensor]) -> None:
        self._reducing = list(gradients)
        with torch.no_grad():
            for weight in self._reducing:
                self._unsharded[weight].grad = gradients.pop(weight).detach()
                self._sharded[weight].grad = self._to_add_to(weight, earlier.get(weight))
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
            sharded, name = self._sharded[weight], f"the gradient of {self._names[weight]}"
            local, sharded.grad = sharded.grad.to_local().flatten(), None
            results[weight] = ShardedTensor(Shard(local, self.layouts[weight], name, self._fsdp.job.ranks), weight)
        self._reducing = []
        return results
