"""Whatever opens from a disk opens from a bucket, with the same result."""

import json
import shutil
import tarfile
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import detection, open_checkpoint, verification
from lightning_memopt.checkpoint.comparison import differences
from lightning_memopt.checkpoint.hints import Hints
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.cli.main import main
from lightning_memopt.errors import StorageError
from tests.checkpoint.test_files import FIXTURES, tensors
from tests.support import s3
from tests.support.damage import flip_value
from tests.support.s3 import upload


def assert_opens_alike(path, root):
    url = upload(path, f"{root}/{Path(path).name}")
    ours, theirs = (detection.read(as_path(each), Hints()) for each in (url, path))
    assert (ours.format, ours.topology, ours.ties) == (theirs.format, theirs.topology, theirs.ties)
    assert ours.weights and not list(differences(ours, theirs, atol=0, weights_only=False))
    verification.verify(as_path(url), ours)
    verification.verify(Path(path), theirs)
    assert len(list(ours._checksums)) == len(list(theirs._checksums))


@pytest.mark.parametrize("name", ["single.ckpt", "zero3.ckpt", "dcp.ckpt", "merged.safetensors"])
def test_our_formats_in_a_bucket(bucket, name):
    assert_opens_alike(FIXTURES / "v3" / name, f"{bucket}/a run [1]")


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_every_released_layout(memory, version):
    for path in (FIXTURES / version).iterdir():
        assert_opens_alike(path, memory)


@pytest.mark.parametrize(
    "job",
    [
        "deepspeed_job-0b2d9d4b",
        "fsdp_job-abbfc3e4",
        "megatron_training-52865775",
        "verl_job-18874b0c",
        "accelerate_job-abbfc3e4",
    ],
)
def test_other_trainers_formats(memory, job):
    with tarfile.open(FIXTURES / f"foreign/{job}.tar.xz") as archive:
        archive.extractall("job", filter="data")
    for path in filter(Path.is_dir, Path("job").iterdir()):
        assert_opens_alike(path, memory)


@pytest.mark.parametrize("zipped", [True, False])
def test_views_and_the_form_before_zip(memory, zipped):
    torch.save({"state_dict": tensors()}, "saved.ckpt", _use_new_zipfile_serialization=zipped)
    assert_opens_alike("saved.ckpt", memory)


def test_the_commands(bucket, capsys):
    shutil.copytree(FIXTURES / "v3/dcp.ckpt", "saved")
    whole = upload("saved", f"{bucket}/whole")
    assert main(["aggregate", whole, "merged.ckpt"]) == 0
    assert main(["diff", f"{whole}/", "merged.ckpt"]) == main(["diff", "saved", "merged.ckpt"]) == 0
    flip_value(Path("saved"), open_checkpoint("saved").weights["net.weight"].read().flatten()[-1])
    damaged = upload("saved", f"{bucket}/damaged")
    assert main(["inspect", damaged]) == 0
    assert main(["inspect", "--verify", damaged]) == 1
    assert (
        f"{damaged}/checkpoint/__1_0.distcp is damaged: the checksum is wrong for one of net" in capsys.readouterr().out
    )
    assert main(["diff", whole, damaged]) == 2


def test_a_tensor_takes_one_request_and_no_more_bytes_than_it_has(bucket):
    saved = {f"small{index}": torch.rand(4096) for index in range(40)} | {"large": torch.rand(5 << 20)}
    torch.save({"state_dict": saved}, "saved.ckpt")
    url = upload("saved.ckpt", f"{bucket}/saved.ckpt")
    with s3.counting() as requests:
        assert main(["aggregate", url, "merged.safetensors"]) == 0
    assert len(requests) < len(saved) + 25
    assert Path("saved.ckpt").stat().st_size - 10_000 < sum(requests) < Path("saved.ckpt").stat().st_size + 20_000


def test_a_chunk_of_dcp_takes_one_request(bucket):
    saved = {f"weight{index}": torch.rand(4096) for index in range(100)}
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.save({"model": saved}, checkpoint_id="saved")
    url = upload("saved", f"{bucket}/saved")
    with s3.counting() as requests:
        torch.testing.assert_close({name: each.read() for name, each in open_checkpoint(url).weights.items()}, saved)
    assert len(requests) < len(saved) + 50


@pytest.mark.parametrize(
    "tag", ["../other/checkpoint", "/other/checkpoint", "{root}/other/checkpoint", "a/../../other"]
)
def test_no_name_leads_out_of_the_folder(memory, tag):
    upload(FIXTURES / "v3/dcp.ckpt", f"{memory}/other")
    as_path(f"{memory}/saved/latest").write_bytes(tag.format(root=memory).encode())
    with pytest.raises(MemOptError, match="leads outside"):
        open_checkpoint(f"{memory}/saved")


def test_what_another_process_has_written_is_seen(bucket):
    first = upload(FIXTURES / "v3/single.ckpt", f"{bucket}/runs/a.ckpt")
    fsspec.filesystem("s3").ls(f"{bucket}/runs")  # as ModelCheckpoint does
    other = fsspec.filesystem("s3", skip_instance_cache=True)
    for url in (first, second := f"{bucket}/runs/b.ckpt"):
        other.put_file(FIXTURES / "v3/merged.safetensors", url)
    assert open_checkpoint(first).format == open_checkpoint(second).format == "safetensors"


def test_a_failing_store_is_neither_absence_nor_damage(bucket, capsys):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_checkpoint(f"{bucket}/none.ckpt")
    with pytest.raises(StorageError, match=f"the bucket {bucket[5:]}-not does not exist"):
        open_checkpoint(f"{bucket}-not/saved.ckpt")
    url = upload(FIXTURES / "v3/dcp.ckpt", f"{bucket}/saved.ckpt")
    with s3.counting() as requests:
        assert main(["inspect", "--verify", "--json", url]) == 0
    assert json.loads(capsys.readouterr().out)["whole"]
    for index in range(0, len(requests), 17):
        with s3.counting(failing=index):
            assert main(["inspect", "--verify", url]) == 2
        assert f"{bucket}/" in (said := capsys.readouterr().err) and "cannot be read: EndpointConnectionError" in said
