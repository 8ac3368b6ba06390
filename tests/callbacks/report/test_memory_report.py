"""MemoryReport: what it measures, logs and writes, and that it changes nothing."""

import copy
import gc
import mmap
import re
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.optim import LBFGS
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_memopt import MemOptError, MemOptStrategy, MemoryReport
from lightning_memopt.callbacks.report.timeline import Point, highest_of
from lightning_memopt.device import HOST
from lightning_memopt.device.budget import Budget
from lightning_memopt.device.footprint import Footprint, size
from tests.support.device import AMPLE, DEVICE
from tests.support.models import WIDTH, Residual, Stack, Task, adamw, attending, tokens
from tests.support.training import assert_same_training, fit, make_trainer, plain, planned, world, zero

MIB = 2**20
CPU = torch.device("cpu")
PAGE = Path("memory-report.html")
ROWS = 4 * 8  # tokens in a batch
INPUT = 4 * ROWS * WIDTH
# A Residual saves its input, the norm's mean, deviation and result, and the result of tanh.
SAVED = 4 * ROWS * (WIDTH + 2 + WIDTH + 2 * WIDTH + 1)


class Kept(MemoryReport):
    """Keeps the figures that the page rounds."""

    def _write(self, findings):
        self.findings = findings
        return super()._write(findings)

    @property
    def saved(self):
        return [block.use.saved for block in self.findings.blocks]

    @property
    def state(self):
        """Weights, gradients and optimizer state, right after the backward pass."""
        memory = next(point.memory for point in self.findings.points if point.phase == "update")
        return memory.weights, memory.gradients, memory.optimizer


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params): ...

    def column(self, name):
        return {step: metrics[name] for step, metrics in self.rows if name in metrics}

    def per_step(self, name):
        """Samples or tokens in a step, which the clock cancels out of."""
        seconds = self.column("speed/step_seconds")
        return [round(rate * seconds[step]) for step, rate in self.column(f"speed/{name}_per_second").items()]


class AtBatch(L.Callback):
    def __init__(self, index, action):
        self.index, self.action = index, action

    def on_train_batch_start(self, trainer, model, batch, index):
        if index == self.index:
            self.action()


class Logging(Task):
    def training_step(self, batch, batch_idx):
        self.log("own", 1.0)
        return super().training_step(batch, batch_idx)


class Manual(Logging):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def spike(mebibytes):
    """A tensor might get memory that is resident already."""
    if DEVICE == "cuda":
        torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")
    else:
        mmap.mmap(-1, mebibytes * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def with_dropout():
    return Stack([Residual(dropout=0.3) for _ in range(3)])


def batches(count):
    return tokens([(4, 8)] * count)


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("build", "strategy", "settings"),
    [
        (with_dropout, plain, {"accumulate_grad_batches": 2, "val_check_interval": 3, "validation": batches(1)}),
        (lambda: Manual(with_dropout()), plain, {}),
        pytest.param(
            with_dropout, partial(MemOptStrategy, recompute="layer", strict=True), {}, marks=pytest.mark.engine("ort")
        ),
    ],
    ids=["accumulating", "manual", "ort"],
)
def test_it_changes_nothing_and_leaves_nothing_behind(build, strategy, settings):
    expected = fit(build, strategy(), batches(5), **settings)
    actual = fit(build, strategy(), batches(5), callbacks=[report := Kept()], **settings)
    assert_same_training(actual, expected, tolerance=0)
    assert actual.notices == []
    assert not any("forward" in vars(module) for module in actual.model.modules())
    assert "MemoryReport" not in [thread.name for thread in threading.enumerate()]
    assert report.findings.why_no_forecast is None
    assert report.state[2] > 0  # the recorded step is one after the first update
    if strategy is not plain:
        assert actual.report.compilations == expected.report.compilations
        assert report.saved == [INPUT] * 3
        assert len(re.findall(r"ONNX Runtime \(100% of FLOPs\), recompute layer", PAGE.read_text())) == 3


