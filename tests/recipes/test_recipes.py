"""Each recipe's tiny variant trains, validates and exports. Hugging Face opens the export and scores it."""

import csv
import math
import sys
from pathlib import Path

import lightning as L
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoModelForSeq2SeqLM, AutoTokenizer

from lightning_memopt import MemOptError
from lightning_memopt.cli.config import build, compose
from lightning_memopt.cli.train import train
from lightning_memopt.recipes.causal_lm import CausalLM
from lightning_memopt.recipes.export import ExportPretrained
from lightning_memopt.recipes.lora import LoraCausalLM
from lightning_memopt.recipes.text import TextData
from lightning_memopt.recipes.vit import ImageClassifier
from tests.support import megatron_core, older_megatron
from tests.support.device import DEVICE, needs_two_devices
from tests.support.training import make_trainer, plain, zero

TEXT = "To be, or not to be, that is the question. " * 200
ON_TEXT = ("data.path='my text.txt'", "data.sequence_length=32", "data.validation_share=0.01")


@pytest.fixture(autouse=True)
def _text(tmp_path):
    (tmp_path / "my text.txt").write_text(TEXT)


def composed(*overrides):
    return compose(["run_dir=run", *overrides])


def run(recipe, *overrides):
    quick = ["strategy.engine=torch", "trainer.enable_progress_bar=false", "trainer.log_every_n_steps=1"]
    train(composed(f"recipe={recipe}", "export_dir=exported", f"trainer.accelerator={DEVICE}", *quick, *overrides))


def logged(name):
    rows = [row for file in sorted(Path("run").rglob("metrics.csv")) for row in csv.DictReader(file.open())]
    return [float(row[name]) for row in rows if row.get(name)]


def has_learned(by):
    return logged("loss")[-1] < logged("loss")[0] - by


