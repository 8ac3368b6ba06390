"""Shards and merges at a URL, and folders that cannot be written."""

import os
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import aggregate
from lightning_memopt.selfcheck.processes import free_port
from tests.callbacks.test_aggregate_checkpoint import listing, train
from tests.parallel.zero.test_checkpoints import assert_same_contents
from tests.support.s3 import download, keys
from tests.support.training import plain, world, zero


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
        with pytest.raises(MemOptError, match=r"Rank 1 cannot write shards to memory://own.*does not see"):
            train(zero(2, sharded_checkpoints=True), NeverTraining(), kind("memory://own"))
        assert keys("memory://own") == []

    ranks.run(2, check)


def test_a_rank_that_cannot_reach_the_store_ends_all_before_training(ranks, bucket):
    closed = f"http://127.0.0.1:{free_port()}"

    def check():
        import fsspec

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
