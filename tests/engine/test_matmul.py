"""Eager blocks and the chunked loss multiply on ONNX Runtime where that is faster, and get PyTorch's values."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lightning_memopt import MemOptStrategy
from lightning_memopt.blocks import autotune
from lightning_memopt.engine import matmul as products
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.runtime import Runtime
from tests.support.models import Encoder, Residual, Stack, Task, gpt2, llama, tokens
from tests.support.training import fit, fit_like_plain, world

pytestmark = pytest.mark.cpu


@contextmanager
def machine_where(speedup):
    """Yields the shapes of the results that the runtime computed. No product is too small for it."""
    shapes = []

    def multiply(*args, real=products.Matmul.multiply, **kwargs):
        shapes.append((result := real(*args, **kwargs)).shape)
        return result

    with (
        mock.patch.multiple(products.Matmul, multiply=multiply, speedup=lambda _: speedup),
        mock.patch.object(products, "LEAST_FLOPS", 1),
        mock.patch.object(autotune, "SMALLEST_MATRIX", 0),
    ):
        yield shapes


def auto(**options):
    return MemOptStrategy(cache_dir=f"cache-{world()[0]}", **{"recompute": "off"} | options)


@pytest.fixture
def on_runtime(tmp_path):
    return products.Matmul(Runtime(torch.device("cpu"), GraphCache(tmp_path, None)))


def derivatives(function, operands):
    result = function(*operands).relu_()
    first = torch.autograd.grad(result.sum(), operands, retain_graph=True)
    seeds = torch.linspace(-1, 1, 2 * result.numel()).view(2, *result.shape)
    batched = torch.autograd.grad(result, operands, seeds, retain_graph=True, is_grads_batched=True)
    penalty = torch.autograd.grad(result.square().sum(), operands[0], create_graph=True)[0].square().sum()
    return result, first, batched, torch.autograd.grad(penalty, operands)


@pytest.mark.parametrize(
    ("function", "is_taken"),
    [
        (lambda x, weight, bias: F.linear(x, weight, bias), True),
        (lambda x, weight, bias: F.linear(x.transpose(0, 1), weight) + bias, True),
        (lambda x, weight, bias: F.linear(x[..., ::2], weight[:, 1::2], bias), True),
        (lambda x, weight, bias: torch.addmm(bias, x[0], weight.T.contiguous()), True),
        (lambda x, weight, bias: torch.addmm(bias.expand(3, 5), x[0], weight.T), False),
        (lambda x, weight, bias: torch.addmm(bias, x[0], weight.T, alpha=2), False),
        (lambda x, weight, bias: F.linear(x[0, 0], weight, bias), False),
        (lambda x, weight, bias: F.linear(x[:0], weight, bias), False),
        (lambda x, weight, bias: F.linear(x.double(), weight.double(), bias.double()), False),
    ],
)
def test_values_and_derivatives_are_pytorchs(on_runtime, function, is_taken):
    torch.manual_seed(0)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (5, 4), (5,))]
    with machine_where(speedup=2) as shapes:
        actual = derivatives(on_runtime.routing(function, lambda: None), operands)
    torch.testing.assert_close(actual, derivatives(function, operands), rtol=1e-4, atol=1e-4)
    assert bool(shapes) == is_taken


def test_a_row_is_rounded_alike_in_any_company(on_runtime):
    """The chunked loss relies on it for the gradient of `amax`."""
    hidden, weight = torch.randn(256, 384), torch.randn(4099, 384)
    everything = on_runtime.multiply(hidden, weight.T)
    assert all(torch.equal(on_runtime.multiply(hidden[-rows:], weight.T), everything[-rows:]) for rows in (16, 48, 208))


def test_a_frozen_layer_saves_no_input(on_runtime):
    layer, saved = torch.nn.Linear(4, 5).requires_grad_(False), []
    with machine_where(speedup=2), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), id):
        on_runtime.routing(layer, lambda: None)(torch.ones(3, 4, requires_grad=True))
    assert saved == [(4, 5)]


class Checkpointing(Residual):
    def forward(self, x):
        return self.down(self.up(checkpoint(super().forward, x, use_reentrant=False)))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (gpt2, {"recompute": "layer"}),
        (llama, {"recompute": None, "memory_budget": "20GiB"}),
        (Encoder, {}),
        (lambda: Stack([Checkpointing(), Checkpointing()]), {}),
    ],
)
def test_blocks_train_as_in_plain_lightning_without_a_compilation(build, options):
    with machine_where(speedup=2):
        run = fit_like_plain(build, auto(**options), tolerance=1e-4)
    assert run.report.compilations == 0 and run.notices == []
    assert all("linear layers are on ONNX Runtime" in layer.fallback for layer in run.report.layers)


def test_the_chunked_loss_projects_on_the_runtime():
    with machine_where(speedup=2) as shapes:
        run = fit_like_plain(lambda: gpt2(vocab_size=9000), auto(), tokens([(4, 40)] * 2), tolerance=1e-4)
    assert run.report.chunked_loss and (64, 9000) in shapes


class Bigram(Task):
    """Has no repeated layers, so each of its two is a block."""

    def __init__(self):
        super().__init__(torch.nn.Embedding(9000, 16))
        self.head = torch.nn.Linear(16, 9000)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.net(batch["input_ids"])).flatten(0, 1), batch["labels"].flatten())


def test_a_head_that_is_a_block_is_still_chunked():
    with machine_where(speedup=2) as shapes:
        run = fit_like_plain(Bigram, auto(), tokens([(4, 40)] * 2), tolerance=1e-4)
    assert run.report.chunked_loss and (64, 9000) in shapes and (160, 9000) not in shapes


@pytest.mark.parametrize(("speedup", "options"), [(0.9, {}), (2, {"engine": "torch"}), (2, {"recompute": "selective"})])
def test_products_stay_in_pytorch(speedup, options):
    with machine_where(speedup) as shapes:
        fit(Stack, auto(**options))
    assert shapes == []


@pytest.mark.parametrize(("first", "is_remembered"), [(0.9, True), (1.15, False)])
def test_only_a_clear_verdict_is_remembered(first, is_remembered):
    for speedup in (first, 2):
        with machine_where(speedup) as shapes:
            fit(Stack, auto())
    assert (shapes == []) == is_remembered


@pytest.mark.parametrize(("speedups", "expected"), [((2, 0.9), False), ((2, 2), True)])
def test_ranks_agree(ranks, speedups, expected):
    def train():
        with machine_where(speedups[world()[0]]) as shapes:
            fit_like_plain(Stack, auto(recompute="layer", zero_stage=3, zero_backend="torch"))
        return bool(shapes)

    assert ranks.run(2, train) == [expected] * 2
