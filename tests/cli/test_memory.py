"""The budget covers the whole command, and so does the peak that it prints."""

import re
import time
import warnings

import lightning as L
import pytest
import torch

from lightning_memopt.device import HOST, heap
from lightning_memopt.device.footprint import MIB
from tests.cli.project import make_project, train_here
from tests.cli.toy import Toy
from tests.recipes.test_lora import mebibytes

pytestmark = pytest.mark.cpu

ROOM = 300 * MIB


def hoard():
    held = torch.ones(ROOM + 100 * MIB, dtype=torch.uint8)
    time.sleep(0.25)  # until it has been seen
    del held


class Wasteful(Toy):
    def __init__(self, learning_rate: float):
        super().__init__(learning_rate)
        hoard()


class Untidy(Toy):
    def teardown(self, stage):
        hoard()


class Exporter(L.Callback):
    def on_fit_end(self, trainer, module):
        hoard()


@pytest.mark.parametrize(
    ("override", "place"),
    [
        (f"model._target_={__name__}.Wasteful", "before training began, while it ran `Wasteful.__init__`"),
        (f"model._target_={__name__}.Untidy", "after training had ended, while it ran `Untidy.teardown`"),
        (
            f"+callbacks.own._target_={__name__}.Exporter",
            "after training had ended, while it ran `Exporter.on_fit_end`",
        ),
    ],
    ids=["building", "teardown", "export"],
)
def test_an_excess_outside_the_run_is_named_and_counts_in_the_report(override, place, capsys):
    make_project()
    heap.trim()
    if not HOST.reset_peak():
        pytest.skip("the kernel's peak cannot be reset here")
    budget = HOST.in_use() + ROOM
    with warnings.catch_warnings(record=True, action="always") as caught:
        train_here(override, f"strategy.memory_budget={budget}", "trainer.max_steps=1")
    said = [str(each.message) for each in caught if "peaked" in str(each.message)]
    assert re.search(re.escape(place) + r" \(test_memory.py:\d+\)", said[-1])
    assert mebibytes("Measured: SIZE", capsys.readouterr().out) == pytest.approx(HOST.peak() / MIB, abs=8)
