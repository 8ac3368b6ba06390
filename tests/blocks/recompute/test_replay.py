"""A replay repeats the first run, or it is found out."""

import gc
import itertools
import os
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_memopt import MemOptError
from lightning_memopt._compat.torch import attention_kernels
from lightning_memopt.blocks.parity import ParityCheck
from lightning_memopt.blocks.recompute.fingerprint import Fingerprint
from lightning_memopt.blocks.tf32 import uses_tf32
from tests.blocks.odd import Odd, odd
from tests.budget.test_controller import budget, modes, peak_with, small  # noqa: F401
from tests.support.device import DEVICE
from tests.support.models import Task, tokens
from tests.support.training import fit, fit_like_plain, on_runtime


def layer(**options):
    return on_runtime(**{"engine": "torch", "recompute": "layer", "layers": Odd} | options)


def out_of_reach(block, h):
    """Depends on a counter in the environment, which nothing rewinds."""
    os.environ["CALLS"] = str(calls := int(os.environ.get("CALLS", 0)) + 1)
    return (h + calls * (calls > int(os.environ.get("QUIET_CALLS", 0)))).sin()


@pytest.mark.parametrize("recompute", ["selective", "layer"])
def test_a_replay_that_starts_to_differ_in_a_later_step_is_an_error_that_names_the_block(recompute):
    os.environ["QUIET_CALLS"] = "8"
    fit(odd(out_of_reach), layer(recompute=recompute), tokens()[:2])
    os.environ["CALLS"] = "0"
    with pytest.raises(MemOptError, match=r'net\.blocks\.1 cannot be recomputed.*other values.*recompute="off"'):
        fit(odd(out_of_reach), layer(recompute=recompute), tokens()[:3])


@pytest.mark.usefixtures("small")
def test_under_a_budget_the_step_in_which_it_starts_runs_again():
    def drifting(block, h):
        shift = int.from_bytes(os.urandom(2)) / 1e4 * ("DRIFTS" in os.environ)
        return (h + shift).sin().sin().sin().sin()

    def prepare(model):
        model.net.blocks.extend(Odd(lambda block, h: (h + 1 + 1).sin().sin().sin().sin()) for _ in range(6))
        model.on_train_batch_end = lambda outputs, batch, index: index == 3 and os.environ.update(DRIFTS="1")

    build, batches = odd(drifting, prepare=prepare), tokens([(8, 64)] * 5)
    run = fit(build, budget(0.7 * peak_with(build, batches, layers=Odd), layers=Odd), batches)
    assert len(run.model.losses) == 5 and any("other values" in str(each.fallback) for each in run.report.layers)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("source", ["entropy", "iterator"])
def test_a_budget_plans_around_a_block_that_cannot_be_replayed(source):
    def chain(block, h):
        shift = block.counter and (next(block.counter) if source == "iterator" else int.from_bytes(os.urandom(2)) / 1e4)
        return (h + (shift or 0)).sin().sin().sin().sin()

    def prepare(model):
        model.net.blocks.extend(Odd(chain) for _ in range(4))
        for index, block in enumerate(model.net.blocks):
            block.counter = None if index else itertools.count()

    build, batches = odd(chain, prepare=prepare), tokens([(8, 64)] * 3)
    ends = [
        peak_with(odd(lambda block, h: h.sin().sin().sin().sin(), prepare=prepare), batches, layers=Odd, recompute=mode)
        for mode in ("layer", "off")
    ]
    run = fit(build, budget(sum(ends) / 2, layers=Odd), batches)
    assert modes(run)[0] == "off" != modes(run)[1] and "not recomputed, as" in run.report.layers[0].fallback
    assert run.trainer.strategy.report().predicted_peak <= run.report.memory_budget


