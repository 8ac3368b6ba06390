"""What the rest of a Trainer needs under ZeRO: refusals, and whole weights for the callbacks that expect them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch.optim import Optimizer

from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel import weights
from lightning_memopt.parallel.config import ZeroSettings, check_against_trainer
from lightning_memopt.parallel.zero import Zero
from lightning_memopt.strategy import stock_callbacks
from lightning_memopt.strategy.lightning_internals import after_last_evaluation_batch


def check_trainer(
    trainer: pl.Trainer, model: pl.LightningModule, optimizers: Sequence[Optimizer], settings: ZeroSettings
) -> None:
    """Raises for what ZeRO cannot train, before anything is partitioned."""
    stage = f"zero_stage={settings.stage}"
    by_value = getattr(trainer.gradient_clip_algorithm, "value", None) == "value"
    check_against_trainer(
        settings,
        clip_norm=0.0 if by_value else trainer.gradient_clip_val or 0.0,
        accumulate=trainer.accumulate_grad_batches,
        precision=str(trainer.precision),
    )
    if len(optimizers) > 1:
        raise ConfigurationError(
            f"{stage} cannot train with several optimizers. Use one with several parameter groups, or set zero_stage=0."
        )
    if not model.automatic_optimization:
        raise ConfigurationError(f"{stage} cannot train with manual optimization. Set zero_stage=0.")
    stock_callbacks.refuse(trainer, stock_callbacks.OBSTACLES, stage, "zero_stage=0")


@contextmanager
def adapted(trainer: pl.Trainer, zero: Zero) -> Iterator[None]:
    def run_example(forward: Callable[[], Any]) -> Any:
        output = zero.evaluation_step(forward)
        zero.finish_evaluation()
        return output

    with ExitStack() as stack:
        stack.enter_context(
            stock_callbacks.averaging_whole_weights(trainer, lambda changed: zero.gathered(changed=changed))
        )
        if zero.settings.stage == 3:
            true_shapes = partial(weights.true_shapes, trainer.lightning_module)
            stack.enter_context(stock_callbacks.summarizing(trainer, run_example, true_shapes))
            stack.enter_context(after_last_evaluation_batch(trainer, zero.finish_evaluation))
        yield
