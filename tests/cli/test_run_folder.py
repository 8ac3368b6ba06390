"""What a command does in a folder that holds a run."""

import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import OmegaConf

from lightning_memopt import MemOptError, waiting
from lightning_memopt.cli.changes import Changes
from lightning_memopt.cli.config import compose
from lightning_memopt.cli.inputs import Inputs
from lightning_memopt.cli.record import Record
from lightning_memopt.cli.run_folder import RunFolder
from lightning_memopt.cli.settings import Settings
from tests.cli.project import MINE, assert_as_if_unbroken, make_project, saved, train_here
from tests.support.damage import flip_value
from tests.support.training import make_trainer

LAST = Path("runs/mine/checkpoints/last.ckpt")


@pytest.fixture(autouse=True)
def _project():
    make_project()


def stop_in_batch(batch, *overrides):
    Path("trouble").write_text(f"0 {batch} SIGTERM")
    with pytest.raises(SIGTERMException):
        train_here(*overrides)


def starts():
    return [int(line.split()[-1]) for line in Path("runs/mine/rank0").read_text().splitlines()]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["callbacks.checkpoint=null"],
        ["strategy.zero_stage=1", "strategy.sharded_checkpoints=true"],
        ["strategy.zero_stage=1", "callbacks.checkpoint._target_=lightning_memopt.AggregateCheckpoint"],
    ],
)
def test_the_same_command_carries_on_and_then_has_nothing_to_do(overrides, capsys):
    stop_in_batch(2, *overrides)
    train_here(*overrides)
    written = LAST.stat().st_mtime_ns
    train_here(*overrides)
    assert starts() == [0, 2] and LAST.stat().st_mtime_ns == written
    assert "Nothing to train: the run is at step 6" in capsys.readouterr().out
    if LAST.is_file():
        assert_as_if_unbroken()


def test_a_damaged_last_is_reported_and_the_checkpoint_that_it_names_carries_on():
    keeping = ["callbacks.checkpoint.every_n_train_steps=2", "callbacks.checkpoint.filename=older"]
    stop_in_batch(5, *keeping)
    flip_value(LAST, next(iter(saved()["state_dict"].values())))
    with pytest.raises(MemOptError, match=r"last\.ckpt is damaged.*newest whole checkpoint is") as raised:
        train_here(*keeping)
    train_here(*keeping, f"ckpt_path='{re.search(r'checkpoint is (.*): give', str(raised.value))[1]}'")
    assert_as_if_unbroken()


def test_the_resolved_config_is_saved():
    train_here()
    assert OmegaConf.to_container(OmegaConf.load("runs/mine/config.yaml"))["trainer"]["default_root_dir"] == "runs/mine"


def test_a_config_of_the_users_is_not_overwritten():
    Path("config.yaml").write_text("mine: true")
    with pytest.raises(MemOptError, match="would be overwritten"):
        train_here("run_dir=.")


def test_the_closing_hint_can_be_pasted(capsys):
    train_here('run_dir="l\'été, rate=1"', "trainer.max_epochs=1")
    train_here(*shlex.split(capsys.readouterr().out.rpartition("Resume with")[2]))
    assert starts() == [3]


def test_a_run_that_finished_under_the_old_default_engine_stays_finished():
    config = compose(["recipe=tiny"])
    written = OmegaConf.to_container(config, resolve=True)
    for engine, is_a_change in (("ort", False), ("torch", True)):
        written["strategy"]["engine"] = engine
        assert bool(Changes(Record(written), Settings(config), Inputs(written, {}))) == is_a_change


def test_a_run_may_change_its_strategy_and_its_length(capsys):
    stop_in_batch(0, "trainer.max_epochs=1")
    train_here("trainer.max_epochs=1", "strategy.chunked_loss=false")
    assert "Changed: strategy.chunked_loss=False (was True)." in capsys.readouterr().out
    train_here()
    assert starts() == [0, 1, 3]
    assert_as_if_unbroken()


@pytest.mark.parametrize("change", ["model.learning_rate=0.02", "strategy.chunked_loss=false"])
def test_another_experiment_moves_the_finished_run_aside(change, capsys):
    train_here()
    Path("runs/mine/notes.txt").touch()
    train_here(change)
    assert f"Moved the earlier run to runs/mine/previous/1, since this one has {change[:15]}" in capsys.readouterr().out
    assert starts() == [0, 0] and Path("runs/mine/notes.txt").exists()
    assert OmegaConf.load("runs/mine/previous/1/config.yaml").model.learning_rate == 0.01
    assert [len(list(Path(run, "logs").iterdir())) for run in ("runs/mine", "runs/mine/previous/1")] == [1, 1]
    assert_as_if_unbroken("runs/mine/previous/1")


def test_a_command_that_fails_leaves_the_run_in_place():
    stop_in_batch(2)
    with pytest.raises(MemOptError):
        train_here("seed=1", "strategy.layers=nothing.*")
    train_here()
    assert starts() == [0, 2]


@pytest.mark.parametrize("path", ["last", LAST])
def test_naming_the_runs_checkpoint_carries_on_whatever_changed(path):
    stop_in_batch(2)
    train_here("+model.loss=l1", f"ckpt_path={path}")
    assert starts() == [0, 2] and not Path("runs/mine/previous").exists()


def test_a_restart_prefers_the_runs_own_checkpoint_to_the_one_it_began_from():
    stop_in_batch(0, "run_dir=base")
    stop_in_batch(7, "ckpt_path=base/checkpoints/last.ckpt")
    train_here("ckpt_path=base/checkpoints/last.ckpt")
    assert starts() == [1, 4]
    assert_as_if_unbroken()


def test_a_run_that_stopped_early_stays_finished():
    stopping = "_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:loss,stopping_threshold:100"
    for _ in range(2):
        train_here(f"+callbacks.early={{{stopping}}}")
    assert starts() == [0] and saved()["global_step"] == 3


def test_a_trial_run_is_not_carried_on():
    train_here("+trainer.fast_dev_run=true")
    assert not LAST.exists()


def test_a_second_job_in_the_folder_is_refused_or_says_that_it_waits(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "_SECONDS_UNTIL_LONG", 0.1)
    Path("runs/mine").mkdir(parents=True)
    holding = (
        "import fcntl; fcntl.lockf(lock := open('runs/mine/.lock', 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(MemOptError, match="Another job is running"):
            train_here()
        folder, trainer = RunFolder(config := compose(MINE), Settings(config)), make_trainer("auto")
        capsys.readouterr()
        threading.Timer(0.5, other.kill).start()
        with folder.locked(trainer, waits=True):
            assert re.fullmatch(r"Waiting for the other job in \S+runs/mine to end.\n", capsys.readouterr().err)


def test_objects_in_a_checkpoint_need_the_users_trust():
    stop_in_batch(2)
    torch.save(saved() | {"note": Path("an object")}, LAST)
    with pytest.raises(MemOptError, match=r"holds objects of pathlib.*trust_checkpoint=true"):
        train_here()
    train_here("trust_checkpoint=true")
    assert starts() == [0, 2]
    assert_as_if_unbroken()
