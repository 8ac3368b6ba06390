"""Every layout that a release has written keeps opening and resuming. Add fixtures; never change one."""

import pytest
import torch

from lightning_memopt.checkpoint import open_checkpoint
from tests.checkpoint.test_files import FIXTURES
from tests.fixtures.write import Fixture
from tests.support.training import assert_same_weights, fit, zero
from tests.support.writers import BATCHES, read_all


@pytest.mark.parametrize("name", ["single", "zero1", "zero2", "zero3", "merged", "trainable"])
@pytest.mark.parametrize("version", ["v1", "v2"])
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
