"""What a budget with room to spare adds to a steady step, on each of the twelve kinds of model.

python -m benchmarks.budget_cost

The cost is less than the noise between two runs, so a clock runs in the enforcement itself.
"""

import argparse
import statistics
import time
from typing import Any
from unittest import mock

import psutil
from torch.utils.data import DataLoader

from benchmarks.checks_cost import Clock
from benchmarks.families import FAMILIES
from benchmarks.harness import WARM_UP_STEPS, bare_trainer, join_ranks, print_table
from lightning_memopt import MemOptStrategy
from lightning_memopt.blocks.guard import MemoryGuard
from lightning_memopt.budget.enforcement import Enforcement
from lightning_memopt.device.watch import MemoryWatch

STEPS = 4
ROOM = 4 << 30


def row(name: str) -> list[str]:
    family, clock, polls = FAMILIES[name], Clock(), []
    forward, poll = Enforcement.forward, MemoryWatch._check

    def timed_forward(enforcement: Enforcement, kind: str, step: Any, arguments: Any) -> Any:
        return clock.timed("budget", forward)(enforcement, kind, clock.timed("model", step), arguments)

    def timed_poll(*args: Any) -> float:
        polls.append((time.thread_time(), time.perf_counter()))
        return poll(*args)

    strategy = MemOptStrategy(engine="torch", memory_budget=psutil.Process().memory_info().rss + ROOM)
    batches = DataLoader([family.batch(family.rows, 1)] * (WARM_UP_STEPS + STEPS), batch_size=None)
    trainer = bare_trainer(accelerator="cpu", strategy=strategy, max_epochs=1, limit_val_batches=0, callbacks=[clock])
    with (
        mock.patch.multiple(Enforcement, forward=timed_forward, _correct=clock.timed("budget", Enforcement._correct)),
        mock.patch.object(MemoryGuard, "make_room", clock.timed("budget", MemoryGuard.make_room)),
        mock.patch.object(MemoryWatch, "_check", timed_poll),
    ):
        trainer.fit(family().train(), batches)
    steps = clock.steps[WARM_UP_STEPS:]
    share = statistics.median(step["budget"] / step.total() for step in steps)
    polling = (polls[-1][0] - polls[0][0]) / (polls[-1][1] - polls[0][1])
    return [name, f"{1e3 * statistics.median(step.total() for step in steps):.0f}", f"{share + polling:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    families = parser.parse_args().families
    join_ranks(0, 1, 0)
    print_table([["", "Step (ms)", "The budget's share"], *map(row, families)])


if __name__ == "__main__":
    main()
