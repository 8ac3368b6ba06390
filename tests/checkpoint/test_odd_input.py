"""Whole files that we do not understand, folders that have lost a file, and entries of any unexpected kind."""

import pickle
import random
import re
import shutil
import tarfile
import warnings
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from lightning_memopt.cli.main import main
from tests.support import foreign
from tests.support.models import Stack
from tests.support.training import fit, zero

FIXTURES = foreign.FOLDER.parent


def saving(value):
    return lambda path: torch.save(value, path)


def in_a_folder(name, value):
    return lambda path: path.mkdir() or torch.save(value, path / name)


def as_npz(path):
    with path.open("wb") as file:
        np.savez(file, kernel=np.ones(2))


ADAM = {"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": [{"params": [0]}]}


@pytest.mark.parametrize(
    ("write", "description"),
    [
        (saving({"scores": [1, 2], "epoch": 3}), "no weights under names. It has the keys scores, epoch"),
        (saving({"opt": ADAM}), "an optimizer's state, but no weights. It has the keys opt"),
        (saving(torch.ones(2, 3)), r"one tensor of shape \[2, 3\], with no name"),
        (saving([torch.ones(2, 3)]), "It has a list"),
        (saving(torch.nn.Linear(2, 2)), "a pickled torch.nn.modules.linear.Linear"),
        (saving({"state_dict": 3, "memopt": {}}), "It has the keys state_dict, memopt"),
        (
            saving({"model": {"w": torch.ones(2, 2)}, "checkpoint_version": 3.0, "iteration": 1}),
            "one rank's file from Megatron",
        ),
        (saving({"net": torch.nn.Linear(2, 2), "losses": torch.ones(3)}), "a pickled module under net, and not its"),
        (as_npz, r"an archive of kernel\.npy"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "begins with b'version https"),
        (lambda path: path.write_bytes(pickle.dumps({"weights": [1.0]})), "not written by `torch.save`"),
        (in_a_folder("mp_rank_00_model_states.pt", {"net": 1}), r"model_states\.pt \(with the keys net\)"),
        (in_a_folder("notes.dat", {"a": 1}), r"known format. It holds notes\.dat"),
    ],
)
def test_a_whole_file_is_described_and_not_called_damaged(write, description):
    write(Path("saved.pt"))
    for attempt in (lambda: aggregate("saved.pt", "out.ckpt"), lambda: fit(Stack, zero(0), ckpt_path="saved.pt")):
        with pytest.raises(MemOptError, match=description) as raised:
            attempt()
        assert "damaged" not in str(raised.value).replace(str(Path.cwd()), "")


def test_no_command_succeeds_with_no_weights():
    torch.save({"state_dict": {"w": torch.eye(2).to_sparse()}, "loops": {}}, "saved.ckpt")
    with pytest.raises(MemOptError, match="holds no weights that can be read, of w"):
        aggregate("saved.ckpt", "out.safetensors")
    assert not Path("out.safetensors").exists()


def layouts():
    """One of each writer, and of Megatron's one of each kind of file."""
    chosen = {}
    for path in sorted(foreign.FOLDER.iterdir()):
        with tarfile.open(path) as archive:
            members = archive.getnames()
        if any(member.count("/") for member in members):
            chosen.setdefault(frozenset(re.sub(r"\d", "", Path(member).name) for member in members), path)
    return [*chosen.values(), *(FIXTURES / "v3" / name for name in ("zero3.ckpt", "dcp.ckpt"))]


def unpacked(source):
    """Returns the checkpoints that it holds."""
    if source.is_dir():
        return [shutil.copytree(source, Path("saved"))]
    with tarfile.open(source) as archive:
        archive.extractall(filter="data")
    return [path for path in sorted(Path().glob("*/")) if path.is_dir() and summary(path)]


def summary(path):
    try:
        state = open_checkpoint(path, optimizer=False)
    except MemOptError:
        return None
    return state.format, {name: tensor.shape for name, tensor in state.weights.items()}


@pytest.mark.parametrize("source", layouts(), ids=lambda path: path.name)
def test_a_folder_that_has_lost_a_file_is_refused_or_read_as_before(source):
    folders = unpacked(source)
    assert folders
    for folder in folders[:2]:
        whole, files = summary(folder), sorted(path for path in folder.rglob("*") if path.is_file())
        for file in random.Random(0).sample(files, min(len(files), 12)):
            file.rename("aside")
            assert summary(folder) in (None, whole), file
            Path("aside").rename(file)


ODD_VALUES = [None, 7, -1, "text", [], {}, [None], {7: None}, 2.5, torch.ones(2), Namespace(), (1, 2), True]


def with_odd_entry(value, draw):
    """Drops, renames or replaces one entry at any depth."""
    if not isinstance(inner := vars(value) if isinstance(value, Namespace) else value, dict | list) or not inner:
        return draw.choice(ODD_VALUES)
    key = draw.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    if (chance := draw.random()) < 0.75:
        inner[key] = with_odd_entry(inner[key], draw) if chance < 0.6 else draw.choice(ODD_VALUES)
    elif chance < 0.9 or isinstance(inner, list):
        inner.pop(key)
    else:
        inner[7] = inner.pop(key)
    return value


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
@pytest.mark.parametrize("kind", ["lightning", "own", "megatron"])
def test_no_entry_ends_in_a_traceback(kind, seed):
    draw, statuses = random.Random(seed), set()
    if kind == "megatron":
        unpacked(foreign.FOLDER / "megatron_model-4c7f8138.tar.xz")
        file, source = next(Path("saved").rglob("*.pt")), "saved"
    else:
        file = source = Path("saved.ckpt")
        own = {"net": {"w": torch.ones(2, 2)}, "opt": ADAM, "lr": {"last_epoch": 1}, "step": 1}
        shutil.copy(FIXTURES / "v3/single.ckpt", file) if kind == "lightning" else torch.save(own, file)
    original = shutil.copy(file, "original")
    commands = [["inspect", "--verify"], ["diff", source], ["aggregate", "out.ckpt"], ["aggregate", "out.safetensors"]]
    commands += [["aggregate", f"to {to}", "--to", to] for to in ("huggingface", "deepspeed")]
    commands += [["reshard", "out", "--tp", "2"]]
    for _ in range(25):
        torch.save(with_odd_entry(torch.load(original, weights_only=False), draw), file)
        assert zipfile.ZipFile(file).testzip() is None
        for name, *rest in commands:
            with warnings.catch_warnings(action="ignore"):
                statuses.add(
                    main([name, str(source), *map(str, rest), *["--force"] * (name in ("aggregate", "reshard"))])
                )
    assert statuses >= {0, 2}
