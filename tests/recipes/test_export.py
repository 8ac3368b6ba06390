"""An export has what `transformers` and `peft` would write, and takes next to no memory."""

import copy
import json
from pathlib import Path

import lightning as L
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.device import HOST, heap
from lightning_memopt.device.footprint import MIB
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes import pretrained
from lightning_memopt.recipes.export import ExportPretrained
from lightning_memopt.recipes.lora import LoraCausalLM
from lightning_memopt.recipes.tokenizer import load_tokenizer
from tests.recipes.test_files import write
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


def llama(**changes):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA | changes))


def export(folder, **attributes):
    module = L.LightningModule()
    for name, value in attributes.items():
        setattr(module, name, value)
    for hook in ("on_fit_start", "on_fit_end"):
        getattr(ExportPretrained(folder), hook)(make_trainer("auto"), module)


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in Path(folder).rglob("*")}


class OwnWay(torch.nn.Module):
    def save_pretrained(self, folder):
        write(folder / "parts/own.weights", "weights")


def with_templates():
    (tokenizer := load_tokenizer(None)).chat_template = {"default": "stale", "tools": "stale"}
    return tokenizer


EARLIER = {
    "lora": lambda: export("over", net=adapted(LLAMA), tokenizer=with_templates()),
    "its own way": lambda: export("over", net=OwnWay()),
    "shards": lambda: (
        llama().save_pretrained("over", max_shard_size="20KB"),
        with_templates().save_pretrained("over"),
    ),
    "an adapter": lambda: (adapted(LLAMA).net.save_pretrained("over"), Path("over/README.md").unlink()),
}


@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize("earlier", EARLIER)
def test_over_an_earlier_export_it_is_what_it_is_in_an_empty_folder(earlier, has_tokenizer):
    EARLIER[earlier]()
    parts = {
        "net": AutoModel.from_config(AutoConfig.for_model(**LLAMA)),
        "tokenizer": has_tokenizer and load_tokenizer(None),
    }
    for folder in ("over", "empty"):
        for name in ("README.md", "results.json", "mine.safetensors", "notes/config.json"):
            write(f"{folder}/{name}", "mine")
        export(folder, **parts)
    assert contents("over") == contents("empty") and list(contents("over").values()).count(b"mine") == 4


def test_a_tokenizer_that_the_user_has_saved_stays_and_a_manifest_reaches_no_other_folder():
    load_tokenizer(None).save_pretrained("out")
    export("out", net=llama())
    Path("out/link").symlink_to("..")
    write("out/.exported", json.dumps(["../mine", "link/mine", str(Path(write("mine", "mine")).absolute()), "."]))
    export("out", net=llama())
    assert Path("mine").exists() and AutoTokenizer.from_pretrained("out").eos_token_id == 0


QUERIES = {"target_modules": ["q_proj"], "init_lora_weights": False}
ADAPTERS = {
    "lora": peft.LoraConfig(**QUERIES, use_rslora=True, bias="all"),
    "dora": peft.LoraConfig(**QUERIES, use_dora=True),
    "a bias": peft.LoraConfig(**QUERIES, lora_bias=True),
    "whole modules": peft.LoraConfig(**QUERIES, modules_to_save=["lm_head", "norm"]),
    "some tokens": peft.LoraConfig(**QUERIES, trainable_token_indices=[1, 2]),
    "ia3": peft.IA3Config(),
    "loha": peft.LoHaConfig(target_modules=["v_proj"]),
    "add_adapter": peft.LoraConfig(**QUERIES),
    "two adapters": peft.LoraConfig(**QUERIES),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_users_own_peft_model_is_merged_and_its_adapter_is_beside_it(kind):
    net, settings = llama(tie_word_embeddings=True, attention_bias=True), copy.deepcopy(ADAPTERS[kind])
    base = copy.deepcopy(net)
    if kind == "add_adapter":
        net.add_adapter(settings)
    else:
        net = peft.get_peft_model(net, settings)
    if kind == "two adapters":
        net.add_adapter("unused", peft.LoraConfig(target_modules=["v_proj", "q_proj"], init_lora_weights=False))
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    expected = net.eval()(tokens := torch.arange(16).view(2, 8)).logits
    export("out", net=net)
    merged, loading = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(loading.values()) and not Path("out/adapter_config.json").exists()
    assert not torch.allclose(base(tokens).logits, expected, atol=1e-3)
    for model in (merged, net, peft.PeftModel.from_pretrained(base, "out/adapter")):
        torch.testing.assert_close(model(tokens).logits, expected)


PROMPTS = [
    peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
]


@pytest.mark.parametrize("settings", PROMPTS, ids=["in the input", "in attention"])
def test_a_learned_prompt_is_exported_by_itself(settings):
    write("out/README.md", "mine")
    with pytest.warns(MemOptWarning, match="has only the adapter"):
        export("out", net=peft.get_peft_model(llama(), settings))
    assert Path("out/adapter_config.json").exists() and not Path("out/config.json").exists()
    assert Path("out/README.md").read_text() == "mine"


def test_no_file_of_the_users_is_lost_to_an_export():
    for name in ("vocab.txt", "config.json", "chat_template.jinja"):
        write(f"out/{name}", "mine")
    with pytest.warns(MemOptWarning, match=r"It is now out/\w+\.\w+\.orig"):
        for _ in range(2):
            export("out", net=llama(), tokenizer=load_tokenizer(None))
    mine = {name for name, held in contents("out").items() if held == b"mine"}
    assert mine == {"vocab.txt", "config.json.orig", "chat_template.jinja.orig"}


def test_an_adapter_is_no_base():
    llama().save_pretrained("base")
    LoraCausalLM("base").save_pretrained(Path("out"))
    with pytest.raises(MemOptError, match="out/adapter is an adapter"):
        LoraCausalLM("out/adapter")


def test_the_base_of_frozen_weights_is_not_overwritten():
    llama().save_pretrained("base")
    Path("link").symlink_to("base")
    with pytest.raises(MemOptError, match="export_dir=link holds the base"):
        export("link", net=LoraCausalLM("base"))
