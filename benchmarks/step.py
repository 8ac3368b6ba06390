"""Step time and peak memory of one process, beside plain Lightning, `torch.utils.checkpoint` and `torch.compile`.

python -m benchmarks.step distilgpt2 checkpoint layer
"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import MIB, LanguageModel, Variant, compare, print_table
from lightning_memopt import MemOptStrategy

MODELS = {"distilgpt2": (4, 512), "smollm2": (2, 512), "small": (4, 32)}
PEERS = {"plain": "plain Lightning", "checkpoint": "`torch.utils.checkpoint`", "compile": "`torch.compile`"}
OURS = {
    "off": {"recompute": "off"},
    "selective": {"recompute": "selective"},
    "layer": {"recompute": "layer"},
    "torch-layer": {"engine": "torch", "recompute": "layer"},
}


def network(name: str) -> torch.nn.Module:
    """With random weights, which take the same time and memory."""
    if name == "small":
        sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=1000, **sizes)
    else:
        repository = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}[name]
        config = AutoConfig.from_pretrained(repository)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def build(model: str, variant: str) -> tuple[LanguageModel, Any]:
    net = network(model)
    if variant == "checkpoint":
        net.gradient_checkpointing_enable({"use_reentrant": False})
    elif variant == "compile":
        net.config.use_cache = False  # else each block is compiled by itself, and most not at all
        for block in net.transformer.h if model == "distilgpt2" else net.model.layers:
            block.compile()
    return LanguageModel(net), MemOptStrategy(strict=True, **OURS[variant]) if variant in OURS else "auto"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("variants", nargs="+", choices=[*PEERS, *OURS], help="each takes up to 5 GiB")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()

    names = dict.fromkeys(["plain", *args.variants])
    variants = {name: Variant(partial(build, args.model, name), MODELS[args.model]) for name in names}
    results = compare(variants, args.steps, args.accelerator)
    with torch.device("meta"):
        state = 16 * sum(weight.numel() for weight in network(args.model).parameters())
    rows = [[args.model, "Step (s)", "Speed", "Peak (MiB)", "Working (MiB)", "First step (s)", "Last loss"]]
    for name, result in results.items():
        rows.append(
            [
                PEERS.get(name) or ", ".join(f'`{key}="{value}"`' for key, value in OURS[name].items()),
                f"{statistics.median(result.seconds):.3g}",
                f"{result.speed_against(results['plain']):.2f}x",
                f"{result.peak / MIB:,.0f}",
                f"{(result.peak - result.imports - state) / MIB:,.0f}",
                f"{result.first_step_seconds:.1f}",
                f"{result.loss:.5f}",
            ]
        )
    print_table(rows)


if __name__ == "__main__":
    main()
