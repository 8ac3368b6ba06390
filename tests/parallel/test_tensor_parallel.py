"""A split model learns what the whole one does in one process."""

from functools import partial

import pytest
import torch

from tests.support.models import bart, gpt2, llama
from tests.support.training import fit, tensor_parallel

MODELS = {
    "llama": llama,
    "gpt2": partial(gpt2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "bart": partial(bart, dropout=0.0),
}


def outcome(run):
    return run.model.losses, run.model.state_dict(), run.notices


def assert_like(results, expected):
    for _, weights, notices in results:
        assert notices == []
        torch.testing.assert_close(weights, expected.model.state_dict(), rtol=1e-4, atol=1e-5)
    mean = torch.tensor([losses for losses, _, _ in results]).mean(0)
    torch.testing.assert_close(mean, torch.tensor(expected.model.losses))


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("name", MODELS)
def test_two_by_two_matches_one_process(ranks, name, stage):
    results = ranks.run(4, lambda: outcome(fit(MODELS[name], tensor_parallel(stage), gradient_clip_val=0.3)))
    assert_like(results, fit(MODELS[name], "auto", gradient_clip_val=0.3))


@pytest.mark.parametrize("recompute", ["off", "selective", "layer"])
@pytest.mark.parametrize("name", MODELS)
def test_on_the_runtime(ranks, name, recompute):
    def train():
        run = fit(MODELS[name], tensor_parallel(engine="ort", strict=True, recompute=recompute))
        print(run.report)
        return outcome(run)

    assert_like(ranks.run(2, train), fit(MODELS[name], "auto"))
