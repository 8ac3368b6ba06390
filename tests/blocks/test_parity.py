"""The engine runs a block only if it gives what eager PyTorch gives."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.engine import execution, rules
from tests.blocks.generator import Cube
from tests.blocks.odd import Odd, odd
from tests.support.models import Task, tokens
from tests.support.training import fit, fit_like_plain, on_runtime

pytestmark = pytest.mark.cpu
aten = torch.ops.aten


def reasons(build, batches=None, **options):
    """Trains like plain Lightning without a warning, and returns why each block left the engine."""
    run = fit_like_plain(build, on_runtime(**{"layers": Odd, "recompute": "off"} | options), batches)
    assert run.notices == []
    return [layer.fallback if layer.engine == "torch" else None for layer in run.report.layers]


def tanh(block, h):
    return h.tanh()


@pytest.mark.parametrize(
    ("operator", "rule", "what"),
    [
        (aten.tanh.default, lambda graph, dtype, x: graph.pointwise("Tanh", x) * 1.001, "the result"),
        (aten.tanh_backward.default, lambda graph, dtype, grad, y: grad * (1.01 - y * y), "the gradient of"),
    ],
    ids=["forward", "backward"],
)
def test_a_wrong_kernel_is_caught_before_it_trains(monkeypatch, operator, rule, what):
    monkeypatch.setitem(rules.RULES, operator, rule)
    assert all(what in reason for reason in reasons(odd(tanh)))


def test_a_dropped_draw_falls_back_or_under_strict_raises():
    build = odd(lambda block, h: [torch.rand(3), h.tanh()][1])
    assert all("PyTorch's random stream differs" in reason for reason in reasons(build))
    with pytest.raises(MemOptError, match=r"strict=True.*net\.blocks\.0.*random stream"):
        fit(build, MemOptStrategy(layers=Odd, strict=True))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_later_failure_of_the_runtime_leaves_the_step_right(monkeypatch, direction):
    run = execution.HostRunner._run

    def failing(runner, inputs, numbers, sizes):
        is_third_batch = any(tensor.shape[:2] == (3, 5) for tensor in inputs.values())
        if is_third_batch and (torch._C._current_autograd_node() is None) == (direction == "forward"):
            raise RuntimeError("no such kernel")
        return run(runner, inputs, numbers, sizes)

    monkeypatch.setattr(execution.HostRunner, "_run", failing)
    build = odd(lambda block, h: torch.dropout(h, 0.5, True).tanh())
    assert all("no such kernel" in reason for reason in reasons(build, tokens([(4, 8), (4, 8), (3, 5), (4, 8)])))


def test_an_unused_result_gets_no_gradient_and_the_block_stays_on_the_engine():
    def logging(block, h):
        block.logged = (h * 0).sqrt().sum()  # a gradient of zero would give NaN
        return checkpoint(lambda y: torch.dropout(y.tanh(), 0.5, True), h, use_reentrant=False)

    assert reasons(odd(logging)) == [None, None]


def test_a_second_derivative_that_starts_in_a_later_step():
    class Penalized(Task):
        def loss(self, batch):
            hidden = self.net.embed(batch["input_ids"])
            loss = self.net.body(hidden).square().mean()
            return (
                loss + sum(each.square().sum() for each in torch.autograd.grad(loss, hidden, create_graph=True))
                if self.global_step
                else loss
            )

    build = odd(lambda block, h: Cube.apply(h.tanh()), Penalized)
    assert all("second derivative" in reason for reason in reasons(build, recompute="layer"))


def test_a_trial_fires_no_hook_of_a_weight_and_its_side_effects_are_undone():
    def prepare(model):
        model.events = events = []
        block = model.net.blocks[0]
        block.gain.register_hook(lambda grad: events.append("gradient"))
        block.gain.register_post_accumulate_grad_hook(lambda weight: events.append("accumulated"))
        block.inner.register_forward_pre_hook(lambda *_: setattr(model, "was_called", not model.was_called))
        model.was_called = False

    run = fit(odd(tanh, prepare=prepare), MemOptStrategy(layers=["net.blocks.0"], strict=True), tokens()[:1])
    assert run.model.events == ["gradient", "accumulated"] and run.model.was_called


def test_a_python_generator_of_the_blocks_own_keeps_moving():
    def prepare(model):
        for block in model.net.blocks:
            block.generator = random.Random(0)

    build = odd(lambda block, h: h * block.generator.uniform(0.5, 1.5), prepare=prepare)
    assert all("Odd.generator" in reason for reason in reasons(build))


def test_a_tensor_subclass_runs_eagerly():
    class Labelled(torch.Tensor):
        pass

    def prepare(model):
        model.net.embed.register_forward_hook(lambda module, args, output: output.as_subclass(Labelled))

    assert all("Labelled" in reason for reason in reasons(odd(tanh, prepare=prepare)))
