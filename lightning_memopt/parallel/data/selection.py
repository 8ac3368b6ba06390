"""Chooses the backend. Nothing else outside their folders tells one from another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import SHARDING
from lightning_memopt.device import device_of
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.data.base import DataParallel, Job
from lightning_memopt.parallel.data.cost import ShardingCost
from lightning_memopt.parallel.data.deepspeed import config, support
from lightning_memopt.parallel.data.deepspeed.cost import DeepSpeedCost
from lightning_memopt.parallel.data.settings import Training, ZeroSettings
from lightning_memopt.parallel.data.torch.cost import OffloadCost, TorchCost
from lightning_memopt.parallel.optimizers import treats_tensors_apart

if TYPE_CHECKING:
    from lightning_memopt.planner.setting import Setting, Sharding
    from lightning_memopt.planner.state import ModelState


def choose(
    settings: ZeroSettings, job: Job, optimizers: Sequence[Optimizer] | None, *, outgrown: str | None = None
) -> tuple[str, str]:
    """Returns a backend's name and the reason for it, the same on all ranks.

    `optimizers` is None while the model is still to be built. `outgrown` says why DeepSpeed cannot go on.
    """
    SHARDING.require()
    if settings.backend == "torch":
        return "torch", 'zero_backend="torch"'
    is_required = settings.backend == "deepspeed"
    reason = outgrown or support.unsupported(job.model, job.training, optimizers, settings.optimizer_device(job.device))
    own = (
        ConfigurationError(reason) if reason else support.unavailable(settings, job.device, only_tried=not is_required)
    )
    obstacle = next(filter(None, job.ranks.gather(own)), None)
    if obstacle is None:
        return "deepspeed", 'zero_backend="deepspeed"' if settings.backend else "it is the default for these options"
    if is_required:
        raise type(obstacle)(f'{obstacle}. Set zero_backend="torch".')
    return "torch", str(obstacle)


def build(name: str, settings: ZeroSettings, job: Job) -> DataParallel:
    if name == "torch":
        from lightning_memopt.parallel.data.torch.backend import TorchBackend
        from lightning_memopt.parallel.data.torch.mapped import MappedBackend
        from lightning_memopt.parallel.data.torch.offload import OffloadBackend

        is_mapped = settings.offload_path and device_of(job.device).is_host and job.ranks.size == 1
        return (TorchBackend if not settings.offload else MappedBackend if is_mapped else OffloadBackend)(settings, job)
    from lightning_memopt.parallel.data.deepspeed.backend import DeepSpeedBackend

    return DeepSpeedBackend(settings, job)


def review_config(settings: ZeroSettings, backend: DataParallel) -> None:
    if settings.user_config:
        config.review(replace(settings, backend=backend.name), backend.job.training, backend.job.notices)


# For the planner


def planned_backend(settings: ZeroSettings) -> str:
    """Returns the backend that a memory budget plans for, given what the user has set."""
    return settings.backend or ("deepspeed" if settings.stage or settings.user_config else "torch")


def why_not_planned(
    name: str,
    model: nn.Module,
    training: Training,
    optimizers: Sequence[Optimizer],
    stepped_on: torch.device,
    unused: str,
) -> str | None:
    """Says why a budget must not choose this backend by itself. `unused` lists the weights that get no gradient."""
    if name == "torch":
        joint = [type(each).__name__ for each in optimizers if not treats_tensors_apart(each, stepped_on)]
        return f"{joint[0]} does not update each weight on its own, so its state cannot be sharded" if joint else None
    if unused:
        return f"DeepSpeed would decay weights without a gradient ({unused}), unless you freeze them"
    return support.missing() or support.unsupported(model, training, optimizers, stepped_on)


def cost_of(sharding: "Sharding", state: "ModelState", setting: "Setting") -> ShardingCost:
    on_torch = OffloadCost if sharding.offload else TorchCost
    kind = ShardingCost if not sharding.stage else on_torch if sharding.backend == "torch" else DeepSpeedCost
    return kind(sharding, state, setting)