def calls_of_users_code(strategy, callbacks, blocks):
    """Those of a block's forward aside. It may run out of memory."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_qualname.startswith("Watched."):
            calls[frame.f_code.co_name] += 1

    outer = sys.getprofile()
    sys.setprofile(count)
    try:
        with suppress(torch.OutOfMemoryError):
            make_trainer(strategy, callbacks=callbacks).fit(Watched(Stack(blocks())))
    finally:
        sys.setprofile(outer)
    return calls


class Watched(Task):
    def __init__(self, net):
        super().__init__(net)
        net.register_forward_pre_hook(self.hook)

    def hook(self, *_): ...

    def on_before_optimizer_step(self, optimizer): ...

    def train_dataloader(self):
        return DataLoader(batches(3), batch_size=None, collate_fn=self.collate)

    def collate(self, batch):
        return batch

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = adamw(self)
        optimizer.register_step_pre_hook(self.hook)
        return optimizer


class Failing(Residual):
    def forward(self, x):
        raise torch.OutOfMemoryError


@pytest.mark.parametrize("last", [Residual, Failing])
@pytest.mark.parametrize("strategy", [plain, partial(MemOptStrategy, engine="torch")], ids=["plain", "ours"])
def test_the_users_code_runs_as_often_as_without_it(strategy, last):
    def blocks():
        return [Residual(), last()]

    expected = calls_of_users_code(strategy(), [], blocks)
    assert {"training_step", "configure_optimizers", "collate", "hook"} <= expected.keys()
    assert calls_of_users_code(strategy(), [report := Kept()], blocks) == expected
    assert report.findings.why_no_forecast is None


def test_bytes_by_kind_and_by_block():
    run = fit(partial(Stack, tied=True), "auto", callbacks=[report := Kept()])
    weights, counters = weight_bytes(run.model), 4 * len(list(run.model.parameters())) * (DEVICE == "cpu")
    assert report.state == (weights, weights, 2 * weights + counters)
    assert report.saved == [SAVED] * 3
    assert report.findings.forecast.peak.weights == weights
    page = PAGE.read_text()
    assert size(report.findings.forecast.peak.total) in page
    assert page.count("<code>net.<wbr>blocks.") == 3


@pytest.mark.cpu
def test_weights_that_are_mapped_from_a_file_are_not_taken_out_of_other():
    Path("weights").write_bytes(bytes(64 * MIB))
    net, resident = Stack(), []
    net.mapped = nn.Parameter(torch.from_file("weights", size=16 * MIB), requires_grad=False)
    before = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda *_: resident.append(HOST.in_use()))
    fit(lambda: net, "auto", batches(1), callbacks=[before, report := Kept()])
    assert report.findings.points[0].memory.other == pytest.approx(resident[0], abs=16 * MIB)


class OwnCheckpoints(Stack):
    def body(self, x):
        first, second, third = self.blocks
        return third(checkpoint(second, checkpoint(first, x, use_reentrant=True), use_reentrant=False))


def test_a_block_that_the_model_checkpoints_saves_its_input():
    fit(OwnCheckpoints, "auto", callbacks=[report := Kept()])
    assert report.saved == [INPUT, INPUT, SAVED]
    assert [block.use.is_checkpointed for block in report.findings.blocks] == [True, True, False]


def test_selective_recompute_counts_the_products_that_it_keeps():
    fit(Stack, MemOptStrategy(engine="torch", recompute="selective"), callbacks=[report := Kept()])
    assert all(INPUT + 4 * ROWS * (2 * WIDTH + 1) <= saved < SAVED + INPUT for saved in report.saved)


def test_under_a_budget_the_page_has_the_plans_prediction():
    run = fit(Stack, MemOptStrategy(engine="torch", memory_budget=AMPLE), callbacks=[report := Kept()])
    assert report.saved == [SAVED] * 3
    assert f"of the {size(Budget.parse(AMPLE).amount)} budget" in PAGE.read_text()
    assert size(run.report.predicted_peak) in PAGE.read_text()


def test_several_passes_in_a_step_do_not_add_up():
    fit(
        lambda: Task(Stack(), lambda model: LBFGS(model.parameters(), max_iter=3)), "auto", callbacks=[report := Kept()]
    )
    assert report.saved == [SAVED] * 3


def test_the_largest_batch_is_the_one_shown():
    fit(Stack, "auto", tokens([(4, 8), (4, 8), (4, 8), (4, 16), (4, 8), (1, 8)]), callbacks=[report := Kept()])
    assert (report.findings.recorded_step, report.saved) == (3, [2 * SAVED] * 3)


def test_a_users_compilation_is_not_repeated():
    graphs = []

    def build():
        net = Stack()
        net.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
        return net

    run = fit(build, "auto", callbacks=[report := Kept()])
    assert (len(graphs), report.saved) == (1, [None] * 3)
    assert not any("forward" in vars(module) for module in run.model.modules())


def test_a_copy_made_during_a_recorded_step_is_an_ordinary_model():
    model, copies = Task(Stack()), []
    fit(lambda: model, "auto", callbacks=[MemoryReport(), AtBatch(0, lambda: copies.append(copy.deepcopy(model.net)))])
    assert all(block.forward.__self__ is block for block in copies[0].blocks)


class Spiking(Residual):
    def forward(self, x):
        if self.up.weight.grad is not None:  # from the second step on
            spike(128)
        return super().forward(x)


def test_the_timeline_places_a_spike():
    fit(lambda: Stack([Residual(), Spiking(), Residual()]), "auto", batches(2), callbacks=[report := Kept()])
    highest = highest_of(points := report.findings.points)
    assert highest.place == "the forward pass of net.blocks.1"
    assert highest.memory.activations == pytest.approx(128 * MIB, rel=0.25)
    assert [point.seconds for point in points] == sorted(point.seconds for point in points)
    backward = [point.block for point in points if point.phase == "backward"]
    assert list(dict.fromkeys(backward)) == [None, "net.blocks.2", "net.blocks.1", "net.blocks.0"]


class SpikingUpdate(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        if closure:  # and not on the probe
            spike(128)
        return loss


@pytest.mark.parametrize(
    ("build", "place", "kind"),
    [
        (lambda: Stack([Residual(), Spiking()]), "the forward pass of net.blocks.1", "activations"),
        (lambda: Task(Stack(), lambda model: SpikingUpdate(model.parameters())), "the update", "optimizer"),
    ],
    ids=["forward", "update"],
)
def test_the_table_is_the_peak_that_the_chart_marks(build, place, kind):
    fit(build, "auto", batches(2), callbacks=[MemoryReport()])
    page = PAGE.read_text()
    marked = re.search(f'aria-label="[^"]*highest in {place}: ([^"]*)\\."', page)[1]
    table = re.findall(r"(\w+)</td><td>([^<]*)</td>", page.partition('id="kinds"')[2].partition("<tfoot>")[0])
    assert {f"{name.lower()} {count}" for name, count in table if count != "0"} == set(marked.split(", "))
    assert int(re.search(rf"{kind} (\d+) MiB", marked)[1]) == pytest.approx(128, rel=0.25)
    assert "<td>Total</td><td>{}</td>".format(re.search('class="summit.*?<b>(.*?)</b>', page)[1]) in page


def test_of_a_plateau_the_peak_is_where_tensors_take_the_most():
    """Freed activations stay resident on a CPU, and the update adds a few pages."""
    backward = Point(1.0, "backward", None, Footprint(activations=500 * MIB, other=400 * MIB), 0)
    update = Point(2.0, "update", None, Footprint(other=901 * MIB), 1)
    assert highest_of([backward, update]) is backward
    assert highest_of([backward, higher := replace(update, memory=Footprint(other=950 * MIB))]) is higher


@pytest.mark.cpu
def test_state_on_a_disk_is_not_counted_as_resident():
    strategy = MemOptStrategy(engine="torch", offload="all", offload_path="scratch")
    run = fit(partial(Stack, width=512), strategy, batches(2), callbacks=[report := Kept()])
    assert sum(report.state) < weight_bytes(run.model) / 4


@pytest.mark.cpu
def test_the_peak_is_true_and_is_this_runs():
    """It is of a moment in a step that is not recorded, between a higher peak before and someone else's reset."""
    spike(400)
    resident, logger = [], Rows()
    callbacks = [
        report := Kept(),
        AtBatch(3, lambda: resident.append(HOST.in_use()) or spike(128)),
        AtBatch(4, lambda: Path("/proc/self/clear_refs").write_text("5")),
    ]
    fit(Stack, "auto", batches(6), callbacks=callbacks, logger=logger, log_every_n_steps=2)
    peaks = [2**30 * peak - resident[0] for peak in logger.column("memory/peak_gib").values()]
    assert peaks == pytest.approx([0, 128 * MIB, 128 * MIB], abs=16 * MIB)
    assert f"a higher peak, of {size(report.findings.earlier_peak)}" in PAGE.read_text()


