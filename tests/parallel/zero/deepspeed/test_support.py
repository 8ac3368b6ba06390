"""What DeepSpeed cannot do as DDP does is refused, or warned about, by name and on every rank."""

import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning, ModelPruning, StochasticWeightAveraging
from torch import nn

from lightning_memopt import MemOptError
from tests.support.models import Stack, Task, tokens
from tests.support.training import assert_same_weights, fit, fit_like_plain, plain, world, zero

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


class Lamb(torch.optim.SGD):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            weight.grad *= weight.detach().norm() / weight.grad.norm()
        return super().step()


def optimized_by(kind):
    return lambda: Task(Stack(), lambda model: kind([weight for weight in model.parameters() if weight.ndim == 2]))


class Manual(Task):
    def __init__(self, count):
        super().__init__(Stack(), lambda model: [torch.optim.SGD(model.parameters()) for _ in range(count)])
        self.automatic_optimization = False


class Changing(Task):
    def __init__(self, change):
        super().__init__(Stack(), lambda model: torch.optim.SGD(model.net.blocks.parameters()))
        self.net.blocks[0].requires_grad_(False)
        self.change = change

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.change(self)


def with_backbone():
    model = Task(Stack())
    model.backbone = model.net.embed
    return model


def add_group(model):
    model.trainer.optimizers[0].add_param_group({"params": model.net.head.parameters()})


def sparse():
    net = Stack()
    net.embed.sparse = True
    return net


REFUSALS = {
    "LAMB": (optimized_by(Lamb), {}, "Lamb is not element-wise"),
    "Adafactor": (optimized_by(torch.optim.Adafactor), {}, "Adafactor is not element-wise"),
    "Muon": (optimized_by(torch.optim.Muon), {}, "Muon cannot be stepped"),
    "closure": (optimized_by(torch.optim.LBFGS), {}, "without a closure, and LBFGS"),
    "manual": (lambda: Manual(1), {}, "manual optimization"),
    "several": (lambda: Manual(2), {}, "several optimizers"),
    "unfreezing": (lambda: Changing(lambda model: model.requires_grad_(True)), {}, r"unfreezing.*net\.blocks\.0"),
    "add_param_group": (lambda: Changing(add_group), {}, r"add_param_group.*net\.head\.weight"),
    "finetuning": (with_backbone, {"callbacks": [BackboneFinetuning()]}, "BaseFinetuning"),
    "SWA": (Stack, {"callbacks": [StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
    "pruning": (Stack, {"callbacks": [ModelPruning("l1_unstructured")]}, "ModelPruning"),
    "float64": (Stack, {"precision": "64-true"}, "float64"),
    "sparse": (sparse, {}, r"sparse gradients of net\.embed"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refused_by_name_with_the_model_left_whole(ranks, case):
    stage = 1 + 2 * (list(REFUSALS).index(case) % 2)

    def check():
        build, settings, message = REFUSALS[case]
        model = build()
        with pytest.raises(MemOptError, match=message):
            fit(lambda: model, zero(stage, zero_backend="deepspeed"), **settings)
        assert all(type(weight) is nn.Parameter and weight.numel() for weight in model.parameters())

    ranks.run(2, check, timeout=60)


@STAGES
def test_a_weight_without_a_gradient_is_named(ranks, stage):
    class Skipping(Stack):
        def body(self, x):
            return self.blocks[0](self.blocks[2](x))

    [notice], _ = ranks.run(2, lambda: fit(Skipping, zero(stage)).notices)
    assert "net.blocks.1.norm.weight" in notice and "no gradient" in notice


class ByRank(Stack):
    def body(self, x):
        return self.blocks[2](self.blocks[world()[0]](x))


def test_ranks_may_use_different_weights_at_stage_1(ranks):
    ranks.run(2, lambda: fit_like_plain(ByRank, zero(1), oracle=plain(find_unused_parameters=True)).notices)


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_that_use_different_weights_are_refused_from_stage_2(ranks, stage):
    def check():
        with pytest.raises(MemOptError, match=r"only some ranks used net\.blocks\.0"):
            fit(ByRank, zero(stage))

    ranks.run(2, check, timeout=60)


@pytest.mark.parametrize(("stage", "offload"), [(1, None), (2, "optimizer"), (3, None)])
def test_a_skipped_non_finite_step_is_named(ranks, stage, offload):
    class Diverging(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if (batch_idx, self.global_rank) == (1, 1) else 1)

    def check():
        batches = tokens()
        run = fit(lambda: Diverging(Stack()), zero(stage, offload=offload), batches)
        assert_same_weights(run.model, fit(Stack, plain(), batches[:1] + batches[2:]).model)
        return run.notices

    [notice], _ = ranks.run(2, check)
    assert "step 1 is not finite" in notice


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"])
def test_a_hook_that_may_expect_gradients_is_named(ranks, hook):
    def clip(self, *args, **kwargs):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    [notice], _ = ranks.run(2, lambda: fit(lambda: type("Mine", (Task,), {hook: clip})(Stack()), zero(2)).notices)
    assert f"Mine.{hook}" in notice and "grad_norm()" in notice


def test_a_penalty_over_all_parameters_is_not_taken_from_empty_tensors(ranks):
    class Penalized(Task):
        def loss(self, batch):
            return super().loss(batch) + sum(weight.square().sum() for weight in self.parameters())

    def check():
        fit_like_plain(lambda: Penalized(Stack()), zero(2))
        with pytest.raises(MemOptError, match=r"net\..*partitioned.*zero_backend"):
            fit(lambda: Penalized(Stack()), zero(3))

    ranks.run(2, check)


class UsersError(Exception):
    pass


@pytest.mark.parametrize(("stage", "failing", "hook"), [(0, 1, "training"), (2, 0, "training"), (3, 1, "validation")])
@pytest.mark.exhaustive_but("3-1-validation", "2-0-training")
def test_an_exception_on_one_rank_ends_all_with_it(ranks, stage, failing, hook):
    class Failing(Task):
        def loss(self, batch):
            if self.global_rank == failing and self.global_step >= 2 and self.training == (hook == "training"):
                raise UsersError("a bad batch")
            return super().loss(batch)

    def check():
        start = time.monotonic()
        with pytest.raises(UsersError, match="a bad batch") as caught:
            fit(lambda: Failing(Stack()), zero(stage), tokens([(6, 8)] * 4), validation=tokens([(6, 8)]))
        assert time.monotonic() - start < 60  # the group's time-out is twice that
        assert not dist.is_initialized()
        return getattr(caught.value, "__notes__", [])

    notes = ranks.run(3, check, timeout=100)
    assert notes == [[] if rank == failing else [f"Raised on rank {failing}."] for rank in range(3)]
