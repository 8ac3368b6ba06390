"""A ModelCheckpoint that saves shards and merges them while training goes on."""

import os
from functools import partial
from typing import Any
from weakref import proxy

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import Callback, LightningModule, ModelCheckpointBase, Trainer
from lightning_memopt.callbacks import recovery
from lightning_memopt.callbacks.merging import Merger
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import partial_path
from lightning_memopt.checkpoint.paths import as_path, is_local
from lightning_memopt.errors import CheckpointError, ConfigurationError
from lightning_memopt.trainer import probing
from lightning_memopt.trainer.callbacks import folders_of
from lightning_memopt.trainer.model_checkpoints import is_foreign
from lightning_memopt.trainer.save import Saver
from lightning_memopt.trainer.strategy import StrategyMixin


class AggregateCheckpointMixin(ModelCheckpointBase):
    """In the background each rank writes a copy of its shard, and rank 0 merges those into one ordinary `.ckpt`.

    Old checkpoints go, and a linked `last` moves, only after the merge. Until then the shards resume as they are.
    All ranks must see `dirpath`, which may be a URL.

    Args:
        dirpath: As for `ModelCheckpoint`, as are all other arguments but the following.
        safetensors: Also write the weights beside each checkpoint, as `.safetensors`.
        trainable_only: Leave out frozen weights, and keep a fingerprint of each to check on resuming.
        max_pending: How many saves may wait for their merge before the next one waits too.
    """

    saves_shards = True

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *args: Any,
        safetensors: bool = False,
        trainable_only: bool = False,
        max_pending: int = 2,
        **kwargs: Any,
    ) -> None:
        if type(max_pending) is not int or max_pending < 1:
            raise ConfigurationError(f"max_pending={max_pending!r} is not valid. Use 1 or more.")
        super().__init__(None if dirpath is None else str(as_path(dirpath)), *args, **kwargs)
        self._with_safetensors, self._trainable_only, self._max_pending = safetensors, trainable_only, max_pending
        self._merger: Merger | None = None
        self._reported = 0
        self._has_recovered = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_merger": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        lightning.require_same_package(self, trainer)
        lightning.require(lightning.AGGREGATION, trainer)
        super().setup(trainer, pl_module, stage)
        if self._trainable_only and not isinstance(trainer.strategy, StrategyMixin):
            raise ConfigurationError(
                f"trainable_only=True needs MemOptStrategy, not {type(trainer.strategy).__name__}."
            )
        if stage == "fit" and not isinstance(strategy := trainer.strategy, StrategyMixin):  # which does it by itself
            probing.require_writable(
                self.dirpath, trainer.global_rank, lambda own: [strategy.broadcast(own)], by_all=False
            )
        self._has_recovered = False
        if stage == "fit" and trainer.is_global_zero:
            self._merger, self._reported = Merger(with_safetensors=self._with_safetensors), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._recover(trainer)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._tell_loggers(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._finish(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        if not self._has_recovered:  # the killed run had taken its last step, so this one had none to take
            self._recover(trainer)
            self._finish(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if saver := _saver(trainer):
            saver.background.expect_no_rank()
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._merger:
            self._merger.finish()
            self._merger = None

    def file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        path = as_path(filepath)
        is_pending = bool(self._merger and self._merger.is_pending(path))
        is_taken = is_pending or (trainer.is_global_zero and folders.is_taken(path))
        return trainer.strategy.reduce_boolean_decision(is_taken, all=False)

    # ModelCheckpoint's private hooks

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        return super()._should_remove_checkpoint(trainer, previous, current) and not is_foreign(self, trainer, previous)

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        if not (saver := _saver(trainer)):
            with lightning.without_async_io(trainer):  # which would not say when the file is there
                self._save_shards(trainer, filepath)
            return
        with saver.saving_for(self, filepath), saver.as_shards(self._trainable_only):
            self._save_shards(trainer, filepath)

    def _save_shards(self, trainer: Trainer, filepath: str) -> None:
        destination, saver = as_path(filepath), _saver(trainer)
        shards = folders.shards_for(destination, trainer.global_step)
        if self._merger:
            if is_local(destination):
                destination.parent.mkdir(parents=True, exist_ok=True)
            self._merger.wait_until_pending(0 if folders.is_taken(shards) else self._max_pending - 1)
        self._raise_failure(trainer)
        is_held = self._merger and self._merger.is_terminated and folders.is_taken(shards)  # so this step is saved
        # Other strategies and plugins write in place, so on a disk a kill would leave half.
        is_atomic = not is_local(shards) or (saver and lightning.has_default_io(trainer))
        if not (
            name := trainer.strategy.broadcast(
                "" if is_held else (shards if is_atomic else partial_path(destination)).name
            )
        ):
            return
        staged = destination.with_name(name)
        try:
            trainer.save_checkpoint(str(staged), self.save_weights_only)
        except BaseException:
            if self._merger and not is_atomic:
                folders.discard(staged)
            raise
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath
        if self._merger:
            name_them = partial(folders.move, staged, shards)
            self._merger.await_write(saver.background.then(name_them)) if saver else name_them()
            has_link = self.save_last == "link" and self.last_model_path
            self._merger.merge(shards, destination, as_path(self.last_model_path) if has_link else None)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        if self._merger:
            self._merger.remove(as_path(filepath))

    def _link_checkpoint(self, trainer: Trainer, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        if self._merger:
            self._merger.link(as_path(filepath), as_path(linkpath))

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """Shards that wait are newer than any merged file, whose time is that of its merge."""
        waiting = folders.waiting_shards(*folders_of(trainer, self)) if self.save_last else []
        return {str(waiting[-1][0])} if waiting else super()._find_last_checkpoints(trainer)

    def _recover(self, trainer: Trainer) -> None:
        """Finishes what a killed run has left. This run may have resumed from its shards, and has read them by now."""
        self._has_recovered = True
        sharing: list[Any] = list(filter(self._shares_folder_with, trainer.checkpoint_callbacks))
        if self is not max(sharing, key=lambda callback: bool(callback.save_last)):
            return
        last = None
        if self._merger:
            last = recovery.recover(self, self._merger, folders_of(trainer, *sharing), trainer.ckpt_path)
        # The first checkpoint of a run does not know of `last`, and ModelCheckpoint would go on with `last-v1`.
        self.last_model_path = trainer.strategy.broadcast(self.last_model_path or last or "")

    def _finish(self, trainer: Trainer) -> None:
        if saver := _saver(trainer):
            saver.wait()
        if self._merger:
            self._merger.finish()
        self._raise_failure(trainer)
        if trainer.strategy.broadcast(self._merger and self._merger.is_terminated):  # what follows needs the files
            lightning.stop_as_signalled(trainer)
        self._tell_loggers(trainer)
        self._merger = None

    def _shares_folder_with(self, other: Callback) -> bool:
        return isinstance(other, AggregateCheckpointMixin) and other.dirpath == self.dirpath

    def _raise_failure(self, trainer: Trainer) -> None:
        if message := trainer.strategy.broadcast(self._merger and self._merger.failure and str(self._merger.failure)):
            raise CheckpointError(message)

    def _tell_loggers(self, trainer: Trainer) -> None:
        """They upload the files that the callback names, so those must exist."""
        if self._merger and self._merger.is_idle and self._merger.merged > self._reported:
            self._reported = self._merger.merged
            for logger in trainer.loggers:
                logger.after_save_checkpoint(proxy(self))


def _saver(trainer: Trainer) -> Saver | None:
    strategy = trainer.strategy
    return strategy._checkpoints if isinstance(strategy, StrategyMixin) and strategy._checkpoints.has_run else None
