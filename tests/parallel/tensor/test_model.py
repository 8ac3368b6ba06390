"""A split model learns what the whole one does in one process."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_memopt import MemOptError
from lightning_memopt.parallel.sharded_tensor import local_of
from tests.support.models import (
    VOCABULARY,
    WIDTH,
    WITHOUT_DROPOUT,
    Attending,
    Stack,
    Task,
    attending,
    gpt2,
    llama,
    tokens,
)
from tests.support.training import (
    assert_like_one_process,
    assert_same_weights,
    fit,
    outcome,
    planned,
    tensor_parallel,
    world,
)

MLP_PLAN = {"*.up": "column", "*.down": "row"}


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("name", WITHOUT_DROPOUT)
def test_two_by_two_matches_one_process(ranks, name, stage):
    build, settings = WITHOUT_DROPOUT[name], {"gradient_clip_val": 0.3}
    results = ranks.run(4, lambda: outcome(fit(build, tensor_parallel(stage), seed=world()[0], **settings)))
    assert_like_one_process(results, fit(build, "auto", **settings))


@pytest.mark.parametrize(
    ("name", "recompute", "devices"),
    [
        ("gpt2", "layer", 4),
        pytest.param("llama", "selective", 2, marks=pytest.mark.slow),
        pytest.param("bart", "off", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.engine("ort")
@pytest.mark.exhaustive
def test_split_layers_run_on_the_runtime(ranks, name, recompute, devices):
    def train():
        run = fit(WITHOUT_DROPOUT[name], tensor_parallel(engine="ort", strict=True, recompute=recompute))
        assert all(layer.engine == "ort" and layer.ort_flop_share > 0.75 for layer in run.report.layers)
        return outcome(run)

    assert_like_one_process(ranks.run(devices, train), fit(WITHOUT_DROPOUT[name], "auto"))


def test_a_plan_with_fused_shared_and_divided_parts(ranks):
    results = ranks.run(4, lambda: outcome(fit(attending, planned(offload="optimizer"), gradient_clip_val=0.3)))
    assert_like_one_process(results, fit(attending, "auto", gradient_clip_val=0.3))


def declaring(kind, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=4, **sizes | tokens | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {"head_dim": 4}),  # norms on each head
        ("cohere", {"use_qk_norm": True}),  # with weights of its own for each
        ("phi3", {}),  # gathered columns and scattered rows
        ("deepseek_v3", LATENT),  # a rotary key that all heads share
        ("gpt_neox", {}),  # queries, keys and values interleaved by head
        ("apertus", {}),  # an activation with weights, which its plan overlooks
        ("diffllama", {}),  # a plan of nothing but the vocabulary
        ("gpt_oss", {"head_dim": 4, "num_local_experts": 2, "num_experts_per_tok": 1}),  # and no dense MLP
    ],
)
def test_declared_plans(ranks, kind, settings):
    build = partial(declaring, kind, **settings)
    assert_like_one_process(ranks.run(2, lambda: outcome(fit(build, tensor_parallel(0)))), fit(build, "auto"))


# Dropout


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return x + self.dropout(self.down(self.dropout(self.up(x))))


class Checkpointed(Dropping):
    """In a captured graph the partitioner repeats the start of the split in the backward pass, but not its end."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Masks(Task):
    """With one token, a bias has a gradient exactly where the dropout behind it kept the feature."""

    def __init__(self, block):
        super().__init__(Stack([block() for _ in range(3)]))
        self.split, self.replicated = [], []

    def on_after_backward(self):
        self.split += [local_of(block.up.bias.grad) != 0 for block in self.net.blocks]
        self.replicated += [block.down.bias.grad != 0 for block in self.net.blocks]
        torch.rand(self.global_rank)  # as a callback that only some ranks run


@pytest.mark.parametrize("engine", ["torch", "ort"])
@pytest.mark.exhaustive_but("torch")
def test_masks_differ_on_split_activations_only_and_recompute_repeats_them(ranks, engine):
    def train(engine, recompute, block=Dropping):
        strategy = tensor_parallel(0, tensor_parallel_plan=MLP_PLAN, engine=engine, recompute=recompute, strict=True)
        return fit(partial(Masks, block), strategy, tokens([(1, 1)] * 3))

    def masks():
        expected = train("torch", "off").model
        for recompute, block in (
            ("off", Dropping),
            ("selective", Dropping),
            ("layer", Dropping),
            ("off", Checkpointed),
        ):
            run = train(engine, recompute, block)
            assert run.notices == [] and run.report.compilations <= 1
            assert_same_weights(run.model, expected)
        return torch.stack(expected.split).cpu(), torch.stack(expected.replicated).cpu()

    (split, replicated), (other_split, other_replicated) = ranks.run(2, masks)
    assert torch.equal(replicated, other_replicated) and len(replicated.unique(dim=0)) == 9
    assert len(torch.cat([split, other_split]).unique(dim=0)) == 18
    assert 0.4 < (split == other_split).float().mean() < 0.6


def test_dropout_on_replicated_activations_alone_draws_what_one_process_does(ranks):
    def train():
        run = fit(partial(gpt2, attn_pdrop=0), tensor_parallel(recompute="layer"))
        return outcome(run), run.random_state

    expected = fit(partial(gpt2, attn_pdrop=0), "auto")
    results, states = zip(*ranks.run(2, train), strict=True)
    assert_like_one_process(results, expected)
    assert all(torch.equal(state, expected.random_state) for state in states)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.engine("ort")
def test_attention_dropout_is_the_same_on_the_runtime_with_recompute(ranks):
    def train():
        expected = fit(gpt2, tensor_parallel())
        assert_same_weights(fit(gpt2, tensor_parallel(engine="ort", recompute="layer")).model, expected.model)
        return expected.model.state_dict()

    torch.testing.assert_close(*ranks.run(2, train), rtol=0, atol=0)


# Refusals


def tied_layers():
    model = Stack([Dropping(), Dropping()])
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def with_lbfgs():
    return Task(llama(), lambda model: torch.optim.LBFGS(model.parameters()))


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (llama, {"size": 3}, "tensor_parallel=3 does not divide the number of devices, 4"),
        (llama, {"size": 4}, "does not divide the 2 attention heads of net.model.layers.0.self_attn.k_proj"),
        (gpt2, {"size": 4}, "does not divide net.transformer.h.0.attn.num_heads=2"),
        (Stack, {"tensor_parallel_plan": MLP_PLAN}, r"dimension 0 of net.blocks.0.up.weight \[33, 16\]"),
        (Stack, {}, "nothing to split in Task.*tensor_parallel_plan"),
        (Stack, {"tensor_parallel_plan": {"*.upp": "column"}}, r"'\*.upp', which matches no module"),
        (Stack, {"tensor_parallel_plan": {"*.norm": "row"}}, "net.blocks.0.norm is a LayerNorm"),
        (tied_layers, {"tensor_parallel_plan": {"*.0.up": "column"}}, "0.up.weight, net.blocks.1.up.weight are one"),
        (with_lbfgs, {"stage": 0}, "LBFGS does not update each weight on its own, which tensor_parallel=2"),
        (
            attending,
            {"tensor_parallel_plan": {glob: how for glob, how in Attending.PLAN.items() if how != "shared"}},
            "different gradients for net.blocks.1.query_norm",
        ),
    ],
)
def test_refused_by_name_on_every_rank_and_the_model_is_intact(ranks, build, settings, message):
    def attempt():
        torch.manual_seed(0)
        model = build()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        with pytest.raises(MemOptError, match=message):
            fit(lambda: model, tensor_parallel(**settings))
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)

    ranks.run(4, attempt)
