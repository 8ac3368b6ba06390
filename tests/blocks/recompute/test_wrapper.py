"""Recompute changes what is kept, and nothing else."""

import weakref
from unittest import mock

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memopt import MemOptStrategy
from tests.support.models import WIDTH, ConvNet, Residual, Stack, Task, bart, gpt2, images, llama, tokens
from tests.support.training import fit, fit_like_plain, plain

ENGINES = ["torch", "ort", pytest.param("inductor", marks=pytest.mark.slow)]
WAYS = pytest.mark.parametrize(
    ("engine", "recompute"), [("torch", "selective"), ("torch", "layer"), ("ort", "selective"), ("ort", "layer")]
)


class ManyArguments(Residual):
    """Also has dropout and batch statistics, so that one compilation tries all of them."""

    def __init__(self):
        super().__init__(dropout=0.5)
        self.statistics = nn.BatchNorm1d(WIDTH)

    def forward(self, count, x, bias, mask, gain, nothing, positions, *, flag):
        assert nothing is None
        x = self.statistics((x + bias).mT).mT
        return super().forward(x.masked_fill(mask, 0) * gain + count * positions[..., None] * (0.1 if flag else 1))


class CallingMany(Stack):
    def __init__(self):
        super().__init__([ManyArguments(), ManyArguments()])

    def body(self, x):
        for block in self.blocks:
            x = block(2, x, x.sin(), x > 1, x.cos(), None, torch.arange(x.size(1), device=x.device), flag=True)
        return x


@pytest.mark.parametrize("recompute", ["selective", "layer"])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.exhaustive_but("torch-selective", "torch-layer", "ort-selective", "ort-layer", "inductor-layer")
def test_masks_are_replayed_and_buffers_written_once_with_any_arguments(engine, recompute):
    run = fit_like_plain(CallingMany, MemOptStrategy(engine=engine, recompute=recompute, strict=True), tokens()[:3])
    assert run.model.net.blocks[0].statistics.num_batches_tracked == 3


@pytest.mark.parametrize("recompute", ["selective", "layer"])
def test_convolution_with_batch_norm_and_an_in_place_activation(recompute):
    run = fit_like_plain(ConvNet, MemOptStrategy(engine="torch", recompute=recompute), images(3))
    assert run.model.net.blocks[0].norm.num_batches_tracked == 3


@WAYS
@pytest.mark.exhaustive_but("torch-selective", "torch-layer", "ort-layer")
def test_a_buffer_that_the_forward_reads_and_writes(engine, recompute):
    def build():
        blocks = [Residual(), Residual()]
        for block in blocks:
            nn.utils.parametrizations.spectral_norm(block.up)
        return Stack(blocks)

    fit_like_plain(build, MemOptStrategy(engine=engine, recompute=recompute))


@WAYS
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.exhaustive_but(
    "bf16-mixed-torch-selective",
    "bf16-mixed-torch-layer",
    "bf16-true-torch-selective",
    "bf16-true-torch-layer",
    "bf16-mixed-ort-layer",
)
def test_precision_is_replayed(engine, recompute, precision):
    class Making(Residual):
        def forward(self, x):
            return super().forward(x + torch.ones(WIDTH, device=x.device))  # in the default dtype

    strategy = MemOptStrategy(engine=engine, recompute=recompute)
    tolerance = 1e-6 if engine == "torch" else 1e-2
    fit_like_plain(
        lambda: Stack([Making(), Making()]), strategy, tokens()[:2], precision=precision, tolerance=tolerance
    )


@WAYS
@pytest.mark.exhaustive_but("torch-selective", "torch-layer", "ort-layer")
def test_two_forwards_of_different_sizes_and_two_backwards(engine, recompute):
    class Twice(Task):
        def loss(self, batch):
            return super().loss(batch) + super().loss({key: value[:3, :5] for key, value in batch.items()})

        def backward(self, loss):
            loss.backward(retain_graph=True)
            loss.backward()

    fit_like_plain(
        lambda: Twice(Stack([Residual(0.5), Residual(0.5)])),
        MemOptStrategy(engine=engine, recompute=recompute),
        tokens([(4, 4), (4, 8), (16, 16)]),
    )


class Memory:
    def __init__(self):
        self.entries = []


class Sharing(Residual):
    def forward(self, x, memory):
        memory.entries.append(self.norm(x))
        return super().forward(x) + sum(memory.entries) / len(memory.entries)


@WAYS
@pytest.mark.exhaustive_but("torch-selective", "torch-layer", "ort-selective")
def test_blocks_that_share_through_an_object(engine, recompute):
    class Net(Stack):
        def body(self, x):
            self.memory = Memory()
            for block in self.blocks:
                x = block(x, self.memory)
            return x

    run = fit_like_plain(lambda: Net([Sharing(), Sharing()]), MemOptStrategy(engine=engine, recompute=recompute))
    assert len(run.model.net.memory.entries) == 2


