"""What shapes the model is read, derived from the tensors, or asked for, and never made up."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, huggingface_config, open_checkpoint
from tests.support import megatron_core as core
from tests.support.foreign import written_by
from tests.support.megatron_core import LLAMA, QWEN3_MOE
from tests.support.training import fit, zero

SCALED = LLAMA | {"add_bias_linear": False, "norm_epsilon": 1e-3, "use_rope_scaling": True, "rope_scaling_factor": 32}
SCALED |= {"rotary_base": 10**7, "max_position_embeddings": 16384}
FOLDER = Path("saved/iter_0000002")


def job_without_args(ranks, settings):
    """Returns the logits at the save, and the losses of the next two steps."""

    def train(saves):
        with core.running(args := core.arguments(settings)):
            core.randomize(model := core.build(args)[0])
            core.train(model, optimizer := core.optimizer_for([model], args), 2)
            if saves:  # which changes the live optimizer on a CPU
                return core.save_dist(FOLDER, args, [model], optimizer, step=2, with_args=False)
            return core.logits(model).detach()[..., :50], core.train(model, optimizer, 2)

    ranks.run(1, train, saves=True)
    return ranks.run(1, train, saves=False)[0]


def write_run_config(settings, **changes):
    """With the keys and the spelling of Megatron-Bridge's `GPTModelProvider`."""
    renamed = {"norm_epsilon": "layernorm_epsilon", "max_position_embeddings": "seq_length"}
    renamed |= {"num_experts": "num_moe_experts", "use_rope_scaling": "rope_scaling", "swiglu": "gated_linear_unit"}
    model = {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider", "rope_scaling": False}
    model |= {"rotary_percent": 1.0, "rotary_interleaved": False, "layernorm_zero_centered_gamma": False}
    model |= dict.fromkeys(("window_size", "seq_len_interpolation_factor", "moe_router_topk_scaling_factor"))
    model |= {"activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"}}
    model |= {"moe_router_score_function": "softmax", "share_embeddings_and_output_weights": False}
    only_in_args = ("group_query_attention", "untie_embeddings_and_output_weights")
    model |= {renamed.get(name, name): value for name, value in settings.items() if name not in only_in_args}
    (FOLDER / "run_config.yaml").write_text(yaml.safe_dump({"model": model | changes, "optimizer": {"lr": 0.01}}))


def assert_converts(source, logits, **options):
    aggregate(source, "model", to="huggingface", force=True, **options)
    model = AutoModelForCausalLM.from_pretrained("model")
    torch.testing.assert_close(model(core.TOKENS).logits[..., :50], logits, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("error::lightning_memopt.errors.MemOptWarning")
@pytest.mark.parametrize("settings", [SCALED, QWEN3_MOE], ids=["llama", "experts"])
def test_megatron_bridge_has_them_in_its_run_config(settings):
    logits, losses = written_by(job_without_args, settings)
    write_run_config(settings)
    assert_converts(FOLDER / "run_config.yaml", logits)

    def build():
        return core.CarriesOn(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model")))

    run = fit(build, zero(0), ckpt_path="saved", max_steps=4, max_epochs=-1)
    torch.testing.assert_close(run.model.losses, losses, rtol=1e-5, atol=0)
    assert run.notices == []


@pytest.mark.parametrize("settings", [SCALED, QWEN3_MOE], ids=["llama", "experts"])
def test_one_error_asks_for_all_that_is_needed_and_a_warning_names_the_switches(settings):
    logits, _ = written_by(job_without_args, settings)
    with pytest.warns(UserWarning, match="tokenizer's size"):
        aggregate("saved", "merged.ckpt")
    for source in ("saved", "merged.ckpt"):
        switches = {name: settings[name] for name in ("use_rope_scaling", "moe_router_pre_softmax") if name in settings}
        with pytest.raises(MemOptError) as raised:
            huggingface_config(source, megatron_args=switches)
        asked = {name: settings[name] for name in re.findall(r"--arg (\w+)=", str(raised.value))}
        assert {
            "rotary_base",
            "norm_epsilon",
            "num_attention_heads",
        } <= asked.keys() and "num_query_groups" not in asked
        with pytest.warns(UserWarning, match="does not record whether the run set .*rotary_interleaved"):
            assert_converts(source, logits, megatron_args=asked | switches | {"vocab_size": 50})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_target_": "bridge.GemmaModelProvider"}, "GemmaModelProvider, whose code may change"),
        ({"transformer_layer_spec": {"_target_": "olmoe.olmoe_layer_spec"}}, "olmoe_layer_spec, whose code"),
        ({"activation_func": {"_target_": "torch._C._nn.gelu"}}, "without both RMSNorm and SwiGLU"),
        ({"position_embedding_type": "yarn"}, "position_embedding_type='yarn'"),
        ({"moe_router_score_function": "sigmoid"}, "moe_router_score_function='sigmoid'"),
        ({"moe_router_topk": 5}, "more than the model's 4 experts"),
        ({"rotary_base": "large"}, "`rotary_base` is 'large', which is not a number"),
        ({"rotary_interleaved": "no"}, "neither true nor false"),
        ({"num_query_groups": 4}, "does not fit 8 heads in 4 query groups"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(changes, message):
    written_by(job_without_args, QWEN3_MOE)
    write_run_config(QWEN3_MOE, **changes)
    with pytest.raises(MemOptError, match=message):
        huggingface_config("saved")


def test_the_run_config_is_only_data_and_the_users_word_comes_first():
    written_by(job_without_args, SCALED)
    write_run_config(SCALED, layernorm_epsilon="1e-6", hook="HOOK")
    path = FOLDER / "run_config.yaml"
    path.write_text(path.read_text().replace("HOOK", "!!python/object/apply:os.mkdir [executed]"), "utf-16")
    assert huggingface_config("saved")["rms_norm_eps"] == 1e-6 and not Path("executed").exists()
    assert huggingface_config("saved", megatron_args={"layernorm_epsilon": 0.5})["rms_norm_eps"] == 0.5
    for text, message in (("model: [1", "is truncated or damaged"), (json.dumps(["x" * 2**20]), "is larger than")):
        path.write_text(text)
        with pytest.raises(MemOptError, match=rf"run_config\.yaml.* {message}"):
            open_checkpoint("saved")
