"""What the chunked loss asks of a GPU, counted on the emulator, beside plain Lightning.

python -m benchmarks.gpu_loss
python -m benchmarks.gpu_loss --use "soft cap and accuracy" --sequences 8

The model has GPT-2's vocabulary and depth. It is narrow, which changes no count and leaves the memory to the logits.
"""

import argparse
import gc
import os
from typing import Any

import cuda_emulator
import lightning as L
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.harness import MIB, print_table
from lightning_memopt import MemOptStrategy

USES = ("cross-entropy", "soft cap and accuracy")
LENGTH = 1024


class Model(L.LightningModule):
    """Keeps the figures of its latest step."""

    def __init__(self, use: str) -> None:
        super().__init__()
        config = transformers.GPT2Config(n_embd=16, n_head=1, attn_pdrop=0, use_cache=False)
        self.use, self.net = use, transformers.GPT2LMHeadModel(config)

    def training_step(self, tokens: Tensor) -> Tensor:
        if self.use == "cross-entropy":
            return self.net(tokens, labels=tokens).loss
        logits, targets = 30 * torch.tanh(self.net(tokens).logits / 30), tokens.roll(-1, 1)
        self.log("accuracy", (logits.argmax(-1) == targets).float().mean())
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def on_train_batch_start(self, *_: Any) -> None:
        torch.cuda.reset_peak_memory_stats()
        self.start = cuda_emulator.counters()

    def on_train_batch_end(self, output: Any, *_: Any) -> None:
        counts, peak = cuda_emulator.counters() - self.start, torch.cuda.max_memory_allocated()
        self.figures = [f"{counts.kernels:,}", str(counts.syncs), f"{peak / MIB:,.0f}", f"{output['loss']:.5f}"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def measure(strategy: Any, args: argparse.Namespace) -> list[str]:
    gc.collect()
    torch.cuda.empty_cache()
    L.seed_everything(0, verbose=False)
    model = Model(args.use)
    batches: Any = list(torch.randint(model.net.config.vocab_size, (2, args.sequences, LENGTH)))
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = L.Trainer(
        accelerator="cuda", devices=1, strategy=strategy, precision=args.precision, max_epochs=1, **quiet
    )
    trainer.fit(model, DataLoader(batches, batch_size=None))
    return model.figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--use", choices=USES, default=USES[0])
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--precision", default="32-true")
    args = parser.parse_args()

    os.environ.setdefault("CUDA_EMULATOR_MIB", "20000")  # plain Lightning needs more than the default
    sides = {"Plain Lightning": "auto", "No options": MemOptStrategy()}
    rows = [[side, *measure(strategy, args)] for side, strategy in sides.items()]
    print_table([["Trained with", "Kernels", "Waits", "Peak (MiB)", "Last loss"], *rows])


if __name__ == "__main__":
    main()
