"""Every mesh learns what one process does, and resumes what any other has saved."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader

from lightning_memopt import MemOptError
from lightning_memopt.errors import MemOptWarning
from tests.support.models import WITHOUT_DROPOUT, Attending, Task, attending, llama, tokens
from tests.support.training import (
    assert_like_one_process,
    data_world,
    fit,
    held_elements,
    make_trainer,
    world,
    zero,
)

MODELS = {"llama": llama, "gpt2": WITHOUT_DROPOUT["gpt2"], "own plan": attending}
MESHES = {"tensor": {"tensor_parallel": 2}, "replicas": {"zero_group_size": 2}}
ROWS = [{"input_ids": row, "labels": row} for row in tokens([(24, 8)])[0]["labels"]]


def strategy(name, stage=3, **options):
    plan = Attending.PLAN if name == "own plan" and "tensor_parallel" in options else None
    return zero(stage, **{"recompute": "layer", "tensor_parallel_plan": plan} | options)


class Saving(Callback):
    """Saves in the middle of the epoch, and of an optimizer step."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 2:
            trainer.save_checkpoint("saved.ckpt")


class Run:
    """Trains with clipping and accumulation. A run that `resumes` starts from other weights."""

    def __init__(self, build, strategy="auto", *, resumes=False):
        torch.manual_seed(world()[0] + resumes)
        self.model = model if isinstance(model := build(), Task) else Task(model)
        saving = [Saving()] * (strategy != "auto" and not resumes)
        settings = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "use_distributed_sampler": True}
        trainer = make_trainer(strategy, callbacks=saving, **settings)
        rank, size = data_world(trainer)
        sampler = torch.utils.data.DistributedSampler(ROWS, size, rank, shuffle=False)
        loaders = DataLoader(ROWS, 4 // size, sampler=sampler), DataLoader(ROWS[:4], 4 // size)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MemOptWarning)
            trainer.fit(self.model, *loaders, ckpt_path="saved.ckpt" if resumes else None)
        notices = [str(each.message) for each in caught if each.category is MemOptWarning]
        self.outcome = self.model.losses, self.model.state_dict(), notices


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", MODELS)
def test_two_by_two_at_stage_3_matches_one_process_and_resumes_on_any_mesh(ranks, name, mesh):
    def train(mesh, **settings):
        return Run(build, strategy(name, sharded_checkpoints=name != "gpt2", **MESHES[mesh]), **settings).outcome

    build, [other] = MODELS[name], MESHES.keys() - {mesh}
    unbroken = Run(build)
    assert_like_one_process(ranks.run(4, train, mesh), unbroken)
    assert_like_one_process(ranks.run(4, train, other, resumes=True), unbroken, since=3)
    assert_like_one_process([Run(build, zero(0), resumes=True).outcome], unbroken, since=3)


OTHERS = {
    "tensor, stage 2": {"stage": 2, "tensor_parallel": 2},
    "tensor, offload": {"offload": "all", "tensor_parallel": 2},
    "tensor, files": {"offload": "all", "offload_path": "state", "tensor_parallel": 2},
    "tensor, stage 2, offload": {"stage": 2, "offload": "optimizer", "tensor_parallel": 2},
    "tensor, groups of one": {"tensor_parallel": 2, "zero_group_size": 1},
    "groups, stage 1": {"stage": 1, "zero_group_size": 2},
    "groups, stage 2": {"stage": 2, "zero_group_size": 2},
    "groups, offload": {"offload": "all", "zero_group_size": 2},
    "groups, files": {"offload": "all", "offload_path": "state", "zero_group_size": 2},
    "groups of one": {"zero_group_size": 1},
    "one node": {"zero_group_size": "node"},
}


@pytest.mark.parametrize("mesh", OTHERS)
@pytest.mark.exhaustive_but("tensor, files", "groups, stage 1", "groups, stage 2", "tensor, groups of one")
def test_other_stages_and_offload(ranks, mesh):
    def train(**settings):
        return Run(llama, strategy("llama", sharded_checkpoints=True, **OTHERS[mesh]), **settings).outcome

    unbroken = Run(llama)
    assert_like_one_process(ranks.run(4, train), unbroken)
    assert_like_one_process(ranks.run(4, train, resumes=True), unbroken, since=3)


OPTIMIZERS = {
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), 0.01),
    "muon": lambda model: torch.optim.Muon([each for each in model.parameters() if each.ndim == 2], 0.01),
}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.exhaustive_but("adafactor-0", "muon-3")
def test_optimizers_of_whole_matrices_under_tensor_parallelism(ranks, name, stage):
    def build():
        return Task(llama(), OPTIMIZERS[name])

    def train(mesh, **settings):
        own = strategy("llama", stage if mesh == "tensor" else 1, sharded_checkpoints=stage > 1, **MESHES[mesh])
        return Run(build, own, **settings).model.state_dict()

    expected = Run(build).model.state_dict()
    tolerance = 2e-3 if name == "muon" else 1e-5  # it orthogonalizes in bfloat16
    for run in (partial(train, "tensor"), *(partial(train, mesh, resumes=True) for mesh in MESHES)):
        for weights in ranks.run(4, run):
            torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


class Counting(Task):
    def on_train_batch_end(self, *_):
        moments = [state["exp_avg"] for state in self.trainer.optimizers[0].state.values()]
        self.held = held_elements(self.parameters()), held_elements(moments)


@pytest.mark.parametrize(("mesh", "ranks_per_copy"), [("tensor", 4), ("replicas", 2)])
def test_each_rank_holds_its_share(ranks, mesh, ranks_per_copy):
    held = ranks.run(4, lambda: fit(lambda: Counting(llama()), strategy("llama", **MESHES[mesh])).model.held)
    share = sum(weight.numel() for weight in llama().parameters()) / ranks_per_copy
    assert [count for own in held for count in own] == pytest.approx([share] * 8, rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_group_size": 3}, "zero_group_size=3 does not divide .*4.* 1, 2, 4"),
        ({"zero_group_size": 4, "tensor_parallel": 2}, "zero_group_size=4 does not divide .*2.* 1, 2"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(ranks, options, message):
    def attempt():
        with pytest.raises(MemOptError, match=message):
            fit(llama, zero(3, **options))

    ranks.run(4, attempt)
