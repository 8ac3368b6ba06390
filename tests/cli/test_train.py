import os
import re
import subprocess
import sys
from pathlib import Path

import lightning_memopt.conf
import pytest
import torch
from hydra import compose, initialize_config_module
from lightning_memopt.recipes.text import TextData, read_text

from lightning_memopt import MemOptError
from lightning_memopt.cli.train import train

CONF = Path(lightning_memopt.conf.__file__).parent


def memopt(*arguments):
    command = [Path(sys.executable).with_name("memopt"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, env=os.environ)


def composed(*overrides):
    with initialize_config_module("lightning_memopt.conf", version_base="1.3"):
        return compose("train", ["run_dir=run", *overrides])


@pytest.mark.slow
def test_the_tiny_demo_learns_on_two_processes_and_resumes_on_one():
    first = memopt("train", "recipe=tiny")
    assert first.returncode == 0, first.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first.stdout)]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.5
    assert re.search(r"h\.0 \.\. \S+h\.1 \(2\) +ort .* layer", first.stdout)
    assert "ZeRO stage 2, offload: optimizer" in first.stdout

    resume = re.search(r"ckpt_path=\S+", first.stdout)[0]
    second = memopt("train", "recipe=tiny", "trainer.devices=1", "trainer.max_steps=25", resume)
    assert second.returncode == 0, second.stderr
    [(step, loss)] = re.findall(r"step +(\d+) +loss (\S+)", second.stdout)
    assert step == "25" and float(loss) < losses[1]
    assert torch.load("runs/tiny/checkpoints/last.ckpt")["global_step"] == 25


@pytest.mark.slow
def test_an_expected_error_is_one_message():
    result = memopt("train", "recipe=tiny", "strategy.offload=all")
    assert result.returncode == 1
    assert result.stderr.startswith("memopt: offload='all' needs zero_stage=3") and "Traceback" not in result.stderr


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (CONF / "recipe").glob("*.yaml")))
def test_every_recipe_trains_on_the_users_text(recipe, tmp_path):
    (tmp_path / "my text.txt").write_text("To be, or not to be. " * 100)
    overrides = [f"recipe={recipe}", "model=tiny", "data.path='my text.txt'", "strategy.engine=torch"]
    train(composed(*overrides, "trainer.devices=1", "trainer.max_steps=2", "trainer.accelerator=cpu"))
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_editors_save_it(encoding, tmp_path):
    (path := tmp_path / "text").write_bytes("café\r\nthé\r".encode(encoding))
    assert read_text(path) == "café\nthé\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), (b"one\ncaf\xe9", "line 2.*not UTF-8"), (b"a\0b\0", "NUL"), (b"short", "5 tokens")],
)
def test_bad_text_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(MemOptError, match=message):
        TextData("text")
