"""A budget below the size of the training state, in a process of its own."""

from functools import partial

import lightning as L
import pytest
import torch

from tests.budget.test_budget_holds import MIB, assert_holds, in_new_process, train
from tests.support.models import Residual, Stack, Task, tokens
from tests.support.training import fit, zero

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

WEIGHTS = 128  # MiB


def wide():
    return Stack([Residual(width=1024) for _ in range(8)], width=1024)


class BuiltLate(Task):
    def __init__(self):
        super().__init__(None, lambda model: torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3))

    def configure_model(self):
        self.net = self.net or wide()


def clipped():
    return {"gradient_clip_val": 0.1, "validation": tokens()[:1], "enable_checkpointing": True}


@pytest.mark.parametrize(
    ("room", "least", "most"), [(2, 3, 4.05), pytest.param(4, 0.1, 2.5, marks=pytest.mark.exhaustive)]
)
def test_what_does_not_fit_goes_to_the_folder(room, least, most):
    report = assert_holds(BuiltLate, tokens()[:3], room=room * WEIGHTS, offload_path="disk", settings=clipped)
    assert least <= report.offloaded_state / MIB / WEIGHTS <= most


@pytest.mark.exhaustive
@pytest.mark.parametrize("sharded", [False, True])
def test_a_resume_from_a_bucket_stays_within_it(bucket, sharded):
    fit(BuiltLate, zero(1, sharded_checkpoints=sharded), tokens()[:1]).trainer.save_checkpoint(f"{bucket}/saved.ckpt")
    resuming = partial(dict, ckpt_path=f"{bucket}/saved.ckpt", max_epochs=2)
    outcome = in_new_process(train, BuiltLate, tokens()[:1], 2 * WEIGHTS, settings=resuming, offload_path="disk")
    assert outcome["peak"] <= outcome["budget"], outcome["report"]
    assert outcome["losses"] == pytest.approx(fit(BuiltLate, "auto", tokens()[:1], max_epochs=2).model.losses[1:])


@pytest.mark.exhaustive
def test_without_a_folder_the_update_moves_into_the_backward_pass_unless_something_needs_the_gradients():
    class Reading(L.Callback):
        def on_before_optimizer_step(self, *_):
            pass

    def smallest(**settings):
        return in_new_process(train, BuiltLate, tokens()[:3], budget=MIB, settings=partial(dict, **settings))[
            "smallest"
        ]

    lowest = smallest()
    assert smallest(callbacks=[Reading()]) - lowest > WEIGHTS * MIB / 2
    assert_holds(BuiltLate, tokens()[:3], budget=lowest)
