"""The interface of a backend for data parallelism, as one device and DistributedDataParallel implement it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.ddp import Ignored, ignored_by_ddp
from lightning_memopt._compat.torch import broadcast_together
from lightning_memopt.blocks.policy import Gathering
from lightning_memopt.checkpoint.rank_files import RankFiles
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.device.heap import Heap
from lightning_memopt.device.relocation import Spill
from lightning_memopt.errors import CheckpointError, ConfigurationError, Notices
from lightning_memopt.optim.parameters import load_states, weight_names
from lightning_memopt.parallel.placements import Placements
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.shard import DerivedShards, is_placeholder
from lightning_memopt.parallel.sharded_parameter import own_data, own_grad, set_own_grad
from lightning_memopt.parallel.sharded_tensor import is_sharded, on_first_rank
from lightning_memopt.parallel.zero.settings import Training, ZeroSettings

StepKind = Literal["training", "evaluation", "prediction"]


class Activity(IntEnum):
    """Says how busy a rank is, where ranks agree on the weights to gather."""

    FINISHED = 0  # has no batch left
    PAUSED = 1  # is between steps, or about to enter another collective, within which it could not serve
    WORKING = 2


@dataclass
class Job:
    """Holds what stays the same throughout a run."""

    model: nn.Module
    training: Training
    ranks: Ranks
    device: torch.device
    placements: Placements
    copies: DerivedShards
    notices: Notices
    heap: Heap
    scratch: Path  # a local folder with room for full tensors
    room: Callable[[torch.device], int]  # how many bytes a rank may take there for them
    process_group: Callable[[], AbstractContextManager[None]]  # provides one on a single device
    shares_update: bool = False  # whether each data-parallel rank updates a part of the weights for all

    def ignored(self) -> Ignored:
        """Returns the weights and buffers that stay each rank's own."""
        return ignored_by_ddp(self.model) if self.ranks.size > 1 else Ignored()

    def sparse_weights(self) -> set[nn.Parameter]:
        """Returns those whose gradients are sparse."""
        modules = (module for module in self.model.modules() if getattr(module, "sparse", None) is True)
        return {weight for module in modules for weight in module.parameters(recurse=False)}

    def host_room(self, *, in_memory: bool = True) -> Callable[[Tensor], Tensor]:
        """Returns a function that copies a full tensor to the host, or to a mapped file if memory is short."""
        spill = Spill(self.scratch, in_memory * self.room(torch.device("cpu")))

        def keep(tensor: Tensor) -> Tensor:
            try:
                return spill.keep(tensor)
            except CheckpointError as error:  # the trained weights must not be lost over it
                self.notices.say("spill", f"{error}. The full model is kept in memory instead.")
                return tensor.to("cpu", copy=True)

        return keep

    def require_values(self, weight: nn.Parameter) -> None:
        """An assignment to `.data` is the one use of a sharded tensor that PyTorch lets nobody intercept."""
        if type(weight) is nn.Parameter and is_placeholder(weight):
            raise ConfigurationError(
                f"A sharded tensor was assigned to the `.data` of {weight_names(self.model).get(weight)}, which "
                "is full. Write `weight.data.copy_(tensor)` instead of `weight.data = tensor`."
            )


@dataclass(frozen=True)
class ShardedSave:
    """Asks each rank for its files. `checkpoint` has the Parameters themselves."""

    checkpoint: Mapping[str, Any]
    optimizers: Sequence[Optimizer]
    token: str  # the same on all ranks, and different for each save


class Held(NamedTuple):
    """Lists the tensors that a rank has besides those that users can see."""

    weights: Sequence[Tensor] = ()
    gradients: Sequence[Tensor] = ()
    optimizer: Sequence[Tensor] = ()


