"""The real megatron-core writes what we read, and loads what we write."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_memopt import MemOptError, ResumeFromShards
from lightning_memopt.checkpoint import aggregate, open_checkpoint, reshard
from tests.support import megatron_core as core
from tests.support.foreign import written_by
from tests.support.megatron_core import GPT2, LLAMA, MIXTRAL, QWEN3_MOE, closing_ranks  # noqa: F401
from tests.support.training import fit, zero
from tests.support.writers import assert_exact, read_all

RUNS_MEGATRON = pytest.mark.usefixtures("closing_ranks")

BF16 = {"bf16": True}
DISTRIBUTED = BF16 | {"use_distributed_optimizer": True}
IN_BUCKETS = {"per_rank": False, "distrib_optim_sharding_type": "dp_reshardable"}
BY_NAME = {"per_rank": False, "distrib_optim_sharding_type": "fully_reshardable"}
EP2, EP4 = ({"expert_model_parallel_size": size} for size in (2, 4))
WHOLE_EXPERTS = {"expert_tensor_parallel_size": 1}
ALL_IN_ONE = {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
SHARED = {"moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}


def stepped(args, bucket_size=None):
    core.load_dist("start", chunks := core.build(args))
    optimizer = core.optimizer_for(chunks, args, bucket_size=bucket_size)
    for _ in range(2):
        core.step_on_own_weights(chunks, optimizer)
    return chunks, optimizer


def unsplit_state(settings):
    settings = settings | {"use_distributed_optimizer": False, "num_layers_in_first_pipeline_stage": None}
    settings |= {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": 1, "moe_grouped_gemm": False}
    core.save_start(settings)
    with core.running(args := core.arguments(settings)):
        [model], optimizer = stepped(args)
        return core.live_state(model, optimizer)


def save_stepped(settings, layout, *, per_rank=True, bucket_size=None, **metadata):
    with core.running(args := core.arguments(settings, *layout)):
        chunks, optimizer = stepped(args, bucket_size)
        if per_rank:
            core.save_ranks("saved", args, chunks, optimizer, step=2)
        else:
            core.save_dist("saved", args, chunks, optimizer, step=2, **metadata)


def megatron_job(ranks, size, settings, layout, **options):
    """Returns the state of the same job in one process."""
    [unsplit] = ranks.run(1, unsplit_state, settings)
    ranks.run(size, save_stepped, settings, layout, **options)
    shutil.rmtree("start")
    return unsplit


@pytest.mark.parametrize(
    ("settings", "layout", "options"),
    [
        pytest.param(LLAMA | BF16, (2, 2, 2), {}, id="virtual stages"),
        pytest.param(GPT2 | BF16 | {"num_layers_in_first_pipeline_stage": 1}, (2, 2), {}, id="uneven stages, tied"),
        pytest.param(LLAMA | BF16, (4, 1), {}, id="more ranks than query groups"),
        pytest.param(LLAMA | DISTRIBUTED, (2, 1), {"bucket_size": 700}, id="distributed optimizer"),
        pytest.param(GPT2 | DISTRIBUTED, (1, 2, 2), {}, id="distributed optimizer, virtual stages, tied"),
        pytest.param(GPT2, (2, 2, 2), {"per_rank": False}, id="torch_dist, float32"),
        pytest.param(LLAMA | BF16, (2, 2), {"per_rank": False, "singleton_local_shards": True}, id="unstacked"),
        pytest.param(
            LLAMA | DISTRIBUTED,
            (2, 1),
            {"per_rank": False, "distrib_optim_sharding_type": "fully_reshardable"},
            id="torch_dist, distributed optimizer",
        ),
        pytest.param(LLAMA | DISTRIBUTED, (2, 1), IN_BUCKETS | {"bucket_size": 700}, id="buckets"),
        pytest.param(GPT2 | DISTRIBUTED, (2, 2, 2), IN_BUCKETS, id="buckets, virtual stages, tied"),
        pytest.param(MIXTRAL | BF16 | EP4, (1, 1), {}, id="experts"),
        pytest.param(MIXTRAL | BF16 | EP2 | ALL_IN_ONE, (2, 1), {}, id="experts, all in one weight"),
        pytest.param(MIXTRAL | BF16 | EP2 | SHARED, (2, 1), {}, id="experts, split and shared"),
        pytest.param(MIXTRAL | BF16 | EP4 | WHOLE_EXPERTS, (2, 1), {}, id="experts, not split as the rest"),
        pytest.param(QWEN3_MOE | BF16 | EP2, (1, 2), {}, id="experts, in one of two stages"),
        pytest.param(MIXTRAL | DISTRIBUTED | EP2, (1, 1), {}, id="experts, distributed optimizer"),
        pytest.param(MIXTRAL | EP2, (2, 1), {"per_rank": False}, id="experts, torch_dist"),
        pytest.param(QWEN3_MOE | DISTRIBUTED | EP4, (1, 1), BY_NAME, id="experts, unlike layers"),
        pytest.param(
            MIXTRAL | BF16 | EP2, (1, 2), {"per_rank": False, "singleton_local_shards": True}, id="experts, unstacked"
        ),
        pytest.param(MIXTRAL | DISTRIBUTED | EP2 | WHOLE_EXPERTS, (2, 1), IN_BUCKETS, id="experts, buckets"),
    ],
)
def test_masters_and_moments_merge_to_those_of_an_unsplit_run(settings, layout, options):
    expected = written_by(megatron_job, 4, settings, layout, **options)
    state = open_checkpoint("saved")
    assert_exact(read_all(state), expected)
    assert list(state.weights) == list(expected[0]) and state.step == 2
    for group in state.optimizers[0].groups:
        assert {len(state.weights[name].shape) for name in group["params"]} == {2 if group["weight_decay"] else 1}


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        (LLAMA, {}, "neither names nor float32 masters"),
        (
            LLAMA | DISTRIBUTED,
            {"per_rank": False, "distrib_optim_sharding_type": "fully_reshardable", "bucket_size": 700},
            "is not that weight",  # megatron-core itself saves these under the wrong names
        ),
    ],
)
def test_state_without_a_proven_owner_must_be_declined(settings, options, reason):
    weights, _ = written_by(megatron_job, 1, settings, (1, 1), **options)
    for write in (
        lambda **given: aggregate("saved", "out.ckpt", **given),
        lambda **given: reshard("saved", "out", **given),
    ):
        with pytest.raises(MemOptError, match=f"{reason}.*optimizer=False"):
            write()
        write(optimizer=False)
    merged = torch.load("out.ckpt")
    dtype = torch.bfloat16 if settings.get("bf16") else torch.float32
    assert_exact(merged["state_dict"], {name: weight.to(dtype) for name, weight in weights.items()})
    assert "optimizer_states" not in merged


def test_transformer_engines_experts_and_a_lost_folder_of_them():
    weights, _ = written_by(megatron_job, 4, MIXTRAL | BF16 | EP4, (1, 1))
    for path in Path("saved").rglob("model_optim_rng.pt"):
        saved = torch.load(path, weights_only=False)
        grouped = partial(re.sub, r"local_experts\.(\d+)\.(.+\.weight)", r"\2\1")
        torch.save(saved | {"model": {grouped(name): own for name, own in saved["model"].items()}}, path)
    assert_exact(read_all(open_checkpoint("saved"))[0], weights)

    shutil.rmtree("saved/iter_0000002/mp_rank_00_003")
    with pytest.raises(MemOptError, match="the expert-parallel folder of rank 3 is missing"):
        open_checkpoint("saved")
    shutil.rmtree("saved/iter_0000002/mp_rank_00_002")
    with pytest.raises(MemOptError, match="routes to 4 experts, and its files hold 2"):
        open_checkpoint("saved", megatron_args={"expert_model_parallel_size": 2})


def test_buckets_are_read_only_for_the_topology_that_wrote_them():
    expected = written_by(megatron_job, 1, LLAMA | DISTRIBUTED, (1, 1), **IN_BUCKETS)
    assert_exact(read_all(open_checkpoint("saved")), expected)
    with pytest.raises(MemOptError, match=r"flat buckets.*optimizer=False"):
        open_checkpoint("saved", megatron_args={"tensor_model_parallel_size": 2})


@RUNS_MEGATRON
@pytest.mark.exhaustive_but("settings1-False-layout1")
@pytest.mark.parametrize(
    ("settings", "per_rank", "layout"),
    [
        (LLAMA | BF16, True, (4, 1)),
        (GPT2 | BF16, False, (2, 2)),
        (LLAMA, False, (1, 4)),
        (MIXTRAL | BF16, True, (2, 2)),
    ],
)
@pytest.mark.cpu
def test_megatron_loads_a_resharded_run_as_if_it_had_trained_in_that_topology(ranks, settings, per_rank, layout):
    def load():
        with core.running(args := core.arguments(settings, *layout)):
            saved = torch.load(core.rank_folder("new", args, 2) / "model_optim_rng.pt", weights_only=False)
            assert vars(args).items() <= vars(saved["args"]).items()
            [model] = core.build(saved["args"])
            optimizer = core.optimizer_for([model], args)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            core.step_on_own_weights([model], optimizer)

            [unbroken], its_optimizer = stepped(args)
            core.step_on_own_weights([unbroken], its_optimizer)
            assert_exact(core.live_state(model, optimizer), core.live_state(unbroken, its_optimizer))

    ranks.run(1, core.save_start, settings)
    ranks.run(2, save_stepped, settings, (2, 1), per_rank=per_rank)
    reshard("saved", "one", tp=1)
    reshard("one", "new", tp=layout[0], pp=layout[1])
    ranks.run(4, load)


@RUNS_MEGATRON
@pytest.mark.exhaustive
@pytest.mark.cpu
def test_megatron_computes_the_same_logits_on_more_ranks_than_query_groups(ranks):
    def run(tp):
        with core.running(args := core.arguments(LLAMA, tp)):
            [model] = core.build(args)
            if tp == 2:
                core.load_dist("start", [model])
                core.save_ranks("2", args, [model])
            else:
                path = core.rank_folder(str(tp), args, 1) / "model_optim_rng.pt"
                model.load_state_dict(torch.load(path, weights_only=False)["model"])
            return core.logits(model).detach()

    ranks.run(1, core.save_start, LLAMA)
    expected = ranks.run(2, run, 2)[0]
    for source, tp, rows in (("2", 1, 56), ("1", 4, 64)):
        reshard(source, str(tp), tp=tp)
        actual = ranks.run(tp, run, tp)[0]
        assert actual.shape[-1] == rows
        torch.testing.assert_close(actual[..., :50], expected[..., :50], rtol=0, atol=1e-5)


@pytest.mark.parametrize("options", [{}, BY_NAME, IN_BUCKETS], ids=["per rank", "by name", "buckets"])
def test_each_weight_keeps_the_rate_and_the_decay_of_its_group(options):
    written_by(megatron_job, 2, LLAMA | DISTRIBUTED | {"decoupled_lr": 0.5}, (1, 2), **options)
    [optimizer] = (state := open_checkpoint("saved")).optimizers
    assert len(optimizer.groups) == 3 and not optimizer.caveats
    for group in optimizer.groups:
        for name in group["params"]:
            rate = core.ADAM["lr"] if name.startswith("decoder") else 0.5
            assert (group["lr"], group["weight_decay"]) == (rate, 0.1 * (len(state.weights[name].shape) > 1))

    with pytest.warns(UserWarning, match=r"settings of the groups are left out.*'lr': 0\.01.*'lr': 0\.5"):
        aggregate("saved", "merged.ckpt", megatron_args={"decoupled_lr": None})  # as if by a rule of the user's own
    assert all("lr" not in group for group in torch.load("merged.ckpt")["optimizer_states"][0]["param_groups"])


NO_BIAS = LLAMA | {"add_bias_linear": False}


def megatron_model(ranks, settings):
    """Returns its logits."""

    def save():
        with core.running(args := core.arguments(settings)):
            core.randomize(model := core.build(args)[0])
            core.save_ranks("saved", args, [model])
            return core.logits(model).detach()

    return ranks.run(1, save)[0]


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        (GPT2, "gpt2"),
        (GPT2 | {"untie_embeddings_and_output_weights": True, "norm_epsilon": 1e-2}, "gpt2"),
        (LLAMA | {"rotary_interleaved": True, "rotary_seq_len_interpolation_factor": 2}, "llama"),
        (
            NO_BIAS
            | {
                "use_rope_scaling": True,
                "rope_scaling_factor": 32,
                "rotary_base": 10**7,
                "max_position_embeddings": 16384,
            },
            "llama",
        ),
        (NO_BIAS | {"add_qkv_bias": True, "untie_embeddings_and_output_weights": False}, "qwen2"),
        (NO_BIAS | {"qk_layernorm": True, "rotary_interleaved": True}, "qwen3"),
        (MIXTRAL, "mixtral"),
        (MIXTRAL | {"qk_layernorm": True, "moe_router_topk": 3}, "qwen3_moe"),
        (QWEN3_MOE, "qwen3_moe"),
    ],
)
def test_the_hugging_face_export_computes_megatrons_logits(settings, family):
    expected = written_by(megatron_model, settings)
    aggregate("saved", "model", to="huggingface")
    model, report = AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert model.config.model_type == family and not any(report.values())
    torch.testing.assert_close(model(core.TOKENS).logits, expected[..., :50], rtol=0, atol=1e-5)


def test_a_factor_that_megatron_only_had_as_its_default_is_asked_for():
    settings = NO_BIAS | {"use_rope_scaling": True, "rotary_base": 10**7, "max_position_embeddings": 16384}
    expected = written_by(megatron_model, settings)
    with pytest.raises(MemOptError, match="--arg rope_scaling_factor=VALUE"):
        aggregate("saved", "model", to="huggingface")
    aggregate("saved", "model", to="huggingface", megatron_args={"rope_scaling_factor": 8})
    logits = AutoModelForCausalLM.from_pretrained("model")(core.TOKENS).logits
    torch.testing.assert_close(logits, expected[..., :50], rtol=0, atol=1e-5)


def megatron_training(ranks, settings):
    """Leaves the checkpoint after three steps, and returns the losses of the next three."""

    def train(steps):
        with core.running(args := core.arguments(settings, 1 if "num_experts" in settings else 2)):
            core.load_dist("start", chunks := core.build(args))
            losses = core.train(chunks[0], optimizer := core.optimizer_for(chunks, args), steps)
            core.save_dist(f"after {steps}", args, chunks, optimizer, step=steps)
            return losses

    ranks.run(1, core.save_start, settings)
    losses = ranks.run(2, train, 6)[0][3:]
    ranks.run(2, train, 3)
    shutil.rmtree("start")
    shutil.rmtree("after 6")
    return losses


@pytest.mark.parametrize(
    ("settings", "size", "strategy", "rows"),
    [
        (LLAMA, 1, lambda: "auto", 50),
        (GPT2, 2, lambda: zero(2), 56),
        (LLAMA, 4, lambda: zero(1, tensor_parallel=2), 64),
        (MIXTRAL, 2, lambda: zero(3), 50),
        (QWEN3_MOE, 1, lambda: zero(0), 50),
    ],
)
@pytest.mark.exhaustive_but("settings0-1-<lambda>-50", "settings2-4-<lambda>-64", "settings3-2-<lambda>-50")
def test_a_megatron_job_carries_on_as_a_hugging_face_model(ranks, settings, size, strategy, rows):
    def carry_on():
        def build():
            return core.CarriesOn(
                AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model", vocab_size=rows))
            )

        run = fit(build, strategy(), callbacks=[ResumeFromShards("after 3")], max_steps=6, max_epochs=-1)
        assert run.notices == []
        return run.model.losses

    expected = written_by(megatron_training, settings)
    aggregate("after 3", "model", to="huggingface")
    torch.testing.assert_close(ranks.run(size, carry_on)[0], expected, rtol=1e-5, atol=0)