def test_a_hook_acts_once_and_one_that_the_forward_depends_on_is_replayed(tmp_path):
    def prepare(model):
        log = (tmp_path / "log").open("w", buffering=1)
        first, second = model.net.blocks
        first.inner.register_forward_hook(lambda module, args, output: print(output.exp().shape, file=log))
        first.inner.register_forward_hook(lambda module, args, output: output.sin())
        first.stored, second.stored = {"scale": 1}, {}
        second.inner.register_forward_hook(lambda module, args, output: second.stored.update(scale=output.cos()))

    fit_like_plain(odd(lambda block, h: (h * block.stored["scale"]).tanh(), prepare=prepare), layer())
    assert len((tmp_path / "log").read_text().splitlines()) == len(tokens())


@pytest.mark.parametrize("options", [{}, pytest.param({"engine": "auto", "recompute": "off"}, marks=pytest.mark.cpu)])
def test_a_saved_buffer_that_is_overwritten_is_named_and_trains_as_in_plain_lightning(options):
    class Twice(Task):
        def loss(self, batch):
            return super().loss(batch) + super().loss(batch)

    build = odd(lambda block, h: h * block.noise.data.normal_(), Twice)
    [notice] = fit_like_plain(build, layer(**options), tokens()[:2]).notices
    assert "`noise` of block net.blocks.1 was overwritten" in notice


