"""Damage is found and named, in every format that has checksums."""

import json
import random
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, checksums, open_checkpoint, reshard, streaming, verification
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.cli.main import main
from tests.checkpoint.test_files import FIXTURES
from tests.support.damage import flip, flip_value
from tests.support.pages import ROOT
from tests.support.writers import assert_exact, read_all


def weights():
    draw = torch.Generator().manual_seed(0)
    return {name: torch.rand(size, generator=draw) for name, size in {"a": 8, "b": 8, "large": 700_000}.items()}


def save(layout):
    if layout == "dcp":
        dcp.save({"model": weights()}, checkpoint_id="saved")
        return "saved", next(Path("saved").glob("*.distcp"))
    torch.save({"state_dict": weights()}, "torch.ckpt")
    if layout != "torch.ckpt":
        aggregate("torch.ckpt", layout)
    return layout, Path(layout)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("layout", ["torch.ckpt", "ours.ckpt", "ours.safetensors", "dcp"])
def test_a_flipped_bit_is_named_whatever_part_of_the_tensor_is_read(layout):
    path, file = save(layout)
    flip_value(file, weights()["large"][-4:])
    message = rf"{file.name} is damaged.* large \("
    state = open_checkpoint(path)
    assert_exact(state.weights["a"].read(), weights()["a"])
    for _ in range(2):
        with pytest.raises(MemOptError, match=message):
            state.weights["large"].read_flat(5, 9)
    for destination in ("merged.ckpt", "merged.safetensors"):
        with pytest.raises(MemOptError, match=message):
            aggregate(path, destination)
    assert not list(Path().glob("*merged*"))


def test_a_merge_computes_the_checksum_of_each_byte_once(monkeypatch):
    pytest.importorskip("zlib_ng")
    save("torch.ckpt")
    seen, crc32 = [], checksums.crc32
    for module in (checksums, streaming):
        monkeypatch.setattr(module, "crc32", lambda data, *rest: seen.append(len(data)) or crc32(data, *rest))
    aggregate("torch.ckpt", "merged.ckpt")
    assert sum(seen) == sum(weight.nbytes for weight in weights().values())
    assert zipfile.ZipFile("merged.ckpt").testzip() is None


@pytest.mark.parametrize("layout", ["torch.ckpt", "ours.ckpt", "ours.safetensors"])
def test_no_flipped_bit_anywhere_changes_what_is_loaded(layout):
    saved = {"state_dict": {"a": torch.rand(4), "b": torch.rand(4)}, "epoch": 5}
    torch.save(saved, "torch.ckpt")
    if layout != "torch.ckpt":
        aggregate("torch.ckpt", layout)
    path, draw, refused = Path(layout), random.Random(0), 0
    for offset in range(path.stat().st_size):
        flip(path, offset, mask := 1 << draw.randrange(8))
        try:
            loaded = read_all(open_checkpoint(path))[0]
        except MemOptError as error:
            assert layout in str(error)
            refused += 1
        else:
            assert_exact(loaded, saved["state_dict"])
        flip(path, offset, mask)
    assert refused > path.stat().st_size / 4


@pytest.mark.parametrize("name", ["zero1", "zero3", "tensor2_zero1"])
def test_every_record_of_every_shard_of_a_released_folder_counts(name):
    shutil.copytree(FIXTURES / f"v2/{name}.ckpt", "saved")
    files = sorted(Path("saved").rglob("*.pt"))
    for file in files:
        for record in zipfile.ZipFile(file).infolist():
            if record.file_size:
                header = file.read_bytes()[record.header_offset :]
                offset = record.header_offset + 30 + header[26] + header[28] + record.file_size // 2
                flip(file, offset)
                assert zipfile.ZipFile(file).testzip() == record.filename
                with pytest.raises(MemOptError, match=f"{file.name} is damaged"):
                    aggregate("saved", "merged.ckpt")
                flip(file, offset)
    assert len(files) > 2


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
def test_megatrons_own_files(kind):
    if not (source := ROOT.parent / "shared/fixtures/megatron-core/tp2_pp1_untied" / kind).exists():
        pytest.skip("needs the checkpoints in ../shared")
    shutil.copytree(source, "saved", copy_function=shutil.copyfile)
    name = "decoder.layers.1.mlp.linear_fc1.weight"
    value = open_checkpoint("saved").weights[name].read()[-1]
    file = flip_value(Path("saved"), value)
    for convert in (lambda: reshard("saved", "out"), lambda: aggregate("saved", "out", to="huggingface")):
        with pytest.raises(MemOptError, match=f"{file.name} is damaged.*{name}"):
            convert()
    assert not Path("out").exists()


def test_files_without_checksums_open_and_ours_always_have_them(capsys):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"state_dict": weights()}, "theirs.ckpt")
        lightning.write({"state_dict": weights()}, "ours.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    safetensors.torch.save_file(weights(), "theirs.safetensors")
    for path, lacking in {"theirs.ckpt": 3, "theirs.safetensors": 3, "ours.ckpt": 0}.items():
        assert main(["inspect", "--verify", "--json", path]) == 0
        assert json.loads(capsys.readouterr().out)["verified"]["tensors_without_checksum"] == lacking


def test_inspect_reads_the_tensors_only_when_asked(capsys):
    flip_value(save("ours.safetensors")[1], weights()["b"])
    assert main(["inspect", "ours.safetensors"]) == 0
    assert main(["inspect", "--verify", "ours.safetensors"]) == 1
    assert "ours.safetensors is damaged: the checksum is wrong for b " in capsys.readouterr().out


def test_the_newest_whole_checkpoint_goes_by_step_and_says_what_is_in_its_way():
    for name, step in {"last.ckpt.4.shards": 4, "three.ckpt": 3, "last.ckpt": 2, "one.ckpt": 1}.items():
        torch.save({"state_dict": weights(), "global_step": step}, name)
    flip_value(Path("last.ckpt.4.shards"), weights()["a"])
    assert "three.ckpt: give it" in verification.advice_for(Path("last.ckpt"))
    Path("three.ckpt").write_bytes(Path("three.ckpt").read_bytes()[:-100])
    assert f"last.ckpt: remove {Path.cwd()}/last.ckpt.4.shards" in verification.advice_for(Path("last.ckpt"))
    Path("last.ckpt").unlink(), Path("one.ckpt").unlink()
    assert "no whole checkpoint" in verification.advice_for(Path("last.ckpt"))
