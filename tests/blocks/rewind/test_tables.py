"""What a block writes is written once, whatever its size, and a constant is not held twice."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

from lightning_memopt import MemOptStrategy
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy
from lightning_memopt.blocks.recompute.wrapper import Recompute
from lightning_memopt.blocks.rewind import snapshot as snapshot_module
from lightning_memopt.blocks.rewind.copies import ArrayCopy, Checksum, TensorCopy
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.errors import RecomputeError
from tests.support.device import DEVICE, IS_EMULATED
from tests.support.models import WIDTH, Residual, Stack, Task
from tests.support.training import fit, plain

KINDS = ["buffer", "tensor", "array"]
LENGTH = 1 << 18


@pytest.fixture(params=["copied", "summed"])
def tier(request, monkeypatch):
    if request.param == "summed":  # as a table of many MiB is
        monkeypatch.setattr(snapshot_module, "_ON_SUSPICION", 0)
    return request.param


def table_of(kind):
    return np.zeros(LENGTH, np.float32) if kind == "array" else torch.zeros(LENGTH, device=DEVICE)


class WithTable(Residual):
    def __init__(self, kind, table=None, *, writes=False, reads=True):
        super().__init__()
        table = table_of(kind) if table is None else table
        self.register_buffer("table", table) if kind == "buffer" else setattr(self, "table", table)
        self.writes, self.reads = writes, reads

    def forward(self, x):
        values = self.table if isinstance(self.table, np.ndarray) else self.table.data
        if self.writes:
            values[-WIDTH::2] += 1
        return super().forward(x + torch.as_tensor(values[-WIDTH:], device=x.device) if self.reads else x)


class Beginning(Task):
    def __init__(self, blocks, step):
        super().__init__(Stack(blocks))
        self.step = step

    def on_train_batch_start(self, batch, batch_idx):
        self.net.blocks[-1].writes = batch_idx >= self.step


def assert_like_plain(build, **options):
    strategy = MemOptStrategy(engine="torch", recompute="layer", **options)
    actual, expected = (fit(build, each).model for each in (strategy, plain()))
    assert actual.losses == pytest.approx(expected.losses)
    assert actual.net.blocks[-1].table.sum() == expected.net.blocks[-1].table.sum() > 0


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_table_is_written_once(tier, kind, step):
    # A GPU tells too late of a first write that there is no copy for. Only a forward that reads it would need one.
    reads = not (DEVICE == "cuda" and tier == "summed" and kind != "array" and step)
    assert_like_plain(lambda: Beginning([Residual(), WithTable(kind, reads=reads)], step))


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_replays_with_what_it_read_before_another_wrote(kind):
    def build():
        table = table_of(kind)
        return Beginning([WithTable(kind, table), WithTable(kind, table)], 2)

    assert_like_plain(build)


@pytest.mark.parametrize("kind", KINDS)
def test_recompute_within_recompute_in_two_backward_passes(kind):
    def recomputed(module):
        wrapper, forward = Recompute("block", module, is_required=True), module.forward
        module.forward = lambda x: wrapper(BlockCall.run, BlockCall(forward, (x,), {}), BlockPolicy("layer"))
        return wrapper

    def run(wrap):
        torch.manual_seed(0)
        table = table_of(kind)
        outer, reader = nn.Sequential(WithTable(kind, table), Residual()), WithTable(kind, table)
        model, wrappers = nn.Sequential(outer, reader).to(DEVICE), list(map(wrap, (*outer, outer, reader)))
        for step in range(4):
            outer[0].writes = step >= 2
            loss = model(torch.ones(2, WIDTH, device=DEVICE)).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
        assert all(each.has_dropped for each in wrappers if each)
        return table, [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(run(recomputed), run(lambda module: None))


def copies():
    found = (each for each in gc.get_objects() if type(each) in (TensorCopy, ArrayCopy))
    return sum(each.original.nbytes >= 4 * LENGTH for each in found)


def test_a_constant_table_has_no_copy_by_the_backward_pass(tier):
    class Counting(Task):
        held = 0

        def on_before_backward(self, loss):
            self.held += copies()

    run = fit(
        lambda: Counting(Stack([WithTable(kind) for kind in KINDS])), MemOptStrategy(engine="torch", recompute="layer")
    )
    assert run.model.held <= 2 * 4 * (DEVICE == "cuda" and not IS_EMULATED)  # a real one may not have answered yet


@pytest.mark.cuda
def test_no_block_waits_for_the_gpu(tier):
    class Strict(Task):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx > 2 else "default")
            try:
                return self.loss(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    blocks = [WithTable("buffer"), WithTable("tensor", writes=True)]
    fit(lambda: Strict(Stack(blocks)), MemOptStrategy(recompute="layer"))


@pytest.mark.parametrize("kind", ["tensor", "array"])
def test_a_snapshot_of_a_step_copies_a_large_table_only_once_it_is_known_to_be_written(monkeypatch, kind):
    monkeypatch.setattr(snapshot_module, "_ON_SUSPICION", 0)
    model, x = nn.Sequential(WithTable(kind, writes=True)).to(DEVICE), torch.ones(WIDTH, device=DEVICE)
    step, call = Snapshot(model, (), {}), Snapshot(model[0], (x,), {}, is_checked=True)
    assert not copies()
    model(x)
    call.forget_constants(may_wait=True)
    with pytest.raises(RecomputeError, match=r"`WithTable\.table` was written"):
        step.restore()
    step, before = Snapshot(model, (), {}), model[0].table.sum()
    model(x)
    step.restore()
    assert model[0].table.sum() == before


def test_a_first_run_that_is_only_a_trial_leaves_an_array_as_it_was(tier):
    block = WithTable("array", writes=True)
    with Snapshot(block, (), {}).rewound():
        block(torch.ones(WIDTH))
    assert not block.table.any()


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array,
        lambda array: array[3:-1],
        lambda array: array[::3],
        lambda array: array.astype(object),
        lambda array: torch.from_numpy(array).to(DEVICE)[3:],
        lambda array: torch.from_numpy(array[1:]),
    ],
)
@pytest.mark.parametrize("places", [(0, 1), (500, 504), (5000, 5000 + 4 * 1021), (-2, -1)])
def test_a_checksum_shows_two_values_that_change_places(view, places):
    values = view(np.arange(30011, dtype=np.int16))
    checksum = Checksum(values)
    assert not checksum.differs()
    values[list(places)] = values[list(places[::-1])]
    assert checksum.differs()
