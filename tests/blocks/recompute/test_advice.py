import re

import pytest
from torch.utils.checkpoint import checkpoint

from lightning_memopt import MemOptStrategy
from tests.blocks.recompute.test_wrapper import bytes_kept_by_blocks
from tests.support.models import Residual, Stack, tokens
from tests.support.training import fit, fit_like_plain

LARGE = [(32, 32)] * 3


@pytest.mark.exhaustive
def test_advice_comes_once_on_rank_0_and_switches_nothing_on(ranks):
    def check():
        run = fit_like_plain(Stack, MemOptStrategy(engine="torch"), tokens(LARGE))
        assert {layer.recompute for layer in run.report.layers} == {"off"}
        return run.notices

    [notice], others = ranks.run(2, check)
    assert 'recompute="layer"' in notice and others == []


@pytest.mark.parametrize("engine", ["torch", "ort"])
@pytest.mark.exhaustive_but("torch")
def test_the_advised_saving_is_real(engine):
    def blocks():
        return [Residual() for _ in range(12)]

    [notice] = fit(lambda: Stack(blocks()), MemOptStrategy(engine=engine), tokens([(8, 32)])).notices
    off, layer = (
        bytes_kept_by_blocks(blocks, MemOptStrategy(engine=engine, recompute=mode)) for mode in ("off", "layer")
    )
    advised = 1024 * int(re.search(r"save ([\d,]+) KiB", notice)[1].replace(",", ""))
    assert advised == pytest.approx(off - layer, rel=0.15)


def test_no_advice_when_weights_dominate():
    assert fit(Stack, MemOptStrategy(engine="torch"), tokens([(1, 4)])).notices == []


@pytest.mark.parametrize(
    ("level", "option", "mode"),
    [
        ("0", None, "off"),
        ("1", None, "layer"),
        ("2", None, "layer"),
        ("1", "selective", "selective"),
        ("", "off", "off"),
    ],
)
def test_a_user_who_chose_is_obeyed_and_not_prompted(monkeypatch, level, option, mode):
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", level)
    run = fit(Stack, MemOptStrategy(engine="torch", recompute=option), tokens(LARGE))
    assert {layer.recompute for layer in run.report.layers} == {mode}
    assert run.notices == []


@pytest.mark.parametrize("engine", ["torch", "ort"])
def test_measuring_does_not_disturb_a_checkpoint_around_the_blocks(engine):
    class Checkpointing(Stack):
        def body(self, x):
            return checkpoint(lambda x: Stack.body(self, x.sin()).tanh(), x, use_reentrant=False)

    [notice] = fit_like_plain(Checkpointing, MemOptStrategy(engine=engine)).notices
    assert "own gradient checkpointing" in notice
