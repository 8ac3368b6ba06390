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


@pytest.mark.engine("ort")
def test_the_lstm_has_a_graph_break_at_which_our_hooks_are_not_compiled():
    strategy = MemOptStrategy(engine="ort")
    assert_same_weights(fit(lstm, strategy), fit(lstm, "auto"))
    model, graphs, ids = lstm().model, [], tokens()[0]["input_ids"]
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(ids, model.init_hidden(len(ids)))
    assert strategy.report().compilations == len(graphs) > 0


def test_the_lstm_keeps_its_list_of_weights_at_stage_3():
    assert_same_weights(fit(lstm, MemOptStrategy(zero_stage=3, recompute="layer")), fit(lstm, "auto"))


@pytest.mark.exhaustive
def test_the_transformer():
    def build():
        return LightningTransformer(VOCABULARY)

    strategy = MemOptStrategy(engine="torch", recompute="layer", zero_stage=3)
    assert_same_weights(fit(build, strategy), fit(build, "auto"))
    assert len(strategy.report().layers) == 4
