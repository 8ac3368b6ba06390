import enum
import gc
import os
import resource
import shutil
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import aggregation, open_checkpoint
from lightning_memopt.waiting import wait_until
from tests.fixtures.write import Fixture
from tests.support.device import DEVICE
from tests.support.models import Stack, Task
from tests.support.training import WeightAveraging, assert_same_weights, fit, needs_weight_averaging, plain, world, zero
from tests.support.writers import BATCHES, Assorted, assert_exact, read_all


class Scored(Assorted):
    def training_step(self, batch, batch_idx):
        self.log("score", float([3, 1, 4, 2, 5, 6][self.global_step]))
        return super().training_step(batch, batch_idx)


def train(strategy, *callbacks, build=Scored, steps=5, **settings):
    settings |= {"enable_checkpointing": True, "max_steps": steps, "max_epochs": -1}
    return fit(build, strategy, BATCHES[:1], callbacks=list(callbacks), **settings)


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (0, {"save_last": True}),
        (1, {"save_last": "link"}),
        (2, {"save_last": True, "monitor": "score", "save_top_k": 2}),
        (3, {"save_last": True}),
        (3, {"filename": "same", "save_top_k": -1}),
        (3, {"save_weights_only": True}),
        (None, {"save_last": "link"}),
    ],
    ids=str,
)
def test_leaves_the_files_that_model_checkpoint_leaves(ranks, stage, settings):
    def check():
        strategy = plain() if stage is None else zero(stage)
        train(strategy, ours := AggregateCheckpoint("ours", every_n_train_steps=1, **settings))
        train(plain(), theirs := ModelCheckpoint("theirs", every_n_train_steps=1, **settings))
        assert Path(ours.best_model_path).name == Path(theirs.best_model_path).name
        return ours.best_model_path

    best = ranks.run(2, check)[0]
    assert listing("ours") == listing("theirs")
    for name in listing("ours"):
        ours, theirs = (torch.load(Path(folder, name), weights_only=True) for folder in ("ours", "theirs"))
        assert Path("ours", name).is_symlink() == Path("theirs", name).is_symlink()
        assert ours.keys() - {"memopt"} == theirs.keys() and ours["loops"] == theirs["loops"]
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], check_device=False)
        for mine, other in zip(ours.get("optimizer_states", []), theirs.get("optimizer_states", []), strict=True):
            torch.testing.assert_close(mine["state"], other["state"], check_device=False)
            assert mine["param_groups"] == other["param_groups"]
    assert Scored.load_from_checkpoint(best, weights_only=True).seen > 0


@pytest.mark.parametrize("save_last", [True, "link"])
def test_sharded_folders_under_model_checkpoint_do_not_pile_up(ranks, save_last):
    saving = ModelCheckpoint("saved", every_n_train_steps=1, save_last=save_last)
    ranks.run(2, lambda: train(zero(3, sharded_checkpoints=True), saving).notices)
    assert listing("saved") == ["epoch=4-step=5.ckpt", "last.ckpt"]
    assert len(listing("saved/last.ckpt")) == 2 and open_checkpoint("saved/last.ckpt").step == 5


@pytest.mark.parametrize("stage", [0, 3])
def test_safetensors_come_and_go_with_their_checkpoint(stage):
    run = train(
        zero(stage), AggregateCheckpoint("saved", "{step}", every_n_train_steps=1, save_last="link", safetensors=True)
    )
    assert listing("saved") == ["last.ckpt", "last.safetensors", "step=5.ckpt", "step=5.safetensors"]
    assert_exact(safetensors.torch.load_file("saved/last.safetensors"), run.model.state_dict())


class Kind(enum.Enum):
    SMALL = 1


@needs_weight_averaging
def test_the_runs_own_objects_and_an_average_survive_the_merge():
    def build():
        model = Scored()
        model.hparams["kind"] = Kind.SMALL
        model.seen = model.seen.to(torch.int64 if DEVICE == "cpu" else torch.float32)  # all that a GPU can average
        return model

    train(zero(3), WeightAveraging(), AggregateCheckpoint("ours", "last"), build=build)
    train("auto", WeightAveraging(), ModelCheckpoint("theirs", "last"), build=build)
    ours, theirs = (torch.load(f"{folder}/last.ckpt", weights_only=False) for folder in ("ours", "theirs"))
    assert ours["hyper_parameters"] == {"kind": Kind.SMALL}
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(ours[key], theirs[key], check_device=False)


