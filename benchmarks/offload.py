"""The speed of `memory_budget` in a quarter of plain Lightning's activation memory, given a disk.

python -m benchmarks.offload
python -m benchmarks.offload --families U-Net --steps 3
"""

import argparse
import multiprocessing
import re
import tempfile
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.families import FAMILIES
from benchmarks.harness import MIB, Variant, bare_trainer, compare, import_late, join_ranks, memory, print_table
from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.device import heap

SCALE = 4  # times the rows of `benchmarks.budget`


def build(family: str, options: dict[str, Any] | None) -> tuple[Any, Any]:
    return FAMILIES[family]().train(), "auto" if options is None else MemOptStrategy(**options)


def batches(family: str, count: int) -> list[Any]:
    return [FAMILIES[family].batch(SCALE * FAMILIES[family].rows, 1)] * count


def probe(family: str, options: dict[str, Any] | None) -> tuple[int, int]:
    """Returns what the process holds at rest after two steps, and its peak; or the smallest budget, twice."""
    join_ranks(0, 1, 0)
    import_late()
    (model, strategy), data = build(family, options), batches(family, 2)
    trainer = bare_trainer(strategy=strategy, accelerator="cpu", max_epochs=1, limit_val_batches=0)
    try:
        trainer.fit(model, DataLoader(data, batch_size=None))
    except MemOptError as error:
        return (int(re.findall(r'fits is memory_budget="(\d+)MiB', str(error))[0]) * MIB,) * 2
    heap.trim()
    return memory("VmRSS"), memory("VmHWM")


def row(family: str, steps: int, folder: str) -> list[str]:
    on_disk = {"offload_path": folder, "zero_stage": 0}
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        asked = pool.apply_async(probe, (family, {"memory_budget": "1MiB", **on_disk}))
        (resting, peak), smallest = pool.apply(probe, (family, None)), asked.get()[0]
    budget = max(resting + (peak - resting) // 4, smallest)
    options = {"plain": None, "quarter": {"memory_budget": budget, **on_disk}}
    variants = {name: Variant(partial(build, family, own), partial(batches, family)) for name, own in options.items()}
    results = compare(variants, steps)
    quarter = results["quarter"]
    torch.testing.assert_close(quarter.loss, results["plain"].loss, rtol=1e-3, atol=0)
    cells = [
        family,
        f"{(peak - resting) // MIB:,}",
        f"{quarter.lifetime_peak // MIB:,} of {budget // MIB:,}" + " (over)" * (quarter.lifetime_peak > budget),
        f"{(quarter.lifetime_peak - resting) / (peak - resting):.2f}x",
        f"{quarter.report.offloaded_activations // MIB:,}",
        f"{quarter.speed_against(results['plain']):.2f}x",
    ]
    print(*cells, {layer.recompute for layer in quarter.report.layers}, flush=True)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        rows = [row(family, arguments.steps, folder) for family in arguments.families]
    heading = ["", "Plain's activations", "Our peak", "Our activations", "On disk", "Speed"]
    print_table([heading, *rows])


if __name__ == "__main__":
    main()
