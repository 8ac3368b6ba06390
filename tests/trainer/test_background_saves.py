"""Saves under AsyncCheckpointIO and in AggregateCheckpoint, which are written while training goes on."""

import errno
import os
import signal
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.checkpoint.torch_writer import Pickled
from lightning_memopt.device import device_of
from lightning_memopt.waiting import wait_until
from tests.callbacks.test_aggregate_checkpoint import Scored, listing, train
from tests.parallel.zero.test_checkpoints import assert_same_contents
from tests.support.models import Stack, attending
from tests.support.s3 import download
from tests.support.training import assert_same_weights, fit, plain, planned, world, zero
from tests.support.writers import BATCHES, Assorted


def in_background(strategy, *callbacks, io=None, **settings):
    return train(strategy, *callbacks, plugins=[AsyncCheckpointIO(io)], **settings)


@contextmanager
def before_each_write(action):
    write = Pickled.write

    def preceded(*args):
        action()
        write(*args)

    with mock.patch.object(Pickled, "write", preceded):
        yield


class Changing(L.Callback):
    """Has state that it hands out and goes on to change, and lets writes go on only once two steps have followed."""

    def __init__(self):
        self.steps, self.total, self.gate = [], torch.zeros(5000), threading.Event()

    def state_dict(self):
        return {"steps": self.steps, "total": self.total, "part": self.total[1:3]}

    def on_train_batch_start(self, trainer, *_):
        self.steps.append(trainer.global_step)
        self.total += 1

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5:
            self.gate.set()

    def hold(self):
        assert self.gate.is_set() or (threading.current_thread() is not threading.main_thread() and self.gate.wait(60))


class Hooked(Scored):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["losses"], checkpoint["sparse"] = self.losses, torch.eye(3).to_sparse()


class Slow(TorchCheckpointIO):
    def __init__(self, before):
        super().__init__()
        self.before = before

    def save_checkpoint(self, *args, **kwargs):
        self.before()
        super().save_checkpoint(*args, **kwargs)


def saved_at_step_3(folder, strategy, *, kind=ModelCheckpoint, build=Scored, has_plugin=False):
    changing = Changing()
    callbacks = changing, kind(folder, "a", every_n_train_steps=3)
    with before_each_write(changing.hold):
        if kind is AggregateCheckpoint:
            run = train(strategy, *callbacks, build=build)
        else:
            run = in_background(strategy, *callbacks, build=build, io=Slow(changing.hold) if has_plugin else None)
    assert run.notices == []
    run.trainer.save_checkpoint(f"{folder}/after.ckpt")
    assert open_checkpoint(f"{folder}/after.ckpt").step == 5


def assert_is_step_3(path, expected):
    if Path(path).is_dir():
        aggregate(path, path := f"{path}.merged.ckpt")
    assert_same_contents(path, expected)
    saved = torch.load(path)
    state, weights = saved["callbacks"]["Changing"], saved["state_dict"]
    assert state["steps"] == [0, 1, 2] and state["total"].eq(3).all() and state["part"].tolist() == [3, 3]
    assert weights["net.head.weight"].is_set_to(weights["net.embed.weight"])
    assert saved["lr_schedulers"] == torch.load(expected)["lr_schedulers"]
    return saved


def expected_at_step_3(build=Scored):
    train("auto", ModelCheckpoint("plain", "a", every_n_train_steps=3), build=build)
    return "plain/a.ckpt"


@pytest.mark.parametrize("has_plugin", [False, True])
@pytest.mark.parametrize("stage", [0, 3])
def test_a_file_holds_the_state_of_its_step_whatever_follows(stage, has_plugin):
    saved_at_step_3("saved", zero(stage), build=Hooked, has_plugin=has_plugin)
    saved = assert_is_step_3("saved/a.ckpt", expected_at_step_3())
    assert len(saved["losses"]) == 3 and saved["sparse"].to_dense().equal(torch.eye(3))
    state = saved["callbacks"]["Changing"]
    assert state["part"].data_ptr() == state["total"][1:].data_ptr()


