"""The largest batch that trains under a limit that the kernel enforces.

python -m benchmarks.cap

The limit is RLIMIT_DATA, which needs no privileges: past it, an allocation fails. It counts all writable private
memory, also what was never touched or has been returned, so the budget is set somewhat below it.
"""

import argparse
import multiprocessing
import os
import resource
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.data import DataLoader

from benchmarks.harness import MIB, bare_trainer, import_late, join_ranks, print_table
from benchmarks.models import llama
from lightning_memopt import MemOptStrategy

LENGTH = 256
BATCHES = [6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 80, 100, 120]
SYSTEMS = ("plain Lightning", "torch.utils.checkpoint", "memory_budget")


def train(system: str, cap: int, budget: int, batch_size: int) -> None:
    """Two steps, as only the second has the optimizer's state and the last gradients beside its activations."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    join_ranks(0, 1, 0)
    import_late()
    resource.setrlimit(resource.RLIMIT_DATA, (cap * MIB, cap * MIB))
    model = llama()
    if system == "torch.utils.checkpoint":
        model.net.gradient_checkpointing_enable({"use_reentrant": False})
    model.net.config.use_cache = False  # as checkpointing sets it
    strategy = MemOptStrategy(memory_budget=f"{budget}MiB") if system == "memory_budget" else "auto"
    batches = list(torch.randint(1000, (2, batch_size, LENGTH)))
    bare_trainer(strategy=strategy, accelerator="cpu", max_epochs=1).fit(model, DataLoader(batches, None))


def largest(fits: Callable[[int], bool], sizes: list[int]) -> int:
    """By bisection; 0 if none fits."""
    low, high = -1, len(sizes)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(sizes[middle]) else (low, middle)
    return sizes[low] if low >= 0 else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cap", type=int, default=1536, help="MiB")
    parser.add_argument("--budget", type=int, default=1400, help="MiB")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES, help="the sizes to try, ascending")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")

    def fits(system: str, batch_size: int) -> bool:
        process = context.Process(target=train, args=(system, arguments.cap, arguments.budget, batch_size))
        process.start()
        process.join()
        print(f"{system}, batch of {batch_size}: exit status {process.exitcode}", flush=True)
        return process.exitcode == 0

    rows = [["", "Largest batch"]]
    rows += [[system, str(largest(partial(fits, system), arguments.batches))] for system in SYSTEMS]
    print_table(rows)


if __name__ == "__main__":
    main()
