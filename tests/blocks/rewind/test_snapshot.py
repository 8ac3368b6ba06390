"""A block that is rewound computes the same again, and that run leaves no trace."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from lightning_memopt.blocks.rewind.snapshot import Snapshot


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.history = nn.BatchNorm1d(3), 0, []
        self.table, self.generator = np.ones(1), torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.table *= 2
        noise = torch.rand(3) + torch.rand(3, generator=self.generator) + random.random() + np.random.rand()
        return self.norm(x) + self.norm.running_mean + noise + self.calls + len(self.history) + self.table[0]


def outputs(between):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    block, x = Restless(), torch.randn(4, 3)
    snapshot = Snapshot(block, (x,), {})
    return block(x), between(snapshot, lambda: block(x)), block(x)


def test_a_rewound_run_repeats_the_first_and_the_next_is_as_without_it():
    def again(snapshot, run):
        with snapshot.rewound():
            return run()

    first, repeated, following = outputs(again)
    assert torch.equal(repeated, first) and torch.equal(following, outputs(lambda *_: None)[2])


def test_restoring_goes_back_for_good():
    first, _, following = outputs(lambda snapshot, _: snapshot.restore())
    assert torch.equal(following, first)


@pytest.mark.parametrize("source", [random.SystemRandom(), iter(range(9))], ids=["entropy", "iterator"])
def test_what_cannot_be_rewound_is_named(source):
    class Drawing(nn.Module):
        def forward(self, x):
            return x + (self.source.random() if isinstance(self.source, random.Random) else next(self.source))

    block = Drawing()
    block.source = source
    assert "source` cannot be rewound" in Snapshot(block, (), {}).obstacle