class Backend:
    """Keeps the full model on every rank, and leaves the gradients to the training loop's DDP wrapper.

    A backend that shards overrides what it must. Every rank must call each method.
    """

    name: str | None = None
    is_repeatable = True  # whether a step on one device that has failed can be taken back

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        self.settings, self.job = settings, job
        self.mesh = job.ranks.mesh if settings.group_size else job.ranks.mesh.flattened()
        self.gathering: Gathering | None = None  # a context that a block must run in, also when it is recomputed
        self.has_sharded_weights = False
        self.offloaded_bytes = 0
        self.limits: list[str] = []  # what the report should say is not sharded
        self._buffers_are_due = True

    def shard(
        self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]
    ) -> None:
        """Takes over the model and its optimizers, which keep their Parameters. It may shard averaged copies too."""

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Adapts to weights and optimizers that have changed since the last batch."""

    def close(self, *, in_step: bool) -> None:
        """Leaves an ordinary model, unless its weights are sharded and the ranks are no longer `in_step`."""

    def forward(self, step: Callable[[], Any], kind: StepKind, *, accumulating: bool) -> Any:
        return step()

    def backward(self, loss: Tensor, *, accumulating: bool) -> AbstractContextManager[None]:
        """Surrounds a backward pass whose gradients count."""
        return nullcontext()

    def serve_all_gathers(self, activity: Activity) -> None:
        """Takes part in the other ranks' all-gathers for as long as any is busier than this one."""

    def gathered(self, *, fits: bool = True) -> AbstractContextManager[None]:
        """Within this context weights are full, and changes to them are kept. Unless they `fit`, it is only tried."""
        return nullcontext()

    def held(self) -> Held:
        return Held()

    def saved_value(self, weight: nn.Parameter) -> Tensor:
        """Returns what a checkpoint should hold of it. Only the first rank need get the values."""
        return on_first_rank(weight.detach())

    def rank_files(self, save: ShardedSave) -> RankFiles:
        raise NotImplementedError

    def load_optimizers(self, states: Mapping[Optimizer, OptimizerState], weights: Mapping[str, Any]) -> None:
        """`weights` are the checkpoint's, which may have digits that the model's dtype could not hold."""
        load_states(states)

    def accumulated_gradients(self, weights: Sequence[nn.Parameter]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Yields the mean over the ranks of each gradient that any has, between two batches of an optimizer step.

        Only the first rank need get the values.
        """
        data, device = self.job.ranks.data, self.job.device
        are_there = self.job.ranks.world.highest([own_grad(weight) is not None for weight in weights])
        for weight in (weight for weight, is_there in zip(weights, are_there, strict=True) if is_there):
            gradient = own_grad(weight)
            if gradient is None or is_sharded(gradient):  # which is reduced already, within its group
                own = torch.zeros(own_data(weight).shape, dtype=weight.dtype, device=device)
                if gradient is not None:
                    gradient.shard.layout.cut(own).copy_(gradient.shard.local).div_(self.mesh.replicate.size)
            else:
                own = gradient.detach().to_dense()
                own = own if data.size == 1 else own.to(device).contiguous() / data.size
            if data.size > 1:
                dist.all_reduce(own, group=data.process_group)
            yield weight, self.job.placements.on_first_rank(weight, own)

    def load_gradients(self, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        """Gives each rank the mean, to which its next batches add."""
        sparse = self.job.sparse_weights()
        for weight, saved in gradients.items():
            gradient = torch.empty_like(own_data(weight)).copy_(self.job.placements.part_of(weight, saved))
            set_own_grad(weight, gradient.to_sparse(1) if weight in sparse else gradient)

    def _sync_buffers(self, kind: StepKind, *, accumulating: bool) -> None:
        """Broadcasts them when DDP would: before a forward that follows a synchronized training step."""
        job = self.job
        is_due = self._buffers_are_due and job.training.broadcast_buffers and job.ranks.size > 1
        own = job.ignored().not_broadcast if is_due else ()
        if is_due and (buffers := [buffer for buffer in job.model.buffers() if buffer not in own]):
            with torch.no_grad():
                broadcast_together(buffers)
        self._buffers_are_due = kind == "training" and not accumulating
