"""What a run does to the user's loaders and their workers, beside plain Lightning."""

import gc
import weakref

import lightning as L
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from lightning_memopt import MemOptStrategy
from tests.support.training import make_trainer

MIB = 1 << 20


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = nn.Linear(4, 1), []

    def training_step(self, batch, index):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Reloading(Regression):
    def __init__(self, **settings):
        super().__init__()
        self.settings, self.made = settings, weakref.WeakSet()

    def train_dataloader(self):
        self.made.add(data := TensorDataset(torch.ones(4, 4)))
        return DataLoader(data, 2, shuffle=True, **self.settings)

    def on_train_epoch_end(self):
        gc.collect()
        self.seen.append((len(self.made), len(psutil.Process().children())))
        self.trainer.save_checkpoint("saved.ckpt")


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["alone", "workers"])
def test_reloaded_loaders_and_their_workers_are_freed(workers):
    def alive(strategy):
        gc.collect()
        make_trainer(strategy, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model := Reloading(**workers))
        assert type(model.trainer.train_dataloader.batch_sampler.sampler) is RandomSampler
        return model.seen

    assert alive(MemOptStrategy()) == alive("auto")


class Decoding(TensorDataset):
    """Each sample takes a large buffer for a moment, and tells how much of that stays resident."""

    def __getitem__(self, index):
        before = psutil.Process().memory_info().rss
        torch.ones(100 * MIB, dtype=torch.uint8)
        return torch.ones(4), psutil.Process().memory_info().rss - before


@pytest.mark.cpu
def test_a_worker_returns_what_it_frees_though_the_heap_that_it_inherits_has_wide_gaps():
    class Large(Regression):
        def training_step(self, batch, index):
            scratch = torch.empty(300 * MIB, dtype=torch.uint8)
            self.seen.append((int(batch[1]), torch.empty(40 * MIB, dtype=torch.uint8)))  # above the gap
            del scratch
            return super().training_step(batch, index)

    loader = DataLoader(Decoding(torch.ones(3)), num_workers=1, multiprocessing_context="fork")
    make_trainer(MemOptStrategy(), max_epochs=2).fit(model := Large(), loader)
    assert max(kept for kept, _ in model.seen) < 30 * MIB
