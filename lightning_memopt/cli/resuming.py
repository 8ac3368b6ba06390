"""Lets the command's settings take effect where a checkpoint would bring back the earlier ones."""

import hashlib
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor

from lightning_memopt.checkpoint.formats.lightning import note, own_section
from lightning_memopt.checkpoint.state import IMPLEMENTATION
from lightning_memopt.cli.checking import leaves
from lightning_memopt.cli.output import say
from lightning_memopt.cli.run_folder import RunFolder
from lightning_memopt.errors import listed
from lightning_memopt.trainer.schedules import step_scheduler

Group = dict[str, Any]

_OF_THE_OPTIMIZER = ("model.", "trainer.max_steps", "trainer.max_epochs")  # what `configure_optimizers` may go by
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch", "_last_lr")


class NewSettings(pl.Callback):
    """A checkpoint notes what `configure_optimizers` gave its run. What that gives otherwise now replaces the saved.

    So a rate that a scheduler has lowered, or that came from Megatron, stays unless the command asks for another.
    """

    def __init__(self, folder: RunFolder, callbacks: Mapping[str, pl.Callback]) -> None:
        self._folder, self._callbacks = folder, callbacks
        values = leaves(folder.settings.saved) | folder.settings.digests
        relevant = sorted((key, repr(value)) for key, value in values.items() if key.startswith(_OF_THE_OPTIMIZER))
        self._digest = hashlib.sha256(repr(relevant).encode()).hexdigest()[:32]
        self._numbers = {
            name: {
                key: value
                for key, value in vars(each).items()
                if f"callbacks.{name}.{key}" in values and type(value) in (int, float)
            }
            for name, each in callbacks.items()
        }
        self._groups: list[list[Group]] = []
        self._schedulers: list[dict[str, Any]] = []
        self._kinds: list[str] = []  # of the optimizers
        self._earlier: dict[str, Any] | None = None
        self._checkpoint: dict[str, Any] = {}
        self._has_other_schedulers = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        changes = self._folder.carried_changes
        has_changed = bool(changes and any(key.startswith("model.") for key in changes.keys))
        self._digest, self._has_changed = trainer.strategy.broadcast((self._digest, has_changed))

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        """Of a checkpoint that notes nothing, the run's folder or the hyper-parameters tell whether any has changed."""
        saved = checkpoint.get(pl_module.CHECKPOINT_HYPER_PARAMS_KEY, {})
        numbers = {name: value for name, value in pl_module.hparams.items() if isinstance(value, int | float)}
        has_changed = self._has_changed or any(name in saved and saved[name] != numbers[name] for name in numbers)
        self._earlier = own_section(checkpoint).get("configured", {} if has_changed else None)
        self._checkpoint = checkpoint

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The optimizers are built, and have not yet got the checkpoint's state."""
        self._groups = [list(map(_settings_of, optimizer.param_groups)) for optimizer in trainer.optimizers]
        self._schedulers = [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs if trainer.ckpt_path]
        self._kinds = [type(optimizer).__name__ for optimizer in trainer.optimizers]
        checkpoint, self._checkpoint = self._checkpoint, {}
        if self._earlier is None or self._earlier.get("digest") == self._digest:
            return
        if self._earlier.get("optimizers", self._kinds) != self._kinds:
            checkpoint["optimizer_states"], self._earlier = [], {}
            if trainer.is_global_zero:
                say(f"The checkpoint is of another optimizer, so {listed(self._kinds)} starts without its state.")
        saved = checkpoint.get("lr_schedulers", ())
        self._has_other_schedulers = list(map(set, saved)) != list(map(set, self._schedulers))
        if self._has_other_schedulers:
            checkpoint["lr_schedulers"] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if (earlier := self._earlier) is None:
            return
        for name, noted in earlier.get("callbacks", {}).items():
            for key, value in self._numbers.get(name, {}).items():
                if noted.get(key) != value:  # such as the patience of `EarlyStopping`, which is in its state
                    setattr(self._callbacks[name], key, value)
        if earlier.get("digest") == self._digest:
            return
        replayed = [each.scheduler.optimizer for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
        for index, (optimizer, groups) in enumerate(zip(trainer.optimizers, self._groups, strict=True)):
            unknown = [each | {"lr": None, "weight_decay": None} for each in groups]
            noted = earlier["groups"][index] if earlier else unknown
            is_replayed = self._has_other_schedulers or optimizer in replayed
            for live, now, before in zip(optimizer.param_groups, groups, noted, strict=False):
                for name, value in now.items():
                    if _items(before.get(name)) != _items(value) or (name == "lr" and is_replayed):
                        live[name] = live[name].new_tensor(value) if isinstance(live.get(name), Tensor) else value
        for config, state in zip(trainer.lr_scheduler_configs, self._schedulers, strict=True):
            _reschedule(trainer, config, state, is_new=self._has_other_schedulers)

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        configured = {"optimizers": self._kinds, "groups": self._groups, "callbacks": self._numbers}
        note(checkpoint, configured=configured | {"digest": self._digest})


def _settings_of(group: Group) -> Group:
    plain = {
        name: value.item() if isinstance(value, Tensor) and not value.ndim else value for name, value in group.items()
    }
    return {
        name: value
        for name, value in plain.items()
        if name not in IMPLEMENTATION and all(type(each) in (bool, int, float) for each in _items(value))
    }


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _reschedule(trainer: pl.Trainer, config: LRSchedulerConfig, fresh: dict[str, Any], *, is_new: bool) -> None:
    """Brings the scheduler to where it would be if it had had its new settings from the start."""
    scheduler = config.scheduler
    saved = scheduler.state_dict()
    if config.reduce_on_plateau:
        scheduler.load_state_dict(fresh | {name: saved[name] for name in _PLATEAU_PROGRESS if name in saved})
        return
    due = (trainer.global_step if config.interval == "step" else trainer.current_epoch) // config.frequency
    steps = saved["last_epoch"] - fresh["last_epoch"] if "last_epoch" in fresh and not is_new else due
    scheduler.load_state_dict(fresh)
    step_scheduler(trainer, scheduler, steps)
