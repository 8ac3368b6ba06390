"""What the engine does with blocks that are not plain tensor arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.blocks import captured
from tests.support.models import WIDTH, Residual, Stack, Task, tokens
from tests.support.training import fit, fit_like_plain

pytestmark = pytest.mark.engine("ort")


def ort(**settings):
    return MemOptStrategy(**{"engine": "ort", "recompute": "off"} | settings)


@torch.library.custom_op("memopt_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) * 2)


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda ctx, grad: grad * 2)


class Then(Residual):
    """A block that applies `function` between its linear layers."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x + self.down(self.function(self.up(x)))


def one_of_four(function):
    return lambda: Stack([Residual(), Residual(), Then(function), Residual()])


def test_sizes_vary_without_a_compilation_for_each():
    first = tokens([(1, 8), (4, 8), (4, 13), (3, 5)])
    run = fit_like_plain(Stack, ort(strict=True), first + tokens([(rows, 18 - rows) for rows in range(2, 17)]))
    assert run.report.compilations == 2  # a size of 1 is a case of its own
    assert 0 < run.report.exports + run.report.cache_hits <= 8


def test_an_operator_that_the_runtime_lacks_stays_in_pytorch_and_is_named_once():
    run = fit_like_plain(one_of_four(opaque), ort(strict=True), tokens([(2, 4)] * 50), tolerance=1e-4)
    [notice] = run.notices
    assert "net.blocks.2" in notice and "memopt_tests.opaque" in notice
    assert [bool(layer.fallback) for layer in run.report.layers] == [False, False, True, False]
    assert all(layer.ort_flop_share == 1 for layer in run.report.layers)
    assert "memopt_tests.opaque" in str(run.report)


@pytest.mark.parametrize("recompute", ["off", "layer"])
def test_a_graph_break_leaves_the_rest_of_the_block_on_the_runtime(recompute):
    run = fit_like_plain(one_of_four(torch.compiler.disable(torch.sin)), ort(strict=True, recompute=recompute))
    [notice] = run.notices
    assert "net.blocks.2" in notice and "graph break" in notice
    assert run.report.layers[2].ort_flop_share == 1


class Hidden(Residual):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


def test_a_block_that_cannot_be_captured_is_reported_or_under_strict_refused():
    def build():
        return Stack([Residual(), Hidden()])

    run = fit_like_plain(build, ort())
    assert [layer.engine for layer in run.report.layers] == ["ort", "torch"]
    assert len(run.notices) == 1 and "up.weight" in run.report.layers[1].fallback
    with pytest.raises(MemOptError, match=r"strict=True.*net\.blocks\.1.*up\.weight"):
        fit(build, ort(strict=True))


def test_a_dtype_that_the_runtime_lacks_stays_in_pytorch():
    run = fit_like_plain(Stack, ort(), tokens()[:2], precision="bf16-mixed", tolerance=1e-3)
    assert all("bfloat16" in layer.fallback and layer.ort_operator_share > 0 for layer in run.report.layers)
    assert len(run.notices) == 1
    with pytest.raises(MemOptError, match=r"strict=True.*bfloat16"):
        fit(Stack, ort(strict=True), precision="bf16-mixed")


def test_float64():
    fit_like_plain(Stack, ort(strict=True), precision="64-true", tolerance=1e-7)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Reversal.apply(x),
        lambda x: torch.utils.checkpoint.checkpoint(lambda y: F.dropout(y.sin(), 0.5), x, use_reentrant=False),
        lambda x: x * x[x > 0].mean(),
        lambda x: x / x.abs().max().item(),
        lambda x: x.tanh() if x.sum() > 0 else x.sin(),
        lambda x: x / x.size(1) ** 0.5,
    ],
    ids=["custom backward", "own checkpoint", "boolean index", "item", "branch", "size as a number"],
)
def test_awkward_code_matches(function):
    fit_like_plain(lambda: Stack([Then(function), Then(function)]), ort(), tokens([(4, 8), (3, 5), (2, 7)]))


def test_dropout_masks_are_fresh_in_training_and_absent_in_evaluation():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return F.dropout(x * self.gain, 0.5, self.training)

    class Probe(Task):
        def loss(self, batch):
            ones = torch.ones(4, 64, requires_grad=self.training)
            output = self.net(ones)
            self.seen.append((self.training, output.detach(), ones))
            return output.sum()

    def build():
        model = Probe(Dropping())
        model.seen = []
        return model

    run = fit(build, ort(recompute="layer"), tokens()[:3], validation=tokens()[:2], val_check_interval=2)
    assert [training for training, *_ in run.model.seen] == [True, True, False, False, True]
    first, second, evaluated, again, last = (output for _, output, _ in run.model.seen)
    assert torch.equal(evaluated, again) and evaluated.all()
    assert not torch.equal(first == 0, second == 0) and not torch.equal(second == 0, last == 0)
    assert all(torch.equal(ones.grad == 0, output == 0) for training, output, ones in run.model.seen if training)


def test_a_hook_added_after_compilation_is_honoured():
    class Hooking(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.net.blocks[1].up.register_forward_hook(lambda module, args, output: output * 3)

    fit_like_plain(lambda: Hooking(Stack()), ort(strict=True))


def test_a_model_without_repeated_blocks_is_taken_whole():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.Linear(WIDTH, 8))

        def forward(self, input_ids, labels):
            return (self.layers(input_ids / 60) - labels / 60).square().mean()

    [layer] = fit_like_plain(Plain, ort(strict=True)).report.layers
    assert (layer.name, layer.engine, layer.ort_flop_share) == ("net", "ort", 1)


def test_blocks_that_are_never_called_are_not_passed_over_in_silence():
    class Bypassing(Stack):
        def body(self, x):
            return self.blocks[0].down(self.blocks[0].up(x))

    assert "called none of the blocks" in fit(Bypassing, ort()).notices[0]
    with pytest.raises(MemOptError, match="called none of the blocks"):
        fit(Bypassing, ort(strict=True))


def test_a_block_that_recompiles_for_ever_goes_to_pytorch(monkeypatch):
    class Counting(Residual):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + self.calls * self.norm(x)

    monkeypatch.setattr(captured, "_COMPILATIONS_PER_BLOCK", 1)
    run = fit_like_plain(lambda: Stack([Counting()]), ort(recompute="layer", layers=Counting))
    assert run.report.layers[0].engine == "torch" and "compiled 2 times" in run.report.layers[0].fallback


def test_a_fault_in_the_block_surfaces_as_itself():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(one_of_four(lambda x: x[..., 1:]), ort())
