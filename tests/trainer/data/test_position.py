"""Loaders that `test_stopping_anywhere` does not generate, and positions that cannot be restored."""

import itertools
import random
import time
import warnings
from pathlib import Path

import datasets
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_memopt.errors import CheckpointError, MemOptWarning
from lightning_memopt.trainer.data import state
from tests.support.loaders import LOADERS, Numbers, StatefulStream, Stream
from tests.support.training import make_trainer, plain, world, zero

FORK = {"multiprocessing_context": "fork"}


class Noting(L.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.build, self.weight, self.seen = build, nn.Parameter(torch.ones(())), []

    def train_dataloader(self):
        return self.build()

    def training_step(self, batch, index):
        self.seen.append((self.current_epoch, index, batch.tolist(), torch.rand(()).item()))
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def seen(build, step=None, *, strategy=None, module=Noting, warns=False, seed=0, **settings):
    """Resumes from `step`, or else saves each."""
    L.seed_everything(seed, workers=True, verbose=False)
    saving = [] if step or strategy else [ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)]
    settings = {"max_epochs": 2, "callbacks": saving, "enable_checkpointing": bool(saving)} | settings
    with warnings.catch_warnings():
        warnings.simplefilter("always" if warns else "error", MemOptWarning)
        trainer = make_trainer(strategy or zero(0), **settings)
        trainer.fit(model := module(build), ckpt_path=step and f"step={step}.ckpt")
    return model.seen


def assert_resumes(build, steps=None, **settings):
    expected = seen(build, strategy=plain(), **settings)
    assert seen(build, **settings) == expected
    for step in steps or range(1, len(expected)):
        assert seen(build, step, **settings) == expected[step:], step


@pytest.mark.parametrize(
    "build",
    [
        lambda: (torch.tensor([number, random.random()]) for number in itertools.count()),
        lambda: DataLoader(Numbers(True), None, shuffle=True, num_workers=2, persistent_workers=True, **FORK),
        lambda: DataLoader(Stream(Numbers(True)), 2, num_workers=1, persistent_workers=True, **FORK),
    ],
    ids=["generator", "persistent workers", "persistent stream"],
)
def test_what_goes_on_from_an_epoch_that_a_limit_cut_short(build):
    assert_resumes(build, [2, 3, 4], limit_train_batches=3, max_epochs=3)


def test_a_step_that_takes_the_iterator():
    class Fetching(Noting):
        def training_step(self, dataloader_iter):
            (first, index, _), (second, *_) = next(dataloader_iter), next(dataloader_iter)
            return super().training_step(first + second, index)

    assert_resumes(lambda: DataLoader(Numbers(True), 2, shuffle=True), module=Fetching)


def test_used_samples_of_a_map_style_dataset_are_not_loaded_again():
    class Counting(Numbers):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    loaded, loader = [], DataLoader(Counting(False), 2)
    before = dict(vars(loader))
    seen(lambda: loader, max_epochs=1)
    loaded.clear()
    seen(lambda: loader, 4, max_epochs=1)
    assert loaded == [8, 9, 10, 11]
    assert vars(loader) == before | {"worker_init_fn": loader.worker_init_fn}


def test_a_state_that_exists_only_once_the_loader_has_begun():
    class Late:
        start = 0

        def __iter__(self):
            first, self.start = self.start, 0
            for self.row in range(first, 4):
                yield torch.tensor(self.row)

        def state_dict(self):
            return {"next": self.row + 1}

        def load_state_dict(self, state):
            self.start = state["next"]

    assert_resumes(Late, max_epochs=1)


def test_a_batch_sampler_keeps_the_seed_that_lightning_gave_its_sampler(ranks):
    class Batches(BatchSampler):
        pass

    def build():
        return DataLoader(rows := torch.arange(12), batch_sampler=Batches(RandomSampler(rows), 2, False))

    def check():
        assert seen(build, **settings)[2:] == seen(build, 2, seed=1, **settings)

    settings = {"use_distributed_sampler": True}
    ranks.run(2, check)


def test_a_costly_state_is_not_taken_for_each_batch():
    class Slow(StatefulStream):
        def state_dict(self):
            calls.append(time.sleep(0.05))
            return super().state_dict()

    def build():
        return StatefulDataLoader(Slow(Numbers(True, length=40)), 1)

    calls, last = [], [ModelCheckpoint(".", "{step}", every_n_train_steps=30)]
    expected = seen(build, callbacks=last, max_epochs=1)
    assert len(calls) < 10
    assert seen(build, 30, max_epochs=1) == expected[30:]


