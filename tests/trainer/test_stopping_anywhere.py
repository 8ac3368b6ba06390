"""Generated runs save in every hook, and each checkpoint must lead to the rest of plain Lightning's unbroken run."""

import os
import random
import warnings
from dataclasses import dataclass, replace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from lightning_memopt.errors import MemOptWarning
from tests.support.loaders import ELASTIC, LOADERS, Numbers
from tests.support.training import make_trainer, plain, world, zero

HOOKS = [
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_validation_start"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"),
]
SCHEDULES = {
    "cosine": lambda optimizer: {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 9), "interval": "step"},
    "milestones": lambda optimizer: {"scheduler": lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5), "frequency": 2},
    "sequence": lambda optimizer: {
        "scheduler": lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.8)], [2]
        ),
        "interval": "step",
    },
    "plateau": lambda optimizer: plateau(optimizer, "val_loss"),
    "plateau by steps": lambda optimizer: plateau(optimizer, "val_loss") | {"interval": "step"},
    "plateau of the epoch's mean": lambda optimizer: plateau(optimizer, "loss"),
}
VALIDATIONS = [{}, {"val_check_interval": 2}, {"val_check_interval": 4, "check_val_every_n_epoch": None}]


def plateau(optimizer, monitor):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.5)
    return {"scheduler": scheduler, "monitor": monitor, "strict": False}


@dataclass(frozen=True)
class Job:
    loader: str
    schedule: str
    validation: dict
    accumulate: int
    workers: int
    is_persistent: bool
    reload_every: int
    patience: int
    stage: int
    backend: str
    is_sharded: bool
    sanity_steps: int
    batch_size: int = 2
    is_noisy: bool = True

    @classmethod
    def generated(cls, seed, loaders):
        draw = random.Random(seed).choice
        stage, workers = draw([0, 0, 1, 2, 3]), draw([0, 0, 0, 1, 2])
        return cls(
            loader=list(loaders)[seed % len(loaders)],
            schedule=list(SCHEDULES)[seed % len(SCHEDULES)],
            validation=draw(VALIDATIONS),
            accumulate=draw([1, 2, 3, "scheduled"]),
            workers=workers,
            is_persistent=bool(workers) and draw([False, True]),
            reload_every=draw([0, 0, 1, 2]),
            patience=draw([1, 9, 9]),
            stage=stage,
            backend=draw(["torch", "torch", "deepspeed"]) if stage else "torch",
            is_sharded=bool(stage) and draw([False, True]),
            sanity_steps=draw([0, 1]),
        )


class Model(L.LightningModule):
    """Notes what each batch, validation and epoch has seen."""

    def __init__(self, job):
        super().__init__()
        self.job, self.events = job, []
        self.net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Dropout(0.3 * job.is_noisy), nn.Linear(5, 1))

    def train_dataloader(self):
        job = self.job
        workers = {"num_workers": job.workers, "multiprocessing_context": "fork"} if job.workers else {}
        numbers = Numbers(job.is_noisy, first=20 * self.current_epoch)
        return LOADERS[job.loader](numbers, job.batch_size, persistent_workers=job.is_persistent, **workers)

    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        workers = workers if self.job.is_persistent else {}
        numbers = Numbers(self.job.is_noisy and not workers, 20 * self.current_epoch, 4)
        return DataLoader(numbers, 2 // world()[1], **workers)

    def training_step(self, batch, index):
        rows = torch.cat([each for each in batch if each is not None]) if isinstance(batch, list) else batch
        self.events.append(("batch", self.current_epoch, self.global_step, self.rate(), rows.tolist()))
        loss = (self.net(rows.sin()) - 1).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(rows), sync_dist=True)
        return loss

    def validation_step(self, rows, index):
        self.log("val_loss", self.net(rows.sin()).square().mean() + self.global_step, sync_dist=True)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("validation", self.current_epoch, self.global_step, self.metric("val_loss"), []))

    def on_train_epoch_end(self):
        self.events.append(("epoch", self.current_epoch, self.global_step, self.metric("loss"), []))

    def rate(self):
        return self.trainer.optimizers[0].param_groups[0]["lr"]

    def metric(self, name):
        return float(self.trainer.callback_metrics[name])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-3)
        return {"optimizer": optimizer, "lr_scheduler": SCHEDULES[self.job.schedule](optimizer)}


class SavingEverywhere(L.Callback):
    """Notes how many events came before each checkpoint."""

    def __init__(self, hooks):
        self.saved = {}
        for hook in hooks:
            setattr(self, hook, lambda trainer, module, *_, hook=hook: self.save(trainer, hook))

    def save(self, trainer, hook):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(path := f"saved/{len(self.saved)}-{hook}.ckpt")
            self.saved[path] = len(trainer.lightning_module.events)


class Noting(ModelCheckpoint):
    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        self.saved[path] = len(trainer.lightning_module.events)


