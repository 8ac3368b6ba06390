"""Image classification with a Hugging Face model, such as ViT."""

from typing import Any

import torch
from transformers import AutoModelForImageClassification

from lightning_memopt import MemOptError
from lightning_memopt.recipes.base import HuggingFaceModule, OptimizerName, Schedule


class ImageClassifier(HuggingFaceModule):
    """Takes the batches of `ImageData`, and its `classes`. A checkpoint keeps them for `load_from_checkpoint`."""

    auto_class = AutoModelForImageClassification

    def __init__(
        self,
        pretrained: str | None = None,
        config: dict[str, Any] | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 0,
        schedule: Schedule = "constant",
        classes: list[str] | None = None,
        optimizer: OptimizerName = None,
    ) -> None:
        super().__init__(pretrained, config, learning_rate, weight_decay, warmup_steps, schedule, optimizer)

    def build(self, **changes: Any) -> Any:
        if classes := self.hparams["classes"]:
            changes |= {"id2label": dict(enumerate(classes)), "label2id": {name: n for n, name in enumerate(classes)}}
        return super().build(**changes)

    def setup(self, stage: str) -> None:
        known, found = self.hparams["classes"], getattr(self.trainer.datamodule, "classes", None)
        if found and not known:
            self.hparams["classes"] = found
            self.net: Any = None  # or both would be in memory
            self.net = self.build()
        elif found:
            _require_same(known, found)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if trained := checkpoint.get("hyper_parameters", {}).get("classes"):
            _require_same(trained, self.hparams["classes"])

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.net(**batch).loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        output = self.net(**batch)
        accuracy = (output.logits.argmax(-1) == batch["labels"]).float().mean()
        metrics = {"val_loss": output.loss, "val_accuracy": accuracy}
        self.log_dict(metrics, prog_bar=True, sync_dist=True, batch_size=len(batch["labels"]))


def _require_same(trained: list[str], found: list[str] | None) -> None:
    if trained != found:
        raise MemOptError(f"The model's classes are {trained}, and the data's are {found}.")
