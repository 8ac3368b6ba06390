"""Pinned host memory, against the allocator's own statistics."""

import gc

import lightning as L
import pytest
import torch
from torch import nn

from lightning_memopt.budget.cost.choice import cost_of
from lightning_memopt.budget.plan import Hardware, Sharding
from lightning_memopt.budget.state import ModelState, Update
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.pinning import packed
from lightning_memopt.device.tiers import PinnedMemory
from tests.support.device import IS_EMULATED
from tests.support.models import Residual, Stack, Task, tokens
from tests.support.training import fit, fit_like_plain, zero


def pinned():
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


@pytest.fixture
def pinned_before():
    torch.cuda.init()
    gc.collect()
    torch._C._host_emptyCache()
    return pinned()


def data(count):
    return torch.randint(256, (count,), dtype=torch.uint8, device="cuda")


def wide():
    return Stack([Residual(width=264) for _ in range(6)], width=264)  # each matrix is just beyond a power of two


def test_packing_wastes_little_of_a_model_that_rounding_would_nearly_double():
    width, inner = 3584, 18944  # Qwen2.5-7B
    layer = [width * width] * 2 + [width * 512] * 2 + [width * inner] * 3 + [width] * 2
    counts = [4 * each for each in [152064 * width] * 2 + layer * 28]
    blocks = packed(counts)
    assert sorted(index for _, starts in blocks for index in starts) == list(range(len(counts)))
    for total, starts in blocks:
        ends = [start + counts[index] for index, start in starts.items()]
        assert total.bit_count() == 1
        assert all(end <= start for end, start in zip(ends, [*list(starts.values())[1:], total], strict=True))
    assert sum(total for total, _ in blocks) < 1.01 * sum(counts)


@pytest.mark.cuda
def test_the_tier_stays_within_its_limit_and_gives_its_blocks_back(pinned_before):
    tier, values = PinnedMemory(torch.device("cuda", 0), 5 * MIB), data(MIB + 1)
    stored = [tier.store(values), tier.store(values)]
    assert tier.used == pinned() - pinned_before == 4 * MIB
    with pytest.raises(OSError, match="host memory"):
        tier.store(values)
    assert torch.equal(stored.pop().load(), values)
    stored.append(tier.store(data(MIB + 2)))  # in the same block
    assert torch.equal(stored[0].load(), values)
    stored.clear()
    tier.store(data(3 * MIB))  # the idle blocks make way
    assert tier.used == pinned() - pinned_before == 4 * MIB
    tier.close()
    assert tier.used == pinned() - pinned_before == 0


@pytest.mark.cuda
def test_what_is_on_its_way_counts_as_in_use_and_is_little():
    tier, before = PinnedMemory(torch.device("cuda", 0)), torch.cuda.memory_allocated()
    stored = []
    for count, expected in [*((MIB, min(index + 1, 4) * MIB) for index in range(6)), (12 * MIB, 12 * MIB)]:
        stored.append(tier.store(data(count)))
        assert torch.cuda.memory_allocated() - before == tier.in_flight == expected
    tier.flush()
    assert torch.cuda.memory_allocated() == before
    streams = {segment["stream"] for segment in torch.cuda.memory_snapshot()}
    stored[-1].prefetch()
    assert {segment["stream"] for segment in torch.cuda.memory_snapshot()} == streams
    stored.clear()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.cuda
@pytest.mark.skipif(not IS_EMULATED, reason="only the emulator can be told to refuse")
def test_a_failure_to_pin_is_no_full_gpu(monkeypatch, pinned_before):
    monkeypatch.setenv("CUDA_EMULATOR_PINNED_MIB", str(pinned_before // MIB + 1))
    with pytest.raises(OSError, match="could not pin") as raised:
        PinnedMemory(torch.device("cuda", 0)).store(data(8 * MIB))
    assert not failed_allocation(raised.value)
    [notice] = fit_like_plain(wide, zero(3, offload="all", zero_backend="torch"), tokens()[:2]).notices
    assert "pageable memory" in notice


@pytest.mark.cuda
@pytest.mark.parametrize(("stage", "offload"), [(2, "optimizer"), (3, "all")])
def test_offloads_host_memory_is_as_predicted(backends, pinned_before, stage, offload):
    def pageable():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and each.is_cpu]
        storages = [each.untyped_storage() for each in tensors if not each.is_pinned()]
        return {each.data_ptr(): each.nbytes() for each in storages}

    class Counting(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.pinned = pinned() - pinned_before
            self.held = self.pinned + sum(size for address, size in pageable().items() if address not in before)

    before, counting = pageable(), Counting()
    run = fit(wide, zero(stage, offload=offload), callbacks=[counting], accumulate_grad_batches=2)
    sizes, backend = [weight.nbytes for weight in run.model.parameters()], run.report.zero_backend
    state = ModelState(sum(sizes), sum(sizes), 4, max(sizes), sum(sizes) // 6, Update(), frozenset())
    predicted = cost_of(Sharding(stage, offload, backend), state, Hardware("cuda", "torch")).host_bytes()
    if backend == "torch":
        assert counting.pinned < 2.2 * sum(sizes) and pinned() == pinned_before
        assert counting.held < predicted < counting.held + 44 * MIB  # for the update's chunks
    else:
        assert predicted == pytest.approx(counting.held, rel=0.1)


@pytest.mark.cuda
def test_a_gradient_that_the_user_keeps_is_not_overwritten():
    class Keeping(Task):
        kept = ()

        def on_after_backward(self):
            gradient = self.net.head.weight.grad
            self.kept += ((gradient, gradient.full_tensor().clone()),)

    run = fit(lambda: Keeping(Stack()), zero(2, offload="optimizer", zero_backend="torch"))
    assert all(torch.equal(gradient.to_local().cuda(), values.flatten()) for gradient, values in run.model.kept)
