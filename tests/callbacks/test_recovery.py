"""What a run does with the folder of one that was killed."""

import errno
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.callbacks.merging import Merger
from lightning_memopt.checkpoint import atomic, detection, folders, open_checkpoint
from lightning_memopt.checkpoint.atomic import atomic_write, partial_path
from lightning_memopt.checkpoint.files import reading
from tests.callbacks.test_aggregate_checkpoint import listing, train
from tests.checkpoint.test_files import FIXTURES
from tests.checkpoint.test_objects import Stats
from tests.fixtures.write import Fixture
from tests.support.damage import flip_value, left_by_a_killed_job
from tests.support.training import zero


class WithObjects(Fixture):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = Stats(self.global_step), Path("a"), np.arange(3)


def run(steps, save_last, stage=2, **settings):
    saving = AggregateCheckpoint("saved", "{step}", every_n_train_steps=1, save_last=save_last, save_top_k=-1)
    with torch.serialization.safe_globals([Stats, type(Path())]):
        return train(zero(stage), saving, build=Fixture if stage == 0 else WithObjects, steps=steps, **settings)


def run_until_killed(step, save_last, stage=2):
    """Leaves what a kill leaves once the shards of `step` are in place: nothing is merged or linked from then on."""
    merge, link = Merger.merge, Merger.link

    def merge_earlier(self, shards, destination, *args, **kwargs):
        if not shards.name.endswith(f".{step}.shards"):
            merge(self, shards, destination, *args, **kwargs)
        elif destination.name == "last.ckpt":
            self.remove(shards)

    def link_earlier(self, target, last):
        if target.name != f"step={step}.ckpt":
            link(self, target, last)

    with mock.patch.multiple(Merger, merge=merge_earlier, link=link_earlier):
        run(step, save_last, stage)


@pytest.mark.parametrize(
    ("killed", "steps", "save_last", "stage"),
    [(2, 2, True, 2), (2, 2, "link", 2), (1, 2, True, 2), (1, 2, "link", 2), (2, 2, "link", 0)],
)
def test_the_next_run_merges_all_and_moves_last_even_with_no_step_to_take(killed, steps, save_last, stage):
    run_until_killed(killed, save_last, stage)
    assert f"step={killed}.ckpt.{killed}.shards" in listing("saved")
    assert len(run(steps, save_last, stage, ckpt_path="last").model.losses) == steps - killed
    assert listing("saved") == ["last.ckpt", "step=1.ckpt", "step=2.ckpt"]
    assert open_checkpoint("saved/last.ckpt").step == 2 and Path("saved/last.ckpt").is_symlink() == (
        save_last == "link"
    )
    if stage:
        stats, path, array = torch.load(f"saved/step={killed}.ckpt", weights_only=False)["kept"]
        assert (stats, path, array.tolist()) == (Stats(killed), Path("a"), [0, 1, 2])


def test_a_link_that_the_first_checkpoint_does_not_know_of_is_moved_on():
    run(1, "link", 0)
    run(2, "link", 0, ckpt_path="last")
    assert listing("saved") == ["last.ckpt", "step=1.ckpt", "step=2.ckpt"]
    assert Path("saved/last.ckpt").readlink().name == "step=2.ckpt"