def test_it_logs_at_lightnings_steps_also_when_resumed():
    def train(**settings):
        settings |= {"callbacks": [MemoryReport()], "accumulate_grad_batches": 2, "log_every_n_steps": 2}
        return fit(lambda: Logging(Stack()), "auto", batches(6), logger=Rows(), **settings).trainer

    (first := train()).save_checkpoint("saved.ckpt")
    assert (list(first.logger.column("own")), list(first.logger.column("memory/peak_gib"))) == ([1], [1, 2])
    assert (first.logger.per_step("samples"), first.logger.per_step("tokens")) == ([8, 8], [64, 64])

    page = PAGE.read_text()
    assert train(ckpt_path="saved.ckpt").logger.rows == []
    assert PAGE.read_text() == page

    logger = train(ckpt_path="saved.ckpt", max_epochs=2).logger
    assert list(logger.column("own")) == list(logger.column("memory/peak_gib")) == [3, 5]
    assert '<p class="muted">Step 4.' in PAGE.read_text()


def test_under_manual_optimization_a_batch_is_a_step():
    fit(lambda: Manual(Stack()), "auto", callbacks=[MemoryReport()], logger=(logger := Rows()), log_every_n_steps=2)
    assert list(logger.column("own")) == list(logger.column("memory/peak_gib")) == [1, 3]
    assert logger.per_step("samples") == [4, 4]


