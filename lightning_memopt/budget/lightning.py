"""All that a budget knows of a Trainer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer, callbacks_of, users_hooks
from lightning_memopt._compat.torch import has_users_step_hooks
from lightning_memopt.budget.plan import DROPPING, IN_PARTS, UPDATES, WHOLE, Hardware
from lightning_memopt.checkpoint.buckets import UPLOAD_BYTES
from lightning_memopt.checkpoint.paths import as_path, is_local
from lightning_memopt.device.paging import WINDOW_WITH_LATENCY
from lightning_memopt.errors import PlanningError
from lightning_memopt.options import Options

_BEFORE_UPDATE = ("backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_AROUND_UPDATE = ("optimizer_step", "optimizer_zero_grad", "on_before_zero_grad")
_IN_A_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


class Loop:
    """Answers for the present step, since hooks may change any of this."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def accumulation(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    def is_sanity_checking(self) -> bool:
        return self._trainer.sanity_checking

    def hardware(self, options: Options) -> Hardware:
        return hardware_for(self._trainer, options)

    def beside_steps(self) -> int:
        """Returns the host memory that a write in the background takes while a step runs. Ours to a disk takes none."""
        trainer, savers = self._trainer, callbacks_of(self._trainer, "ModelCheckpoint")
        if not lightning.has_async_io(trainer):
            savers = [each for each in savers if getattr(each, "saves_shards", False)]
        if savers and not lightning.has_default_io(trainer):  # a plugin reads the copy through a mapping
            return WINDOW_WITH_LATENCY
        return UPLOAD_BYTES * any(not is_local(as_path(each.dirpath or trainer.default_root_dir)) for each in savers)

    def exact_updates(self, optimizers: Sequence[Optimizer]) -> tuple[str, ...]:
        """Returns those of `UPDATES` that no hook and no setting could tell from an update as a whole.

        That is for optimizers that treat their tensors apart. Whoever reads a gradient that is gone gets an error.
        """
        trainer = self._trainer
        is_automatic = trainer.lightning_module.automatic_optimization and len(optimizers) == 1
        if not is_automatic or users_hooks(trainer, _AROUND_UPDATE):
            return WHOLE, IN_PARTS
        waits = trainer.gradient_clip_val or self.accumulation > 1 or trainer.precision == "16-mixed"
        is_scheduled = callbacks_of(trainer, "GradientAccumulationScheduler")
        if waits or is_scheduled or users_hooks(trainer, _BEFORE_UPDATE) or has_users_step_hooks(optimizers[0]):
            return WHOLE, IN_PARTS, DROPPING
        return UPDATES

    def state_of_step(self) -> list[Any]:
        """Returns what a step may change outside the module."""
        trainer = self._trainer
        callbacks = callbacks_of(trainer)
        listening = [each for each in callbacks if any(lightning.is_users_hook(each, name) for name in _IN_A_STEP)]
        schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        return [listening, schedulers + groups, lightning.state_of_step(trainer)]

    def log(self, line: str) -> None:
        lightning.package_of(self._trainer).utilities.rank_zero_info(line)


def hardware_for(trainer: Trainer, options: Options, mesh: tuple[int, int, int] | None = None) -> Hardware:
    """`mesh` is for hardware that the Trainer does not have."""
    replicas, shards, tensor_ranks = mesh or options.mesh_shape(trainer.world_size, trainer.num_nodes)
    if (device := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
        raise PlanningError(f"Memory can be planned for a CPU and for CUDA, but not for {device}.")
    with trainer.precision_plugin.forward_context():  # it depends on Lightning's release
        caches_casts = torch.is_autocast_cache_enabled() and not options.zero.shards_weights
    return Hardware(
        device=device,
        engine=options.engine,
        precision=str(trainer.precision),
        ranks=replicas * shards,
        group_ranks=shards if replicas > 1 else 0,
        tensor_ranks=tensor_ranks,
        accumulation=trainer.accumulate_grad_batches,
        caches_casts=caches_casts,
        chunked_loss=options.chunked_loss,
        replaces_checkpointing=options.replaces_checkpointing,
        ddp_buckets=not lightning.ddp_arguments(trainer.strategy).get("gradient_as_bucket_view"),
        disk=options.zero.offload_path is not None,
    )
