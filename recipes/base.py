"""What the LightningModules share: a Hugging Face model, AdamW, its schedule and the logging."""

import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import lightning as L
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from lightning_memopt import MemOptError
from lightning_memopt.inputs import model_files
from lightning_memopt.recipes import hub
from lightning_memopt.recipes.lossy import bitsandbytes

Schedule = Literal["constant", "linear", "cosine"]
OptimizerName = Literal["adamw", "adamw_8bit"] | None


class HuggingFaceModule(L.LightningModule):
    """Starts from `pretrained`, a Hub name or a folder, or from scratch with `config`, which has a `model_type`.

    A subclass names the `auto_class`, and its `forward` returns a batch's loss. Under `torch.device("meta")` only the
    model's configuration is read.
    """

    auto_class: ClassVar[Any]
    net: Any
    _was_scheduled = False  # the checkpoint's rate is then not the one to go on with

    def __init__(
        self,
        pretrained: str | None = None,
        config: dict[str, Any] | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 0,
        schedule: Schedule = "constant",
        optimizer: OptimizerName = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if (pretrained is None) == (config is None):
            raise MemOptError("Set exactly one of `model.pretrained` and `model.config`.")
        if schedule not in ("constant", "linear", "cosine"):
            raise MemOptError(f"model.schedule={schedule} is not one of constant, linear and cosine.")
        if optimizer not in (None, "adamw", "adamw_8bit"):
            raise MemOptError(f"model.optimizer={optimizer} is neither adamw nor adamw_8bit.")
        for name in ("learning_rate", "weight_decay", "warmup_steps"):
            if self.hparams[name] < 0:
                raise MemOptError(f"model.{name}={self.hparams[name]} must not be negative.")
        self.net = self.build()

    @classmethod
    def input_files(cls, settings: Mapping[str, Any]) -> dict[str, list[Path]]:
        """Returns the files that these arguments would have it read, by argument."""
        return {"pretrained": model_files.local_files(settings.get("pretrained"), model_files.MODEL)}

    def build(self, **changes: Any) -> Any:
        """The model, with `changes` to its configuration. Weights whose shape they change start afresh."""
        if (pretrained := self.hparams["pretrained"]) is None:
            try:
                return self.auto_class.from_config(_configuration({**self.hparams["config"], **changes}))
            except hub.FAILURES as error:
                raise MemOptError(f"`model.config` is not valid: {hub.cause_of(error)}") from error
        with hub.loading("model.pretrained", pretrained) as source:
            if torch.get_default_device().type == "meta":
                return self.auto_class.from_config(AutoConfig.from_pretrained(source, **changes), dtype=torch.float32)
            net = self.auto_class.from_pretrained(
                source, dtype=self.loaded_dtype, ignore_mismatched_sizes=bool(changes), **changes
            )
        if getattr(net, "peft_config", None):
            raise MemOptError(f"model.pretrained={pretrained} is an adapter. Give a model that has it merged in.")
        return net.train()  # `from_pretrained` turns dropout off

    @property
    def loaded_dtype(self) -> torch.dtype | str:
        """Is the dtype in which `from_pretrained` reads the weights."""
        return torch.float32

    def check(self, batch: Any) -> None:
        """Raises if the model cannot take `batch`."""

    def require_fitting(self, tokens: torch.Tensor, length_key: str) -> None:
        """An embedding would raise an index error, which on a GPU names no cause."""
        config = self.net.config.get_text_config()
        if (highest := int(tokens.max())) >= config.vocab_size:
            raise MemOptError(
                f"The data has the token {highest}, and the model's vocabulary has only {config.vocab_size}. "
                "Set `data.tokenizer` to the model's own, or for a new model raise `model.config.vocab_size`."
            )
        positions = None if hasattr(config, "rope_parameters") else getattr(config, "max_position_embeddings", None)
        if positions and tokens.shape[1] > positions > 0:
            raise MemOptError(f"The model takes at most {positions} tokens. Lower `data.{length_key}`.")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._was_scheduled = _is_scheduled(checkpoint.get("hyper_parameters", {}))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.check(batch)
        if self._was_scheduled or _is_scheduled(self.hparams):
            rate = self.hparams["learning_rate"] * self._share_of_learning_rate(batch_idx)
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = rate

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.check(batch)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = self(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.log("learning_rate", optimizer.param_groups[0]["lr"])
        if grad_norm := getattr(self.trainer.strategy, "grad_norm", None):
            self.log("grad_norm_before_clipping", grad_norm())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in trained if weight.ndim > 1]},
            {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        kind = torch.optim.AdamW
        if self.hparams["optimizer"] == "adamw_8bit":
            kind = bitsandbytes("model.optimizer=adamw_8bit").optim.AdamW8bit
        return kind(groups, lr=self.hparams["learning_rate"], weight_decay=self.hparams["weight_decay"])

    def _share_of_learning_rate(self, batch_idx: int) -> float:
        """As the schedules of `transformers`. Those fix the run's length, which changes with the number of devices."""
        step, warmup, schedule = self.global_step, self.hparams["warmup_steps"], self.hparams["schedule"]
        if schedule == "constant":
            return step / warmup if step < warmup else 1
        last = self._last_step(batch_idx)
        if step < warmup:
            return step / warmup
        progress = (step - warmup) / (last - warmup)
        return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2

    def _last_step(self, batch_idx: int) -> int:
        trainer = self.trainer
        limits = [trainer.max_steps] if trainer.max_steps > 0 else []
        if (epochs := trainer.max_epochs or -1) > 0 and math.isfinite(trainer.num_training_batches):
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            left = (epochs - trainer.current_epoch) * per_epoch - batch_idx // trainer.accumulate_grad_batches
            limits.append(self.global_step + left)
        if not limits:
            raise MemOptError(f"model.schedule={self.hparams['schedule']} needs `trainer.max_steps` or `max_epochs`.")
        return min(limits)


def _is_scheduled(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("warmup_steps")) or settings.get("schedule", "constant") != "constant"


def _configuration(settings: dict[str, Any]) -> Any:
    """`transformers` keeps any key without a word, so one that is nearly a known key is taken for a misspelling."""
    if (kind := settings.get("model_type")) not in CONFIG_MAPPING:
        near = difflib.get_close_matches(str(kind), list(CONFIG_MAPPING.keys()), 1)
        raise ValueError(f"model_type={kind} is not known." + "".join(f" Did you mean {name}?" for name in near))
    config = AutoConfig.for_model(**settings)
    known = [name for name in dir(CONFIG_MAPPING[kind]()) if not name.startswith("_")] + list(config.attribute_map)
    for key in (settings.keys() & vars(config).keys()).difference(known):
        for name in difflib.get_close_matches(key, known, 1, cutoff=0.85):
            raise ValueError(f"{kind} has no `{key}`. Did you mean `{name}`?")
    return config
