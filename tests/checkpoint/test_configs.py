"""Hyper-parameters that are an OmegaConf config, beside plain Lightning."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from omegaconf import DictConfig, OmegaConf

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.errors import MemOptWarning
from tests.support.models import Stack, Task, tokens
from tests.support.training import assert_same_weights, fit, make_trainer, zero

BATCHES = tokens([(4, 8)] * 2)
CONFIG = {"rate": 0.1, "sizes": [1, "${rate}"], "key": "${oc.env:TRACKER_KEY}"}
SECRET = "not-for-the-file"


class Configured(Task):
    def __init__(self, config=None):
        super().__init__(Stack())
        self.config = OmegaConf.create(CONFIG) if config is None else config
        self.save_hyperparameters(self.config)

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint


@pytest.fixture(autouse=True)
def _secret():
    os.environ["TRACKER_KEY"] = SECRET


def assert_as_lightning_saves(path):
    fit(Configured, "auto", BATCHES).trainer.save_checkpoint("plain.ckpt")
    ours, plain = (torch.load(each, weights_only=False) for each in (path, "plain.ckpt"))
    assert ours["hparams_type"] is plain["hparams_type"] is DictConfig
    assert OmegaConf.to_container(ours["hyper_parameters"]) == OmegaConf.to_container(plain["hyper_parameters"])
    assert Configured.load_from_checkpoint(path, weights_only=False).config.sizes == [1, 0.1]
    assert not any(SECRET.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def assert_resumes_untrusted(path, build=Configured):
    resumed = fit(build, zero(0), BATCHES, seed=1, ckpt_path=path, max_epochs=2)
    assert_same_weights(resumed.model, fit(build, "auto", BATCHES, max_epochs=2).model)
    assert resumed.notices == []
    return resumed.model.loaded


@pytest.mark.parametrize("path", ["saved.ckpt", "memory://configs/saved.ckpt"])
def test_a_file_keeps_the_config_and_resumes_as_any_other(path):
    fit(Configured, zero(0), BATCHES).trainer.save_checkpoint(path)
    loaded = assert_resumes_untrusted(path)
    assert loaded["hyper_parameters"] == CONFIG and loaded["state_dict"]._metadata
    if "://" not in path:
        assert_as_lightning_saves(path)


@pytest.mark.exhaustive_but("torch")
def test_shards_and_their_merges_keep_the_config_and_the_sharding_of_a_budget(backends):
    strategy = zero(2, sharded_checkpoints=True, memory_budget="100%")
    run = fit(Configured, strategy, BATCHES, callbacks=[AggregateCheckpoint(".", "merged")], enable_checkpointing=True)
    run.trainer.save_checkpoint("shards.ckpt")
    aggregate("shards.ckpt", "aggregated.ckpt")
    for path in ("merged.ckpt", "aggregated.ckpt"):
        assert_as_lightning_saves(path)
    for path in ("shards.ckpt", "merged.ckpt", "aggregated.ckpt"):
        assert (
            open_checkpoint(path).trainer["memopt"]["sharding"].items()
            > {"stage": 2, "offload": None, "resident": 0}.items()
        )
    assert assert_resumes_untrusted("shards.ckpt")["hyper_parameters"] == CONFIG


@dataclass
class Schema:
    rate: float = 0.1


def test_a_config_with_a_schema_resumes_and_is_merged_as_data():
    def build():
        return Configured(OmegaConf.structured(Schema))

    fit(build, zero(0), BATCHES).trainer.save_checkpoint("saved.ckpt")
    assert assert_resumes_untrusted("saved.ckpt", build)["hyper_parameters"] == {"rate": 0.1}
    with pytest.warns(MemOptWarning, match="Schema, so their configs become dicts"):
        aggregate("saved.ckpt", "merged.ckpt")
    assert torch.load("merged.ckpt")["hyper_parameters"] == {"rate": 0.1}


def test_a_config_that_the_run_may_need_is_not_turned_into_a_dict():
    class Noting(Configured):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = self.config

    fit(Noting, zero(0), BATCHES).trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(MemOptError, match="DictConfig"):
        make_trainer(zero(0)).fit(Noting(), BATCHES, ckpt_path="saved.ckpt")
