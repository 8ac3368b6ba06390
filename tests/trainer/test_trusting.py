"""Pickled objects: among the hyper-parameters, as in lightning-hydra-template, and in the state that a run needs."""

import pickle
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_memopt import AggregateCheckpoint, MemOptError, ResumeFromShards
from lightning_memopt._compat.lightning import trusting_checkpoints
from lightning_memopt.checkpoint import aggregate
from lightning_memopt.checkpoint.paths import as_path
from tests.support.models import Stack, Task, tokens
from tests.support.training import assert_same_weights, fit, loader, make_trainer, plain, zero

BATCHES = tokens([(4, 8)] * 2)


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)

    def __deepcopy__(self, memo):
        return self


class Template(Task):
    def __init__(self, net, optimizer, note):
        super().__init__(net)
        self.save_hyperparameters(logger=False)

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.parameters())


class Noting(Template):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = Tripwire()


def build(kind=Template):
    return kind(Stack(tied=True), partial(torch.optim.AdamW, lr=0.01, eps=1e-3), Tripwire())


def resumes_without_unpickling(stage, **settings):
    expected = fit(build, plain(), BATCHES, max_epochs=2)
    fit(build, zero(stage, **settings), BATCHES).trainer.save_checkpoint("saved.ckpt")
    resumed = fit(build, zero(stage), BATCHES, seed=1, ckpt_path="saved.ckpt", max_epochs=2)
    assert_same_weights(resumed.model, expected.model)
    assert resumed.model.losses == pytest.approx(expected.model.losses[2:]) and not Path("unpickled").exists()
    return resumed.notices


def test_it_resumes_without_unpickling():
    [notice] = resumes_without_unpickling(0)
    assert "`hyper_parameters` holds objects of tests.support.models.Stack" in notice


@pytest.mark.exhaustive
@pytest.mark.parametrize("sharded", [False, True])
def test_it_resumes_under_zero(ranks, backends, sharded):
    ranks.run(2, resumes_without_unpickling, 3, sharded_checkpoints=sharded)


def test_an_object_that_the_run_may_need_is_refused_by_name():
    fit(partial(build, Noting), zero(0), BATCHES).trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(MemOptError, match=r"holds objects of .*getattr.* pass weights_only=False.*train`\.$") as raised:
        fit(partial(build, Noting), zero(0), BATCHES, ckpt_path="saved.ckpt")
    assert isinstance(raised.value, pickle.UnpicklingError) and not Path("unpickled").exists()


@dataclass
class Decay:
    factor: torch.Tensor


class Keeping(L.Callback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


LAYOUTS = ["file", "shards", "merged in training"]


def save_with(state, layout, path):
    callbacks = [Keeping(state), *[AggregateCheckpoint(path.rpartition("/")[0], "saved")] * (layout == LAYOUTS[2])]
    strategy = zero(2, sharded_checkpoints=layout != "file")
    trainer = fit(Stack, strategy, BATCHES, callbacks=callbacks, enable_checkpointing=len(callbacks) > 1).trainer
    if layout != LAYOUTS[2]:
        trainer.save_checkpoint(path)
    return trainer


def state_from(path, stage=0, *, trusted=False):
    trainer = make_trainer(zero(stage), callbacks=[callback := Keeping()])
    with trusting_checkpoints(trainer, trusted) as trust:
        trainer.fit(Task(Stack()), loader(BATCHES), ckpt_path=path, **trust)
    return callback.state


@pytest.mark.parametrize(
    ("layout", "is_url"), [*((layout, False) for layout in LAYOUTS), ("file", True), ("shards", True)]
)
def test_an_object_of_a_callback_comes_back_as_itself_or_stops_the_run(backends, memory, layout, is_url):
    shared = Decay(torch.tensor(0.5))
    save_with([shared, shared], layout, path := f"{memory if is_url else '.'}/saved.ckpt")
    with pytest.raises(pickle.UnpicklingError, match=r"test_trusting\.Decay under `callbacks`"):
        state_from(path)
    first, second = state_from(path, 2, trusted=True)
    assert first == shared and first is second
    with torch.serialization.safe_globals([Decay]):
        assert state_from(path) == [shared, shared]


@pytest.mark.parametrize(("layout", "is_url"), [("file", False), ("file", True), ("shards", False)])
def test_containers_keep_their_classes(memory, layout, is_url):
    state = [Counter("aab"), OrderedDict(a=1), defaultdict(list, a=[1]), {(1, 2)}, torch.device("cpu"), 1j, b"\xff"]
    save_with(state, layout, path := f"{memory if is_url else '.'}/saved.ckpt")
    assert repr(state_from(path)) == repr(state)


@pytest.mark.parametrize("root", [".", "memory", "bucket"])
def test_a_strategy_trusts_its_own_shards_until_they_change(request, root):
    path = f"{root if root == '.' else request.getfixturevalue(root)}/saved.ckpt"
    trainer = save_with(Decay(torch.tensor(0.5)), "shards", path)
    trainer.validate(dataloaders=loader(BATCHES), ckpt_path=path)
    (file := as_path(path) / "checkpoint/meta.pt").write_bytes(file.read_bytes().replace(b"archive/", b"archivE/"))
    with pytest.raises(pickle.UnpicklingError):
        trainer.validate(dataloaders=loader(BATCHES), ckpt_path=path)


@pytest.mark.filterwarnings("ignore:.*only their class names are kept")
@pytest.mark.parametrize("state", [Decay(torch.tensor(0.5)), Path("a path")])
def test_a_merge_that_left_an_object_out_gives_only_its_tensors(state):
    save_with(state, "shards", "./saved.ckpt")
    aggregate("saved.ckpt", "merged.ckpt")
    aggregate("merged.ckpt", "again.ckpt")
    aggregate("saved.ckpt", "universal", to="deepspeed")
    for path, trusted in (("merged.ckpt", False), ("again.ckpt", True), ("universal", False)):
        with pytest.raises(MemOptError, match=f"left out the objects of .*{type(state).__name__} under `callbacks`"):
            state_from(path, trusted=trusted)
    assert fit(Stack, zero(0), BATCHES, callbacks=[ResumeFromShards("merged.ckpt")]).trainer.global_step == 4


def test_an_object_among_an_optimizers_settings_stops_a_run_that_takes_them():
    def noting():
        return Task(Stack(), lambda model: torch.optim.SGD([{"params": model.parameters(), "decay": Decay(0.5)}], 0.1))

    fit(noting, zero(1, sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(MemOptError, match=r"Decay under `optimizer_states`.*add_safe_globals"):
        fit(noting, zero(0), BATCHES, callbacks=[ResumeFromShards("saved.ckpt")])
    fit(noting, zero(0), BATCHES, callbacks=[ResumeFromShards("saved.ckpt", optimizer=False)])
    with torch.serialization.safe_globals([Decay]):
        resumed = fit(noting, zero(0), BATCHES, ckpt_path="saved.ckpt")
    assert resumed.trainer.optimizers[0].param_groups[0]["decay"] == Decay(0.5)
