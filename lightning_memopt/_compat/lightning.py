"""Lightning's private APIs, but for those that a subclass overrides, and what differs between its releases.

Lightning has two import names, `lightning.pytorch` and `pytorch_lightning`, with classes that do not mix. So the
strategy and the callbacks import neither: they are mixins, and find the rest with `package_of`.
"""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.optim import Optimizer

from lightning_memopt._compat import Feature
from lightning_memopt._compat.scoped import attributes, environment, new_attributes
from lightning_memopt.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch import Callback as CallbackBase
    from lightning.pytorch.callbacks import ModelCheckpoint as ModelCheckpointBase
    from lightning.pytorch.plugins import Precision
    from lightning.pytorch.strategies import DDPStrategy as StrategyBase
else:
    Callback = LightningModule = Precision = Trainer = Any
    CallbackBase = ModelCheckpointBase = StrategyBase = object

__all__ = ["Callback", "CallbackBase", "LightningModule", "ModelCheckpointBase", "Precision", "StrategyBase", "Trainer"]

# For each of Lightning's import names, the module of ours that serves it.
OUR_MODULES = {"lightning.pytorch": "lightning_memopt", "pytorch_lightning": "lightning_memopt.pl"}


def _below(prefix: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}" for name in names)


SIGNALS = Feature(
    "Saving on a signal",
    (
        *_below("trainer._signal_connector", "_sigterm_notifier_fn", "_slurm_sigusr_handler_fn", "received_sigterm"),
        *_below("trainer.fit_loop", "on_advance_end", "epoch_loop.advance", "epoch_loop.on_advance_end"),
        *_below("pl.callbacks.ModelCheckpoint", "_monitor_candidates", "_save_last_checkpoint"),
        "pl.trainer.connectors.data_connector._auto_add_worker_init_fn",
        "trainer._checkpoint_connector.hpc_save_path",
        "trainer.fit_loop.epoch_loop._is_training_done",
    ),
)
DATA_POSITION = Feature(
    "Resuming in the middle of an epoch",
    (
        *_below("trainer.fit_loop", "_combined_loader", "_data_fetcher", "epoch_progress", "_restarting", "setup_data"),
        *_below("trainer.fit_loop.epoch_loop", "_batches_that_stepped", "batch_progress.is_last_batch", "reset"),
        *_below("trainer.fit_loop.epoch_loop", "on_run_start", "_should_check_val_fx"),
        "pl.loops._Loop",
        "trainer._checkpoint_connector._loaded_checkpoint",
    ),
)
CHECKPOINT_BROADCAST = Feature(
    "Sending a checkpoint to the nodes that lack it",
    _below("trainer._checkpoint_connector", "_restore_modules_and_callbacks", "resume_end"),
)
CHOOSING = Feature(
    "Finding the checkpoint to resume from",
    (
        "trainer._checkpoint_connector._parse_ckpt_path",
        "trainer._checkpoint_connector._CheckpointConnector__max_ckpt_version_in_folder",
        *_below("pl.callbacks.ModelCheckpoint", "_find_last_checkpoints", "_ModelCheckpoint__resolve_ckpt_dir"),
    ),
)
PLANNER = Feature(
    "`memory_budget`",
    (
        "trainer.fit_loop.epoch_loop.automatic_optimization._make_closure",
        "pl.core.optimizer._configure_optimizers",
        "trainer._results",
    ),
)
DEEPSPEED_STEP = Feature("ZeRO on DeepSpeed", ("trainer.precision_plugin._after_closure",))
AGGREGATION = Feature(
    "AggregateCheckpoint",
    _below(
        "pl.callbacks.ModelCheckpoint",
        *("_find_last_checkpoints", "_link_checkpoint", "_remove_checkpoint", "_save_checkpoint"),
        "_ModelCheckpoint__resolve_ckpt_dir",
    ),
)
FOREIGN_CHECKPOINTS = Feature(
    "ResumeFromShards", _below("trainer._checkpoint_connector", "restore_training_state", "resume_start")
)


def obstacle_to(feature: Feature, trainer: Trainer) -> str | None:
    return feature.obstacle(trainer=trainer, pl=package_of(trainer))


def require(feature: Feature, trainer: Trainer) -> None:
    feature.require(trainer=trainer, pl=package_of(trainer))


def package_of(instance: object) -> Any:
    """Returns the import of Lightning that a Trainer, module, strategy or callback belongs to."""
    modules = [f"{base.__module__}." for base in type(instance).__mro__]
    return next(sys.modules[name] for module in modules for name in OUR_MODULES if module.startswith(f"{name}."))


