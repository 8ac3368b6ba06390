"""All that the user's code can observe is what it is under plain Lightning, whatever the Trainer and the hooks do."""

import random
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memopt import MemOptStrategy
from lightning_memopt.budget import sharding
from lightning_memopt.errors import PlanningError
from tests.budget.test_controller import tensors_only
from tests.support.device import AMPLE, random_state
from tests.support.training import make_trainer

WIDTH = 256
FEATURES = {  # with how often a scenario has each
    "accumulates later": 0.4,
    "clips later": 0.4,
    "reads gradients after the batch": 0.4,
    "reads gradients in the step": 0.2,
    "reloads": 0.5,
    "validates": 0.5,
    "drops out": 0.5,
    "has no state": 0.3,
    "is manual": 0.15,
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout), nn.Linear(WIDTH, WIDTH))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.mlp[2].p:
            self.calls.data += 1
        return x + self.mlp(x)


def norm_of(module):
    return sum(float(weight.grad.square().sum()) for weight in module.parameters() if weight.grad is not None)


class Module(L.LightningModule):
    """Writes what it sees to a file, which nothing can take back."""

    def __init__(self, features, path):
        super().__init__()
        self.features, self.path, self.shards = features, path, 0
        self.blocks = nn.Sequential(*(Block(0.1 * ("drops out" in features)) for _ in range(8)))
        self.automatic_optimization = "is manual" not in features

    def see(self, event, value=0.0):
        with self.path.open("a") as file:
            print(event, float(value), file=file)

    def train_dataloader(self):
        self.shards += 1
        self.see("loader", self.shards)
        return DataLoader([torch.randn(rows * self.shards, WIDTH) for rows in (32, 96, 16, 48)], None, shuffle=True)

    def val_dataloader(self):
        self.see("validation loader")
        return DataLoader([torch.randn(64, WIDTH)], None)

    def configure_optimizers(self):
        self.see("optimizers")
        kind = torch.optim.SGD if "has no state" in self.features else torch.optim.AdamW
        optimizer = kind(self.parameters(), 1e-3, **{} if kind is torch.optim.SGD else {"eps": 1e-3})
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

    def training_step(self, batch, batch_idx):
        if "reads gradients in the step" in self.features:
            self.see("last gradients", norm_of(self))
        loss = self.blocks(batch).square().mean()
        self.see("loss", loss.item())
        self.log("loss", loss, on_epoch=True, batch_size=1)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        self.see("validation", self.blocks(batch).square().mean().item())

    def on_train_batch_end(self, *_):
        self.see("draw", random.random())
        if "reads gradients after the batch" in self.features:
            self.see("gradients", norm_of(self))

    def on_train_epoch_end(self):
        self.see("logged", self.trainer.callback_metrics["loss_epoch"])
        if self.automatic_optimization and "accumulates later" in self.features:
            self.trainer.accumulate_grad_batches = 2
        if self.automatic_optimization and "clips later" in self.features:
            self.trainer.gradient_clip_val = 0.1


def observed(features, strategy):
    L.seed_everything(0, verbose=False)
    (path := Path("events")).write_text("")
    module, validates = Module(features, path), int("validates" in features)
    settings = {"limit_val_batches": validates, "num_sanity_val_steps": validates, "max_epochs": 2}
    make_trainer(strategy, reload_dataloaders_every_n_epochs=int("reloads" in features), **settings).fit(module)
    events, values = zip(*(line.rsplit(" ", 1) for line in path.read_text().splitlines()), strict=True)
    return events, torch.tensor([*map(float, values)]), module.state_dict(), random_state()


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-5)


@pytest.fixture
def small():
    patch = tensors_only()
    patch.setattr(sharding, "NOTABLE", 1)
    yield
    patch.undo()


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(4, 40))]
)
@pytest.mark.filterwarnings("ignore::lightning_memopt.errors.MemOptWarning")
def test_with_no_options_a_roomy_budget_and_the_smallest(small, seed):
    chance = random.Random(seed)
    features = {name for name, share in FEATURES.items() if chance.random() < share}
    expected = observed(features, "auto")
    assert_same(observed(features, MemOptStrategy()), expected)
    assert_same(observed(features, MemOptStrategy(memory_budget=AMPLE)), expected)

    budgets = ["1MiB"]
    for _ in range(6):  # a larger batch may be refused later, and a hook may want the gradients
        try:
            actual = observed(features, MemOptStrategy(memory_budget=budgets[-1]))
        except PlanningError as error:
            assert "too small" in str(error) or ("`.grad`" in str(error) and any("reads" in each for each in features))
            budgets.append(re.findall(r'memory_budget="(.*?)"', str(error))[-1])
        else:
            break
    assert len(budgets) == len(set(budgets)) > 1
    assert_same(actual, expected)
