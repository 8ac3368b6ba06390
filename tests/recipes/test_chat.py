"""The chat and DPO recipes give the losses of TRL's trainers, however the global batch is laid out."""

import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_memopt import MemOptError
from lightning_memopt.cli.config import build
from lightning_memopt.recipes.tokenizer import load_tokenizer
from tests.recipes.test_chat_files import lines, template, turns
from tests.recipes.test_recipes import composed, exported, logged, run
from tests.support.device import DEVICE, needs_two_devices

WORDS = ["to", "be", "or", "not", "that", "is", "the", "question", "whether", "nobler", "in", "mind"]
CHATS = [{"messages": turns(word, word.upper() * n, *["Again?", word] * (n % 2))} for n, word in enumerate(WORDS, 1)]
PREFERENCES = [
    {"prompt": turns(word), "chosen": turns("", word.upper() * n)[1:], "rejected": turns("", word)[1:]}
    for n, word in enumerate(WORDS, 1)
]
SETTINGS = (
    *("model.pretrained=base", "model.learning_rate=1e-3", "model.weight_decay=0.0", "model.schedule=constant"),
    *("data.validation_share=0.0", f"trainer.accelerator={DEVICE}", "callbacks.replies.count=0"),
)


@pytest.fixture(autouse=True)
def _base_and_files():
    torch.manual_seed(0)
    build(composed("model=llama_tiny", "data.sequence_length=1024").model).net.save_pretrained("base")
    tokenizer = load_tokenizer(None)
    tokenizer.chat_template = Path(template("smollm2")).read_text()
    tokenizer.save_pretrained("base")
    Path("chat.jsonl").write_text(lines(CHATS))
    Path("dpo.jsonl").write_text(lines(PREFERENCES))


def tune(recipe, *overrides):
    run(recipe, f"data.path={recipe}.jsonl", *SETTINGS, *overrides)


def anew(recipe, *overrides):
    shutil.rmtree("run", ignore_errors=True)
    tune(recipe, *overrides)
    return logged("loss"), exported(AutoModelForCausalLM).state_dict()


def assert_same(actual, expected):
    assert len(expected[0]) > 1 and actual[0] == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=0)  # a tenth of one step


def with_trl(recipe, monkeypatch, rank=None):
    """Returns the losses and the weights of three steps on two batches of two rows."""
    trl = pytest.importorskip("trl")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    settings = {"output_dir": "trl", "use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "num_train_epochs": 1, "report_to": "none"}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "disable_tqdm": True}
    settings |= {"train_sampling_strategy": "sequential"}
    kind, config, rows = {
        "chat": (trl.SFTTrainer, trl.SFTConfig(assistant_only_loss=True, **settings), CHATS),
        "dpo": (trl.DPOTrainer, trl.DPOConfig(**settings), PREFERENCES),
    }[recipe]
    model = AutoModelForCausalLM.from_pretrained("base")
    if rank:  # with the adapters that the recipe draws
        torch.manual_seed(0)
        model = build(composed(f"recipe={recipe}", *SETTINGS, f"model.rank={rank}").model).net
        model.save_pretrained("drawn")
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "drawn", is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained("base")
    trainer = kind(model, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, (model.merge_and_unload() if rank else model).state_dict()


@pytest.mark.parametrize(("recipe", "rank"), [("chat", None), ("dpo", None), ("dpo", 4), ("chat", 4)])
@pytest.mark.exhaustive_but("chat-None", "dpo-None")
def test_losses_and_weights_are_those_of_trl(recipe, rank, monkeypatch):
    layout = ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "data.shuffle=false"]
    assert_same(anew(recipe, *layout, f"model.rank={rank or 'null'}"), with_trl(recipe, monkeypatch, rank))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("chat", "strategy.zero_stage=0"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("chat", "strategy.zero_stage=2"),
                ("dpo", "strategy.zero_stage=3 strategy.zero_backend=torch"),
                ("dpo", "strategy.zero_stage=3 model.rank=4"),
            ]
        ),
    ],
)
@needs_two_devices
def test_the_loss_depends_on_neither_ranks_nor_accumulation(ranks, recipe, options):
    """The second step of each epoch has half of the batches."""
    same = [option for option in options.split() if option.startswith("model")] + ["trainer.max_epochs=2"]
    expected = anew(recipe, "data.batch_size=8", *same)
    shutil.rmtree("run")
    layout = ["trainer.devices=2", "data.batch_size=2", "trainer.accumulate_grad_batches=2"]
    ranks.run(2, tune, recipe, *layout, *same, *options.split())
    assert_same((logged("loss"), exported(AutoModelForCausalLM).state_dict()), expected)


