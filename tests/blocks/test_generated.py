"""Seeded mixtures of odd code learn what they learn in plain Lightning. `generator.py` runs more seeds."""

import pytest

from tests.blocks.generator import compare
from tests.support.device import DEVICE


@pytest.mark.parametrize("seed", range(32))
def test_recompute(seed):
    report = compare(seed, engine="torch", recompute=("layer", "selective")[seed % 2])
    if DEVICE == "cuda" and not report:
        pytest.skip("plain PyTorch has no second derivative of its fused attention")
    assert report.layers[0].fallback is None


@pytest.mark.parametrize(
    ("seed", "engine", "recompute"), [(24, "auto", "off"), (13, "auto", "selective"), (8, "ort", "layer")]
)
@pytest.mark.exhaustive_but("13-auto-selective")
@pytest.mark.engine("ort")
def test_the_engine(seed, engine, recompute):
    assert compare(seed, engine=engine, recompute=recompute).layers[0].engine == "ort"