def test_damaged_shards_do_not_stop_a_run_that_resumes_from_before_them():
    run_until_killed(2, True, 0)
    shards = Path("saved/step=2.ckpt.2.shards")
    flip_value(shards, open_checkpoint(shards).weights["net.weight"].read())
    [notice] = run(2, True, 0, ckpt_path="saved/step=1.ckpt").notices
    assert "net.weight" in notice and "step=2.ckpt.2.shards.damaged" in listing("saved")
    assert open_checkpoint("saved/step=2.ckpt").step == 2


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EACCES, errno.ENOENT, None])
@pytest.mark.parametrize("failures", [1, 2])
def test_a_read_that_fails_is_no_damage(code, failures):
    run_until_killed(2, True)
    read, left = detection.read, [failures]

    def flaky(path, *args, **kwargs):
        if path.name.endswith(".shards") and left[0]:
            left[0] -= 1
            with reading(path):
                raise OSError(code, "for a moment", str(path / "latest")) if code else OSError("for a moment")
        return read(path, *args, **kwargs)

    ending = pytest.raises(MemOptError, match="for a moment") if failures > 1 else nullcontext()
    with mock.patch.object(detection, "read", flaky), ending:
        run(1, True, ckpt_path="saved/step=1.ckpt")
    assert left == [0] and not run(2, True, ckpt_path="last").model.losses
    assert listing("saved") == ["last.ckpt", "step=1.ckpt", "step=2.ckpt"]


def test_shards_that_lack_a_file_are_set_aside():
    run_until_killed(2, True)
    next(Path("saved/step=2.ckpt.2.shards").rglob("*.distcp")).unlink()
    [notice] = run(1, True, ckpt_path="saved/step=1.ckpt").notices
    assert "distcp" in notice and "step=2.ckpt.2.shards.damaged" in listing("saved")


def test_leftovers_go_unless_someone_is_writing():
    shutil.copytree(FIXTURES / "v2/zero1.ckpt", "saved/a.ckpt")
    shutil.copytree("saved/a.ckpt/checkpoint", "saved/a.ckpt/checkpoint-next")
    shutil.copytree("saved/a.ckpt/checkpoint", left_by_a_killed_job("saved/a.ckpt/checkpoint"))
    shutil.copytree("saved/a.ckpt", left_by_a_killed_job("saved/old.ckpt"))
    left_by_a_killed_job("saved/last.ckpt").symlink_to("a.ckpt")
    Path("saved/.notes.partial").touch()
    with atomic_write(Path("saved/b.ckpt")):
        folders.remove_leftovers(Path("saved"))
    folders.remove_leftovers(Path("saved"))
    assert listing("saved") == [".notes.partial", "a.ckpt", "b.ckpt"]
    assert listing("saved/a.ckpt") == ["checkpoint", "latest"]


@pytest.mark.parametrize("writer", ["this node", "another node"])
def test_a_job_that_starts_and_saves_leaves_the_saves_of_another_alone(writer, monkeypatch):
    """That job has moved its new inner folder in and not yet named it, and is writing a file of the same name too."""
    shutil.copytree(FIXTURES / "v2/zero1.ckpt", "saved/a.ckpt")
    shutil.copytree("saved/a.ckpt/checkpoint", "saved/a.ckpt/checkpoint-next")
    with monkeypatch.context() as elsewhere:
        if writer == "another node":
            elsewhere.setattr(atomic, "_machine", lambda: "0" * 8)
        theirs = [partial_path(Path("saved", name)) for name in ("a.ckpt", "step=1.ckpt")]
    theirs[0].mkdir()
    theirs[1].touch()
    run(1, True, 0)
    assert all(path.exists() for path in theirs) and "checkpoint-next" in listing("saved/a.ckpt")

    tomorrow = time.time() + 24 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    folders.remove_leftovers(Path("saved"))
    remaining = [*(path.exists() for path in theirs), "checkpoint-next" in listing("saved/a.ckpt")]
    assert remaining == [writer == "this node"] * 3


def test_a_job_goes_on_if_another_has_merged_its_shards():
    merge = Merger._merge

    def after_another_job(self, shards, destination, *args):
        other = Merger(with_safetensors=False)
        other._pending.append(destination)
        merge(other, shards, destination, None, False)
        other.finish()
        merge(self, shards, destination, *args)

    with mock.patch.object(Merger, "_merge", after_another_job):
        run(2, "link")
    assert listing("saved") == ["last.ckpt", "step=1.ckpt", "step=2.ckpt"]
    assert open_checkpoint("saved/last.ckpt").step == 2
