"""Offload to disk."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_memopt import MemOptError
from tests.parallel.zero.test_features import Deferred
from tests.support.models import Residual, Stack, Task, tokens
from tests.support.training import assert_same_weights, fit, fit_like_plain, plain, zero

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path("/usr/include/libaio.h").exists(), reason="needs libaio-dev"),
]


def large():
    """DeepSpeed keeps anything under 1 MiB in memory. The first block has more weights than there are swap buffers."""
    net = Stack([nn.Sequential(*(Residual(width=520) for _ in range(3))), Residual(width=520)], width=520)
    net.blocks[1].down.requires_grad_(False)
    return net


class Listing(Task):
    def on_train_batch_end(self, *_):
        self.files = [str(path) for path in Path("swap").rglob("*.swp")]


@pytest.mark.parametrize(
    ("size", "offload", "engine"),
    [pytest.param(1, "all", "ort", marks=pytest.mark.exhaustive), (2, "all", "torch"), (2, "optimizer", "torch")],
)
def test_trains_saves_and_resumes(ranks, size, offload, engine, tmp_path):
    strategy = partial(
        zero, 3, offload=offload, offload_path="swap", layers="net.blocks.?", engine=engine, recompute="layer"
    )

    def check():
        settings = {"validation": tokens()[:1], "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
        run = fit_like_plain(lambda: Listing(large()), strategy(), enable_checkpointing=True, **settings)
        assert any("exp_avg_sq" in name for name in run.model.files)
        assert any("params" in name for name in run.model.files) == (offload == "all")
        run.trainer.save_checkpoint("after.ckpt")

        expected = fit(large, plain(), max_epochs=2, **settings)
        for path in (run.trainer.checkpoint_callback.best_model_path, "after.ckpt"):
            assert_same_weights(
                fit(large, strategy(), ckpt_path=path, max_epochs=2, seed=1, **settings).model, expected.model
            )

    ranks.run(size, check)
    assert list((tmp_path / "swap").iterdir()) == []


def test_a_model_built_in_configure_model(ranks):
    ranks.run(2, lambda: fit_like_plain(lambda: Deferred(large), zero(3, offload="all", offload_path="swap")).notices)


def test_weights_on_disk_can_be_changed_by_hand(ranks):
    class Shrinking(Task):
        def on_train_batch_end(self, *_):
            with getattr(self.trainer.strategy, "gathered_weights", torch.no_grad)():
                for weight in self.parameters():
                    weight.data.mul_(0.9)

    strategy = partial(zero, 3, offload="all", offload_path="swap")
    ranks.run(2, lambda: fit_like_plain(lambda: Shrinking(large()), strategy(), tokens()[:2]).notices)


def test_the_folder_is_removed_after_an_exception(ranks, tmp_path):
    class Failing(Task):
        def on_train_batch_end(self, *_):
            raise KeyError

    def check():
        with pytest.raises(KeyError):
            fit(lambda: Failing(large()), zero(3, offload="all", offload_path="swap"))

    ranks.run(2, check)
    assert list((tmp_path / "swap").iterdir()) == []


@pytest.mark.parametrize(("folder", "cause"), [("/dev/shm", "tmpfs"), ("file/swap", "cannot be written")])
def test_an_unsuitable_folder_is_named(ranks, folder, cause, tmp_path):
    (tmp_path / "file").touch()

    def check():
        with pytest.raises(MemOptError, match=f"offload_path=.*{cause}"):
            fit(Stack, zero(3, offload="all", offload_path=folder))

    ranks.run(2, check)


def test_a_disk_without_room_is_named(ranks, small_disk):
    folder = small_disk("16M")

    def check():
        with pytest.raises(MemOptError, match=r"offload_path=.*MiB free"):
            fit(large, zero(3, offload="all", offload_path=folder))

    ranks.run(2, check)


def test_a_disk_that_fills_during_the_run_is_named(ranks, small_disk):
    folder = small_disk("192M")

    class Filling(Task):
        def on_train_start(self):
            with (folder / "filler").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - 2**18)

    def check():
        with pytest.raises(MemOptError, match=r"offload_path=.*MiB free"):
            fit(lambda: Filling(large()), zero(3, offload="all", offload_path=folder))

    ranks.run(1, check)
