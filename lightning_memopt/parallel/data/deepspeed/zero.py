"""One run of the Trainer under ZeRO, from partitioning the model to giving it back whole."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat import deepspeed
from lightning_memopt._compat.torch import broadcast_together
from lightning_memopt._native import returning_freed_memory
from lightning_memopt._notices import Notices
from lightning_memopt._optimizer_step import fused_on_cpu
from lightning_memopt._scoped import attributes
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.data.deepspeed import config, disk, weights
from lightning_memopt.parallel.data.deepspeed.evaluation import Evaluation
from lightning_memopt.parallel.data.deepspeed.optimizer import ZeroOptimizer
from lightning_memopt.parallel.data.deepspeed.shards import Shards
from lightning_memopt.parallel.elementwise import check_optimizer
from lightning_memopt.parallel.layout import full_shape
from lightning_memopt.parallel.ranks import Ranks


class Zero:
    """Every method is for all ranks to call."""

    def __init__(
        self, settings: config.ZeroSettings, model: nn.Module, ranks: Ranks, device: torch.device, notices: Notices
    ) -> None:
        if deepspeed.accelerator_name() != device.type:
            raise ConfigurationError(
                f"DeepSpeed was imported for {deepspeed.accelerator_name()}, and the Trainer runs on {device.type}. "
                f"Set DS_ACCELERATOR={device.type} before importing it."
            )
        self.settings = settings
        self.optimizer: ZeroOptimizer | None = None
        self.shards: Shards | None = None
        self._model, self._ranks, self._device, self._notices = model, ranks, device, notices
        self._blocks: Sequence[nn.Module] = ()
        self._evaluation: Evaluation | None = None
        self._evaluation_scope = ExitStack()
        self._is_gathered = False
        self._was_built_partitioned = False
        self._buffers_are_due = True
        self._swap_folder: Path | None = None
        self._hooks = ExitStack()
        self._resources = ExitStack()

    def open(self) -> None:
        deepspeed.require(self.settings.stage)
        self._resources.enter_context(deepspeed.communicating(dist.get_backend(), self._ranks.data.process_group))
        if self.settings.offload_path:
            with self._ranks.failing_together():
                self._swap_folder = self._resources.enter_context(disk.swap_folder(self.settings.offload_path))

    def building(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        """At stage 3, partitions each module as it is built."""
        if self.settings.stage < 3:
            return nullcontext()
        in_memory = config.ZeroSettings(3, self.settings.offload)
        return weights.built_partitioned(config.build(in_memory, None, dtype, self._device, self._ranks.size, None))

    @returning_freed_memory()  # else every copy that DeepSpeed makes and drops adds to the peak
    def start(self, blocks: Sequence[nn.Module], optimizer: Optimizer | None) -> None:
        """Partitions the model and, for training, its optimizer."""
        model = self._model
        self._blocks = blocks
        self._was_built_partitioned = any(map(deepspeed.is_partitioned, model.parameters()))
        stepped_on = self.settings.optimizer_device(self._device)
        dtype = check_optimizer(optimizer, model, stepped_on) if optimizer else next(model.parameters()).dtype
        sizes = config.ModelSizes(_sizes(model), [sum(_sizes(block)) for block in blocks])
        if self.settings.offload_path:
            # Masters, a gradient and two moments; the weights; and every rank's whole copy of them at the end.
            copies = (self.settings.offload == "all") + self._ranks.size
            self._require_disk_room(4 * self._trainable_elements() * bool(optimizer) + copies * sum(sizes.parameters))
        settings = config.build(self.settings, sizes, dtype, self._device, self._ranks.data.size, self._swap_folder)
        deepspeed.check_config(settings)
        if self.settings.stage == 3:
            if self._was_built_partitioned and self.settings.offload_device(weights=True) == "nvme":
                deepspeed.move_weights_to_disk(model, settings)
            deepspeed.partition(model, settings)
        if optimizer:
            self.optimizer = ZeroOptimizer(
                optimizer, model, blocks, settings, self._ranks.world, self._device, self._notices
            )
            self.shards = Shards(self.optimizer.engine, self.optimizer.names, self._ranks, self._device)
            self._hooks.enter_context(self.optimizer.use.watching())
            self._hooks.enter_context(fused_on_cpu(self.optimizer.engine.optimizer))
        self._hooks.enter_context(weights.copyable(model, self._ranks))

    def close(self, scratch: Path, *, in_step: bool) -> None:
        """Leaves an ordinary model, unless ranks are no longer `in_step` and the weights are spread over them."""
        with self._resources:
            if self._evaluation:
                self._evaluation.abandon()
            self._evaluation_scope.close()
            self._hooks.close()
            if self.optimizer and self.shards:
                if in_step:
                    self._release_all()
                self.shards.detach_from_engine()
                self.optimizer.engine.close()
                self.optimizer = None
            if in_step or self.settings.stage < 3:
                # Someone who built the model partitioned, or offloads to disk, does not want it in memory.
                is_large = self._was_built_partitioned or self.settings.offload_path
                room = 0 if is_large else psutil.virtual_memory().available // (2 * self._ranks.size)
                weights.make_ordinary(self._model, Spill(scratch, room), self._notices)

    # Steps

    def sync_buffers(self, *, again: bool) -> None:
        """As DDP does before a forward that follows a synchronized training step."""
        if self._buffers_are_due and self._ranks.size > 1 and (buffers := list(self._model.buffers())):
            broadcast_together(buffers)
        self._buffers_are_due = again

    def training_step(self, step: Callable[[], Any]) -> Any:
        assert self.optimizer
        self.optimizer.adopt_changed_weights()
        if self.settings.stage < 3:
            return self.optimizer.engine.forward(step)
        if self.settings.offload_path and not self.optimizer.has_stepped:
            self._require_disk_room(3 * self._trainable_elements())  # the first step makes the remaining files
        with weights.saving_weights_by_reference(self.optimizer.names), _without_autocast_cache():
            return self.optimizer.engine.forward(step)

    def evaluation_step(self, step: Callable[[], Any]) -> Any:
        if self.settings.stage < 3:
            return step()
        evaluation = self._begin_evaluation()
        evaluation.begin_step()
        with _without_autocast_cache():
            output = step()
        evaluation.end_step()
        return output

    def pause_evaluation(self) -> None:
        """Call before any collective of the user's: a rank that entered one could not help another gather."""
        if self._evaluation:
            self._evaluation.pause()

    def finish_evaluation(self) -> None:
        if self.settings.stage == 3:
            self._begin_evaluation().finish()
            self._evaluation = None
            self._evaluation_scope.close()

    def _begin_evaluation(self) -> Evaluation:
        if not self._evaluation:
            self._release_all()
            self._evaluation_scope.enter_context(self.hooks_off())
            self._evaluation = Evaluation(self._model, self._blocks, self._ranks.world)
        return self._evaluation

    # Whole weights

    @contextmanager
    def gathered(self, *, changed: bool) -> Iterator[None]:
        if self._is_gathered or self.settings.stage < 3:
            yield
        else:
            if self._evaluation:
                raise ConfigurationError(
                    "`gathered_weights()` cannot be used between the batches of an evaluation under zero_stage=3. "
                    "Use it in a hook at the start or the end of the epoch."
                )
            self._ranks.barrier("Under zero_stage=3, `gathered_weights()`")
            self._release_all()
            with (
                attributes(self, _is_gathered=True),
                self.hooks_off(),
                weights.gathered(list(self._model.parameters()), changed=changed),
            ):
                yield
        if changed and self.optimizer:
            self.optimizer.weights_changed = True

    def _release_all(self) -> None:
        if self.optimizer and self.settings.stage == 3:
            self.optimizer.engine.release_all()

    def hooks_off(self) -> AbstractContextManager[None]:
        return self.optimizer.engine.hooks_off() if self.optimizer else nullcontext()

    @property
    def stepped_optimizers(self) -> list[Optimizer]:
        return [self.optimizer.engine.optimizer] if self.optimizer else []

    def _trainable_elements(self) -> int:
        return sum(full_shape(weight).numel() for weight in self._model.parameters() if weight.requires_grad)

    def _require_disk_room(self, elements: int) -> None:
        """`elements` are float32, and spread over all ranks."""
        path = self.settings.offload_path
        assert path
        disks = self._ranks.gather((socket.gethostname(), path.stat().st_dev))
        with self._ranks.failing_together():
            disk.require_room(path, 4 * elements * disks.count(disks[self._ranks.rank]) // self._ranks.size)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """It would hold a 16-bit copy of each weight until the end of the step. An autocast inherits this setting."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _sizes(module: nn.Module) -> list[int]:
    return [full_shape(parameter).numel() for parameter in module.parameters()]
