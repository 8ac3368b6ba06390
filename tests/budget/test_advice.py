"""The budgets that follow from one measured step."""

from dataclasses import replace

import pytest
from torch import nn

from lightning_memopt.budget.advice import Call, MeasuredStep, Moment, measured_search, smaller_plans
from lightning_memopt.budget.plan import UNSHARDED, Hardware, Sharding
from lightning_memopt.budget.state import state_of

GIB = 2**30
CPU, GPU = Hardware("cpu", "torch"), Hardware("cuda", "torch")
BLOCKS = {f"block{index}": nn.Linear for index in range(10)}
ON_HOST, ON_DISK = Sharding(1, "optimizer", "torch"), Sharding(3, "all", "torch")


def state(gibibytes):
    layers = nn.ModuleList(nn.Linear(2**12, 2**12, bias=False, device="meta") for _ in range(16 * gibibytes))
    return state_of(layers, dict(layers.named_children()), [], CPU)


def step(saved, reached=10):
    """Of ten blocks, each of which keeps a tenth under recompute. It is cut short after the forward of some."""
    moments = [Moment(index * saved // 2, 0, True) for index in range(2 * reached + 1)]
    calls = [Call(name, saved, saved * 9 // 10, 1.0, 2 * index + 1) for index, name in enumerate([*BLOCKS][:reached])]
    return MeasuredStep(moments, calls, reached, 0).completed(BLOCKS, 0)


@pytest.mark.parametrize("reached", [1, 4, 10])
def test_a_step_that_was_cut_short_is_completed(reached):
    search, plan = measured_search(step(GIB, reached), state(0), CPU, UNSHARDED, 0)
    assert search.footprint(plan).activations == 10 * GIB
    [offer] = smaller_plans(search, plan, [UNSHARDED], [])
    assert 1.9 * GIB < offer.peak < 3 * GIB  # nine inputs and one replay, with a margin
    assert offer.slowdown == pytest.approx(4 / 3, abs=0.05)


@pytest.mark.parametrize(
    ("hardware", "shardings", "weights", "host_room", "needs_disk"),
    [
        (CPU, [UNSHARDED], 0, GIB, [False]),
        (CPU, [UNSHARDED], 4, GIB, [False, True]),
        (GPU, [UNSHARDED, ON_HOST, ON_DISK], 4, 100 * GIB, [False, False]),
        (GPU, [UNSHARDED, ON_HOST, ON_DISK], 4, 3 * GIB, [False, True]),
    ],
    ids=["no state", "on a CPU", "the host has room", "the host is too small"],
)
def test_a_disk_is_offered_where_it_helps(hardware, shardings, weights, host_room, needs_disk):
    search, plan = measured_search(step(GIB // 8), state(weights), hardware, UNSHARDED, GIB // 2)
    search.choices = replace(search.choices, host_room=host_room)
    assert [offer.needs_disk for offer in smaller_plans(search, plan, shardings, [ON_DISK])] == needs_disk
