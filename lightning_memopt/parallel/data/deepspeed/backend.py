"""One run under ZeRO on DeepSpeed, from partitioning the model to giving it back. Importing this imports DeepSpeed."""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat import deepspeed
from lightning_memopt._native import returning_freed_memory
from lightning_memopt._optimizer_step import fused_on_cpu
from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint.lazy import as_stored
from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel import state
from lightning_memopt.parallel.data.base import DataParallel, Job, ShardedSave, StepKind, Update
from lightning_memopt.parallel.data.deepspeed import config, disk, saving
from lightning_memopt.parallel.data.deepspeed.evaluation import Evaluation
from lightning_memopt.parallel.data.deepspeed.gradients import ShardedGradient
from lightning_memopt.parallel.data.deepspeed.optimizer import ZeroOptimizer
from lightning_memopt.parallel.data.deepspeed.shards import Shards
from lightning_memopt.parallel.data.deepspeed.step import ZeroStep
from lightning_memopt.parallel.data.deepspeed.support import trainable
from lightning_memopt.parallel.data.deepspeed.weights import PartitionedWeights
from lightning_memopt.parallel.data.saved_weights import saving_weights_by_reference
from lightning_memopt.parallel.data.settings import ZeroSettings


class DeepSpeedBackend(DataParallel):
    name = "deepspeed"
    is_repeatable = False

    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        super().__init__(settings, job)
        self.needs_same_graph = settings.stage > 1
        self._weights = PartitionedWeights(job)
        self._optimizer: ZeroOptimizer | None = None
        self._step: ZeroStep | None = None
        self._shards: Shards | None = None
        self._blocks: Sequence[nn.Module] = ()
        self._evaluation: Evaluation | None = None
        self._is_gathered = self._was_built_partitioned = False
        self._evaluation_scope, self._hooks, self._resources = ExitStack(), ExitStack(), ExitStack()
        self._resources.enter_context(job.process_group())
        self._resources.enter_context(deepspeed.communicating(dist.get_backend(), job.ranks.data.process_group))

    # Setting up

    def building(self) -> AbstractContextManager[None]:
        job, in_memory = self.job, ZeroSettings(3, self.settings.offload)
        self._was_built_partitioned = True
        return self._weights.building(
            config.build(in_memory, None, torch.get_default_dtype(), job.device, job.ranks.size, None)
        )

    @returning_freed_memory()  # else every copy that DeepSpeed makes and drops adds to the peak
    def shard(self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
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
                self._optimizer = ZeroOptimizer(optimizer, blocks, settings, self._weights, job)
                self._step, self._shards = ZeroStep(self._optimizer, job), self._optimizer.shards
                self._hooks.enter_context(self._optimizer.use.watching(self.settings.stage))
                self._hooks.enter_context(fused_on_cpu(self._optimizer.engine.optimizer))
        self._weights.have_changed = False
        self._hooks.enter_context(self._weights.copyable())

    def follow(self, optimizers: Sequence[Optimizer]) -> str | None:
        is_between_steps = self._step and not self._step.has_gradient
        return self._optimizer.change_in(optimizers) if self._optimizer and is_between_steps else None

    def close(self, *, in_step: bool) -> None:
        with self._resources, self._weights.collectively():
            if self._evaluation:
                self._evaluation.abandon()
            self._evaluation_scope.close()
            self._hooks.close()
            if self._optimizer and self._shards:
                if in_step:
                    self._release_all()
                self._shards.detach_from_engine()
                self._optimizer.engine.close()
                self._optimizer = self._step = None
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
            return self._optimizer.engine.forward(step) if self._optimizer and kind == "training" else step()
        with attributes(self._weights, is_in_step=True), saving_weights_by_reference(self._weights):
            if not (self._optimizer and kind == "training"):
                return step() if self._is_gathered else self._evaluate(step)
            if self.settings.offload_path and not self._optimizer.has_stepped:
                self._require_disk_room(3 * self._trainable_elements())  # the first step makes the remaining files
            return self._optimizer.engine.forward(step)

    @contextmanager
    def backward(self, loss: Tensor, *, accumulating: bool) -> Iterator[None]:
        assert self._optimizer and self._step
        self._step.has_gradient = True
        if self.settings.stage > 1 and self.job.ranks.size > 1:
            self._optimizer.use.require_same_graph(loss, self.settings.stage)
        with attributes(self._optimizer.use, is_expected=True), self._weights.collectively():
            yield

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], update: Update, **kwargs: Any) -> Any:
        assert self._step
        return self._step(optimizer, closure, update, **kwargs)

    def _evaluate(self, step: Callable[[], Any]) -> Any:
        evaluation = self._begin_evaluation()
        evaluation.begin_step()
        output = step()
        evaluation.end_step()
        return output

    def pause(self) -> None:
        if self._evaluation:
            self._evaluation.pause()

    def finish_evaluation(self) -> None:
        if self.settings.stage == 3 and not self._is_gathered:
            self._begin_evaluation().finish()
            self._evaluation = None
            self._evaluation_scope.close()

    def _begin_evaluation(self) -> Evaluation:
        if not self._evaluation:
            self._release_all()
            self._evaluation_scope.enter_context(self.suspended())
            self._evaluation = Evaluation(
                self.job.model, self._blocks, self.job.ranks.world, self._weights.collectively
            )
        return self._evaluation

    def suspended(self) -> AbstractContextManager[None]:
        return self._optimizer.engine.hooks_off() if self._optimizer and self.settings.stage == 3 else nullcontext()

    def _release_all(self) -> None:
        if self._optimizer and self.settings.stage == 3:
            self._optimizer.engine.release_all()

    # Gradients

    def grad_norm(self, weights: Iterable[nn.Parameter]) -> Tensor:
        return self._step.grad_norm() if self._step else super().grad_norm(weights)

    def clip_by_norm(self, weights: Sequence[nn.Parameter], limit: float) -> None:
        assert self._step
        self._step.clip(ShardedGradient.clip_by_norm, limit)

    def clip_by_value(self, weights: Sequence[nn.Parameter], limit: float) -> None:
        assert self._step
        self._step.clip(ShardedGradient.clip_by_value, limit)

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

    def held(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        gradients, optimizer = self._optimizer.engine.held() if self._optimizer else ([], [])
        return [deepspeed.partition_of(weight) for weight in self._weights.shards], gradients, optimizer

    # Checkpoints

    @property
    def writes_shards(self) -> bool:
        return self._shards is not None

    def before_saving(self) -> None:
        if self._optimizer:
            self._optimizer.adopt_changes()

    def write_shards(self, save: ShardedSave) -> None:
        assert self._shards
        saving.write(save, self._shards, self._weights, self.settings.stage, self.job)

    def full_value(self, weight: nn.Parameter) -> Tensor:
        return self._weights.full_value(weight)

    def saved_value(self, weight: nn.Parameter) -> Tensor:
        """A 16-bit weight is saved as its float32 master, which `load_state_dict` rounds back."""
        full = self.full_value(weight)
        return self._shards.precise(weight, full) if self._shards else full

    def load_optimizer(self, optimizer: Optimizer, saved: OptimizerState) -> None:
        """The original takes the hyper-parameters, and the inner optimizer the state."""
        assert self._optimizer
        state.load_state(optimizer, OptimizerState(saved.groups))
        self._optimizer.load_state(saved.state)

    def load_precise_weights(self, saved: Mapping[str, Any]) -> None:
        assert self._optimizer
        precise = {
            weight: as_stored(saved[name])
            for weight, name in self._optimizer.names.items()
            if name in saved and saved[name].dtype != weight.dtype and saved[name].shape == weight.shape
        }
        if precise:
            self._optimizer.update_masters(precise)


def _sizes(module: nn.Module) -> list[int]:
    return [weight.numel() for weight in module.parameters()]
