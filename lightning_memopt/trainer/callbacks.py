"""Knows the Trainer's callbacks and the user's hooks, and gives them the full weights that they expect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Trainer, callbacks_of, checkpoint_folder, package_of, users_hooks
from lightning_memopt._compat.scoped import methods
from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.zero.interface import Activity
from lightning_memopt.session import Session

_AVERAGING_HOOKS = (
    *("on_train_batch_end", "on_train_epoch_end", "on_train_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
)


@contextmanager
def serving_full_weights(trainer: Trainer, session: Session) -> Iterator[None]:
    """A hook of the user's may read weights on one rank alone, so they are gathered ahead where that is usual."""

    finish_evaluation = partial(session.backend.serve_all_gathers, Activity.FINISHED)

    def run_example(forward: Callable[[], Any]) -> Any:
        output = session.backend.forward(forward, "evaluation", accumulating=True)
        finish_evaluation()
        return output

    def gathered_if(is_needed: bool) -> AbstractContextManager[None]:
        return session.gathered(if_they_fit=True) if is_needed else nullcontext()

    def saving() -> AbstractContextManager[None]:
        has_hooks = users_hooks(trainer, ["on_save_checkpoint"]) or any(
            lightning.is_users_hook(callback, "state_dict") for callback in callbacks_of(trainer)
        )
        return gathered_if(bool(has_hooks) or _has_network_among_hyperparameters(trainer))

    with ExitStack() as stack:
        for callback in callbacks_of(trainer, "WeightAveraging"):
            if (average := lightning.averaged_model(callback)) is None or not any(map(shard_of, average.parameters())):
                stack.enter_context(_surrounding(callback, _AVERAGING_HOOKS, session.gathered))
        if session.has_sharded_weights:
            stack.enter_context(_surrounding(trainer, ["save_checkpoint"], saving))
            ending = partial(gathered_if, bool(users_hooks(trainer, ["on_train_end"])))
            stack.enter_context(_surrounding(trainer.fit_loop, ["on_run_end"], ending))
        if session.settings.shards_weights:
            for callback in callbacks_of(trainer, "ModelSummary"):
                stack.enter_context(lightning.running_summary(callback, run_example))
            stack.enter_context(lightning.after_last_evaluation_batch(trainer, finish_evaluation))
        yield


@contextmanager
def building_averages(trainer: Trainer, session: Session) -> Iterator[None]:
    """Lightning's callbacks that average weights copy the model in their `setup`."""
    with ExitStack() as stack:
        for callback in (
            *callbacks_of(trainer, "WeightAveraging"),
            *callbacks_of(trainer, "StochasticWeightAveraging"),
        ):
            if session.options.zero.offload_path:
                stack.enter_context(_surrounding(callback, ["setup"], session.spilling))
        yield


def averages(trainer: Trainer) -> list[nn.Module]:
    """Returns the copies of the model that `WeightAveraging` keeps."""
    models = map(lightning.averaged_model, callbacks_of(trainer, "WeightAveraging"))
    return [model for model in models if model is not None]


def tensors_of_callbacks(trainer: Trainer) -> Iterator[Tensor]:
    """Yields those in the callbacks' attributes, such as a hand-written moving average."""
    for value in (value for callback in callbacks_of(trainer) for value in vars(callback).values()):
        yield from value.parameters() if isinstance(value, nn.Module) else tensors_in(value)


def _has_network_among_hyperparameters(trainer: Trainer) -> bool:
    """Rank 0 alone pickles those."""
    leaves: list[Any] = []
    hyperparameters = trainer.lightning_module.hparams
    mapped(hyperparameters if isinstance(hyperparameters, dict) else {}, leaves.append)
    return any(isinstance(leaf, nn.Module | nn.Parameter) for leaf in leaves)


def _surrounding(
    owner: Any, names: Sequence[str], context: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[None]:
    def surrounded(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with context():
                return method(*args, **kwargs)

        return run

    return methods(owner, **{name: surrounded(getattr(owner, name)) for name in names})


def folders_of(trainer: Trainer, *callbacks: Any) -> list[Path]:
    """Returns where these callbacks save: `dirpath`, and the folders that `filename` makes in it."""
    found = []
    for callback in callbacks:
        is_model_checkpoint = isinstance(callback, package_of(trainer).callbacks.ModelCheckpoint)
        if is_model_checkpoint:
            top = as_path(checkpoint_folder(callback, trainer))
            depth = (callback.filename or "").count("/")
            found += [top, *(inner for level in range(1, depth + 1) for inner in top.glob("[!.]*/" * level))]
    return list(dict.fromkeys(found))
