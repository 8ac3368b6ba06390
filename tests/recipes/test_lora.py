"""LoRA's checkpoints, and the lossy savings against what `transformers` makes of the same names."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.cli.config import build
from lightning_memopt.cli.plan import plan
from lightning_memopt.recipes.lora import LoraCausalLM
from lightning_memopt.recipes.text import TextData
from tests.recipes.test_recipes import ON_TEXT, TEXT, composed, exported, has_learned, held_out, logged, run
from tests.support.device import IS_EMULATED
from tests.support.training import make_trainer

LAST = "run/checkpoints/last.ckpt"
FROM_BASE = (*ON_TEXT, "model=distilgpt2", "model.pretrained=base", "data.tokenizer=null")


def save_base(model="llama_tiny", seed=0):
    torch.manual_seed(seed)
    build(composed(f"model={model}").model).net.save_pretrained("base")


@pytest.fixture(autouse=True)
def _base_and_text():
    Path("my text.txt").write_text(TEXT)
    save_base()


@pytest.fixture(autouse=True)
def _with_kernels(request):
    if IS_EMULATED and "nf4" in request.node.name:
        pytest.skip("needs the CUDA kernels of bitsandbytes, and the emulator cannot run them")


def tune(steps, *overrides):
    run("lora_tiny", *FROM_BASE, "model.schedule=constant", f"trainer.max_steps={steps}", *overrides)


@pytest.mark.parametrize("lossy", ["", "model.frozen_dtype=nf4 model.optimizer=adamw_8bit model.rank=64"])
@pytest.mark.exhaustive_but("")
def test_a_checkpoint_has_the_adapters_alone_and_resumes(lossy):
    tune(4, *lossy.split())
    expected = logged("loss")
    shutil.rmtree("run")
    tune(2, *lossy.split())
    saved = torch.load(LAST)
    assert all("lora_" in name for name in saved["state_dict"])
    assert len(saved["optimizer_states"][0]["state"]) == len(saved["state_dict"]) == 28
    assert ("torch.uint8" in str(saved["optimizer_states"])) == bool(lossy)
    tune(4, *lossy.split())
    assert logged("loss") == pytest.approx(expected)

    logits = exported(AutoModelForCausalLM)(held_out()).logits
    torch.testing.assert_close(LoraCausalLM.load_from_checkpoint(LAST, "cpu").net(held_out()).logits, logits)
    save_base(seed=1)
    for resume in (lambda: tune(5, *lossy.split(), "ckpt_path=last"), lambda: LoraCausalLM.load_from_checkpoint(LAST)):
        with pytest.raises(MemOptError, match="another base model"):
            resume()


def test_a_checkpoint_that_holds_the_base_resumes_and_the_next_keeps_it():
    model = LoraCausalLM("base")
    model.on_save_checkpoint = lambda checkpoint: None  # as earlier releases saved
    (trainer := make_trainer("auto", max_steps=2)).fit(model, TextData("my text.txt"))
    trainer.save_checkpoint("old.ckpt")
    frozen = {name: value for name, value in torch.load("old.ckpt")["state_dict"].items() if "lora_" not in name}
    save_base(seed=1)
    tune(3, "ckpt_path=old.ckpt", "trainer.max_epochs=2")
    saved = torch.load(LAST)
    assert frozen and saved["global_step"] == 3
    torch.testing.assert_close({name: saved["state_dict"][name] for name in frozen}, frozen, check_device=False)


@pytest.mark.parametrize(("dtype", "model"), [("bfloat16", "llama_tiny"), ("nf4", "llama_tiny"), ("nf4", "tiny")])
def test_a_lossy_base_computes_what_that_of_transformers_does(dtype, model):
    save_base(model)
    settings = {"dtype": torch.bfloat16}
    if dtype == "nf4":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        settings = {"quantization_config": nf4, "device_map": "cpu"}
    results = []
    for net in (LoraCausalLM("base", frozen_dtype=dtype).net, AutoModelForCausalLM.from_pretrained("base", **settings)):
        tokens = torch.arange(16).view(2, 8)
        embedded = net.eval().get_input_embeddings()(tokens).detach().requires_grad_()
        (output := net(inputs_embeds=embedded, labels=tokens)).loss.backward()
        results.append((output.logits, embedded.grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        ("bfloat16", "", 1e-2),
        ("nf4", "strategy.memory_budget=64GiB", 1e-5),
        pytest.param("nf4", "strategy.engine=auto", 1e-5, marks=pytest.mark.exhaustive),
    ],
)
def test_a_lossy_base_learns_and_its_export_has_the_logged_validation_loss(dtype, options, tolerance):
    tune(-1, f"model.frozen_dtype={dtype}", "trainer.limit_train_batches=8", *options.split())
    model = exported(AutoModelForCausalLM)
    assert has_learned(0.1) and model.dtype == torch.float32
    assert logged("val_loss") == pytest.approx([model(held_out(), labels=held_out()).loss.item()], abs=tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["nf4", "bfloat16"])
@pytest.mark.parametrize("options", ["", "strategy.sharded_checkpoints=true"])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_sharded_lossy_base_resumes_on_one_device(ranks, backends, stage, dtype, options):
    same = [f"model.frozen_dtype={dtype}", "trainer.limit_train_batches=6", "data.validation_share=0.015"]
    sharded = [f"strategy.zero_stage={stage}", f"strategy.zero_backend={backends}", "trainer.devices=2"]
    ranks.run(2, tune, -1, *same, *sharded, *options.split())
    tokens = torch.tensor(list(TEXT.encode())[: len(TEXT) // 32 * 32]).view(-1, 32)[-4:]
    loss = exported(AutoModelForCausalLM)(tokens, labels=tokens).loss.item()
    assert has_learned(0.1) and logged("val_loss") == pytest.approx([loss], abs=1e-5 if dtype == "nf4" else 1e-2)
    Path("run").rename("first")
    tune(7, *same, "ckpt_path=first/checkpoints/last.ckpt", "trainer.max_epochs=2")
    assert logged("loss") == pytest.approx([loss], abs=0.1)


def mebibytes(pattern, text):
    number, unit = re.search(pattern.replace("SIZE", r"([\d.,]+) ([KMG])iB"), text).groups()
    return float(number.replace(",", "")) * {"K": 2**-10, "M": 1, "G": 2**10}[unit]


@pytest.mark.parametrize(
    ("recipe", "option", "kind"),
    [
        ("lora", "model.frozen_dtype=nf4", "weights"),
        ("lora", "model.frozen_dtype=bfloat16", "weights"),
        ("chat", "model.optimizer=adamw_8bit", "optimizer"),
    ],
)
@pytest.mark.exhaustive
def test_a_plan_counts_the_true_size_and_a_refusal_says_what_it_saves(recipe, option, kind):
    def held(*overrides):
        model = build(composed(*settings, *overrides).model)
        if kind == "weights":
            return sum(weight.nbytes for weight in model.parameters()) / 2**20
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        (optimizer := model.configure_optimizers()).step()
        tensors = {each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each)}
        return sum(tensor.nbytes for tensor in tensors) / 2**20

    settings = [f"recipe={recipe}", "model=llama_tiny", "data.sequence_length=16", "data.batch_size=1"]
    settings += ["model.config.hidden_size=512", "model.config.intermediate_size=4096", "trainer.accelerator=cuda"]
    settings += ["strategy.zero_stage=0", "strategy.engine=torch"]
    lossy = held(option)
    assert mebibytes(rf"{kind} +SIZE", plan(composed(*settings, option))) == pytest.approx(lossy, rel=0.06)
    with pytest.raises(MemOptError, match="too small") as refusal:
        plan(composed(*settings, "strategy.memory_budget=2MiB"))
    assert mebibytes(rf"SIZE by [^;]*{option}", str(refusal.value)) == pytest.approx(held() - lossy, rel=0.02)


def test_a_lossy_base_needs_adapters():
    with pytest.raises(MemOptError, match="frozen_dtype=nf4 is for a frozen base"):
        run("chat_tiny", "model.frozen_dtype=nf4")


@pytest.mark.exhaustive
def test_under_a_budget_every_rank_starts_from_the_base_of_the_first(ranks):
    def base_after_a_step(strategy):
        torch.manual_seed(torch.distributed.get_rank())
        model = LoraCausalLM(config={"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 1})
        make_trainer(strategy(), devices=2, max_steps=1).fit(model, TextData("my text.txt"))
        return [weight.detach() for weight in model.parameters() if not weight.requires_grad]

    expected, _ = ranks.run(2, base_after_a_step, lambda: "ddp")
    ours = ranks.run(2, base_after_a_step, lambda: MemOptStrategy(engine="torch", memory_budget="64GiB"))
    torch.testing.assert_close(ours, [expected, expected])
