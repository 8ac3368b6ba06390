"""On one device the strategy is a drop-in for `strategy="auto"`."""

import copy
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_memopt import MemOptError, MemOptStrategy
from tests.support.device import random_state
from tests.support.models import Residual, Stack
from tests.support.training import assert_same_weights, fit, fit_like_plain, make_trainer, zero


class Noting(L.LightningModule):
    def __init__(self, note=None, **loader):
        super().__init__()
        self.net, self.loader, self.seen = Residual(0.3), loader, []
        self.batch_size, self.lr, self.note = 3, 0.01, note

    def train_dataloader(self):
        return DataLoader(torch.arange(20.0), **{"batch_size": self.batch_size} | self.loader)

    def training_step(self, ids):
        self.seen.append(ids.tolist())
        return self.net(ids.sin()[:, None] * torch.arange(16, device=self.device)).square().mean()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = self.note

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def both(run, strategy=None, **arguments):
    """Runs `run(trainer, model)` under each strategy, and compares the data, the random streams and the weights."""
    outcomes = []
    for each in ("auto", strategy or zero(0, recompute="layer")):
        L.seed_everything(0)
        model, trainer = Noting(**arguments), make_trainer(each, use_distributed_sampler=True, max_epochs=2)
        torch.rand(5)  # a strategy that seeds again would undo this
        result = run(trainer, model)
        outcomes.append((model, (result, model.seen, random_state().tolist())))
    (plain_model, expected), (model, actual) = outcomes
    assert model.seen and actual == expected
    assert_same_weights(model, plain_model)


@pytest.mark.parametrize(
    "loader",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "num_workers": 1, "multiprocessing_context": "fork"},
        {"sampler": WeightedRandomSampler(range(20), 9)},
        {"batch_size": 1, "batch_sampler": [[3, 1], [4, 1, 5]]},
    ],
    ids=["in order", "shuffled", "worker", "weighted", "listed batches"],
)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.exhaustive_but("0-shuffled", "0-weighted", "0-listed batches", "3-in order", "3-shuffled", "3-worker")
def test_data_order_and_random_streams_are_plain_lightnings(loader, stage):
    both(lambda trainer, model: trainer.fit(model), zero(stage, recompute="layer"), **loader)


@pytest.mark.parametrize("tuner", ["scale_batch_size", "lr_find"])
def test_the_tuners_find_the_same_and_leave_the_same_run(tuner):
    def run(trainer, model):
        settings = {"max_trials": 2} if tuner == "scale_batch_size" else {"num_training": 20}
        getattr(Tuner(trainer), tuner)(model, **settings)
        trainer.fit(model)
        return model.batch_size, model.lr

    both(run, shuffle=True)


def test_nobody_sees_a_distributed_run():
    class Looking(L.Callback):
        def on_train_start(self, trainer, model):
            self.seen = dist.is_initialized(), trainer.distributed_sampler_kwargs, trainer.model is model

    strategy, looking = MemOptStrategy(engine="torch"), Looking()
    assert not isinstance(strategy, ParallelStrategy)  # some libraries ask before they build the Trainer
    fit(Stack, strategy, callbacks=[looking])
    assert looking.seen == (False, None, True)
    assert isinstance(strategy, SingleDeviceStrategy) and "ddp" not in repr(strategy).lower()


def test_a_process_group_of_the_users_is_left_alone(ranks):
    def check():
        if dist.get_rank() == 0:  # a collective would hang
            for stage in (0, 1, 3):
                fit_like_plain(Stack, zero(stage), oracle="auto", devices=1).trainer.save_checkpoint("saved.ckpt")
        with pytest.raises(MemOptError, match="in a group of 2"):
            fit(Stack, zero(1, zero_backend="deepspeed"), devices=1)

    ranks.run(2, check)


class Subclassed(MemOptStrategy):
    def barrier(self, *args, **kwargs):
        self.barriers = getattr(self, "barriers", 0) + 1
        super().barrier(*args, **kwargs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
@pytest.mark.parametrize(("devices", "base"), [(1, SingleDeviceStrategy), (2, DDPStrategy)])
def test_a_subclass_and_its_copies_take_the_base_that_suits_the_devices(duplicate, devices, base):
    strategy = duplicate(Subclassed(recompute="layer", find_unused_parameters=True))
    assert type(strategy) is Subclassed
    strategy = duplicate(make_trainer(strategy, devices=devices).strategy)
    assert isinstance(strategy, Subclassed) and isinstance(strategy, base) and type(strategy).__name__ == "Subclassed"
    strategy.barrier()
    assert (strategy.barriers, strategy.world_size) == (1, devices)


def test_a_missing_checkpoint_is_also_a_file_not_found_error():
    with pytest.raises(FileNotFoundError, match=r"not found: absent\.ckpt") as caught:
        fit(Stack, zero(0), ckpt_path="absent.ckpt")
    assert isinstance(caught.value, MemOptError)


def test_objects_are_unpickled_only_from_a_file_that_this_strategy_wrote():
    trainer = make_trainer(zero(0))
    trainer.fit(model := Noting(Path("an object")))
    trainer.save_checkpoint("saved.ckpt")
    trainer.fit(model, ckpt_path="saved.ckpt")
    Path("saved.ckpt").write_bytes(Path("saved.ckpt").read_bytes())
    with pytest.raises(pickle.UnpicklingError):
        trainer.fit(model, ckpt_path="saved.ckpt")
