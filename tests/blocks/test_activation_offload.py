"""Activations that wait in the tier below the device come back as they were."""

import errno
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_memopt import MemOptError
from lightning_memopt.blocks import activation_offload as offload_module
from lightning_memopt.blocks.activation_offload import ActivationOffload
from lightning_memopt.device import device_of, tiers
from lightning_memopt.device.mounts import is_in_memory
from lightning_memopt.device.watch import MemoryWatch
from tests.budget.test_controller import LONG, budget, on_ranks, peak_with, small  # noqa: F401
from tests.support.device import DEVICE
from tests.support.models import Residual, Stack, gpt2, tokens
from tests.support.training import fit, fit_like_plain

ON_DISK = {"offload_path": "disk", "zero_stage": 0}


@pytest.fixture
def offload(tmp_path):
    device = torch.empty(0, device=DEVICE).device
    offload = ActivationOffload(device_of(device).tier_below(tmp_path), MemoryWatch(device, 1 << 60, list), print)
    offload.planned = 1 << 60
    return offload


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(offload_module, "SMALLEST", 1)


def chain(x, seen=None):
    for _ in range(4):
        x = x.tanh()
        if seen is not None:
            seen.append(weakref.ref(x.untyped_storage()))
        x = x.mT[1:].sin().sum() + x * x[:, :1] + x.half().cos()
    return x.sum()


def test_views_and_second_derivatives_are_exact_and_the_memory_is_freed(offload, tmp_path):
    x, seen = torch.randn(200, 200, device=DEVICE, requires_grad=True), []

    def derivatives(loss):
        [first] = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum() + loss, x)

    with offload.saving():
        loss = chain(x, seen)
    offload._tier.flush()
    assert [each() for each in seen[:-1]] == [None] * 3
    torch.testing.assert_close(derivatives(loss), derivatives(chain(x)), rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == []


def test_a_graph_that_is_kept_outlives_later_steps(offload):
    inputs = [torch.randn(200, 200, device=DEVICE, requires_grad=True) for _ in range(3)]
    losses = []
    for x in inputs:
        with offload.saving():
            losses.append(chain(x))
    for x, loss in zip(inputs, losses, strict=True):
        assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in (loss, chain(x))))
    assert offload.away == 0 < offload.most_away


def test_an_overwritten_activation_is_still_an_error(offload):
    with offload.saving():
        loss = chain(torch.randn(200, 200, device=DEVICE, requires_grad=True).exp().add_(1))
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("small", "any_size")
@pytest.mark.parametrize(("engine", "recompute"), [("torch", "off"), ("torch", "layer"), ("ort", "off")])
@pytest.mark.exhaustive_but("torch-off", "torch-layer")
def test_a_budget_offloads_and_learns_the_same(engine, recompute):
    def build():
        return Stack([Residual(0.3) for _ in range(8)])

    options, batches = ON_DISK | {"engine": engine, "recompute": recompute}, tokens([(4, 256)] * 2)
    limit = 0.8 * peak_with(build, batches, engine=engine, recompute=recompute)
    run = fit_like_plain(build, budget(limit, **options), batches)
    assert run.report.offloaded_activations and run.notices == []


def test_under_sharded_weights(ranks):
    def check():
        offload_module.SMALLEST, usual = 1, offload_module.SMALLEST
        options, batches = {"zero_stage": 3, "recompute": "off"}, tokens([(16, 64)] * 2)
        try:
            limit = 0.7 * peak_with(gpt2, batches, **options)
            return fit_like_plain(gpt2, budget(limit, offload_path="disk", **options), batches).report
        finally:
            offload_module.SMALLEST = usual

    assert all(report.offloaded_activations and not report.offload for report in ranks.run(2, on_ranks, check))


@pytest.mark.cpu
@pytest.mark.usefixtures("small", "any_size")
def test_a_full_disk_loses_nothing_and_recompute_takes_over(monkeypatch):
    def build():
        return Stack([Residual(0.3) for _ in range(8)])

    usual, room = tiers._StepFile.append, iter(range(5))

    def append(file, data):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return usual(file, data)

    monkeypatch.setattr(tiers._StepFile, "append", append)
    run = fit_like_plain(build, budget(0.7 * peak_with(build, tokens(LONG)), **ON_DISK), tokens(LONG))
    [notice] = run.notices
    assert "No space left" in notice and {layer.recompute for layer in run.report.layers} != {"off"}


@pytest.mark.cpu
def test_a_folder_that_cannot_serve_is_named():
    Path("disk").write_text("a file")
    with pytest.raises(MemOptError, match="`offload_path` must be a folder that can be written"):
        fit(nn.Identity, budget("20GiB", **ON_DISK))
    assert is_in_memory(Path("/dev/shm"))