def test_packed_examples_learn_what_padded_ones_do():
    whole_epoch = ["data.sequence_length=512", "trainer.max_epochs=2", "data.validation_path=chat.jsonl"]
    expected, validated = anew("chat", "data.batch_size=12", *whole_epoch), logged("val_loss")
    packed = ["data.packing=true", "data.batch_size=2", "trainer.accumulate_grad_batches=4"]
    assert_same(anew("chat", *packed, *whole_epoch), expected)
    assert logged("val_loss") == pytest.approx(validated, rel=1e-4)
    data = build(composed("recipe=chat", "data.path=chat.jsonl", *SETTINGS, *packed, *whole_epoch).data)
    assert len(data.train_dataloader().dataset) <= len(CHATS) / 2


def test_packing_is_refused_where_examples_would_see_each_other():
    config = transformers.BloomConfig(vocab_size=256, hidden_size=16, n_layer=1, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    with pytest.raises(MemOptError, match="would see each other in this bloom"):
        tune("chat", "data.packing=true")


@pytest.mark.exhaustive
def test_a_run_resumed_within_an_epoch_ends_as_the_unbroken_one():
    layout = ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "trainer.max_epochs=2"]
    expected = anew("chat", *layout)
    anew("chat", *layout, "trainer.max_steps=2")
    tune("chat", *layout)
    assert_same((logged("loss"), exported(AutoModelForCausalLM).state_dict()), expected)


def test_a_run_resumed_within_a_step_weighs_its_batches_by_all_of_their_tokens():
    layout = ["data.batch_size=2", "trainer.accumulate_grad_batches=3", "data.validation_path=chat.jsonl"]
    saving = [
        "trainer.val_check_interval=4",
        "callbacks.checkpoint.filename='{step}'",
        "+callbacks.checkpoint.save_top_k=-1",
    ]
    _, expected = anew("chat", *layout, *saving, "trainer.max_epochs=1")
    Path("run/checkpoints/step=1.ckpt").rename("within.ckpt")
    _, resumed = anew("chat", *layout, "trainer.max_epochs=1", "ckpt_path=within.ckpt")
    torch.testing.assert_close(resumed, expected, atol=1e-6, rtol=0)


def test_the_tiny_chat_recipe_repeats_what_it_was_taught(capsys):
    Path("facts.csv").write_text("prompt,completion\n" + "a,Yes.\nb,No!\n" * 80)
    run("chat_tiny", "data.path=facts.csv", "model.learning_rate=1e-2", "trainer.max_epochs=3")
    assert "User: a\nAssistant: Yes.\n\nUser: b\nAssistant: No!\n" in capsys.readouterr().out
    tokenizer = AutoTokenizer.from_pretrained("exported")
    prompt = tokenizer.apply_chat_template(turns("b"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(exported(AutoModelForCausalLM).generate(**prompt)[0]).endswith("Assistant:\nNo!\0")


def test_the_tiny_dpo_recipe_comes_to_prefer_the_chosen_answers():
    run("dpo_tiny", "callbacks.replies.count=0", "+model.config.attention_dropout=0.5")
    assert logged("loss")[0] == pytest.approx(torch.tensor(2).log().item())
    assert logged("val_accuracy") == [1] and logged("val_loss")[0] < 0.6


@pytest.mark.cpu
def test_replies_go_without_a_cache_that_the_budget_has_no_room_for(monkeypatch, capsys):
    def replies(room):
        monkeypatch.setattr("lightning_memopt.recipes.replies._room", lambda budget: room)
        lengths = []

        def note(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                lengths.append(inputs[0].shape[1])

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            run("chat_tiny", *settings, "callbacks.replies.count=1", "callbacks.replies.max_new_tokens=4")
        return capsys.readouterr().out.partition("User:")[2].splitlines()[:2], lengths[-1]

    settings = ["trainer.max_steps=1", "strategy.memory_budget=64GiB", "model.learning_rate=0.0"]
    (expected, last_cached), (reply, last) = replies(1 << 30), replies(1 << 10)
    assert reply == expected != [] and last_cached == 1 < last