@pytest.mark.parametrize(("workers", "sets_epoch"), [(0, False), (0, True), (2, False), (2, True)])
@pytest.mark.exhaustive_but("0-False", "0-True", "2-False")
def test_a_hugging_face_stream(workers, sets_epoch):
    class Setting(Noting):
        def on_train_epoch_start(self):
            if sets_epoch:
                self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    def build():
        rows = datasets.Dataset.from_dict({"id": range(20)}).to_iterable_dataset(4).with_format("torch")
        rest = FORK | {"persistent_workers": True} if workers else {}
        return StatefulDataLoader(rows, batch_size=3, num_workers=workers, collate_fn=ids, **rest)

    def ids(rows):
        return torch.tensor([row["id"] for row in rows])

    assert_resumes(build, [3, 7, 8, 10], module=Setting, max_epochs=3)


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (1, 2), (2, 2)])
@pytest.mark.exhaustive_but("1-0", "2-2")
def test_litdata(ranks, size, workers):
    litdata = pytest.importorskip("litdata", reason="`make test-litdata` installs it")
    cache = litdata.streaming.Cache("rows", chunk_size=5)
    for index in range(36):
        cache[index] = index
    cache.done()
    cache.merge()

    def build():
        import litdata

        rows = litdata.StreamingDataset("rows", shuffle=True, transform=lambda row: torch.tensor(row + random.random()))
        return litdata.StreamingDataLoader(rows, batch_size=6 // size, num_workers=workers, **FORK if workers else {})

    ranks.run(size, assert_resumes, build, [2, 3, 6])


class Plain(IterableDataset):
    def __iter__(self):
        return iter(range(12))


def test_a_list_that_a_stream_shuffles_in_place_keeps_its_order_and_stays_out_of_the_checkpoint():
    class Lines(IterableDataset):
        def __init__(self):
            self.lines = [f"secret {number}" for number in range(4)]

        def __iter__(self):
            random.shuffle(self.lines)
            return (int(line[-1]) for line in self.lines)

    assert_resumes(lambda: DataLoader(Lines(), 1), max_epochs=3)
    assert b"secret" not in Path("step=6.ckpt").read_bytes()


def test_a_stream_takes_another_batch_size():
    seen(lambda: DataLoader(Plain(), 4), max_epochs=1)
    resumed = seen(lambda: DataLoader(Plain(), 2), 1, accumulate_grad_batches=2, max_epochs=1)
    assert [(index, rows) for _, index, rows, _ in resumed] == [(n, [2 * n, 2 * n + 1]) for n in range(2, 6)]


@pytest.mark.parametrize("kind", ["stateful stream", "stream", "buckets"])
def test_a_position_that_cannot_be_dealt_out_stops_every_rank_and_the_error_has_a_way_out(ranks, kind):
    class StartingOver(Noting):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["memopt"]["data"]

    def build():
        return LOADERS[kind](Numbers(False), 2 // world()[1])

    def resume():
        with pytest.raises(
            CheckpointError, match=r"training loader, a \w*DataLoader.*ranks from 1 to 2.*on_load_check"
        ):
            seen(build, 2)
        with warnings.catch_warnings(record=True) as caught:
            return seen(build, 2, module=StartingOver, warns=True), [str(each.message) for each in caught]

    seen(build)
    for batches, _ in ranks.run(2, resume):
        assert batches[0][:2] == (0, 2)


def test_a_sampler_that_does_not_repeat_itself_is_named():
    class Unseeded(Sampler):
        def __len__(self):
            return 1000

        def __iter__(self):
            return iter(random.Random().sample(range(1000), 1000))

    def build():
        return DataLoader(torch.arange(1000), 8, sampler=Unseeded())

    seen(build, max_steps=2)
    with pytest.raises(CheckpointError, match="sampler does not give the saved order"):
        seen(build, 2)


def test_a_stream_that_has_become_shorter_is_named():
    seen(lambda: DataLoader(Plain(), 1), max_epochs=1)
    with pytest.raises(CheckpointError, match="ends after 4 of the 8 batches"):
        seen(lambda: DataLoader(Stream(Numbers(False, length=4)), 1), 8)


def test_other_data_starts_over_with_a_warning():
    seen(lambda: DataLoader(torch.arange(8), 2))
    with pytest.warns(MemOptWarning, match="this run has other data"):
        assert seen(lambda: DataLoader(torch.arange(10), 2), 2, warns=True)[0][1:3] == (2, [0, 1])


def test_a_long_stream_that_shares_the_models_random_stream_keeps_a_bounded_log(monkeypatch):
    def build():
        return DataLoader(Stream(Numbers(False)), 1)

    monkeypatch.setattr(state, "_MOST_DRAWS", 3)
    seen(build, max_epochs=1)
    assert len(torch.load("step=9.ckpt")["memopt"]["data"][0]["loaders"][0]["log"]["draws"]) <= 3
    with pytest.warns(MemOptWarning, match="shares a global random stream"):
        seen(build, 9, warns=True)
