"""Writing to a bucket. What is there afterwards is read with fsspec alone."""

import gc
import io
import os
import zipfile
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, buckets, folders, open_checkpoint, verification
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.paths import as_path
from tests.checkpoint.test_files import FIXTURES
from tests.support.damage import left_by_a_killed_job
from tests.support.s3 import download, keys
from tests.support.writers import assert_exact

SOURCE = FIXTURES / "v3/dcp.ckpt"
MIB = 1 << 20


def contents(url):
    with fsspec.open(url, skip_instance_cache=True) as file:
        return file.read()


def open_uploads(bucket):
    return fsspec.filesystem("s3").list_multipart_uploads(bucket.removeprefix("s3://"))


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_a_write_that_fails_leaves_the_object_as_it_was(place, size):
    path = as_path(place) / "a.ckpt"
    with atomic_write(path) as file:
        file.write(b"before")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(bytes(size))
        raise KeyboardInterrupt
    del file
    gc.collect()
    assert keys(place) == ["a.ckpt"] and contents(str(path)) == b"before"
    assert not (place.startswith("s3") and open_uploads(place))


def test_one_large_write_goes_up_in_small_parts_that_grow(bucket, monkeypatch):
    data = os.urandom(MIB) * 20

    def parts():
        with atomic_write(as_path(bucket) / "a.ckpt") as file:
            file.write(data)
            file.write(data)
        assert contents(f"{bucket}/a.ckpt") == data * 2
        return fsspec.filesystem("s3", skip_instance_cache=True).info(f"{bucket}/a.ckpt")["ETag"].strip('"')[-2:]

    assert parts() == "-5"
    monkeypatch.setattr(buckets, "_GROWTH", 1)
    assert parts() == "-4"


def test_the_parts_of_a_killed_upload_go(bucket):
    filesystem = fsspec.filesystem("s3")
    for key in ("run/last.ckpt", "run/video.mp4", "run-2/last.ckpt"):  # moto dates them all to 2010
        filesystem.call_s3("create_multipart_upload", Bucket=bucket.removeprefix("s3://"), Key=key)
    folders.remove_leftovers(as_path(bucket) / "run")
    assert sorted(upload["Key"] for upload in open_uploads(bucket)) == ["run-2/last.ckpt", "run/video.mp4"]


@pytest.mark.filterwarnings("ignore:Of net.table")
def test_aggregate_writes_what_it_writes_to_a_disk(place):
    for folder in ("disk", place):
        aggregate(SOURCE, f"{folder}/all.ckpt")
        aggregate(SOURCE, f"{folder}/weights.safetensors")
        for force in (False, True):
            aggregate(SOURCE, f"{folder}/universal", to="deepspeed", force=force)
    assert keys(place) == keys("disk")
    assert all(contents(f"{place}/{key}") == Path("disk", key).read_bytes() for key in keys(place))
    assert zipfile.ZipFile(io.BytesIO(contents(f"{place}/all.ckpt"))).testzip() is None
    copy = download(place)
    assert_exact(safetensors.torch.load_file(copy / "weights.safetensors"), torch.load(copy / "all.ckpt")["state_dict"])
    verification.verify(copy / "weights.safetensors", open_checkpoint(copy / "weights.safetensors"))
    for name, to in (("all.ckpt", None), ("universal", "deepspeed")):
        with pytest.raises(MemOptError, match="exists"):
            aggregate(SOURCE, f"{place}/{name}", to=to)


def test_a_bucket_that_does_not_exist_is_not_made(bucket):
    with pytest.raises(MemOptError, match=r"could not be written.*does not exist"):
        aggregate(SOURCE, f"{bucket}-typo/all.ckpt")
    assert not fsspec.filesystem("s3", skip_instance_cache=True).exists(f"{bucket}-typo")


def put(place, *names):
    for name in names:
        with fsspec.open(f"{place}/{name}", "wb") as file:
            file.write(b"checkpoint")


def test_removing_a_name_with_brackets_leaves_the_names_that_it_would_match(place):
    filesystem, root = fsspec.url_to_fs(place)
    for name in ("a[1].ckpt/latest", "a[1].ckpt/checkpoint/x", "a1.ckpt/latest", "b[1].ckpt", "b1.ckpt"):
        filesystem.pipe_file(f"{root}/{name}", b"checkpoint")
    for name in ("a[1].ckpt", "b[1].ckpt", "absent.ckpt"):
        folders.remove(as_path(place) / name)
    assert keys(place) == ["a1.ckpt/latest", "b1.ckpt"]


def test_what_a_kill_has_left_is_no_checkpoint_and_goes(place):
    whole = ["a.ckpt.1.shards/checkpoint/x", "a.ckpt.1.shards/latest", "b.ckpt.1.shards", "mine/checkpoint/x"]
    put(place, *whole, "a.ckpt.1.shards/checkpoint-0123abcd/x", "a.ckpt.2.shards/checkpoint/x")
    put(place, *(left_by_a_killed_job(f"a.ckpt.{step}.shards").name for step in (1, 2)))
    root = as_path(place)
    assert {shards.name for shards, _ in folders.waiting_shards(root)} == {"a.ckpt.1.shards", "b.ckpt.1.shards"}
    assert not folders.is_taken(root / "a.ckpt.2.shards")
    at_work = folders.begin(root / "c.ckpt")
    put(at_work.inner, "x")
    folders.remove_leftovers(root)
    assert keys(place) == [as_path(at_work.partial).name, *whole[:3], "c.ckpt/checkpoint/x", whole[3]]
