"""Signals, sent by a rank to itself in the middle of a step."""

import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric

from lightning_memopt import AggregateCheckpoint, waiting
from lightning_memopt.checkpoint import aggregation
from lightning_memopt.errors import CheckpointError, MemOptWarning
from lightning_memopt.trainer import checkpoint_broadcast, preemption
from lightning_memopt.waiting import wait_until
from tests.support.device import accelerator
from tests.support.models import Stack, Task, tokens
from tests.support.training import WeightAveraging, make_trainer, needs_weight_averaging, plain, world, zero

SETTINGS = {"max_epochs": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": True, "val_check_interval": 4}


class Signalled(L.LightningModule):
    """Seven batches an epoch, so four steps. `interrupt` runs within batch number `at`, counted from 1."""

    def __init__(self, at=None, interrupt=None, *, seed=0, workers=0, manual=False):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.at, self.interrupt, self.workers, self.batches = at, interrupt, workers, 0
        self.automatic_optimization = not manual

    def training_step(self, rows, index):
        self.batches += 1
        if self.batches == self.at:
            self.interrupt()
        loss = self.net(rows).square().mean()
        if not self.automatic_optimization:
            self.manual_backward(loss)
            if index % 3 == 2:
                self.optimizers().step()
        return loss

    def validation_step(self, rows, index):
        self.log("val_loss", self.net(rows).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        rows = torch.randn(14 * world()[1], 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(rows, 2, num_workers=self.workers, multiprocessing_context="fork" if self.workers else None)

    def val_dataloader(self):
        return DataLoader(torch.ones(4, 4), 2)


def raising(number=signal.SIGTERM, on_rank=0):
    return lambda: world()[0] == on_rank and signal.raise_signal(number)


def trainer_with(callback, stage=0):
    return make_trainer(zero(stage), callbacks=[callback], enable_checkpointing=True, **SETTINGS)


def stopped_step(trainer, model):
    with pytest.raises(SIGTERMException):
        trainer.fit(model)
    return trainer.global_step


def unbroken():
    trainer = make_trainer(plain(), **SETTINGS)
    trainer.fit(model := Signalled())
    return model.state_dict()


def assert_carries_on(trainer, expected, ckpt_path="last"):
    trainer.fit(model := Signalled(seed=1), ckpt_path=ckpt_path)
    assert trainer.global_step == 8
    torch.testing.assert_close(model.state_dict(), expected)


def stop_and_carry_on(stage, kind, save_last, moments):
    expected = unbroken()
    for batch, step in moments:
        callbacks = [kind(f"{batch}", save_last=save_last) for _ in range(2)]
        model = Signalled(batch, raising(on_rank=world()[1] - 1))
        assert stopped_step(trainer_with(callbacks[0], stage), model) == step
        assert_carries_on(trainer_with(callbacks[1], stage), expected)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_sigterm_saves_last_at_the_next_step_wherever_it_comes(save_last):
    before = signal.getsignal(signal.SIGTERM)
    stop_and_carry_on(0, ModelCheckpoint, save_last, [(1, 1), (2, 1), (4, 2), (7, 4), (8, 5), (14, 8)])
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "kind"), [(2, AggregateCheckpoint), (3, ModelCheckpoint)])
def test_sigterm_to_one_rank_stops_all_at_the_same_step(ranks, stage, kind):
    ranks.run(2, stop_and_carry_on, stage, kind, True, [(3, 2), (7, 4)])


class SignalledInValidation(Signalled):
    """Rank 0 has one validation batch, and the last rank 20. A plateau and a running maximum depend on them."""

    def __init__(self, signal_at=None, **settings):
        super().__init__(**settings)
        self.signal_at, self.validated, self.losses, self.worst = signal_at, 0, [], MaxMetric()

    def val_dataloader(self):
        return DataLoader(torch.ones(20 if world()[0] == world()[1] - 1 else 1, 4), 1)

    def validation_step(self, rows, index):
        self.validated += 1
        if self.validated == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        self.worst.update(loss := self.net(rows + torch.randn_like(rows)).square().mean())
        self.log("val_loss", loss + self.global_step, sync_dist=True)

    def on_validation_epoch_end(self):
        self.losses.append([self.trainer.callback_metrics["val_loss"].item(), self.worst.compute().item()])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "interval": "step", "strict": False}]


