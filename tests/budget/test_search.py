"""The planner's choices."""

import functools
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from lightning_memopt import MemOptStrategy
from lightning_memopt.budget.plan import MODES, Hardware, Plan, Sharding
from lightning_memopt.budget.search import Choices, Search
from lightning_memopt.budget.sharding import open_shardings
from tests.support.models import bart, llama, tokens
from tests.support.planning import predictor_of

GIB = 2**30
GPU = Hardware("cuda", "inductor", "bf16-mixed")


@functools.cache
def large_llama():
    """0.8B parameters, so 12 GiB with gradients and moments."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    return predictor_of(lambda: llama(4, **sizes), tokens([(2, 2048)])[0], GPU)


def search(predictor, ranks=1, **options):
    hardware = replace(predictor.hardware, ranks=ranks)
    options = MemOptStrategy(memory_budget="1GiB", **options)._options.with_backend("32-true")
    modes = dict.fromkeys(predictor.profile.blocks, [options.recompute] if options.recompute else MODES[:3])
    return Search([replace(predictor, hardware=hardware)], Choices(modes, open_shardings(options, hardware)))


def test_the_plan_is_as_fast_as_the_best_of_all_that_fit():
    predictor = predictor_of(lambda: bart(max_position_embeddings=512), tokens([(64, 512)])[0], GPU)
    names = list(predictor.profile.blocks)
    finder = Search([predictor], Choices(dict.fromkeys(names, MODES[:3])))
    plans = [Plan(dict(zip(names, modes, strict=True))) for modes in product(MODES[:3], repeat=len(names))]
    every = [(finder.peak(plan), finder.seconds(plan)) for plan in plans]
    for budget in np.linspace(finder.peak(finder.smallest()), max(every)[0], 12):
        plan = finder.fastest(budget)
        assert finder.peak(plan) <= budget
        assert finder.seconds(plan) <= 1.03 * min(seconds for peak, seconds in every if peak <= budget)


def test_the_smallest_budget_is_the_smallest():
    finder = search(large_llama(), ranks=4)
    smallest = finder.peak(finder.smallest())
    assert finder.fastest(smallest)
    assert finder.fastest(smallest - 1) is None


def test_a_roomy_budget_changes_nothing():
    plan = search(large_llama(), ranks=4).fastest(80 * GIB)
    assert (set(plan.recompute.values()), plan.sharding, plan.loss_rows) == ({"off"}, Sharding(), None)


def test_the_first_blocks_are_recomputed_first():
    finder = search(large_llama(), zero_stage=0)
    plan = finder.fastest((finder.peak(finder.smallest()) + finder.peak(finder.fastest(80 * GIB))) / 2)
    order = [MODES.index(mode) for mode in plan.recompute.values()]
    assert order == sorted(order, reverse=True)
    assert len(set(order)) > 1


def test_less_memory_brings_zero_and_then_offload():
    finder = search(large_llama(), ranks=4)
    plans = [finder.fastest(budget * GIB) for budget in (30, 12, 5)]
    assert [plan.sharding.stage > 0 for plan in plans] == [False, True, True]
    assert [plan.sharding.offload is not None for plan in plans] == [False, False, True]
    assert [finder.seconds(plan) for plan in plans] == sorted(finder.seconds(plan) for plan in plans)


def test_one_gpu_offloads_unless_the_host_is_too_small():
    finder = search(large_llama())
    assert finder.fastest(10 * GIB).sharding.offload
    assert Search(finder.predictors, replace(finder.choices, host_room=GIB)).fastest(10 * GIB) is None


def test_what_the_user_set_stays():
    finder = search(large_llama(), ranks=4, recompute="selective", zero_stage=2)
    for plan in (finder.smallest(), finder.fastest(80 * GIB)):
        assert (set(plan.recompute.values()), plan.sharding.stage) == ({"selective"}, 2)


@pytest.mark.parametrize(
    ("options", "hardware", "expected"),
    [
        ({}, Hardware("cpu", "ort"), [(0, None)]),
        ({}, Hardware("cpu", "ort", ranks=2), [(0, None), (1, None), (2, None), (3, None)]),
        ({"offload_path": "."}, Hardware("cpu", "ort", disk=True), [(0, None), (3, "all")]),
        ({"tensor_parallel": 2}, Hardware("cpu", "ort", ranks=2), [(0, None), (1, None), (2, None), (3, None)]),
        ({"tensor_parallel": 2, "zero_backend": "deepspeed"}, Hardware("cpu", "ort", ranks=2), [(0, None), (1, None)]),
        ({"sharded_checkpoints": True}, Hardware("cpu", "ort", ranks=2), [(1, None), (2, None), (3, None)]),
        ({"static_graph": True}, Hardware("cuda", "ort", ranks=2), [(0, None)]),
        ({"zero_stage": 3}, Hardware("cuda", "ort"), [(3, None), (3, "all")]),
        (
            {"zero_stage": 3, "zero_backend": "deepspeed"},
            Hardware("cuda", "ort"),
            [(3, None), (3, "optimizer"), (3, "all")],
        ),
    ],
)
def test_only_what_can_help_is_open(options, hardware, expected):
    chosen = MemOptStrategy(memory_budget="1GiB", **options)._options.with_backend("32-true")
    shardings = open_shardings(chosen, hardware)
    assert [(each.stage, each.offload) for each in shardings] == [Sharding(*pair)[:2] for pair in expected]
    for each in filter(lambda each: each.stage, shardings):
        assert each.backend == options.get("zero_backend", "torch")
