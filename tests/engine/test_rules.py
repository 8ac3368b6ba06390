"""Every lowering rule against PyTorch's own kernel, over layouts and sizes that change."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_memopt.engine.assignment import Assignment, is_computation
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.execution import compile_region
from lightning_memopt.engine.regions import assemble, schedule
from lightning_memopt.engine.rules import RULES
from lightning_memopt.engine.runtime import Runtime
from lightning_memopt.errors import Notices

aten = torch.ops.aten

# Each takes two tensors of shape (n, 4, 6).
CASES = {
    "arithmetic": lambda a, b: (a + b, a - 2 * b, 1 - a, a / b, -a, a.abs(), torch.add(a, b, alpha=3), b.reciprocal()),
    "scalars": lambda a, b: (
        aten.add.Scalar(a, 2),
        aten.sub.Scalar(a, 2),
        aten.mul.Scalar(a, 2),
        aten.div.Scalar(a, 2),
    ),
    "functions": lambda a, b: (a.exp(), a.log(), a.sqrt(), a.rsqrt(), a.sin(), a.cos(), a.tanh(), a.relu()),
    "powers": lambda a, b: (a**1, a**2, a**3.0, a.abs() ** 0.7, a**-2),
    "activations": lambda a, b: ((30 * a).sigmoid().log().clone(), F.silu(a), F.gelu(a), F.gelu(a, approximate="tanh")),
    "gradients": lambda a, b: (aten.tanh_backward(a, b), aten.sigmoid_backward(a, b), aten.silu_backward(a, 9 * b)),
    "broadcast": lambda a, b: (a * b[:1], a + b[0, 0], a * b.transpose(0, 1).sum(0, keepdim=True).transpose(0, 1)),
    "sizes as numbers": lambda a, b: (a / a.size(0), b * (a.size(0) + 1)),
    "reductions": lambda a, b: (a.sum(), a.mean(), a.sum((0, 2)), a.mean(-1, keepdim=True), a.softmax(1)),
    "norm": lambda a, b: aten.native_layer_norm(a, [6], b[0, 0], b[0, 1], 1e-5),
    "products": lambda a, b: (a[0] @ b[0].t(), a[0].t() @ b[0], torch.addmm(a[0, 0, :4], a[0], b[0].t())),
    "batched products": lambda a, b: (torch.bmm(a, b.mT), torch.bmm(a.mT, b), torch.bmm(a[..., :4], b)),
    "convolution": lambda a, b: aten.convolution(a, b[:2, :2, :3], b[0, 0, :2], [2], [1], [1], False, [0], 2),
    "inner views": lambda a, b: (a + 1).permute(2, 0, 1).unsqueeze(0).squeeze(0).detach()[1:, :, ::2] * 2,
    "reshape": lambda a, b: aten._unsafe_view((a + 1).contiguous().view(-1, 3).t().contiguous(), [-1]) * 2,
    "expand": lambda a, b: a.sum(1, keepdim=True).expand(a.shape) * aten.alias(b + 1),
    "split and join": lambda a, b: torch.cat([*(a + 1).split(4, -1)[::-1], *(b + 1).split([1, 5], 2), b], -1),
    "padding": lambda a, b: aten.slice_backward(a + 1, [a.size(0), 4, 9], 2, 1, -2, 1),
    "casts": lambda a, b: (a.double() * b, a.double().float()),
    "edge views": lambda a, b: ((a + b).transpose(0, 2)[1], (a * b).split(2, 1)[1]),
}

LAYOUTS = {
    "contiguous": lambda n: torch.randn(n, 4, 6),
    "permuted": lambda n: torch.randn(4, 6, n).permute(2, 0, 1),
    "sliced": lambda n: torch.randn(n, 4, 12)[..., 3:9],
}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return Runtime(torch.device("cpu"), GraphCache(tmp_path_factory.mktemp("graphs"), Notices()))


def traced(function, *examples):
    """The ATen graph, with only the first size symbolic."""

    def pinned(a, b):
        for tensor in (a, b):
            torch._check(tensor.size(1) == 4)
            torch._check(tensor.size(2) == 6)
        return function(a, b)

    return make_fx(pinned, tracing_mode="symbolic")(*examples)


def on_runtime(function, runtime, *examples):
    module = traced(function, *examples)
    placement = Assignment(runtime)
    lowerable = {node for node in module.graph.nodes if placement.obstacle(node) is None}
    assert [node for node in module.graph.nodes if is_computation(node) and node not in lowerable] == []
    graph = assemble(schedule(module.graph, lowerable), lambda region: compile_region(region, runtime))
    return torch.fx.GraphModule(module, graph)


@pytest.mark.parametrize("layouts", ["contiguous contiguous", "permuted permuted", "permuted sliced"])
@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch(case, layouts, runtime):
    torch.manual_seed(0)
    makers = [LAYOUTS[layout] for layout in layouts.split()]
    lowered = on_runtime(CASES[case], runtime, *(make(5) for make in makers))
    for rows in (5, 7):
        inputs = [make(rows) for make in makers]
        torch.testing.assert_close(lowered(*inputs), CASES[case](*inputs), equal_nan=True)


@pytest.mark.parametrize("case", ["arithmetic", "functions", "gradients", "reductions", "products"])
def test_an_overflow_is_not_hidden(case, runtime):
    """Loss scaling relies on it."""
    a, b = torch.ones(5, 4, 6), torch.ones(5, 4, 6)
    a[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    for actual, expected in zip(on_runtime(CASES[case], runtime, a, b)(a, b), CASES[case](a, b), strict=True):
        assert not actual[~expected.isfinite()].isfinite().any()


def test_the_cases_cover_every_rule():
    examples = torch.randn(5, 4, 6), torch.randn(5, 4, 6)
    used = {node.target for case in CASES.values() for node in make_fx(case)(*examples).graph.nodes}
    # test_capture.py has dropout, and from torch 2.14 on graphs hold no `detach`.
    assert set(RULES) - used <= {aten.native_dropout_backward.default, aten.detach.default}


def test_an_empty_batch(runtime):
    lowered = on_runtime(CASES["arithmetic"], runtime, torch.randn(5, 4, 6), torch.randn(5, 4, 6))
    assert lowered(torch.randn(0, 4, 6), torch.randn(0, 4, 6))[0].shape == (0, 4, 6)
