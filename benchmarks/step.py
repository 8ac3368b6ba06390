"""Step time and working memory beside plain Lightning, `torch.utils.checkpoint`, `torch.compile` and bare DeepSpeed.

python -m benchmarks.step
python -m benchmarks.step --models smollm2 --groups layer
"""

import argparse
import json
import statistics
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import MIB, BareDeepSpeed, LanguageModel, Variant, compare, print_table
from benchmarks.plot import Row, plot
from lightning_memopt import MemOptStrategy

MODELS = {"distilgpt2": (4, 512), "smollm2": (2, 512), "small": (4, 32)}


@dataclass(frozen=True)
class Setting:
    """Ours if it has `options`, and else a peer."""

    label: str
    options: dict[str, Any] | None = None
    checkpoint: bool = False
    compile_budget: float | None = None
    zero_stage: int = 0


def ours(**options: Any) -> Setting:
    label = ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in options.items())
    return Setting(label, options, zero_stage=options.get("zero_stage", 0))


PLAIN = Setting("plain Lightning")
# A group runs interleaved, and its first member is the yardstick. All at once would not fit in 24 GiB.
GROUPS = {
    "selective": [
        PLAIN,
        Setting("torch.compile", compile_budget=1.0),
        ours(recompute="selective"),
        ours(recompute="selective", engine="torch"),
        ours(recompute="selective", engine="torch", chunked_loss=False),
    ],
    "layer": [
        PLAIN,
        Setting("torch.utils.checkpoint", checkpoint=True),
        ours(recompute="layer"),
        *(Setting(f"torch.compile, budget {budget}", compile_budget=budget) for budget in (0.5, 0.1)),
    ],
    **{
        f"zero{stage}": [
            Setting(f"DeepSpeed, stage {stage}", zero_stage=stage),
            ours(recompute="selective", zero_stage=stage),
        ]
        for stage in (1, 2, 3)
    },
    "small": [PLAIN, ours(recompute="off"), ours(recompute="off", engine="torch")],
}


def network(name: str, **changes: Any) -> torch.nn.Module:
    """With random weights, which take the same time and memory."""
    if name == "small":
        sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=1000, **sizes)
    else:
        repository = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}[name]
        config = AutoConfig.from_pretrained(repository, **changes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def build(model: str, setting: Setting) -> tuple[LanguageModel, Any]:
    net = network(model)
    if setting.options is not None:
        return LanguageModel(net), MemOptStrategy(strict=True, **setting.options)
    if setting.checkpoint:
        net.gradient_checkpointing_enable({"use_reentrant": False})
    if setting.compile_budget is not None:
        torch._functorch.config.activation_memory_budget = setting.compile_budget
        net.config.use_cache = False  # else each block is compiled by itself, and most not at all
        for block in net.transformer.h if model == "distilgpt2" else net.model.layers:
            block.compile()
        net.loss_function = torch.compile(net.loss_function)
    return LanguageModel(net), BareDeepSpeed(setting.zero_stage) if setting.zero_stage else "auto"


def model_flops(net: torch.nn.Module, batch: int, length: int) -> float:
    """Of the linear layers and of causal attention, in a step without recompute."""
    layers = (module for module in net.modules() if type(module).__name__ in ("Linear", "Conv1D"))
    attention = net.config.num_hidden_layers * net.config.hidden_size * length
    return 6 * batch * length * (sum(layer.weight.numel() for layer in layers) + attention)


def measure(model: str, group: str, steps: int, accelerator: str) -> list[Row]:
    settings = GROUPS[group]
    stage = settings[0].zero_stage
    ranks, is_small = 2 if stage else 1, model == "small"
    variants = {
        setting.label: Variant(partial(build, model, setting), MODELS[model], ranks, 10 if is_small else 1)
        for setting in settings
    }
    results = compare(variants, 10 * steps if is_small else steps, accelerator)
    with torch.device("meta"):
        net = network(model)
    # Weights, gradients and two moments on one rank, by the ZeRO paper's formula.
    bytes_each = sum(size / (ranks if stage >= lowest else 1) for size, lowest in ((4, 3), (4, 2), (8, 1)))
    state = bytes_each * sum(weight.numel() for weight in net.parameters())
    flops = model_flops(net, *MODELS[model]) * (ranks if accelerator == "cpu" else 1)
    return [
        Row(
            label=setting.label,
            is_ours=setting.options is not None,
            seconds=statistics.median(result.seconds),
            speed=result.speed_against(results[settings[0].label]),
            share_of_limit=flops / statistics.median(result.seconds) / result.machine_flops,
            peak=result.peak / MIB,
            working=(result.peak - result.imports - state) / MIB,
            first_step_seconds=result.first_step_seconds,
            loss=result.loss,
        )
        for setting, result in zip(settings, results.values(), strict=True)
    ]


def show(model: str, rows: list[Row]) -> None:
    head = [model, "Step (s)", "Speed", "Of the limit", "Peak", "Working", "First step (s)", "Last loss"]
    body = [
        [
            f"`{row.label}`" if row.is_ours else row.label,
            f"{row.seconds:.3g}",
            f"{row.speed:.2f}x",
            f"{row.share_of_limit:.0%}",
            f"{row.peak:,.0f}",
            f"{row.working:,.0f}",
            f"{row.first_step_seconds:.3g}",
            f"{row.loss:.5f}",
        ]
        for row in rows
    ]
    print_table([head, *body])
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--groups", nargs="*", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", type=Path, default=Path("runs/step"), help="the plot shows all results in it")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for model in args.models:
        for group in args.groups:
            if (model == "small") == (group == "small"):
                show(model, rows := measure(model, group, args.steps, args.accelerator))
                (args.folder / f"{model}-{group}.json").write_text(json.dumps([asdict(row) for row in rows]))
    plot(args.folder)


if __name__ == "__main__":
    main()
