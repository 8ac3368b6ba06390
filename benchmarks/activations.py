"""What a model, without its head, saves for the backward pass.

python -m benchmarks.activations
"""

from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.harness import MIB, LanguageModel, bare_trainer, join_ranks, print_table
from benchmarks.step import MODELS, network
from lightning_memopt import MemOptStrategy
from lightning_memopt.autograd.saved_tensors import SavedBytes


class Measured(LanguageModel):
    def training_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        with (saved := SavedBytes(self.parameters())):
            self.hidden = self.net.base_model(batch).last_hidden_state
        self.kept = saved.total


def kept(model: str, strategy: Any) -> int:
    module = Measured(network(model))
    batches = DataLoader([torch.zeros(MODELS[model], dtype=torch.int64)], batch_size=None)
    bare_trainer(accelerator="cpu", strategy=strategy, max_epochs=1).fit(module, batches)
    return module.kept


def main() -> None:
    join_ranks(0, 1, 0)
    rows = [["MiB kept", "plain Lightning", '`"selective"` on PyTorch', "On ONNX Runtime", '`"layer"`']]
    sides: list[dict[str, Any]] = [
        {"engine": "torch", "recompute": "selective"},
        {"engine": "ort", "recompute": "selective"},
        {"engine": "ort", "recompute": "layer"},
    ]
    for model in ("distilgpt2", "smollm2"):
        plain = kept(model, "auto")
        ours = [kept(model, MemOptStrategy(**options)) for options in sides]
        rows.append([model, f"{plain / MIB:,.0f}", *(f"{size / MIB:,.0f} ({plain / size:.1f}x less)" for size in ours)])
    print_table(rows)


if __name__ == "__main__":
    main()
