"""To move into lightning_internals."""

from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.optim import Optimizer

from lightning_memopt._scoped import attributes

# Planning


def configured_optimizers(model: pl.LightningModule) -> tuple[list[Optimizer], int]:
    """New ones that the Trainer does not know of, and the number of their schedulers."""
    configuration = model.configure_optimizers()
    optimizers, schedulers, _ = _configure_optimizers(configuration) if configuration else ([], [], None)  # type: ignore[arg-type]
    return optimizers, len(schedulers)


def call_training_step(model: pl.LightningModule, batch: Any) -> Any:
    takes_index = is_param_in_hook_signature(model.training_step, "batch_idx", min_args=2)
    return model.training_step(batch, 0) if takes_index else model.training_step(batch)


def as_if_on_cpu(model: pl.LightningModule) -> AbstractContextManager[None]:
    return attributes(model, _device=torch.device("cpu"))


def new_training_loader(trainer: pl.Trainer) -> Any:
    """What `train_dataloader` returns, or what was passed to `fit`, before the Trainer adds its sampler."""
    return trainer.fit_loop._data_source.dataloader()


def ddp_arguments(strategy: pl.strategies.Strategy) -> dict[str, Any]:
    return getattr(strategy, "_ddp_kwargs", {})