class Averaging(L.Callback):
    """Validates with halved weights, which it puts in place behind autograd's back."""

    def on_validation_start(self, trainer, module):
        for weight in module.parameters():
            weight.data.mul_(0.5)

    def on_validation_end(self, trainer, module):
        for weight in module.parameters():
            weight.data.mul_(2)


def stops_in_validation(stage, build_callbacks=list):
    def trainer(strategy):
        callbacks = [*build_callbacks(), ModelCheckpoint(".", save_last=True, save_top_k=0, every_n_epochs=0)]
        return make_trainer(strategy, callbacks=callbacks, enable_checkpointing=True, **settings)

    settings = SETTINGS | {"val_check_interval": 3, "use_distributed_sampler": False}
    make_trainer(plain(), callbacks=build_callbacks(), **settings).fit(expected := SignalledInValidation())
    assert stopped_step(trainer(zero(stage)), first := SignalledInValidation(24)) == 3
    assert first.validated == (24 if world()[0] == world()[1] - 1 else 2) and len(first.losses) == 1
    trainer(zero(stage)).fit(resumed := SignalledInValidation(seed=1), ckpt_path="last")
    torch.testing.assert_close(resumed.losses, expected.losses[1:])
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())


@pytest.mark.parametrize("averaging", [None, Averaging, pytest.param(WeightAveraging, marks=needs_weight_averaging)])
def test_a_signal_in_a_validation_saves_at_once_and_the_resumed_run_validates(averaging):
    stops_in_validation(0, lambda: [averaging()] if averaging else [])


def test_a_signal_in_the_validation_after_the_last_step():
    def trainer(strategy):
        saving = ModelCheckpoint(".", save_last=True, save_top_k=0, every_n_epochs=0)
        return make_trainer(strategy, callbacks=[saving], enable_checkpointing=True, **SETTINGS, max_steps=2)

    make_trainer(plain(), **SETTINGS, max_steps=2).fit(expected := SignalledInValidation())
    assert stopped_step(trainer(zero(0)), SignalledInValidation(4)) == 2
    trainer(zero(0)).fit(resumed := SignalledInValidation(seed=1), ckpt_path="last")
    assert (resumed.batches, len(resumed.losses)) == (0, 1)
    torch.testing.assert_close(resumed.losses, expected.losses)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_signal_in_a_validation_that_one_rank_has_finished(ranks, backends, stage):
    ranks.run(2, stops_in_validation, stage)


def test_manual_optimization_stops_after_its_own_step():
    model = Signalled(1, raising(), manual=True)
    assert (stopped_step(make_trainer(zero(0)), model), model.batches) == (1, 3)