def test_a_step_may_recover_from_an_error_in_a_block():
    class Picky(Residual):
        def forward(self, x):
            x = super().forward(x)
            if x.size(1) > 4:
                raise torch.OutOfMemoryError
            return x

    class Retrying(Stack):
        def body(self, x):
            try:
                return self.blocks[0](x)
            except torch.OutOfMemoryError:
                return torch.cat([self.blocks[1](half).tanh() for half in x.chunk(2, 1)], 1)

    fit_like_plain(lambda: Retrying([Picky(), Picky()]), MemOptStrategy(engine="torch", recompute="layer"))


@pytest.mark.parametrize("engine", ["torch", "ort"])
@pytest.mark.exhaustive_but("torch")
def test_blocks_that_share_through_a_hugging_face_cache(engine):
    from transformers import DynamicCache

    class Reading(Residual):
        def __init__(self, layer_idx):
            super().__init__(dropout=0.5)
            self.layer_idx = layer_idx

        def forward(self, x, cache):
            x = super().forward(x)
            keys, _ = cache.update(x[:, None], x[:, None], self.layer_idx)
            return keys[:, 0] + cache.layers[0].values[:, 0] if self.layer_idx else x

    class Net(Stack):
        def body(self, x):
            self.cache = DynamicCache()
            return self.blocks[1](self.blocks[0](x, self.cache), cache=self.cache)

    run = fit_like_plain(lambda: Net([Reading(0), Reading(1)]), MemOptStrategy(engine=engine, recompute="layer"))
    assert [layer.keys.size(2) for layer in run.model.net.cache.layers] == [8, 8]


@pytest.mark.parametrize("recompute", ["selective", "layer"])
@pytest.mark.parametrize("build", [gpt2, llama, bart])
def test_hugging_face_models_with_their_cache_on(build, recompute):
    fit_like_plain(build, MemOptStrategy(engine="torch", recompute=recompute))


def test_it_takes_over_from_the_models_own_checkpointing():
    def build():
        net = gpt2()
        net.gradient_checkpointing_enable()
        net.calls = []
        net.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: net.calls.append(1))
        return net

    run = fit_like_plain(build, MemOptStrategy(engine="torch", recompute="layer"))
    assert run.notices == [] and run.model.net.transformer.h[0].gradient_checkpointing
    assert len(run.model.net.calls) == 4


class Sparse(Stack):
    """A frozen embedding, a block that is called twice, and one that is not called."""

    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)

    def body(self, x):
        return self.blocks[0](self.blocks[1](self.blocks[0](x)))


@pytest.mark.parametrize("engine", ["torch", "ort"])
@pytest.mark.exhaustive_but("torch")
def test_frozen_input_with_a_reused_and_an_unused_block_under_ddp(ranks, engine):
    def check():
        strategy = MemOptStrategy(engine=engine, recompute="layer", strict=True, find_unused_parameters=True)
        return fit_like_plain(Sparse, strategy, oracle=plain(find_unused_parameters=True)).report

    assert [layer.calls for layer in ranks.run(2, check)[0].layers] == [8, 4, 0]


class Unusual(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH) if kind == "rms" else nn.LayerNorm(WIDTH) if kind == "parallel" else nn.Identity()
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.parallel = kind == "parallel"

    def forward(self, x):
        attended = F.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1))[:, 0]
        hidden = self.up(self.norm(x if self.parallel else x + attended))
        return x + attended + self.down(hidden.sigmoid() * hidden.tanh() * hidden)


def bytes_kept_by_blocks(blocks, strategy):
    """What the blocks' forward allocates and does not free: by PyTorch's own count, and among the runtime's results."""
    results, run = [], onnxruntime.InferenceSession.run

    def watched(*args):
        arrays = run(*args)
        results.extend(map(weakref.ref, arrays))
        return arrays

    class Net(Stack):
        def body(self, x):
            results.clear()
            if x.is_cuda:
                before = torch.cuda.memory_stats()["requested_bytes.all.current"]
                x = super().body(x)
                self.kept = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
                return x
            with torch.profiler.profile(profile_memory=True) as profile:
                x = super().body(x)
            self.kept = sum(event.self_cpu_memory_usage for event in profile.key_averages())
            self.kept += sum(result().nbytes for result in results if result() is not None)
            return x

    with mock.patch.object(onnxruntime.InferenceSession, "run", watched):
        return fit(lambda: Net(blocks()), strategy, tokens([(8, 32)] * 2)).model.net.kept


@pytest.mark.parametrize(
    ("engine", "kind"), [("torch", "rms"), ("torch", "parallel"), ("torch", "none"), ("ort", "rms")]
)
@pytest.mark.exhaustive_but("torch-rms", "torch-parallel", "torch-none")
def test_each_mode_keeps_less(engine, kind):
    off, selective, layer = (
        bytes_kept_by_blocks(lambda: [Unusual(kind), Unusual(kind)], MemOptStrategy(engine=engine, recompute=mode))
        for mode in ("off", "selective", "layer")
    )
    assert selective < 0.7 * off
    assert layer < off / 8
    assert layer < 2 * 2 * (8 * 32 * WIDTH * 4)  # each block's output, and copies of the random state
