"""Step time against `memory_budget`, from all state in memory to all of it on a disk.

Each side takes turns with plain Lightning. All train the same Llama with AdamW and clipping by norm.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import MIB, LanguageModel, Variant, compare, print_table
from benchmarks.zero import network
from lightning_memopt import MemOptStrategy

FOLDER = "runs/swap"


class BuiltLate(LanguageModel):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(torch.nn.Identity())
        self.args = args

    def configure_model(self) -> None:
        self.net = network(self.args)


def build(args: argparse.Namespace, side: str) -> tuple[LanguageModel, Any]:
    if side == "plain":
        return BuiltLate(args), "auto"
    if side == "deepspeed":  # it would shard the model as it is built, with other random values
        options: dict[str, Any] = {"engine": "torch", "recompute": "off", "zero_backend": "deepspeed"}
        return LanguageModel(network(args)), MemOptStrategy(offload="all", offload_path=FOLDER, **options)
    return BuiltLate(args), MemOptStrategy(memory_budget=f"{side}MiB", offload_path=FOLDER)


def plot(points: dict[str, tuple[float, float]], path: Path) -> None:
    """`points` has the peak and the relative step time of each side."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "0"})
    figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
    ours = sorted((int(side), time) for side, (_, time) in points.items() if side.isdigit())
    axes.plot(*zip(*ours, strict=True), marker="o", color="#0b62d6", label="memory_budget with offload_path")
    for side, label, marker in (("plain", "plain Lightning", "s"), ("deepspeed", "DeepSpeed's disk offload", "D")):
        if side in points:
            axes.scatter(*points[side], marker=marker, color="#6b7280", label=f"{label}, at its peak")
    axes.set(xlabel="budget (MiB)", ylabel="step time (plain Lightning = 1)", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", default=["800", "deepspeed"], help="budgets in MiB, or deepspeed")
    parser.add_argument("--layers", type=int, default=26)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--warm-up", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    rows = [["", "Peak", "State on disk", "Activations on disk", "In the page cache", "Step (s)", "Speed", "Last loss"]]
    points = {}
    variant = partial(Variant, batches=(2, args.tokens // 2), settings={"gradient_clip_val": 1.0})
    variants = {side: variant(partial(build, args, side)) for side in ("plain", *args.sides)}
    results = compare(variants, args.steps, warm_up_steps=args.warm_up)
    for side, result in results.items():
        report, speed = result.report, result.speed_against(results["plain"])
        away = (report.offloaded_state, report.offloaded_activations) if report else (0, 0)
        sizes = (f"{each / MIB:,.0f}" for each in (result.lifetime_peak, *away, result.cached))
        rows.append([side, *sizes, f"{statistics.median(result.seconds):.3g}", f"{speed:.2f}x", f"{result.loss:.6f}"])
        points[side] = result.lifetime_peak / MIB, 1 / speed
    print_table(rows)
    if args.plot:
        plot(points, args.plot)


if __name__ == "__main__":
    main()
