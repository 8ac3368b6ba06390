"""A causal language model whose weights stay frozen, with LoRA adapters from `peft`."""

import copy
from pathlib import Path
from typing import Any

import peft
from transformers.pytorch_utils import Conv1D

from lightning_memopt import MemOptError
from lightning_memopt.recipes.base import OptimizerName, Schedule
from lightning_memopt.recipes.causal_lm import CausalLM


class LoraCausalLM(CausalLM):
    """`target_modules` are the ends of the layers' names, a regular expression, or `"all-linear"`."""

    def __init__(
        self,
        pretrained: str | None = None,
        config: dict[str, Any] | None = None,
        learning_rate: float = 2e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 0,
        schedule: Schedule = "constant",
        rank: int = 8,
        alpha: float = 16,
        dropout: float = 0.0,
        target_modules: str | list[str] = "all-linear",
        optimizer: OptimizerName = None,
    ) -> None:
        super().__init__(pretrained, config, learning_rate, weight_decay, warmup_steps, schedule, optimizer)
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=alpha,  # type: ignore[arg-type]
            lora_dropout=dropout,
            target_modules=target_modules,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in self.modules()),
        )
        try:
            self.net: Any = peft.get_peft_model(self.net, settings)
        except ValueError as error:
            raise MemOptError(f"LoRA cannot be added to this model: {error}") from error

    def save_pretrained(self, folder: Path) -> None:
        """The model with the adapters merged in, and the adapters by themselves in `adapter/`."""
        self.net.save_pretrained(str(folder / "adapter"), save_embedding_layers=False)
        copy.deepcopy(self.net).merge_and_unload().save_pretrained(folder)  # merging changes a model for good
