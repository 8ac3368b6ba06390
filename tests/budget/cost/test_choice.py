"""The cost models agree with the formula of the ZeRO paper, for a model that dwarfs their buffers."""

import pytest

from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.plan import Hardware, Sharding
from lightning_memopt.budget.state import ModelState, Update

WEIGHTS, RANKS = 4 << 40, 8


@pytest.mark.parametrize("backend", ["torch", "deepspeed"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_shards_one_more_part_of_the_state(backend, stage):
    state = ModelState(WEIGHTS, WEIGHTS, 4, 1 << 20, 1 << 24, Update())
    resting = cost_of(Sharding(stage, None, backend), state, Hardware("cuda", "torch", ranks=RANKS)).resting()
    assert resting.weights == pytest.approx(WEIGHTS / RANKS if stage == 3 else WEIGHTS, rel=0.02)
    assert resting.optimizer == pytest.approx(2 * WEIGHTS / RANKS, rel=0.02)