def by_hand(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


UPDATES = {  # how the module updates its weights, and the batch that it then stops after
    "raw optimizer": (lambda model, index: model.optimizers(use_pl_optimizer=False).step(), 2),
    "raw, with accumulation": (lambda model, index: index % 3 == 2 and model.trainer.optimizers[0].step(), 3),
    "by hand": (lambda model, index: by_hand(model), 2),
    "never": (lambda model, index: None, 5),
}


@pytest.mark.parametrize("update", UPDATES)
def test_manual_optimization_stops_though_lightning_counts_no_step(update, monkeypatch):
    class Uncounted(Signalled):
        def training_step(self, rows, index):
            super().training_step(rows, 0)
            UPDATES[update][0](self, index)

    monkeypatch.setattr(preemption, "_LONGEST_WINDOW", 5)
    model = Uncounted(2, raising(), manual=True)
    assert (stopped_step(make_trainer(zero(0)), model), model.batches) == (0, UPDATES[update][1])


@pytest.mark.parametrize("steps", [2, 8], ids=["at the end", "before a save"])
def test_sigterm_ends_the_wait_for_a_merge_and_the_shards_resume(steps, monkeypatch, capsys):
    def endless(state, destination, progress):
        wait_until(lambda: "to be merged" in capsys.readouterr().err, 30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        for _ in range(3000):
            progress(time.sleep(0.01))

    expected = unbroken()
    callback = AggregateCheckpoint(".", save_last=True, save_top_k=0, every_n_train_steps=2, max_pending=1)
    trainer = make_trainer(zero(2), callbacks=[callback], enable_checkpointing=True, max_steps=steps, **SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr(waiting, "_SECONDS_UNTIL_LONG", 0.1)
        patch.setattr(aggregation, "write", endless)
        assert stopped_step(trainer, Signalled()) == min(steps, 4)
    assert not Path("last.ckpt").exists()
    assert_carries_on(trainer_with(AggregateCheckpoint(".", save_last=True, save_top_k=0)), expected)


def test_loader_workers_outlive_a_signal_to_the_whole_job():
    torch.set_num_threads(torch.get_num_threads())  # a worker then has a second thread from its start
    others = psutil.Process().children()

    def signal_everyone():
        workers = [str(child.pid) for child in psutil.Process().children() if child not in others]
        assert os.system(f"kill -TERM {' '.join(workers)} {os.getpid()}") == 0

    model = Signalled(1, signal_everyone, workers=1)
    assert stopped_step(make_trainer(zero(0), accumulate_grad_batches=6), model) == 1
    assert model.batches == 6  # more than the worker had ready


def test_workers_that_outlast_the_fit_obey_sigterm_again():
    others = psutil.Process().children()
    loader = DataLoader(tokens(), batch_size=None, num_workers=1, persistent_workers=True)
    trainer = make_trainer(zero(0))
    trainer.fit(Task(Stack()), loader)
    iterator = iter(loader)
    next(iterator)
    [worker] = [child for child in psutil.Process().children() if child not in others]
    worker.terminate()
    assert worker.wait(60) == 0


def slurm_trainer():
    rank, size = world()
    os.environ.update(SLURM_JOB_ID="77", SLURM_NODEID="0", SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
    os.environ.update(SLURM_NTASKS=str(size), SLURM_NTASKS_PER_NODE=str(size), PATH=str(Path.cwd()))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return L.Trainer(
        strategy=zero(1), accelerator=accelerator(), devices=size, plugins=[SLURMEnvironment()], **quiet, **SETTINGS
    )


def test_a_failed_requeue_is_reported():
    with pytest.warns(MemOptWarning, match="did not requeue.*scontrol"):
        stopped_step(slurm_trainer(), Signalled(1, raising(signal.SIGUSR1)))
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == 1


@pytest.mark.slow
def test_ranks_that_see_different_checkpoints_take_the_newest(ranks):
    def job():
        rank, expected = world()[0], unbroken()
        for name, batch in (("old", 1), ("new", 5)):
            stopped_step(trainer_with(ModelCheckpoint(name, save_last=True)), Signalled(batch, raising()))
        for paths in (["new/last.ckpt", None], ["old/last.ckpt", "new/last.ckpt"]):
            trainer = make_trainer(zero(0), **SETTINGS)
            assert_carries_on(trainer, expected, paths[rank])
            assert trainer.lightning_module.batches == 8
        with pytest.raises((CheckpointError, FileNotFoundError), match="exist"):
            make_trainer(zero(0), **SETTINGS).fit(Signalled(), ckpt_path="absent.ckpt")

    ranks.run(2, job)


@pytest.mark.slow
def test_a_file_is_sent_to_a_rank_that_cannot_see_it_and_a_folder_is_refused(ranks):
    def job():
        expected = unbroken()
        trainer = make_trainer(zero(1, sharded_checkpoints=True), **SETTINGS | {"max_steps": 1})
        trainer.fit(Signalled())
        trainer.save_checkpoint("folder.ckpt")
        stopped_step(trainer_with(ModelCheckpoint(".", save_last=True)), Signalled(1, raising()))
        look_at = checkpoint_broadcast._look_at if world()[0] == 0 else lambda url: None  # tests/cli has real nodes
        with mock.patch.multiple(checkpoint_broadcast, _look_at=look_at, _CHUNK=1000):
            trainer = make_trainer(zero(2), **SETTINGS)
            assert_carries_on(trainer, expected, "last.ckpt")
            assert (".received" in str(trainer.ckpt_path)) == (world()[0] == 1)
            with pytest.raises(CheckpointError, match="rank 1 cannot see it"):
                make_trainer(zero(1), **SETTINGS).fit(Signalled(), ckpt_path="folder.ckpt")

    ranks.run(2, job)
