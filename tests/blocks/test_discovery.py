import pytest
from torch import nn

from lightning_memopt import MemOptError
from lightning_memopt.blocks.discovery import find_blocks
from tests.support.models import ConvBlock, Encoder, Residual, Stack, Task, bart, gpt2


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def unit():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU())


shared = Residual()


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: gpt2(layers=1), "transformer.h.0"),
        (bart, "model.encoder.layers.0 model.encoder.layers.1 model.decoder.layers.0 model.decoder.layers.1"),
        (Encoder, "blocks.layers.0 blocks.layers.1"),
        (lambda: Stack([Residual(), ConvBlock()]), "blocks.0 blocks.1"),
        (lambda: Stack([shared, shared, Residual()]), "blocks.0 blocks.2"),
        (lambda: nn.Sequential(nn.Linear(1, 1), unit(), unit()), "1 2"),
        (lambda: nn.Sequential(*(nn.Sequential(ConvBlock(), ConvBlock()) for _ in "ab")), "0.0 0.1 1.0 1.1"),
        (lambda: holder(first=Residual(), second=Residual(), head=nn.Linear(1, 1)), "first second"),
        (lambda: holder(a=Encoder(), b=Encoder()), " ".join(f"{x}.blocks.layers.{i}" for x in "ab" for i in (0, 1))),
        (lambda: Task(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))), "net"),
        (lambda: holder(encoder=unit(), decoder=unit(), loss=nn.MSELoss()), "encoder decoder"),
    ],
)
def test_finds_the_blocks(build, expected):
    assert list(find_blocks(build())) == expected.split()


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [(["blocks.*"], "blocks.0 blocks.1 blocks.2"), (["blocks.[02]", nn.Embedding], "embed blocks.0 blocks.2")],
)
def test_selects_the_outermost_matches(selectors, expected):
    assert list(find_blocks(Stack(), selectors)) == expected.split()


@pytest.mark.parametrize("selector", ["layers.*", "blocks", nn.Conv2d])
def test_a_selector_that_matches_nothing_is_named(selector):
    with pytest.raises(MemOptError, match=r"matches no module.*blocks\.0"):
        find_blocks(Stack(), [Residual, selector])
