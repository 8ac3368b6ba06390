"""Folders that DeepSpeed writes, and ours, against DeepSpeed's own converters and plain Lightning."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint
from tests.support.foreign import written_by
from tests.support.models import Task
from tests.support.training import fit, plain, zero
from tests.support.writers import (
    BATCHES,
    Assorted,
    assert_exact,
    deepspeed_job,
    read_all,
    save_with_deepspeed,
    state_of,
    to_universal,
)

TIES = {"net.head.weight": "net.embed.weight", "net.blocks.2.up.weight": "net.blocks.1.up.weight"}
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}


@pytest.fixture(scope="module")
def reference():
    return state_of(fit(Assorted, "auto", BATCHES))


def trainable_names():
    trainable = {name: weight for name, weight in Assorted().named_parameters() if weight.requires_grad}
    return [[name for name in trainable if trainable[name].ndim == ndim] for ndim in (2, 1)]


def assert_agrees_with_deepspeeds_tools(outer, stage):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    weights, moments = read_all(open_checkpoint(outer))
    theirs = get_fp32_state_dict_from_zero_checkpoint(outer)
    assert theirs.keys() >= weights.keys() - (
        {"net.blocks.0.down.weight", "net.blocks.0.down.bias"} if stage == 1 else set()
    )
    assert_exact({name: weights[name].to(value.dtype) for name, value in theirs.items()}, dict(theirs))

    to_universal(Path(outer, Path(outer, "latest").read_text()), universal := Path("converted/universal"))
    for name, entries in moments.items():
        for key in ("exp_avg", "exp_avg_sq"):
            saved = torch.load(universal / "zero" / name / f"{key}.pt", weights_only=False)
            assert_exact(entries[key].flatten(), (saved["param"] if stage < 3 else saved).flatten())
    for path in (universal, universal.parent, universal / "zero/net.gain/fp32.pt"):
        state = open_checkpoint(path)
        assert (state.format, state.ties) == ("DeepSpeed Universal", TIES)
        assert_exact(read_all(state), (weights, moments))


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (3, {"zero": {"sub_group_size": 300}}),
        (1, BF16),
        (3, BF16),
    ],
    ids=str,
)
def test_reads_what_deepspeed_writes(reference, stage, settings):
    written_by(deepspeed_job, 3, "saved", stage, **settings)
    state = open_checkpoint("saved")
    assert (state.step, state.topology, state.ties) == (3, {"world_size": 3, "zero_stage": stage}, TIES)
    assert state.optimizers[0].names == trainable_names()
    assert [group["weight_decay"] for group in state.optimizers[0].groups] == [0.01, 0]
    tolerance = 0.05 if "bf16" in settings else 1e-5
    torch.testing.assert_close(
        read_all(state), reference, rtol=tolerance, atol=tolerance, check_dtype="bf16" not in settings
    )
    assert_agrees_with_deepspeeds_tools("saved", stage)


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (0, {}),
        (2, {"zero": {"round_robin_gradients": True}}),  # `ds_to_universal` mixes up its moments
        (2, {"zero": {"elastic_checkpoint": True}}),
        (2, {"zero": {"parameter_alignment": True}}),
        (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    ],
    ids=str,
)
def test_layouts_that_deepspeeds_converters_do_not_all_read(reference, stage, settings):
    written_by(deepspeed_job, 3, "saved", stage, **settings)
    weights, moments = read_all(open_checkpoint("saved"))
    tolerance = {"rtol": 0.05, "atol": 0.05} if "bf16" in settings else {}
    torch.testing.assert_close(weights, reference[0], check_dtype=False, **tolerance)
    assert len(moments) == len(reference[1])
    if stage:
        torch.testing.assert_close(moments, reference[1], **tolerance)
        assert open_checkpoint("saved").optimizers[0].names == trainable_names()


def deepspeed_job_in_fp16(ranks):
    def save():
        from unittest import mock

        import deepspeed

        # DeepSpeed asks for a processor with fast fp16; PyTorch computes it on any.
        with mock.patch.object(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda _: True):
            save_with_deepspeed("saved", 2, **FP16)

    ranks.run(2, save)


def test_fp16_brings_its_masters_and_its_loss_scale():
    written_by(deepspeed_job_in_fp16)
    state = open_checkpoint("saved")
    assert state.trainer["MixedPrecision"]["scale"] == 256
    assert state.weights["net.embed.weight"].dtype == torch.float32
    assert_agrees_with_deepspeeds_tools("saved", 2)


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


@pytest.mark.parametrize("stage", [1, 3])
def test_the_keys_of_old_releases(reference, stage):
    """As release 0.6 under Lightning 2.0: no table of ties or frozen weights, and a prefix on every name."""
    written_by(deepspeed_job, 2, "saved", stage, tag="checkpoint")

    def age_model(saved):
        for key in ("shared_params", "frozen_param_shapes", "frozen_param_fragments"):
            del saved[key]
        saved["module"] = {f"_forward_module.{name}": value for name, value in saved["module"].items()}
        saved["param_shapes"] = [
            {f"_forward_module.{name}": shape for name, shape in group.items()} for group in saved["param_shapes"]
        ]
        saved["buffer_names"] = [f"_forward_module.{name}" for name in saved["buffer_names"]]
        saved["pytorch-lightning_version"] = "2.0.0"

    def age_optimizer(saved):
        saved["optimizer_state_dict"]["zero_stage"] = max(stage, 2)
        for key in ("group_paddings", "param_slice_mappings", "param_alignment_paddings"):
            saved["optimizer_state_dict"].pop(key, None)

    for path in Path("saved/checkpoint").iterdir():
        edit(path, age_model if "model" in path.name else age_optimizer)
    state = open_checkpoint("saved")
    lost = [*TIES, "net.blocks.0.down.weight", "net.blocks.0.down.bias"] if stage == 3 else []
    assert sorted(state.absent) == sorted(lost)
    expected = {name: value for name, value in reference[0].items() if name not in lost}
    torch.testing.assert_close(read_all(state), (expected, reference[1]))
    if lost:
        with pytest.warns(UserWarning, match="do not hold net.blocks.0.down.weight"):
            aggregate("saved", "merged.ckpt")


def save_ours(stage, path="saved", seed=0, **settings):
    run = fit(Assorted, zero(stage, zero_backend="deepspeed", sharded_checkpoints=True, **settings), BATCHES, seed=seed)
    run.trainer.save_checkpoint(path)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_tools_read_what_we_write(ranks, reference, stage):
    ranks.run(3, save_ours, stage)
    torch.testing.assert_close(read_all(open_checkpoint("saved")), reference)
    assert_agrees_with_deepspeeds_tools("saved", stage)


def test_any_path_into_the_folder_opens_it(ranks):
    ranks.run(2, save_ours, 3)
    paths = [Path("saved"), *Path("saved").rglob("*")]
    assert len(paths) == 8
    assert {open_checkpoint(path).step for path in paths} == {3}


@pytest.mark.parametrize(("writer", "stage"), [("deepspeed", 1), ("deepspeed", 3), ("ours", 2), ("ours", 3)])
def test_a_missing_truncated_or_foreign_shard_is_named(ranks, writer, stage):
    if writer == "ours":
        ranks.run(3, lambda: (save_ours(stage), save_ours(stage, "other", seed=1)))
    else:  # at stage 3 nothing but the step tells DeepSpeed's shards apart
        written_by(deepspeed_job, 3, "saved", stage, tag="checkpoint")
        written_by(deepspeed_job, 3, "other", stage, tag="checkpoint", seed=1, steps=3 if stage == 1 else 2)
    shard = Path("saved/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    whole = shard.read_bytes()
    for damage, message in [
        (shard.unlink, "rank 1.* missing"),
        (lambda: shard.write_bytes(whole[:-300]), f"{shard.name} is truncated"),
        (lambda: shutil.copy(Path("other/checkpoint", shard.name), shard), f"{shard.name} is from another save"),
        (
            lambda: (shard.write_bytes(whole), shard.with_name(shard.name.replace("_1_", "_10_")).write_bytes(whole)),
            "rank 10 is foreign",
        ),
    ]:
        damage()
        with pytest.raises(MemOptError, match=message):
            aggregate("saved", "merged.ckpt")
        assert sorted(path.name for path in Path().iterdir()) == ["other", "saved"]


class Random(Task):
    """Shapes, groups, ties, frozen weights and buffers drawn from a seed."""

    def __init__(self, seed):
        super().__init__(nn.Module())
        draw = random.Random(seed)
        self.groups = [[] for _ in range(draw.randint(1, 3))]
        weights = []
        for index in range(draw.randint(2, 9)):
            if weights and draw.random() < 0.2:
                weight = draw.choice(weights)
            else:
                shape = [draw.randint(1, 7) for _ in range(draw.randint(0, 3))]
                weight = nn.Parameter(torch.randn(shape), requires_grad=index == 0 or draw.random() > 0.25)
                draw.choice(self.groups).append(weight)
            weights.append(weight)
            self.net.register_parameter(f"w{index}", weight)
        self.net.register_buffer("flags", torch.rand(draw.randint(0, 3)) > 0.5)
        self.count = len(weights)

    def loss(self, batch):
        scale = batch["input_ids"].float().mean() / 30
        return sum((getattr(self.net, f"w{index}").sin() * scale).sum() for index in range(self.count))

    def configure_optimizers(self):
        groups = [{"params": members, "lr": 0.01 * (1 + index)} for index, members in enumerate(self.groups)]
        return torch.optim.AdamW(groups, eps=1e-3)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.exhaustive_but("0")
def test_random_models_round_trip_between_world_sizes(ranks, seed):
    draw = random.Random(seed)
    models = {4 * seed + offset: (draw.randint(1, 3), draw.randint(0, 3)) for offset in range(4)}

    def save():
        for model, (stage, _) in models.items():
            fit(
                lambda model=model: Random(model), zero(stage, sharded_checkpoints=True), BATCHES
            ).trainer.save_checkpoint(f"{model}.ckpt")

    def resume(model, stage):
        return fit(
            lambda: Random(model), zero(stage), BATCHES, ckpt_path=f"{model}.ckpt", max_epochs=2, seed=1
        ).model.state_dict()

    ranks.run(draw.randint(1, 4), save)
    resumed = ranks.run(
        draw.randint(1, 4), lambda: {model: resume(model, stage) for model, (_, stage) in models.items()}
    )[-1]
    for model in models:
        aggregate(f"{model}.ckpt", f"{model}-merged.ckpt")
        merged = fit(
            lambda model=model: Random(model), plain(), BATCHES, ckpt_path=f"{model}-merged.ckpt", max_epochs=2, seed=1
        )
        expected = fit(lambda model=model: Random(model), plain(), BATCHES, max_epochs=2).model.state_dict()
        torch.testing.assert_close(resumed[model], expected)
        torch.testing.assert_close(merged.model.state_dict(), expected)