def require_same_package(callback: object, trainer: Trainer) -> None:
    own, needed = package_of(callback).__name__, package_of(trainer).__name__
    if own != needed:
        raise ConfigurationError(
            f"This {type(callback).__name__} is for `{own}`, and the Trainer is from `{needed}`. "
            f"Import it from `{OUR_MODULES[needed]}`."
        )


def is_plain(strategy: object) -> bool:
    """Returns whether it is one of the two strategies that `strategy="auto"` chooses from."""
    strategies = package_of(strategy).strategies
    return type(strategy) in (strategies.SingleDeviceStrategy, strategies.DDPStrategy)


def is_users_hook(owner: object, hook: str) -> bool:
    author = f"{getattr(getattr(owner, hook, None), '__module__', None)}."
    is_library = author.startswith(tuple(f"{name}." for name in (*OUR_MODULES, "lightning_memopt")))
    return hasattr(owner, hook) and not is_library


def callbacks_of(trainer: Trainer, kind: str = "Callback") -> list[Any]:
    base = getattr(package_of(trainer).callbacks, kind, ())  # WeightAveraging is new in 2.6
    return [callback for callback in trainer.callbacks if isinstance(callback, base)]  # type: ignore[attr-defined]


def users_hooks(trainer: Trainer, names: Sequence[str]) -> dict[str, str]:
    """Returns those of these hooks that the user has written: the name of each, by its class and name."""
    owners = (trainer.lightning_module, *callbacks_of(trainer))
    return {f"{type(owner).__name__}.{name}": name for owner in owners for name in names if is_users_hook(owner, name)}


def load_with_plugin(plugin: Any, url: Any, weights_only: bool | None) -> dict[str, Any]:
    """Before 2.6 a CheckpointIO takes no `weights_only`, and Lightning's own would unpickle anything."""
    if "weights_only" in inspect.signature(plugin.load_checkpoint).parameters:
        return plugin.load_checkpoint(url, weights_only=weights_only is not False)
    with environment(**{} if weights_only is False else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}):
        return plugin.load_checkpoint(url)


@contextmanager
def trusting_checkpoints(trainer: Trainer, is_trusted: bool) -> Iterator[dict[str, Any]]:
    """Yields arguments for `fit`. Before 2.6 it has no `weights_only`, so a strategy that has one is told directly."""
    load: Any = trainer.strategy.load_checkpoint
    if not is_trusted or "weights_only" not in inspect.signature(load).parameters:
        yield {}
    elif "weights_only" in inspect.signature(trainer.fit).parameters:
        yield {"weights_only": False}
    else:
        with attributes(trainer.strategy, load_checkpoint=partial(load, weights_only=False)):
            yield {}


def run_hooks_and_clipping(precision: Precision, model: LightningModule, optimizer: Optimizer) -> None:
    """`on_before_optimizer_step`, then `configure_gradient_clipping`."""
    precision._after_closure(model, optimizer)


def move_all_but_parameters(model: LightningModule, device: torch.device) -> None:
    """At stage 3 the whole model need not fit on the device. Buffers and metrics still go there."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes(module, _parameters={}))
            if isinstance(module, torch.nn.RNNBase):  # `to` would fill its list of weights with None
                stack.enter_context(attributes(module, _flat_weights=[], _flat_weight_refs=[]))
        model.to(device)


def not_broadcasting(model: LightningModule, names: list[str]) -> AbstractContextManager[None]:
    """Outside `fit`, DDPStrategy's set-up gives every rank the weights of rank 0, but for these."""
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    return new_attributes(model, _ddp_params_and_buffers_to_ignore=ignored)


def broadcasting_frozen_weights(model: LightningModule, group: Any) -> AbstractContextManager[None]:
    """Does in place what DDP does through two buffers of 250 MiB, and returns a context in which DDP leaves it be."""
    ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    weights = {name: each for name, each in model.named_parameters() if name not in ignored}
    frozen = {name: each for name, each in weights.items() if not each.requires_grad and each.is_contiguous()}
    for weight in frozen.values():
        torch.distributed.broadcast(weight.detach(), group=group, group_src=0)
    return not_broadcasting(model, list(frozen))


def abandon(trainer: Trainer) -> None:
    """What the Trainer does between `on_exception` and raising, for when we raise another exception instead."""
    for logger in trainer.loggers:
        logger.finalize("failed")
    trainer._teardown()
    trainer.state.stage = None


@contextmanager
def after_last_evaluation_batch(trainer: Trainer, action: Callable[[], None]) -> Iterator[None]:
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


