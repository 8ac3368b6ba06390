"""Next-token training of a Hugging Face model."""

import torch
from transformers import AutoModelForCausalLM

from lightning_memopt.recipes.base import HuggingFaceModule


class CausalLM(HuggingFaceModule):
    """Takes the batches of `TextData`."""

    auto_class = AutoModelForCausalLM

    def check(self, tokens: torch.Tensor) -> None:
        self.require_fitting(tokens, "sequence_length")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    def validation_step(self, tokens: torch.Tensor, batch_idx: int) -> None:
        self.log("val_loss", self(tokens), prog_bar=True, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self.log("val_perplexity", self.trainer.callback_metrics["val_loss"].exp(), sync_dist=True)
