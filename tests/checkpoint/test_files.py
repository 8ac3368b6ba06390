"""Single files: what is written loads in the format's own library, and what is read is never executed."""

import argparse
import json
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from tests.support.writers import assert_exact, read_all

FIXTURES = Path(__file__).parent.parent / "fixtures"


def tensors():
    base = torch.arange(24.0).view(4, 6)
    found = {"base": base, "tied": base.detach(), "transposed": base.t(), "slice": base[1:3, 2:], "row": base[2]}
    found |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 3), "expanded": torch.arange(3).expand(2, 3)}
    found |= {"parameter": torch.nn.Parameter(torch.ones(2)), "large": torch.rand(1_100_000)}
    return found | {str(dtype): base.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.bool, torch.int8)}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_reads_and_writes_what_torch_does(zipped, protocol):
    saved = tensors() | ({"fp8": torch.ones(3).to(torch.float8_e4m3fn)} if zipped else {})
    torch.save({"state_dict": saved}, "saved.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert open_checkpoint("saved.ckpt").ties == {"tied": "base"}

    aggregate("saved.ckpt", "merged.ckpt")
    assert zipfile.ZipFile("merged.ckpt").testzip() is None
    merged = torch.load("merged.ckpt", weights_only=True, mmap=True)["state_dict"]
    assert_exact(merged, saved)
    assert merged["tied"].data_ptr() == merged["base"].data_ptr() and merged["large"].data_ptr() % 64 == 0

    aggregate("merged.ckpt", "merged.safetensors")
    assert_exact(safetensors.torch.load_file("merged.safetensors"), saved)


def test_reads_safetensors_and_casts():
    saved = {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in tensors().items()}
    safetensors.torch.save_file(saved, "saved.safetensors")
    aggregate("saved.safetensors", "merged.ckpt", dtype=torch.bfloat16)
    expected = {name: value.bfloat16() if value.is_floating_point() else value for name, value in saved.items()}
    assert_exact(torch.load("merged.ckpt")["state_dict"], expected)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_objects_become_data_and_nothing_is_executed():
    settings = {
        "hydra": OmegaConf.create({"model": {"sizes": [1, 2], "name": None}}),
        "args": argparse.Namespace(rate=np.float64(0.5), out=Path("/a/b")),
        "payload": Payload(),
    }
    torch.save({"state_dict": {"w": torch.ones(1)}, "hyper_parameters": settings}, "saved.ckpt")
    with pytest.warns(UserWarning, match="hyper.parameters.*mkdir"):
        aggregate("saved.ckpt", "merged.ckpt")
    assert torch.load("merged.ckpt", weights_only=True)["hyper_parameters"] == {
        "hydra": {"model": {"sizes": [1, 2], "name": None}},
        "args": {"rate": 0.5, "out": "/a/b"},
        "payload": "<posix.mkdir>",
    }
    assert not Path("executed").exists()


def with_pickle(change):
    torch.save({"state_dict": {"w": torch.ones(77)}}, "valid.ckpt")
    with zipfile.ZipFile("valid.ckpt") as valid, zipfile.ZipFile("saved.ckpt", "w") as changed:
        for name in valid.namelist():
            changed.writestr(name, change(valid.read(name)) if name.endswith("data.pkl") else valid.read(name))


def repeated(levels):
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return value


HUGE = b"\x8a\x06\x00\x00\x00\x00\x00\x01"  # 2**40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda valid: valid.replace(b"KM\x85", HUGE + b"\x85"), "data cannot hold"),
        (
            lambda valid: valid.replace(b"KM\x85", HUGE + b"\x85").replace(b"K\x01\x85", b"K\x00\x85"),
            "data cannot hold",
        ),
        (lambda valid: valid.replace(b"KM\x85", b"J\xff\xff\xff\xff\x85"), "not a list of sizes"),
        (lambda _: b"]" * 100_000 + b"a" * 99_999 + b".", "nested"),
        (lambda _: b"})" + b"\x85" * 200_000 + b"Ns.", "nested"),
        (lambda _: pickle.dumps(repeated(60)), "would not fit in memory"),
        (lambda _: b"\x8e" + (1 << 50).to_bytes(8, "little") + b".", "expected 1125899906842624 bytes"),
        (lambda _: b"Nr\xff\xff\xff\x7f.", "holds no weights"),
    ],
    ids=["shape", "broadcast", "negative", "lists", "key", "repetition", "bytes", "memo"],
)
def test_what_the_file_cannot_hold_is_refused_at_once(change, message):
    with_pickle(change)
    with pytest.raises(MemOptError, match=f"saved.ckpt.*{message}"):
        open_checkpoint("saved.ckpt")


def test_safetensors_that_promises_too_much():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1 << 38], "data_offsets": [0, 1 << 40]}}).encode()
    for length in (len(header), 1 << 60):
        Path("saved.safetensors").write_bytes(length.to_bytes(8, "little") + header)
        with pytest.raises(MemOptError, match="truncated"):
            open_checkpoint("saved.safetensors")


@pytest.mark.parametrize("zipped", [True, False])
def test_random_damage_is_read_or_refused_by_name(zipped):
    saved = {"state_dict": {"w": torch.ones(2, 3), "v": torch.ones(4)[1:]}, "epoch": 1, "loops": {"a": [1.5, None]}}
    torch.save(saved, "valid.ckpt", _use_new_zipfile_serialization=zipped)
    valid, draw, refused = Path("valid.ckpt").read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(valid[: draw.randrange(len(valid))] if draw.random() < 0.2 else valid)
        for _ in range(draw.randint(1, 3) if damaged else 0):
            damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        Path("saved.ckpt").write_bytes(damaged)
        try:
            read_all(open_checkpoint("saved.ckpt"))
        except MemOptError as error:
            assert "saved.ckpt" in str(error)
            refused += 1
    assert refused > 100


def test_paths_and_counts_inside_a_folder_are_not_believed():
    shutil.copytree(FIXTURES / "v1/zero3.ckpt", "saved")
    shutil.copytree(FIXTURES / "v1/zero3.ckpt/checkpoint", "outside")
    for tag in ("../outside", str(Path("outside").absolute())):
        Path("saved/latest").write_text(tag)
        with pytest.raises(MemOptError, match="leads outside"):
            open_checkpoint("saved")

    shard = Path("saved/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    shard.unlink()
    shard.symlink_to(Path("outside", shard.name).absolute())
    with pytest.raises(MemOptError, match="leads outside"):
        open_checkpoint("saved/checkpoint")

    Path("outside/memopt.json").write_text('{"version": 1000}')
    with pytest.raises(MemOptError, match="Upgrade lightning-memopt"):
        open_checkpoint("outside")

    Path("outside/memopt.json").unlink()
    first = Path("outside/zero_pp_rank_0_mp_rank_00_model_states.pt")
    torch.save(torch.load(first, weights_only=False) | {"dp_world_size": 10**15}, first)
    with pytest.raises(MemOptError, match="saved by 1000000000000000 ranks"):
        open_checkpoint("outside")


@pytest.mark.parametrize(
    ("path", "message"), [("absent", "does not exist"), (".", "one of a.ckpt, b.ckpt"), ("a.ckpt", "is truncated")]
)
def test_what_is_no_checkpoint(path, message):
    Path("a.ckpt").touch(), Path("b.ckpt").touch()
    with pytest.raises(MemOptError, match=message):
        open_checkpoint(path)