def test_training_goes_on_while_old_files_and_loggers_wait_for_the_merge():
    gate, write, seen = threading.Event(), aggregation.write, {}

    def held_back(state, *where):
        assert state.step == 1 or gate.wait(60)
        write(state, *where)

    class Watching(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            while trainer.global_step == 1 and listing("saved") != ["last.ckpt", "step=1.ckpt"]:
                time.sleep(0.01)
            if trainer.global_step == 3:
                assert wait_until(Path("saved/step=3.ckpt.3.shards").exists, 60)
                seen.update(files=listing("saved"), last=os.readlink("saved/last.ckpt"))  # noqa: PTH115
                threading.Timer(0.5, gate.set).start()
            if trainer.global_step == 4:
                assert gate.is_set()  # the fourth save had to wait

    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            seen.setdefault("uploaded", []).append(torch.load(callback.best_model_path)["global_step"])

    saving = AggregateCheckpoint("saved", "{step}", every_n_train_steps=1, save_last="link")
    with mock.patch.object(aggregation, "write", held_back):
        train(zero(2), Watching(), saving, logger=Uploading("logs"))
    assert seen["files"] == ["last.ckpt", "step=1.ckpt", "step=2.ckpt.2.shards", "step=3.ckpt.3.shards"]
    assert (seen["last"], seen["uploaded"][0], seen["uploaded"][-1]) == ("step=1.ckpt", 1, 5)


@pytest.mark.parametrize("ckpt_path", ["last", "saved/last.ckpt"])
@pytest.mark.exhaustive_but("last")
def test_a_failed_merge_raises_on_every_rank_and_its_shards_resume(ranks, ckpt_path):
    def saving():
        return AggregateCheckpoint("saved", every_n_train_steps=1, save_last=True, save_top_k=0, max_pending=1)

    def fail():
        write = aggregation.write

        def until_step_1(state, *where):
            if state.step > 1:
                raise OSError("No space left on device")
            write(state, *where)

        with (
            mock.patch.object(aggregation, "write", until_step_1),
            pytest.raises(MemOptError, match=r"shards are kept.*No space"),
        ):
            train(zero(3), saving())

    ranks.run(2, fail)
    assert listing("saved") == ["last.ckpt", "last.ckpt.2.shards"]
    assert torch.load("saved/last.ckpt")["global_step"] == 1
    run = train(zero(1), saving(), ckpt_path=ckpt_path, seed=1)
    assert len(run.model.losses) == 3 and listing("saved") == ["last.ckpt"]
    assert_same_weights(run.model, train("auto").model)


def test_resuming_into_another_folder_leaves_the_first_alone():
    train(zero(2), AggregateCheckpoint("first", save_last=True), steps=2)
    before = {name: Path("first", name).read_bytes() for name in listing("first")}
    train(zero(2), AggregateCheckpoint("second", save_last=True), ckpt_path="first/last.ckpt")
    assert {name: Path("first", name).read_bytes() for name in listing("first")} == before


def test_trainable_only_scales_with_the_adapter_and_knows_its_base(ranks, backends):
    def adapted(base_seed):
        head = torch.nn.Linear(128, 61)
        torch.manual_seed(base_seed)
        net = Stack(width=128).requires_grad_(False)
        net.head = head
        return Task(net)

    def check():
        saving = AggregateCheckpoint("saved", "adapter", trainable_only=True)
        train(zero(3), saving, build=lambda: adapted(7), steps=2)
        resumed = train(zero(3), build=lambda: adapted(7), ckpt_path="saved/adapter.ckpt", seed=1)
        assert_same_weights(resumed.model, train(plain(), build=lambda: adapted(7)).model)
        with pytest.raises(MemOptError, match=r"another base model.*net\.embed\.weight"):
            train(zero(2), build=lambda: adapted(8), ckpt_path="saved/adapter.ckpt")

    ranks.run(2, check)
    assert list(torch.load("saved/adapter.ckpt")["state_dict"]) == ["net.head.weight", "net.head.bias"]
    assert Path("saved/adapter.ckpt").stat().st_size < 12 * 129 * 61 + 60_000


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_rank_that_cannot_write_its_shard_ends_all_and_keeps_the_old_folder(ranks, backends):
    def check():
        trainer = train(zero(3, sharded_checkpoints=True), ModelCheckpoint("saved", "last"), steps=1).trainer
        if world()[0] == 1:
            limit_files_to(1000)
        try:
            with pytest.raises(MemOptError, match=r"could not be written.*rank 1.*File too large"):
                trainer.save_checkpoint("saved/last.ckpt")
        finally:
            limit_files_to(resource.RLIM_INFINITY)

    ranks.run(2, check)
    assert listing("saved") == ["last.ckpt"] and open_checkpoint("saved/last.ckpt").step == 1


@pytest.mark.exhaustive
def test_a_rank_that_dies_in_a_save_ends_the_others(ranks, backends):
    def check():
        class Dying(L.Callback):
            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == 2 and trainer.global_rank == 1:
                    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                    limit_files_to(1000)

        strategy = zero(2, sharded_checkpoints=True, timeout=timedelta(seconds=20))
        with pytest.raises(MemOptError, match="Another rank has died"):
            train(
                strategy, Dying(), ModelCheckpoint("saved", "last", every_n_train_steps=1, enable_version_counter=False)
            )

    ranks.run(2, check, timeout=60, dying=[1])
    assert listing("saved") == ["last.ckpt"] and open_checkpoint("saved/last.ckpt").step == 1


_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink")


def _killed_at(point, make_callback, sharded, plugins):
    """Trains for two steps in a child, which gets SIGKILL at file operation number `point` of the second save."""
    gc.freeze()
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == signal.SIGKILL
    remaining = [point]

    def count(event, args):
        if event in _FILE_EVENTS and ("saved" in str(args[0]) or event in ("os.remove", "os.rmdir")):
            remaining[0] -= 1
            if remaining[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    class Arming(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 1:
                while not Path("saved/last.ckpt").exists() or list(Path("saved").glob("*.shards")) + list(
                    Path("saved").glob(".*")
                ):
                    time.sleep(0.005)
                sys.addaudithook(count)

    try:
        train(zero(3, sharded_checkpoints=sharded), Arming(), make_callback(), build=Fixture, steps=2, plugins=plugins)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sharded", "save_last", "stride", "plugins"),
    [
        (AggregateCheckpoint, False, "link", 2, []),
        pytest.param(ModelCheckpoint, True, True, 2, [], marks=pytest.mark.exhaustive),
        (ModelCheckpoint, False, True, 1, []),
        pytest.param(ModelCheckpoint, True, "link", 1, [AsyncCheckpointIO()], marks=pytest.mark.exhaustive),
        pytest.param(ModelCheckpoint, False, True, 1, [AsyncCheckpointIO()], marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.cpu
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(ranks, kind, sharded, save_last, stride, plugins):
    def saving():
        return kind("saved", "{step}", every_n_train_steps=1, save_last=save_last, enable_version_counter=False)

    def check():
        torch.distributed.destroy_process_group()  # each child makes its own
        expected = train(zero(3), build=Fixture, steps=3, default_root_dir="reference").model
        resumed_at = []
        while _killed_at(stride * len(resumed_at), saving, sharded, plugins):
            for name in listing("saved"):
                if not name.startswith("."):
                    read_all(open_checkpoint(Path("saved", name)))
            run = train(zero(1, sharded_checkpoints=sharded), saving(), build=Fixture, steps=3, ckpt_path="last")
            assert_same_weights(run.model, expected)
            assert not list(Path("saved").rglob("*.partial")) + list(Path("saved").glob("*.shards"))
            assert open_checkpoint("saved/last.ckpt").step == 3
            resumed_at.append(3 - len(run.model.losses))
            shutil.rmtree("saved")
        return resumed_at

    [resumed_at] = ranks.run(1, check)
    assert set(resumed_at) == {1, 2}
    assert len(resumed_at) >= (20 if kind is AggregateCheckpoint or sharded else 8)
