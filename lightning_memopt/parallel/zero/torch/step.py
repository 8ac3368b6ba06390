"""Takes over the optimizers' steps. By itself it serves tensor parallelism without ZeRO."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.state import OptimizerState
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.optim.hooks import around_update
from lightning_memopt.optim.parameters import load_state
from lightning_memopt.optim.probe import is_per_parameter, why_not_elementwise
from lightning_memopt.parallel.zero.interface import Backend, Job
from lightning_memopt.parallel.zero.settings import ZeroSettings
from lightning_memopt.parallel.zero.torch.optimizer import Owners, ShardedOptimizer
from lightning_memopt.parallel.zero.torch.placement import OffloadPlacement

if TYPE_CHECKING:
    from lightning_memopt.parallel.zero.torch.fsdp import ShardedBucket


class ShardedStepBackend(Backend):
    def __init__(self, settings: ZeroSettings, job: Job) -> None:
        super().__init__(settings, job)
        self._placement = OffloadPlacement(settings, job.device, self.mesh.shard.size)
        self._sharded: dict[nn.Parameter, ShardedBucket] = {}
        self._optimizers: dict[Optimizer, ShardedOptimizer | None] = {}
        self._owners = Owners(self.mesh.shard if settings.stage else self.mesh.alone, self.mesh.tensor)
        self._hooks = ExitStack()

    def shard(
        self, blocks: Sequence[nn.Module], optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]
    ) -> None:
        self.follow(optimizers)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if optimizer not in self._optimizers:
                self._optimizers[optimizer] = self._take_over(optimizer)

    def close(self, *, in_step: bool) -> None:
        self._hooks.close()

    def load_optimizers(self, states: Mapping[Optimizer, OptimizerState], weights: Mapping[str, Any]) -> None:
        for optimizer, saved in states.items():
            sharded.load(saved) if (sharded := self._optimizers.get(optimizer)) else load_state(optimizer, saved)

    def _take_over(self, optimizer: Optimizer) -> ShardedOptimizer | None:
        size, stepped_on = self.mesh.tensor.size, self.settings.optimizer_device(self.job.device)
        needs_whole = size > 1 and any(self.job.ranks.gather(why_not_elementwise(optimizer, stepped_on, "")))
        if not self._is_per_parameter(optimizer, is_required=needs_whole):
            return None
        sharded = ShardedOptimizer(optimizer, self.job, self._sharded, self._owners, self._placement, needs_whole)
        sharded.take_over_state()
        self._hooks.enter_context(around_update(optimizer, self._update_context(optimizer, sharded)))
        return sharded

    def _is_per_parameter(self, optimizer: Optimizer, *, is_required: bool = False) -> bool:
        stepped_on = self.settings.optimizer_device(self.job.device)
        if all(self.job.ranks.gather(is_per_parameter(optimizer, stepped_on))):
            return True
        cause = f"{type(optimizer).__name__} does not update each weight on its own"
        if is_required:
            raise ConfigurationError(
                f"{cause}, which tensor_parallel={self.mesh.tensor.size} needs. Use one that does, such as AdamW, "
                "Adafactor or Muon, or set tensor_parallel=1."
            )
        self.limits.append(limit := f"{cause}, so every rank runs all of its step")
        self.job.notices.say(limit, f"{limit}. That learns the same, but is slow and may keep its state unsharded.")
        return False

    def _update_context(
        self, optimizer: Optimizer, sharded: ShardedOptimizer
    ) -> Callable[[], AbstractContextManager[None]]:
        return partial(self._updating, sharded)

    def _updating(self, optimizer: ShardedOptimizer) -> AbstractContextManager[None]:
        return optimizer.updating()
