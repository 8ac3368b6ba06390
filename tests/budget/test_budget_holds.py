"""The true peak of a process of its own, against its budget. Nothing is patched."""

import re
import resource
import time
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch import nn

from lightning_memopt import MemOptStrategy
from lightning_memopt.device import heap
from lightning_memopt.errors import PlanningError
from tests.support.models import Residual, Stack, Task, tokens
from tests.support.ranks import RankPool
from tests.support.training import fit

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

MIB = 1 << 20


def status(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def in_new_process(function, *args, **kwargs):
    with closing(RankPool()) as pool:
        return pool.run(1, function, *args, **kwargs)[0]


def train(build, batches, room=None, budget=None, settings=dict, **options):
    """Takes a budget, or the `room` above what the process holds now. With neither it is plain Lightning."""
    budget = budget or (room and status("VmRSS") + room * MIB)
    strategy = MemOptStrategy(memory_budget=budget, **options) if budget else "auto"
    try:
        run = fit(build, strategy, batches, **settings())
    except PlanningError as error:
        assert budget == MIB, error
        return {"smallest": MIB * int(re.search(r'fits is memory_budget="(\d+)MiB', str(error))[1])}
    outcome = {"peak": status("VmHWM"), "budget": budget, "losses": run.model.losses + run.model.validation_losses}
    return outcome | ({"report": run.report, "notices": run.notices} if budget else {})


_plain_runs = {}


def assert_holds(build, batches, key=None, **options):
    """Returns the report of a run that stays within a budget that plain Lightning passes, with the same losses.

    Calls with the same `key` share the run of plain Lightning.
    """
    if key not in _plain_runs or key is None:
        _plain_runs[key] = in_new_process(train, build, batches, settings=options.get("settings", dict))
    expected = _plain_runs[key]
    outcome = in_new_process(train, build, batches, **options)
    assert outcome["peak"] <= outcome["budget"] < expected["peak"], outcome["report"]
    assert outcome["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert outcome["notices"] == []
    return outcome["report"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 16, batch_first=True)

    def forward(self, x):
        return x + self.lstm(x)[0]


class Opaque(Task):
    def loss(self, batch):
        loss = super().loss(batch)
        assert loss.item() != 1, "a guessed value"
        return loss


class Deepening(Residual):
    """Does far more for real values than for the guessed ones of a trace."""

    def forward(self, x):
        for _ in range(1 if x.abs().max().item() == 1 else 20):
            x = x.sin()
        return super().forward(x)


def deep(block=Residual, count=12):
    return Stack([block() for _ in range(count)])


@pytest.mark.parametrize(
    "build", [partial(deep, Recurrent, 3), lambda: Opaque(deep())], ids=["an LSTM", "a step that cannot be traced"]
)
@pytest.mark.exhaustive
def test_the_smallest_budget_that_is_named_holds(build):
    batches = tokens([(256, 256), (100, 200), (250, 256)])
    smallest = in_new_process(train, build, batches, budget=MIB)["smallest"]
    assert_holds(build, batches, budget=smallest, settings=lambda: {"validation": batches[:1]})


@pytest.mark.parametrize("options", [{}, {"offload_path": "disk", "zero_stage": 0}], ids=["recompute", "offload"])
@pytest.mark.exhaustive_but("offload")
def test_what_the_plan_did_not_see_is_caught_while_the_step_runs(options):
    report = assert_holds(
        partial(deep, Deepening), tokens([(128, 256)] * 2), key="deepening", room=400, engine="torch", **options
    )
    if options:
        assert report.offloaded_activations > 200 * MIB
    else:
        assert {layer.recompute for layer in report.layers} >= {"layer"}


@pytest.mark.exhaustive
def test_a_copy_that_a_callback_keeps_tightens_the_plan():
    class Keeping(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                self.kept = torch.ones(40 * MIB)

    options = {"room": 440, "engine": "torch", "settings": lambda: {"callbacks": [Keeping()]}}
    assert_holds(partial(deep, count=16), tokens([(128, 256)] * 3), **options)


@pytest.mark.exhaustive
def test_a_validation_that_logs_accuracy():
    class Accurate(Task):
        def validation_step(self, batch, batch_idx):
            logits = self.net.head(self.net.body(self.net.embed(batch["input_ids"])))
            loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
            self.validation_losses += [loss.item(), (logits.argmax(-1) == batch["labels"]).float().mean().item()]

    def build():
        net = Stack()
        net.head = nn.Linear(16, 30000)
        return Accurate(net)

    assert_holds(build, tokens()[:1], room=250, settings=lambda: {"validation": tokens([(8, 256)])})


class Littering(Task):
    """Leaves 150 MiB of freed memory on the heap, just before a head of 192 MiB."""

    def __init__(self):
        super().__init__(nn.Embedding(64, 512))
        self.head = nn.Linear(512, 96 * 1024, bias=False)

    def loss(self, batch):
        self.pins = [torch.ones(25 * 1024) for _ in range(1536)][63::64]
        return F.cross_entropy(self.head(self.net(batch["input_ids"])).flatten(0, 1), batch["labels"].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_freed_memory_is_returned_before_huge_pages_fill():
    outcome = in_new_process(train, Littering, tokens([(2, 100)] * 2), room=680, engine="torch")
    assert outcome["peak"] <= outcome["budget"] and outcome["report"].chunked_loss, outcome["report"]


def test_resuming_does_not_hold_the_weights_twice():
    def build():
        net = Stack()
        net.frozen = nn.ParameterList(nn.Parameter(torch.ones(2 * MIB), requires_grad=False) for _ in range(40))
        return net

    in_new_process(lambda: fit(build, "auto").trainer.save_checkpoint("saved.ckpt"))
    assert_holds(build, tokens(), room=520, settings=lambda: {"ckpt_path": "saved.ckpt", "max_epochs": 2})


def test_passing_the_budget_is_said_with_the_code_that_did_it():
    class Greedy(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                held = [torch.ones(100 * MIB)]
                time.sleep(0.1)
                held.clear()

    outcome = in_new_process(
        train, Stack, tokens(), room=250, engine="torch", settings=lambda: {"callbacks": [Greedy()]}
    )
    [notice] = outcome["notices"]
    assert "between two steps" in notice and "`Greedy.on_train_batch_end` (" in notice
    assert notice in str(outcome["report"]) and outcome["report"].measured_peak > outcome["budget"]


def test_a_limit_of_the_kernel_below_the_budget_is_survived():
    class Limiting(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                heap.trim()
                resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 330 * MIB, resource.RLIM_INFINITY))

    build, batches = partial(deep, count=16), tokens([(4, 8), (256, 256), (256, 256)])
    expected = in_new_process(train, build, batches)
    outcome = in_new_process(
        train, build, batches, room=4000, engine="torch", settings=lambda: {"callbacks": [Limiting()]}
    )
    assert outcome["report"].retried_steps and outcome["losses"] == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.ranks
def test_on_two_ranks_that_shard_the_state_and_save_one_file():
    def build():
        return Stack([Residual(width=1024) for _ in range(5)], width=1024)

    def settings():
        return {"callbacks": [ModelCheckpoint("saved")], "enable_checkpointing": True}

    def on_new_ranks(budget):
        with closing(RankPool()) as pool:
            return pool.run(2, train, build, tokens()[:2], budget=budget, settings=settings)

    for outcome in on_new_ranks(on_new_ranks(MIB)[0]["smallest"]):
        assert outcome["peak"] <= outcome["budget"] and outcome["report"].zero_stage


class Streaming(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, Path(path).name)


@pytest.mark.parametrize("how", ["file", "plugin", "bucket"])
@pytest.mark.exhaustive
def test_with_a_save_that_is_written_beside_the_steps(how, request):
    folder = request.getfixturevalue("bucket") if how == "bucket" else "saved"

    def build():
        return Stack([Residual(width=1024) for _ in range(5)], width=1024)

    def settings():
        plugin = AsyncCheckpointIO(Streaming() if how == "plugin" else None)
        saving = ModelCheckpoint(folder, every_n_train_steps=3)
        return {"callbacks": [saving], "enable_checkpointing": True, "plugins": [plugin]}

    run = partial(in_new_process, train, build, tokens([(16, 32)] * 5), settings=settings, engine="torch")
    outcome = run(budget=run(budget=MIB)["smallest"])
    assert outcome["peak"] <= outcome["budget"] and outcome["notices"] == []


def test_later_steps_reuse_their_pages_and_the_run_gives_them_back():
    class Counting(L.Callback):
        faults = ()

        def on_train_batch_end(self, *_):
            self.faults = (*self.faults, resource.getrusage(resource.RUSAGE_SELF).ru_minflt)

    def run():
        faults = []
        for strategy in ("auto", MemOptStrategy(engine="torch", recompute="off")):
            fit(partial(deep, count=1), strategy, tokens([(600, 256)] * 7), callbacks=[counting := Counting()])
            faults.append(min(after - before for before, after in pairwise(counting.faults)))
        before = status("VmRSS")
        torch.ones(100 * MIB)
        return faults, status("VmRSS") - before

    (plain, ours), kept = in_new_process(run)
    assert ours < plain / 4 and kept < 64 * MIB
