"""Whether `memory_budget` holds on twelve kinds of model, at four budgets each. Nothing is timed.

python -m benchmarks.budget
python -m benchmarks.budget --families U-Net Chat --ranks 2
python -m benchmarks.budget --accelerator cuda  # on the emulator each run has a card of its budget's size
"""

import argparse
import logging
import multiprocessing
import os
import random
import re
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, Dataset

from benchmarks.families import FAMILIES
from benchmarks.harness import MIB, bare_trainer, free_port, join_ranks, memory, print_table
from lightning_memopt import MemOptError, MemOptStrategy

SHARES = (0, 0.25, 0.55, 1)  # of the way from the smallest budget to plain Lightning's peak


class Batches(Dataset):
    """Makes each batch when it is asked for. The largest comes a third of the way in, unless it is to come first."""

    def __init__(self, family: str, count: int, seed: int, largest_at: int) -> None:
        self._family, self._seed = FAMILIES[family], seed
        sizes = random.Random(seed)
        self._sizes = [(sizes.uniform(0.5, 1), sizes.uniform(0.5, 1)) for _ in range(count)]
        self._sizes[largest_at] = (1, 1)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Any:
        rows, share = self._sizes[index]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1000 * self._seed + index)
            return self._family.batch(round(rows * self._family.rows), share)


@dataclass
class Outcome:
    peak: int = 0  # MiB, from the start of the process
    moves: Any = None  # of all weights and buffers
    report: Any = None
    refusal: str | None = None
    failed_allocations: int = 0


def train(family: str, budget: int | None, steps: int, ranks: int, accelerator: str, port: int, rank: int) -> Outcome:
    """A budget of 1 MiB asks for the smallest, with the largest batch."""
    if budget and budget > 1:
        os.environ["CUDA_EMULATOR_MIB"] = str(budget)
    join_ranks(rank, ranks, port)
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model = FAMILIES[family]().train()
    start = torch.cat(
        [tensor.flatten().float() for tensor in model.state_dict().values() if tensor.is_floating_point()]
    )
    settings = {"find_unused_parameters": True} if ranks > 1 and family == "GAN" else {}
    plain = DDPStrategy(**settings) if ranks > 1 else "auto"
    strategy = MemOptStrategy(memory_budget=f"{budget}MiB", **settings) if budget else plain
    data = Batches(family, steps, rank, 0 if budget == 1 else steps // 3), Batches(family, 2, 100 + rank, 0)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        options = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(folder)], "val_check_interval": 0.5}
        trainer = bare_trainer(strategy=strategy, accelerator=accelerator, devices=ranks, max_epochs=1, **options)
        try:
            trainer.fit(model, *(DataLoader(each, batch_size=None) for each in data))
        except MemOptError as error:
            return Outcome(refusal=str(error))
    peak, failures = memory("VmHWM"), 0
    if (
        accelerator == "cuda"
    ):  # a budget resets the allocator's peak as it measures, and its report has what came before
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
        peak, failures = (
            max(peak, strategy.report().measured_peak if budget else 0),
            torch.cuda.memory_stats()["num_ooms"],
        )
    end = torch.cat([tensor.flatten().float() for tensor in model.state_dict().values() if tensor.is_floating_point()])
    return Outcome(-(-peak // MIB), (end - start).numpy(), strategy.report() if budget else None, None, failures)


def in_new_processes(family: str, budget: int | None, steps: int, ranks: int, accelerator: str) -> Outcome:
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(partial(train, family, budget, steps, ranks, accelerator, free_port()), range(ranks))
        return max(outcomes, key=lambda outcome: outcome.peak)


def row(family: str, steps: int, ranks: int, accelerator: str, shares: list[float], verbose: bool) -> list[str]:
    run = partial(in_new_processes, family, steps=steps, ranks=ranks, accelerator=accelerator)
    plain, refusal = run(None), run(1).refusal
    smallest = int(re.findall(r'fits is memory_budget="(\d+)MiB', str(refusal))[0])
    cells, differences, details = [], [0.0], [f"{family}: plain {plain.peak}. {refusal}"]
    for budget in (round(smallest + share * max(plain.peak - smallest, 0)) for share in shares):
        outcome = run(budget)
        cells.append(
            f"{outcome.peak:,} of {budget:,}"
            + " (over)" * (outcome.peak > budget)
            + " (refused)" * bool(outcome.refusal)
            + " (an allocation failed)" * bool(outcome.failed_allocations)
        )
        if report := outcome.report:
            differences.append(
                float(torch.dist(*map(torch.tensor, (outcome.moves, plain.moves))) / torch.tensor(plain.moves).norm())
            )
            modes = Counter(f"{layer.engine} {layer.recompute}" for layer in report.layers)
            details.append(
                f"{cells[-1]}: predicted {report.predicted_peak // MIB}, {dict(modes)} {differences[-1]:.0e}"
            )
            details += [*report.budget_notes, *report.budget_excesses]
        else:
            details.append(f"{cells[-1]}: {outcome.refusal}")
    if verbose:
        print(*details, sep="\n  ", flush=True)
    return [family, f"{plain.peak:,}", *cells, f"{max(differences):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shares", type=float, nargs="+", default=list(SHARES))
    parser.add_argument("--verbose", action="store_true", help="print each refusal and plan")
    arguments = parser.parse_args()
    one = partial(row, **{name: value for name, value in vars(arguments).items() if name != "families"})
    with ThreadPoolExecutor(max(1, multiprocessing.cpu_count() // arguments.ranks)) as pool:
        rows = list(pool.map(one, arguments.families))
    budgets = [f"+{share:.0%}" if share else "Smallest" for share in arguments.shares]
    print_table([["", "Plain Lightning", *budgets, "Weights differ by"], *rows])


if __name__ == "__main__":
    main()
