"""Working memory against step time, from the results of `benchmarks.step`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MODELS = {"distilgpt2": "distilgpt2, 4 x 512 tokens", "smollm2": "SmolLM2-135M, 2 x 512 tokens"}
_OURS, _PEER = "#0b62d6", "#6b7280"
_MARKERS = "osD^v<>PX*"


@dataclass(frozen=True)
class Row:
    """Memory is in MiB. `speed` is against the first row of the same run."""

    label: str
    is_ours: bool
    seconds: float
    speed: float
    share_of_limit: float
    peak: float
    working: float
    first_step_seconds: float
    loss: float


def plot(folder: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "0"})
    figure, grid = plt.subplots(2, 3, figsize=(11, 6), width_ratios=[3, 3, 2.9], layout="constrained")
    kinds = (("one process", ("selective", "layer"), "plain Lightning"), ("two ranks", ("zero*",), "DeepSpeed"))
    for (*panels, key), (ranks, groups, yardstick) in zip(grid, kinds, strict=True):
        markers: dict[tuple[bool, str], str] = {}
        for axes, (model, title) in zip(panels, _MODELS.items(), strict=True):
            files = [file for group in groups for file in sorted(folder.glob(f"{model}-{group}.json"))]
            rows = {row["label"]: Row(**row) for file in files for row in json.loads(file.read_text())}
            _scatter(axes, list(rows.values()), markers)
            axes.set(title=f"{title}, {ranks}", xlabel=f"step time ({yardstick} = 1)", ylabel="working memory (MiB)")
        key.axis("off")
        key.legend(*panels[-1].get_legend_handles_labels(), loc="center left", frameon=False)
    figure.savefig(folder / "memory-and-time.svg", metadata={"Date": None})


def _scatter(axes: Any, rows: list[Row], markers: dict[tuple[bool, str], str]) -> None:
    """`markers` is filled as labels appear, so that panels with one key agree."""
    for row in sorted(rows, key=lambda row: not row.is_ours):
        taken = sum(is_ours == row.is_ours for is_ours, _ in markers)
        marker = markers.setdefault((row.is_ours, row.label), _MARKERS[taken])
        color = _OURS if row.is_ours else _PEER
        fill = "white" if "engine" in row.label else color
        label = row.label.replace('recompute="selective", engine', "... engine")
        axes.scatter(1 / row.speed, row.working, s=60, marker=marker, color=fill, edgecolors=color, label=label)
    axes.margins(0.12)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
