"""Lightning's own demo modules, on synthetic data, learn what they do without the strategy."""

import pytest
import torch
from lightning.pytorch.demos import LightningTransformer
from lightning.pytorch.demos.lstm import LightningLSTM, SimpleLSTM

from lightning_memopt import MemOptStrategy
from tests.support.models import VOCABULARY, WIDTH, tokens
from tests.support.training import assert_same_weights, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Block model does not run wholly")


def lstm():
    module = LightningLSTM(VOCABULARY)
    module.model = SimpleLSTM(VOCABULARY, WIDTH, WIDTH, nlayers=2)
    return module


def fit(build, strategy):
    torch.manual_seed(0)
    module = build()
    module.prepare_data = lambda: None  # it downloads WikiText
    pairs = [(batch["input_ids"], batch["labels"].roll(-1, 1)) for batch in tokens()]
    make_trainer(strategy).fit(module, torch.utils.data.DataLoader(pairs, batch_size=None))
    return module


@pytest.mark.parametrize("options", [{}, {"zero_stage": 3, "recompute": "layer"}])
def test_the_lstm(options):
    strategy = MemOptStrategy(**options)
    assert_same_weights(fit(lstm, strategy), fit(lstm, "auto"))
    assert strategy.report().compilations <= 2  # at the graph break, Dynamo must not compile our saved-tensor hooks


def test_the_transformer():
    def build():
        return LightningTransformer(VOCABULARY)

    strategy = MemOptStrategy(engine="torch", recompute="layer", zero_stage=3)
    assert_same_weights(fit(build, strategy), fit(build, "auto"))
    assert len(strategy.report().layers) == 4
