"""A worker that is spawned gets a DataModule's method by pickle, and with it the running Trainer."""

import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import DataLoader

from lightning_memopt import AggregateCheckpoint, MemOptStrategy, MemoryReport
from lightning_memopt._compat.scoped import methods
from tests.support.device import DEVICE
from tests.support.models import VOCABULARY, Stack, Task, tokens
from tests.support.training import assert_same_weights, make_trainer, plain, zero


def as_in_a_worker(value):
    """On a CPU this also moves the tensors to shared memory. The emulator cannot share a GPU's."""
    pickler = ForkingPickler if DEVICE == "cpu" else pickle
    return pickler.loads(pickler.dumps(value))


class Masking(L.LightningDataModule):
    """Collates by the Trainer's epoch, and at random."""

    def __init__(self, **settings):
        super().__init__()
        self.settings = settings

    def collate(self, rows):
        trainer = self.trainer if self.settings else as_in_a_worker(self).trainer
        batch = (torch.stack(rows) + trainer.current_epoch + torch.randint(2, ())) % VOCABULARY
        return {"input_ids": batch, "labels": batch}

    def train_dataloader(self):
        return DataLoader(tokens()[0]["input_ids"], 2, shuffle=True, collate_fn=self.collate, **self.settings)


class Validating(Masking):
    def val_dataloader(self):
        return DataLoader(tokens()[0]["input_ids"], 4, collate_fn=self.collate)


def fit(strategy, data, ckpt_path=None, **settings):
    L.seed_everything(0, verbose=False)
    model = Task(Stack())
    make_trainer(strategy, max_epochs=2, **settings).fit(model, data, ckpt_path=ckpt_path)
    return model


def saving(kind=ModelCheckpoint):
    callbacks = [kind("saved", "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True), MemoryReport()]
    return {"callbacks": callbacks, "enable_checkpointing": True, "logger": L.pytorch.loggers.CSVLogger(".")}


OPTIONS = [
    {},
    {"recompute": "layer"},
    {"memory_budget": "8GiB"},
    {"zero_stage": 3, "offload": "all", "offload_path": "x"},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_running_trainer_can_be_pickled(options):
    expected = fit("auto", Validating())
    assert_same_weights(
        fit(MemOptStrategy(**options), Validating(), plugins=[AsyncCheckpointIO()], **saving()), expected
    )
    resuming = saving(AggregateCheckpoint) | {"ckpt_path": "saved/step=2.ckpt"}
    assert_same_weights(fit(MemOptStrategy(**options), Validating(), **resuming), expected)


def test_a_copy_has_the_method_from_before_ours():
    usual, own = L.Callback(), L.Callback()
    own.state_dict = partial(dict, kept=1)
    with methods(usual, state_dict=list), methods(own, state_dict=list):
        assert [as_in_a_worker(each).state_dict() for each in (usual, own)] == [{}, {"kept": 1}]


@pytest.mark.exhaustive_but("torch")
def test_also_on_two_ranks(ranks, backends):
    def run():
        expected = fit(plain(), Validating())
        for stage in (0, 2, 3):
            assert_same_weights(fit(zero(stage), Validating()), expected)

    ranks.run(2, run)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.exhaustive
def test_spawned_workers_give_the_batches_of_plain_lightning_also_after_a_resume():
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    expected = fit("auto", Masking(**spawned))
    assert_same_weights(fit(MemOptStrategy(), Masking(**spawned), **saving()), expected)
    assert_same_weights(fit(MemOptStrategy(), Masking(**spawned), ckpt_path="saved/step=3.ckpt"), expected)
