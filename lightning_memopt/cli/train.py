"""`memopt train`: builds a model, data and a Trainer from Hydra configs, and fits."""

import copy
import gc
import os
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path

import hydra
import lightning as L
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import DictConfig

from lightning_memopt import MemOptStrategy
from lightning_memopt._compat import lightning
from lightning_memopt._compat.scoped import attributes
from lightning_memopt.cli import launching, metrics, output, signals, sweeps
from lightning_memopt.cli.config import PACKAGE, PRIMARY, build, complete, compose, import_from, split_sources
from lightning_memopt.cli.hyperparameters import UnresolvedHyperparameters
from lightning_memopt.cli.redaction import keep_from_output
from lightning_memopt.cli.resuming import NewSettings
from lightning_memopt.cli.run_folder import RunFolder
from lightning_memopt.cli.settings import Settings
from lightning_memopt.errors import ConfigurationError

_UNTIL_EXIT = ExitStack()


def main(arguments: list[str]) -> None:
    try:
        with output.calm(), attributes(sys, argv=["memopt train", *_checked(arguments)]):
            _run_job()
    except launching.EXPECTED as error:
        launching.exit_with(error)


def _checked(arguments: list[str]) -> list[str]:
    """Raises before Hydra makes a folder or starts a sweep. Returns the arguments in the order that Hydra needs."""
    sources, others = split_sources(arguments)
    places = [
        f"--{name.replace('_', '-')}={value}" for name, value in vars(sources).items() if value and name != "shown"
    ]
    flags = [word for word in others if word.startswith("-")]
    if not set(flags) <= {"--multirun", "-m", "--run", "-r"}:  # the others only print
        sweeps.name_jobs([])
        return arguments
    overrides = [word for word in others if word not in flags]
    for variant in sweeps.variants(overrides):
        compose([*places, *variant])
    sweeps.name_jobs(overrides)
    return [*overrides, *flags, *places]


@hydra.main(config_path=f"pkg://{PACKAGE}", config_name=PRIMARY, version_base="1.3")
def _run_job(config: DictConfig) -> metrics.Objective:
    job = HydraConfig.get()
    import_from(Path(job.runtime.cwd))
    try:
        if "://" in config.run_dir:
            if job.mode == RunMode.MULTIRUN:
                config.run_dir = f"{config.run_dir.rstrip('/')}/{job.sweep.subdir}"
        elif job.mode == RunMode.MULTIRUN or (job.job.chdir and not Path(config.run_dir).is_absolute()):
            config.run_dir = job.runtime.output_dir
        if is_trial := job.mode == RunMode.MULTIRUN and "OptunaSweeper" in job.sweeper._target_:
            sweeps.check_search(config, job.sweeper)
        launching.follow_launcher(config, job.overrides.task)
        objective = train(config, waits=is_trial)  # two trials may draw the same values at once
    except launching.EXPECTED as error:  # Hydra would print a traceback
        if launching.is_submitted() and launching.is_speaker():  # an exit would leave the command without a result
            raise CompactHydraException(launching.message_of(error)) from None
        launching.exit_with(error)
    except SIGTERMException:
        sys.exit(signals.exit_status())
    if job.mode == RunMode.MULTIRUN:
        gc.collect()  # the next job needs this one's memory
    return objective


def train(config: DictConfig, *, waits: bool = False) -> metrics.Objective:
    """Runs one job, or carries it on. Returns the value of `optimized_metric`.

    With `waits`, another job in the same folder is waited for and not refused.
    """
    import_from(Path.cwd())
    with output.calm():
        complete(config)
        folder = RunFolder(config, Settings(config))
        trainer = build_trainer(config, folder)
        with folder.locked(trainer, waits=waits):
            decided = copy.deepcopy(config)
            decided.ckpt_path = folder.choose_checkpoint(trainer)
            with launching.own_ranks(trainer, decided, folder.settings.spellings):
                fit(decided, trainer, folder)
            objective = metrics.objective(folder.final_metrics(), wanted := config.get("optimized_metric"))
    if wanted and trainer.is_global_zero:
        output.say(f"{wanted} = {objective}")
    return objective


def build_trainer(config: DictConfig, folder: RunFolder) -> L.Trainer:
    L.seed_everything(config.seed, verbose=False)
    spellings = folder.settings.spellings
    configured = {name: build(node) for name, node in (config.callbacks or {}).items() if node}
    callbacks = [
        folder.memory,
        folder,
        _InSpawnedRank(spellings),
        NewSettings(folder, configured),
        *configured.values(),
    ]
    if spellings:
        callbacks.append(UnresolvedHyperparameters(spellings))
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if config.trainer.get("enable_progress_bar") and not has_bar:
        callbacks.append(output.StepBar())
    return build(config.trainer, strategy=build(config.strategy), callbacks=callbacks)


class _InSpawnedRank(L.Callback):
    """Such a rank begins within `fit`, and so without the contexts around that. It keeps them until it exits."""

    def __init__(self, spellings: dict[str, str]) -> None:
        self._spellings, self._parent = spellings, os.getpid()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if os.getpid() != self._parent:
            keep_from_output(self._spellings)
            _UNTIL_EXIT.enter_context(output.calm())
            _UNTIL_EXIT.enter_context(signals.as_sigterm())


def fit(config: DictConfig, trainer: L.Trainer, folder: RunFolder) -> None:
    strategy = trainer.strategy
    with signals.as_sigterm(), folder.memory.watching(trainer):
        building = None
        if isinstance(strategy, MemOptStrategy):
            building = strategy._building(strategy._options.scratch_in(trainer.default_root_dir))
        with folder.memory.loading(), building or nullcontext():
            model = build(config.model)
        if not isinstance(model, L.LightningModule):
            raise ConfigurationError(f"model._target_={config.model._target_} is not a `lightning.LightningModule`.")
        data = build(config.data) if config.get("data") else None
        with lightning.trusting_checkpoints(trainer, config.get("trust_checkpoint", False)) as trust:
            trainer.fit(model, datamodule=data, ckpt_path=config.ckpt_path, **trust)
        folder.sum_up(trainer)


if __name__ == "__main__":
    main(sys.argv[1:])
