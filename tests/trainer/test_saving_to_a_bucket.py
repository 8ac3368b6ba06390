"""Shards and merges at a URL, and folders that cannot be written."""

import gc
import itertools
import os
import re
import signal
import threading
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.selfcheck.processes import free_port
from lightning_memopt.waiting import wait_until
from tests.callbacks.test_aggregate_checkpoint import listing, train
from tests.fixtures.write import Fixture
from tests.parallel.zero.test_checkpoints import assert_same_contents
from tests.support.s3 import download, keys
from tests.support.training import assert_same_weights, plain, world, zero
from tests.support.writers import read_all


class Small(Fixture):
    """Few tensors, as each costs the server a few requests."""

    def training_step(self, *args):
        self.log("score", -float(self.global_step))
        return super().training_step(*args)


def test_shards_replace_and_remove_each_other_as_on_a_disk(ranks, backends, bucket):
    def saving(folder):
        return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last=True)

    ranks.run(2, lambda: train(zero(3, sharded_checkpoints=True), saving(bucket), steps=3).notices)
    train("auto", saving("plain"), steps=3)
    copy = download(bucket)
    assert listing(copy) == listing("plain") and len(listing(copy / "last.ckpt")) == 2
    for name in listing(copy):
        aggregate(copy / name, "merged.ckpt", force=True)
        assert_same_contents("merged.ckpt", Path("plain", name))


@pytest.mark.parametrize("stage", [None, 2])
@pytest.mark.exhaustive_but("2")
def test_aggregate_checkpoint_leaves_the_files_that_it_leaves_on_a_disk(ranks, bucket, stage):
    def run(folder):
        settings = {"every_n_train_steps": 1, "save_last": True, "monitor": "score", "safetensors": True}
        saving = AggregateCheckpoint(folder, "{step}", **settings)
        train(plain() if stage is None else zero(stage), saving, build=Small, steps=2)

    ranks.run(2, lambda: (run(bucket), run("disk")))
    assert keys(bucket) == keys("disk") == ["last.ckpt", "last.safetensors", "step=2.ckpt", "step=2.safetensors"]
    copy = download(bucket)
    assert_same_contents(copy / "last.ckpt", "disk/last.ckpt")
    assert (copy / "last.safetensors").read_bytes() == Path("disk/last.safetensors").read_bytes()


_WRITES = ("PutObject", "CopyObject", "CompleteMultipartUpload", "DeleteObject", "DeleteObjects")


def _killed_at(point, saving, sharded, folder):
    """Trains for two steps in a child, which gets SIGKILL before the second save's write of that number or name."""
    gc.freeze()
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == signal.SIGKILL
    from aiobotocore.client import AioBaseClient

    call, count, is_armed = AioBaseClient._make_api_call, itertools.count(), threading.Event()

    async def counted(client, operation, arguments):
        is_write = is_armed.is_set() and operation in _WRITES
        if is_write and point in (next(count), arguments.get("Key", "").rpartition("/")[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return await call(client, operation, arguments)

    class Arming(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 1:
                assert wait_until(lambda: tops(folder) == {"last.ckpt", "step=1.ckpt"}, 60)
                is_armed.set()

    try:
        AioBaseClient._make_api_call = counted
        train(zero(3, sharded_checkpoints=sharded), Arming(), saving, build=Small, steps=2)
        os._exit(0)
    finally:
        os._exit(1)


def tops(folder):
    return {key.partition("/")[0] for key in keys(folder)}


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("kind", "points"),
    [(ModelCheckpoint, ["latest"]), (ModelCheckpoint, range(99)), (AggregateCheckpoint, range(99))],
    ids=["before latest", "shards", "merged"],
)
@pytest.mark.exhaustive_but("before latest")
def test_a_kill_at_any_write_leaves_a_whole_checkpoint_and_blocks_no_name(ranks, bucket, kind, points):
    def check():
        torch.distributed.destroy_process_group()  # each child makes its own
        expected, resumed_at = train("auto", build=Small, steps=3).model, []
        for point in points:
            folder, sharded = f"{bucket}/{point}", kind is ModelCheckpoint
            first, second = (kind(folder, "{step}", every_n_train_steps=1, save_last=True) for _ in range(2))
            if not _killed_at(point, first, sharded, folder):
                break
            run = train(zero(1, sharded_checkpoints=sharded), second, build=Small, steps=3, ckpt_path="last")
            assert_same_weights(run.model, expected)
            resumed_at.append(3 - len(run.model.losses))
            # ModelCheckpoint numbers a name that is taken by a whole checkpoint, and forgets that one.
            assert {"last.ckpt", "step=3.ckpt"} <= tops(folder), (point, keys(folder))
            for name in tops(folder):
                assert re.fullmatch(r"(last|step=\d(-v1)?)\.ckpt", name), (point, keys(folder))
                read_all(open_checkpoint(f"{folder}/{name}"))
                assert len(tops(f"{folder}/{name}")) == 2 or not sharded
            assert open_checkpoint(f"{folder}/last.ckpt").step == 3
        return resumed_at

    [resumed_at] = ranks.run(1, check, timeout=900)
    assert resumed_at == [1] if len(points) == 1 else set(resumed_at) == {1, 2} and len(resumed_at) > 12


class NeverTraining(L.Callback):
    def on_train_batch_start(self, *_):
        raise AssertionError("it has begun to train")


@pytest.mark.parametrize("kind", [ModelCheckpoint, AggregateCheckpoint])
def test_a_folder_that_cannot_be_written_is_refused_before_training(ranks, bucket, kind):
    Path("file").touch()

    def check():
        strategies = [lambda: zero(2)] + [plain] * (kind is AggregateCheckpoint)
        for folder, cause in (("file/saved", "Not a directory"), (f"{bucket}-typo/saved", "does not exist")):
            for strategy in strategies:
                with pytest.raises(MemOptError, match=f"Checkpoints cannot be written to .*saved: .*{cause}"):
                    train(strategy(), NeverTraining(), kind(folder))
        with pytest.raises(MemOptError, match=r"Rank 1 cannot write shards to memory://unshared.*does not see"):
            train(zero(2, sharded_checkpoints=True), NeverTraining(), kind("memory://unshared"))
        assert keys("memory://unshared") == []

    ranks.run(2, check)


def test_a_rank_that_cannot_reach_the_store_ends_all_before_training(ranks, bucket):
    closed = f"http://127.0.0.1:{free_port()}"

    def check():
        store = fsspec.get_filesystem_class("s3")
        if world()[0]:
            os.environ |= {"AWS_ENDPOINT_URL": closed, "AWS_MAX_ATTEMPTS": "1"}
            store.retries = 1
        store.clear_instance_cache()
        try:
            with pytest.raises(MemOptError, match=r"Rank 1 cannot write shards.*connect"):
                train(zero(2), NeverTraining(), AggregateCheckpoint(bucket))
        finally:
            store.clear_instance_cache()

    ranks.run(2, check)
    assert keys(bucket) == []


def test_a_run_that_never_saves_makes_no_folder():
    train(zero(2), ModelCheckpoint("a/b", every_n_train_steps=9), steps=1)
    assert listing(".") == []
