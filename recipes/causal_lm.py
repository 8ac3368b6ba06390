"""Next-token training of a Hugging Face model."""

from typing import Any

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_memopt import MemOptError


class CausalLM(L.LightningModule):
    """Starts from `pretrained`, a Hub name or a folder, or from scratch with `config`, which has a `model_type`."""

    def __init__(
        self,
        pretrained: str | None = None,
        config: dict[str, Any] | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if (pretrained is None) == (config is None):
            raise MemOptError("Set exactly one of `model.pretrained` and `model.config`.")
        if config is not None:
            self.net = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
        else:
            try:
                self.net = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
            except OSError as error:
                raise MemOptError(
                    f"model.pretrained={pretrained} could not be loaded (`model=tiny` needs no download): {error}"
                ) from error
        self.net.train()  # `from_pretrained` turns dropout off

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = self(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: torch.Tensor, batch_idx: int) -> None:
        self.log("val_loss", self(tokens), prog_bar=True, sync_dist=True)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if grad_norm := getattr(self.trainer.strategy, "grad_norm", None):
            self.log("grad_norm_before_clipping", grad_norm())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self.parameters() if weight.ndim > 1]},
            {"params": [weight for weight in self.parameters() if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.hparams["learning_rate"], weight_decay=self.hparams["weight_decay"])
