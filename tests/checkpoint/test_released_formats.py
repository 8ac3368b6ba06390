"""Every layout that a release has written keeps opening and resuming. Add fixtures; never change one."""

import pytest
import torch

from lightning_memopt.checkpoint import open_checkpoint
from tests.checkpoint.test_files import FIXTURES
from tests.fixtures.write import ConfiguredFixture, Fixture
from tests.support.training import assert_same_weights, fit, zero
from tests.support.writers import BATCHES, read_all

LAYOUTS = ["single", "zero1", "zero2", "zero3", "merged", "trainable"]
CONFIGURED = ["budget_config", "budget_config_dcp"]
RELEASED = {"v1": LAYOUTS, "v2": LAYOUTS, "v3": [*LAYOUTS, "dcp"], "v4": [*LAYOUTS, "dcp", *CONFIGURED]}


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in RELEASED for name in RELEASED[version]])
def test_a_released_layout(version, name):
    folder = FIXTURES / version
    weights, moments = read_all(open_checkpoint(folder / f"{name}.ckpt"))
    plain = torch.load(folder / "plain.ckpt")
    frozen = {"net.table"} if name == "trainable" else set()
    torch.testing.assert_close(weights, {key: value for key, value in plain["state_dict"].items() if key not in frozen})
    torch.testing.assert_close(list(moments.values()), list(plain["optimizer_states"][0]["state"].values()))

    expected = fit(Fixture, "auto", BATCHES, ckpt_path=folder / "plain.ckpt", max_epochs=2)
    assert_same_weights(
        fit(Fixture, zero(2), BATCHES, ckpt_path=folder / f"{name}.ckpt", max_epochs=2).model, expected.model
    )


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_released_safetensors_keep_their_checksums(version):
    folder = FIXTURES / version
    state = open_checkpoint(folder / "merged.safetensors")
    assert all(any(weight.checksums()) for weight in state.weights.values())
    torch.testing.assert_close(read_all(state)[0], dict(torch.load(folder / "plain.ckpt")["state_dict"]))


@pytest.mark.parametrize("name", CONFIGURED)
def test_a_released_config_and_sharding(name):
    saved = open_checkpoint(FIXTURES / f"v4/{name}.ckpt").trainer
    assert saved["hyper_parameters"] == ConfiguredFixture.CONFIG
    assert saved["memopt"]["sharding"].items() > {"stage": 2, "offload": None, "resident": 0}.items()
