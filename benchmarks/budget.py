"""`memory_budget` at five budgets for each model: the peak, its prediction, and the speed beside hand-set options.

python -m benchmarks.budget
python -m benchmarks.budget --models Llama --steps 3
"""

import argparse
import multiprocessing
import re
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.harness import MIB, Result, Variant, bare_trainer, compare, import_late, join_ranks, print_table
from benchmarks.models import MODELS
from lightning_memopt import MemOptError, MemOptStrategy

HAND_SET: dict[str, dict[str, Any]] = {mode: {"recompute": mode} for mode in ("layer", "selective", "off")}
HAND_SET["off, whole logits"] = {"recompute": "off", "chunked_loss": False}
SHARES = (0, 0.25, 0.5, 0.8, 1.2)  # of the smallest budget, added to it


def build(model: str, options: dict[str, Any]) -> tuple[Any, MemOptStrategy]:
    return MODELS[model][0](), MemOptStrategy(**options)


def smallest_budget(model: str, accelerator: str) -> int:
    """In MiB, as the error of a fresh process names it."""
    join_ranks(0, 1, 0)
    import_late()
    module, strategy = build(model, {"memory_budget": "1MiB"})
    batches = [torch.zeros(MODELS[model][1], dtype=torch.int64)]
    try:
        bare_trainer(strategy=strategy, accelerator=accelerator, devices=1).fit(module, DataLoader(batches, None))
    except MemOptError as error:
        return int(re.findall(r'"(\d+)MiB"', str(error))[0])
    raise AssertionError("nothing fits in 1 MiB")


def row(budget: int, result: Result, hand_set: dict[str, Result]) -> list[str]:
    peak, report = result.lifetime_peak, result.report
    modes = Counter(layer.recompute for layer in report.layers)
    fitting = [mode for mode, other in hand_set.items() if other.lifetime_peak <= budget * MIB]
    speeds = {mode: result.speed_against(hand_set[mode]) for mode in fitting}
    best = min(speeds, key=speeds.__getitem__, default=None)
    return [
        f"{budget:,}",
        ", ".join(f"{count} {mode}" for mode, count in modes.items()),
        f"{peak // MIB:,}" + (" (over)" if peak > budget * MIB else ""),
        f"{report.predicted_peak // MIB:,} ({report.predicted_peak / peak - 1:+.0%})",
        f"{speeds[best]:.2f}x `{best}`"
        if best
        else f"none fits; {result.speed_against(hand_set['layer']):.2f}x `layer`",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    for model in arguments.models:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            smallest = pool.apply(smallest_budget, (model, arguments.accelerator))
        budgets = [round(smallest * (1 + share)) for share in SHARES]
        options = HAND_SET | {str(budget): {"memory_budget": f"{budget}MiB"} for budget in budgets}
        variants = {name: Variant(partial(build, model, own), MODELS[model][1]) for name, own in options.items()}
        results = compare(variants, arguments.steps, arguments.accelerator)
        hand_set = {mode: results[mode] for mode in HAND_SET}
        heading = [f"{model}: budget", "Blocks", "Peak", "Predicted", "Speed against the best that fits"]
        print_table([heading, *(row(budget, results[str(budget)], hand_set) for budget in budgets)])
        for mode, result in hand_set.items():
            speed = result.speed_against(hand_set["off"])
            print(f"{mode}: {result.lifetime_peak // MIB:,} MiB, {speed:.2f}x, loss {result.loss:.6f}")
        print("Losses under a budget:", *(f"{results[str(budget)].loss:.6f}" for budget in budgets), "\n", flush=True)


if __name__ == "__main__":
    main()
