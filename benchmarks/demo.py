"""Fine-tunes distilgpt2 on Python's language reference, under plain Lightning and `MemOptStrategy` by turns."""

import statistics
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as hf

from benchmarks.harness import MIB, LanguageModel, Variant, compare, print_table
from benchmarks.step import LONG_RUN, WARM_UP
from lightning_memopt import MemOptStrategy

MODEL, ROWS, TOKENS, STEPS = "distilbert/distilgpt2", 2, 512, 4
SIDES = {"plain Lightning": None, 'MemOptStrategy(recompute="layer")': {"recompute": "layer"}}


def build(options: dict[str, Any] | None) -> tuple[LanguageModel, Any]:
    model = LanguageModel(hf.AutoModelForCausalLM.from_pretrained(MODEL))
    return model, MemOptStrategy(**options) if options else "auto"


def batches(count: int) -> list[torch.Tensor]:
    needed = count * ROWS * TOKENS
    text = " ".join(" ".join(topics.values()).split()[:needed])
    return list(torch.tensor(hf.AutoTokenizer.from_pretrained(MODEL)(text).input_ids[:needed]).view(count, ROWS, -1))


def main() -> None:
    print(f"Training {MODEL} for {WARM_UP + STEPS} steps of {ROWS} x {TOKENS} tokens on each side...\n", flush=True)
    variants = {name: Variant(partial(build, each), batches, settings=LONG_RUN) for name, each in SIDES.items()}
    results = compare(variants, STEPS, warm_up_steps=WARM_UP)
    rows = [["", "Last loss", "Peak memory (MiB)", "Step (s)", "Speed"]]
    for name, result in results.items():
        times = f"{statistics.median(result.seconds):.1f}", f"{result.speed_against(results['plain Lightning']):.2f}x"
        rows.append([name, f"{result.loss:.5f}", f"{result.lifetime_peak / MIB:,.0f}", *times])
    print_table(rows)


if __name__ == "__main__":
    main()
