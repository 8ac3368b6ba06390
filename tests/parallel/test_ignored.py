"""Weights and buffers that DDP is told to ignore stay each rank's own."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_memopt import MemOptError
from tests.support.device import DEVICE
from tests.support.models import Stack, Task, attending, sgd, tokens
from tests.support.training import (
    WeightAveraging,
    assert_same_training,
    assert_same_weights,
    data_world,
    fit,
    fit_like_plain,
    needs_weight_averaging,
    plain,
    planned,
    world,
    zero,
)


class WithOwn(Task):
    def __init__(self, net=None, inner="up", optimizer=None):
        super().__init__(net or Stack(), optimizer)
        self.register_buffer("seen", torch.zeros(()))
        self.gain = nn.Parameter(torch.ones(2))  # DDP does not broadcast it, but by this name still reduces it
        self.own = ["net.head.weight", f"net.blocks.1.{inner}.weight", "seen", "gain"]
        self._ddp_params_and_buffers_to_ignore = self.own
        self.norms = []

    def rank(self):
        return data_world(self.trainer)[0]

    def setup(self, stage):
        for name in self.own:
            self.state_dict()[name].add_(0.1 * self.rank())

    def loss(self, batch):
        self.seen += batch["labels"].sum()
        return super().loss(batch) * self.gain.mean()

    def on_before_optimizer_step(self, optimizer):
        of_all = lambda: nn.utils.get_total_norm([each.grad for each in self.parameters()])  # noqa: E731
        self.norms.append(float(getattr(self.trainer.strategy, "grad_norm", of_all)()))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"stage": 1}, marks=pytest.mark.exhaustive),
        pytest.param({"stage": 2, "offload": "optimizer"}, marks=pytest.mark.exhaustive),
        {"stage": 3, "offload": "all", "sharded_checkpoints": True},
    ],
    ids=str,
)
def test_they_train_save_and_resume_as_under_ddp(ranks, options):
    def check():
        runs = []
        for path, strategy in (("ddp.ckpt", plain), ("zero.ckpt", lambda: zero(**options))):
            first = fit(WithOwn, strategy(), accumulate_grad_batches=2)
            first.trainer.save_checkpoint(path)
            runs.append((first, fit(WithOwn, strategy(), ckpt_path=path, max_epochs=2)))
        for expected, actual in zip(*runs, strict=True):
            assert_same_weights(actual.model, expected.model)
            assert actual.model.norms == pytest.approx(expected.model.norms, rel=1e-5)
        return runs[1][0].model.net.head.weight.detach().cpu()

    assert not torch.allclose(*ranks.run(2, check), atol=0.01)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.exhaustive), 3])
def test_clipping_takes_each_ranks_own_norm(ranks, stage):
    def check():
        expected, actual = (
            fit(lambda: WithOwn(optimizer=sgd), strategy, tokens()[:1], gradient_clip_val=0.1)
            for strategy in (plain(), zero(stage))
        )
        torch.testing.assert_close(actual.model.net.head.weight, expected.model.net.head.weight)
        if world()[0] == 0:
            assert_same_weights(actual.model, expected.model, 1e-6)
            assert "drift apart" in actual.notices[0]

    ranks.run(2, check)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    class Overflowing(WithOwn):
        def on_train_start(self):
            self.net.head.weight.register_hook(lambda each: each * torch.inf if self.rank() else each)

    def check():
        plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=4.0))
        run = fit(Overflowing, zero(1), tokens()[:1], plugins=[plugin])
        assert plugin.scaler.get_scale() == 2 and not run.trainer.optimizers[0].state

    ranks.run(2, check)


@pytest.mark.exhaustive
@needs_weight_averaging
def test_an_average_of_them_is_the_ranks_own(ranks):
    def check():
        expected, actual = (fit(WithOwn, each, callbacks=[WeightAveraging()]) for each in (plain(), zero(3)))
        assert_same_training(actual, expected)

    ranks.run(2, check)


@pytest.mark.parametrize("stage", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
def test_under_tensor_parallelism_they_are_each_groups_own(ranks, stage):
    def check(strategy, path):
        first = fit(lambda: WithOwn(attending(), "out"), strategy())
        first.trainer.save_checkpoint(path)
        second = fit(lambda: WithOwn(attending(), "out"), strategy(), ckpt_path=path, max_epochs=2)
        return [(run.model.state_dict(), run.model.norms) for run in (first, second)]

    expected = ranks.run(2, check, plain, "ddp.ckpt")
    actual = ranks.run(4, check, lambda: planned(stage, sharded_checkpoints=bool(stage)), "split.ckpt")
    torch.testing.assert_close(actual, [expected[rank // 2] for rank in range(4)], rtol=1e-4, atol=1e-5)


def test_what_cannot_stay_its_own_is_refused_by_name(ranks):
    class ByProcess(WithOwn):
        def rank(self):
            return self.global_rank

    class OnlyBuffer(WithOwn):
        def __init__(self):
            super().__init__()
            self.own[:] = ["seen"]

    def check():
        with pytest.raises(MemOptError, match=r"leaves net\.blocks\.1\.out\.weight to each rank"):
            fit(lambda: ByProcess(attending(), "out"), planned())
        with pytest.raises(MemOptError, match=r"DeepSpeed cannot leave .*net\.head\.weight"):
            fit(WithOwn, zero(2, zero_backend="deepspeed"))
        fit_like_plain(OnlyBuffer, zero(2, zero_backend="deepspeed"))

    ranks.run(2, check)