def on_two_ranks(build, strategy):
    """Rank 1 has the peak and no logger."""
    rank, _ = world()
    expected = fit(build, strategy(), batches(3))
    dist.all_gather_object(resident := [0, 0], HOST.in_use() // MIB)
    callbacks = [report := Kept(), AtBatch(2, lambda: rank and spike(max(resident) - resident[1] + 64))]
    logger = Rows() if rank == 0 else False
    run = fit(build, strategy(), batches(3), callbacks=callbacks, logger=logger, log_every_n_steps=3)
    assert_same_training(run, expected, tolerance=0)
    if rank:
        assert not hasattr(report, "findings")
        return None
    peaks = report.findings.peaks
    assert logger.column("memory/peak_gib") == {2: pytest.approx(peaks[1] / 2**30)}
    assert peaks[1] > peaks[0]
    assert report.findings.why_no_forecast is None
    return [count / weight_bytes(run.model) for count in report.state], report.saved, logger.per_step("samples")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "copies"),
    [
        (plain, [1, 1, 2]),
        (partial(zero, 1), [1, 1, 1]),
        (partial(zero, 2), [1, 0.5, 1]),
        (
            partial(zero, 3, deepspeed_config={"zero_optimization": {"stage3_param_persistence_threshold": 0}}),
            [0.5, 0.5, 1],
        ),
    ],
    ids=["ddp", "zero1", "zero2", "zero3"],
)
def test_on_several_ranks(ranks, strategy, copies):
    """`copies` of the model for weights, gradients and optimizer state, by the ZeRO paper's formula."""
    (measured, saved, samples), _ = ranks.run(2, on_two_ranks, Stack, strategy)
    assert measured == pytest.approx(copies, abs=0.1)  # a gradient that straddles two ranks stays whole
    assert saved == [SAVED // 2] * 3
    assert samples == [4]
    assert [path.name for path in Path().glob("**/*memory-report*")] == [PAGE.name]


@pytest.mark.slow
def test_a_tensor_parallel_group_counts_its_samples_once(ranks):
    def train():
        run = fit(attending, planned(), batches(1), callbacks=[MemoryReport()], logger=(logger := Rows()))
        assert run.notices == []
        return logger.per_step("samples")

    assert ranks.run(2, train) == [[4], [4]]


# The advice


def rectified():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())


