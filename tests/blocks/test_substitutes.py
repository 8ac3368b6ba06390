"""A step that calls none of the usual blocks still saves memory, and learns what plain Lightning learns."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.autograd.saved_tensors import bytes_kept_for
from tests.blocks.test_selection import ROWS, Flat, layer, unit
from tests.budget.test_controller import budget, peak_with, small  # noqa: F401
from tests.support.models import Task
from tests.support.training import fit, fit_like_plain


class Using(Task):
    """`use(net, x)` takes the place of `net(x)`."""

    def __init__(self, net, use):
        super().__init__(net)
        self.use, self.kept = use, []

    def loss(self, batch):
        loss = self.use(self.net, batch["x"]).square().mean()
        self.kept.append(bytes_kept_for(loss))
        return loss


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return self.decode(self.encode(x))

    def encode(self, x):
        return self._bend(self._bend(self.up(x)))

    def decode(self, x):
        return self.down(F.dropout(self._bend(x), 0.1, self.training))

    def through_forward(self, x):
        return self(x).sin()

    def _bend(self, x):
        return F.gelu(x).sin()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Codec(), nn.Sequential(*unit(16, 48), nn.Linear(48, 16))

    def forward(self, x):
        return self.second(self.first(x))


def stack():
    return nn.ModuleList(nn.Sequential(*unit(16, 64), nn.Linear(64, 16)) for _ in range(3))


def walk(layers, x):
    for each in layers:
        x = each(x)
    return x


def walk_each(sequentials, x):
    for each in sequentials:
        x = x + walk(each, x)
    return x


USES = {
    "other methods": (Codec, lambda net, x: net.decode(net.encode(x))),
    "inner modules": (Pair, lambda net, x: net.second(net.first(x))),
    "an inner module's method and layers": (
        Pair,
        lambda net, x: walk(net.second, net.first.decode(net.first.encode(x))),
    ),
    "a walk": (Flat, walk),
    "a walk of each repeated block": (stack, walk_each),
    "slices of a Sequential": (lambda: nn.Sequential(*Flat()), lambda net, x: net[12:-2](net[:12](x))),
}


@pytest.mark.parametrize("use", USES)
def test_it_saves_from_the_first_step(use):
    def build():
        return Using(USES[use][0](), USES[use][1])

    run, plain = fit_like_plain(build, layer(), ROWS, tolerance=1e-4), fit(build, "auto", ROWS[:1])
    assert max(run.model.kept) < 0.4 * plain.model.kept[0]
    assert not any("none of the blocks" in notice for notice in run.notices)
    assert not any(callable(value) for module in run.model.net.modules() for value in vars(module).values())


def test_a_walked_sequential_is_cut_into_segments_as_a_called_one_is():
    run = fit_like_plain(lambda: Using(Flat(), walk), layer(), ROWS, tolerance=1e-4)
    assert [each.name for each in run.report.layers] == ["net[0:12]", "net[12:24]", "net[24:36]"] and run.notices == []


def test_a_method_that_calls_forward_leaves_it_the_block():
    run = fit_like_plain(lambda: Using(Codec(), lambda net, x: net.through_forward(x)), layer(), ROWS)
    assert [(each.name, each.calls) for each in run.report.layers] == [("net", len(ROWS))]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_step_does_between_the_layers(seed):
    def build():
        choices, net = random.Random(seed), Flat()
        net[3] = nn.ReLU(inplace=True)
        nn.utils.spectral_norm(net[8])

        def use(net, x):
            taps = []
            for each in net:
                if isinstance(each, nn.Dropout | nn.GELU) and choices.random() < 0.2:
                    continue
                x = each(x)
                match choices.randrange(12):
                    case 0:
                        x = x + 1
                    case 1:
                        taps.append(x.sum(0).square().mean() / len(x) ** 2)
                    case 2:
                        torch.rand(3, device=x.device)
                    case 3 if isinstance(each, nn.Linear):
                        x *= 0.5
                    case 4:
                        copy.deepcopy(each) if isinstance(each, nn.BatchNorm1d) else None
            return x + sum(taps)

        return Using(net, use)

    run = fit_like_plain(build, layer(), ROWS * 2, tolerance=1e-4)
    assert run.model.kept[-1] < 0.8 * fit(build, "auto", ROWS[:1]).model.kept[0]


def test_a_walk_that_stops_early_under_manual_optimization():
    class Manual(Using):
        def __init__(self):
            super().__init__(Flat(), lambda net, x: walk(list(net)[:10], x))
            self.automatic_optimization = False

        def training_step(self, batch):
            optimizer = self.optimizers()
            for _ in range(2):
                optimizer.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                optimizer.step()
            self.losses.append(loss.item())

    fit_like_plain(Manual, layer(), ROWS, tolerance=1e-4)


@pytest.mark.usefixtures("small")
def test_a_budget_plans_for_a_walk():
    def build():
        return Using(Flat(), walk)

    run = fit_like_plain(build, budget(0.6 * peak_with(build, ROWS)), ROWS[:1], tolerance=1e-4)
    assert run.model.kept[-1] < 0.6 * fit(build, "auto", ROWS[:1]).model.kept[0]


@pytest.mark.engine("ort")
def test_strict_still_wants_the_blocks_on_the_engine():
    with pytest.raises(MemOptError, match="called none of the blocks"):
        fit(lambda: Using(Flat(), walk), MemOptStrategy(recompute="layer", strict=True), ROWS[:1])
