"""The folder of a run: what it holds, and whether a command carries that on or starts anew."""

import fcntl
import itertools
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf

from lightning_memopt._compat import lightning
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.folders import local_path
from lightning_memopt.cli import metrics
from lightning_memopt.cli.changes import Changes
from lightning_memopt.cli.checking import leaves
from lightning_memopt.cli.memory import CommandMemory
from lightning_memopt.cli.output import say
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.trainer.preemption import RestartPoints
from lightning_memopt.waiting import waiting

_CONFIG, _FINISHED, _LAST, _LOCK, _PREVIOUS = "config.yaml", "finished", "last.ckpt", ".lock", "previous"
_METRICS = "metrics.json"
_HEADING = b"# The config of this run, as `memopt train` resolved it.\n"


class RunFolder(RestartPoints, pl.Callback):
    """Only rank 0 writes here, and not before training starts: a command that fails leaves the folder as it was."""

    def __init__(self, config: DictConfig) -> None:
        self._config, self._process = config, os.getpid()
        self.memory = CommandMemory()
        root = local_path(config.run_dir)  # None for a URL
        self._root = root.resolve() if root else None
        self._last: str | None = None  # None where the Trainer saves nothing
        self._is_finished = False  # the command has nothing left to do
        self._stale: list[Path] = []  # what another run has left
        self._changes: Changes | None = None
        self._metrics: dict[str, float] = {}
        self._is_rank = False  # the parent of spawned ranks is none
        self._has_trained = False
        self._saved_at = time.monotonic()

    # Before `fit`

    @contextmanager
    def locked(self, trainer: pl.Trainer, *, waits: bool = False) -> Iterator[None]:
        if self._root is None or not trainer.is_global_zero:
            yield
            return
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            lock = (self._root / _LOCK).open("a")
        except OSError as error:
            raise ConfigurationError(f"run_dir={self._config.run_dir} cannot be written: {error.strerror}.") from error
        with lock:
            try:
                with waiting(f"the other job in {self._root} to end"):
                    fcntl.lockf(lock, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise ConfigurationError(
                    f"Another job is running in {self._root}. Give this one its own run_dir."
                ) from None
            except OSError as error:
                say(f"Nothing keeps a second job out of {self._root}, which cannot be locked: {error.strerror}.")
            yield

    def choose_checkpoint(self, trainer: pl.Trainer) -> str | None:
        """From what this rank can see. Where nodes differ, the strategy gives all of them the newest."""
        given = self._config.ckpt_path
        saved = _read_config(self._root / _CONFIG) if self._root else {}
        url = self._last_for(trainer)
        last = local_path(url) if url else None
        if not self._root or not last or not (found := _files_of(last)):
            return _existing(given, trainer)
        changes, is_finished = Changes(saved, self._config), (self._root / _FINISHED).exists()
        self._changes = changes if saved else None
        start = local_path(given) if given else None
        is_same_run = given in (None, saved.get("ckpt_path")) and changes.keep_the_run(is_finished=is_finished)
        if is_same_run or given == "last" or (start and start.resolve() == last.resolve()):
            self._is_finished = is_finished and changes.are_incidental
            self._metrics = metrics.read(self._root / _METRICS)
            return str(last)
        goes_back = start and start.resolve().is_relative_to(last.parent.resolve())
        outputs = [] if goes_back else self._outputs(last.parent)
        self._stale = list(dict.fromkeys([*found, *outputs, self._root / _CONFIG, self._root / _METRICS]))
        return _existing(given, trainer)

    def _last_for(self, trainer: pl.Trainer) -> str | None:
        if trainer.checkpoint_callback is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return None
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or f"{self._config.run_dir}/checkpoints"
        return f"{folder}/{_LAST}"

    def _outputs(self, checkpoints: Path) -> list[Path]:
        """What the config puts in the folder. Anything else there is the user's."""
        assert self._root
        written = leaves(OmegaConf.to_container(self._config))
        values = [
            str(value) for key, value in written.items() if key.startswith(("callbacks", "trainer", "export_dir"))
        ]
        names = [match[1] for value in values if (match := re.match(r"\$\{run_dir\}/([\w.-]*\w)(/|$)", value))]
        entries = [self._root / name for name in ("logs", checkpoints.name, *names) if name != _PREVIOUS]
        return [path for entry in entries for path in (entry.iterdir() if entry.is_dir() else [entry])]

    # During `fit`

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._last = trainer.strategy.broadcast(self._last_for(trainer))
        self._metrics, self._is_rank = trainer.strategy.broadcast(self._metrics), True
        self._is_finished = trainer.strategy.reduce_boolean_decision(self._is_finished, all=False)
        trainer.should_stop = self._is_finished  # Lightning does not remember an early stop

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_trained, self._saved_at, self._first_step = True, time.monotonic(), trainer.global_step
        lightning.count_step_as_saved(trainer)
        if trainer.is_global_zero and self._root and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._set_aside(self._root)
            (self._root / _FINISHED).unlink(missing_ok=True)
            with atomic_write(self._root / _CONFIG) as file:
                file.write(_HEADING + OmegaConf.to_yaml(self._config, resolve=True).encode())
            processes = f"{trainer.world_size} process{'es' * (trainer.world_size > 1)}"
            start = f"Carrying on from step {trainer.global_step}" if trainer.global_step else "Training"
            changed = f" Changed: {self._changes}." if self._changes and not self._stale else ""
            say(f"{start} on {processes}, in {self._config.run_dir}.{changed}")
        trainer.strategy.barrier()  # no rank saves while files move

    def _set_aside(self, root: Path) -> None:
        if not self._stale:
            return
        aside = next(path for count in itertools.count(1) if not (path := root / _PREVIOUS / str(count)).exists())
        for path in self._stale:
            inner = path.relative_to(root) if path.is_relative_to(root) else Path(path.name)
            (aside / inner).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.move(path, aside / inner)
        because = f", since this one has {self._changes}" if self._changes else ""
        say(f"Moved the earlier run to {Path(self._config.run_dir, _PREVIOUS, aside.name)}{because}.")

    def is_due(self) -> bool:
        minutes = self._config.get("save_every_minutes")
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, trainer: pl.Trainer, *, stopping: bool) -> None:
        callback = trainer.checkpoint_callback
        if self._last and isinstance(callback, ModelCheckpoint) and not callback.save_weights_only:
            lightning.save_through(callback, trainer, self._last)
        elif self._last:
            trainer.save_checkpoint(self._last)
        self._write_metrics(trainer)
        self._saved_at = time.monotonic()
        if stopping and trainer.is_global_zero:
            saved = f"Saved it in {self._last}" if self._last else "Checkpointing is off, so nothing is saved"
            say(f"A signal stopped the run at step {trainer.global_step}. {saved}.")

    def _write_metrics(self, trainer: pl.Trainer) -> None:
        self._metrics |= metrics.latest(trainer)  # a later start may have no validation left to log them
        if trainer.is_global_zero and self._root and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            metrics.write(self._metrics, self._root / _METRICS)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A second copy of a large checkpoint may not fit the disk, but a run can also end between two saves."""
        is_saved = (
            self._last and trainer.global_step > self._first_step and lightning.has_saved_step(trainer, self._last)
        )
        if trainer.strategy.broadcast(bool(is_saved)):
            self._write_metrics(trainer)
        else:
            self.save(trainer, stopping=False)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """The last hook of a `fit` that has neither failed nor been stopped."""
        if trainer.is_global_zero and self._has_trained and self._last and self._root:
            (self._root / _FINISHED).touch()
        if os.getpid() != self._process:  # a spawned rank does not return from `fit`
            self.sum_up(trainer)

    # After `fit`

    def sum_up(self, trainer: pl.Trainer) -> None:
        if not self._is_rank:
            return
        report = self.memory.report(trainer)
        if not trainer.is_global_zero:
            return
        if not self._has_trained:
            say(
                f"Nothing to train: the run is at step {trainer.global_step}. Raise trainer.max_steps or "
                "trainer.max_epochs to go on, or give another run_dir to start anew."
            )
            return
        if report:
            say(f"\n{report}")
        if self._last:
            say(f"\nSaved step {trainer.global_step}. Resume with {_as_argument('ckpt_path', self._last)}")

    def final_metrics(self) -> dict[str, float]:
        """Returns the last value of each metric, also for a run that an earlier command finished."""
        return self._metrics if self._is_rank or not self._root else metrics.read(self._root / _METRICS)


def _as_argument(key: str, path: str) -> str:
    """Quoted for Hydra, and then for the shell."""
    if not re.fullmatch(r"[\w/.:-]+", path, re.ASCII):
        path = '"' + path.replace('"', r"\"") + '"'
    return shlex.quote(f"{key}={path}")


def _read_config(path: Path) -> Any:
    if not path.exists():
        return {}
    if not path.read_bytes().startswith(_HEADING):
        raise ConfigurationError(f"{path} is not a run's, and would be overwritten. Give another run_dir.")
    return OmegaConf.to_container(OmegaConf.load(path))


def _files_of(last: Path) -> list[Path]:
    waiting = [shards for shards, destination in folders.waiting_shards(last.parent) if destination == last]
    return [last] * last.exists() + waiting


def _existing(given: str | None, trainer: pl.Trainer) -> str | None:
    """With several nodes it is enough that one has it."""
    path = local_path(given) if given and given != "last" and "://" not in given else None
    if path and trainer.num_nodes == 1 and not _files_of(path):
        raise ConfigurationError(f"ckpt_path={given} does not exist.")
    return given
