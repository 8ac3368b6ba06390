"""Every private Lightning API that the package uses, but for the hooks that a DDPStrategy subclass overrides."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelSummary
from lightning.pytorch.plugins import Precision
from torch.optim import Optimizer

from lightning_memopt._scoped import attributes


def run_hooks_and_clipping(precision: Precision, model: pl.LightningModule, optimizer: Optimizer) -> None:
    """`on_before_optimizer_step`, then `configure_gradient_clipping`."""
    precision._after_closure(model, optimizer)


def move_all_but_parameters(model: pl.LightningModule, device: torch.device) -> None:
    """At stage 3 the whole model need not fit on the device. Buffers and metrics still go there."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes(module, _parameters={}))
        model.to(device)


def abandon(trainer: pl.Trainer) -> None:
    """What the Trainer does between `on_exception` and raising, for when we raise another exception instead."""
    for logger in trainer.loggers:
        logger.finalize("failed")
    trainer._teardown()
    trainer.state.stage = None


@contextmanager
def after_last_evaluation_batch(trainer: pl.Trainer, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` before the end-of-epoch hooks and metric reductions, where the strategy has no hook."""

    def preceded(method: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            action()
            return method()

        return run

    loops = (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    with ExitStack() as stack:
        for loop in loops:
            stack.enter_context(attributes(loop, on_run_end=preceded(loop.on_run_end)))
        yield


def summary_in_two_parts(
    callback: ModelSummary,
    run_example: Callable[[Callable[[], Any]], Any],
    while_counting: Callable[[], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """The summary first runs the model on its example input, and then counts parameters."""
    build, show = callback._summary, callback.on_fit_start

    def on_fit_start(trainer: pl.Trainer, model: pl.LightningModule) -> None:
        with ExitStack() as stack:

            def summary(*args: Any) -> Any:
                built = run_example(lambda: build(*args)) if model.example_input_array is not None else build(*args)
                stack.enter_context(while_counting())
                return built

            stack.enter_context(attributes(callback, _summary=summary))
            show(trainer, model)

    return attributes(callback, on_fit_start=on_fit_start)