@pytest.mark.parametrize(("block", "dropped"), [(Residual, SAVED - INPUT), (rectified, 0)])
def test_recompute_is_taken_to_spare_neither_a_blocks_input_nor_its_result(block, dropped):
    calls, report = [], MemoryReport()
    peek = AtBatch(2, lambda: calls.extend(report._watch.recorded.recording.calls))
    fit(lambda: Stack([block(), block()]), "auto", callbacks=[report, peek])
    assert [call.dropped for call in calls] == [dropped] * 2
    assert calls[0].forward < calls[1].forward < calls[1].backward < calls[0].backward


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("build", "shape", "needs_disk"),
    [
        (lambda: Stack([Residual(width=64) for _ in range(24)], width=64), (64, 256), False),
        (lambda: Stack([Residual(width=1024) for _ in range(8)], width=1024), (2, 4), DEVICE == "cpu"),
    ],
    ids=["activations", "state"],
)
def test_the_smallest_budget_that_it_names_trains_in_less(build, shape, needs_disk):
    fit(build, "auto", tokens([shape] * 2), callbacks=[before := Kept()])
    budget, folder = re.findall(r'memory_budget="(\w+)"(?:, offload_path="(\w+)")?', before.findings.advice)[-1]
    assert bool(folder) == needs_disk
    plain_peak = before.findings.peak
    del before  # Lightning has bound its `log` to the model
    gc.collect()
    strategy = MemOptStrategy(memory_budget=budget, offload_path=folder or None)
    fit(build, strategy, tokens([shape] * 2), callbacks=[after := Kept()])
    assert after.findings.peak < min(Budget.parse(budget).amount, plain_peak)


