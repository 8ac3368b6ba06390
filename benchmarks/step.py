"""Step time and peak memory of six families of model, beside plain Lightning and `torch.compile`.

python -m benchmarks.step
python -m benchmarks.step --families distilgpt2 SmolLM2 --rows default checkpoint selective layer
"""

import argparse
import platform
import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from benchmarks import families, models
from benchmarks.harness import MIB, LanguageModel, Result, Variant, compare, print_table
from lightning_memopt import MemOptStrategy
from lightning_memopt.blocks.discovery import find_blocks

WARM_UP = 4  # `engine="auto"` times the engines in the third step, and follows the result from the fourth
PRELOADED = [
    "benchmarks.families",
    "benchmarks.models",
    "lightning_memopt._lightning",
    "onnx",
    "torch._inductor.compile_fx",
    "transformers.models.llama.modeling_llama",
]
LONG_RUN = {"max_epochs": 1000}  # of which the first is run


class Encoder(families.Family):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
        self.embed, self.head = nn.Embedding(1000, 384), nn.Linear(384, 10)
        self.net = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def loss(self, batch: Any) -> Tensor:
        return F.cross_entropy(self.head(self.net(self.embed(batch)).mean(1)), batch[:, 0] % 10)


def network(name: str, **changes: Any) -> nn.Module:
    """Builds it with random weights, which take the same time and memory."""
    if name == "small":
        sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = hf.LlamaConfig(vocab_size=1000, **sizes)
    else:
        repository = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}[name]
        config = hf.AutoConfig.from_pretrained(repository, **changes)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def language_model(name: str) -> LanguageModel:
    return LanguageModel(network(name))


def images(family: Any, count: int) -> list[Any]:
    return [family.batch(family.rows, 1) for _ in range(count)]


MODELS = {"distilgpt2": (4, 512), "smollm2": (2, 512), "small": (4, 32)}
SHORT_FORM: dict[str, tuple[Any, Any]] = {
    "GPT-2": (partial(models.gpt2, 4, 384), (4, 256)),
    "Llama": (partial(models.llama, 4, 384), (4, 256)),
    "Encoder": (Encoder, (4, 128)),
    "ResNet": (families.ResNet, partial(images, families.ResNet)),
    "U-Net": (families.UNet, partial(images, families.UNet)),
    "Small": (partial(language_model, "small"), MODELS["small"]),
}
FAMILIES = SHORT_FORM | {
    name: (partial(language_model, name.lower()), MODELS[name.lower()]) for name in ("distilgpt2", "SmolLM2")
}


@dataclass(frozen=True)
class Row:
    """A row is ours if it has `options`."""

    label: str
    options: dict[str, Any] | None = None
    needs_language_model: bool = False


ROWS = {
    "plain": Row("plain Lightning"),
    "compile": Row("`torch.compile`"),
    "default": Row("no options", {}),
    "again": Row("no options, warm cache", {}),
    "short": Row("no options, a short run", {}),
    "torch": Row('`engine="torch"`', {"engine": "torch"}),
    "ort": Row('`engine="ort"`', {"engine": "ort"}),
    "inductor": Row('`engine="inductor"`', {"engine": "inductor"}),
    "checkpoint": Row("`torch.utils.checkpoint`", None, needs_language_model=True),
    "selective": Row('`recompute="selective"`', {"recompute": "selective"}, needs_language_model=True),
    "layer": Row('`recompute="layer"`', {"recompute": "layer"}, needs_language_model=True),
}
USUAL_ROWS = ["compile", "default", "torch", "ort"]


def build(family: str, row: str, cache: str) -> tuple[L.LightningModule, Any]:
    model = FAMILIES[family][0]().train()
    if (options := ROWS[row].options) is not None:
        return model, MemOptStrategy(cache_dir=Path(cache, "default" if row == "again" else row), **options)
    if row == "checkpoint":
        model.net.gradient_checkpointing_enable({"use_reentrant": False})
    if row == "compile":
        for block in find_blocks(model, None).values():
            block.forward = torch.compile(block.forward)  # `block.compile()` skips the modules of `torch.nn`
        if isinstance(model, LanguageModel):
            model.net.config.use_cache = False  # else each block is compiled by itself, and most not at all
            model.net.loss_function = torch.compile(model.net.loss_function)
    return model, "auto"


def measure(family: str, rows: list[str], steps: int, accelerator: str) -> dict[str, Result]:
    is_language_model = family in ("GPT-2", "Llama", "distilgpt2", "SmolLM2")
    rows = ["plain", *(row for row in rows if is_language_model or not ROWS[row].needs_language_model)]
    variant = partial(Variant, batches=FAMILIES[family][1], steps_per_turn=10 if family == "Small" else 1)
    with tempfile.TemporaryDirectory() as cache:
        variants = {
            row: variant(partial(build, family, row, cache), settings={} if row == "short" else LONG_RUN)
            for row in rows
        }
        return compare(variants, steps, accelerator, WARM_UP, PRELOADED)


def show(family: str, results: dict[str, Result]) -> None:
    table = [[family, "Step (s)", "Speed", "Peak", "First step (s)", "Warm-up (s)", "Blocks on ORT", "Last loss"]]
    for row, result in results.items():
        engines = [layer.engine for layer in result.report.layers] if result.report else []
        times = f"{statistics.median(result.seconds):.3g}", f"{result.speed_against(results['plain']):.2f}x"
        start = f"{result.warm_up[0]:.1f}", f"{sum(result.warm_up):.1f}"
        on_runtime = f"{engines.count('ort')} of {len(engines)}" if engines else ""
        table.append([ROWS[row].label, *times, f"{result.peak / MIB:,.0f}", *start, on_runtime, f"{result.loss:.5f}"])
    print_table(table)
    print(flush=True)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=list(SHORT_FORM))
    parser.add_argument("--rows", nargs="*", choices=list(ROWS)[1:], default=USUAL_ROWS)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()

    print(processor() if args.accelerator == "cpu" else torch.cuda.get_device_name(), end="\n\n")
    speeds: dict[str, list[float]] = {}
    for family in args.families:
        show(family, results := measure(family, args.rows, args.steps, args.accelerator))
        for row, result in results.items():
            speeds.setdefault(row, []).append(result.speed_against(results["plain"]))
    means = [[ROWS[row].label, f"{statistics.geometric_mean(each):.2f}x"] for row, each in speeds.items()]
    print_table([["", "Geometric mean"], *means])


if __name__ == "__main__":
    main()
