"""The wheel, in an environment that has the dependencies and cannot see the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support.pages import ROOT

pytestmark = pytest.mark.slow

SHIPPED = {"lightning_memopt": "", "conf": "conf", "recipes": "recipes"}


def run(*command, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=500, env=environment, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since setuptools leaves files beside the source and would pack stale ones."""
    folder = tmp_path_factory.mktemp("source")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    [path] = source.glob("dist/*.whl")
    return path


def test_the_wheel_has_every_file_and_nothing_else(source, wheel):
    expected = {
        Path("lightning_memopt", inside, path.relative_to(source / name)).as_posix()
        for name, inside in SHIPPED.items()
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    assert {"lightning_memopt/py.typed", "lightning_memopt/conf/train.yaml"} < expected
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_installed_command_finds_its_configs_and_trains(wheel, tmp_path):
    venv.create(home := tmp_path / "environment", symlinks=True)
    python, packages = home / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # A folder that a .pth file names is searched, but its own .pth files, such as an editable install's, are not read.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    one_quick_process = ["trainer.devices=1", "trainer.max_steps=2", "strategy.engine=torch"]
    run(home / "bin/memopt", "train", "recipe=tiny", *one_quick_process)
    assert torch.load("runs/tiny/checkpoints/last.ckpt")["global_step"] == 2

    shutil.rmtree(packages / "lightning_memopt")
    found = run(python, "-c", "import importlib.util; print(importlib.util.find_spec('lightning_memopt'))")
    assert found == "None\n", "the command may have run another copy"