class Hoarding(Stack):
    def body(self, x):
        """Takes much outside the blocks, so that only a smaller batch helps."""
        spike(HOST.in_use() // 2 // MIB if DEVICE == "cpu" else 256)
        return super().body(x)


def test_advice_to_accumulate_says_when_that_learns_something_else():
    fit(Hoarding, "auto", batches(1), callbacks=[report := Kept()])
    for advice in report.findings.advice, replace(report.findings, forecast=None).advice:
        assert "memory_budget=" in advice
        assert re.search("accumulate_grad_batches[^.]*in-batch negatives and batch norm", advice)


# Running out of memory. No machine has an exbibyte, so these allocations really fail.

TOO_MUCH = {
    "torch": lambda *_: torch.empty(2**60, dtype=torch.uint8),
    "python": lambda *_: bytearray(2**60),
    "numpy": lambda *_: np.empty(2**60, np.uint8),
}


class Greedy(Residual):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def forward(self, x):
        if self.where == ("forward" if self.training else "evaluation"):
            TOO_MUCH["torch"]()
        x = super().forward(x)
        if self.where == "backward":
            x.register_hook(TOO_MUCH["torch"])
        return x + 1


class OuterProduct(Residual):
    def forward(self, x):
        long = x[0, :, 0].repeat(x.shape[1])
        return super().forward(x) + (long[:, None] * long[None]).tanh().sum()


def failing(build, strategy, error_type=RuntimeError, *callbacks, **settings):
    with pytest.raises(error_type) as raised:
        fit(build, strategy, callbacks=[report := Kept(), *callbacks], **settings)
    return raised.value, report


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_in_the_first_step(where):
    model = Task(Stack([Residual(), Greedy(where), Residual()]))
    error, report = failing(lambda: model, "auto")
    breakdown, advice, page = error.__notes__
    assert breakdown.startswith(f"Out of memory in the {where} pass of net.blocks.1, in step 0.")
    assert f"weights {size(weight_bytes(model))}" in breakdown
    assert (advice, page) == (report.findings.advice, f"Memory report: {PAGE.absolute()}")
    assert re.match(r'Try MemOptStrategy\(memory_budget="\d', advice)
    assert [block.predicted for block in report.findings.blocks][::2] == [SAVED] * 2  # though it may not have run
    assert "DefaultCPUAllocator" in PAGE.read_text()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("allocator", ["python", "numpy"])
def test_running_out_of_memory_later(allocator):
    error, report = failing(Stack, "auto", MemoryError, AtBatch(3, TOO_MUCH[allocator]))
    assert error.__notes__[0].startswith("Out of memory in step 3.")
    assert error.__notes__[1] == report.findings.forecast.advice
    assert "Out of memory in step 3" in PAGE.read_text()


@pytest.mark.engine("ort")
def test_onnx_runtime_running_out_of_memory():
    strategy, growing = (
        MemOptStrategy(engine="ort", recompute="off"),
        tokens([(2, 4), (2, 3000)]),
    )
    error, _ = failing(lambda: Stack([OuterProduct(), OuterProduct()]), strategy, Exception, batches=growing)
    assert "ONNXRuntimeError" in str(error)
    assert error.__notes__[0].startswith("Out of memory in the forward pass of net.blocks.0")


def test_running_out_of_memory_before_training():
    build = partial(Stack, [Greedy("evaluation")])
    error, _ = failing(build, "auto", validation=batches(1), num_sanity_val_steps=1)
    assert error.__notes__[0].startswith("Out of memory in evaluation.")
    assert "No training step began." in PAGE.read_text()


@pytest.mark.slow
def test_the_rank_that_runs_out_of_memory_writes_the_page_and_all_hear_why(ranks):
    def train():
        rank, _ = world()
        return failing(Stack, zero(3), MemoryError, AtBatch(2, lambda: rank and TOO_MUCH["python"]()))[0].__notes__

    for notes in ranks.run(2, train):
        assert notes[0].startswith("Out of memory in step 2. Rank 1 held")
    assert "Step 1 on rank 1" in PAGE.read_text()


def test_another_error_is_left_alone():
    error, _ = failing(Stack, "auto", ZeroDivisionError, AtBatch(0, lambda: 1 / 0))
    assert not hasattr(error, "__notes__")
    assert not PAGE.exists()


def test_a_run_that_is_told_to_stop_leaves_its_page():
    failing(Stack, "auto", SystemExit, AtBatch(3, sys.exit))
    assert "in a run of 3 steps" in PAGE.read_text()


# The page


class Marked(Stack):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({name: Residual() for name in ('<script src="x">', "a&b")})

    def body(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


def test_the_page_fetches_nothing_and_names_stay_text():
    fit(lambda: type("<img>", (Task,), {})(Marked()), "auto", batches(1), callbacks=[MemoryReport()])
    page = PAGE.read_text()
    assert not re.search(r'<(script|img|link|iframe)|url\(|@import|(href|src)="|https?:', page)
    assert all(text in page for text in ("&lt;script src=&quot;x&quot;&gt;", "a&amp;b", "<h1>&lt;img&gt;</h1>"))


def test_where_the_page_goes(tmp_path):
    (tmp_path / "file").touch()
    paths = [None, tmp_path / "new folder", "pages/é.HTML", "memory://runs", tmp_path / "file" / "page.html"]
    logger = L.pytorch.loggers.CSVLogger("logs")
    run = fit(Stack, "auto", batches(1), callbacks=[MemoryReport(path) for path in paths], logger=logger)
    assert all(Path(path).is_file() for path in (logger.log_dir / PAGE, "new folder" / PAGE, "pages/é.HTML"))
    assert fsspec.filesystem("memory").cat_file("runs/memory-report.html").startswith(b"<!doctype html>")
    [notice] = run.notices
    assert "could not write" in notice
    with pytest.raises(MemOptError, match="path=3"):
        MemoryReport(3)


@pytest.mark.cuda
def test_on_cuda():
    allocate = AtBatch(3, lambda: torch.empty(2**50, dtype=torch.uint8, device="cuda"))
    error, report = failing(Stack, "auto", torch.OutOfMemoryError, allocate, accelerator="cuda")
    assert error.__notes__[0].startswith("Out of memory in step 3.")
    assert report.saved == [SAVED] * 3
