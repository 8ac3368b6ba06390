"""A step in which an allocation fails is taken back and run again, with plain Lightning's result."""

import copy
import gc
import random

import lightning as L
import pytest
import torch
from torch import nn

from lightning_memopt import MemOptStrategy
from lightning_memopt.device import device_of
from tests.parallel.zero.torch.test_any_module import Gan
from tests.support.device import AMPLE
from tests.support.models import Residual, Stack, Task, tokens
from tests.support.training import assert_same_training, fit, world


class Failures:
    """Counts where no undo can reach."""

    def __init__(self, *at):
        calls = iter(range(1000))
        self.is_due = map(set(at).__contains__, calls).__next__

    def __deepcopy__(self, memo):
        return Failures()

    def __call__(self, *_):
        if self.is_due():
            torch.empty(1 << 50)  # a real failure, in the allocator's words


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, failures):
        ctx.failures = failures
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.failures()
        return gradient, None


class Stateful(Task):
    """Changes all that a step can: buffers, random streams, attributes, its batch, a teacher and logged values."""

    def __init__(self, forward=(), backward=()):
        super().__init__(Stack([Residual(0.3) for _ in range(4)]))
        self.norm, self.teacher = nn.BatchNorm1d(8), copy.deepcopy(self.net.head).requires_grad_(False)
        self.in_forward, self.in_backward, self.steps = Failures(*forward), Failures(*backward), 0

    def loss(self, batch):
        self.steps += 1
        self.teacher.weight.data.lerp_(self.net.head.weight.data, 0.5)
        hidden = self.norm(self.net.embed(batch.pop("input_ids").sub_(1))) * random.random()
        for index, block in enumerate(self.net.blocks):
            hidden = block(Failing.apply(hidden, self.in_backward) if index == 2 else hidden)
        loss = (self.net.head(hidden) - self.teacher(hidden).detach().roll(1)).square().mean() / self.steps
        self.log("mean", loss, on_step=False, on_epoch=True, batch_size=1)
        self.in_forward()
        return loss


class Counting(L.Callback):
    def __init__(self):
        self.losses = []

    def on_before_backward(self, trainer, model, loss):
        self.losses.append(loss.item())


def run_with(strategy, build, **settings):
    random.seed(0)
    run = fit(build, strategy, tokens([(4, 8)] * 6), callbacks=[counting := Counting()], **settings)
    return run, (counting.losses, run.trainer.callback_metrics, run.trainer.global_step)


def roomy(**options):
    return MemOptStrategy(**{"memory_budget": AMPLE, "engine": "torch"} | options)


@pytest.mark.parametrize(
    ("failures", "settings"),
    [
        ({"forward": [2]}, {}),
        ({"backward": [0]}, {"gradient_clip_val": 0.1}),
        ({"backward": [1, 2, 6]}, {"accumulate_grad_batches": 3}),
        ({"forward": [7]}, {"validation": tokens()}),
    ],
    ids=["forward", "backward of the first step", "twice while accumulating", "validation"],
)
def test_the_batch_runs_again_with_the_same_result(failures, settings):
    expected, records = run_with("auto", Stateful, **copy.deepcopy(settings))
    run, own_records = run_with(roomy(), lambda: Stateful(**failures), **settings)
    assert_same_training(run, expected)
    torch.testing.assert_close(own_records, records)
    assert run.report.retried_steps == len(*failures.values())
    [notice] = run.notices
    assert "runs again under a tighter plan" in notice
    if failures == {"backward": [0]}:  # the first step has no plan to tighten
        return
    assert "validation" in settings or {layer.recompute for layer in run.report.layers} != {"off"}


def test_after_the_first_of_two_optimizers_has_stepped():
    def build(*at):
        model, failures = Gan(), Failures(*at)
        model.on_before_backward = lambda loss: failures()
        return model

    expected, records = run_with("auto", build)
    run, own_records = run_with(roomy(), lambda: build(3, 8))
    assert_same_training(run, expected)
    torch.testing.assert_close(own_records, records)
    assert run.report.retried_steps == 2


def test_when_the_tightest_plan_fails_too_the_error_says_so():
    with pytest.raises(RuntimeError, match="allocate") as caught:
        run_with(roomy(), lambda: Stateful(forward=range(100)))
    assert "failed under the tightest plan too" in caught.value.__notes__[0]


def test_on_several_ranks_all_end_with_the_cause(ranks):
    def check():
        with pytest.raises(RuntimeError, match="allocate") as caught:
            fit(lambda: Stateful(backward=[1] * world()[0]), roomy(zero_stage=0))
        return " ".join(caught.value.__notes__)

    assert all("other ranks had gone on" in notes for notes in ranks.run(2, check))


@pytest.mark.cuda
def test_a_first_step_that_fails_for_the_state_beside_it_runs_again_under_offload():
    class Spiking(Task):
        def loss(self, batch):
            self.scratch = torch.empty(spike, dtype=torch.uint8, device=self.device)
            loss, self.scratch = super().loss(batch), None
            return loss

    def build():
        return Spiking(Stack([Residual(width=512) for _ in range(32)], width=512))  # 128 MiB

    spike = 0
    expected = fit(build, "auto", tokens()[:1])
    gc.collect()
    torch.cuda.empty_cache()
    spike = 880 << 20
    with device_of(torch.device("cuda", 0)).limited_to(torch.cuda.memory_reserved() + (1000 << 20)):
        run = fit(build, MemOptStrategy(memory_budget="100%"), tokens()[:1])
    assert_same_training(run, expected)
    assert (run.report.retried_steps, run.report.offload) == (1, "all")
