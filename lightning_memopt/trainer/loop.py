"""Describes a Trainer's loop to the session."""

import math

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.parallel.zero.settings import Training


def training_of(trainer: Trainer) -> Training:
    is_by_value = getattr(trainer.gradient_clip_algorithm, "value", None) == "value"
    return Training(
        is_fitting=trainer.state.fn in ("fit", None),
        precision=str(trainer.precision),
        clip_norm=0.0 if is_by_value else trainer.gradient_clip_val or 0.0,
        accumulation=trainer.accumulate_grad_batches,
        is_manual=not getattr(trainer.lightning_module, "automatic_optimization", True),
        callbacks=frozenset(base.__name__ for each in trainer.callbacks for base in type(each).__mro__),  # type: ignore[attr-defined]
        broadcast_buffers=lightning.ddp_arguments(trainer.strategy).get("broadcast_buffers", True),
        processes=trainer.num_devices,
    )


def batches_left(trainer: Trainer, batch_idx: int = 0) -> int | None:
    """Returns None if the run has no end, or a callback may well end it before that."""
    limits = [math.inf]
    if trainer.max_epochs not in (None, -1):
        limits.append((trainer.max_epochs - trainer.current_epoch) * trainer.num_training_batches - batch_idx)
    if trainer.max_steps != -1:
        limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    may_stop = trainer.early_stopping_callback or any(hasattr(each, "time_remaining") for each in trainer.callbacks)  # type: ignore[attr-defined]
    return None if may_stop or min(limits) == math.inf else int(min(limits))
