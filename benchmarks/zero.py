"""Speed and peak memory of both ZeRO backends at each stage, beside `ddp`, bare DeepSpeed and the ZeRO formula.

python -m benchmarks.zero
python -m benchmarks.zero bare-3 deepspeed-3-all torch-3-all deepspeed-disk-all

Every side runs eager PyTorch, with the same recompute, the same loss and the same AdamW kernel. Memory is in MiB, of
the largest rank. "Expected" is the formula plus the measured imports and activations.
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import (
    MIB,
    BareDeepSpeed,
    LanguageModel,
    Result,
    Variant,
    compare,
    memory,
    print_table,
    reset_peak_memory,
)
from lightning_memopt import MemOptStrategy


@dataclass(frozen=True)
class Setting:
    side: str  # "ddp", "bare", or one of our backends
    stage: int = 0
    offload: str | None = None
    offload_path: str | None = None

    def formula(self, parameters: int, ranks: int) -> float:
        """Returns the bytes of weights, gradients and moments in memory. On a CPU, host offload moves nothing."""
        weights, gradients, moments = (
            size / (ranks if self.stage >= at else 1) for size, at in ((4, 3), (4, 2), (8, 1))
        )
        if self.offload_path:
            return parameters * (gradients + weights * (self.offload != "all"))
        return parameters * (weights + gradients + moments)

    def room(self, parameters: int, ranks: int) -> float:
        """Returns a rough bound on the bytes that all ranks need, which decides what can run side by side."""
        return ranks * (500 * MIB + parameters * (28 if self.side == "bare" else 20))


STAGES, BACKENDS = (1, 2, 3), ("deepspeed", "torch")
DEFAULT = {
    "ddp": Setting("ddp"),
    **{f"{side}-{stage}": Setting(side, stage) for stage in STAGES for side in ("bare", *BACKENDS)},
}
SETTINGS = DEFAULT | {
    f"{side}-{name}": Setting(side, *options)
    for side in BACKENDS
    for name, options in {
        **{f"{stage}-optimizer": (stage, "optimizer") for stage in STAGES},
        "3-all": (3, "all"),
        "disk-optimizer": (3, "optimizer", "runs/swap"),
        "disk-all": (3, "all", "runs/swap"),
    }.items()
}


class ChosenKernel(LanguageModel):
    """Names AdamW's kernel, since the strategy would otherwise choose a faster one than its peers get."""

    def __init__(self, net: torch.nn.Module, fused: bool) -> None:
        super().__init__(net)
        self.fused = fused

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=self.fused)


def network(args: argparse.Namespace, *, checkpoint: bool = False) -> torch.nn.Module:
    sizes = {"hidden_size": args.width, "intermediate_size": args.width * 11 // 4, "num_hidden_layers": args.layers}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_attention_heads=args.width // 64, use_cache=False, **sizes))
    if checkpoint:
        net.gradient_checkpointing_enable({"use_reentrant": False})
    return net


def build(args: argparse.Namespace, setting: Setting) -> tuple[LanguageModel, Any]:
    is_ours = setting.side in BACKENDS
    model = ChosenKernel(network(args, checkpoint=args.recompute == "layer" and not is_ours), not args.unfused)
    if setting.side == "ddp":
        return model, "ddp" if args.ranks > 1 else "auto"
    if setting.side == "bare":
        return model, BareDeepSpeed(setting.stage)
    return model, MemOptStrategy(
        engine="torch",
        recompute=args.recompute,
        chunked_loss=False,
        zero_backend=setting.side,
        zero_stage=setting.stage,
        offload=setting.offload,
        offload_path=setting.offload_path,
    )


def activation_bytes(args: argparse.Namespace) -> int:
    """Returns what a forward pass of the plain model adds to the peak. It needs a process with no freed memory."""
    torch.set_num_threads(max(1, torch.get_num_threads() // args.ranks))
    model = LanguageModel(network(args, checkpoint=args.recompute == "layer"))
    batch = torch.randint(1000, (1, args.tokens))
    reset_peak_memory()
    before = memory("VmRSS")
    model.training_step(batch, 0)
    return memory("VmHWM") - before


def groups(names: Sequence[str], parameters: int, ranks: int, room: float) -> Iterator[list[str]]:
    """Yields the settings that take turns: those of one stage that fit in `room`, each time with bare DeepSpeed."""
    for stage in sorted({SETTINGS[name].stage for name in names}):
        bare = [f"bare-{stage}"] if f"bare-{stage}" in names else []
        group = bare
        for name in (name for name in names if SETTINGS[name].stage == stage and name not in bare):
            if group != bare and sum(SETTINGS[each].room(parameters, ranks) for each in (*group, name)) > room:
                yield group
                group = bare
            group = [*group, name]
        yield group


def row(name: str, result: Result, bare: Result | None, formula: float, activations: int) -> list[str]:
    expected = formula + result.imports + activations
    sizes = (formula, result.imports, expected, result.tensors, result.peak, result.lifetime_peak)
    return [
        name,
        f"{statistics.median(result.seconds):.3g}",
        f"{result.speed_against(bare):.2f}x" if bare else "",
        *(f"{size / MIB:,.0f}" if size else "" for size in sizes),
        f"{result.lifetime_peak / expected - 1:+.0%}",
        f"{result.loss:.5f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help=f"of {', '.join(SETTINGS)}; by default those without offload")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=7)
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 64")
    parser.add_argument("--tokens", type=int, default=64, help="on each rank; few, so that the state dominates")
    parser.add_argument("--recompute", choices=["off", "layer"], default="off")
    parser.add_argument("--unfused", action="store_true", help="step AdamW with its default kernel on every side")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    if unknown := set(args.settings) - set(SETTINGS):
        parser.error(f"there is no setting {', '.join(sorted(unknown))}")

    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in network(args).parameters())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        activations = pool.submit(activation_bytes, args).result()
    print(f"{parameters / 1e6:.0f}M parameters, {args.ranks} rank(s), {activations / MIB:,.0f} MiB of activations\n")
    memories = ["Formula", "Imports", "Expected", "Tensors", "Peak in steps", "Peak of the process", "Over expected"]
    rows = [["Setting", "Step (s)", "Speed against bare", *memories, "Last loss"]]
    try:
        for group in groups(args.settings or list(DEFAULT), parameters, args.ranks, psutil.virtual_memory().available):
            variants = {
                name: Variant(partial(build, args, SETTINGS[name]), (1, args.tokens), args.ranks) for name in group
            }
            results = compare(variants, args.steps)
            bare = results.get(f"bare-{SETTINGS[group[0]].stage}")
            for name, result in results.items():
                rows.append(row(name, result, bare, SETTINGS[name].formula(parameters, args.ranks), activations))
    finally:  # a setting that fails should not cost the minutes before it
        print_table(rows)


if __name__ == "__main__":
    main()
