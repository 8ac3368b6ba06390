"""The command-line arguments that Megatron saves as `args`."""

from collections.abc import Mapping
from typing import Any

from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError

MOE_REFUSAL = "mixture-of-experts layouts are not supported."

_OLDER_NAMES = {
    "tensor_model_parallel_size": "model_parallel_size",
    "norm_epsilon": "layernorm_epsilon",
    "rotary_base": "rope_theta",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
}
_UNEVEN_PIPELINES = (
    *("virtual_pipeline_model_parallel_size", "num_layers_per_virtual_pipeline_stage"),
    *("num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)


class Args(dict[str, Any]):
    @classmethod
    def of_file(cls, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> "Args":
        found = saved.get("args") or {}
        args = cls({**(found.attributes if isinstance(found, StandIn) else found), **overrides})
        experts = args.get("num_experts") or 0  # Megatron-DeepSpeed has a list, in which 1 means none
        has_experts = max(experts) > 1 if isinstance(experts, list) else experts
        if has_experts or args.size("expert_model_parallel_size", 1) > 1:
            raise CheckpointError(MOE_REFUSAL)
        return args

    @classmethod
    def of_state(cls, state: LogicalState) -> "Args | None":
        """None unless `state` came from Megatron, directly or by way of a merged file."""
        saved = state.trainer.get("args") if "checkpoint_version" in state.trainer else None
        return cls(saved) if isinstance(saved, dict) and state.format.startswith(("Megatron", "Lightning")) else None

    def value(self, name: str, default: Any = None) -> Any:
        """Without a `default`, the argument must be there."""
        candidates = (self.get(name), self.get(_OLDER_NAMES.get(name, name)), default)
        if (value := next((value for value in candidates if value is not None), None)) is None:
            raise CheckpointError(
                f"Megatron's argument `{name}` is not in the checkpoint. "
                f"Give it with --arg {name}=VALUE, or megatron_args={{'{name}': VALUE}}."
            )
        return value

    def size(self, name: str, default: int | None = None) -> int:
        if type(value := self.value(name, default)) is not int or value < 1:
            raise CheckpointError(f"Megatron's argument `{name}` is {value!r}, which is no size.")
        return value

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def query_groups(self) -> int:
        if self.get("group_query_attention"):  # else `num_query_groups` has an unused default of 1
            return self.size("num_query_groups")
        return self.size("num_key_value_heads", self.heads)

    def for_topology(self, tp: int, pp: int) -> "Args":
        """For equal stages, none of them virtual."""
        args = Args({name: None if name in _UNEVEN_PIPELINES else value for name, value in self.items()})
        args.pop("model_parallel_size", None)
        args.update(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)
        if "transformer_pipeline_model_parallel_size" in args:
            args["transformer_pipeline_model_parallel_size"] = pp
        return args
