"""Each benchmark runs to its table, at a tiny size. They use private names, so they break when those move."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_memopt.recipes.tokenizer import load_tokenizer
from tests.recipes.test_chat_files import template
from tests.support.device import IS_EMULATED
from tests.support.models import gpt2, llama
from tests.support.pages import ROOT

TINY = {
    "activations": "",
    "beyond_memory": "--layers 2 --width 128 --tokens 16",
    "budget": "--families ResNet --steps 4 --shares 1",
    "budget_cost": "--families ResNet",
    "cap": "--batches 1 --cap 4000 --budget 3000",
    "chat": "--steps 1 --words 12 --share 2",
    "checkpoints": "--layers 1 --stages 3",
    "checks_cost": "--models small --steps 1",
    "checksums": "--layers 1 --stages 1 --rounds 1",
    "corpus": "--megabytes 1 --formats txt",
    "demo": "",
    "experts": "--layers 1 --experts 2",
    "gpu_loss": "--sequences 1",
    "growth": "--window 1 --lengths 32",
    "logits": "--width 16 --tokens 512 --steps 1 --uses cross-entropy",
    "mesh": "tensor --layers 1 --width 128",
    "offload": "--families ResNet --steps 1",
    "report_cost": "--turns 1",
    "saving": "--layers 1 --saves 1 --budget 2GiB --rows 2 3 4 13",
    "step": "--families Small --rows default --steps 1",
    "streaming": "2000 deepspeed --layers 2 --width 128 --tokens 16 --steps 1 --plot plot.svg",
    "zero": "bare-2 deepspeed-2 torch-2 --layers 1 --width 64 --tokens 8 --steps 1",
}


def test_every_benchmark_has_a_tiny_size():
    assert {path.stem for path in ROOT.glob("benchmarks/*.py") if '"__main__"' in path.read_text()} == set(TINY)


@pytest.fixture
def _published_models():
    """Small ones, in folders that have the names of the downloads."""
    tokenizer = load_tokenizer(None)
    tokenizer.chat_template = Path(template("smollm2")).read_text()
    for name, model in {
        "distilbert/distilgpt2": gpt2(vocab_size=1000, n_positions=1024),
        "HuggingFaceTB/SmolLM2-135M": llama(vocab_size=1000),
        "HuggingFaceTB/SmolLM2-135M-Instruct": llama(vocab_size=1000),
    }.items():
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("_published_models")
@pytest.mark.parametrize("name", TINY)
def test_it_prints_a_table(name):
    if (name in ("gpu_loss", "mesh")) != IS_EMULATED:
        pytest.skip("`gpu_loss` and `mesh` run on the emulator, and the others on a CPU")
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", f"benchmarks.{name}", *TINY[name].split()]
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert re.search(r"^\| --- .*\n\| .*\| [+-]?\d", result.stdout, re.MULTILINE), result.stdout
    assert "exit status 1" not in result.stdout  # of `cap`, to which any error is a batch that does not fit
