"""Resuming from sharded and foreign checkpoints, and in the middle of an epoch."""

import random
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import aggregate
from tests.checkpoint.test_files import FIXTURES
from tests.fixtures.write import SAMPLES, accumulate, count_samples
from tests.support.device import DEVICE
from tests.support.foreign import written_by
from tests.support.models import ConvNet, Residual, Stack, Task, images, sgd
from tests.support.training import assert_same_weights, fit, make_trainer, plain, world, zero
from tests.support.writers import (
    BATCHES,
    Assorted,
    assert_exact,
    deepspeed_job,
    start_deepspeed,
    to_universal,
)


@pytest.fixture(scope="module")
def unbroken():
    return fit(Assorted, "auto", BATCHES, max_epochs=2).model


def resume(path, stage, **settings):
    run = fit(Assorted, zero(stage, **settings), BATCHES, ckpt_path=path, max_epochs=-1, max_steps=6, seed=1)
    assert run.notices == []
    return run.model.state_dict(), run.model.losses


def assert_carries_on(results, unbroken):
    for weights, _ in results:
        torch.testing.assert_close(weights, unbroken.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        torch.tensor([losses for _, losses in results]).mean(0), torch.tensor(unbroken.losses[3:])
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.exhaustive_but("torch-2")
def test_our_shards_resume_on_any_number_of_ranks(ranks, unbroken, backends, stage):
    settings = {"callbacks": [ModelCheckpoint(".", "saved")], "enable_checkpointing": True}
    ranks.run(2, lambda: fit(Assorted, zero(stage, sharded_checkpoints=True), BATCHES, **settings).notices)
    assert Path("saved.ckpt/checkpoint").is_dir()
    assert_carries_on([resume("saved.ckpt", 0)], unbroken)
    assert_carries_on(ranks.run(3, resume, "saved.ckpt/checkpoint", 4 - stage, offload="optimizer"), unbroken)
    assert_carries_on(ranks.run(4, resume, "saved.ckpt", stage), unbroken)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.exhaustive_but("3")
def test_bare_deepspeed_and_universal_bring_step_moments_and_schedule(ranks, unbroken, stage):
    written_by(deepspeed_job, 2, "saved", stage)
    to_universal("saved/global_step3", "converted/universal")
    aggregate("saved", "merged.ckpt")
    assert_carries_on(ranks.run(3, resume, "saved", 2), unbroken)
    assert_carries_on(ranks.run(3, resume, "converted/universal", 3), unbroken)
    assert_carries_on([resume("merged.ckpt", 0)], unbroken)


class DeepSpeedOnCPU(DeepSpeedStrategy):
    """Lightning's own, past its three checks for a GPU."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        start_deepspeed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        return deepspeed.initialize(config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler)[:2]


def test_what_lightnings_deepspeed_strategy_writes(ranks, unbroken):
    def save():
        import deepspeed

        config = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}, "gradient_clipping": 0}
        callbacks = [AggregateCheckpoint("merged", "last")]
        strategy = DeepSpeedOnCPU(config=config | {"train_micro_batch_size_per_gpu": 6})
        fit(Assorted, strategy, BATCHES, callbacks=callbacks, enable_checkpointing=True).trainer.save_checkpoint(
            "saved.ckpt"
        )
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None

    ranks.run(2, save)
    assert_carries_on(ranks.run(3, resume, "saved.ckpt", 3), unbroken)
    assert [path.name for path in Path("merged").iterdir()] == ["last.ckpt"]
    assert_carries_on([resume("merged/last.ckpt", 1)], unbroken)


def test_weights_alone_resume_with_a_warning(unbroken):
    fit(Assorted, "auto", BATCHES).trainer.save_checkpoint("saved.ckpt")
    aggregate("saved.ckpt", "saved.safetensors")
    run = fit(Assorted, zero(2), BATCHES, ckpt_path="saved.safetensors", seed=1)
    assert run.model.losses[0] == pytest.approx(unbroken.losses[3]) and "optimizer starts afresh" in run.notices[0]


def test_missing_extra_and_misshapen_tensors_are_listed(ranks):
    def other():
        model = Assorted()
        model.net.renamed, model.net.gain = model.net.gain, None
        model.net.head.bias = nn.Parameter(torch.zeros(3))
        return model

    def check():
        fit(Assorted, zero(3, sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("saved.ckpt")
        with pytest.raises(
            MemOptError, match=r"(?s)Missing.*net\.renamed.*Not in.*net\.gain.*head\.bias \(\[61\] for \[3\]"
        ):
            fit(other, zero(3), ckpt_path="saved.ckpt")

    ranks.run(2, check)


def test_batch_statistics_are_rank_0s(ranks):
    def check():
        fit(ConvNet, zero(3, sharded_checkpoints=True), images(size=6)).trainer.save_checkpoint("saved.ckpt")
        return fit(ConvNet, plain(), images(size=6)).model.state_dict()

    expected = ranks.run(3, check)[0]
    aggregate("saved.ckpt", "merged.ckpt")
    torch.testing.assert_close(torch.load("merged.ckpt")["state_dict"], expected)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.exhaustive_but("torch-True")
def test_loss_scale_callbacks_and_the_modules_own_state_carry_on(ranks, backends, sharded):
    class Remembering(Assorted):
        def on_train_epoch_end(self):
            self.log("flat", 1.0)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["moved"] = checkpoint["state_dict"].pop("net.gain")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.gain"] = checkpoint["moved"].mul_(2) / 2

    def run(**settings):
        scaler, stopping = torch.amp.GradScaler(DEVICE, 256, growth_interval=4), EarlyStopping("flat", patience=9)
        settings |= {"plugins": [MixedPrecision("16-mixed", DEVICE, scaler)], "callbacks": [stopping]}
        done = fit(Remembering, zero(3, sharded_checkpoints=sharded), BATCHES, **settings)
        done.trainer.save_checkpoint("saved.ckpt")
        return done.model.state_dict(), scaler.state_dict(), stopping.wait_count

    def check():
        expected = run(max_epochs=3)
        run(max_epochs=2)
        assert_exact(run(max_epochs=3, ckpt_path="saved.ckpt", seed=1), expected)

    ranks.run(2, check)


# The position in the data


class Counting(L.LightningModule):
    """Notes each sample and random number that it sees."""

    def __init__(self):
        super().__init__()
        self.net = Residual(dropout=0.5)
        self.seen, self.drawn = [], []

    def training_step(self, ids, batch_idx):
        self.seen.append((self.current_epoch, ids.flatten().tolist()))
        self.drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))
        return (
            self.net(ids.view(-1, 1).float().sin().expand(-1, 16) * torch.arange(16, device=self.device))
            .square()
            .mean()
        )

    def validation_step(self, ids, batch_idx):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def count(
    length=23,
    batch_size=2,
    *,
    seed=0,
    ckpt_path=None,
    save=None,
    stage=2,
    strategy=None,
    sharded=False,
    loader=None,
    validate=False,
    **settings,
):
    L.seed_everything(seed)
    model = Counting()
    callbacks = [ModelCheckpoint(".", "{step}", save_top_k=-1, **save)] if save else []
    settings = {"max_epochs": 3, "use_distributed_sampler": True, "enable_checkpointing": bool(save)} | settings
    trainer = make_trainer(strategy or zero(stage, sharded_checkpoints=sharded), callbacks=callbacks, **settings)
    torch.manual_seed(seed + world()[0])
    data = DataLoader(torch.arange(length), batch_size, **{"shuffle": True} | (loader or {}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data, DataLoader(torch.arange(4)) if validate else None, ckpt_path=ckpt_path)
    model.warnings = [str(warning.message) for warning in caught]
    if not save:
        trainer.save_checkpoint("final.ckpt")
    return model


def ids_of(models, epoch):
    return sorted(sample for model in models for seen_in, ids in model.seen if seen_in == epoch for sample in ids)


@pytest.mark.parametrize(
    ("save", "step", "validate"),
    [
        ({"every_n_train_steps": 1}, 8, False),
        ({"every_n_train_steps": 1}, 12, False),
        ({"every_n_epochs": 1}, 12, False),
        ({"every_n_epochs": 1}, 12, True),
        ({"save_on_train_epoch_end": False}, 12, True),
        (None, 8, False),
        (None, 12, False),
    ],
    ids=[
        "mid-epoch",
        "last batch",
        "epoch end",
        "epoch end after validation",
        "validation end",
        "after max_steps",
        "after fit",
    ],
)
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 18}], ids=["epochs", "steps"])
def test_at_the_same_size_samples_and_random_streams_are_the_unbroken_runs(ranks, save, step, validate, limit):
    def check():
        expected = count(save=save, validate=validate, **limit)
        if not save:
            count(max_steps=step)
        path = f"step={step}.ckpt" if save else "final.ckpt"
        resumed = count(ckpt_path=path, seed=5, validate=validate, **limit)
        assert (resumed.seen, resumed.drawn) == (expected.seen[step:], expected.drawn[step:])
        assert_same_weights(resumed, expected, 0)
        assert not [message for message in resumed.warnings if "resum" in message]

    ranks.run(2, check)


@pytest.mark.parametrize(
    ("length", "size", "batch_size", "loader"),
    [
        (23, 3, 2, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}),
        (21, 3, 2, {}),
        (21, 4, 1, {}),
        (23, 1, 3, {}),
        (23, 3, None, {}),
    ],
)
@pytest.mark.exhaustive_but("23-3-2-loader0", "23-1-3-loader3", "23-3-None-loader4")
def test_at_another_size_each_sample_of_the_epoch_is_seen_once(ranks, length, size, batch_size, loader):
    first = ranks.run(2, count, length, save={"every_n_train_steps": 8}, sharded=True, max_steps=8)
    second = ranks.run(size, count, length, batch_size, ckpt_path="step=8.ckpt", seed=5, loader=loader)
    assert ids_of(first + second, epoch=1) == list(range(length))
    assert set(ids_of(second, epoch=2)) == set(range(length))
    now = size * (batch_size or 1)
    assert any(f"from 4 samples a step to {now}" in message for message in second[0].warnings) == (now != 4)


def test_an_epoch_that_is_resumed_twice(ranks):
    first = ranks.run(2, count, 29, max_steps=2)
    second = ranks.run(3, count, 29, ckpt_path="final.ckpt", max_steps=3)
    third = ranks.run(2, count, 29, ckpt_path="final.ckpt", max_epochs=1)
    assert ids_of(first + second + third, epoch=0) == list(range(29))


@pytest.mark.parametrize("save", [{"every_n_train_steps": 6}, {"save_on_train_epoch_end": False}])
def test_a_finished_epoch_is_followed_by_a_whole_one_on_fewer_ranks(ranks, save):
    ranks.run(2, count, save=save, validate=True, max_epochs=1)
    resumed = count(ckpt_path="step=6.ckpt", validate=True, max_epochs=2)
    assert (ids_of([resumed], epoch=0), ids_of([resumed], epoch=1)) == ([], list(range(23)))


# One device, where the loader keeps its own sampler


def own_generator(seed):
    return {"generator": torch.Generator().manual_seed(seed)}


WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda seed: {},
    "in order": lambda seed: {"shuffle": False},
    "own generator": own_generator,
    "worker": lambda seed: WORKER,
    "own generator, worker, drop_last": lambda seed: own_generator(seed) | WORKER | {"drop_last": True},
}


@pytest.mark.parametrize("batch_size", [5, None])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.exhaustive_but(
    "shuffled-5",
    "shuffled-None",
    "in order-5",
    "own generator-None",
    "worker-None",
    "own generator, worker, drop_last-5",
)
def test_on_one_device_a_resumed_run_is_the_unbroken_run_of_plain_lightning(kind, batch_size):
    def run(seed=0, **settings):
        loader = {name: value for name, value in LOADERS[kind](seed).items() if batch_size or name != "drop_last"}
        return count(23 if batch_size else 4, batch_size, seed=seed, loader=loader, **settings)

    expected = run(strategy="auto")
    steps = len(expected.seen) // 3
    assert run(stage=0, save={"every_n_train_steps": 1}).seen == expected.seen
    for step in (2, steps, steps + 1):
        resumed = run(5, stage=0, ckpt_path=f"step={step}.ckpt")
        assert (resumed.seen, resumed.drawn) == (expected.seen[step:], expected.drawn[step:])
        assert_same_weights(resumed, expected, 1e-7)  # Adam is fused
        assert not [message for message in resumed.warnings if "resum" in message]


def test_a_plateau_scheduler_steps_at_the_end_of_a_resumed_epoch():
    class OnPlateau(Task):
        def on_train_epoch_end(self):
            self.log("flat", 1.0)

        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := sgd(self), patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "flat"}]

    def run(strategy, **settings):
        return fit(lambda: OnPlateau(Stack()), strategy, max_epochs=3, **settings)

    run(zero(0), max_steps=2).trainer.save_checkpoint("saved.ckpt")
    assert_same_weights(run(zero(0), ckpt_path="saved.ckpt").model, run("auto").model)


def test_a_due_hook_that_lacks_what_the_steps_gathered_does_not_end_the_run():
    class Reducing(Task):
        def on_train_epoch_end(self):
            torch.stack([torch.as_tensor(loss) for loss in self.losses])

    def run(strategy, **settings):
        return fit(lambda: Reducing(Stack()), strategy, max_epochs=2, **settings)

    run(
        zero(0),
        callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)],
        enable_checkpointing=True,
    )
    resumed = run(zero(0), ckpt_path="step=4.ckpt")
    assert_same_weights(resumed.model, run("auto").model)
    assert ["Reducing.on_train_epoch_end was due" in notice for notice in resumed.notices] == [True]


@pytest.mark.parametrize("kind", ["shuffled", "in order", "own generator"])
def test_an_epoch_goes_from_one_device_to_several_and_back(ranks, kind):
    first = count(29, 3, stage=0, loader=LOADERS[kind](0), max_steps=2)
    second = ranks.run(2, lambda: count(29, ckpt_path="final.ckpt", seed=5, loader=LOADERS[kind](5), max_steps=4))
    third = count(29, ckpt_path="final.ckpt", seed=6, stage=0, loader=LOADERS[kind](6), max_steps=6)
    fourth = count(29, ckpt_path="final.ckpt", seed=7, stage=0, loader=LOADERS[kind](7), max_epochs=2)
    assert ids_of([first, *second, third, fourth], epoch=0) == ids_of([fourth], epoch=1) == list(range(29))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "saved",
    [
        "v1-mid-epoch/one",
        "v1-mid-epoch/two",
        "v2/mid_epoch_one",
        "v2/mid_epoch_two",
        "v3/mid_epoch_one",
        "v3/mid_epoch_two",
        "v4/mid_epoch_one",
        "v4/mid_epoch_two",
    ],
)
def test_a_released_checkpoint_goes_on_in_mid_epoch(ranks, saved, size):
    path = FIXTURES / f"{saved}.ckpt"
    seen = ranks.run(size, lambda: count_samples(ckpt_path=path, seed=5).seen)
    assert sorted(sum(seen, torch.load(path)["seen"])) == list(range(SAMPLES))


@pytest.mark.cpu  # it has that device's random streams
@pytest.mark.parametrize("name", ["mid_window", "mid_window_dcp", "mid_window_zero2"])
def test_a_released_checkpoint_goes_on_within_a_step(ranks, name):
    def check():
        expected, resumed = accumulate(plain()), accumulate(zero(0), ckpt_path=FIXTURES / f"v4/{name}.ckpt")
        assert resumed.seen == expected.seen[3:]
        assert_same_weights(resumed, expected)

    ranks.run(2, check)
