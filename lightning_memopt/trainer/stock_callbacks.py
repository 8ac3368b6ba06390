"""Lightning's callbacks that expect every rank to hold whole weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning_memopt._compat.lightning import Trainer, package_of, summary_in_two_parts
from lightning_memopt._scoped import attributes
from lightning_memopt.errors import ConfigurationError

OBSTACLES = {
    "BaseFinetuning": "it unfreezes weights during `fit`. Start another `fit` for each phase",
    "ModelPruning": "it replaces parameters during `fit`. Prune before `fit`",
    "StochasticWeightAveraging": "it takes over the optimizer. Use the WeightAveraging callback",
}

# Hook -> whether it writes to the weights.
_AVERAGING_HOOKS = {
    "on_train_batch_end": False,
    "on_train_epoch_end": False,
    "on_validation_epoch_start": True,
    "on_validation_epoch_end": True,
    "on_train_end": True,
}


def refuse(trainer: Trainer, kinds: Iterable[str], setting: str, instead: str) -> None:
    for kind in kinds:
        for callback in _of_kind(trainer, kind):
            raise ConfigurationError(
                f"{setting} cannot run {type(callback).__name__}: {OBSTACLES[kind]}, or set {instead}."
            )


@contextmanager
def averaging_whole_weights(
    trainer: Trainer, gathered: Callable[[bool], AbstractContextManager[None]]
) -> Iterator[None]:
    """`gathered` is told whether the weights will be changed."""

    def with_whole_weights(hook: Callable[..., None], changed: bool) -> Callable[..., None]:
        def run(*args: Any, **kwargs: Any) -> None:
            with gathered(changed):
                hook(*args, **kwargs)

        return run

    with ExitStack() as stack:
        for callback in _of_kind(trainer, "WeightAveraging"):
            hooks = {
                name: with_whole_weights(getattr(callback, name), writes) for name, writes in _AVERAGING_HOOKS.items()
            }
            stack.enter_context(attributes(callback, **hooks))
        yield


@contextmanager
def summarizing(
    trainer: Trainer,
    run_example: Callable[[Callable[[], Any]], Any],
    true_shapes: Callable[[], AbstractContextManager[None]],
) -> Iterator[None]:
    with ExitStack() as stack:
        for callback in _of_kind(trainer, "ModelSummary"):
            stack.enter_context(summary_in_two_parts(callback, run_example, true_shapes))
        yield


def _of_kind(trainer: Trainer, name: str) -> list[Any]:
    kind = getattr(package_of(trainer).callbacks, name, ())  # WeightAveraging is new in 2.6
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]