def running_summary(callback: Any, run_example: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """Has the summary run the model on its example input through `run_example`."""
    build = callback._summary

    def summary(trainer: Trainer, model: LightningModule) -> Any:
        has_example = model.example_input_array is not None
        return run_example(lambda: build(trainer, model)) if has_example else build(trainer, model)

    return attributes(callback, _summary=summary)


def averaged_model(callback: Any) -> torch.nn.Module | None:
    """Returns the copy of the model that a `WeightAveraging` callback keeps during `fit`."""
    return getattr(callback, "_average_model", None)


# Stopping


def signal_handlers(
    trainer: Trainer, *, terminate: Callable[..., None], requeue: Callable[..., None]
) -> AbstractContextManager[None]:
    """In place of Lightning's two. It still installs them, beside the user's, and removes them."""
    return attributes(trainer._signal_connector, _sigterm_notifier_fn=terminate, _slurm_sigusr_handler_fn=requeue)


@contextmanager
def between_batches(trainer: Trainer, action: Callable[[bool], None]) -> Iterator[None]:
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

    # From 2.5 Lightning has a collective of its own before each batch, which hears only of the signals of rank 0.
    muted = {name: lambda: None for name in ["_broadcast_sigterm_tensor"] if hasattr(epoch, name)}
    with (
        attributes(epoch, advance=run_batch, on_advance_end=after_batch, **muted),
        attributes(fit, on_advance_end=after_epoch),
    ):
        yield


def stop_as_signalled(trainer: Trainer) -> NoReturn:
    trainer._signal_connector.received_sigterm = True
    raise package_of(trainer).utilities.exceptions.SIGTERMException


def hpc_path(trainer: Trainer) -> str:
    """Where a requeued job looks when it has no `ckpt_path`."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def save_last(trainer: Trainer, callback: ModelCheckpointBase) -> None:
    with attributes(callback, save_last=True):  # "link" would only point to an earlier save
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))


def save_through(callback: ModelCheckpointBase, trainer: Trainer, path: str) -> None:
    """Saves as the callback does, and so in order with its merges."""
    callback._save_checkpoint(trainer, path)


def checkpoint_folder(callback: Any, trainer: Trainer) -> str:
    """Returns the callback's `dirpath`, also before `setup` has chosen it."""
    return callback.dirpath or callback._ModelCheckpoint__resolve_ckpt_dir(trainer)


def has_saved_step(trainer: Trainer, path: str) -> bool:
    """Tells whether the first ModelCheckpoint has written the current step to `path`."""
    callback: Any = trainer.checkpoint_callback
    is_current = getattr(callback, "_last_global_step_saved", None) == trainer.global_step
    return is_current and callback.best_model_path == path and not callback.save_weights_only


def count_step_as_saved(trainer: Trainer) -> None:
    """Or else `every_n_train_steps` saves the resumed step again, in the middle of the next accumulation window."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, package_of(trainer).callbacks.ModelCheckpoint):
            callback._last_global_step_saved = trainer.global_step


def seed_workers(trainer: Trainer, loader: object, rank: int) -> None:
    """What Lightning does after the strategy has seen a loader, unless that has a `worker_init_fn` by then."""
    package_of(trainer).trainer.connectors.data_connector._auto_add_worker_init_fn(loader, rank)


# Resuming


class _ThisProcess:
    """Is the launcher on one device, where Lightning has none."""

    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def kill(self, signum: int) -> None:
        """There is no other process."""


def launch_through(strategy: Any, wrapper: Callable[..., Any]) -> None:
    """Has each process call `wrapper(trainer, function, *args, **kwargs)` for a run of the Trainer.

    The launcher is the only part of a strategy that gets the Trainer before that has chosen its checkpoint.
    """
    launcher = strategy._launcher = strategy._launcher or _ThisProcess()
    vars(launcher)["launch"] = partial(_launch, launcher, wrapper)  # Lightning goes by its class, and pickles it


def _launch(launcher: Any, wrapper: Any, function: Any, /, *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
    return type(launcher).launch(launcher, partial(wrapper, trainer, function), *args, trainer=trainer, **kwargs)


def parsing_ckpt_path(trainer: Trainer, choose: Callable[..., Any]) -> AbstractContextManager[None]:
    """`choose(given, parse)` turns the likes of "last" into a path or None, as `parse()` would."""
    parse = trainer._checkpoint_connector._parse_ckpt_path

    def parse_chosen(state_fn: Any, ckpt_path: Any, **kwargs: Any) -> Any:
        return choose(ckpt_path, partial(parse, state_fn, ckpt_path, **kwargs))

    return attributes(trainer._checkpoint_connector, _parse_ckpt_path=parse_chosen)


def finding_last(callback: Any, folder: Any, find: Callable[..., set[str]]) -> AbstractContextManager[None]:
    """`find(own, trainer)` replaces the callback's own search. Its file system may date from before a fork."""
    find_last = partial(find, callback._find_last_checkpoints)
    return attributes(callback, _find_last_checkpoints=find_last, _fs=folder.fs)


def with_hpc_version(trainer: Trainer, version: int | None) -> AbstractContextManager[None]:
    name = "_CheckpointConnector__max_ckpt_version_in_folder"
    return attributes(trainer._checkpoint_connector, **{name: lambda *_: version})


def is_under_slurm(trainer: Trainer) -> bool:
    return package_of(trainer).plugins.environments.SLURMEnvironment.detect()


@contextmanager
def choosing_checkpoint(trainer: Trainer, choose: Callable[[Any], AbstractContextManager[Any]]) -> Iterator[None]:
    """The run restores its state within `choose(path)`, from what that yields. "last" is a path or None by then."""
    connector = trainer._checkpoint_connector
    restore, end = connector._restore_modules_and_callbacks, connector.resume_end
    with ExitStack() as chosen:

        def restore_chosen(path: Any = None, *args: Any, **kwargs: Any) -> None:
            restore(chosen.enter_context(choose(path)), *args, **kwargs)

        def resume_end() -> None:
            end()  # which waits for all ranks
            chosen.close()

        with attributes(connector, _restore_modules_and_callbacks=restore_chosen, resume_end=resume_end):
            yield


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    counter = (
        loop.automatic_optimization.optim_progress.optimizer.step
        if automatic
        else loop.manual_optimization.optim_step_progress
    )
    counter.total.ready = counter.total.completed = loop._batches_that_stepped = step


def without_own_checkpoint(trainer: Trainer, load: Callable[[], Callable[[], None]]) -> AbstractContextManager[None]:
    """A run that has no checkpoint calls `load` when it would load weights, and its result once it has optimizers."""
    connector, pending = trainer._checkpoint_connector, []
    start, restore = connector.resume_start, connector.restore_training_state

    def resume_start(checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        start(checkpoint_path, *args, **kwargs)
        if not checkpoint_path:
            pending.append(load())

    def restore_training_state() -> None:
        if pending:
            pending.pop()()
        restore()

    return attributes(connector, resume_start=resume_start, restore_training_state=restore_training_state)


def before_training_loop(trainer: Trainer, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls `action` once the loop has its data, and before it looks at the restored counters."""
    setup_data, pending = trainer.fit_loop.setup_data, [action]

    def then_act() -> None:
        setup_data()  # again in each epoch, and from `estimated_stepping_batches` before anything is restored
        has_data = trainer.fit_loop._combined_loader is not None  # that of a stream has no truth value
        if pending and has_data and not trainer._checkpoint_connector._loaded_checkpoint:
            pending.pop()()

    return attributes(trainer.fit_loop, setup_data=then_act)


class TrainingLoop:
    """Reads and sets the counters of the fit loop. Lightning counts batches, whose number depends on the world size."""

    def __init__(self, trainer: Trainer) -> None:
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop
        # Before 2.5 a restarted loop does not ask where it was saved, and takes a batch that ended for unfinished.
        self._knows_restart_stage = hasattr(self._fit, "on_iteration_done")

    @property
    def epoch(self) -> int:
        """The latest that has started. `current_epoch` moves on at its end, even if `max_steps` cut it short."""
        return self._fit.epoch_progress.current.started - 1

    @property
    def ended_epochs(self) -> int:
        return self._fit.epoch_progress.current.processed

    @property
    def batches(self) -> int:
        return self._epoch.batch_progress.current.processed

    @property
    def has_finished_epoch(self) -> bool:
        return self._epoch.batch_progress.is_last_batch

    @property
    def _is_in_closing_hooks(self) -> bool:
        """Tells whether the latest batch has been processed, and is not yet counted as completed."""
        total = self._epoch.batch_progress.total
        return total.completed < total.processed

    def continue_epoch(self, loader: Any, batches_done: int) -> None:
        """Goes on in the same epoch with `loader`, which skips `batches_done`."""
        fit, is_before_validation = self._fit, self._is_in_closing_hooks
        for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
            tracker.processed = tracker.completed = tracker.started - 1
        fit.restarting = True
        if not self._knows_restart_stage:
            self._complete_batch()
        self._set_batches(min(batches_done, fit.max_batches))
        fit._combined_loader.flattened = [loader]
        iter(fit._data_fetcher)

        def reset_quietly(reset: Callable[[], None]) -> None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
                reset()

        def start_as_unbroken(start: Callable[[Any], None], fetcher: Any) -> None:
            start(fetcher)
            # Or the epoch's end would leave out plateau schedulers, and before 2.5 step the others twice.
            fit._restarting = False
            if not self._knows_restart_stage:  # it would repeat a validation, and count the batch of one that is due
                is_due = is_before_validation and self._epoch._should_check_val_fx(fetcher)
                self._epoch.restarting, self._epoch.val_loop.restarting = is_due, False
                self._epoch._batches_that_stepped -= is_due

        _around_next_call(self._epoch, "reset", reset_quietly)
        _around_next_call(self._epoch, "on_run_start", start_as_unbroken)

    def continue_after_epoch(self) -> None:
        fit = self._fit
        if not self._is_in_closing_hooks and self.ended_epochs == self.epoch:
            # Saved after the epoch's validation. Its closing hooks are still to run, whatever its length is now.
            if fit.max_batches != float("inf"):
                self._set_batches(int(fit.max_batches))
            if not self._knows_restart_stage:  # it would validate again, and step the schedulers again
                self._epoch.val_loop._has_run = True
                self._epoch._batches_that_stepped += 1
                _around_next_call(self._epoch, "update_lr_schedulers", lambda *_, **__: None)
            return
        # As an unbroken run stands between two epochs, so that it builds its iterator in the same way.
        for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
            tracker.ready = tracker.processed = tracker.completed = tracker.started
        self._complete_batch()
        if self._knows_restart_stage:
            fit.on_iteration_done()
        package_of(fit).loops._Loop.restarting.fset(fit, False)

    def _complete_batch(self) -> None:
        """Counts a batch in whose closing hooks the checkpoint was saved."""
        progress = self._epoch.batch_progress
        self._epoch._batches_that_stepped += self._is_in_closing_hooks
        for tracker in (progress.current, progress.total):
            tracker.completed = tracker.processed

    def _set_batches(self, count: int) -> None:
        tracker, change = self._epoch.batch_progress.current, count - self.batches
        tracker.load_state_dict({name: value + change for name, value in tracker.state_dict().items()})


def _around_next_call(owner: object, name: str, wrapper: Callable[..., None]) -> None:
    """The next call of the method goes to `wrapper`, which gets the method as its first argument."""
    method, patch = getattr(owner, name), ExitStack()

    def run(*args: Any, **kwargs: Any) -> None:
        patch.close()
        wrapper(method, *args, **kwargs)

    patch.enter_context(attributes(owner, **{name: run}))


# Planning


def configured_optimizers(model: LightningModule) -> tuple[list[Optimizer], int]:
    """New ones that the Trainer does not know of, and the number of their schedulers."""
    configuration = model.configure_optimizers()
    parse = package_of(model).core.optimizer._configure_optimizers
    optimizers, schedulers, _ = parse(configuration) if configuration else ([], [], None)
    return optimizers, len(schedulers)


def call_training_step(model: LightningModule, batch: Any) -> Any:
    takes = package_of(model).utilities.signature_utils.is_param_in_hook_signature
    takes_index = takes(model.training_step, "batch_idx", min_args=2)
    return model.training_step(batch, 0) if takes_index else model.training_step(batch)


def as_if_on_cpu(model: LightningModule) -> AbstractContextManager[None]:
    return attributes(model, _device=torch.device("cpu"))


def around_closures(trainer: Trainer, run: Callable[..., Any]) -> AbstractContextManager[None]:
    """Under automatic optimization, `run(closure)` calls what does a batch's forward, `zero_grad` and backward."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    make = loop._make_closure

    def make_closure(*args: Any, **kwargs: Any) -> Any:
        closure: Any = make(*args, **kwargs)
        closure.closure = partial(run, copy.copy(closure).closure)  # its own method would make a cycle with the batch
        return closure

    return attributes(loop, _make_closure=make_closure)


def state_of_step(trainer: Trainer) -> list[Any]:
    """Returns the containers in which Lightning notes what a step has logged and done."""
    epoch = trainer.fit_loop.epoch_loop
    counters = (
        epoch.automatic_optimization.optim_progress.optimizer.zero_grad,
        epoch.manual_optimization.optim_step_progress,
    )
    return [trainer._results, *(vars(each) for counter in counters for each in (counter.total, counter.current))]


def ddp_arguments(strategy: object) -> dict[str, Any]:
    return getattr(strategy, "_ddp_kwargs", {})


def has_default_io(trainer: Trainer) -> bool:
    return type(trainer.strategy.checkpoint_io) is package_of(trainer).plugins.TorchCheckpointIO
