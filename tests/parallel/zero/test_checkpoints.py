"""Checkpoints cross between backends, stages and numbers of ranks. The PyTorch backend's shards are DCP."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_memopt import AggregateCheckpoint
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from tests.support.models import attending, tokens
from tests.support.training import WeightAveraging, fit, needs_weight_averaging, planned, zero

BATCHES = tokens([(6, 8)] * 2)


def saved(strategy, folder, name, kind=ModelCheckpoint, callbacks=()):
    saving = kind(folder, name, enable_version_counter=False)
    fit(attending, strategy, BATCHES, callbacks=[*callbacks, saving], enable_checkpointing=True)
    return folder / f"{name}.ckpt"


def assert_same_contents(path, expected):
    ours, theirs = torch.load(path), torch.load(expected)
    for part in (lambda each: each["state_dict"], lambda each: each["optimizer_states"][0]["state"]):
        torch.testing.assert_close(part(ours), part(theirs), rtol=1e-4, atol=1e-5, check_device=False)


def test_a_run_goes_on_across_backends_stages_and_ranks(ranks, tmp_path):
    legs = [
        (3, lambda: zero(3, zero_backend="torch", sharded_checkpoints=True)),
        (2, lambda: zero(2, zero_backend="deepspeed", sharded_checkpoints=True)),
        (3, lambda: zero(1, zero_backend="torch", sharded_checkpoints=True)),
        (2, lambda: planned(1, zero_backend="torch", sharded_checkpoints=True)),
        (2, lambda: zero(3, zero_backend="deepspeed", sharded_checkpoints=True)),
        (2, lambda: zero(2, zero_backend="torch", offload="optimizer")),
        (1, lambda: zero(3, zero_backend="torch", sharded_checkpoints=True)),
        (2, lambda: planned(1, zero_backend="torch", offload="optimizer", sharded_checkpoints=True)),
        (2, lambda: zero(0)),
    ]

    def leg(number, strategy):
        source = tmp_path / f"{number - 1}.ckpt" if number else None
        run = fit(attending, strategy(), BATCHES, ckpt_path=source, max_epochs=number + 1, seed=number)
        run.trainer.save_checkpoint(tmp_path / f"{number}.ckpt")

    for number, (size, strategy) in enumerate(legs):
        ranks.run(size, leg, number, strategy)
    fit(attending, "auto", BATCHES, max_epochs=len(legs)).trainer.save_checkpoint(tmp_path / "unbroken.ckpt")
    assert_same_contents(tmp_path / f"{len(legs) - 1}.ckpt", tmp_path / "unbroken.ckpt")


@pytest.mark.parametrize("stage", [1, 2, 3, "tensor parallel"])
def test_pytorch_reads_the_shards_and_they_merge(ranks, stage, tmp_path):
    def save():
        for name, kind in (("shards", ModelCheckpoint), ("merged", AggregateCheckpoint)):
            options = {"zero_backend": "torch", "sharded_checkpoints": name == "shards"}
            saved(planned(1, **options) if stage == "tensor parallel" else zero(stage, **options), tmp_path, name, kind)

    ranks.run(2, save)
    expected = saved("auto", tmp_path, "plain")
    aggregate(tmp_path / "shards.ckpt", tmp_path / "by_hand.ckpt")
    for name in ("merged", "by_hand"):
        assert_same_contents(tmp_path / f"{name}.ckpt", expected)
    state = open_checkpoint(tmp_path / "shards.ckpt")
    assert (state.format, state.topology["world_size"], state.ties) == (
        "PyTorch DCP",
        2,
        {"net.head.weight": "net.embed.weight"},
    )

    dcp_to_torch_save(tmp_path / "shards.ckpt" / "checkpoint", tmp_path / "theirs.pt")
    theirs, plain = torch.load(tmp_path / "theirs.pt"), torch.load(expected)
    name = "net.blocks.1.qkv.weight"
    torch.testing.assert_close(theirs[f"state_dict.{name}"], plain["state_dict"][name].cpu(), rtol=1e-4, atol=1e-5)
    moment = plain["optimizer_states"][0]["state"][1]["exp_avg"].cpu()
    torch.testing.assert_close(theirs["optimizer_states.0.state.1.exp_avg"], moment, rtol=1e-4, atol=1e-5)


@needs_weight_averaging
def test_a_sharded_average_is_saved_as_shards(ranks, tmp_path):
    ranks.run(
        2, lambda: saved(zero(3, zero_backend="torch"), tmp_path, "ours", AggregateCheckpoint, [WeightAveraging()])
    )
    expected = saved("auto", tmp_path, "plain", callbacks=[WeightAveraging()])
    assert_same_contents(tmp_path / "ours.ckpt", expected)
    current = (torch.load(path)["current_model_state"] for path in (tmp_path / "ours.ckpt", expected))
    torch.testing.assert_close(*current, rtol=1e-4, atol=1e-5, check_device=False)
