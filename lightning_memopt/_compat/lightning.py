"""Lightning's private APIs, but for those that a subclass overrides, and what differs between its releases.

Lightning has two import names, `lightning.pytorch` and `pytorch_lightning`, with classes that do not mix. So the
strategy and the callbacks import neither: they are mixins, and find the rest with `package_of`.
"""

import copy
import importlib
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import StrEnum
from functools import cache, partial
from itertools import dropwhile
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import torch
from torch.optim import Optimizer

from lightning_memopt._compat import Feature
from lightning_memopt._compat.scoped import attributes, environment, methods, new_attributes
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
_EXIT_SIGNALLED = 128 + signal.SIGTERM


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
        *_below("trainer.fit_loop.epoch_loop.val_loop", "_evaluation_step", "_store_dataloader_outputs"),
    ),
)
DATA_POSITION = Feature(
    "Resuming in the middle of an epoch",
    (
        *_below("trainer.fit_loop", "_combined_loader", "_data_fetcher", "epoch_progress", "_restarting", "setup_data"),
        *_below("trainer.fit_loop.epoch_loop", "_batches_that_stepped", "batch_progress.is_last_batch", "reset"),
        *_below("trainer.fit_loop", "_load_combined_loader_states", "_combined_loader_states_to_load"),
        *_below("trainer.fit_loop.epoch_loop", "on_run_start", "_should_check_val_fx", "_results"),
        *_below("pl.trainer.call", "_call_callback_hooks", "_call_lightning_module_hook"),
        "trainer._logger_connector._callback_metrics",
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
        with methods(trainer.strategy, load_checkpoint=partial(load, weights_only=False)):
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
            stack.enter_context(_before(loop, name, action))
        yield


def _before(owner: object, name: str, action: Callable[[], None]) -> AbstractContextManager[None]:
    def run(method: Callable[..., Any], *args: Any) -> Any:
        action()
        return method(*args)

    return _around(owner, name, run)


def running_summary(callback: Any, run_example: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """Has the summary run the model on its example input through `run_example`."""
    build = callback._summary

    def summary(trainer: Trainer, model: LightningModule) -> Any:
        has_example = model.example_input_array is not None
        return run_example(lambda: build(trainer, model)) if has_example else build(trainer, model)

    return methods(callback, _summary=summary)


def averaged_model(callback: Any) -> torch.nn.Module | None:
    """Returns the copy of the model that a `WeightAveraging` callback keeps during `fit`."""
    return getattr(callback, "_average_model", None)


# Stopping


def signal_handlers(
    trainer: Trainer, *, terminate: Callable[..., None], requeue: Callable[..., None]
) -> AbstractContextManager[None]:
    """In place of Lightning's two. It still installs them, beside the user's, and removes them."""
    return methods(trainer._signal_connector, _sigterm_notifier_fn=terminate, _slurm_sigusr_handler_fn=requeue)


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
        methods(epoch, advance=run_batch, on_advance_end=after_batch, **muted),
        methods(fit, on_advance_end=after_epoch),
    ):
        yield


@contextmanager
def within_validation(
    trainer: Trainer,
    around: Callable[[Callable[[], Any]], Any],
    before_batch: Callable[[], None],
    after_loader: Callable[[], None],
    after_all: Callable[[], None],
) -> Iterator[None]:
    """Hooks into the validation of `fit`, ahead of each of Lightning's own collectives."""
    loop = trainer.fit_loop.epoch_loop.val_loop

    with (
        _around(loop, "run", around),
        _before(loop, "_evaluation_step", before_batch),
        _before(loop, "_store_dataloader_outputs", after_loader),
        _before(loop, "on_run_end", after_all),
    ):
        yield


def validation_end_hooks(trainer: Trainer) -> Iterator[Callable[[], None]]:
    """Yields a call of the hooks that end a validation, for each callback or module that has one for its start."""
    module, starts = trainer.lightning_module, ("on_validation_start", "on_validation_epoch_start")
    ends = ("on_validation_epoch_end", "on_validation_end")

    def call(owner: Any, names: Sequence[str], *args: Any) -> None:
        for name in names:
            with attributes(module, _current_fx_name=name), torch.no_grad():
                getattr(owner, name)(*args)

    for callback in callbacks_of(trainer):
        if averaged_model(callback) is not None or any(is_users_hook(callback, name) for name in starts):
            yield partial(call, callback, ends, trainer, module)
    if any(is_users_hook(module, name) for name in starts):
        yield partial(call, module, ends)


def leave_evaluation_mode(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.val_loop._on_evaluation_model_train()


def stop_as_signalled(trainer: Trainer) -> NoReturn:
    trainer._signal_connector.received_sigterm = True
    raise package_of(trainer).utilities.exceptions.SIGTERMException


def around_dump(trainer: Trainer, wrapper: Callable[..., dict[str, Any]]) -> AbstractContextManager[None]:
    """Surrounds what makes the dict of a checkpoint, with all of its hooks."""
    return _around(trainer._checkpoint_connector, "dump_checkpoint", wrapper)


def hpc_path(trainer: Trainer) -> str:
    """Where a requeued job looks when it has no `ckpt_path`."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def save_last(trainer: Trainer, callback: ModelCheckpointBase) -> None:
    """The step does not count as saved for it, as a validation that is due may still find it the best."""
    saved = callback._last_global_step_saved
    with attributes(callback, save_last=True, _last_global_step_saved=saved):  # "link" would point to an earlier save
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))


def save_through(callback: ModelCheckpointBase, trainer: Trainer, path: str) -> None:
    """Saves as the callback does, and so in order with its merges."""
    callback._save_checkpoint(trainer, path)


def checkpoint_folder(callback: Any, trainer: Trainer) -> str:
    """Returns the callback's `dirpath`, also before `setup` has chosen it."""
    return callback.dirpath or callback._ModelCheckpoint__resolve_ckpt_dir(trainer)


def has_saved(callback: Any, trainer: Trainer) -> bool:
    return getattr(callback, "_last_global_step_saved", None) == trainer.global_step


def has_saved_step(trainer: Trainer, path: str) -> bool:
    """Tells whether the first ModelCheckpoint has written the current step to `path`."""
    callback: Any = trainer.checkpoint_callback
    return has_saved(callback, trainer) and callback.best_model_path == path and not callback.save_weights_only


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
    in_rank = partial(_in_rank, os.getpid(), partial(wrapper, trainer, function), trainer)
    try:
        return type(launcher).launch(launcher, in_rank, *args, trainer=trainer, **kwargs)
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code != _EXIT_SIGNALLED:
            raise
    stop_as_signalled(trainer)


def _in_rank(launcher: int, function: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """`SIGTERMException` exits with 0, and the parent of spawned ranks would wait for their result for ever."""
    try:
        return function(*args, **kwargs)
    except package_of(trainer).utilities.exceptions.SIGTERMException as stop:
        if os.getpid() != launcher:
            stop.code = _EXIT_SIGNALLED
        raise


def renew_file_systems(trainer: Trainer) -> None:
    """A store's client refuses to work after a fork. Its copy is the one that fsspec keeps for this process."""
    for owner in (*trainer.checkpoint_callbacks, *trainer.loggers):
        if getattr(filesystem := vars(owner).get("_fs"), "async_impl", False):
            vars(owner)["_fs"] = copy.copy(filesystem)


def parsing_ckpt_path(trainer: Trainer, choose: Callable[..., Any]) -> AbstractContextManager[None]:
    """`choose(given, parse)` turns the likes of "last" into a path or None, as `parse()` would."""

    def parse_chosen(parse: Callable[..., Any], state_fn: Any, ckpt_path: Any, **kwargs: Any) -> Any:
        return choose(ckpt_path, partial(parse, state_fn, ckpt_path, **kwargs))

    return _around(trainer._checkpoint_connector, "_parse_ckpt_path", parse_chosen)


@contextmanager
def finding_last(callback: Any, folder: Any, find: Callable[..., set[str]]) -> Iterator[None]:
    """`find(own, trainer)` replaces the callback's own search. Without a `dirpath` its file system is the disk."""
    with _around(callback, "_find_last_checkpoints", find), attributes(callback, _fs=folder.fs):
        yield


def with_hpc_version(trainer: Trainer, version: int | None) -> AbstractContextManager[None]:
    name = "_CheckpointConnector__max_ckpt_version_in_folder"
    return methods(trainer._checkpoint_connector, **{name: lambda *_: version})


def is_under_slurm(trainer: Trainer) -> bool:
    return importlib.import_module(f"{package_of(trainer).__name__}.plugins.environments").SLURMEnvironment.detect()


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

        with methods(connector, _restore_modules_and_callbacks=restore_chosen, resume_end=resume_end):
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

    return methods(connector, resume_start=resume_start, restore_training_state=restore_training_state)


def wrapped_sampler(sampler: Any) -> Any:
    """Returns the user's sampler, if this is the wrapper by which Lightning deals its indices out to the ranks."""
    return sampler.dataset._sampler if type(sampler).__name__ == "DistributedSamplerWrapper" else None


def _around(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Calls of the method go to `wrapper`, which gets the method as its first argument."""
    return methods(owner, **{name: partial(wrapper, getattr(owner, name))})


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Follower(Protocol):
    """Is told when the fit loop iterates its loaders, and has a stand-in for each."""

    loaders: list[Any]

    def before_pass(self) -> None: ...

    def before_fetch(self) -> None: ...


@cache
def _followed(kind: Any) -> type:
    """`iter` and `next` look at a CombinedLoader's class, and Lightning calls them as soon as it has made one."""

    def iterate(self: Any) -> Any:
        self._follower.before_pass()
        with attributes(self, _flattened=self._follower.loaders):
            return kind.__iter__(self)

    def fetch(self: Any) -> Any:
        self._follower.before_fetch()
        return kind.__next__(self)

    def reduce(self: Any) -> tuple[Any, ...]:
        return object.__new__, (kind,), {name: value for name, value in vars(self).items() if name != "_follower"}

    members = {"__iter__": iterate, "__next__": fetch, "__reduce__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


class Stage(StrEnum):
    """Says what the loop had left to do for its latest batch, when it saved."""

    BATCH_END = "batch_end"
    VALIDATION = "validation"
    VALIDATION_END = "on_validation_end"
    EPOCH_END = "on_train_epoch_end"
    NOTHING = "nothing"


class TrainingLoop:
    """Reads and sets the state of the fit loop.

    A restarted loop of Lightning's infers from its counters what it must skip, differently in each release. This one
    is never told of a restart: it stands as the unbroken loop stood, and is led through what that had left to do.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop
        self._pl = package_of(trainer)
        self._followed: Any = None
        self._detours = ExitStack()
        self._has_no_step_left = False

    @property
    def epoch(self) -> int:
        """The latest that has started. `current_epoch` moves on at its end, even if `max_steps` cut it short."""
        return self._fit.epoch_progress.current.started - 1

    @property
    def batches(self) -> int:
        return self._epoch.batch_progress.current.processed

    @property
    def total_batches(self) -> int:
        return self._epoch.batch_progress.total.processed

    @property
    def has_finished_epoch(self) -> bool:
        return self._epoch.batch_progress.is_last_batch

    def is_over(self, stage: str) -> bool:
        """A run that has taken its last step may still owe the validation after it."""
        trainer, epochs = self._trainer, self._fit.epoch_progress.current.processed
        may_owe = trainer.enable_validation and stage in (Stage.BATCH_END, Stage.VALIDATION)
        is_at_limit = 0 <= trainer.max_steps <= trainer.global_step - may_owe or 0 <= trainer.max_epochs <= epochs
        return is_at_limit or (trainer.should_stop and self._fit._can_stop_early)

    @property
    def accumulation(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    def is_loading(self) -> bool:
        return "loops" in self._trainer._checkpoint_connector._loaded_checkpoint

    # The data

    @contextmanager
    def following(
        self,
        follower: Follower,
        on_loaders: Callable[[list[Any]], None],
        around_loading: Callable[[str], AbstractContextManager[Any]],
        around_validation: Callable[[], AbstractContextManager[Any]],
        before_run: Callable[[], None],
    ) -> Iterator[None]:
        """`around_loading` surrounds each call for new loaders, which are "training" or "validation" ones."""
        fit, validation = self._fit, self._epoch.val_loop

        def follow(_: Any) -> None:  # in place of loading the first rank's states
            self._stop_following()
            combined = self._followed = fit._combined_loader
            on_loaders(combined.flattened)
            combined.__class__, combined._follower = _followed(combined.__class__), follower

        def set_up(kind: str, loop: Any, is_due: str, method: Callable[[], None]) -> None:
            with around_loading(kind) if loop._combined_loader is None or getattr(loop, is_due) else nullcontext():
                method()

        def validate(method: Callable[[], Any]) -> Any:
            with around_validation():
                return method()

        def run(method: Callable[[], None]) -> None:
            with self._detours:
                before_run()
                if self._has_no_step_left:  # Lightning would skip the run
                    for part in ("on_run_start", "on_advance_start", "advance", "on_advance_end", "on_run_end"):
                        getattr(fit, part)()
                else:
                    method()

        with (
            _around(fit, "_load_combined_loader_states", follow),
            _around(fit, "setup_data", partial(set_up, "training", fit, "_should_reload_train_dl")),
            _around(validation, "setup_data", partial(set_up, "validation", validation, "_should_reload_val_dl")),
            _around(validation, "run", validate),
            _around(fit, "run", run),
        ):
            try:
                yield
            finally:
                self._stop_following()

    def _stop_following(self) -> None:
        if (combined := self._followed) is not None:
            combined.__class__, self._followed = type(combined).__base__, None
            del combined._follower

    def load_data(self, kind: str, epoch: int, *, is_stale: bool = False) -> None:
        """Asks for the loaders as in that epoch. `estimated_stepping_batches` or a sanity check may have in another."""
        loop = self._fit if kind == "training" else self._epoch.val_loop
        if is_stale and self._trainer.reload_dataloaders_every_n_epochs:
            loop._combined_loader = None
        stage = self._pl.trainer.states.RunningStage["TRAINING" if kind == "training" else "VALIDATING"]
        with (
            attributes(self._fit.epoch_progress.current, completed=epoch),
            attributes(self._trainer.state, stage=stage),
        ):
            loop.setup_data()

    def load_first_ranks_states(self) -> None:
        """What Lightning does with the states that it has saved of the loaders."""
        self._fit._combined_loader._load_state_dicts(self._fit._combined_loader_states_to_load)

    @property
    def validation_loaders(self) -> list[Any]:
        combined = self._epoch.val_loop._combined_loader
        return [] if combined is None else combined.flattened

    @property
    def has_validated(self) -> bool:
        return self._epoch.val_loop._data_fetcher is not None

    @property
    def has_data(self) -> bool:
        return self._fit._data_fetcher is not None and self._fit._combined_loader is not None

    @property
    def passes_iterator(self) -> bool:
        """Tells whether `training_step` takes `dataloader_iter`, and fetches as it likes."""
        return not hasattr(self._fit._data_fetcher, "batches")

    @property
    def prefetches(self) -> bool:
        return not self.passes_iterator and self._fit._data_fetcher.length is None

    def sets_length(self, loader: Any) -> bool:
        return self._pl.utilities.data.sized_len(loader) == self._fit.max_batches

    def combined_state(self) -> dict[str, Any]:
        iterator = self._fit._combined_loader._iterator
        return {"fetched": getattr(iterator, "_idx", 0), "cycled": list(getattr(iterator, "_consumed", ()))}

    def fetch_on(self, combined: Mapping[str, Any] | None) -> None:
        fetcher = self._fit._data_fetcher

        def reset(method: Callable[[], None]) -> None:  # between making the iterator and the prefetch
            method()
            iterator = fetcher.iterator._iterator
            fetcher.fetched = iterator._idx = combined["fetched"] if combined else self.batches
            if combined and hasattr(iterator, "_consumed"):
                iterator._consumed = list(combined["cycled"])

        with _around(fetcher, "reset", reset):
            iter(fetcher)

    def set_batches(self, count: int) -> None:
        """Lightning counts batches, whose number depends on their size and on the world size."""
        _set_counts(self._epoch.batch_progress.current, min(count, self._fit.max_batches))

    def scale_total_batches(self, back: int, then: int, now: int) -> None:
        """For a `val_check_interval` that runs across epochs."""
        _set_counts(self._epoch.batch_progress.total, (self.total_batches - back) * then // now)

    # Saving

    def place(self) -> dict[str, Any]:
        """Describes where in the loop the caller is, in what the counters do not say."""
        trainer, batches, epochs = self._trainer, self._epoch.batch_progress.total, self._fit.epoch_progress.total
        hook, owner = _running_hook(self._pl)
        if batches.completed < batches.processed:
            stage = Stage.BATCH_END
        elif trainer.validating:
            stage = Stage.VALIDATION_END if hook == Stage.VALIDATION_END else Stage.VALIDATION
        else:
            stage = Stage.EPOCH_END if epochs.completed < epochs.processed else Stage.NOTHING
        owners = self._owners(stage) if hook == stage else []
        later = list(dropwhile(lambda each: each is not owner, owners))[1:]
        savers = [
            each for each in callbacks_of(trainer, "ModelCheckpoint") if each is owner or has_saved(each, trainer)
        ]
        fetcher = self._fit._data_fetcher
        has_run_dry = fetcher is not None and fetcher.done and stage == Stage.EPOCH_END  # if `len` was too high
        return {
            "stage": stage.value,
            "hooks_left": list(map(_name_of, later)),
            "saved_by": list(map(_name_of, savers)),
            "is_last_batch": self.has_finished_epoch or has_run_dry,
        }

    def _owners(self, hook: str) -> list[Any]:
        """Returns whose hook of that name Lightning calls, in order."""
        callbacks, module = callbacks_of(self._trainer), self._trainer.lightning_module
        last = [each for each in callbacks if hook == Stage.EPOCH_END and self._is_monitoring(each)]
        return [*(each for each in callbacks if each not in last), module, *last]

    def _is_monitoring(self, callback: Any) -> bool:
        return isinstance(callback, self._pl.callbacks.EarlyStopping | self._pl.callbacks.Checkpoint)

    def has_stopped_early(self) -> bool:
        return self._trainer.should_stop and any(
            each.stopped_epoch
            or each.wait_count >= max(each.patience, 1)
            or getattr(each, "stopping_reason_message", 0)
            for each in callbacks_of(self._trainer, "EarlyStopping")
        )

    # Restoring

    def inferred_place(self) -> dict[str, Any]:
        """For a checkpoint that has only the counters, and so none of the metrics that an epoch's end may need."""
        batches = self._epoch.batch_progress.total
        is_closing, is_last = batches.completed < batches.processed, self.has_finished_epoch
        if is_closing and is_last:
            epochs = self._fit.epoch_progress
            epochs.current.processed, epochs.total.processed = epochs.current.started, epochs.total.started
            self._epoch._batches_that_stepped += 1
        stage = Stage.BATCH_END if is_closing and not is_last else Stage.NOTHING
        return {"stage": stage, "hooks_left": [], "saved_by": [], "is_last_batch": is_last, "lacks_metrics": True}

    def settle(self, place: Mapping[str, Any], back: int) -> None:
        """Leaves counters that count nothing as half done, `back` batches before the saved ones."""
        progress, epochs = self._epoch.batch_progress, self._fit.epoch_progress
        progress.is_last_batch = place["is_last_batch"]
        for tracker in (progress.current, progress.total):
            _set_counts(tracker, tracker.processed - back)
        for tracker in (epochs.current, epochs.total):
            is_cut_short = tracker.started and not progress.is_last_batch
            tracker.ready = tracker.started
            tracker.processed = tracker.completed = tracker.started - 1 if is_cut_short else tracker.processed
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            getattr(loop, "on_iteration_done", _nothing)()
            loop._restarting = False
        for callback in callbacks_of(self._trainer, "ModelCheckpoint"):
            if _name_of(callback) in place["saved_by"]:
                callback._last_global_step_saved = self._trainer.global_step

    def accumulating_as_scheduled(self) -> AbstractContextManager[None]:
        """The callback sets that only once the epoch goes on, and refuses to find it set."""
        schedulers = callbacks_of(self._trainer, "GradientAccumulationScheduler")
        count = schedulers[0].get_accumulate_grad_batches(self.epoch) if schedulers else self.accumulation
        return attributes(self._trainer, accumulate_grad_batches=count)

    def carry_on(
        self,
        place: Mapping[str, Any],
        begin: Callable[[], None],
        before_epoch_end: Callable[[], None],
        without_steps: Callable[..., None],
    ) -> None:
        """`begin` is called after the hooks that start a run, as the last thing before the loop goes on.

        `without_steps(name, hook, *args)` calls a user's closing hook whose steps have all run in the saved process.
        """
        fit, epoch, has_no_steps = self._fit, self._epoch, self.has_finished_epoch

        @contextmanager
        def guarding(hook: str, is_needed: bool) -> Iterator[None]:
            with ExitStack() as stack:
                for owner in self._owners(hook) if is_needed else ():
                    if is_users_hook(owner, hook):
                        guard = partial(without_steps, f"{type(owner).__name__}.{hook}")
                        stack.enter_context(_around(owner, str(hook), guard))
                yield

        def end_epoch(method: Callable[[], None]) -> None:
            before_epoch_end()
            with guarding(Stage.EPOCH_END, has_no_steps), self._lenient(place):
                method()

        def start_run(method: Callable[[], None]) -> None:
            method()
            begin()
            if place["stage"] == Stage.EPOCH_END:
                for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
                    tracker.processed = tracker.completed = tracker.started - 1
                with self._calling_only(Stage.EPOCH_END, place["hooks_left"]):
                    end_epoch(fit.on_advance_end)

        def start_epoch(method: Callable[[], None]) -> None:
            for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
                tracker.ready = tracker.started = tracker.processed
            kinds = ("ProgressBar", "GradientAccumulationScheduler", "StochasticWeightAveraging")
            again = [_name_of(each) for kind in kinds for each in callbacks_of(self._trainer, kind)]
            repeats_all = not hasattr(fit, "restarted_mid_epoch")  # as Lightning does before 2.5
            with nullcontext() if repeats_all else self._calling_only("on_train_epoch_start", again):
                method()

        def start_batches(method: Callable[[Any], None], fetcher: Any) -> None:
            with attributes(epoch, _restarting=True), attributes(fetcher, fetched=fetcher.fetched):  # keeps its place
                method(fetcher)
            begin()
            with guarding(Stage.VALIDATION_END, place["stage"] == Stage.VALIDATION_END), self._lenient(place):
                self._finish_batch(place, fetcher)

        self._once(fit, "setup_data", _nothing)  # a reload that is due comes with its epoch
        if fit.epoch_progress.current.processed == fit.epoch_progress.current.started:
            self._once(fit, "on_run_start", start_run)
            return
        if self.has_finished_epoch and fit.max_batches != math.inf:
            self.set_batches(fit.max_batches)
        self._has_no_step_left = self._trainer.global_step == self._trainer.max_steps
        self._once(fit, "on_advance_start", start_epoch)
        self._once(epoch, "reset", _nothing)
        self._once(epoch, "on_run_start", start_batches)
        self._once(fit, "on_advance_end", end_epoch)

    def _finish_batch(self, place: Mapping[str, Any], fetcher: Any) -> None:
        trainer, epoch, stage = self._trainer, self._epoch, place["stage"]
        calls = self._pl.trainer.call

        def end_validation() -> None:
            with self._calling_only(stage, place["hooks_left"]), torch.no_grad():
                calls._call_callback_hooks(trainer, stage)
                calls._call_lightning_module_hook(trainer, stage)

        with ExitStack() as stack:
            if stage in (Stage.VALIDATION, Stage.VALIDATION_END):
                stack.enter_context(methods(epoch, _should_check_val_fx=lambda _: True))
            if stage == Stage.VALIDATION_END:
                stack.enter_context(methods(epoch.val_loop, run=end_validation))
            if stage in (Stage.BATCH_END, Stage.VALIDATION, Stage.VALIDATION_END):
                epoch.on_advance_end(fetcher)

    @contextmanager
    def _calling_only(self, hook: str, names: Sequence[str]) -> Iterator[None]:
        """Of Lightning's own callbacks, those that only display would lack what their earlier hooks had set up."""
        with ExitStack() as stack:
            for owner in self._owners(hook):
                is_safe = hook != Stage.VALIDATION_END or is_users_hook(owner, hook) or self._is_monitoring(owner)
                if _name_of(owner) not in names or not is_safe:
                    stack.enter_context(methods(owner, **{str(hook): _nothing}))
            yield

    @contextmanager
    def _lenient(self, place: Mapping[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for config in self._trainer.lr_scheduler_configs if place.get("lacks_metrics") else ():
                stack.enter_context(attributes(config, strict=False))
            yield

    def _once(self, owner: object, name: str, wrapper: Callable[..., None]) -> None:
        patch = self._detours.enter_context(ExitStack())

        def run(method: Callable[..., None], *args: Any) -> None:
            patch.close()
            wrapper(method, *args)

        patch.enter_context(_around(owner, name, run))


def _set_counts(tracker: Any, count: int) -> None:
    """Makes that many ready, started, processed and completed."""
    tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))


def _name_of(owner: Any) -> str:
    return getattr(owner, "state_key", "LightningModule")


def _running_hook(pl: Any) -> tuple[str | None, Any]:
    """Returns the hook that the caller is within, and its callback or module. Lightning notes only the former."""
    calls = pl.trainer.call
    owners = {calls._call_callback_hooks.__code__: "callback", calls._call_lightning_module_hook.__code__: "pl_module"}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in owners:
            return frame.f_locals["hook_name"], frame.f_locals[owners[frame.f_code]]
    return None, None


# Metrics


def monitored_metrics(trainer: Trainer) -> dict[str, Any]:
    """Returns the dict behind `callback_metrics`, which would compute them first, over all ranks."""
    return trainer._logger_connector._callback_metrics


def epoch_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Returns what `self.log(on_epoch=True)` has gathered so far in this training epoch."""
    return {
        key: {
            "names": [each.meta.name, each.meta.forked_name(on_step=False)],
            "reduction": each.meta.reduce_fx.__name__,
            "is_synced": each.meta.sync.should,
            "value": each.value.item(),
            "count": float(getattr(each, "cumulated_batch_size", 0)),
        }
        for key, each in trainer.fit_loop.epoch_loop._results.items()
        if each.is_tensor and each.meta.on_epoch and not each.has_reset
    }


def set_epoch_sum(trainer: Trainer, key: str, value: float, count: float) -> None:
    metric = trainer.fit_loop.epoch_loop._results[key]
    metric.value, metric._computed = metric.value.new_tensor(value), None
    if metric.meta.is_mean_reduction:
        metric.cumulated_batch_size = metric.cumulated_batch_size.new_tensor(round(count))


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

    return methods(loop, _make_closure=make_closure)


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


# Saving


def base_io(trainer: Trainer) -> Any:
    """Returns the CheckpointIO within Lightning's AsyncCheckpointIO, or within a subclass that saves as that does."""
    plugin, wrapper = trainer.strategy.checkpoint_io, package_of(trainer).plugins.AsyncCheckpointIO
    verbs = ("save_checkpoint", "load_checkpoint", "remove_checkpoint")
    while isinstance(plugin, wrapper) and all(getattr(type(plugin), verb) is getattr(wrapper, verb) for verb in verbs):
        plugin = plugin.checkpoint_io
    return plugin


def has_async_io(trainer: Trainer) -> bool:
    return base_io(trainer) is not trainer.strategy.checkpoint_io


def has_default_io(trainer: Trainer) -> bool:
    return type(base_io(trainer)) is package_of(trainer).plugins.TorchCheckpointIO


def without_async_io(trainer: Trainer) -> AbstractContextManager[None]:
    return attributes(trainer.strategy, _checkpoint_io=base_io(trainer))


def around_files_of(
    callback: Any, save: Callable[..., None], remove: Callable[..., None], link: Callable[..., None]
) -> AbstractContextManager[None]:
    """`save` gets the callback and its own method first, and `remove` its own method. `link` takes the place of one."""
    return methods(
        callback,
        _save_checkpoint=partial(save, callback, callback._save_checkpoint),
        _remove_checkpoint=partial(remove, callback._remove_checkpoint),
        _link_checkpoint=link,
    )


def keeping_files(callback: Any, is_kept: Callable[[Trainer, str], bool]) -> AbstractContextManager[None]:
    def should_remove(own: Callable[..., bool], trainer: Trainer, previous: str, current: str) -> bool:
        return own(trainer, previous, current) and not is_kept(trainer, previous)

    return _around(callback, "_should_remove_checkpoint", should_remove)


def repeats_step_as_last(callback: Any, trainer: Trainer, path: str) -> bool:
    """Tells whether a ModelCheckpoint that has just saved this step under another name is now saving it as `last`."""
    is_last = path == callback.last_model_path != callback._last_checkpoint_saved
    return is_last and has_saved(callback, trainer)
