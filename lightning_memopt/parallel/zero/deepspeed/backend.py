"""One run under ZeRO on DeepSpeed, from partitioning the model to giving it back. Importing this imports DeepSpeed."""

import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat import deepspeed
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.checkpoint.lazy import as_stored
from lightning_memopt.checkpoint.rank_files import RankFiles
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.device import heap
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.optim.fused import fused_on_cpu
from lightning_memopt.optim.parameters import load_state
from lightning_memopt.parallel.zero.deepspeed import config, disk, saving
from lightning_memopt.parallel.zero.deepspeed.gather_schedule import GatherSchedule
from lightning_memopt.parallel.zero.deepspeed.optimizer import ZeroOptimizer
from lightning_memopt.parallel.zero.deepspeed.shards import Shards
from lightning_memopt.parallel.zero.deepspeed.support import trainable
from lightning_memopt.parallel.zero.deepspeed.weights import PartitionedWeights
from lightning_memopt.parallel.zero.interface import Activity, Backend, Held, Job, ShardedSave, StepKind
from lightning_memopt.parallel.zero.saved_weights import saving_weights_by_reference
from lightning_memopt.parallel.zero.settings import ZeroSettings


class DeepSpeedBackend(Backend):
    name = "deepspeed"
    is_repeatable = False

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        super().__init__(settings, job)
        self.has_sharded_weights = settings.shards_weights
        self.optimizer: ZeroOptimizer | None = None
        self._weights = PartitionedWeights(job, is_on_disk=bool(settings.offload_path))
        self._shards: Shards | None = None
        self._blocks: Sequence[nn.Module] = ()
        self._evaluation: GatherSchedule | None = None
        self._is_gathered = self._was_built_partitioned = False
        self._evaluation_scope, self._hooks, self._resources = ExitStack(), ExitStack(), ExitStack()
        self._resources.enter_context(job.process_group())
        self._resources.enter_context(deepspeed.communicating(dist.get_backend(), job.ranks.data.process_group))

    # Setting up

    def building(self) -> AbstractContextManager[None]:
        """Surrounds the code that builds the model, and shards each module as it appears."""
        job, in_memory = self.job, ZeroSettings(3, self.settings.offload)
        self._was_built_partitioned = True
        return self._weights.building(
            config.build(in_memory, None, torch.get_default_dtype(), job.device, job.ranks.size, None)
        )

    @heap.trimming()  # else every copy that DeepSpeed makes and drops adds to the peak
    def shard(
        self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]
    ) -> None:
        job, model = self.job, self.job.model
        self._blocks = blocks
        self._was_built_partitioned = bool(self._weights.shards)
        trained = [
            weight for optimizer in optimizers for group in optimizer.param_groups for weight in trainable(group)
        ]
        dtype = (trained or list(model.parameters()))[0].dtype
        sizes = config.ModelSizes(_sizes(model), [sum(_sizes(block)) for block in blocks])
        swap_folder = self._swap_folder(sum(sizes.parameters), is_training=bool(optimizers))
        settings = config.build(self.settings, sizes, dtype, job.device, job.ranks.data.size, swap_folder)
        deepspeed.check_config(settings)
        with self._weights.collectively():
            if self.settings.stage == 3:
                if self._was_built_partitioned and self.settings.offload_device(weights=True) == "nvme":
                    deepspeed.move_weights_to_disk(model, settings)
                    self._weights.shards.clear()
                deepspeed.partition(model, settings)
                self._weights.watch(model.named_parameters())
            for optimizer in optimizers:
                self.optimizer = ZeroOptimizer(optimizer, blocks, settings, self._weights, job)
                self._shards = self.optimizer.shards
                self._hooks.enter_context(self.optimizer.use.watching(self.settings.stage))
                self._hooks.enter_context(fused_on_cpu(self.optimizer.engine.optimizer))
        self._weights.have_changed = False
        self._hooks.enter_context(self._weights.copyable())

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        if self.optimizer:
            self.optimizer.require_unchanged(optimizers)

    def close(self, *, in_step: bool) -> None:
        with self._resources, self._weights.collectively():
            if self._evaluation:
                self._evaluation.abandon()
            self._evaluation_scope.close()
            self._hooks.close()
            if self.optimizer and self._shards:
                if in_step:
                    self._release_all()
                self._shards.detach_from_engine()
                self.optimizer.engine.close()
                self.optimizer = None
            if in_step or self.settings.stage < 3:
                # Someone who built the model partitioned, or offloads to disk, does not want it in memory.
                is_large = self._was_built_partitioned or self.settings.offload_path
                self._weights.make_ordinary(self.job.host_room(in_memory=not is_large))

    def _swap_folder(self, elements: int, *, is_training: bool) -> Path | None:
        if not self.settings.offload_path:
            return None
        with self.job.ranks.failing_together():
            folder = self._resources.enter_context(disk.swap_folder(self.settings.offload_path))
        # Masters, a gradient and two moments; the weights; and every rank's full copy of them at the end.
        copies = (self.settings.offload == "all") + self.job.ranks.size
        self._require_disk_room(4 * self._trainable_elements() * is_training + copies * elements)
        return folder

    def _trainable_elements(self) -> int:
        return sum(weight.numel() for weight in self.job.model.parameters() if weight.requires_grad)

    def _require_disk_room(self, elements: int) -> None:
        """`elements` are float32, and spread over all ranks."""
        path, ranks = self.settings.offload_path, self.job.ranks
        assert path
        disks = ranks.gather((socket.gethostname(), path.stat().st_dev))
        with ranks.failing_together():
            disk.require_room(path, 4 * elements * disks.count(disks[ranks.rank]) // ranks.size)

    # Steps

    def forward(self, step: Callable[[], Any], kind: StepKind, *, accumulating: bool) -> Any:
        self._sync_buffers(kind, accumulating=accumulating)
        if self.settings.stage < 3:
            return self.optimizer.engine.forward(step) if self.optimizer and kind == "training" else step()
        with attributes(self._weights, is_in_step=True), saving_weights_by_reference(self._weights):
            if not (self.optimizer and kind == "training"):
                return step() if self._is_gathered else self._evaluate(step)
            if self.settings.offload_path and not self.optimizer.has_stepped:
                self._require_disk_room(3 * self._trainable_elements())  # the first step makes the remaining files
            return self.optimizer.engine.forward(step)

    @contextmanager
    def backward(self, loss: Tensor, *, accumulating: bool) -> Iterator[None]:
        assert self.optimizer
        self.optimizer.has_gradient = True
        if self.settings.stage > 1 and self.job.ranks.size > 1:
            self.optimizer.use.require_same_graph(loss, self.settings.stage)
        with (
            attributes(self.optimizer.use, is_expected=True),
            self._weights.collectively(),
            self.job.placements.local(),
        ):
            yield

    def _evaluate(self, step: Callable[[], Any]) -> Any:
        evaluation = self._begin_evaluation()
        evaluation.begin_step()
        output = step()
        evaluation.end_step()
        return output

    def serve_all_gathers(self, activity: Activity) -> None:
        if activity == Activity.PAUSED and self._evaluation:
            self._evaluation.pause()
        elif activity == Activity.FINISHED and self.settings.stage == 3 and not self._is_gathered:
            self._begin_evaluation().finish()
            self._evaluation = None
            self._evaluation_scope.close()

    def _begin_evaluation(self) -> GatherSchedule:
        if not self._evaluation:
            self._release_all()
            self._evaluation_scope.enter_context(self.suspended())
            self._evaluation = GatherSchedule(
                self.job.model, self._blocks, self.job.ranks.world, self._weights.collectively
            )
        return self._evaluation

    def suspended(self) -> AbstractContextManager[None]:
        """Within this context, which a rank may enter alone, modules do not gather their weights."""
        return self.optimizer.engine.hooks_off() if self.optimizer and self.settings.stage == 3 else nullcontext()

    def _release_all(self) -> None:
        if self.optimizer and self.settings.stage == 3:
            self.optimizer.engine.release_all()

    # Full weights

    @contextmanager
    def gathered(self, *, fits: bool = True) -> Iterator[None]:
        if self._is_gathered or self.settings.stage < 3 or not fits:
            yield
            return
        if self._evaluation:
            raise ConfigurationError(
                "Under DeepSpeed's zero_stage=3, weights cannot be gathered between the batches of an evaluation. Do "
                'it in a hook at the start or the end of the epoch, or set zero_backend="torch".'
            )
        self.job.ranks.barrier("`gathered_weights()`")
        self._release_all()
        with (
            attributes(self, _is_gathered=True),
            self.suspended(),
            self._weights.gathered(list(self.job.model.parameters()), changed=True),
        ):
            yield

    def held(self) -> Held:
        gradients, optimizer = self.optimizer.engine.held() if self.optimizer else ([], [])
        return Held([deepspeed.partition_of(weight) for weight in self._weights.shards], gradients, optimizer)

    # Checkpoints

    def rank_files(self, save: ShardedSave) -> RankFiles:
        assert self._shards
        with self.job.placements.as_parts(self.job.model.parameters()):
            if self.optimizer:
                self.optimizer.adopt_changes()
            return saving.rank_files(save, self._shards, self._weights, self.settings.stage, self.job)

    def saved_value(self, weight: nn.Parameter) -> Tensor:
        """A 16-bit weight is saved as its float32 master, which `load_state_dict` rounds back."""
        with self.job.placements.as_parts([weight]):
            part = self._weights.full_value(weight)
        return self.job.placements.on_first_rank(weight, self._shards.precise(weight, part) if self._shards else part)

    def accumulated_gradients(self, weights: Sequence[nn.Parameter]) -> Iterator[tuple[nn.Parameter, Tensor]]:
        assert self.optimizer
        return self.optimizer.accumulated_gradients()

    def load_gradients(self, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        assert self.optimizer
        self.optimizer.load_gradients(gradients)

    def load_optimizers(self, states: Mapping[Optimizer, OptimizerState], weights: Mapping[str, Any]) -> None:
        """The original takes the hyper-parameters, and the inner optimizer the state."""
        assert self.optimizer
        for optimizer, saved in states.items():
            load_state(optimizer, OptimizerState(saved.groups))
            self.optimizer.load_state(saved.state)
        if precise := {
            weight: as_stored(self.job.placements.part_of(weight, weights[name]))
            for weight, name in self.optimizer.names.items()
            if name in weights and weights[name].dtype != weight.dtype and weights[name].shape == weight.shape
        }:
            with self.job.placements.as_parts(self.job.model.parameters()):
                self.optimizer.update_masters(precise)


def _sizes(module: nn.Module) -> list[int]:
    return [weight.numel() for weight in module.parameters()]
