"""`memopt train` with its folder in a bucket, on machines that keep nothing."""

import json
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.cli import locking
from tests.cli.project import assert_as_if_unbroken, make_project, shell, train_here
from tests.cli.toy import Toy
from tests.support.s3 import download, keys

TRAIN = "memopt train --config-dir conf recipe=mine"
ELSEWHERE = ".lock.0123abcd-1-1-aaaaaa.partial"  # the lease of a job on another machine


@pytest.fixture(autouse=True)
def _project():
    make_project()


def assert_ended_as_unbroken(run_dir, learning_rate=0.01):
    Path("merged/checkpoints").mkdir(parents=True, exist_ok=True)
    aggregate(f"{run_dir}/checkpoints/last.ckpt", "merged/checkpoints/last.ckpt", force=True)
    assert_as_if_unbroken("merged", learning_rate)


def left_here():
    return {path.name for path in Path().iterdir() if not path.name.startswith("rank")} - {"__pycache__", "toy.py"}


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.exhaustive_but("True")
def test_two_ranks_are_killed_in_a_save_and_one_carries_on_in_an_empty_folder(bucket, monkeypatch, sharded):
    settings = ["strategy.zero_stage=3", f"strategy.sharded_checkpoints={sharded}", "save_every_minutes=0"]
    settings.append(f"run_dir={bucket}/run")
    Path("trouble").write_text("0 7 upload")
    result = shell(f"{TRAIN} {' '.join(settings)} trainer.devices=2 & wait $!")
    assert result.returncode == 128 + signal.SIGKILL, result.stderr
    assert left_here() == {"conf"}
    assert sum(key.endswith(".distcp") for key in keys(bucket)) == 4 * sharded  # of the last save, and of half a one

    make_project("another machine")
    monkeypatch.chdir("another machine")
    train_here(*settings)
    assert Path("rank0").read_text().split()[-1] == "3" and left_here() == {"conf"}
    assert_ended_as_unbroken(f"{bucket}/run")
    assert sum(key.endswith(".distcp") for key in keys(bucket)) == sharded
    assert not [key for key in keys(bucket) if key.endswith(".partial")]


@pytest.mark.exhaustive_but("shards")
@pytest.mark.parametrize("kind", ["file", "shards", "merged"])
def test_the_folder_holds_what_it_does_on_a_disk(bucket, capsys, kind):
    settings = {
        "file": [],
        "shards": ["strategy.zero_stage=1", "strategy.sharded_checkpoints=true"],
        "merged": ["strategy.zero_stage=1", "callbacks.checkpoint._target_=lightning_memopt.AggregateCheckpoint"],
    }[kind]

    def history(run_dir):
        own = [*settings, f"run_dir={run_dir}", "optimized_metric=loss", "trainer.log_every_n_steps=1"]
        Path("trouble").write_text("0 2 SIGTERM")
        with pytest.raises(SIGTERMException):
            train_here(*own)
        values = [train_here(*own), train_here(*own), train_here(*own, "model.learning_rate=0.02")]
        said = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[:1].isupper()]
        return values, said

    def contents(folder):
        """A start that logs nothing leaves an empty folder on a disk only, so the versions of the logs differ."""
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        names = {re.sub(r"version_\d|(?<=\.ckpt)/.*", "", str(path.relative_to(folder))) for path in files}
        return names, [path.read_text() for path in files if path.suffix in (".csv", ".json")]

    assert history(f"{bucket}/run/") == history("disk") and left_here() == {"conf", "disk"}
    for name in ("rank0", ".lock"):
        Path("disk", name).unlink()
    assert contents(download(f"{bucket}/run")) == contents(Path("disk"))
    assert_ended_as_unbroken(f"{bucket}/run/previous/1")
    assert_ended_as_unbroken(f"{bucket}/run", 0.02)


def test_checkpoints_in_a_bucket_outlive_a_folder_on_a_disk(memory):
    saving = f"callbacks.checkpoint.dirpath={memory}"
    train_here(saving, "trainer.max_epochs=1")
    shutil.rmtree("runs")
    with pytest.raises(MemOptError, match=r"has no config\.yaml.*ckpt_path=last"):
        train_here(saving)
    train_here(saving, "ckpt_path=last")
    assert Path("runs/mine/rank0").read_text().split()[-1] == "3"
    train_here(saving, "trainer.max_epochs=1", "seed=1")
    assert [open_checkpoint(f"{memory}/{name}last.ckpt").step for name in ("previous/1/", "")] == [6, 3]


def test_a_bucket_that_does_not_exist_is_not_made(bucket):
    for _ in range(2):
        with pytest.raises(MemOptError, match=f"cannot be written: the bucket {bucket[5:]}-typo does not exist"):
            train_here(f"run_dir={bucket}-typo/run")
    assert not Path("rank0").exists()


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locking, "_SECONDS_BETWEEN_RENEWALS", 0.1)
    monkeypatch.setattr(locking, "_SECONDS_OF_A_LEASE", 2.0)


def test_a_second_job_is_refused_or_waits_until_the_first_has_ended_or_is_silent(bucket, short_leases):
    root, ended = as_path(bucket), threading.Event()

    def other_job():
        with locking.locked(root, waits=False):
            has_begun.set()
            ended.wait()

    has_begun, thread = threading.Event(), threading.Thread(target=other_job)
    thread.start()
    try:
        assert has_begun.wait(30)
        with pytest.raises(MemOptError, match="Another job is running"):
            train_here(f"run_dir={bucket}")
        threading.Timer(0.5, ended.set).start()
        with locking.locked(root, waits=True):
            assert ended.is_set()
    finally:
        ended.set()
        thread.join()
    (root / ELSEWHERE).write_bytes(b"")
    with locking.locked(root, waits=False) as lease:
        assert keys(bucket) == [lease.name]
    assert keys(bucket) == []


def test_a_job_that_has_lost_its_lease_saves_no_more(memory, monkeypatch):
    def take_over(*_):
        for lease in as_path(memory).glob(".lock*"):
            lease.unlink()

    monkeypatch.setattr(Toy, "on_train_epoch_start", take_over)
    with pytest.raises(MemOptError, match="Another job has taken over"):
        train_here(f"run_dir={memory}", "model._target_=tests.cli.toy.Toy")
    assert not [key for key in keys(memory) if "last.ckpt" in key]


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_other_ways_to_start_the_ranks(bucket, method):
    result = shell(f"{TRAIN} run_dir={bucket}/run trainer.devices=2 +strategy.start_method={method}")
    assert result.returncode == 0, result.stderr
    assert_ended_as_unbroken(f"{bucket}/run")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep(bucket):
    for _ in range(2):
        result = shell(f"{TRAIN} --multirun run_dir={bucket}/sweep model.learning_rate=0.01,0.02 hydra.job.chdir=true")
        assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Nothing to train") == 2 and left_here() == {"conf", "runs"}
    for rate in (0.01, 0.02):
        assert_ended_as_unbroken(run_dir := f"{bucket}/sweep/model.learning_rate={rate}", rate)
        assert "loss" in json.loads(as_path(f"{run_dir}/metrics.json").read_text())
