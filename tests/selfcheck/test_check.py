"""`memopt check`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lightning_memopt.cli import check as command
from lightning_memopt.cli.main import main
from lightning_memopt.selfcheck import checks
from lightning_memopt.selfcheck.catalog import Check
from lightning_memopt.selfcheck.processes import Runner
from tests.support.device import DEVICE
from tests.support.pages import ROOT

GOOD = {"model": "resnet", "precision": "32-true", "engine": "torch", "recompute": "layer"}


class Fatal:
    """Acts in the process that unpickles it."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.slow
def test_a_crash_or_an_error_hides_no_other_check(monkeypatch, capsys):
    catalog = [
        Check("crash", "equality", {"model": Fatal(os.abort)}),
        Check("error", "equality", GOOD | {"recompute": "wrong"}),
        Check("absent", "equality", obstacle="it is not installed"),
        Check("good", "equality", GOOD),
    ]
    monkeypatch.setattr(command, "checks_for", lambda device: catalog)
    assert main(["check", "--device", DEVICE, "--json", "out/results.json"]) == 1
    crash, error, absent, good = json.loads(Path("out/results.json").read_text())["checks"]
    assert (crash["status"], crash["summary"]) == ("failed", "its process died (Aborted)")
    assert error["status"] == "failed" and "recompute='wrong'" in error["summary"] and "Traceback" in error["log"]
    assert (absent["status"], absent["summary"]) == ("skipped", "it is not installed")
    assert good["status"] == "passed" and good["figures"]["error"] < 1e-3
    assert "1 passed, 2 failed, 1 skipped" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["out"]

    hanging = [Check("hang", "equality", {"model": Fatal(time.sleep, 500)}, is_measured=True), catalog[-1]]
    assert [result.status for result in Runner(DEVICE, time.monotonic() + 1).run(hanging)] == ["skipped"] * 2


def test_a_strategy_that_learns_something_else_fails(monkeypatch):
    class Halving(checks.MemOptStrategy):
        def training_step(self, *args):
            return super().training_step(*args) / 200

    monkeypatch.setattr(checks, "MemOptStrategy", Halving)
    with pytest.raises(checks.CheckFailure, match="weights off by"):
        checks.equality(DEVICE, **GOOD)


def test_a_glob_that_matches_nothing_is_an_error(capsys):
    assert main(["check", "--only", "sped/*"]) == 2
    assert "matches no check" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_from_a_bare_checkout(tmp_path):
    (site := tmp_path / "site").mkdir()
    absent = ["deepspeed", "h5py", "hydra", "omegaconf", "onnx", "onnxruntime", "platformdirs"]
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    only = [f"--only={glob}" for glob in ("equality/[to]*/layer/32-true/gpt2", "resume/*", "sharding/ddp")]
    result = subprocess.run(
        [sys.executable, "-m", "lightning_memopt", "check", "--device=cpu", *only],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "4 passed, 0 failed, 2 skipped" in result.stdout and "deepspeed is not installed" in result.stdout
