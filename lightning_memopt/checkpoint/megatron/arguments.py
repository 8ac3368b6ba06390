"""The command-line arguments that Megatron saves as `args`. One that shapes the model and is absent is asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.unpickling import StandIn
from lightning_memopt.errors import CheckpointError, ConfigurationError, UnknownCheckpointError

DEEPSPEED_EXPERTS = "DeepSpeed's mixture-of-experts layouts are not supported."
# Among Megatron's own `args`, a switch is absent only if that release did not have it. Other sources may omit any.
IS_PARTIAL = "memopt_args_are_partial"

_ALIASES = {  # from older releases, and from Megatron-Core's configs
    "model_parallel_size": "tensor_model_parallel_size",
    "layernorm_epsilon": "norm_epsilon",
    "rope_theta": "rotary_base",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_moe_experts": "num_experts",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
_UNEVEN_PIPELINES = (
    *("virtual_pipeline_model_parallel_size", "num_layers_per_virtual_pipeline_stage"),
    *("num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)


class Args(dict[str, Any]):
    @classmethod
    def of_file(
        cls, saved: Mapping[str, Any], overrides: Mapping[str, Any], run_config: Mapping[str, Any] | None = None
    ) -> "Args":
        found = saved.get("args") or {}
        own = found.attributes if isinstance(found, StandIn) else found
        args = cls({} if own else {IS_PARTIAL: True})
        spellings = {_letters(name): name for name in (*(run_config or ()), *own)}
        for name in overrides:
            if spellings.get(_letters(name), name) != name:
                raise ConfigurationError(f"Megatron has no argument `{name}`. It has `{spellings[_letters(name)]}`.")
        for source in (run_config or {}, own, overrides):
            args |= source
            for old, new in _ALIASES.items():
                if old in source and source.get(new) is None and (source[old] is not None or new not in args):
                    args[new] = source[old]
        if isinstance(experts := args.get("num_experts"), list) and max(experts) > 1:  # in which 1 means none
            raise UnknownCheckpointError(DEEPSPEED_EXPERTS)
        return args

    @classmethod
    def of_state(cls, state: LogicalState) -> "Args | None":
        """None unless `state` came from Megatron, directly or by way of a merged file."""
        saved = state.trainer.get("args") if "checkpoint_version" in state.trainer else None
        is_megatrons = isinstance(saved, dict) and state.format.startswith(("Megatron", "Lightning"))
        return cls.of_file(state.trainer, {}) if is_megatrons else None

    def lacking(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if self.get(name) is None]

    def require(self, *names: str, afterwards: str = "") -> None:
        if lacking := self.lacking(names):
            options = " ".join(f"--arg {name}=VALUE" for name in lacking)
            raise UnknownCheckpointError(
                f"The checkpoint does not record Megatron's {', '.join(f'`{name}`' for name in lacking)}. "
                f"Give {options}, or the same as megatron_args={{'{lacking[0]}': VALUE}}.{afterwards}"
            )

    def size(self, name: str, default: int | None = None) -> int:
        if type(value := self._value(name, default)) is not int or value < 1:
            raise CheckpointError(f"Megatron's argument `{name}` is {value!r}, which is no size.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        if type(value := self._value(name, default)) not in (int, float) or not 0 <= value < float("inf"):
            raise CheckpointError(f"Megatron's argument `{name}` is {value!r}, which is not a number from 0 up.")
        return float(value)

    def is_on(self, name: str) -> bool:
        if (value := self.get(name)) not in (None, False, True):
            raise CheckpointError(f"Megatron's argument `{name}` is {value!r}, which is neither true nor false.")
        return bool(value)

    def _value(self, name: str, default: Any) -> Any:
        if default is None:
            self.require(name)
        return default if self.get(name) is None else self[name]

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def query_groups(self) -> int | None:
        """Returns None if they do not say."""
        if self.get("group_query_attention"):  # else `num_query_groups` has an unused default of 1
            return self.size("num_query_groups") if self.get("num_query_groups") else None
        is_said = "num_key_value_heads" in self or "group_query_attention" in self
        return self.size("num_key_value_heads", self.heads) if is_said else None

    def for_topology(self, tp: int, pp: int) -> "Args":
        """For equal stages, none of them virtual, that each have all of their experts as separate modules."""
        args = Args({name: None if name in _UNEVEN_PIPELINES else value for name, value in self.items()})
        args.pop("model_parallel_size", None)
        args.update(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)
        changed = {"transformer_pipeline_model_parallel_size": pp, "expert_tensor_parallel_size": tp}
        changed |= {"expert_model_parallel_size": 1, "moe_grouped_gemm": False, "moe_use_legacy_grouped_gemm": False}
        return Args(args | {name: value for name, value in changed.items() if name in args})


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, str(name).lower()))
