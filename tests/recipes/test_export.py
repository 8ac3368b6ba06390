"""An export has what `transformers` and `peft` would write, and takes next to no memory."""

import copy
import json
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.device import HOST, heap
from lightning_memopt.device.footprint import MIB
from lightning_memopt.recipes import pretrained
from lightning_memopt.recipes.export import ExportPretrained
from lightning_memopt.recipes.lora import LoraCausalLM
from tests.support.s3 import download, keys
from tests.support.training import make_trainer

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SMALL | {"model_type": "llama"}
MIXTRAL = SMALL | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 3}
GPT2 = {"model_type": "gpt2", "vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}


def adapted(config, **settings):
    module = LoraCausalLM(config=config, **settings).eval()
    for weight in module.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    return module


def assert_same_folders():
    torch.testing.assert_close(*(load_file(f"{folder}/model.safetensors") for folder in ("ours", "theirs")))
    assert Path("ours/config.json").read_text() == Path("theirs/config.json").read_text()


@pytest.mark.parametrize(
    ("auto_class", "config"),
    [
        (AutoModelForCausalLM, LLAMA | {"tie_word_embeddings": True}),
        (AutoModelForCausalLM, MIXTRAL),  # published with a tensor for each expert
        (AutoModel, SMALL | {"model_type": "gte"}),  # published with queries, keys and values in one tensor
    ],
    ids=["tied", "split", "fused"],
)
def test_the_files_are_those_of_save_pretrained(auto_class, config):
    model = auto_class.from_config(AutoConfig.for_model(**config))
    pretrained.save_pretrained(model, Path("ours"))
    model.save_pretrained("theirs")
    assert_same_folders()


def test_a_large_model_is_written_as_shards(monkeypatch):
    monkeypatch.setattr(pretrained, "_LARGEST_FILE", 30_000)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MIXTRAL))
    pretrained.save_pretrained(model, Path("ours"))
    assert len(set(json.loads(Path("ours/model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("ours").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("config", "targets"),
    [(LLAMA, ["embed_tokens", "q_proj", "lm_head"]), (GPT2, "all-linear"), (MIXTRAL, "all-linear")],
    ids=["embedding", "transposed", "experts"],
)
def test_merged_weights_are_those_of_peft_and_the_model_stays_as_it_was(config, targets):
    module = adapted(config, target_modules=targets)
    before = copy.deepcopy(module.net)
    module.save_pretrained(Path("ours"))
    torch.testing.assert_close(module.net.state_dict(), before.state_dict(), rtol=0, atol=0)
    before.merge_and_unload().save_pretrained("theirs")
    assert_same_folders()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLAMA | {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        (LLAMA | {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        (GPT2, {"target_modules": ["c_attn"], "frozen_dtype": "nf4"}),
    ],
    ids=["tied head", "tied embedding", "nf4"],
)
def test_the_export_computes_what_the_adapted_model_does(config, settings):
    (module := adapted(config, **settings)).save_pretrained(Path("ours"))
    tokens = torch.arange(16).view(2, 8)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("ours")(tokens).logits, module.net(tokens).logits)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_an_export_needs_less_memory_than_one_weight(dtype):
    adapted(LLAMA).save_pretrained(Path("first"))  # its imports
    wide = LLAMA | {"vocab_size": 1 << 16, "hidden_size": 512, "num_hidden_layers": 1}
    module = adapted(wide, target_modules=["lm_head"], frozen_dtype=dtype)
    heap.trim()
    if not HOST.reset_peak():
        pytest.skip("the kernel's peak cannot be reset here")
    before = HOST.in_use()
    module.save_pretrained(Path("ours"))
    assert HOST.peak() - before < 48 * MIB < Path("ours/model.safetensors").stat().st_size / 5


def test_an_export_to_a_bucket_replaces_the_one_before_and_is_tried_before_training(bucket):
    (module := L.LightningModule()).net = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA))
    trainer, export = make_trainer("auto"), ExportPretrained(f"{bucket}/out")
    with pytest.raises(MemOptError, match=r"cannot be written.*does not exist"):
        ExportPretrained(f"{bucket}-typo/out").on_fit_start(trainer, module)
    as_path(f"{bucket}/out/model.safetensors.index.json").write_text("of an earlier export")
    export.on_fit_start(trainer, module)
    assert keys(bucket) == ["out/model.safetensors.index.json"]
    export.on_fit_end(trainer, module)
    assert "out/model.safetensors.index.json" not in keys(bucket)
    loaded = AutoModelForCausalLM.from_pretrained(download(f"{bucket}/out"))
    torch.testing.assert_close(loaded.state_dict(), module.net.state_dict())
