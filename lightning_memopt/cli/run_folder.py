"""The folder of a run: what it holds, and whether a command carries that on or starts anew."""

import itertools
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf

from lightning_memopt._compat import lightning
from lightning_memopt.checkpoint import folders
from lightning_memopt.checkpoint.files import reading
from lightning_memopt.checkpoint.paths import as_path, is_local, is_web_address, is_within
from lightning_memopt.cli import locking, metrics
from lightning_memopt.cli.changes import Changes
from lightning_memopt.cli.inputs import Inputs
from lightning_memopt.cli.memory import CommandMemory
from lightning_memopt.cli.output import say
from lightning_memopt.cli.record import Record, write
from lightning_memopt.cli.redaction import for_output
from lightning_memopt.cli.settings import Settings
from lightning_memopt.errors import ConfigurationError, MemOptError, listed
from lightning_memopt.inputs.listing import CONFIG, FINISHED, INPUTS, METRICS, PREVIOUS
from lightning_memopt.trainer.preemption import RestartPoints

_LAST = "last.ckpt"


class RunFolder(RestartPoints, pl.Callback):
    """Only rank 0 writes here, and not before training starts: a command that fails leaves the folder as it was."""

    def __init__(self, config: DictConfig, settings: Settings) -> None:
        self._config: Any = OmegaConf.to_container(config, resolve=True)  # a spawned rank has no resolver of Hydra's
        self.settings, self._process = settings, os.getpid()
        self.memory = CommandMemory()
        self._root = as_path(config.run_dir).resolve()
        self._lease: Path | None = None
        self._last: str | None = None  # None where the Trainer saves nothing
        self._is_finished = False  # the command has nothing left to do
        self._stale: list[Path] = []  # what another run has left
        self._changes: Changes | None = None
        self._is_named = True  # the command names its checkpoint, if it has one
        self._metrics: dict[str, float] = {}
        self._is_rank = False  # the parent of spawned ranks is none
        self._has_trained = False
        self._saved_at = time.monotonic()

    # Before `fit`

    @contextmanager
    def locked(self, trainer: pl.Trainer, *, waits: bool = False) -> Iterator[None]:
        with locking.locked(self._root, waits=waits) if trainer.is_global_zero else nullcontext() as self._lease:
            yield

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self._config, self.settings.written)

    @property
    def _record(self) -> Record:
        return Record(self.settings.saved, self.settings.digests, self._inputs.contents)

    @property
    def carried_changes(self) -> Changes | None:
        """Is what has changed in a run that carries on."""
        return None if self._stale else self._changes

    def choose_checkpoint(self, trainer: pl.Trainer) -> str | None:
        """From what this rank can see. Where nodes differ, the strategy gives all of them the newest."""
        url = self._last_for(trainer)
        if export_dir := self._config.get("export_dir"):
            self._inputs.require_spared_by(export_dir)
            if url and is_within(as_path(export_dir), as_path(url)):
                raise ConfigurationError(f"export_dir={export_dir} is the run's checkpoint. Export to another folder.")
        with reading(self._root):
            return self._choose(trainer, self._config["ckpt_path"], url, self._inputs)

    def _choose(self, trainer: pl.Trainer, given: str | None, url: str | None, inputs: Inputs) -> str | None:
        earlier = Record.read(self._root)
        if not url or not (found := _files_of(last := as_path(url))):
            return _existing(given, trainer)
        changes, is_finished = Changes(earlier, self.settings, inputs), (self._root / FINISHED).exists()
        self._changes = changes if earlier.config else None
        start = as_path(given) if given and not is_web_address(given) else None
        self._is_named = given == "last" or bool(start and start.resolve() == last.resolve())
        has_same_start = given is None or "ckpt_path" not in changes.other_values
        if self._is_named or (has_same_start and changes.keep_the_run(is_finished=is_finished)):
            self._is_finished = is_finished and changes.are_incidental
            self._metrics = metrics.read(self._root / METRICS)
            inputs.carry_on_from(earlier.contents, changes.other_values - {"ckpt_path"})
            return str(last)
        is_new_disk = not earlier.config and not is_local(last) and is_local(self._root)
        if is_new_disk and trainer.is_global_zero:
            raise ConfigurationError(
                f"{last} exists, and {self._root} has no {CONFIG} to say whether it is this run's. Carry on with "
                "ckpt_path=last, or put run_dir itself in the bucket."
            )
        goes_back = start and is_within(start, last.parent)
        outputs = [] if goes_back else self._outputs(last.parent)
        records = [self._root / name for name in (CONFIG, INPUTS, METRICS)]
        self._stale = list(dict.fromkeys([*found, *outputs, *records]))
        return _existing(given, trainer)

    def _last_for(self, trainer: pl.Trainer) -> str | None:
        if trainer.checkpoint_callback is None or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return None
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or f"{self._config['run_dir']}/checkpoints"
        return f"{folder}/{_LAST}"

    def _outputs(self, checkpoints: Path) -> list[Path]:
        """What the config puts in the folder. Anything else there is the user's."""
        written = self.settings.written
        values = [str(written[key]) for key in written if key.startswith(("callbacks", "trainer", "export_dir"))]
        names = [match[1] for value in values if (match := re.match(r"\$\{run_dir\}/([\w.-]*\w)(/|$)", value))]
        places = (self._root / name for name in ("logs", checkpoints.name, *names) if name != PREVIOUS)
        entries = [place for place in places if place.exists()]  # else it would be this start's that moves
        return [path for entry in entries for path in (entry.iterdir() if entry.is_dir() else [entry])]

    # During `fit`

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._last = trainer.strategy.broadcast(self._last_for(trainer))
        self._metrics, self._is_rank = trainer.strategy.broadcast(self._metrics), True
        self._is_finished = trainer.strategy.reduce_boolean_decision(self._is_finished, all=False)
        self._is_named = trainer.strategy.broadcast(self._is_named or bool(self._stale))
        trainer.should_stop = self._is_finished  # Lightning does not remember an early stop

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_trained, self._saved_at, self._first_step = True, time.monotonic(), trainer.global_step
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with folders.naming_failures(self._root):
                self._set_aside(self._root)
                folders.remove(self._root / FINISHED)
            self._record.write_inputs(self._root)
            self._record.write_config(self._root)
            processes = f"{trainer.world_size} process{'es' * (trainer.world_size > 1)}"
            start = f"Carrying on from step {trainer.global_step}" if trainer.global_step else "Training"
            changed = f" Changed: {changes}." if (changes := self.carried_changes) else ""
            if changes and (spent := changes.of_the_start):
                changed += f" The weights and random streams are the checkpoint's, in spite of {listed(spent)}."
            say(f"{start} on {processes}, in {self._config['run_dir']}.{changed}")
            self._leave_out_writes(trainer, is_training=False)
        trainer.strategy.barrier()  # no rank saves while files move

    def _leave_out_writes(self, trainer: pl.Trainer, *, is_training: bool = True) -> None:
        is_recorded = trainer.is_global_zero and self._has_trained and not trainer.fast_dev_run  # type: ignore[attr-defined]
        if is_recorded and (written := self._inputs.leave_out_writes(is_training)):
            self._record.write_inputs(self._root)
            for key, file in written.items():
                say(f"{file} changed during the run, so it is taken for output, as are new files at `{key}`.")

    def _set_aside(self, root: Path) -> None:
        if not self._stale:
            return
        aside = _next_free(root)
        for path in self._stale:
            if str(path).startswith(f"{str(root).rstrip('/')}/"):
                _move(path, aside.joinpath(*path.parts[len(root.parts) :]))
            elif is_local(path) and is_local(root):
                _move(path, aside / path.name)
            else:  # it stays in its own store
                _move(path, _next_free(path.parent) / path.name)
        because = f", since this one has {self._changes}" if self._changes else ""
        say(f"Moved the earlier run to {as_path(self._config['run_dir']) / PREVIOUS / aside.name}{because}.")

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        if self._lease:
            locking.require_held(self._lease)
        self._leave_out_writes(trainer)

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
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            metrics.write(self._metrics, self._root / METRICS)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A second copy of a large checkpoint may not fit the disk, but a run can also end between two saves."""
        is_saved = (
            self._last and trainer.global_step > self._first_step and lightning.has_saved_step(trainer, self._last)
        )
        if trainer.strategy.broadcast(bool(is_saved)):
            self._write_metrics(trainer)
        else:
            self.save(trainer, stopping=False)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Training has neither failed nor been stopped. The export, which still may, comes later."""
        if not self._is_named and trainer.global_step > trainer.max_steps >= 0 and not self._has_trained:
            raise ConfigurationError(
                f"The run is at step {trainer.global_step}, past trainer.max_steps={trainer.max_steps}. Give another "
                "run_dir for a run of that length, or ckpt_path=last to take this one as it is."
            )
        if trainer.is_global_zero and self._has_trained and self._last:
            write(self._root / FINISHED, b"")
        elif trainer.is_global_zero and self._is_finished and not (self._root / INPUTS).exists():
            with suppress(MemOptError):  # an earlier release's folder, which may be read-only
                self._record.write_inputs(self._root)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        with suppress(MemOptError):  # it would hide the cause
            self._leave_out_writes(trainer)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._leave_out_writes(trainer)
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
            limit = "max_steps" if trainer.global_step >= trainer.max_steps >= 0 else "max_epochs"
            unused = self.carried_changes and not self.carried_changes.are_incidental
            say(
                f"Nothing to train: the run is at step {trainer.global_step}. Raise trainer.{limit} to go on, or give "
                "another run_dir to start anew." + f" Until then these have no effect: {self._changes}." * bool(unused)
            )
            return
        if report:
            say(f"\n{report}")
        if self._last:
            say(f"\nSaved step {trainer.global_step}. Resume with {_as_argument('ckpt_path', for_output(self._last))}")

    def final_metrics(self) -> dict[str, float]:
        """Returns the last value of each metric, also for a run that an earlier command finished."""
        return self._metrics if self._is_rank else metrics.read(self._root / METRICS)


def _next_free(folder: Path) -> Path:
    return next(path for count in itertools.count(1) if not (path := folder / PREVIOUS / str(count)).exists())


def _move(source: Path, destination: Path) -> None:
    if not is_local(source):
        folders.move(source, destination)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        shutil.move(source, destination)


def _as_argument(key: str, path: str) -> str:
    """Quoted for Hydra, and then for the shell."""
    if not re.fullmatch(r"[\w/.:-]+", path, re.ASCII):
        path = '"' + path.replace('"', r"\"") + '"'
    return shlex.quote(f"{key}={path}")


def _files_of(last: Path) -> list[Path]:
    waiting = [shards for shards, destination in folders.waiting_shards(last.parent) if destination == last]
    return [last] * folders.is_taken(last) + waiting


def _existing(given: str | None, trainer: pl.Trainer) -> str | None:
    """With several nodes it is enough that one has it."""
    path = as_path(given) if given and given != "last" and "://" not in given else None
    if path and trainer.num_nodes == 1 and not _files_of(path):
        raise ConfigurationError(f"ckpt_path={given} does not exist.")
    return given
