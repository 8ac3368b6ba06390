"""Gives tensor-parallel rules for Hugging Face models: the plans that they declare, and ours for GPT-2 and BART."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.tensor.rules import Rule, Style, UndividedError, can_split_vocabulary, targets

_COLUMN, _ROW, _SHARED, _DIVIDE = map(Rule, (Style.COLUMN, Style.ROW, Style.SHARED, Style.DIVIDE))

_STYLES = {
    "colwise": Style.COLUMN,
    "unit_colwise": Style.COLUMN,
    "colwise_gather_output": Style.GATHERED_COLUMN,
    "rowwise": Style.ROW,
    "unit_rowwise": Style.ROW,
    "rowwise_split_input": Style.SCATTERED_ROW,
    "replicated_with_grad_allreduce": Style.SHARED,
    "mla_kv_a_proj": Style.SHARED_TAIL,
}
_REPLICATED_STYLES = {"embedding_rowwise", "embedding_colwise", "replicate", "local_params"}
_EXPERTS = "moe_tp_experts"
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")

_BART_MLP = {"fc1": _COLUMN, "fc2": _ROW}
_BY_CLASS = {
    "GPT2Attention": {"c_attn": Rule(Style.COLUMN, (1, 1, 1)), "c_proj": _ROW, "split_size": _DIVIDE},
    "GPT2MLP": {"c_fc": _COLUMN, "c_proj": _ROW},
    "BartAttention": {"q_proj": _COLUMN, "k_proj": _COLUMN, "v_proj": _COLUMN, "out_proj": _ROW},
    "BartEncoderLayer": _BART_MLP,
    "BartDecoderLayer": _BART_MLP,
}
_GPT2_CROSS_ATTENTION = {"c_attn": Rule(Style.COLUMN, (1, 1)), "q_attn": _COLUMN}
_GATED_MLP = {"gate_proj": _COLUMN, "up_proj": _COLUMN, "down_proj": _ROW}

# What some declared plans overlook, as they were written for inference.
_ACTS_ON_OUTPUT_OF = {"q_proj": "q_norm", "k_proj": "k_norm", "up_proj": "act_fn"}
_NEEDS_ALL_HEADS = "DogeAttention"


def known_rules(model: nn.Module, size: int) -> dict[str, Rule]:
    """Returns the rules for the Hugging Face models anywhere in `model`, by full name."""
    rules: dict[str, Rule] = {}
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for prefix, module in modules:
        own = _of_class(module)
        if _is_hugging_face(module, "PreTrainedModel") and module.tp_plan:
            own = dict(_declared(module)) or dict(_gated_mlps(module)) or dict(_projections(module, size))
        if _is_hugging_face(module, "PreTrainedModel"):
            own = own | dict.fromkeys(_vocabularies(module, size), Rule(Style.VOCABULARY))
        rules |= {f"{prefix}.{name}".lstrip("."): rule for name, rule in own.items()}
    for name in [name for name, rule in rules.items() if rule.style is Style.COLUMN]:
        prefix, _, child = name.rpartition(".")
        parent = model.get_submodule(prefix)
        _require_heads_divide(name, parent, child, size)
        rules |= {f"{prefix}.{count}": _DIVIDE for count in _HEAD_COUNTS if type(vars(parent).get(count)) is int}
        if isinstance(getattr(parent, follower := _ACTS_ON_OUTPUT_OF.get(child, ""), None), nn.Module):
            is_by_head = getattr(getattr(getattr(parent, follower), "weight", None), "ndim", 1) == 2  # as Cohere's
            rules |= {f"{prefix}.{follower}.weight": _COLUMN} if is_by_head else {f"{prefix}.{follower}": _SHARED}
    return rules


def _is_hugging_face(module: nn.Module, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("transformers.") for base in type(module).__mro__)


def _of_class(module: nn.Module) -> dict[str, Rule]:
    rules = next((rules for name, rules in _BY_CLASS.items() if _is_hugging_face(module, name)), {})
    return rules | _GPT2_CROSS_ATTENTION if rules and hasattr(module, "q_attn") else rules


def _declared(module: Any) -> Iterator[tuple[str, Rule]]:
    experts = tuple(pattern for pattern, style in module.tp_plan.items() if style == _EXPERTS)
    plan = {pattern: style for pattern, style in module.tp_plan.items() if not pattern.startswith(experts)}
    replicated = _replicated_weights(module)
    for name, target in targets(module):
        style = plan.get(name) or plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))
        if style is None or style in _REPLICATED_STYLES:
            continue
        if isinstance(target, nn.Module) and not replicated.isdisjoint(target.parameters()):
            continue
        if style not in _STYLES:
            raise ConfigurationError(
                f"The plan of {type(module).__name__} has the style {style!r} for {name}, which is not supported. "
                "Pass `tensor_parallel_plan`."
            )
        if _STYLES[style] is Style.SHARED_TAIL:  # the rotary part of a latent key
            tail = module.get_submodule(name.rpartition(".")[0]).qk_rope_head_dim
            yield name, Rule(Style.SHARED_TAIL, (target.out_features - tail, tail))
        else:
            yield name, Rule(_STYLES[style])


def _vocabularies(model: Any, size: int) -> list[str]:
    """Returns the names of the token embedding and of the head."""
    layers = [model.get_output_embeddings()]
    with suppress(NotImplementedError):
        layers.append(model.get_input_embeddings())
    found = (each for each in model.named_modules() if each[1] in layers and can_split_vocabulary(each[1]))
    return [name for name, layer in found if len(layer.weight) >= size]


def _gated_mlps(model: nn.Module) -> Iterator[tuple[str, Rule]]:
    """Yields rules for the gated MLPs of a model whose plan names nothing but its vocabulary."""
    for prefix, module in model.named_modules():
        owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
        if owners == _GATED_MLP.keys():
            yield from ((f"{prefix}.{name}", rule) for name, rule in _GATED_MLP.items())


def _projections(model: nn.Module, size: int) -> Iterator[tuple[str, Rule]]:
    """Yields a gathered column for each projection, which suits whatever reads its output. It is the last resort."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and name.endswith("_proj") and module.out_features % size == 0:
            yield name, Rule(Style.GATHERED_COLUMN)


def _replicated_weights(model: Any) -> set[nn.Parameter]:
    """Returns the weights for which the declared plan does not count: chiefly embeddings and the head."""
    owners = [model.get_output_embeddings()]
    owners += [
        each for each in model.modules() if isinstance(each, nn.Embedding) or _is_hugging_face(each, _NEEDS_ALL_HEADS)
    ]
    return {weight for owner in owners if isinstance(owner, nn.Module) for weight in owner.parameters()}


def _require_heads_divide(name: str, parent: nn.Module, child: str, size: int) -> None:
    """Raises if a shard would end inside an attention head, which can happen although the width divides."""
    width = getattr(getattr(parent, child), "out_features", 0)
    head = getattr(parent, "head_dim", None) or getattr(parent, "head_size", None)
    head = head and 3 * head if child == "query_key_value" else head
    if head and child.startswith(("q", "k", "v")) and width % head == 0 and width // head % size:
        raise UndividedError(f"the {width // head} attention heads of {name}")
