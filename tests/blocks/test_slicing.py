"""A block runs in slices only where that gives the values of the whole."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_memopt.blocks.policy import BlockCall, BlockPolicy
from lightning_memopt.blocks.slicing import Slicing
from tests.budget.test_controller import budget, peak_with, small  # noqa: F401
from tests.support.models import WIDTH, Residual, gpt2, llama, tokens
from tests.support.training import fit_like_plain

pytestmark = pytest.mark.cpu


class Doing(nn.Module):
    def __init__(self, function, other=None):
        super().__init__()
        self.function, self.linear, self.other, self.count = function, nn.Linear(WIDTH, WIDTH), other, 0

    def forward(self, x):
        return self.function(self, self.linear(x))


def counting(block, x):
    block.count += 1
    return x * block.count


def attention(block, x):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]


def dilated():
    return Doing(lambda block, x: block.other(x.mT).mT, nn.Conv1d(WIDTH, WIDTH, 3, padding=20, dilation=20))


BATCH, TOKENS = (17, 3, WIDTH), (1, 33, WIDTH)
APART = {
    "residual": (Residual, BATCH),
    "tokens of an MLP": (Residual, TOKENS),
    "attention": (partial(Doing, attention), BATCH),
    "convolution": (dilated, BATCH),
    "lstm with its state": (partial(nn.LSTM, WIDTH, 8, 2, batch_first=True), BATCH),
    "lstm, time first": (partial(nn.LSTM, WIDTH, 8), (40, 9, WIDTH)),
    "transposed result": (partial(Doing, lambda block, x: {"a": x.mT, "b": None}), BATCH),
    "batch norm in evaluation": (lambda: nn.BatchNorm1d(3).eval(), BATCH),
}
RELATED = {
    "dropout": (partial(Residual, 0.5), BATCH, "random numbers"),
    "batch norm": (partial(nn.BatchNorm1d, 3, track_running_stats=False), BATCH, "relates its rows"),
    "a bound that is not reached": (partial(Doing, lambda _, x: x.minimum(x.amax() + 1)), BATCH, "relates its rows"),
    "softmax over the batch": (partial(Doing, lambda _, x: x.softmax(0)), BATCH, "relates its rows"),
    "attention over tokens": (partial(Doing, attention), TOKENS, "relates its rows"),
    "a far neighbour": (dilated, TOKENS, "relates its rows"),
    "positions": (partial(Doing, lambda _, x: x + torch.arange(len(x))[:, None, None]), BATCH, "by its position"),
    "a branch on size": (partial(Doing, lambda _, x: x.sin() if len(x) > 16 else x.cos()), BATCH, "another path"),
    "a branch on values": (partial(Doing, lambda _, x: x if x[..., 0].gt(-9).all() else -x), BATCH, "values"),
    "a mean for the loss": (partial(Doing, lambda _, x: (x, x.mean())), BATCH, "relates its rows"),
    "a counter": (partial(Doing, counting), BATCH, "each call changes"),
    "a factor from the size": (partial(Doing, lambda _, x: x / len(x)), BATCH, "the result differs"),
}


def outcome(build, shape, *, sliced):
    torch.manual_seed(0)
    block, x, rows = build(), torch.randn(shape, requires_grad=True), []

    def compute(call, _):
        rows.append(call.args[0].shape)
        return call.run()

    slicing = Slicing(block)
    output = slicing(compute, BlockCall(block.forward, (x,), {}), BlockPolicy(slices=4)) if sliced else block(x)
    results = [each for each in torch.utils._pytree.tree_leaves(output) if each is not None]
    sum((each * torch.randn(each.shape)).sum() for each in results).backward()
    strides = [[step for step, size in zip(each.stride(), each.shape, strict=True) if size > 1] for each in results]
    return (results, strides, x.grad, [weight.grad for weight in block.parameters()]), len(rows), slicing.obstacle


@pytest.mark.parametrize("case", APART)
def test_rows_that_are_apart_are_sliced(case):
    actual, calls, obstacle = outcome(*APART[case], sliced=True)
    assert (calls, obstacle) == (4, None)
    torch.testing.assert_close(actual, outcome(*APART[case], sliced=False)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", RELATED)
def test_rows_that_are_related_run_whole(case):
    build, shape, reason = RELATED[case]
    actual, calls, obstacle = outcome(build, shape, sliced=True)
    assert calls == 1 and reason in obstacle
    torch.testing.assert_close(actual, outcome(build, shape, sliced=False)[0], rtol=0, atol=0)


@pytest.mark.parametrize("earlier_rows", [None, 1])
def test_a_block_that_views_its_input_gets_no_slice_with_gaps(earlier_rows):
    slicing = Slicing(block := Conv1D(8, WIDTH))
    for rows in filter(None, (earlier_rows, 2)):
        x = torch.randn(rows, 32, WIDTH)
        output = slicing(lambda call, _: call.run(), BlockCall(block.forward, (x,), {}), BlockPolicy(slices=16))
        torch.testing.assert_close(output, block(x))
    assert "view" in slicing.obstacle


def test_a_block_that_begins_to_draw_later_is_caught():
    block, x = Residual(), torch.randn(BATCH)
    slicing = partial(Slicing(block), BlockCall.run, BlockCall(block.forward, (x,), {}), BlockPolicy(slices=4))
    slicing()
    block.dropout.p = 0.5
    torch.manual_seed(0)
    actual = slicing()
    torch.manual_seed(0)
    assert torch.equal(actual, block(x))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("build", "shape", "name"),
    [
        (partial(llama, intermediate_size=256), (16, 32), "net.model.layers.0"),
        (partial(llama, intermediate_size=512), (1, 256), "net.model.layers.0.mlp"),
        (partial(gpt2, n_inner=512, resid_pdrop=0), (16, 16), "net.transformer.h.0.mlp"),
    ],
    ids=["the batch, with a key-value cache", "the tokens of one long sequence", "beside dropout"],
)
@pytest.mark.exhaustive_but("the tokens of one long sequence")
def test_a_budget_goes_below_one_block(build, shape, name):
    batches = tokens([shape] * 2)
    run = fit_like_plain(build, budget(0.7 * peak_with(build, batches, recompute="layer")), batches)
    assert "slices" in {layer.name: layer.recompute for layer in run.report.layers}[name]
    assert run.notices == []
