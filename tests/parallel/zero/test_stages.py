"""Both ZeRO backends learn what DDP learns, on real processes."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.device import DEVICE
from tests.support.models import WIDTH, ConvNet, Residual, Stack, Task, gpt2, images, tokens
from tests.support.training import assert_same_weights, fit, fit_like_plain, plain, zero

pytestmark = pytest.mark.usefixtures("backends")
STAGES = [1, 2, 3]


def with_dropout():
    return Stack([Residual(dropout=0.3) for _ in range(2)], tied=True)


@pytest.mark.parametrize(
    ("engine", "recompute", "stage", "offload"),
    [
        ("torch", "selective", 1, "optimizer"),
        ("torch", "layer", 2, None),
        ("torch", "off", 3, "all"),
        ("torch", "selective", 3, None),
        ("ort", "off", 1, None),
        ("ort", "selective", 2, "optimizer"),
        ("ort", "layer", 3, "all"),
        ("ort", "off", 3, "optimizer"),
        pytest.param("inductor", "layer", 1, "optimizer", marks=pytest.mark.exhaustive),
        pytest.param("inductor", "off", 2, None, marks=pytest.mark.exhaustive),
        pytest.param("inductor", "selective", 3, "all", marks=pytest.mark.exhaustive),
    ],
)
def test_options_compose(ranks, engine, recompute, stage, offload):
    def check():
        strategy = zero(stage, engine=engine, recompute=recompute, offload=offload, strict=True)
        run = fit_like_plain(with_dropout, strategy)
        assert [(layer.engine, layer.recompute) for layer in run.report.layers] == [(engine, recompute)] * 2
        assert run.notices == []

    ranks.run(2, check)


@pytest.mark.slow
@pytest.mark.exhaustive_but("torch")
@pytest.mark.engine("ort")
def test_gpt2_with_everything_on(ranks):
    def check():
        fit_like_plain(
            gpt2, zero(None, engine="auto", recompute="layer", offload="all", strict=True), validation=tokens()[:1]
        )

    ranks.run(2, check)


@pytest.mark.parametrize("stage", STAGES)
def test_one_process_starts_no_other_and_leaves_no_process_group(stage):
    run = fit_like_plain(with_dropout, zero(stage), validation=tokens()[:2])
    assert type(run.trainer.strategy.launcher).__name__ == "_ThisProcess"
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("stage", STAGES)
def test_buffers_are_synced(ranks, stage):
    def build():
        net = ConvNet()
        net.register_buffer("codebook", torch.ones(2, requires_grad=True))
        return net

    def check():
        fit_like_plain(build, zero(stage), images(5), validation=images(2), accumulate_grad_batches=2, max_epochs=2)

    ranks.run(2, check)


class Reusing(Stack):
    """A frozen embedding, a block that is called twice, a bare parameter, and a weight read outside its module."""

    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)
        self.blocks[1].up.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, input_ids, labels):
        hidden = self.blocks[0](x=self.body(self.embed(input_ids)))
        logits = F.linear(hidden * self.gain, self.head.weight, self.head.bias)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(("engine", "recompute"), [("torch", "off"), ("torch", "layer"), ("ort", "layer")])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.exhaustive_but("deepspeed-2-torch-off", "torch-3-torch-layer", "deepspeed-3-torch-layer")
def test_frozen_reused_and_external_weights(ranks, stage, engine, recompute):
    ranks.run(2, lambda: fit_like_plain(Reusing, zero(stage, engine=engine, recompute=recompute)) and None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_a_models_own_checkpointing(ranks, stage, reentrant):
    def build():
        net = gpt2()
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return net

    ranks.run(2, lambda: fit_like_plain(build, zero(stage)) and None)


class Watching(Stack):
    """Counts the blocks that still have gathered weights, by the storage itself, at the end of each direction."""

    def __init__(self, by_keyword):
        super().__init__([Residual() for _ in range(4)])
        self.by_keyword, self.alive = by_keyword, []

    def note(self, when):
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
        full = [each for each in tensors if each.shape == (2 * WIDTH + 1, WIDTH) and not each.is_meta]
        self.alive.append((when, len({each.data_ptr() for each in full if each.untyped_storage().nbytes() > 4})))

    def body(self, x):
        x.register_hook(lambda _: self.note("backward"))
        for block in self.blocks:
            x = block(x=x) if self.by_keyword else block(x)
        self.note("forward")
        return x


@pytest.mark.parametrize(
    ("engine", "recompute", "by_keyword"),
    [("torch", "off", False), ("torch", "layer", True), ("ort", "off", True), ("ort", "selective", False)],
)
@pytest.mark.exhaustive_but("deepspeed-torch-layer-True", "torch-torch-off-False")
def test_stage_3_releases_a_blocks_weights_after_each_direction(ranks, engine, recompute, by_keyword):
    class Sized(Watching):
        def note(self, when):
            super().note(when)
            prefetched = len(list(self.blocks[0].parameters())) * (DEVICE == "cuda")
            assert sum(type(weight) is nn.Parameter for weight in self.blocks.parameters()) <= prefetched, when

    def check():
        gc.freeze()  # hides all that is older from `get_objects`
        run = fit(lambda: Sized(by_keyword), zero(3, engine=engine, recompute=recompute), tokens()[:3])
        return run.model.net.alive

    for alive in ranks.run(2, check):
        assert [when for when, _ in alive[-2:]] == ["forward", "backward"]
        assert max(count for _, count in alive[-4:]) <= 1  # the block that comes next


class Copying(Task):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.copies = [copy.deepcopy(self.net), pickle.loads(pickle.dumps(self)).net]
            self.copies += [pickle.loads(pickle.dumps(self.copies[0]))]


def assert_ordinary(model, twin):
    """`twin` never met the strategy."""
    for module, other in zip(model.modules(), twin.modules(), strict=True):
        assert vars(module).keys() - {"forward"} == vars(other).keys()
        assert module.forward.__self__ is module
        assert type(module._parameters) is dict
        assert not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
    for weight in model.parameters():
        assert not vars(weight)
        assert not weight._post_accumulate_grad_hooks
        assert weight.untyped_storage().nbytes() == weight.nbytes
    torch.save(model, pickled := io.BytesIO())
    assert b"deepspeed" not in pickled.getvalue() and b"lightning_memopt" not in pickled.getvalue()


@pytest.mark.parametrize("stage", [0, *STAGES])
def test_the_model_copies_during_fit_and_is_ordinary_after(ranks, stage):
    def check():
        def build():
            return Copying(Stack(tied=True))

        expected = fit(build, plain())
        actual = fit(build, zero(stage, recompute="layer"))
        batch = tokens()[0]
        pairs = zip([actual.model.net, *actual.model.copies], [expected.model.net, *expected.model.copies], strict=True)
        for net, twin in pairs:
            assert_ordinary(net, Stack())
            assert_same_weights(net, twin)
            assert net.head.weight is net.embed.weight
            torch.testing.assert_close(net.cpu()(**batch), twin.cpu()(**batch))
        assert "forward" not in vars(actual.model.net.blocks[0])
        actual.model.net(**batch).backward()
        assert all(weight.grad is not None for weight in actual.model.net.parameters())

    ranks.run(2, check)


def test_stage_3_on_four_ranks_holds_under_a_third_of_the_state(ranks):
    class Weighing(Task):
        def on_after_backward(self):
            alive = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
            alive += [weight.grad for weight in self.parameters() if weight.grad is not None]
            storages = [tensor.untyped_storage() for tensor in alive if not tensor.is_meta]
            self.held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def held(strategy):
        gc.freeze()  # hides all that is older from `get_objects`
        return fit(lambda: Weighing(Stack([Residual(width=96) for _ in range(8)], width=96)), strategy).model.held

    for ours, theirs in ranks.run(4, lambda: (held(zero(3)), held(plain()))):
        assert theirs / 4.2 < ours < theirs / 3
