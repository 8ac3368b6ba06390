"""Saving joins the parts of a tensor-parallel run, and resuming cuts them for any other."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_memopt import AggregateCheckpoint, MemOptError
from lightning_memopt.checkpoint import open_checkpoint
from tests.checkpoint.test_files import FIXTURES
from tests.fixtures.write import SplitFixture
from tests.support.models import WIDTH, WITHOUT_DROPOUT, Task, attending, gpt2, tokens
from tests.support.training import (
    assert_like_one_process,
    assert_same_weights,
    fit,
    make_trainer,
    outcome,
    planned,
    tensor_parallel,
    zero,
)
from tests.support.writers import BATCHES, read_all, to_universal


def saving(*callbacks):
    return {"callbacks": list(callbacks), "enable_checkpointing": True}


def assert_holds(path, expected):
    """Weights, moments and step counts are those of the plain run `expected`."""
    weights, moments = read_all(open_checkpoint(path))
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    close(weights, dict(expected.model.state_dict()))
    state = expected.trainer.optimizers[0].state
    close(moments, {name: state[weight] for name, weight in expected.model.named_parameters() if weight in state})


def resume(build, strategy, path):
    return outcome(fit(build, strategy, BATCHES, ckpt_path=path, max_epochs=2, seed=1))


@pytest.mark.parametrize(("name", "layout"), [("llama", "folder"), ("gpt2", "aggregated"), ("bart", "file")])
@pytest.mark.exhaustive_but("torch-llama-folder")
def test_three_steps_and_three_more_on_any_grid_match_six(ranks, backends, name, layout):
    build = WITHOUT_DROPOUT[name]

    def save():
        callback = (AggregateCheckpoint if layout == "aggregated" else ModelCheckpoint)(".", "saved")
        fit(build, tensor_parallel(sharded_checkpoints=layout == "folder"), BATCHES, **saving(callback))

    ranks.run(4, save)
    assert Path("saved.ckpt").is_dir() == (layout == "folder")
    assert_holds("saved.ckpt", fit(build, "auto", BATCHES))
    unbroken = fit(build, "auto", BATCHES, max_epochs=2)
    for devices, make_strategy in ((3, partial(zero, 1)), (2, tensor_parallel), (2, partial(tensor_parallel, 0))):
        results = ranks.run(devices, lambda make=make_strategy: resume(build, make(), "saved.ckpt"))
        assert_like_one_process(results, unbroken, since=3)
    assert_like_one_process([resume(build, zero(0) if layout == "folder" else "auto", "saved.ckpt")], unbroken, since=3)


def test_moments_and_step_pass_through_another_grid_bit_for_bit(ranks):
    def pass_through(strategy, source, destination):
        trainer = fit(attending, strategy, BATCHES, ckpt_path=source, seed=1).trainer  # it has no epoch left
        trainer.save_checkpoint(destination)

    ranks.run(4, lambda: fit(attending, planned(sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("a"))
    ranks.run(3, lambda: pass_through(zero(1), "a", "b"))
    pass_through(zero(0), "b", "c")
    ranks.run(4, lambda: pass_through(planned(0), "c", "d"))
    ranks.run(4, lambda: pass_through(planned(1), "d", "e"))
    assert_holds("a", fit(attending, "auto", BATCHES))
    for path in "bcde":
        torch.testing.assert_close(read_all(open_checkpoint(path)), read_all(open_checkpoint("a")), rtol=0, atol=0)


def test_deepspeeds_converter_joins_our_folder_as_we_do(ranks, on_deepspeed):
    ranks.run(4, lambda: fit(attending, planned(sharded_checkpoints=True), BATCHES).trainer.save_checkpoint("saved"))
    to_universal("saved/checkpoint", "converted/universal")
    weights, moments = read_all(open_checkpoint("saved"))
    assert len(moments) == 14
    for name in moments:
        for key, ours in {"fp32": weights[name], **moments[name]}.items():
            theirs = torch.load(f"converted/universal/zero/{name}/{key}.pt", weights_only=False)
            assert torch.equal(ours, theirs if key == "step" else theirs["param"])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.exhaustive_but("True")
def test_bf16_masters_and_frozen_parts_are_kept(ranks, sharded):
    def build():
        model = attending()
        model.blocks[0].requires_grad_(False)
        return model

    def train():
        def run(**settings):
            strategy = planned(sharded_checkpoints=sharded)
            return fit(build, strategy, BATCHES, precision="bf16-true", **settings)

        run(**saving(AggregateCheckpoint(".", "trainable", trainable_only=True))).trainer.save_checkpoint("all")
        unbroken = run(max_epochs=2)
        for path in ("all", "trainable.ckpt"):
            assert_same_weights(run(max_epochs=2, ckpt_path=path).model, unbroken.model, tolerance=0)

    ranks.run(4, train)
    assert open_checkpoint("all").weights["net.blocks.0.qkv.weight"].shape == (48, WIDTH)
    assert "net.blocks.0.qkv.weight" not in open_checkpoint("trainable.ckpt").weights


class Tagged(Task):
    def __init__(self):
        super().__init__(gpt2())
        self.seen = []

    def loss(self, batch):
        self.seen += batch.pop("tag").tolist()
        return super().loss(batch)


def test_mid_epoch_resuming_goes_on_with_the_data_and_the_dropout(ranks):
    rows = [{"input_ids": row, "labels": row, "tag": tag} for tag, row in enumerate(tokens([(24, 8)])[0]["labels"])]

    def train(strategy, batch_size, path=None, **settings):
        torch.manual_seed(0)
        model = Tagged()
        trainer = make_trainer(strategy, use_distributed_sampler=True, **settings)
        trainer.fit(model, DataLoader(rows, batch_size), ckpt_path=path)
        return model.seen, model.state_dict()

    every_second = partial(ModelCheckpoint, ".", "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken = ranks.run(4, lambda: train(tensor_parallel(sharded_checkpoints=True), 3, **saving(every_second())))
    resumed = ranks.run(4, lambda: train(tensor_parallel(), 3, "step=2.ckpt"))
    for (all_seen, expected), (seen, weights) in zip(unbroken, resumed, strict=True):
        assert seen == all_seen[6:]
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    left = sorted(unbroken[0][0][6:] + unbroken[2][0][6:])
    assert sorted(tag for seen, _ in ranks.run(3, lambda: train(zero(1), 2, "step=2.ckpt")) for tag in seen) == left
    assert [sorted(seen) for seen, _ in ranks.run(2, lambda: train(tensor_parallel(), 6, "step=2.ckpt"))] == [left] * 2


# Bad input


def test_a_hook_computes_from_full_weights_in_a_sharded_save(ranks):
    class Halving(Task):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {name: value.half() for name, value in checkpoint["state_dict"].items()}

    def save():
        strategy = planned(sharded_checkpoints=True)
        return fit(lambda: Halving(attending()), strategy, **saving(ModelCheckpoint(".", "half"))).model.state_dict()

    expected = {name: value.half() for name, value in ranks.run(2, save)[0].items()}
    torch.testing.assert_close(
        {name: each.read() for name, each in open_checkpoint("half.ckpt").weights.items()}, expected
    )


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_the_released_folder_opens_and_resumes(version):
    path = FIXTURES / f"{version}/tensor2_zero1.ckpt"
    assert open_checkpoint(path).topology == {"world_size": 4, "zero_stage": 1, "tensor_parallel": 2}
    assert_holds(path, fit(SplitFixture, "auto", BATCHES))
    unbroken = fit(SplitFixture, "auto", BATCHES, max_epochs=2)
    assert_like_one_process([resume(SplitFixture, zero(0), path)], unbroken, since=3)


def test_a_damaged_folder_is_refused():
    inner = shutil.copytree(FIXTURES / "v1/tensor2_zero1.ckpt", Path("saved")) / "checkpoint"
    manifest = json.loads((inner / "memopt.json").read_text())

    def refused(message, **changes):
        (inner / "memopt.json").write_text(json.dumps(manifest | changes))
        with pytest.raises(MemOptError, match=message):
            open_checkpoint("saved")

    refused("not a positive whole number", splits={"net.up.weight": {"dim": 0, "parts": [0]}})
    refused("do not join on dim 5", splits={"net.up.weight": {"dim": 5, "parts": [1]}})
    refused("tensor- and pipeline-parallel", tensor_parallel=10**12)
    first, second = (inner / f"zero_pp_rank_1_mp_rank_0{rank}_optim_states.pt" for rank in (0, 1))
    shutil.copy(first, second)
    refused(f"{second.name} is .*from another save")
    second.unlink()
    refused(f"{second.name}.* is missing")
