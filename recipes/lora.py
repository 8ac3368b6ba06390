"""A causal language model whose weights stay frozen, with LoRA adapters from `peft`."""

from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from lightning_memopt import MemOptError
from lightning_memopt.recipes import lossy
from lightning_memopt.recipes.base import OptimizerName, Schedule
from lightning_memopt.recipes.causal_lm import CausalLM
from lightning_memopt.recipes.frozen import WithoutFrozenWeights
from lightning_memopt.recipes.lossy import FrozenDtype
from lightning_memopt.recipes.merging import save_with_adapters
from lightning_memopt.recipes.pretrained import save_pretrained


class LoraCausalLM(WithoutFrozenWeights, CausalLM):
    """`target_modules` are the ends of the layers' names, a regular expression, or `"all-linear"`.

    With `rank=None` there are no adapters, and every weight is trained.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        config: dict[str, Any] | None = None,
        learning_rate: float = 2e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 0,
        schedule: Schedule = "constant",
        rank: int | None = 8,
        alpha: float = 16,
        dropout: float = 0.0,
        target_modules: str | list[str] = "all-linear",
        optimizer: OptimizerName = None,
        frozen_dtype: FrozenDtype = None,
    ) -> None:
        if frozen_dtype not in (None, "bfloat16", "nf4"):
            raise MemOptError(f"model.frozen_dtype={frozen_dtype} is neither bfloat16 nor nf4.")
        if frozen_dtype and rank is None and not self.has_reference:
            raise MemOptError(f"model.frozen_dtype={frozen_dtype} is for a frozen base. Set `model.rank` for LoRA.")
        super().__init__(pretrained, config, learning_rate, weight_decay, warmup_steps, schedule, optimizer)

    @property
    def has_reference(self) -> bool:
        """Tells whether a frozen copy stands beside a model that is trained in full."""
        return False

    @property
    def has_adapters(self) -> bool:
        return self.hparams["rank"] is not None

    @property
    def loaded_dtype(self) -> torch.dtype | str:
        """Is never wider than need be, so that a base that is to be small is not first held in 32 bits."""
        dtypes: dict[FrozenDtype, torch.dtype | str] = {None: torch.float32, "bfloat16": torch.bfloat16, "nf4": "auto"}
        return dtypes[self.hparams["frozen_dtype"] if self.has_adapters else None]

    def build(self, **changes: Any) -> Any:
        net = super().build(**changes)
        if not self.has_adapters:
            return net
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.hparams["rank"],
            lora_alpha=self.hparams["alpha"],
            lora_dropout=self.hparams["dropout"],
            target_modules=self.hparams["target_modules"],
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in net.modules()),
        )
        try:
            net = peft.get_peft_model(net, settings)
        except ValueError as error:
            raise MemOptError(f"LoRA cannot be added to this model: {error}") from error
        lossy.store_frozen(net, self.hparams["frozen_dtype"])
        return net

    def parameter_count(self) -> int:
        """Counts a 4-bit layer's weights, and not the bytes and scales that hold them."""
        layers = [each for each in self.modules() if isinstance(each, lossy.Linear4bit)]
        hidden = sum(each.shape.numel() - each.packed.numel() - each.scales.numel() for each in layers)
        return sum(weight.numel() for weight in self.parameters()) + hidden

    def save_pretrained(self, folder: Path) -> None:
        """The model with the adapters merged in, and the adapters by themselves in `adapter/`."""
        if not self.has_adapters:
            save_pretrained(self.net, folder)
            return
        # In a lossy base's few bits much of the adapters would be rounded away.
        save_with_adapters(self.net, folder, torch.float32 if self.hparams["frozen_dtype"] else None)
