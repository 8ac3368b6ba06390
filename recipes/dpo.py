"""Direct preference optimization (Rafailov et al., 2023)."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_memopt import MemOptError
from lightning_memopt.recipes import lossy
from lightning_memopt.recipes.batches import Batch
from lightning_memopt.recipes.chat import ChatLM, token_losses


class PreferenceLM(ChatLM):
    """Takes the batches of `PreferenceData`, and the arguments of `LoraCausalLM`. The loss is a mean over pairs.

    The reference is the model with its adapters off, or without LoRA a frozen copy of the model as it started.
    """

    def __init__(self, *, beta: float = 0.1, **kwargs: Any) -> None:
        if beta <= 0:
            raise MemOptError(f"model.beta={beta} must be above 0.")
        super().__init__(**kwargs)
        if not self.has_adapters:
            self.reference = copy.deepcopy(self.net).requires_grad_(False)
            lossy.store_frozen(self.reference, self.hparams["frozen_dtype"])

    @property
    def has_reference(self) -> bool:
        return True

    def on_train_start(self) -> None:
        super().on_train_start()
        self.eval()  # dropout would make the model differ from its reference before it has learned anything

    def forward(self, batch: Batch) -> Tensor:
        return -F.logsigmoid(self._margins(batch)).sum()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        margins = self._margins(batch)
        metrics = {
            "val_loss": -F.logsigmoid(margins).mean(),
            "val_accuracy": (margins > 0).float().mean(),
            "val_margin": margins.mean(),
        }
        self.log_dict(metrics, prog_bar=True, sync_dist=True, batch_size=batch["count"])

    def on_validation_epoch_end(self) -> None:
        """Logs no perplexity, since this loss has none."""

    def _margins(self, batch: Batch) -> Tensor:
        """Returns by how much the reward of each chosen answer passes that of the rejected one."""
        with torch.no_grad():
            if self.has_adapters:
                with self.net.disable_adapter():
                    reference = _log_likelihoods(self.net, batch)
            else:
                reference = _log_likelihoods(self.reference, batch)
        chosen, rejected = (_log_likelihoods(self.net, batch) - reference).chunk(2)
        return self.hparams["beta"] * (chosen - rejected)


def _log_likelihoods(net: Any, batch: Batch) -> Tensor:
    return -token_losses(net, batch, "none").view_as(batch["targets"]).sum(1)
