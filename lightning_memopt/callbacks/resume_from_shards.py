"""Brings a foreign checkpoint into a run."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from lightning_memopt._compat import lightning
from lightning_memopt._compat.lightning import CallbackBase, LightningModule, Trainer
from lightning_memopt.checkpoint import frozen, objects, open_checkpoint
from lightning_memopt.checkpoint.formats import lightning as lightning_format
from lightning_memopt.checkpoint.hints import Splits
from lightning_memopt.checkpoint.paths import as_path, is_local
from lightning_memopt.errors import CheckpointError, ConfigurationError, Notices
from lightning_memopt.optim.parameters import load_states
from lightning_memopt.trainer import load, verifying
from lightning_memopt.trainer.foreign import Fitter, KeyMap
from lightning_memopt.trainer.optimizer_state import restore_optimizers
from lightning_memopt.trainer.strategy import StrategyMixin

_HOW_TO_ALLOW = "If you trust these classes, give them to `torch.serialization.add_safe_globals`."


class ResumeFromShardsMixin(CallbackBase):
    """Starts a run from a checkpoint of any format that `open_checkpoint` reads, unless the run has a `ckpt_path`.

    It works under `MemOptStrategy`, `ddp` and on a single device, and acts on a Trainer that has not yet trained.
    If the checkpoint is Megatron's and the module holds a Hugging Face model, it is converted for that model first.
    Without a `key_map`, the weights of a Hugging Face model go to the submodule that has their names.

    Args:
        path: The checkpoint's outer folder, its inner folder or any one of its files.
        key_map: From the checkpoint's names to the model's: a function, or a dict of prefixes, of which the longest
            that fits is replaced. `{"": "net."}` puts `net.` before every name. `None` drops a tensor.
        optimizer: Also take the optimizer's state, the step count and the schedule's position. With `False` the
            run starts at step 0 from the weights alone.
        may_lack: Globs over the model's names, for tensors that keep their values if the checkpoint has none.
        splits: As for `open_checkpoint`, like `megatron_args` and `model_key`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        key_map: KeyMap | None = None,
        optimizer: bool = True,
        may_lack: Sequence[str] = (),
        splits: Splits | None = None,
        megatron_args: Mapping[str, Any] | None = None,
        model_key: str | None = None,
    ) -> None:
        if not (key_map is None or isinstance(key_map, Mapping) or callable(key_map)):
            raise ConfigurationError(f"key_map={key_map!r} is not valid. Give a dict of prefixes, or a function.")
        self._path, self._key_map, self._takes_optimizer = path, key_map, optimizer
        self._may_lack = [may_lack] if isinstance(may_lack, str) else list(may_lack)
        self._open = partial(open_checkpoint, path, splits=splits, megatron_args=megatron_args, model_key=model_key)
        self._notices = Notices()
        self._overrides = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        lightning.require_same_package(self, trainer)
        lightning.require(lightning.FOREIGN_CHECKPOINTS, trainer)
        strategy = trainer.strategy
        if not isinstance(strategy, StrategyMixin) and not lightning.is_plain(strategy):
            raise ConfigurationError(
                f"ResumeFromShards does not work under {type(strategy).__name__}. Use MemOptStrategy, `ddp` or a "
                "single device, or merge the checkpoint with `memopt aggregate` and load that."
            )
        if trainer.global_step == 0:
            self._overrides.enter_context(lightning.without_own_checkpoint(trainer, partial(self._load, trainer)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._overrides.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._overrides.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._overrides.close()

    def _load(self, trainer: Trainer) -> Callable[[], None]:
        """Loads the weights, and returns what loads the rest."""
        model, strategy = trainer.lightning_module, trainer.strategy
        if isinstance(strategy, StrategyMixin):
            with strategy._run.session.job.placements.full_views():
                checkpoint = self._checkpoint(trainer)
            strategy.load_model_state_dict(checkpoint, strict=False)
        else:
            checkpoint = self._checkpoint(trainer)
            frozen.require_same_base(checkpoint, model)
            model.load_state_dict(checkpoint["state_dict"], strict=False)
        return partial(self._load_training_state, trainer, checkpoint)

    def _load_training_state(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        strategy, precision = trainer.strategy, trainer.precision_plugin
        if not checkpoint["optimizer_states"]:
            return
        if isinstance(strategy, StrategyMixin):
            strategy.load_optimizer_state_dict(checkpoint)
        else:
            restore_optimizers(trainer, checkpoint, load_states, self._notices)
        for config, state in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        if state := checkpoint.get(type(precision).__qualname__):
            precision.load_state_dict(state)

    def _checkpoint(self, trainer: Trainer) -> dict[str, Any]:
        model, strategy = trainer.lightning_module, trainer.strategy
        takes_optimizer = self._takes_optimizer and trainer.state.fn == "fit"
        state = self._open(optimizer=takes_optimizer)
        path = as_path(self._path)
        if isinstance(strategy, StrategyMixin) and is_local(path):  # else a tensor is verified when it is read
            of_weights = (checksum for weight in state.weights.values() for checksum in weight.checksums())
            verifying.ahead(state._checksums if takes_optimizer else of_weights, strategy._run.ranks)
        kept = ("lr_schedulers", "MixedPrecision") if takes_optimizer else ()
        objects.restore_state(state, path, trusted=False, keys=kept, advice=_HOW_TO_ALLOW)
        fitter = Fitter(model, self._notices, self._key_map)
        state, base = fitter.fitted(state)
        left_out = frozen.left_out(state.trainer)
        if not takes_optimizer:
            state = replace(state, step=0, trainer={})
        elif not state.optimizers:
            raise CheckpointError(f"{self._path} has no optimizer state. Pass optimizer=False to take its weights.")
        state.trainer = {key: state.trainer[key] for key in kept if key in state.trainer}
        checkpoint = load.as_lazy_checkpoint(state)

        left_out = {renamed: value for name, value in left_out.items() if (renamed := fitter.rename(name))}
        checkpoint["state_dict"] = load.with_ties(model, checkpoint["state_dict"])
        lacking = [name for name in model.state_dict() if any(fnmatchcase(name, glob) for glob in self._may_lack)]
        load.require_fitting(model, checkpoint["state_dict"], {*lacking, *left_out, *base})
        lightning_format.note(checkpoint, frozen=left_out)
        return checkpoint
