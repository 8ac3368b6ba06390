"""Refuses a Trainer that ZeRO cannot serve. A budget asks too, so this does not import DeepSpeed."""

from collections.abc import Sequence

from torch.optim import Optimizer

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import LightningModule, Trainer
from lightning_memopt._compat.torch import ZERO
from lightning_memopt._notices import Notices
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.data.deepspeed import config
from lightning_memopt.parallel.data.settings import Training, ZeroSettings
from lightning_memopt.trainer import stock_callbacks


def check_trainer(
    trainer: Trainer, model: LightningModule, optimizers: Sequence[Optimizer], settings: ZeroSettings
) -> None:
    """Raises for what ZeRO cannot train, before anything is partitioned."""
    ZERO.require()
    lightning.require(lightning.ZERO, trainer)
    stage = f"zero_stage={settings.stage}"
    by_value = getattr(trainer.gradient_clip_algorithm, "value", None) == "value"
    training = Training(
        clip_norm=0.0 if by_value else trainer.gradient_clip_val or 0.0,
        accumulation=trainer.accumulate_grad_batches,
        precision=str(trainer.precision),
    )
    config.review(settings, training, Notices())
    if len(optimizers) > 1:
        raise ConfigurationError(
            f"{stage} cannot train with several optimizers. Use one with several parameter groups, or set zero_stage=0."
        )
    if not model.automatic_optimization:
        raise ConfigurationError(f"{stage} cannot train with manual optimization. Set zero_stage=0.")
    stock_callbacks.refuse(trainer, stock_callbacks.OBSTACLES, stage, "zero_stage=0")
