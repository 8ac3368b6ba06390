"""Every private Lightning API that the package uses, but for those that a subclass inherits or overrides."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.loops import _Loop
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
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
            if isinstance(module, torch.nn.RNNBase):  # `to` would fill its list of weights with None
                stack.enter_context(attributes(module, _flat_weights=[], _flat_weight_refs=[]))
        model.to(device)


def not_broadcasting(model: pl.LightningModule, names: list[str]) -> AbstractContextManager[None]:
    """Outside `fit`, DDPStrategy's set-up gives every rank the weights of rank 0, but for these."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    return attributes(model, _ddp_params_and_buffers_to_ignore=ignored)


def abandon(trainer: pl.Trainer) -> None:
    """What the Trainer does between `on_exception` and raising, for when we raise another exception instead."""
    for logger in trainer.loggers:
        logger.finalize("failed")
    trainer._teardown()
    trainer.state.stage = None


@contextmanager
def after_last_evaluation_batch(trainer: pl.Trainer, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` when a loader is exhausted and before its metrics are reduced, where the strategy has no hook."""

    loops = (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    hooks = [*((loop, "_store_dataloader_outputs") for loop in loops), (trainer.predict_loop, "on_run_end")]
    with ExitStack() as stack:
        for loop, name in hooks:
            stack.enter_context(attributes(loop, **{name: _preceded(getattr(loop, name), action)}))
        yield


def _preceded(method: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    def run() -> Any:
        action()
        return method()

    return run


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


# Stopping


def signal_handlers(
    trainer: pl.Trainer, *, terminate: Callable[..., None], requeue: Callable[..., None]
) -> AbstractContextManager[None]:
    """In place of Lightning's two. It still installs them, beside the user's, and removes them."""
    return attributes(trainer._signal_connector, _sigterm_notifier_fn=terminate, _slurm_sigusr_handler_fn=requeue)


@contextmanager
def between_batches(trainer: pl.Trainer, action: Callable[[bool], None]) -> Iterator[None]:
    """Calls `action(is_accumulating)` after each training batch, and the validation or epoch's end that follows it."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    advance, end_batch, end_epoch = epoch.advance, epoch.on_advance_end, fit.on_advance_end
    step_before = 0

    def run_batch(fetcher: Any) -> None:
        nonlocal step_before
        step_before = trainer.global_step
        advance(fetcher)

    def after_batch(fetcher: Any) -> None:
        end_batch(fetcher)
        if not epoch._is_training_done:
            action(trainer.global_step == step_before)

    def after_epoch() -> None:
        end_epoch()
        action(False)

    with (
        # Lightning's own collective before each batch hears only of the signals of rank 0.
        attributes(epoch, advance=run_batch, on_advance_end=after_batch, _broadcast_sigterm_tensor=lambda: None),
        attributes(fit, on_advance_end=after_epoch),
    ):
        yield


def stop_as_signalled(trainer: pl.Trainer) -> NoReturn:
    trainer._signal_connector.received_sigterm = True
    raise SIGTERMException


def hpc_path(trainer: pl.Trainer) -> str:
    """Where a requeued job looks when it has no `ckpt_path`."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def save_last(trainer: pl.Trainer, callback: ModelCheckpoint) -> None:
    with attributes(callback, save_last=True):  # "link" would only point to an earlier save
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))


def save_through(callback: ModelCheckpoint, trainer: pl.Trainer, path: str) -> None:
    """Saves as the callback does, and so in order with its merges."""
    callback._save_checkpoint(trainer, path)


def count_step_as_saved(trainer: pl.Trainer) -> None:
    """Or else `every_n_train_steps` saves the resumed step again, in the middle of the next accumulation window."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            callback._last_global_step_saved = trainer.global_step


def seed_workers(trainer: pl.Trainer, loader: object) -> None:
    """What Lightning does after the strategy has seen a loader, unless that has a `worker_init_fn` by then."""
    _auto_add_worker_init_fn(loader, trainer.global_rank)


# Resuming


@contextmanager
def choosing_checkpoint(trainer: pl.Trainer, choose: Callable[[Any], AbstractContextManager[Any]]) -> Iterator[None]:
    """The run restores its state within `choose(path)`, from what that yields. "last" is a path or None by then."""
    connector = trainer._checkpoint_connector
    restore, end = connector._restore_modules_and_callbacks, connector.resume_end
    with ExitStack() as chosen:

        def restore_chosen(path: Any = None, weights_only: bool | None = None) -> None:
            restore(chosen.enter_context(choose(path)), weights_only)

        def resume_end() -> None:
            end()  # which waits for all ranks
            chosen.close()

        with attributes(connector, _restore_modules_and_callbacks=restore_chosen, resume_end=resume_end):
            yield


def set_global_step(trainer: pl.Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    counter = (
        loop.automatic_optimization.optim_progress.optimizer.step
        if automatic
        else loop.manual_optimization.optim_step_progress
    )
    counter.total.ready = counter.total.completed = loop._batches_that_stepped = step


def providing_checkpoint(trainer: pl.Trainer, provide: Callable[[], dict[str, Any]]) -> AbstractContextManager[None]:
    """A run that has no checkpoint of its own to resume from gets `provide()`."""
    connector = trainer._checkpoint_connector
    start = connector.resume_start

    def resume_start(checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        start(checkpoint_path, weights_only)
        if not checkpoint_path:
            connector._loaded_checkpoint = provide()

    return attributes(connector, resume_start=resume_start)


def before_training_loop(trainer: pl.Trainer, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls `action` once the loop has its data, and before it looks at the restored counters."""
    setup_data, pending = trainer.fit_loop.setup_data, [action]

    def then_act() -> None:
        setup_data()  # again in each epoch, and from `estimated_stepping_batches` before anything is restored
        has_data = trainer.fit_loop._combined_loader is not None  # that of a stream has no truth value
        if pending and has_data and not trainer._checkpoint_connector._loaded_checkpoint:
            pending.pop()()

    return attributes(trainer.fit_loop, setup_data=then_act)


class TrainingLoop:
    """The counters of the fit loop. Lightning counts in batches, whose number depends on the world size."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop

    @property
    def epoch(self) -> int:
        """The latest that has started. `current_epoch` moves on at its end, even if `max_steps` cut it short."""
        return self._fit.epoch_progress.current.started - 1

    @property
    def batches(self) -> int:
        return self._epoch.batch_progress.current.processed

    @property
    def has_finished_epoch(self) -> bool:
        return self._epoch.batch_progress.is_last_batch

    def continue_epoch(self, loader: Any, batches_done: int) -> None:
        """Goes on in the same epoch with `loader`, which skips `batches_done`."""
        fit, progress = self._fit, self._epoch.batch_progress
        for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
            tracker.processed = tracker.completed = tracker.started - 1
        fit.restarting = True
        progress.current.increment_by(min(batches_done, fit.max_batches) - self.batches)
        fit._combined_loader.flattened = [loader]
        iter(fit._data_fetcher)
        reset = self._epoch.reset

        def reset_once_quietly() -> None:
            del self._epoch.reset
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*dataloader is not resumable")
                reset()

        self._epoch.reset = reset_once_quietly

    def continue_after_epoch(self) -> None:
        fit, progress = self._fit, self._epoch.batch_progress
        saved_at_batch_end = progress.total.completed < progress.total.processed
        if not saved_at_batch_end and fit.epoch_progress.current.processed == self.epoch:
            # Saved after the epoch's validation. Its closing hooks are still to run, whatever its length is now.
            if fit.max_batches != float("inf"):
                progress.current.increment_by(int(fit.max_batches) - self.batches)
            return
        # As an unbroken run stands between two epochs, so that it builds its iterator in the same way.
        for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
            tracker.ready = tracker.processed = tracker.completed = tracker.started
        progress.total.completed = progress.total.processed
        self._epoch._batches_that_stepped += saved_at_batch_end
        fit.on_iteration_done()
        _Loop.restarting.fset(fit, False)  # type: ignore[attr-defined]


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
