"""A module that keeps its network among its hyper-parameters, as lightning-hydra-template's does."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_memopt import MemOptError
from tests.support.models import Stack, Task, tokens
from tests.support.training import assert_same_weights, fit, plain, zero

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
