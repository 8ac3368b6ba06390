"""A user's module, which the tests copy into the working directory. It learns the same on any number of ranks."""

import os
import signal
import time
from pathlib import Path
from typing import Literal

import lightning as L
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def trouble():
    try:
        return Path("trouble").read_text().split()
    except FileNotFoundError:  # the rank that it names may remove it at any moment
        return -1, -1, ""


def wait_for_a_signal():
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    Path("waiting").touch()
    Path("waiting").write_text(signal.Signals(os.read(heard, 1)[0]).name)
    time.sleep(3)  # a step takes its time


def die_in_the_next_upload():
    """Kills every rank once the first part of a large object has arrived."""
    from aiobotocore.client import AioBaseClient

    async def call(client, operation, arguments, usual=AioBaseClient._make_api_call):
        answer = await usual(client, operation, arguments)
        for process in [*psutil.Process().children(), psutil.Process()] * (operation == "UploadPart"):
            process.kill()
        return answer

    AioBaseClient._make_api_call = call


class Toy(L.LightningModule):
    """An epoch has six batches. The file `trouble` holds a rank, a batch counted over all epochs, and a signal.

    In place of a signal, `any` waits for one, and `upload` is a SIGKILL in the next save to a bucket.
    """

    def __init__(self, learning_rate: float, widths: list[int] | None = None, loss: Literal["l1", "l2"] = "l2"):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.learning_rate = learning_rate
        self.is_doomed = False

    def on_save_checkpoint(self, checkpoint):
        if self.is_doomed:
            checkpoint["ballast"] = torch.zeros(5 << 20)

    def on_train_start(self):
        seen = f"{self.learning_rate} {self.trainer.checkpoint_callback.dirpath} {self.global_step}\n"
        root = self.trainer.default_root_dir
        with Path("." if "://" in root else root, f"rank{self.global_rank}").open("a") as file:
            file.write(seen)

    def training_step(self, rows, index):
        rank, batch, name = trouble()
        if (int(rank), int(batch)) == (self.global_rank, 6 * self.current_epoch + index):
            Path("trouble").unlink()
            self.is_doomed = name == "upload"
            own = {"any": wait_for_a_signal, "upload": die_in_the_next_upload}
            own[name]() if name in own else os.kill(os.getpid(), signal.Signals[name])
        self.log("loss", loss := (self.net(rows) - rows[:, :1]).square().mean(), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)

    def train_dataloader(self):
        rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
        if self.trainer.world_size == 1:  # the order that Lightning gives several
            return DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0))
        return DataLoader(rows, 4 // self.trainer.world_size, shuffle=True)
