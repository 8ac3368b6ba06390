"""Training of a Hugging Face encoder-decoder, such as BART."""

import torch
from transformers import AutoModelForSeq2SeqLM

from lightning_memopt.recipes.base import HuggingFaceModule


class Seq2SeqLM(HuggingFaceModule):
    """Takes the batches of `PairData`."""

    auto_class = AutoModelForSeq2SeqLM

    def check(self, batch: dict[str, torch.Tensor]) -> None:
        self.require_fitting(batch["input_ids"], "source_length")
        self.require_fitting(batch["labels"], "target_length")

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.net(**batch, use_cache=False).loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        tokens = int((batch["labels"] >= 0).sum())  # as the weight, so that each token counts the same
        self.log("val_loss", self(batch), prog_bar=True, sync_dist=True, batch_size=tokens)