@pytest.mark.parametrize("where", ["disk", "bucket"])
@pytest.mark.exhaustive_but("torch-disk", "deepspeed-disk")
def test_so_does_each_kind_of_save_on_two_ranks(ranks, backends, where, request):
    root = request.getfixturevalue("bucket") if where == "bucket" else "."

    def save():
        saved_at_step_3(f"{root}/file", zero(2))
        saved_at_step_3(f"{root}/gathered", zero(3), build=Hooked)
        saved_at_step_3(f"{root}/shards", zero(3, sharded_checkpoints=True))
        saved_at_step_3(f"{root}/merged", zero(1), kind=AggregateCheckpoint)

    ranks.run(2, save)
    expected, copy = expected_at_step_3(), download(root) if where == "bucket" else Path()
    for name in ("file", "gathered", "shards", "merged"):
        assert listing(copy / name) == ["a.ckpt", "after.ckpt"]
        assert (copy / name / "a.ckpt").is_dir() == (name == "shards")
        assert_is_step_3(copy / name / "a.ckpt", expected)
    assert torch.load(copy / "file/a.ckpt").keys() - {"memopt"} == torch.load(expected).keys()


@pytest.mark.parametrize(("stage", "sharded"), [(0, False), (1, False), (1, True)])
@pytest.mark.exhaustive_but("torch-1-True")
def test_and_under_tensor_parallelism(ranks, backends, stage, sharded):
    ranks.run(2, lambda: saved_at_step_3("saved", planned(stage, sharded_checkpoints=sharded), build=attending))
    assert_is_step_3("saved/a.ckpt", expected_at_step_3(attending))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.exhaustive
def test_a_save_within_an_accumulation_window_has_its_gradients(ranks, backends, sharded):
    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            if index == 0:
                trainer.save_checkpoint("a.ckpt")

    def check():
        settings = {"accumulate_grad_batches": 3, "plugins": [AsyncCheckpointIO()]}
        unbroken = fit(Assorted, zero(3, sharded_checkpoints=sharded), BATCHES, callbacks=[Saving()], **settings)
        resumed = fit(Assorted, zero(2), BATCHES, ckpt_path="a.ckpt", accumulate_grad_batches=3, seed=1)
        assert len(resumed.model.losses) == 2
        assert_same_weights(resumed.model, unbroken.model)

    ranks.run(2, check)


def test_ranks_that_share_no_folder_still_save_one_file(ranks):
    def save():
        in_background(zero(2), ModelCheckpoint("memory://own", "a", every_n_train_steps=3))
        return world()[0] or open_checkpoint("memory://own/a.ckpt").step

    assert ranks.run(2, save)[0] == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"save_last": True, "monitor": "score", "save_top_k": 2},
        {"save_last": "link"},
        {"filename": "same", "save_top_k": 2, "monitor": "score"},
    ],
    ids=str,
)
def test_files_and_loggers_are_as_without_the_plugin(settings):
    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            best = Path(callback.best_model_path)
            self.seen = [*getattr(self, "seen", []), (best.name, torch.load(best)["global_step"])]

    def outcome(run, strategy, folder):
        logger = Uploading("logs")
        run(strategy, ModelCheckpoint(folder, every_n_train_steps=1, **settings), logger=logger)
        files = sorted(Path(folder).iterdir())
        return [(path.name, path.is_symlink(), torch.load(path)["global_step"]) for path in files], logger.seen

    with before_each_write(lambda: time.sleep(0.05)):
        assert outcome(in_background, zero(0), "ours") == outcome(train, "auto", "theirs")


