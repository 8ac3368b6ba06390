"""A save between two batches of one optimizer step."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_memopt.checkpoint import aggregate
from tests.support.device import DEVICE
from tests.support.models import Residual, Stack, Task, attending, tokens
from tests.support.training import assert_same_weights, fit, plain, planned, zero

SETTINGS = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
BATCHES = tokens([(4, 8)] * 6)


class Saving(L.Callback):
    def __init__(self, *batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index in self.batches:
            trainer.save_checkpoint(f"{index}.ckpt")


def saves_and_resumes(build, strategy, *, other=None, batches=BATCHES, tolerance=1e-5, settings=dict):
    """The resumed run saves again within the same window."""

    def run(strategy, *saves, **rest):
        result = fit(build, strategy, batches, callbacks=[Saving(*saves)], **SETTINGS | settings() | rest)
        assert result.notices == []
        return result.model

    expected = run(plain())
    assert_same_weights(run(strategy(), 3), expected, tolerance)
    assert_same_weights(run((other or strategy)(), 4, ckpt_path="3.ckpt", seed=1), expected, tolerance)
    assert_same_weights(run(strategy(), ckpt_path="4.ckpt", seed=2), expected, tolerance)


@pytest.mark.parametrize("offload", [None, "optimizer"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_under_zero(ranks, backends, stage, offload):
    def strategy():
        return zero(stage, offload=offload, sharded_checkpoints=bool(offload))

    ranks.run(2, saves_and_resumes, Stack, strategy, other=lambda: zero(4 - stage, zero_backend="torch"))


def test_under_tensor_parallelism(ranks):
    expected = fit(attending, "auto", BATCHES, **SETTINGS).model
    ranks.run(2, lambda: fit(attending, planned(), BATCHES, callbacks=[Saving(3)], **SETTINGS).notices)
    for weights in ranks.run(
        2, lambda: fit(attending, planned(), BATCHES, ckpt_path="3.ckpt", seed=1, **SETTINGS).model.state_dict()
    ):
        torch.testing.assert_close(weights, expected.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"memory_budget": "3GiB"}, {"offload": "all", "offload_path": "scratch"}], ids=["budget", "disk"]
)
def test_on_one_device(settings):
    saves_and_resumes(Stack, lambda: zero(None, **settings))


def test_with_a_loss_scale():
    def scaled():
        return {"plugins": [MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, 256))]}

    saves_and_resumes(Stack, lambda: zero(0), settings=scaled, tolerance=1e-4)


def test_merged_shards_keep_the_gradients(backends):
    fit(Stack, zero(2, sharded_checkpoints=True), BATCHES, callbacks=[Saving(3)], **SETTINGS)
    aggregate("3.ckpt", "merged.ckpt")
    resumed = fit(Stack, zero(0), BATCHES, ckpt_path="merged.ckpt", seed=1, **SETTINGS)
    assert_same_weights(resumed.model, fit(Stack, "auto", BATCHES, **SETTINGS).model)


def test_a_checkpoint_between_two_steps_has_no_gradients():
    fit(Stack, zero(0), BATCHES, callbacks=[Saving(1, 2)], **SETTINGS)
    assert [bool(torch.load(f"{index}.ckpt")["memopt"]["gradients"]) for index in (1, 2)] == [True, False]


class ByHand(L.LightningModule):
    """One optimizer takes every third batch, and one of sparse gradients every second."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.table, self.head = nn.Embedding(100, 4, sparse=True), nn.Linear(4, 1)

    def training_step(self, batch, index):
        self.manual_backward(self.head(self.table(batch["input_ids"])).square().mean())
        for optimizer, every in zip(self.optimizers(), (2, 3), strict=True):
            if index % every == every - 1:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.table.parameters(), 0.1), torch.optim.SGD(self.head.parameters(), 0.1)


@pytest.mark.cpu  # the emulator cannot coalesce
def test_manual_optimization():
    expected = fit(ByHand, "auto", BATCHES).model
    fit(ByHand, zero(0), BATCHES, callbacks=[Saving(0, 1, 2)])
    for index in range(3):
        assert_same_weights(fit(ByHand, zero(0), BATCHES, ckpt_path=f"{index}.ckpt", seed=1).model, expected)


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "training_step", "on_after_backward"])
def test_a_batch_that_an_exception_has_cut_short_is_run_again(hook):
    class Failing(Task):
        calls = 0

    def fail(self, *args):
        self.calls += 1
        result = getattr(Task, hook)(self, *args)
        if self.calls == 5:
            raise ZeroDivisionError
        return result

    def build():
        return Stack([Residual(dropout=0.3)])

    setattr(Failing, hook, fail)
    with pytest.raises(ZeroDivisionError):
        fit(
            lambda: Failing(build()),
            zero(0),
            BATCHES,
            callbacks=[OnExceptionCheckpoint(".")],
            enable_checkpointing=True,
            **SETTINGS,
        )
    resumed = fit(build, zero(0), BATCHES, ckpt_path="on_exception.ckpt", seed=1, **SETTINGS)
    assert_same_weights(resumed.model, fit(build, "auto", BATCHES, **SETTINGS).model)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_save_after_a_fit_that_was_stopped_within_a_window(ranks, stage):
    class Stopping(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            trainer.should_stop = index == 4

    def check():
        fit(Stack, zero(stage), BATCHES, callbacks=[Stopping()], **SETTINGS).trainer.save_checkpoint("saved.ckpt")
        resumed = fit(Stack, zero(stage), BATCHES, ckpt_path="saved.ckpt", seed=1, **SETTINGS)
        assert_same_weights(resumed.model, fit(Stack, plain(), BATCHES, **SETTINGS).model)

    ranks.run(2, check)
