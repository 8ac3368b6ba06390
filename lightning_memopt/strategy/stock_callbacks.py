"""Lightning's callbacks that expect every rank to hold whole weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks

from lightning_memopt._scoped import attributes
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.strategy.lightning_internals import summary_in_two_parts

OBSTACLES: dict[type[pl.Callback], str] = {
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


def refuse(trainer: pl.Trainer, kinds: Iterable[type[pl.Callback]], setting: str, instead: str) -> None:
    for kind in kinds:
        for callback in _of_kind(trainer, kind):
            raise ConfigurationError(
                f"{setting} cannot run {type(callback).__name__}: {OBSTACLES[kind]}, or set {instead}."
            )


@contextmanager
def averaging_whole_weights(
    trainer: pl.Trainer, gathered: Callable[[bool], AbstractContextManager[None]]
) -> Iterator[None]:
    """`gathered` is told whether the weights will be changed."""

    def with_whole_weights(hook: Callable[..., None], changed: bool) -> Callable[..., None]:
        def run(*args: Any, **kwargs: Any) -> None:
            with gathered(changed):
                hook(*args, **kwargs)

        return run

    with ExitStack() as stack:
        for callback in _of_kind(trainer, callbacks.WeightAveraging):
            hooks = {
                name: with_whole_weights(getattr(callback, name), writes) for name, writes in _AVERAGING_HOOKS.items()
            }
            stack.enter_context(attributes(callback, **hooks))
        yield


@contextmanager
def summarizing(
    trainer: pl.Trainer,
    run_example: Callable[[Callable[[], Any]], Any],
    true_shapes: Callable[[], AbstractContextManager[None]],
) -> Iterator[None]:
    with ExitStack() as stack:
        for callback in _of_kind(trainer, callbacks.ModelSummary):
            stack.enter_context(summary_in_two_parts(callback, run_example, true_shapes))
        yield


def _of_kind(trainer: pl.Trainer, kind: type[pl.Callback]) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]
