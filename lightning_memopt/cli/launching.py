"""The processes of a job: those that torchrun or SLURM started, and those that we start."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import lightning.pytorch as pl
import psutil
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from omegaconf import DictConfig, OmegaConf

from lightning_memopt._compat.scoped import attributes, environment
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.cli.redaction import for_output
from lightning_memopt.errors import ConfigurationError, MemOptError
from lightning_memopt.waiting import wait_until, waiting

EXPECTED = (MemOptError, MisconfigurationException)  # shown without a traceback

_RESULT = "optimization_results.yaml"
_JOB = "MEMOPT_JOB"
_PARENT = os.getppid()  # once that has died, nothing will end this rank
_SET_BY_LIGHTNING = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE")
_SECONDS_TO_BE_ENDED = 20.0
_SECONDS_FOR_TRACEBACKS = 5.0


def is_speaker() -> bool:
    """One rank for each stream of output: SLURM has one for the job, and other launchers one for each node."""
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def is_submitted() -> bool:
    """Tells whether submitit runs this job, for a command that waits in another process."""
    return "SUBMITIT_EXECUTOR" in os.environ


def repeats_the_command() -> bool:
    """Tells whether several ranks each run the whole command. Submitit's run one job of it."""
    if is_submitted():
        return False
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment().world_size() > 1
    return SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1


def exit_with(error: Exception) -> NoReturn:
    """Other ranks leave the word to the speaker, whose exit ends them. If it does not, the error was theirs alone."""
    if not is_speaker():
        with waiting("the first rank to end the job, after an error on this one"):
            wait_until(lambda: os.getppid() != _PARENT, _SECONDS_TO_BE_ENDED)
    sys.exit(message_of(error))


def message_of(error: Exception) -> str:
    return for_output("\n".join([f"memopt: {error}", *getattr(error, "__notes__", [])]))


def follow_launcher(config: DictConfig, overrides: list[str]) -> None:
    """Takes the number of devices and nodes from torchrun or SLURM, so that one command suits any allocation."""
    if TorchElasticEnvironment.detect():
        launched = {"devices": os.environ.get("LOCAL_WORLD_SIZE"), "num_nodes": os.environ.get("GROUP_WORLD_SIZE")}
    elif SLURMEnvironment.detect():
        launched = {"devices": os.environ.get("SLURM_NTASKS_PER_NODE"), "num_nodes": os.environ.get("SLURM_NNODES")}
    elif int(os.environ.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:  # Lightning would take each task for a whole job
        raise ConfigurationError("With submitit_local, leave tasks_per_node at 1 and set trainer.devices instead.")
    else:
        return
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    for name, count in launched.items():
        value = config.trainer.get(name)
        if count is None or not isinstance(value, int):  # a list of devices, or "auto"
            continue
        if f"trainer.{name}" in given and value not in (int(count), -1):
            raise ConfigurationError(f"trainer.{name}={value}, but the job was launched with {count}. Leave it out.")
        config.trainer[name] = int(count)


class OneFolder(Callback):
    """Lets Hydra name the run's folder, and name it alike on all ranks."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        if TorchElasticEnvironment.detect():
            started = datetime.fromtimestamp(psutil.Process(os.getppid()).create_time())
        elif SLURMEnvironment.detect() and "SLURM_JOB_START_TIME" in os.environ:
            started = datetime.fromtimestamp(int(os.environ["SLURM_JOB_START_TIME"]))
        else:
            return
        OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), use_cache=True, replace=True)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.on_run_start(config)
        HydraConfig.instance().set_config(config)  # for `${hydra:...}` in `run_dir`, which holds the sweep

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """A sweeper leaves its result in Hydra's folder, which is on a disk."""
        if "://" in config.run_dir and is_speaker() and (result := Path(config.hydra.sweep.dir, _RESULT)).exists():
            with atomic_write(as_path(config.run_dir) / _RESULT) as file:
                file.write(result.read_bytes())


@contextmanager
def own_ranks(trainer: pl.Trainer, config: DictConfig, spellings: dict[str, str]) -> Iterator[None]:
    """If Lightning starts the other ranks, they run this one resolved config, and are gone afterwards.

    Left alone, each would repeat the command: with a time stamp of its own, or the whole sweep.
    """
    launcher: Any = trainer.strategy.launcher
    cluster = getattr(launcher, "cluster_environment", None)  # only the launcher of subprocesses has one
    if cluster is None or cluster.creates_processes_externally:
        yield
        return
    job = {"config": OmegaConf.to_yaml(config, resolve=True), "folder": str(Path.cwd()), "path": sys.path}
    before = {name: os.environ[name] for name in _SET_BY_LIGHTNING if name in os.environ}
    seconds = None
    try:
        with (
            environment(**{_JOB: json.dumps(job | {"spellings": spellings}), "PYTHONSAFEPATH": "1"}),
            attributes(sys, argv=sys.argv[:1], excepthook=sys.excepthook),
            attributes(sys.modules["__main__"], __spec__=importlib.util.find_spec("lightning_memopt.cli.rank")),
        ):
            yield
    except SIGTERMException:
        raise
    except BaseException as error:
        seconds = 0 if isinstance(error, EXPECTED) else _SECONDS_FOR_TRACEBACKS
        raise
    finally:
        _end(launcher.procs, seconds)
        for name in _SET_BY_LIGHTNING:
            os.environ.pop(name, None)
        os.environ.update(before)


def _end(watched: list[subprocess.Popen[bytes]], seconds: float | None) -> None:
    """Waits for the ranks, or after a failure kills those that take longer than `seconds`."""
    processes = watched.copy()
    watched.clear()  # Lightning kills this process once one of these has failed
    if dist.is_initialized() and seconds is None:
        dist.destroy_process_group()  # the next job of a sweep makes its own
    try:
        with waiting("the other ranks to exit" if seconds is None else None):
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def inherited_job() -> tuple[DictConfig, dict[str, str]]:
    """The other side of `own_ranks`."""
    job = json.loads(os.environ.pop(_JOB))
    del os.environ["PYTHONSAFEPATH"]
    os.chdir(job["folder"])
    sys.path[:] = job["path"]
    return DictConfig(OmegaConf.create(job["config"])), job["spellings"]
