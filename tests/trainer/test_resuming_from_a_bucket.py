"""What each rank fetches from a bucket, and what "last" finds there."""

import os
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn

from lightning_memopt import AggregateCheckpoint, MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import open_checkpoint
from lightning_memopt.checkpoint.paths import as_path
from lightning_memopt.errors import StorageError
from lightning_memopt.selfcheck.processes import free_port
from tests.fixtures.write import Fixture
from tests.support import s3
from tests.support.damage import flip_value, left_by_a_killed_job
from tests.support.models import tokens
from tests.support.training import assert_same_weights, fit, make_trainer, world, zero
from tests.support.writers import BATCHES
from tests.trainer.test_saving_to_a_bucket import NeverTraining

WIDE = tokens([(6, 8)] * 2)


class Wide(nn.Sequential):
    """No number of ranks divides its rows evenly."""

    def __init__(self):
        super().__init__(nn.Embedding(64, 250), nn.Linear(250, 2003), nn.Linear(2003, 250), nn.Linear(250, 64))

    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(super().forward(input_ids).flatten(0, 1), labels.flatten())


def size_of(path):
    return sum(file.stat().st_size for file in [Path(path), *Path(path).rglob("*")] if file.is_file())


@pytest.mark.exhaustive_but("torch-True-3-2", "torch-True-3-3", "torch-False-3-2")
@pytest.mark.parametrize(("sharded", "stage", "size"), [(True, 3, 2), (True, 3, 3), (False, 3, 2), (True, 1, 3)])
def test_each_rank_fetches_its_own_share_once(ranks, backends, bucket, sharded, stage, size):
    ranks.run(2, lambda: fit(Wide, zero(3, sharded_checkpoints=sharded), WIDE).trainer.save_checkpoint("saved.ckpt"))
    url, total = s3.upload("saved.ckpt", f"{bucket}/saved.ckpt"), size_of("saved.ckpt")

    def resume():
        expected = fit(Wide, zero(stage), WIDE, ckpt_path="saved.ckpt", max_epochs=2)
        with s3.counting() as requests:
            resumed = fit(Wide, zero(stage), WIDE, seed=1, ckpt_path=url, max_epochs=2)
        assert_same_weights(resumed.model, expected.model, 0)
        return sum(requests), len(requests)

    fetched, requests = zip(*ranks.run(size, resume), strict=True)
    common = 400_000  # of 12.6 MB: the description, some headers, and the weights that are not worth a collective
    assert 0.97 * total < sum(fetched) < total + size * common
    assert max(fetched) < (total / size + common if stage == 3 else total / 2)  # stage 1 deals out whole tensors
    assert max(requests) < 200


@pytest.mark.exhaustive_but("True-3")
@pytest.mark.parametrize(("sharded", "stage"), [(True, 3), (False, 3), (False, 0)])
def test_damage_in_a_piece_that_one_rank_reads_stops_all(ranks, bucket, sharded, stage):
    fit(Wide, zero(1, sharded_checkpoints=sharded), WIDE).trainer.save_checkpoint("saved.ckpt")
    s3.upload("saved.ckpt", f"{bucket}/whole.ckpt")
    moments = open_checkpoint("saved.ckpt").optimizers[0].state["net.1.weight"]
    flip_value(Path("saved.ckpt"), moments["exp_avg"].read().flatten()[-4:])
    url = s3.upload("saved.ckpt", f"{bucket}/saved.ckpt")

    def check():
        message = r"is damaged: the checksum is wrong for exp_avg of net\.1\.weight"
        with pytest.raises(MemOptError, match=f"{message}.*newest whole checkpoint is {bucket}/whole.ckpt"):
            fit(Wide, zero(stage), WIDE, ckpt_path=url, max_epochs=2, callbacks=[NeverTraining()])
        with pytest.raises(MemOptError, match=message):
            fit(Wide, zero(stage), WIDE, callbacks=[NeverTraining(), ResumeFromShards(url)])

    ranks.run(2, check)


def test_a_request_that_fails_on_one_rank_in_the_middle_of_a_load_stops_all(ranks, bucket):
    fit(Wide, zero(0), WIDE).trainer.save_checkpoint(url := f"{bucket}/saved.ckpt")

    def count():
        with s3.counting() as requests:
            fit(Wide, zero(1), WIDE, ckpt_path=url)
        return next(index for index, size in enumerate(requests) if size > 400_000)  # its half of a weight

    def check(failing):
        with s3.counting(failing if world()[0] else None), pytest.raises(StorageError, match="EndpointConnection"):
            fit(Wide, zero(1), WIDE, ckpt_path=url, max_epochs=2, callbacks=[NeverTraining()])

    ranks.run(2, check, ranks.run(2, count)[1])


def saving_in(folder, kind=ModelCheckpoint, **settings):
    return {"callbacks": [kind(folder, save_last=True, **settings)], "enable_checkpointing": True}


