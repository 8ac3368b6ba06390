"""PEFT's LoRA trains on split layers as it does on whole ones."""

from functools import partial

import pytest
import torch

from lightning_memopt import MemOptError
from tests.support.models import WITHOUT_DROPOUT
from tests.support.training import assert_like_one_process, fit, outcome, tensor_parallel, zero

peft = pytest.importorskip("peft")


def adapted(name, **settings):
    config = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False, "fan_in_fan_out": name == "gpt2"}
    return peft.get_peft_model(WITHOUT_DROPOUT[name](), peft.LoraConfig(**config | settings))


@pytest.mark.parametrize(("name", "stage"), [("llama", 3), ("gpt2", 0), ("bart", 2)])
@pytest.mark.exhaustive_but("llama-3", "gpt2-0")
def test_two_by_two_matches_one_process_and_resumes_there(ranks, name, stage):
    def train():
        run = fit(build, tensor_parallel(stage, recompute="layer"), gradient_clip_val=0.3)
        run.trainer.save_checkpoint("saved.ckpt")
        return outcome(run)

    build, settings = partial(adapted, name), {"gradient_clip_val": 0.3, "max_epochs": 2}
    assert_like_one_process(ranks.run(4, train), fit(build, "auto", gradient_clip_val=0.3))
    resumed = outcome(fit(build, zero(0), ckpt_path="saved.ckpt", seed=1, **settings))
    assert_like_one_process([resumed], fit(build, "auto", **settings), since=4)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.3},
        {"lora_bias": True, "use_rslora": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["down_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]},
    ],
    ids=["dropout", "bias", "vocabulary", "saved modules", "a saved row"],
)
def test_its_options(ranks, settings):
    def train():
        run = fit(build, tensor_parallel(0, recompute="layer"))
        return outcome(run), run.random_state

    expected = fit(build := partial(adapted, "llama", **settings), "auto")
    results, states = zip(*ranks.run(2, train), strict=True)
    assert_like_one_process(results, expected)
    assert all(torch.equal(state, expected.random_state) for state in states)


def test_a_variant_that_needs_whole_weights_is_refused_by_name(ranks):
    def attempt():
        with pytest.raises(MemOptError, match=r"plain LoRA, but .*q_proj is .* with DoraLinearVariant"):
            fit(partial(adapted, "llama", use_dora=True), tensor_parallel(0))

    ranks.run(2, attempt)