def test_a_logged_result_does_not_keep_every_earlier_step_alive():
    inputs = []

    def logging(block, h):
        block.logged = h.exp().sum()
        return h.tanh()

    def prepare(model):
        model.net.embed.register_forward_hook(lambda module, args, x: inputs.append(weakref.ref(x.untyped_storage())))

    run = fit(odd(logging, prepare=prepare), layer())
    gc.collect()
    assert run.model.net.blocks[0].logged.grad_fn and [each() for each in inputs[:-1]] == [None] * 3


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[..., :200]])
def test_a_fingerprint_shows_one_changed_token_or_two_swapped_ones(layout):
    values = torch.randn(8, 512, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    changed, swapped = values.clone(), values.clone()
    changed[5, 300] *= 0.5
    swapped[0, [1, 2]] = values[0, [2, 1]]
    expected = Fingerprint([layout(values)])
    verdicts = [bool(expected.differs_from(Fingerprint([layout(each)]))) for each in (values.clone(), changed, swapped)]
    assert verdicts == [False, True, True]


def test_one_tensors_huge_values_do_not_hide_anothers():
    mask, values = torch.full((4,), -1e30, device=DEVICE), torch.ones(100, device=DEVICE)
    assert Fingerprint([mask, values]).differs_from(Fingerprint([mask, values * 1.01]))


def test_noise_where_zero_should_be_is_no_difference():
    values, *noises = torch.randn(3, 2048, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    first, second = (Fingerprint([values, noise * 1e-8]) for noise in noises)
    assert not first.differs_from(second)


class WithSeed(torch.autograd.Function):
    """Saves integers that differ in each call, as FlashAttention does without dropout. Its backward needs its own."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.seed = torch.frombuffer(bytearray(os.urandom(16)), dtype=dtype).to(x.device)
        ctx.save_for_backward(x, ctx.seed)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        x, seed = ctx.saved_tensors
        return gradient * x.cos() * (seed == ctx.seed).all(), None


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(("dtype", "is_planned"), [(torch.int64, False), (torch.int32, True), (torch.uint8, False)])
def test_a_kernels_unwritten_state_is_kept_and_not_compared(dtype, is_planned):
    def prepare(model):
        model.net.blocks.extend(Odd(model.net.blocks[0].function) for _ in range(4))

    build, batches = (
        odd(lambda block, h: WithSeed.apply(h.sin().sin(), dtype).sin(), prepare=prepare),
        tokens([(8, 64)] * 3),
    )
    strategy = (
        budget(1.05 * peak_with(build, batches, layers=Odd, recompute="layer"), layers=Odd) if is_planned else layer()
    )
    run = fit_like_plain(build, strategy, batches)
    assert modes(run)[0] != "off" and "not recomputed" not in str(run.report)


def test_a_replay_tries_the_kernels_of_attention_in_the_same_order():
    order = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]

    class Preferring(Task):
        def loss(self, batch):
            with sdpa_kernel(order, set_priority=True):
                return super().loss(batch)

    def attend(block, h):
        os.environ["ORDERS"] = f"{os.environ.get('ORDERS', '')}{attention_kernels()};"
        return F.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0].sin()

    fit_like_plain(odd(attend, Preferring), layer())
    assert set(os.environ["ORDERS"].split(";")[:-1]) == {str(order)}


def as_after_atomics(x):
    """Changes the last bits of the values, otherwise in each call, and then rounds them as TF32 does."""
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
    bits = x.detach().view(torch.int32) + torch.randint(-64, 65, x.shape, generator=generator, dtype=torch.int32).to(
        x.device
    )
    return x + ((bits & -(1 << 13)).view(torch.float32) - x.detach())


@contextmanager
def allowing_tf32(where):
    backend = torch.backends.cuda.matmul if where == "products" else torch.backends.cudnn
    before, backend.allow_tf32 = backend.allow_tf32, True
    try:
        yield
    finally:
        backend.allow_tf32 = before


AFTER_ROUNDING = {
    "product": lambda h: h @ torch.eye(h.shape[-1], device=h.device),
    "convolution": lambda h: F.conv1d(h.mT, torch.eye(h.shape[-1], device=h.device)[..., None]).mT,
}
WITH_TF32 = [("products", "product", True), ("cudnn", "convolution", True), ("cudnn", "product", False)]


@pytest.mark.cuda
@pytest.mark.parametrize(("allowed", "operator", "applies"), WITH_TF32)
def test_a_replay_may_differ_by_tf32_only_where_that_applies(allowed, operator, applies):
    build = odd(lambda block, h: AFTER_ROUNDING[operator](as_after_atomics(h)).sin().sin())
    with allowing_tf32(allowed), nullcontext() if applies else pytest.raises(MemOptError, match="other values"):
        fit_like_plain(build, layer(), tokens([(8, 64)] * 4), tolerance=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(("allowed", "operator", "applies"), WITH_TF32)
def test_a_graph_may_differ_by_tf32_only_where_that_applies(allowed, operator, applies):
    block, x = Odd(lambda block, h: AFTER_ROUNDING[operator](h)).cuda(), torch.randn(4, 8, 16, device="cuda")
    with allowing_tf32(allowed):
        objection = ParityCheck(block, (x,), {}, None).objection(
            block.forward, lambda x: block(x) * 1.002, lambda: None
        )
    assert objection == (None if applies else "the result differs from eager PyTorch's")


@pytest.mark.cuda
def test_a_tipped_maximum_is_no_difference_on_a_gpu_but_other_indices_are():
    first, other = torch.randint(32, (2, 4096), generator=torch.Generator().manual_seed(0)).cuda()
    tipped = torch.cat([first[:1] + 9, first[1:]])
    assert [bool(Fingerprint([first]).differs_from(Fingerprint([each]))) for each in (tipped, other)] == [False, True]


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_replay_that_differs_leaves_no_wrong_gradient(accumulation):
    def drifting(block, h):
        is_replay = torch._C._current_autograd_node() is not None
        return (h + (is_replay and block.is_first and "DRIFTS" in os.environ)).sin().sin().sin().sin()

    def prepare(model):
        os.environ.pop("DRIFTS", None)
        model.net.blocks.extend(Odd(drifting) for _ in range(6))
        for index, block in enumerate(model.net.blocks):
            block.is_first = not index
        model.on_train_batch_end = lambda outputs, batch, index: index == 3 and os.environ.update(DRIFTS="1")

    build, batches = odd(drifting, prepare=prepare), tokens([(8, 64)] * 6)
    limit = 0.7 * peak_with(build, batches, layers=Odd)
    run = fit_like_plain(build, budget(limit, layers=Odd), batches, accumulate_grad_batches=accumulation)
    assert "other values" in run.report.layers[0].fallback


def test_a_convolution_without_a_gradient_counts_for_tf32():
    with allowing_tf32("cudnn"):
        assert uses_tf32(nn.Sequential(nn.Conv1d(1, 1, 1)), [], 0) and not uses_tf32(nn.Linear(1, 1), [], 0)
