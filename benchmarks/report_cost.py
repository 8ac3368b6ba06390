"""What `MemoryReport` adds to a step. Its cost does not grow with the model, so a short step is the worst case.

python -m benchmarks.report_cost
"""

import argparse
import statistics
import tempfile
from functools import partial

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from benchmarks.harness import LanguageModel, Variant, bare_trainer, compare, join_ranks, print_table
from benchmarks.step import MODELS, network
from lightning_memopt import MemoryReport

STEPS_PER_TURN = 25
# The third shows how far two equal runs differ.
VARIANTS = {"without": False, "with `MemoryReport`": True, "without, again": False}


class Logged(LanguageModel):
    """It logs once in each turn, since a median of turns would hide a cost that came more rarely."""

    def __init__(self, folder: str, report: bool) -> None:
        super().__init__(network("small"))
        self._folder, self._report = folder, report

    def configure_callbacks(self) -> list[L.Callback]:
        self.trainer.logger = CSVLogger(self._folder, version=int(self._report))
        self.trainer.log_every_n_steps = STEPS_PER_TURN
        return [MemoryReport()] if self._report else []


def build(folder: str, report: bool) -> tuple[Logged, str]:
    return Logged(folder, report), "auto"


def side_by_side(folder: str, turns: int, accelerator: str) -> None:
    variants = {
        name: Variant(partial(build, folder, report), MODELS["small"], steps_per_turn=STEPS_PER_TURN)
        for name, report in VARIANTS.items()
    }
    results = compare(variants, turns, accelerator)
    rows = [["", "Step (ms)", "Added", "Last loss"]]
    for name, result in results.items():
        added = 1 / result.speed_against(results["without"]) - 1
        rows.append([name, f"{1e3 * statistics.median(result.seconds):.1f}", f"{added:+.1%}", f"{result.loss:.5f}"])
    print_table(rows)


def within_its_hooks(folder: str, accelerator: str) -> None:
    """By Lightning's profiler, which resolves what is lost in the noise between processes."""
    profiler, steps = SimpleProfiler(folder, "profile"), 4 * STEPS_PER_TURN
    batches = DataLoader(list(torch.randint(1000, (steps, *MODELS["small"]))), batch_size=None)
    bare_trainer(accelerator=accelerator, devices=1, max_epochs=1, profiler=profiler).fit(Logged(folder, True), batches)
    seconds = profiler.recorded_durations
    each_step = [times for name, times in seconds.items() if "MemoryReport" in name and len(times) == steps]
    ours = sum(statistics.mean(times[STEPS_PER_TURN:]) for times in each_step)
    share = ours / statistics.median(seconds["run_training_batch"])
    [page] = seconds["[Callback]MemoryReport.on_train_end"]
    print(f"\nIts hooks take {1e6 * ours:.0f} microseconds a step ({share:.2%}), and the page {page:.1f} s at the end.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        side_by_side(folder, args.turns, args.accelerator)
        join_ranks(0, 1, 0)
        within_its_hooks(folder, args.accelerator)


if __name__ == "__main__":
    main()
