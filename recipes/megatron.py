"""The Hugging Face model that a Megatron checkpoint describes."""

from typing import Any

from lightning_memopt.checkpoint import huggingface_config
from lightning_memopt.recipes.base import OptimizerName, Schedule
from lightning_memopt.recipes.causal_lm import CausalLM


class MegatronLM(CausalLM):
    """Takes only its shape from `checkpoint`. The weights and the optimizer's state come by `ResumeFromShards`."""

    def __init__(
        self,
        checkpoint: str,
        megatron_args: dict[str, Any] | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 0,
        schedule: Schedule = "constant",
        optimizer: OptimizerName = None,
    ) -> None:
        config = huggingface_config(checkpoint, megatron_args=megatron_args)
        super().__init__(None, config, learning_rate, weight_decay, warmup_steps, schedule, optimizer)
