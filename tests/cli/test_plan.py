import re

import pytest
from transformers import LlamaConfig

from lightning_memopt import MemOptStrategy
from lightning_memopt.cli.main import main
from tests.support.pages import snippets

GPUS = ["recipe=pretrain", "model=llama_7b", "model.config.num_hidden_layers=2", "trainer.accelerator=cuda"]


def figures(text):
    rows = re.findall(r"^  (\w+) +([\d.,]+) (.iB)$", text, re.M)
    return {
        kind: float(number.replace(",", "")) / {"GiB": 1, "MiB": 2**10, "KiB": 2**20}[unit]
        for kind, number, unit in rows
    }


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("default_chunks")
def test_the_manuals_7b_plan_is_what_it_prints(capsys):
    command, shown = [snippet for snippet in snippets("docs/out-of-memory.md") if "memopt plan" in snippet.heading][:2]
    assert main(words := command.code.replace("\\\n", " ").split()[1:]) == 0
    printed = capsys.readouterr().out
    assert printed.strip() == shown.code.strip()
    strategy = eval(printed.rpartition("strategy = ")[2], {"MemOptStrategy": MemOptStrategy})
    assert strategy._options.zero.stage == 3

    assert main([*words, "trainer.devices=8", "strategy.memory_budget=32GiB"]) == 0
    # By the ZeRO paper: a rank has an eighth of Adam's two moments.
    share = 6_738_415_616 * 4 / 8 / 2**30
    assert figures(capsys.readouterr().out)["optimizer"] == pytest.approx(2 * share, abs=0.01)


@pytest.mark.exhaustive
def test_the_largest_batch_is_the_largest(capsys):
    tiny = [
        "plan",
        "recipe=pretrain_tiny",
        "trainer.accelerator=cuda",
        "trainer.devices=1",
        "strategy.memory_budget=688MiB",  # most of it is for the CUDA context
    ]
    assert main(tiny) == 0
    printed = capsys.readouterr().out
    largest = int(re.search(r"largest batch that fits is (\d+)", printed)[1])
    speeds = [float(speed) for speed in re.findall(r"^  ([\d.]+)x ", printed, re.M)]
    assert speeds == sorted(speeds, reverse=True) and speeds[0] <= 1
    assert [main([*tiny, f"data.batch_size={size}"]) for size in (largest, largest + 1)] == [0, 2]


def test_without_a_budget_it_predicts_the_recipe_as_it_is(capsys):
    assert main(["plan", *GPUS, "trainer.devices=2"]) == 0
    whole = figures(printed := capsys.readouterr().out)
    assert printed.endswith('strategy = MemOptStrategy(recompute="selective")\n')
    assert main(["plan", *GPUS, "trainer.devices=2", "strategy.tensor_parallel=2"]) == 0
    assert figures(capsys.readouterr().out)["weights"] == pytest.approx(whole["weights"] / 2, abs=0.02)


def test_on_several_nodes_it_shards_within_each(capsys):
    mesh = ["trainer.devices=8", "trainer.num_nodes=2", "strategy.tensor_parallel=2", "strategy.zero_stage=3"]
    assert main(["plan", *GPUS, *mesh, "strategy.zero_group_size=node"]) == 0
    parameters = int((printed := capsys.readouterr().out).split()[0].replace(",", ""))
    assert figures(printed)["optimizer"] == pytest.approx(8 * parameters / 8 / 2**30, abs=0.01)
    assert "ZeRO stage 3 within groups" in printed and 'zero_group_size="node"' in printed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        pytest.param(["strategy.memory_budget=80%"], "a share of a GPU that is not here", marks=pytest.mark.cpu),
        (["strategy.memory_budget=1GiB", "data.batch_size=1"], "The smallest that fits is"),
        (["trainer.devices=6", "strategy.zero_stage=3", "strategy.zero_group_size=4"], "Sizes that do: 1, 2, 3, 6"),
        (["strategy.memory_buget=1GiB"], "Did you mean `strategy.memory_budget`"),
        pytest.param(["trainer.devices=auto"], "Set `trainer.devices`", marks=pytest.mark.cpu),
    ],
)
def test_an_error_is_one_message(capsys, overrides, message):
    assert main(["plan", *GPUS, *overrides]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides",
    ["recipe=chat model.frozen_dtype=nf4 trainer.accelerator=cuda", "recipe=lora trainer.accelerator=cpu"],
)
@pytest.mark.exhaustive_but("recipe=chat model.frozen_dtype=nf4 trainer.accelerator=cuda")
def test_lora_is_planned_from_a_folder_with_only_a_config(capsys, overrides):
    LlamaConfig(num_hidden_layers=2).save_pretrained("base")
    assert main(["plan", "model.pretrained=base", "model.rank=8", "trainer.devices=1", *overrides.split()]) == 0
    layer = 4 * 4096 * 4096 + 3 * 4096 * 11008 + 2 * 4096
    adapters = 8 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert capsys.readouterr().out.startswith(f"{2 * 32000 * 4096 + 4096 + 2 * (layer + adapters):,} parameters")
