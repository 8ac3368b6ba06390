"""Blocks are found where the activations are, not only where modules repeat."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memopt import MemOptStrategy
from lightning_memopt.autograd.saved_tensors import SavedBytes
from tests.budget.test_controller import budget, peak_with, small  # noqa: F401
from tests.support.models import Residual, Task
from tests.support.training import fit, fit_like_plain

ROWS = [{"x": torch.randn(4096, 16, generator=torch.Generator().manual_seed(seed))} for seed in range(4)]


def unit(source, width):
    return nn.Linear(source, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.GELU()


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x.sin()).tanh().cos().sigmoid().sin()


class Looping(nn.Module):
    """Only its small readout has modules that repeat."""

    def __init__(self):
        super().__init__()
        self.step, self.readout = Messages(), nn.ModuleList([Residual(), Residual()])

    def forward(self, x):
        x = x * self.readout[0].norm.weight
        for _ in range(6):
            x += self.step(x + 1) if _ % 2 else self.step(x.clone())
        return self.readout[1](self.readout[0](x.mean(0))).square().mean()


class Flat(nn.Sequential):
    def __init__(self):
        widths = (16, 96, 64, 64, 48, 48, 32, 32, 32, 16)
        super().__init__(*(layer for pair in pairwise(widths) for layer in unit(*pair)))


class Squaring(Task):
    def loss(self, batch):
        with (saved := SavedBytes(self.parameters())):
            loss = self.net(batch["x"]).square().mean()
        self.saved = saved.total
        return loss


def layer():
    return MemOptStrategy(engine="torch", recompute="layer")


def test_a_module_in_a_loop_is_recomputed_from_the_first_step():
    run = fit_like_plain(lambda: Squaring(Looping()), layer(), ROWS[:1])
    assert "net.step" in [each.name for each in run.report.layers] and run.notices == []
    assert run.model.saved < 0.3 * fit(lambda: Squaring(Looping()), "auto", ROWS[:1]).model.saved


def test_an_input_that_the_caller_overwrites_is_no_obstacle():
    class Overwriting(Looping):
        def forward(self, x):
            x = x * self.readout[0].norm.weight
            x += self.step(x)
            return self.readout[1](self.readout[0](x.mean(0))).square().mean()

    def build():
        net = Overwriting()
        net.step.register_forward_pre_hook(lambda *_: None)
        net.step.forward = lambda x: Messages.forward(net.step, x + 1)
        return Squaring(net)

    assert "net.step" in [each.name for each in fit_like_plain(build, layer(), ROWS).report.layers]


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :256], lambda x: x[:1].expand(8, -1, -1)], ids=["a slice", "an expansion"]
)
def test_an_input_with_gaps_takes_the_same_kernels_in_the_replay(view):
    """A frozen linear layer, as under LoRA, takes another kernel for a contiguous input, and saves no input."""

    class Viewing(Looping):
        def __init__(self):
            super().__init__()
            self.step.requires_grad_(False).forward = lambda x: self.step.linear(x).tanh().cos().sigmoid().sin()

        def forward(self, x):
            x = view((x * self.readout[0].norm.weight).view(8, 512, 16))
            x = sum(self.step(x) for _ in range(4))
            return self.readout[1](self.readout[0](x.mean((0, 1)))).square().mean()

    run = fit_like_plain(lambda: Squaring(Viewing()), layer(), ROWS[:2])
    assert {each.name: each.recompute for each in run.report.layers}["net.step"] == "layer"


def test_a_flat_sequential_is_cut_into_segments():
    run = fit_like_plain(lambda: Squaring(Flat()), layer(), ROWS, tolerance=1e-4)
    assert [each.name for each in run.report.layers] == ["net[0:12]", "net[12:24]", "net[24:36]"]
    assert run.notices == [] and "forward" not in vars(run.model.net)


@pytest.mark.usefixtures("small")
def test_a_budget_finds_them_in_the_first_step():
    def build():
        return Squaring(Flat())

    run = fit_like_plain(build, budget(0.6 * peak_with(build, ROWS)), ROWS[:1], tolerance=1e-4)
    assert any(each.name.startswith("net[") and each.recompute != "off" for each in run.report.layers)


@pytest.mark.parametrize(("inside", "cause"), [(True, "block net holds"), (False, "outside any module")])
def test_where_recompute_saves_little_it_says_why(inside, cause):
    def deep(x):
        for _ in range(80):
            x = F.gelu(x)
        return x

    class Single(nn.Linear):
        def forward(self, x):
            return deep(super().forward(x)) if inside else super().forward(x)

    class Long(Task):
        def loss(self, batch):
            return (self.net(batch["x"]) if inside else deep(self.net(batch["x"]))).mean()

    [notice] = fit(lambda: Long(Single(16, 16)), layer(), ROWS[:1]).notices
    assert "lowers the peak by only" in notice and cause in notice


def test_a_large_block_gives_way_to_the_modules_inside_it():
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Residual(), nn.Sequential(*unit(16, 48), nn.Linear(48, 16))
            self.third = Messages()

        def forward(self, x):
            return self.third(self.second(self.first(x)))

    run = fit_like_plain(lambda: Squaring(Large()), layer(), ROWS, tolerance=1e-4)
    assert [each.name for each in run.report.layers] == ["net.first", "net.second", "net.third"]
