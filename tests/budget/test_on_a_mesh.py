"""A budget under tensor parallelism, at stage 3, and on several nodes."""

import os
import re
from contextlib import closing
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from transformers import AutoModelForCausalLM

from lightning_memopt.budget import sharding
from lightning_memopt.errors import PlanningError
from tests.budget.test_budget_holds import MIB, status
from tests.budget.test_controller import budget, modes, on_ranks, peak_with, wide
from tests.support.models import Stack, Task, llama, sgd, tokens
from tests.support.ranks import RankPool
from tests.support.training import assert_like_one_process, fit, outcome, plain, world, zero

MESHES = {
    "stage 3": (2, {"zero_stage": 3}),
    "tensor": (2, {"tensor_parallel": 2}),
    "tensor, stage 3": (4, {"tensor_parallel": 2, "zero_stage": 3}),
}


def smallest_budget(build, batches, settings=None, **options):
    with pytest.raises(PlanningError) as caught:
        fit(build, budget("1MiB", **options), batches, **settings or {})
    return int(re.search(r'fits is memory_budget="(\d+)MiB', str(caught.value))[1]) * MIB


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.exhaustive_but("tensor, stage 3")
def test_blocks_run_in_slices_or_parts(ranks, mesh):
    def train():
        limit = smallest_budget(build, batches, **options)
        run = fit(build, budget(limit, **options), batches, validation=batches[:1])
        assert any("slices" in mode for mode in modes(run)), run.report
        return outcome(run)

    (size, options), batches = MESHES[mesh], tokens([(2, 256)] * 2)
    build = partial(llama, intermediate_size=2048, use_cache=False)
    assert_like_one_process(ranks.run(size, on_ranks, train), fit(build, "auto", batches))


class Heavy(torch.nn.Module):
    """Has its activations in two parts."""

    def __init__(self):
        super().__init__()
        layers = (torch.nn.Linear(16, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 16))
        self.first, self.second = (torch.nn.Sequential(*map(copied, layers)) for _ in range(2))

    def forward(self, x):
        return self.second(x + self.first(x))


def copied(layer):
    return type(layer)(layer.in_features, layer.out_features) if isinstance(layer, torch.nn.Linear) else layer


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.exhaustive_but("tensor, stage 3")
def test_recompute_without_a_budget_finds_the_blocks_that_one_device_does(ranks, mesh):
    def train(**options):
        run = fit(lambda: Stack([Heavy()]), zero(options.pop("zero_stage", 0), recompute="layer", **options), batches)
        return outcome(run), [layer.name for layer in run.report.layers]

    (size, options), batches = MESHES[mesh], tokens([(8, 256)] * 3)
    plan = {"*.first.0": "column", "*.second.0": "column", "*.2": "row"} if "tensor_parallel" in options else None
    results, blocks = zip(*ranks.run(size, train, **options, tensor_parallel_plan=plan), strict=True)
    assert_like_one_process(results, fit(lambda: Stack([Heavy()]), "auto", batches))
    assert "net.blocks.0.first" in (expected := train()[1]) and list(blocks) == [expected] * size


@pytest.mark.exhaustive
def test_under_tensor_parallelism_a_stage_that_proves_too_low_is_raised(ranks):
    def train():
        limit = smallest_budget(build, batches, tensor_parallel=2, zero_stage=0) - MIB
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sharding, "_RESERVE", -1)  # as if the activations were next to nothing
            run = fit(build, budget(limit, tensor_parallel=2), batches, gradient_clip_val=0.1)
        assert run.report.zero_stage and len(run.report.budget_notes) == 1
        return outcome(run)

    build, batches = partial(llama, 4, hidden_size=128, intermediate_size=256), tokens([(16, 64)] * 2)
    assert_like_one_process(ranks.run(4, on_ranks, train), fit(build, "auto", batches, gradient_clip_val=0.1))


def on_two_nodes(function):
    os.environ.update(NODE_RANK=str(world()[0] // 2), LOCAL_RANK=str(world()[0] % 2))
    return on_ranks(function, {"num_nodes": 2, "devices": 2})


@pytest.mark.cpu
def test_on_several_nodes_it_shards_within_each_for_as_long_as_that_fits(ranks):
    def meshes(nodes):
        found, expected = [], fit(wide, plain(), **nodes).model.state_dict()
        peaks = [peak_with(wide, tokens(), zero_stage=3, zero_group_size=size) for size in (2, 4)]
        for limit in (1 << 30, 1.3 * peaks[0], sum(peaks) / 2):
            run = fit(wide, budget(limit), **nodes)
            torch.testing.assert_close(run.model.state_dict(), expected, rtol=1e-4, atol=1e-5)
            found.append(run.report.mesh)
        return found

    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LightningEnvironment, "creates_processes_externally", True)
            return on_two_nodes(meshes)

    assert ranks.run(4, check) == [[(4, 1, 1), (2, 2, 1), (1, 4, 1)]] * 4


class Late(Task):
    def __init__(self, build):
        super().__init__(None, sgd)
        self.build = build

    def configure_model(self):
        self.net = self.net or self.build()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("source", ["configure_model", "from_pretrained"])
@pytest.mark.exhaustive
def test_a_model_beyond_the_budget_is_never_whole_in_a_rank(source):
    def train():
        limit = status("VmRSS") + 640 * MIB
        strategy = budget(limit, tensor_parallel=2, zero_stage=3)
        run = fit(lambda: Late(build), strategy, tokens()[:2])
        assert status("VmHWM") <= limit and run.notices == [], run.report
        return run.model.losses, run.model.net.model.layers[3].mlp.up_proj.weight.sum().item()

    build = partial(llama, 16, hidden_size=1024, intermediate_size=3072)  # 770 MiB
    if source == "from_pretrained":
        build().save_pretrained("pretrained")
        build = partial(AutoModelForCausalLM.from_pretrained, "pretrained")
    with closing(RankPool()) as pool:
        losses, sums = zip(*pool.run(4, train), strict=True)
    expected = fit(lambda: Late(build), "auto", tokens()[:2]).model
    assert torch.tensor(losses).mean(0).tolist() == pytest.approx(expected.losses, rel=1e-4)
    assert sums == pytest.approx([expected.net.model.layers[3].mlp.up_proj.weight.sum().item()] * 4, abs=1e-3)