def test_a_save_waits_for_that_of_an_earlier_step_and_last_does_not():
    gate, seen = threading.Event(), []

    class Watching(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            seen.append(gate.is_set())
            if trainer.global_step == 1:
                threading.Timer(0.3, gate.set).start()

    with before_each_write(lambda: gate.wait(10)):
        in_background(zero(0), Watching(), ModelCheckpoint("saved", every_n_train_steps=1, save_last=True), steps=3)
    assert seen == [False, False, True]


@pytest.mark.parametrize(
    ("kind", "stage", "sharded", "failing"),
    [(ModelCheckpoint, 0, False, 0), (ModelCheckpoint, 2, True, 1), (AggregateCheckpoint, 2, False, 1)],
)
def test_a_failed_write_raises_on_all_ranks_at_the_next_step_and_nothing_is_removed(
    ranks, kind, stage, sharded, failing
):
    def check():
        class Failing(L.Callback):
            is_full = False

            def write(self):
                if self.is_full and world()[0] == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")

            def on_train_batch_start(self, trainer, *_):
                self.step = trainer.global_step
                if self.step == 3:
                    assert wait_until(Path("saved/last.ckpt").exists, 60)
                    self.is_full = True
                if self.step == 4:
                    assert wait_until(trainer.strategy._checkpoints.background._latest.done, 60)

        # Lightning 2.4 would save `last` at the epoch's end too.
        saving = kind("saved", "{step}", every_n_train_steps=2, save_last=True, save_on_train_epoch_end=False)
        with (
            before_each_write((callback := Failing()).write),
            pytest.raises(MemOptError, match=rf"step=4\.ckpt.* could not be written by rank {failing}.*No space"),
        ):
            in_background(zero(stage, sharded_checkpoints=sharded), callback, saving, steps=6)
        assert callback.step == 4

    ranks.run(2, check)
    assert listing("saved") == ["last.ckpt", "step=2.ckpt"] and open_checkpoint("saved/last.ckpt").step == 2


def test_a_write_that_fails_after_the_last_step_fails_the_fit():
    class Finishing(L.Callback):
        def on_fit_end(self, *_):
            raise AssertionError("the run is taken for finished")

    with pytest.raises(MemOptError, match=r"could not be written.*ZeroDivisionError"):
        in_background(zero(0), Finishing(), ModelCheckpoint("saved"), io=Slow(lambda: 1 / 0), steps=1)


@pytest.mark.parametrize("ending", ["signal", "error"])
def test_a_run_that_ends_early_finishes_its_write(ranks, ending):
    def check():
        class Ending(L.Callback):
            def on_train_batch_start(self, trainer, *_):
                if trainer.global_step == 2 and world()[0] == 1:
                    os.kill(os.getpid(), signal.SIGTERM) if ending == "signal" else 1 / 0

            def on_exception(self, *_):  # by now SLURM has been asked to requeue
                seen.append(ending != "signal" or open_checkpoint("saved/last.ckpt").step == 3)

        seen, once = [], iter([0.5])
        saving = ModelCheckpoint("saved", save_top_k=0, every_n_train_steps=2, save_last=True)
        with (
            before_each_write(lambda: time.sleep(next(once, 0.01))),
            pytest.raises(SystemExit if ending == "signal" else ZeroDivisionError),
        ):
            in_background(zero(2, sharded_checkpoints=True), Ending(), saving)
        assert seen == [True]

    ranks.run(2, check)
    assert listing("saved") == ["last.ckpt"] and open_checkpoint("saved/last.ckpt").step == 2 + (ending == "signal")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [ModelCheckpoint, AggregateCheckpoint])
def test_a_rank_that_dies_while_it_writes_ends_the_others(ranks, kind):
    def check():
        def die():
            if world()[0] == 1 and saving._last_global_step_saved > 2:
                os.kill(os.getpid(), signal.SIGKILL)

        saving = kind("saved", "last", every_n_train_steps=2, enable_version_counter=False)
        with before_each_write(die), pytest.raises(MemOptError, match="Another rank has died"):
            in_background(zero(2, sharded_checkpoints=True, timeout=timedelta(minutes=5)), saving, steps=6)

    ranks.run(2, check, timeout=60, dying=[1])
    assert open_checkpoint("saved/last.ckpt").step == 2


def test_a_load_waits_for_the_write():
    class Reloading(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint("a.ckpt")
            assert trainer.strategy.load_checkpoint("a.ckpt")["global_step"] == trainer.global_step

    with before_each_write(lambda: time.sleep(0.1)):
        in_background(zero(0), Reloading(), ModelCheckpoint(save_top_k=0), steps=2)


@pytest.mark.cpu
def test_with_no_room_for_a_copy_the_save_is_an_ordinary_one():
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000)):
        [notice] = in_background(zero(0), Changing(), ModelCheckpoint("saved", "a", every_n_train_steps=3)).notices
    assert "Training waits" in notice and "offload_path" in notice
    assert_is_step_3("saved/a.ckpt", expected_at_step_3())


def test_aggregate_checkpoint_under_ddp_takes_the_plugin(ranks):
    ranks.run(2, lambda: in_background(plain(), AggregateCheckpoint("saved", "a"), steps=1).notices)
    assert listing("saved") == ["a.ckpt"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sharded_checkpoints": True},
        {"sharded_checkpoints": True, "offload_path": "scratch", "offload": "optimizer"},
    ],
    ids=["file", "shards", "disk"],
)
def test_a_snapshot_takes_nothing_of_the_device(options):
    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            device = device_of(trainer.strategy.root_device)
            device.reset_peak()
            before = device.in_use()
            trainer.save_checkpoint("a.ckpt")
            self.rise = device.peak() - before

    strategy = zero(3 if options else 0, **options)
    in_background(strategy, saving := Saving(), ModelCheckpoint(save_top_k=0), build=lambda: Stack(width=64), steps=2)
    assert saving.rise == 0 and open_checkpoint("a.ckpt").step == 2
