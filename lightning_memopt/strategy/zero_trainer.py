"""What the rest of a Trainer needs under ZeRO: refusals, and whole weights for the callbacks that expect them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks

from lightning_memopt._scoped import attributes
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel import weights
from lightning_memopt.parallel.config import ZeroSettings, check_against_trainer
from lightning_memopt.parallel.zero import Zero
from lightning_memopt.strategy.lightning_internals import after_last_evaluation_batch, summary_in_two_parts

_REFUSED_CALLBACKS = {
    callbacks.BaseFinetuning: "it unfreezes weights during `fit`. Start another `fit` for each phase",
    callbacks.ModelPruning: "it replaces parameters during `fit`. Prune before `fit`",
    callbacks.StochasticWeightAveraging: "it takes over the optimizer. Use the WeightAveraging callback",
}

# Hook -> whether it writes to the weights.
_AVERAGING_HOOKS = {
    "on_train_batch_end": False,
    "on_train_epoch_end": False,
    "on_validation_epoch_start": True,
    "on_validation_epoch_end": True,
    "on_train_end": True,
}


def check_trainer(trainer: pl.Trainer, settings: ZeroSettings) -> None:
    """Raises for what ZeRO cannot train, before anything is partitioned."""
    stage = f"zero_stage={settings.stage}"
    by_value = getattr(trainer.gradient_clip_algorithm, "value", None) == "value"
    check_against_trainer(
        settings,
        clip_norm=0.0 if by_value else trainer.gradient_clip_val or 0.0,
        accumulate=trainer.accumulate_grad_batches,
        precision=str(trainer.precision),
    )
    if len(trainer.optimizers) > 1:
        raise ConfigurationError(
            f"{stage} cannot train with several optimizers. Use one with several parameter groups, or set zero_stage=0."
        )
    if not trainer.lightning_module.automatic_optimization:
        raise ConfigurationError(f"{stage} cannot train with manual optimization. Set zero_stage=0.")
    for callback in _callbacks(trainer):
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise ConfigurationError(
                    f"{stage} cannot run {type(callback).__name__}: {reason}, or set zero_stage=0."
                )


@contextmanager
def adapted(trainer: pl.Trainer, zero: Zero) -> Iterator[None]:
    def with_whole_weights(hook: Callable[..., None], changed: bool) -> Callable[..., None]:
        def run(*args: Any, **kwargs: Any) -> None:
            with zero.gathered(changed=changed):
                hook(*args, **kwargs)

        return run

    def run_example(forward: Callable[[], Any]) -> Any:
        output = zero.evaluation_step(forward)
        zero.finish_evaluation()
        return output

    with ExitStack() as stack:
        stack.enter_context(after_last_evaluation_batch(trainer, zero.finish_evaluation))
        for callback in _callbacks(trainer):
            if isinstance(callback, callbacks.WeightAveraging):
                hooks = {
                    name: with_whole_weights(getattr(callback, name), writes)
                    for name, writes in _AVERAGING_HOOKS.items()
                }
                stack.enter_context(attributes(callback, **hooks))
            elif isinstance(callback, callbacks.ModelSummary):
                model = trainer.lightning_module
                stack.enter_context(summary_in_two_parts(callback, run_example, lambda: weights.true_shapes(model)))  # noqa: B023
        yield


def _callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]
