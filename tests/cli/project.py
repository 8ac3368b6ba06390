"""A user's project, and commands that run in it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import lightning as L
import psutil
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, DistributedSampler

from lightning_memopt.cli.config import compose
from lightning_memopt.cli.train import train
from tests.cli.toy import Toy

MINE = ["--config-dir", "conf", "recipe=mine"]
RECIPE = """# @package _global_
defaults: [custom, _self_]
model: {_target_: toy.Toy, learning_rate: 0.01}
strategy: {engine: torch, recompute: "off"}
trainer: {accelerator: cpu, max_epochs: 2, accumulate_grad_batches: 2}
"""


def make_project(folder=".", extra=""):
    Path(folder, "conf/recipe").mkdir(parents=True, exist_ok=True)
    Path(folder, "conf/recipe/mine.yaml").write_text(RECIPE + extra)
    shutil.copy(Path(__file__).with_name("toy.py"), folder)


def train_here(*overrides):
    return train(compose([*MINE, *overrides]))


@contextmanager
def started(command, **environment):
    """A shell command. Whatever it leaves running is killed."""
    path = os.pathsep.join([str(Path("bin").absolute()), str(Path(sys.executable).parent), os.environ["PATH"]])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-c", command], env=os.environ | {"PATH": path} | environment, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def finished(process):
    out, err = process.communicate(timeout=400)
    err = err.replace("Waiting for the other ranks to exit.\n", "")  # said only if the machine is slow
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def shell(command, **environment):
    with started(command, **environment) as process:
        return finished(process)


def saved(run_dir="runs/mine"):
    return torch.load(Path(run_dir, "checkpoints/last.ckpt"))


def assert_as_if_unbroken(run_dir="runs/mine", learning_rate=0.01):
    """The oracle is plain Lightning on one device, with the order of a distributed run."""
    L.seed_everything(0, verbose=False)
    model = Toy(learning_rate)
    rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    model.on_train_start = lambda: None
    model.train_dataloader = lambda: DataLoader(rows, 4, sampler=DistributedSampler(rows, 1, 0))
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    L.Trainer(accelerator="cpu", devices=1, barebones=True, plugins=LightningEnvironment(), **settings).fit(model)
    assert saved(run_dir)["global_step"] == 6
    torch.testing.assert_close(saved(run_dir)["state_dict"], model.state_dict())
