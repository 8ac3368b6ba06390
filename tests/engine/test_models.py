"""Real architectures learn on ONNX Runtime what they learn in plain Lightning."""

import json
from collections import Counter

import pytest
import torch

from lightning_memopt import MemOptStrategy
from tests.support.models import ZOO, Task, gpt2, llama, tokens
from tests.support.training import fit_like_plain

pytestmark = [pytest.mark.slow, pytest.mark.engine("ort")]


@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        ("gpt2", "selective"),
        ("llama", "selective"),
        ("bert", "layer"),
        ("bart", "layer"),
        ("vit", "off"),
        ("conv", "selective"),
        ("conv", "layer"),
        ("encoder", "off"),
    ],
)
@pytest.mark.exhaustive_but("gpt2-selective", "conv-layer")
def test_matches_plain_lightning(name, recompute):
    build, data = ZOO[name]
    validation = data()[:1] if name == "encoder" else None  # its evaluation has a fused path of its own
    run = fit_like_plain(build, MemOptStrategy(recompute=recompute, strict=True), data(), validation=validation)
    assert len(run.report.layers) >= 2
    assert all(layer.engine == "ort" and layer.ort_flop_share > 0.3 for layer in run.report.layers)
    assert len(run.notices) == (name == "conv")  # batch norm stays in PyTorch


@pytest.mark.parametrize(("build", "linear_layers"), [(gpt2, 4), (llama, 7)])
@pytest.mark.exhaustive_but("llama-7")
def test_the_runtimes_profile_shows_every_linear_layer_in_both_directions(build, linear_layers, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMOPT_ORT_PROFILE_DIR", str(tmp_path))
    blocks, training, validation = 12, tokens([(4, 8), (2, 13), (3, 5)]), tokens([(2, 9), (5, 4)])
    strategy = MemOptStrategy(recompute="off", strict=True)
    run = fit_like_plain(lambda: build(blocks), strategy, training, validation=validation)

    events = [event for path in tmp_path.glob("*.json") for event in json.loads(path.read_text())]
    kernels = Counter(event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time"))
    # One product forward, and two backward: for the input and for the weight.
    calls = blocks * (3 * len(training) + len(validation)) + 3 + 1  # with a trial of each graph
    assert kernels["Gemm"] + kernels["FusedGemm"] == calls * linear_layers
    assert run.model.net.config.use_cache
    assert run.report.compilations == 2  # training and evaluation


def test_the_key_value_cache_is_written_once_and_generation_uses_it():
    class Generating(Task):
        def training_step(self, batch, batch_idx):
            output = self.net(**batch)
            cache = output.get("cache") or output.get("past_key_values")
            self.caches.append(cache)
            self.losses.append(output.loss.item())
            return output.loss + sum(layer.keys.square().mean() for layer in cache.layers)

        def validation_step(self, batch, batch_idx):
            hook = self.net.model.layers[0].register_forward_pre_hook(lambda _, args: self.fed.append(args[0].size(1)))
            prompt = batch["input_ids"]
            output = self.net.generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, eos_token_id=None
            )
            self.validation_losses += output.flatten().tolist()
            hook.remove()

    def build():
        model = Generating(llama())
        model.caches, model.fed = [], []
        return model

    run = fit_like_plain(build, MemOptStrategy(recompute="layer", strict=True), validation=tokens()[:1])
    assert [layer.keys.size(2) for cache in run.model.caches for layer in cache.layers] == [8] * 8
    assert run.model.fed == [8, 1, 1]
    assert "decoding from a key-value cache" in run.report.layers[0].fallback


@pytest.mark.exhaustive
def test_a_models_own_checkpointing_runs_and_the_option_is_named():
    def build():
        net = gpt2()
        net.gradient_checkpointing_enable()
        return net

    run = fit_like_plain(build, MemOptStrategy(strict=True))
    [notice] = run.notices
    assert "own gradient checkpointing" in notice and 'recompute="layer"' in notice and "KiB" in notice


@pytest.mark.exhaustive
def test_hidden_states_that_hooks_collect_are_complete():
    class Collecting(Task):
        def loss(self, batch):
            output = self.net(**batch, output_hidden_states=True)
            assert len(output.hidden_states) == 3
            return output.loss + sum(state.square().mean() for state in output.hidden_states)

    fit_like_plain(lambda: Collecting(llama()), MemOptStrategy(recompute="layer", strict=True))
