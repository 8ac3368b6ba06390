"""What the chunked loss saves, and costs, for several uses of the logits.

python -m benchmarks.logits
python -m benchmarks.logits --uses "soft cap and accuracy" --width 256 --tokens 4096

The model is little but an embedding and a head, so that the logits decide both memory and time.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import MIB, Variant, compare, print_table
from lightning_memopt import MemOptStrategy

SEQUENCES = 4
PLAIN, OURS, FUSED = "Plain Lightning", "`MemOptStrategy`", "`linear_cross_entropy`"
USES = ("cross-entropy", "soft cap and accuracy", "z-loss", "DPO", "distillation")


class Network(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(2)))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def hidden(self, tokens: Tensor) -> Tensor:
        return self.blocks(self.embed(tokens))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.hidden(tokens))


class Model(L.LightningModule):
    def __init__(self, use: str, vocabulary: int, width: int) -> None:
        super().__init__()
        self.use, self.net = use, Network(vocabulary, width)
        self.other = Network(vocabulary, width).requires_grad_(False) if use in ("DPO", "distillation") else None

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        tokens, targets = batch[:, :-1], batch[:, 1:]
        if self.use == FUSED:
            hidden, options = self.net.hidden(tokens).flatten(0, 1), nn.LinearCrossEntropyOptions()
            return F.linear_cross_entropy(hidden, self.net.head.weight, targets.flatten(), options=options)
        if self.use == "DPO":
            assert self.other
            own, reference = (
                net(tokens).log_softmax(-1).gather(-1, targets[..., None]) for net in (self.net, self.other)
            )
            chosen, rejected = (own - reference).sum((1, 2)).chunk(2)
            return -F.logsigmoid(0.1 * (chosen - rejected)).mean()
        if self.use == "distillation":
            assert self.other
            return F.kl_div(self.net(tokens).log_softmax(-1), self.other(tokens).softmax(-1), reduction="batchmean")
        logits = self.net(tokens)
        if self.use == "soft cap and accuracy":
            logits = torch.tanh(logits / 30) * 30
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        if self.use == "soft cap and accuracy":
            self.log("accuracy", (logits.argmax(-1) == targets).float().mean())
        return loss + 1e-4 * logits.logsumexp(-1).square().mean() if self.use == "z-loss" else loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.net.parameters(), lr=1e-4, fused=True)


def build(side: str, use: str, vocabulary: int, width: int) -> tuple[Model, Any]:
    strategy = MemOptStrategy(engine="torch", recompute="off") if side == OURS else "auto"
    return Model(FUSED if side == FUSED else use, vocabulary, width), strategy


def resting_bytes(use: str, vocabulary: int, width: int) -> int:
    """Returns what the weights and Adam's moments take. A step adds the rest, the gradients included."""
    with torch.device("meta"):
        return sum(each.nbytes * (1 + 2 * each.requires_grad) for each in Model(use, vocabulary, width).parameters())


def measure(use: str, args: argparse.Namespace) -> list[list[str]]:
    sizes, shape = (args.vocabulary, args.width), (SEQUENCES, args.tokens // SEQUENCES + 1)
    sides = [PLAIN, OURS, FUSED] if use == "cross-entropy" and hasattr(F, "linear_cross_entropy") else [PLAIN, OURS]
    variants = {side: Variant(partial(build, side, use, *sizes), shape) for side in sides}
    results = compare(variants, args.steps, args.accelerator)
    report = results[OURS].report
    assert report.chunked_loss and not report.chunked_loss_fallback, report
    added = {side: result.peak - result.imports - resting_bytes(use, *sizes) for side, result in results.items()}
    return [
        [
            *(use, side, f"{statistics.median(result.seconds):.2f}", f"{result.speed_against(results[PLAIN]):.2f}x"),
            *(f"{added[side] / MIB:,.0f}", f"{added[side] / added[PLAIN]:.0%}", f"{result.loss:.5f}"),
        ]
        for side, result in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--uses", nargs="+", choices=USES, default=USES)
    parser.add_argument("--vocabulary", type=int, default=64_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()

    header = ["Use", "Trained with", "Step (s)", "Speed", "Added (MiB)", "Of plain", "Last loss"]
    print_table([header, *(row for use in args.uses for row in measure(use, args))])


if __name__ == "__main__":
    main()
