import re

import pytest

from lightning_memopt.cli.main import main
from tests.cli.project import saved, shell

pytestmark = [pytest.mark.slow, pytest.mark.ranks]


def test_the_tiny_demo_learns_on_two_processes_and_resumes_on_one(capsys):
    first = shell("memopt train recipe=tiny")
    assert (first.returncode, first.stderr) == (0, "")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first.stdout)]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.5
    assert re.search(r"h\.0 \.\. \S+h\.1 \(2\) +ort .* layer", first.stdout)
    assert first.stdout.startswith("Training on 2 processes, in runs/tiny.\nstep    5")
    assert first.stdout.count("ZeRO stage 2, offload: optimizer") == 1

    resume = re.search(r"ckpt_path=\S+", first.stdout)[0]
    assert main(["train", "recipe=tiny", "trainer.devices=1", "trainer.max_steps=25", resume]) == 0
    [(step, loss)] = re.findall(r"step +(\d+) +loss (\S+)", capsys.readouterr().out)
    assert step == "25" and float(loss) < losses[1]
    assert saved("runs/tiny")["global_step"] == 25