def exported(auto_class):
    model, loading = auto_class.from_pretrained("exported", output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def held_out():
    """The last three sequences under `ON_TEXT`, by the exported tokenizer."""
    tokens = AutoTokenizer.from_pretrained("exported")(TEXT, return_tensors="pt")["input_ids"][0]
    return tokens[: len(tokens) // 32 * 32].view(-1, 32)[-3:]


@pytest.mark.parametrize("recipe", ["finetune_tiny", "pretrain_tiny", "lora_tiny"])
def test_a_causal_recipe_learns_and_its_export_has_the_logged_validation_loss(recipe):
    run(recipe, *ON_TEXT)
    loss = exported(AutoModelForCausalLM)(held_out(), labels=held_out()).loss.item()
    assert has_learned(0.3)
    assert logged("val_loss") == pytest.approx([loss], abs=1e-5)
    assert logged("val_perplexity") == pytest.approx([math.exp(loss)], rel=1e-4)
    tokenizer = AutoTokenizer.from_pretrained("exported")
    assert tokenizer.encode("thé ☕") == list("thé ☕".encode()) and tokenizer.decode(list("é .".encode())) == "é ."


@pytest.mark.parametrize("recipe", ["demo", "tiny", "finetune"])
def test_the_first_recipes_keep_a_constant_rate_and_export_nothing(recipe):
    one_device = ["strategy.engine=torch", "trainer.devices=1", "trainer.max_steps=2", "trainer.accelerator=cpu"]
    train(composed(f"recipe={recipe}", "model=tiny", *ON_TEXT, *one_device))
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    assert checkpoint["global_step"] == 2 and checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 3e-3
    assert not list(Path().rglob("*.safetensors"))


@pytest.mark.slow
@needs_two_devices
@pytest.mark.parametrize("option", ["zero_stage=3", "tensor_parallel=2"])
@pytest.mark.exhaustive_but("zero_stage=3")
def test_sharded_lora_exports_the_merged_model_and_the_adapter_and_changes_no_base_weight(ranks, option):
    base = build(composed("model=tiny").model).net.eval()
    base.save_pretrained("base")
    from_base = ["model=distilgpt2", "model.pretrained=base", "data.tokenizer=null", "data.validation_share=0.015"]
    ranks.run(2, run, "lora_tiny", *ON_TEXT[:2], *from_base, f"strategy.{option}", "trainer.devices=2")

    assert all("lora_" in name for name in torch.load("run/checkpoints/last.ckpt")["state_dict"])
    assert LoraCausalLM.load_from_checkpoint("run/checkpoints/last.ckpt")  # which compares the base's fingerprints
    tokens = torch.tensor(list(TEXT.encode())[: len(TEXT) // 32 * 32]).view(-1, 32)[-4:]
    merged = exported(AutoModelForCausalLM)(tokens, labels=tokens)
    assert logged("val_loss") == pytest.approx([merged.loss.item()], abs=1e-5)
    assert merged.loss < base(tokens, labels=tokens).loss - 0.1
    adapted = peft.PeftModel.from_pretrained(base, "exported/adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged.logits)


@pytest.mark.slow
@needs_two_devices
@pytest.mark.exhaustive
def test_bart_split_over_two_ranks_exports_a_model_with_the_logged_validation_loss(ranks):
    words = TEXT.split()[:10]
    Path("pairs.csv").write_text("source;target\n" + "".join(f"{word};{word.upper()}\n" for word in words * 10))
    ranks.run(2, run, "seq2seq_tiny", "data.path=pairs.csv", "data.validation_share=0.1")

    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 20 and has_learned(1)
    batch = AutoTokenizer.from_pretrained("exported")(
        [f"{word}\0" for word in words], text_target=[f"{word.upper()}\0" for word in words], padding=True
    ).convert_to_tensors("pt")
    batch["labels"][batch["labels"] == 1] = -100
    assert logged("val_loss") == pytest.approx([exported(AutoModelForSeq2SeqLM)(**batch).loss.item()], abs=1e-5)


def test_vit_gets_a_head_for_the_folders_classes():
    colours = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
    images = [Image.new("RGB", (40, 30), colour) for colour in colours.values()]
    for name, image in zip(colours, images, strict=True):
        Path("photos", name).mkdir(parents=True)
        image.save(f"photos/{name}/1.png")
    tiny = composed("recipe=vit_tiny")
    build(tiny.model).net.save_pretrained("base")
    build(tiny.data).processor.save_pretrained("base")
    on_photos = ["model=vit", "model.pretrained=base", "data.path=photos", "data.validation_path=photos"]
    run("vit_tiny", *on_photos, "trainer.max_epochs=4", "model.learning_rate=1e-3")

    model = exported(AutoModelForImageClassification)
    pixels = transformers.AutoImageProcessor.from_pretrained("exported")(images, return_tensors="pt")
    logits = model(**pixels).logits
    assert [model.config.id2label[label] for label in logits.argmax(-1).tolist()] == list(colours)
    assert logged("val_accuracy")[-1] == 1
    assert logged("val_loss")[-1] == pytest.approx(F.cross_entropy(logits, torch.arange(3)).item(), abs=1e-5)
    reloaded = ImageClassifier.load_from_checkpoint("run/checkpoints/last.ckpt", "cpu")
    torch.testing.assert_close(reloaded.net(**pixels).logits, logits)

    Path("photos/red").rename("photos/amber")
    with pytest.raises(MemOptError, match=r"classes are \['blue', 'green', 'red'\], and the data's are \['amber'"):
        run("vit_tiny", *on_photos, "trainer.max_epochs=5", "ckpt_path=run/checkpoints/last.ckpt")


def test_the_tiny_vit_learns_its_own_sample():
    run("vit_tiny", "trainer.max_epochs=3")
    assert logged("val_accuracy")[-1] >= 0.9


WEIGHTS_ONLY = ("data.path=digits.txt", "data.sequence_length=8", "callbacks.megatron.optimizer=false")


def test_megatron_carries_on_from_a_tensor_parallel_checkpoint():
    original = older_megatron.gpt2()
    older_megatron.write("job", original.state_dict(), tp=2, pp=2, hidden_dropout=0.0, attention_dropout=0.0)
    Path("digits.txt").write_text("0, 1, 0." * 50)
    run("megatron_tiny", "model.checkpoint=job", *WEIGHTS_ONLY, "model.learning_rate=1e-2")
    tokens = torch.tensor([list(b"0, 1, 0.")])
    assert logged("loss")[0] == pytest.approx(original(tokens, labels=tokens).loss.item(), abs=1e-5)
    trained = exported(AutoModelForCausalLM)(tokens, labels=tokens).loss.item()
    assert has_learned(1) and logged("val_loss") == pytest.approx([trained], abs=1e-5)


@pytest.mark.slow
@pytest.mark.cpu
def test_megatron_carries_on_the_step_and_the_optimizer(ranks):
    def three_steps():
        with megatron_core.running(args := megatron_core.arguments(megatron_core.LLAMA)):
            chunks = megatron_core.build(args)
            megatron_core.train(chunks[0], optimizer := megatron_core.optimizer_for(chunks, args), 3)
            megatron_core.save_dist("job", args, chunks, optimizer, step=3)

    ranks.run(1, three_steps)
    ranks.close()  # megatron-core changes a process for good
    Path("digits.txt").write_text("0, 1, 0." * 50)
    run("megatron_tiny", "model.checkpoint=job", "data.path=digits.txt", "trainer.max_steps=5")
    [optimizer] = torch.load("run/checkpoints/last.ckpt")["optimizer_states"]
    assert len(logged("loss")) == 2 and {int(state["step"]) for state in optimizer["state"].values()} == {5}
    assert [(group["lr"], group["weight_decay"]) for group in optimizer["param_groups"]] == [(1e-2, 0.1), (1e-2, 0)]


def test_megatron_exports_the_logits_of_megatron_core():
    folder = megatron_core.shared_fixtures() / "tp2_pp1_untied"
    Path("digits.txt").write_text("0123456789" * 5)
    run("megatron_tiny", f"model.checkpoint={folder}/torch_dist", *WEIGHTS_ONLY, "model.learning_rate=0.0")
    expected = torch.load(folder / "logits.pt")
    torch.testing.assert_close(exported(AutoModelForCausalLM)(expected["input_ids"]).logits, expected["logits"])


OWN_MODULE = """
import lightning as L, torch, transformers

class Mine(L.LightningModule):
    def __init__(self, width: int):
        super().__init__()
        self.encoder = transformers.GPT2Model(transformers.GPT2Config(n_embd=width, n_layer=2, n_head=1, vocab_size=9))

    def training_step(self, tokens):
        return self.encoder(tokens).last_hidden_state.mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(8).view(4, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""


def test_the_users_own_module_trains_and_exports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_own_module.py").write_text(OWN_MODULE)
    Path("my conf/recipe").mkdir(parents=True)
    recipe = "# @package _global_\ndefaults: [custom]\nmodel: {_target_: my_own_module.Mine, width: 8}"
    Path("my conf/recipe/mine.yaml").write_text(recipe)
    run("mine", "--config-dir", "my conf")
    assert exported(transformers.AutoModel).ln_f.bias.tolist() == pytest.approx([-4 * 0.1 / 8] * 8)


@pytest.mark.parametrize(
    ("schedule", "later_batch", "steps"),
    [("constant", 128, 8), ("linear", 128, 8), ("cosine", 128, 8), ("linear", 512, 6)],
)
@pytest.mark.exhaustive_but("cosine-128-8", "linear-512-6")
def test_the_schedule_is_that_of_transformers_also_across_a_restart(schedule, later_batch, steps):
    class Stop(L.Callback):
        def on_before_optimizer_step(self, trainer, _, optimizer):
            rates.append(optimizer.param_groups[1]["lr"])
            trainer.should_stop = trainer.global_step == 4

    def oracle(steps):
        name = "constant_with_warmup" if schedule == "constant" else schedule
        share = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 2, steps).lr_lambdas[0]
        return [3e-3 * share(step) for step in range(steps)]

    rates, settings = [], composed("model=tiny", f"model.schedule={schedule}", "model.warmup_steps=2").model
    for start, batch_size in ((None, 128), ("stopped.ckpt", later_batch)):
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": True}
        trainer = make_trainer(zero(0), callbacks=[Stop()], **options)
        trainer.fit(build(settings), TextData("my text.txt", None, 8, batch_size), ckpt_path=start)
        trainer.save_checkpoint("stopped.ckpt")
    assert rates == pytest.approx(oracle(8)[:5] + oracle(steps)[5:])


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        ("model=llama_7b", 6_738_415_616),
        ("recipe=lora model=llama_7b", 6_738_415_616 + 19_988_480),
        ("recipe=pretrain", 48_940_032),
        ("recipe=seq2seq_tiny", 249_856),
        ("recipe=vit_tiny", 80_706),
        ("model.pretrained=only_config", 124_439_808),
    ],
)
def test_a_recipe_is_built_on_the_meta_device_without_weights_or_data(overrides, weights):
    transformers.GPT2Config().save_pretrained("only_config")
    config = composed(*overrides.split(), "data.path=absent")
    with torch.device("meta"):
        model = build(config.model)
    assert all(weight.is_meta for weight in model.parameters()) and model.configure_optimizers()
    assert sum(weight.numel() for weight in model.parameters()) == weights
    batch = build(config.data).example_batch()
    assert len(batch["labels"] if isinstance(batch, dict) else batch) == config.data.batch_size


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+model.config.n_layers=3", "gpt2 has no `n_layers`. Did you mean `n_layer`"),
        ("model.config.model_type=lama", "Did you mean llama"),
        ("model.config.n_head=5", "`model.config` is not valid.*divisible"),
        ("model.config.vocab_size=100", "the token 117, and the model's vocabulary has only 100"),
        ("model.config.n_positions=16", "at most 16 tokens. Lower `data.sequence_length`"),
        ("model.schedule=cosine trainer.max_epochs=-1", "needs `trainer.max_steps`"),
        ("model.warmup_steps=-1", "model.warmup_steps=-1 must not be negative"),
        ("data.batch_size=0", "data.batch_size=0 must be at least 1"),
        ("data.tokenizer=only_config", "data.tokenizer=only_config"),
        ("model=distilgpt2 model.pretrained=only_config", "model.pretrained=only_config could not be loaded"),
        ("model=distilgpt2 model.pretrained=./only_confg", "folder does not exist. Did you mean only_config?"),
        ("model=distilgpt2 model.pretrained=only_config/config.json", "is a file, not a folder"),
        ("data.tokenizer='~/no/such/place'", "data.tokenizer=~/no/such/place: that folder does not exist"),
        ("model=distilgpt2 model.pretrained=run", "the folder has no config.json"),
        ("data.path='~nobody_here/a.txt'", "nobody_here/a.txt cannot be read"),
        ("data.path=s3://bucket/a.txt", "is a URL"),
        ("export_dir=run/checkpoints/last.ckpt", "is the run's checkpoint"),
        ("export_dir=only_config/config.json", "export_dir=only_config/config.json cannot be written"),
    ],
)
def test_a_wrong_setting_is_named_before_the_first_step(overrides, message):
    transformers.GPT2Config().save_pretrained("only_config")
    with pytest.raises(MemOptError, match=message):
        run("finetune_tiny", *ON_TEXT, *overrides.split())
    assert not logged("loss")


def test_an_export_replaces_an_earlier_one_and_keeps_other_files():
    model = build(composed("model=tiny").model)
    model.net.save_pretrained("exported", max_shard_size="100KB")
    Path("exported/notes.txt").write_text("mine")
    trainer = make_trainer("auto", max_steps=1, callbacks=[ExportPretrained("exported")])
    trainer.fit(model, TextData("my text.txt"))
    torch.testing.assert_close(exported(AutoModelForCausalLM).state_dict(), model.net.state_dict())
    assert not Path("exported/model.safetensors.index.json").exists()
    assert Path("exported/notes.txt").read_text() == "mine"
    assert [path.name for path in Path("exported").glob(".*")] == [".exported"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "cache", "outcome"),
    [
        (TEXT, "shared", "2"),
        (TEXT, "own", "2"),
        (None, "own", "1.txt cannot be read"),
        (TEXT[:900], "own", "not the same on every node: rank 0 has 67 examples, and rank 1 has 7"),
        (TEXT.upper(), "own", "rank 0 has 67 examples, and rank 1 has others"),
    ],
    ids=["one cache", "two caches", "absent on one node", "shorter on one node", "edited on one node"],
)
def test_two_nodes_prepare_at_once_and_both_hear_of_a_fault(ranks, second, cache, outcome):
    def fit(config):
        rank = dist.get_rank()
        path = "my text.txt" if cache == "shared" or not rank else "1.txt"
        data = TextData(path, cache_dir=cache if cache == "shared" else f"cache{rank}")
        trainer = make_trainer(plain(), max_steps=2, limit_val_batches=0)
        data.trainer = trainer
        data.prepare_data()  # as the first rank of each node does
        try:
            trainer.fit(CausalLM(config=config), data)
        except MemOptError as error:
            return str(error)
        return str(trainer.global_step)

    if second:
        Path("1.txt").write_text(second)
    config = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 1}
    assert all(outcome in result for result in ranks.run(2, fit, config))
