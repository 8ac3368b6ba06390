"""A plan that would change what a block computes is refused by name."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_memopt import MemOptError
from tests.support.models import WIDTH, Stack, Task, tokens
from tests.support.training import assert_like_one_process, fit, outcome, tensor_parallel

PLAN = {"*.up": "column", "*.down": "row"}
BETWEEN = {
    "softmax": lambda x: x.softmax(-1),
    "norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "heads not divided": lambda x: x.unflatten(-1, (4, -1)).softmax(-1).flatten(-2),
    "fused without its parts": lambda x: F.glu(x).repeat(1, 1, 2),
    "running sum": lambda x: x.cumsum(-1),
}


class Mlp(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH), between
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return x + self.down(self.dropout(self.between(self.up(x))))


class Other(Mlp):
    """Its output shows nothing at first, as in models that start each block as the identity."""

    def __init__(self, between):
        super().__init__(between)
        self.dropout.p = 0.5
        nn.init.zeros_(self.down.weight)


def refused(ranks, build, message, size=2, stage=0, batches=None, precision="32-true", plan=PLAN, **options):
    def attempt():
        torch.manual_seed(0)
        model = build()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        with pytest.raises(MemOptError, match=message):
            strategy = tensor_parallel(stage, tensor_parallel_plan=plan, **options)
            fit(lambda: model, strategy, batches, precision=precision)
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0, check_device=False)

    ranks.run(size, attempt)


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_later_kind_of_block_that_mixes_its_features(ranks, between, precision):
    message = "would change what net.blocks.2 computes: the input of net.blocks.2.down differs"
    refused(ranks, lambda: Stack([Mlp(), Mlp(), Other(BETWEEN[between])]), message, precision=precision)


def test_a_block_that_differs_from_the_others_only_by_a_setting(ranks):
    refused(ranks, lambda: Stack([Mlp(), Mlp(BETWEEN["softmax"])]), "what net.blocks.1 computes")


def test_at_stage_3_under_a_budget_with_a_long_batch(ranks):
    build, batches = lambda: Stack([Mlp(BETWEEN["norm"]) for _ in range(2)]), tokens([(8, 64)])
    refused(ranks, build, "net.blocks.0.down differs", 4, 3, batches, recompute=None, memory_budget="4GiB")


def test_outside_any_block(ranks):
    class Beside(Stack):
        def __init__(self):
            super().__init__([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])
            self.pooler = Mlp(BETWEEN["softmax"])

        def body(self, x):
            return self.pooler(super().body(x))

    refused(ranks, Beside, "what net.pooler computes", layers="net.blocks.*")


def test_layers_that_the_step_calls_itself(ranks):
    class Bare(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed, self.net = nn.Embedding(64, WIDTH), nn.ModuleDict(dict(Mlp().named_children()))

        def forward(self, x):
            return self.net.down(self.net.up(self.embed(x)).softmax(-1))

        def training_step(self, batch, batch_idx):
            return self(batch["input_ids"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    refused(ranks, Bare, "the input of net.down differs")


def test_a_size_that_only_the_unsplit_block_has(ranks):
    refused(ranks, lambda: Stack([Mlp(lambda x: x * x.new_ones(32))]), "it runs unsplit, and split it raises")


@pytest.mark.parametrize("glob", PLAN)
def test_a_layer_without_its_partner(ranks, glob):
    refused(ranks, lambda: Stack([Mlp(), Mlp()]), "would change what net.blocks.0 computes", plan={glob: PLAN[glob]})


def test_a_shared_module_that_also_acts_on_whole_features(ranks):
    class Twice(Mlp):
        def forward(self, x):
            return self.between(super().forward(x))

    message = 'Of the "shared" weights net.blocks.0.between.weight, some act on features that are not split'
    refused(ranks, lambda: Stack([Twice(nn.PReLU())]), message, plan=PLAN | {"*.between": "shared"})


def test_a_loss_that_reads_a_split_activation(ranks):
    class Sparse(Task):
        def loss(self, batch):
            seen = []
            with self.net.blocks[0].up.register_forward_hook(lambda *call: seen.append(call[-1])):
                return super().loss(batch) + seen[0].abs().mean()

    refused(ranks, lambda: Sparse(Stack([Mlp()])), "got different losses")


def test_a_weight_that_is_not_shared_and_at_first_has_no_gradient(ranks):
    def attempt():
        with pytest.raises(MemOptError, match=r"different gradients for net\.blocks\.0\.between\.weight"):
            fit(lambda: Stack([Other(nn.PReLU())]), tensor_parallel(0, tensor_parallel_plan=PLAN))

    ranks.run(2, attempt)


def test_a_block_that_communicates_by_itself_is_trusted(ranks):
    def centered(x):
        total = x.detach().sum(-1, keepdim=True)
        if dist.is_initialized():
            dist.all_reduce(total)
        return x - total / 32

    def build():
        return Stack([Mlp(centered), Mlp()])

    results = ranks.run(2, lambda: outcome(fit(build, tensor_parallel(0, tensor_parallel_plan=PLAN))))
    assert_like_one_process(results, fit(build, "auto"))


def test_a_right_plan_leaves_no_trace(ranks):
    class Watched(Task):
        def __init__(self):
            super().__init__(Stack([Mlp(), Mlp()]))
            self.calls = []
            self.net.blocks[0].up.register_forward_hook(lambda *_: self.calls.append(self.training))

    def train():
        run = fit(Watched, tensor_parallel(0, tensor_parallel_plan=PLAN))
        assert run.model.calls == [True] * 4 and "forward" not in vars(run.model.net.blocks[0])
        assert [layer.calls for layer in run.report.layers] == [4, 4]
        return outcome(run)

    assert_like_one_process(ranks.run(2, train), fit(Watched, "auto"))
