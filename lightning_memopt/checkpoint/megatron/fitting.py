"""Fits a Megatron checkpoint to the live model that carries on from it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_memopt.checkpoint.bundles import bundled, with_bundles
from lightning_memopt.checkpoint.megatron import vocabulary
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.errors import CheckpointError

# What shapes cannot show. The first kind changes what the weights mean; a run may well change the second on purpose.
_STRUCTURE = ("n_head", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
_SETTINGS = (
    *("activation_function", "hidden_act", "layer_norm_epsilon", "rms_norm_eps", "rope_theta", "rope_type", "factor"),
    *("num_experts_per_tok", "norm_topk_prob", "sliding_window"),
)


def pretrained_models(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """The outermost Hugging Face models in `module`, by the prefix of their names."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        return {prefix: module}
    inner = (pretrained_models(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: model for models in inner for name, model in models.items()}


def with_vocabulary(state: LogicalState, rows: int) -> LogicalState:
    """Pads or trims to the model's `rows`, unless that may drop real tokens."""
    model, args = bundled(state.weights, state.optimizers), Args(state.trainer["args"])
    saved = vocabulary.rows_of(model) or rows
    tp = state.topology.get("tensor_parallel", 1)
    is_padding = rows > saved or (not args.get("vocab_size") and vocabulary.padded_size(rows, args, tp) == saved)
    return with_bundles(state, vocabulary.with_rows(model, rows)) if is_padding else state


def compare_configs(saved: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    """Raises if the weights would mean something else. Returns the other differences."""
    saved = {"rope_type": "default", "sliding_window": None, **saved, **saved.get("rope_scaling", {})}
    live = {**live, **(live.get("rope_parameters") or {})}

    def differences(keys: tuple[str, ...]) -> list[str]:
        shared = (key for key in keys if key in saved and key in live)
        return [f"{key}={live[key]!r} where Megatron had {saved[key]!r}" for key in shared if live[key] != saved[key]]

    if conflicts := differences(_STRUCTURE):
        raise CheckpointError(f"The checkpoint does not fit the model, which has {', and '.join(conflicts)}.")
    is_unbalanced = saved.get("router_aux_loss_coef") and live.get("output_router_logits") is False
    return differences(_SETTINGS) + ["output_router_logits=False where Megatron balanced its experts"] * bool(
        is_unbalanced
    )
