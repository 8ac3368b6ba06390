"""A user's module, which the tests copy into the working directory. It learns the same on any number of ranks."""

import os
import signal
from pathlib import Path
from typing import Literal

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Toy(L.LightningModule):
    """An epoch has six batches. The file `trouble` holds a rank, a batch counted over all epochs, and a signal."""

    def __init__(self, learning_rate: float, widths: list[int] | None = None, loss: Literal["l1", "l2"] = "l2"):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.learning_rate = learning_rate

    def on_train_start(self):
        seen = f"{self.learning_rate} {self.trainer.checkpoint_callback.dirpath} {self.global_step}\n"
        with Path(self.trainer.default_root_dir, f"rank{self.global_rank}").open("a") as file:
            file.write(seen)

    def training_step(self, rows, index):
        rank, batch, name = Path("trouble").read_text().split() if Path("trouble").exists() else (-1, -1, "")
        if (int(rank), int(batch)) == (self.global_rank, 6 * self.current_epoch + index):
            Path("trouble").unlink()
            os.kill(os.getpid(), signal.Signals[name])
        self.log("loss", loss := (self.net(rows) - rows[:, :1]).square().mean(), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)

    def train_dataloader(self):
        rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
        if self.trainer.world_size == 1:  # the order that Lightning gives several
            return DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0))
        return DataLoader(rows, 4 // self.trainer.world_size, shuffle=True)