def run(job, *, is_plain=False, saves=(), ckpt_path=None, epochs=None):
    L.seed_everything(5 if ckpt_path else 0, workers=True, verbose=False)
    os.environ["PL_GLOBAL_SEED"] = "0"  # workers are seeded by it
    model, saving = Model(job), SavingEverywhere(saves)
    callbacks = [saving, EarlyStopping("val_loss", patience=job.patience, strict=False)]
    if saves:
        callbacks.append(Noting("saved", "{step}", save_top_k=-1))
        callbacks[-1].saved = saving.saved
    if job.accumulate == "scheduled":
        callbacks.append(GradientAccumulationScheduler({0: 1, 1: 2}))
    trainer = make_trainer(
        plain() if is_plain else zero(job.stage, zero_backend=job.backend, sharded_checkpoints=job.is_sharded),
        callbacks=callbacks,
        enable_checkpointing=bool(saves),
        max_epochs=epochs or max(job.reload_every + 1, 2),
        accumulate_grad_batches=1 if job.accumulate == "scheduled" else job.accumulate,
        reload_dataloaders_every_n_epochs=job.reload_every,
        use_distributed_sampler=job.loader != "buckets",
        num_sanity_val_steps=job.sanity_steps,
        enable_progress_bar=bool(job.sanity_steps),
        **job.validation,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", MemOptWarning)
        trainer.fit(model, ckpt_path=ckpt_path)
    logged_step = {"logged step": trainer.fit_loop.epoch_loop._batches_that_stepped}
    return model.events, {name: value.cpu() for name, value in model.state_dict().items()} | logged_step, saving.saved


def assert_same_events(events, expected, context):
    assert [event[:3] + event[4:] for event in events] == [event[:3] + event[4:] for event in expected], context
    assert [event[3] for event in events] == pytest.approx([event[3] for event in expected], rel=1e-4), context


def resumes_from_everywhere(job):
    expected, weights, _ = run(job, is_plain=True)
    events, saved_weights, saved = run(job, saves=HOOKS)
    assert_same_events(events, expected, str(job))
    torch.testing.assert_close(saved_weights, weights)
    for path, count in saved.items():
        events, resumed_weights, _ = run(job, ckpt_path=path)
        is_over = not events and all(kind == "epoch" for kind, *_ in expected[count:])  # no hook runs at the limit
        assert_same_events(events, [] if is_over else expected[count:], f"{path} {job}")
        torch.testing.assert_close(resumed_weights, weights, msg=lambda text, path=path: f"{job} {path} {text}")


SEEDS = range(int(os.environ.get("MEMOPT_TEST_SEEDS", 22)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.exhaustive_but("2", "5", "8", "10", "18", "20")
def test_on_one_device(seed):
    resumes_from_everywhere(Job.generated(seed, LOADERS))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.exhaustive_but("3", "13", "19")
def test_on_two_ranks(ranks, seed):
    ranks.run(2, resumes_from_everywhere, Job.generated(100 + seed, LOADERS))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.exhaustive_but("1", "6", "9", "14")
def test_on_another_number_of_ranks_or_with_another_batch_size(ranks, seed):
    """The global batch is 4, and the comparison ends with the interrupted epoch."""
    layouts = [(1, 4, 1), (1, 2, 2), (1, 1, 4), (2, 2, 1), (2, 1, 2)]  # ranks, batch size and accumulation
    (size, *before), (other_size, *after) = random.Random(seed).sample(layouts, 2)
    job = replace(Job.generated(200 + seed, ELASTIC), is_noisy=False, validation={}, patience=9)
    job, other = (replace(job, batch_size=each[0], accumulate=each[1]) for each in (before, after))

    def unbroken():
        return run(job, saves=["on_train_batch_end", "on_validation_start"], epochs=2)

    def resumed(epochs):
        return [run(other, ckpt_path=path, epochs=epoch + 1)[0] for path, epoch in epochs.items()]

    def steps(by_rank, epoch):
        """Returns each step's rate and samples, and the validation loss, which shows the weights."""
        found = {}
        for kind, own_epoch, step, value, rows in (event for events in by_rank for event in events):
            if own_epoch == epoch and kind != "epoch":
                found.setdefault((kind, step), [value, []])[1] += rows
        return {key: [pytest.approx(value, rel=1e-5), sorted(rows)] for key, (value, rows) in found.items()}

    results = ranks.run(size, unbroken)
    by_rank, saved = [events for events, *_ in results], results[0][2]
    saved = {path: count for path, count in saved.items() if "step" not in path}  # those end an epoch
    epochs = {path: by_rank[0][count][1] for path, count in saved.items()}
    for (path, count), *again in zip(saved.items(), *ranks.run(other_size, resumed, epochs), strict=True):
        epoch, step = by_rank[0][count][1:3]
        whole, rest, got = (steps(each, epoch) for each in (by_rank, [own[count:] for own in by_rank], again))
        first = "batch", step
        if got.get(first) == whole.get(first):  # a window that does not divide into the new batches is run again
            rest |= {first: whole[first]} if first in whole else {}
        assert got == rest, f"{path} {job} {other}"
