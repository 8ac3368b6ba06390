"""Peak memory per rank and step time at each ZeRO stage and offload, beside `ddp` and the ZeRO paper's formula.

python -m benchmarks.zero --ranks 2 ddp 1 2 3
"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import MIB, LanguageModel, Variant, compare, print_table
from lightning_memopt import MemOptStrategy

SETTINGS: dict[str, dict[str, Any]] = {
    "1": {"zero_stage": 1},
    "2": {"zero_stage": 2},
    "3": {"zero_stage": 3},
    "1-optimizer": {"zero_stage": 1, "offload": "optimizer"},
    "2-optimizer": {"zero_stage": 2, "offload": "optimizer"},
    "3-optimizer": {"zero_stage": 3, "offload": "optimizer"},
    "3-all": {"zero_stage": 3, "offload": "all"},
    "disk-optimizer": {"zero_stage": 3, "offload": "optimizer", "offload_path": "runs/swap"},
    "disk-all": {"zero_stage": 3, "offload": "all", "offload_path": "runs/swap"},
}
BATCH_SHAPE = (1, 32)  # small, so that memory is the state that ZeRO partitions and not activations


class Unfused(LanguageModel):
    """The same AdamW under `ddp` and under the strategy, so that only ZeRO differs."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=False)


def network(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=layers, **sizes))


def build(layers: int, name: str, ranks: int) -> tuple[LanguageModel, Any]:
    if name == "ddp":
        return Unfused(network(layers)), "ddp" if ranks > 1 else "auto"
    return Unfused(network(layers)), MemOptStrategy(engine="torch", recompute="off", **SETTINGS[name])


def formula(name: str, parameters: int, ranks: int) -> float:
    """Bytes of weights, gradients and Adam's moments in memory. On a CPU, host offload moves nothing."""
    settings = SETTINGS.get(name, {})
    stage = settings.get("zero_stage", 0)
    weights, gradients, moments = (size / (ranks if stage >= at else 1) for size, at in ((4, 3), (4, 2), (8, 1)))
    if "offload_path" in settings:
        return parameters * (gradients + weights * (settings["offload"] != "all"))
    return parameters * (weights + gradients + moments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", choices=["ddp", *SETTINGS])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=26)
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()

    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in network(args.layers).parameters())
    title = f"{parameters / 1e6:.0f}M parameters, {args.ranks} rank(s)"
    rows = [[title, "Step (s)", "Formula (MiB)", "Tensors", "Peak in steps", "Peak of the process", "Last loss"]]
    for name in args.settings:  # one after another: together they do not fit
        variant = Variant(partial(build, args.layers, name, args.ranks), BATCH_SHAPE, args.ranks)
        result = compare({name: variant}, args.steps)[name]
        sizes = (formula(name, parameters, args.ranks), result.tensors, result.peak, result.lifetime_peak)
        seconds = statistics.median(result.seconds)
        rows.append([name, f"{seconds:.1f}", *(f"{size / MIB:,.0f}" for size in sizes), f"{result.loss:.5f}"])
    print_table(rows)


if __name__ == "__main__":
    main()
