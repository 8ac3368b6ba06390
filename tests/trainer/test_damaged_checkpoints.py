"""No run takes anything from a damaged checkpoint."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_memopt import MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import aggregate, checksums, open_checkpoint
from tests.callbacks.test_aggregate_checkpoint import listing, train
from tests.checkpoint.test_files import FIXTURES
from tests.fixtures.write import Fixture
from tests.support.damage import flip, flip_value, left_by_a_killed_job
from tests.support.training import fit, zero
from tests.support.writers import BATCHES


def damaged_copy(name):
    """Flips a bit in the last element of a moment, which only the last rank loads."""
    source, path = FIXTURES / "v3" / name, Path(name)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, path)
    moment = open_checkpoint(path).optimizers[0].state["net.weight"]["exp_avg_sq"].read()
    return rf"{flip_value(path, moment.flatten()[-1]).name} is damaged: .* for exp_avg_sq of net\.weight \("


def test_every_rank_hears_of_damage_in_one_ranks_shard(ranks):
    messages = {name: damaged_copy(name) for name in ("single.ckpt", "zero1.ckpt", "zero3.ckpt", "dcp.ckpt")}

    def check():
        for name, message in messages.items():
            with pytest.raises(MemOptError, match=f"{message}.*no whole checkpoint"):
                fit(Fixture, zero(3, zero_backend="torch"), BATCHES, ckpt_path=name)
        with pytest.raises(MemOptError, match=messages["dcp.ckpt"]):
            fit(Fixture, zero(3, zero_backend="torch"), BATCHES, callbacks=[ResumeFromShards("dcp.ckpt")])

    ranks.run(2, check)


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_the_ranks_shares_are_all_checksums_once(count):
    everything = list(open_checkpoint(FIXTURES / "v3/zero3.ckpt")._checksums)
    shares = [checksums.share_of(everything, index, count) for index in range(count)]
    assert sorted(id(checksum) for share in shares for checksum in share) == sorted(map(id, everything))
    sizes = [checksum.nbytes for checksum in everything]
    assert max(sum(checksum.nbytes for checksum in share) for share in shares) <= sum(sizes) / count + max(sizes) + 1


class Plugin(TorchCheckpointIO):
    pass


def test_what_a_plugin_or_fsspec_loads_is_verified():
    message = damaged_copy("single.ckpt")
    with pytest.raises(MemOptError, match=message):
        fit(Fixture, zero(0), BATCHES, ckpt_path="single.ckpt", plugins=[Plugin()])
    fsspec.filesystem("memory").pipe("damaged/single.ckpt", Path("single.ckpt").read_bytes())
    with pytest.raises(MemOptError, match=message):
        fit(Fixture, zero(0), BATCHES, ckpt_path="memory://damaged/single.ckpt")


@pytest.mark.parametrize("damage", ["flipped", "truncated"])
def test_last_names_the_newest_whole_checkpoint_and_leftovers_go(damage):
    def run(**settings):
        saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_last="link", save_top_k=-1)
        return train(zero(0), saving, build=Fixture, steps=3, **settings)

    weight, newest = run().model.net.weight, Path("saved/step=3.ckpt")
    flip_value(newest, weight) if damage == "flipped" else newest.write_bytes(newest.read_bytes()[:-500])
    with pytest.raises(MemOptError, match=r"last\.ckpt is .*damaged.*newest whole checkpoint is \S*step=2\.ckpt"):
        run(ckpt_path="last")
    left_by_a_killed_job("saved/step=9.ckpt").mkdir()
    assert len(run(ckpt_path="saved/step=2.ckpt").model.losses) == 1
    assert not [name for name in listing("saved") if name.startswith(".")]


@pytest.mark.parametrize(("name", "file"), [("dcp", ".metadata"), ("tensor2_zero1", "memopt.json")])
def test_the_files_that_describe_our_shards_have_checksums(name, file):
    path = shutil.copytree(FIXTURES / f"v3/{name}.ckpt", Path("saved")) / "checkpoint" / file
    data = path.read_bytes()
    for offset in range(0, len(data), 13):
        if b"crc32" not in data[max(offset - 4, 0) : offset + 5]:  # without its key, a manifest is one of version 2
            flip(path, offset, 1)
            with pytest.raises(MemOptError, match=f"{file} is .*damaged"):
                open_checkpoint("saved")
            flip(path, offset, 1)


def test_dcp_files_of_another_save_or_without_their_description_are_refused():
    inner = shutil.copytree(FIXTURES / "v3/dcp.ckpt", Path("saved")) / "checkpoint"
    flip(shard := inner / "__1_0.distcp", shard.stat().st_size - 1, 1)
    with pytest.raises(MemOptError, match=r"__1_0\.distcp .*another save"):
        open_checkpoint("saved")
    (inner / "meta.pt").unlink()
    with pytest.raises(MemOptError, match=r"meta\.pt is missing"):
        open_checkpoint("saved")


def test_a_merged_file_with_numpy_arrays_resumes_without_trust():
    class Counting(Fixture):
        def on_load_checkpoint(self, checkpoint):
            self.counts = checkpoint["counts"]

    torch.save(torch.load(FIXTURES / "v3/single.ckpt") | {"counts": np.arange(3, dtype=np.uint32)}, "saved.ckpt")
    aggregate("saved.ckpt", "merged.ckpt")
    allowed = set(torch.serialization.get_safe_globals())
    assert fit(Counting, zero(0), BATCHES, ckpt_path="merged.ckpt").model.counts.tolist() == [0, 1, 2]
    assert set(torch.serialization.get_safe_globals()) == allowed
