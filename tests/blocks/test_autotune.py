"""`engine="auto"` compiles only what a run can repay, keeps the faster engine, and changes nothing that is learned."""

import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from lightning_memopt import MemOptStrategy
from lightning_memopt.blocks import autotune
from lightning_memopt.blocks.parity import ParityCheck
from lightning_memopt.engine.runtime import Runtime
from tests.support.models import ConvNet, Residual, Stack, gpt2, images, tokens
from tests.support.training import fit, fit_like_plain, world

pytestmark = pytest.mark.cpu

BATCHES = tokens([(4, 8), (4, 9), (4, 8), (4, 7), (4, 8)])


@contextmanager
def machine_where(faster, compile_seconds=0.0, least_seconds=0.0):
    """The timed passes really run. Those on the slower engine are charged a second more."""
    seconds, calls = ParityCheck.seconds, []

    def charged(trial, forward):
        before = len(calls)
        return seconds(trial, forward) + ((len(calls) > before) != (faster == "ort"))

    def counted(*arguments, run=Runtime.run):
        calls.append(None)
        return run(*arguments)

    with (
        mock.patch.object(ParityCheck, "seconds", charged),
        mock.patch.object(Runtime, "run", counted),
        mock.patch.multiple(autotune, COMPILE_SECONDS=compile_seconds, LEAST_SECONDS=least_seconds),
    ):
        yield


def auto(**options):
    return MemOptStrategy(cache_dir="cache", **options)


def engines(run):
    return {layer.engine for layer in run.report.layers}


def test_a_short_run_compiles_nothing():
    with machine_where(faster="ort", compile_seconds=autotune.COMPILE_SECONDS):
        run = fit_like_plain(Stack, auto(recompute="off"), BATCHES)
    assert run.report.compilations == 0 and "too short" in run.report.layers[0].fallback and run.notices == []


@pytest.mark.parametrize(
    ("build", "batches", "options"),
    [
        (gpt2, BATCHES, {"recompute": "layer"}),
        (Stack, BATCHES, {"recompute": "selective"}),
        (Stack, BATCHES, {"memory_budget": "20GiB"}),
    ],
)
@pytest.mark.exhaustive_but("Stack-batches1-options1", "Stack-batches2-options2")
def test_the_runtime_takes_over_where_it_is_faster(build, batches, options):
    with machine_where(faster="ort"):
        run = fit_like_plain(build, auto(**options), batches, validation=batches[:1], tolerance=1e-4)
    assert engines(run) == {"ort"} and run.notices == []


@pytest.mark.parametrize(
    ("build", "batches", "least_seconds", "reason"),
    [(ConvNet, images() * 2, 0, "convolutions"), (Stack, BATCHES, 60, "too small")],
)
def test_a_block_that_cannot_gain_is_not_compiled(build, batches, least_seconds, reason):
    with machine_where(faster="ort", least_seconds=least_seconds):
        run = fit(build, auto(recompute="off"), batches)
    assert run.report.compilations == 0 and reason in run.report.layers[-1].fallback


@pytest.mark.parametrize(
    ("later", "compilations"), [([(3, 8), (5, 8), (2, 8)], 1), ([(4, 9), (4, 8), (3, 11), (4, 12)], 2)]
)
@pytest.mark.exhaustive
def test_only_the_batch_size_is_symbolic_until_another_size_changes(later, compilations):
    with machine_where(faster="ort"):
        run = fit_like_plain(gpt2, auto(recompute="layer"), tokens([(4, 8)] * 4 + later), tolerance=1e-4)
    assert engines(run) == {"ort"} and run.report.compilations == compilations


def test_a_block_whose_inner_tensor_leaves_it_is_refused_before_it_is_compiled():
    class Keeping(Residual):
        def forward(self, x):
            self.kept = x.tanh()
            return super().forward(self.kept)

    with machine_where(faster="ort"):
        run = fit_like_plain(lambda: Stack([Keeping(), Keeping()]), auto(recompute="off"), BATCHES)
    assert run.report.compilations == 0 and "from its middle" in run.report.layers[0].fallback


def test_a_slower_runtime_is_dropped_and_the_next_run_knows():
    with machine_where(faster="torch"):
        first, second = (fit_like_plain(Stack, auto(recompute="off"), BATCHES) for _ in range(2))
    assert (first.report.compilations, second.report.compilations) == (1, 0)
    for run in (first, second):
        assert engines(run) == {"torch"} and "x the speed" in run.report.layers[-1].fallback


def test_a_run_of_unknown_length_compiles_once_it_has_lasted_long_enough():
    class Slow(Residual):
        def forward(self, x):
            if not torch.compiler.is_compiling():
                time.sleep(0.02)
            return super().forward(x)

    def run(stop_after):
        stopping = EarlyStopping("none", strict=False)
        stopping.on_train_epoch_end = lambda trainer, _: setattr(
            trainer, "should_stop", trainer.global_step >= stop_after
        )
        with machine_where(faster="ort", compile_seconds=0.1):
            return fit(lambda: Stack([Slow()]), auto(recompute="off"), BATCHES, max_epochs=1000, callbacks=[stopping])

    assert engines(run(stop_after=5)) == {"torch"} and engines(run(stop_after=20)) == {"ort"}


def test_a_deterministic_run_reads_no_clock():
    try:
        with machine_where(faster="ort"):
            run = fit(Stack, auto(), BATCHES, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert run.report.compilations == 0 and "deterministic" in run.report.layers[0].fallback


def test_a_block_that_cannot_be_captured_stays_eager():
    class Breaking(Residual):
        def forward(self, x):
            return super().forward(x) if x.sum().item() else x

    with machine_where(faster="ort"):
        run = fit_like_plain(lambda: Stack([Breaking(), Residual()]), auto(recompute="off"), BATCHES)
    assert [layer.engine for layer in run.report.layers] == ["torch", "ort"] and run.report.layers[0].fallback


@pytest.mark.parametrize(("faster", "expected"), [(("ort", "torch"), "torch"), (("ort", "ort"), "ort")])
@pytest.mark.exhaustive
def test_ranks_agree(ranks, faster, expected):
    def train():
        with machine_where(faster[world()[0]]):
            return engines(fit_like_plain(Stack, auto(recompute="layer", zero_stage=3, zero_backend="torch"), BATCHES))

    assert ranks.run(2, train) == [{expected}] * 2