@pytest.mark.exhaustive_but("False-ModelCheckpoint", "True-ModelCheckpoint")
@pytest.mark.parametrize("kind", [ModelCheckpoint, AggregateCheckpoint])
@pytest.mark.parametrize("sharded", [False, True])
def test_last_carries_on_and_is_never_half_a_save(bucket, sharded, kind):
    def run(epochs):
        strategy = zero(1, sharded_checkpoints=sharded)
        return fit(Fixture, strategy, BATCHES, ckpt_path="last", max_epochs=epochs, **saving_in(f"{bucket}/run", kind))

    as_path(f"{bucket}/run/last.ckpt/checkpoint/__0_0.distcp").write_bytes(b"of a first save that was killed")
    assert len(run(1).model.losses) == len(BATCHES)
    as_path(f"{bucket}/run/last-v1.ckpt/checkpoint/__0_0.distcp").write_bytes(b"of a later one")
    resumed = run(2)
    assert len(resumed.model.losses) == len(BATCHES) and resumed.trainer.ckpt_path == f"{bucket}/run/last.ckpt"
    assert_same_weights(resumed.model, fit(Fixture, "auto", BATCHES, max_epochs=2).model)
    with pytest.raises(FileNotFoundError, match="did not finish"):
        open_checkpoint(f"{bucket}/run/last-v1.ckpt")


def test_last_is_the_newest_also_in_the_default_folder_and_best_is_found(memory):
    settings = {"default_root_dir": memory}
    for seed in (0, 1):
        run = fit(Fixture, zero(1, sharded_checkpoints=True), BATCHES, seed=seed, **settings | saving_in(None))
    for trainer, name in ((make_trainer(zero(0), **settings | saving_in(None)), "last"), (run.trainer, "best")):
        trainer.validate(model := Fixture(), [], ckpt_path=name)
        assert_same_weights(model, run.model, 0)
        assert trainer.ckpt_path.startswith(f"{memory}/checkpoints/{'last-v1' if name == 'last' else 'epoch'}")


@pytest.mark.parametrize("is_url", [False, True])
def test_hpc_is_never_half_a_save(memory, is_url):
    root = memory if is_url else "."
    fit(Fixture, zero(1, sharded_checkpoints=True), BATCHES).trainer.save_checkpoint(f"{root}/hpc_ckpt_1.ckpt")
    half = as_path(f"{root}/hpc_ckpt_2.ckpt/checkpoint/meta.pt") if is_url else left_by_a_killed_job("hpc_ckpt_2.ckpt")
    half.write_bytes(b"half")
    resumed = fit(Fixture, zero(0), BATCHES, ckpt_path="hpc", max_epochs=2, default_root_dir=root)
    assert len(resumed.model.losses) == len(BATCHES)


def test_a_store_that_fails_is_never_taken_for_an_empty_one(ranks, bucket):
    closed = f"http://127.0.0.1:{free_port()}"

    def refused(folder, cause):
        for settings in (saving_in(folder) | {"ckpt_path": "last"}, {"default_root_dir": folder, "ckpt_path": "hpc"}):
            with pytest.raises(StorageError, match=f"{folder} cannot be read: .*{cause}"):
                fit(Fixture, zero(1), BATCHES, **settings)

    def check():
        refused(f"{bucket}-typo/run", "does not exist")
        with s3.denying():
            refused(f"{bucket}/run", "Access Denied")
        os.environ |= {"AWS_ENDPOINT_URL": closed, "AWS_MAX_ATTEMPTS": "1"}
        (store := fsspec.get_filesystem_class("s3")).clear_instance_cache()
        try:
            refused(f"{bucket}/run", "connect")
        finally:
            store.clear_instance_cache()

    ranks.run(2, check)


def test_lightnings_background_plugin_loads_as_no_plugin_does(memory):
    run = fit(Fixture, zero(1, sharded_checkpoints=True), BATCHES)
    run.trainer.save_checkpoint(f"{memory}/saved.ckpt")
    resumed = fit(Fixture, zero(0), BATCHES, seed=1, ckpt_path=f"{memory}/saved.ckpt", plugins=[AsyncCheckpointIO()])
    assert_same_weights(resumed.model, run.model, 0)


@pytest.mark.parametrize("kind", [ModelCheckpoint, AggregateCheckpoint])
def test_a_run_removes_its_own_old_checkpoints_and_not_the_one_that_it_began_from(bucket, kind):
    def run(folder, **settings):
        saving = {"callbacks": [kind(f"{bucket}/{folder}", "{epoch}")], "enable_checkpointing": True}
        fit(Fixture, zero(0), BATCHES, **saving, **settings)
        return [path.name for path in as_path(f"{bucket}/{folder}").iterdir()]

    assert run("first") == ["epoch=0.ckpt"]
    assert run("second", ckpt_path=f"{bucket}/first/epoch=0.ckpt", max_epochs=3) == ["epoch=2.ckpt"]
    assert open_checkpoint(f"{bucket}/first/epoch=0.ckpt").step == len(BATCHES)
