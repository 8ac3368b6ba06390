"""However a split model is differentiated, its gradients are those of the whole one. SGD shows their scale too."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.models import WIDTH, Attending, Stack, Task, attending, sgd
from tests.support.training import assert_like_one_process, fit, outcome, tensor_parallel

PLAN = {"*.up": "column", "*.down": "row"}


def assert_like_whole(ranks, build, plan, size=2, stage=0, **options):
    def train():
        run = fit(partial(build, True), tensor_parallel(stage, tensor_parallel_plan=plan, **options))
        assert not run.notices
        return outcome(run)

    assert_like_one_process(ranks.run(size, train), fit(partial(build, False), "auto"))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
        self.scale, self.act = nn.Parameter(torch.ones(())), nn.PReLU()

    def forward(self, x):
        return x + self.down(self.act(self.up(x)).tanh() * self.scale)


SCALED = PLAN | {"*.scale": "shared", "*.act": "shared"}


def scaled():
    return Stack([Scaled(), Scaled()])


@pytest.mark.parametrize(("size", "stage"), [(2, 0), (4, 3)])
def test_a_penalty_counts_shared_weights_once(ranks, size, stage):
    class Penalized(Task):
        def loss(self, batch):
            return super().loss(batch) + 0.1 * sum(weight.square().sum() for weight in self.parameters())

    assert_like_whole(ranks, lambda _: Penalized(scaled(), sgd), SCALED, size, stage)


def test_a_module_with_shared_weights_is_ordinary_while_gathered(ranks):
    class Copying(Task):
        def on_train_batch_end(self, *_):
            if hasattr(self.trainer.strategy, "gathered_weights"):
                with self.trainer.strategy.gathered_weights():
                    block = copy.deepcopy(self.net.blocks[0])
                assert not any("forward" in vars(module) for module in block.modules())

    assert_like_whole(ranks, lambda _: Copying(scaled(), sgd), SCALED)


def test_a_penalty_on_a_gradient(ranks):
    class Penalized(Task):
        def loss(self, batch):
            embedded = self.net.embed(batch["input_ids"])
            score = self.net.head(self.net.body(embedded)).logsumexp(-1).sum()
            return torch.autograd.grad(score, embedded, create_graph=True)[0].square().mean() * 50

    plan = SCALED | {"*.embed": "vocabulary", "*.head": "vocabulary"}
    assert_like_whole(ranks, lambda _: Penalized(scaled(), sgd), plan, recompute="off")


@pytest.mark.engine("ort")
@pytest.mark.parametrize(("recompute", "size", "stage"), [("selective", 2, 0), ("off", 2, 0), ("selective", 4, 3)])
@pytest.mark.exhaustive_but("selective-2-0")
def test_a_backward_graph_that_has_saved_the_weights(ranks, recompute, size, stage):
    options = {"engine": "ort", "strict": True, "recompute": recompute}
    assert_like_whole(ranks, lambda _: Task(attending(), sgd), Attending.PLAN, size, stage, **options)


class Pooled(Stack):
    def __init__(self):
        super().__init__([nn.Sequential(Scaled()), nn.Sequential(Scaled())])
        self.pooler = Scaled()

    def body(self, x):
        head = self.head.weight  # which is whole here, to the compiler too
        return self.pooler(super().body(x)) * head.shape[0] / 60 + head.sum(0) * head.size(0) / head.numel()


@pytest.mark.parametrize("compiled", ["", "blocks.0", "blocks.0.0", "pooler"])
def test_the_users_own_compile(ranks, compiled):
    def build(is_split):
        net = Pooled()
        if is_split:
            torch.compiler.reset()
            net.get_submodule(compiled).compile(backend="aot_eager")
        return Task(net, sgd)

    assert_like_whole(ranks, build, SCALED | {"*.head": "vocabulary"}, layers="net.blocks.?")


def test_pytorchs_encoder_layers_which_have_a_fused_path_for_evaluation(ranks):
    def build(_):
        return Task(Stack([nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True) for _ in range(2)]), sgd)

    assert_like_whole(ranks, build, {"*.linear1": "column", "*.linear2": "row"})
    assert ranks.run(2, torch.backends.mha.get_fastpath_enabled) == [True, True]
