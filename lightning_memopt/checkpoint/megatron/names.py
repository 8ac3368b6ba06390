"""Megatron's files say how a tensor is split only through its name, in Megatron-Core's spelling or the older one."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.hints import Rule
from lightning_memopt.checkpoint.megatron.arguments import MOE_REFUSAL
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError

LAYER = re.compile(r"(?P<stack>(?:\w+\.)*?layers)\.(?P<number>\d+)\.(?P<rest>.+)")
EMBEDDING = re.compile(r"(language_model\.)?embedding\.word_embeddings\.weight")
VOCABULARY = re.compile(r"(.*\.)?((word_embeddings|output_layer)\.(weight|bias)|lm_head\.bias)")
OLDER_MODEL = "language_model."
OUTPUT = "output_layer.weight"
OLDER_TIED_OUTPUT = "word_embeddings_for_head.weight"
ROTARY_BUFFER = "inv_freq"


def _ending_in(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(.*[._])?({'|'.join(patterns)})")


_ROW_LAYERS = r"(attention\.(linear_proj|dense)|mlp\.(linear_fc2|dense_4h_to_h))"
_ROW = _ending_in(rf"{_ROW_LAYERS}\.weight")
_COLUMN = _ending_in(r"attention\.(linear_(qkv|q|kv)|query_key_value|query|key_value)\.(weight|bias)")
_UP = re.compile(r"(?P<mlp>.*mlp)\.(?P<layer>linear_fc1|dense_h_to_4h)\.(weight|bias)")
_DOWN_OF = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_REPLICATED = _ending_in(
    rf"{_ROW_LAYERS}\.bias",
    r"(input|pre_mlp|pre_cross_attn|post_attention|post_inter_attention|final|q|k)_(layer)?norm\.(weight|bias)",
    r"layer_norm_(weight|bias)",
    r"(position|tokentype)_embeddings\.weight",
    r"(word_embeddings\.norm|pooler\.dense|binary_head|lm_head\.(dense|norm|layer_?norm))\.(weight|bias)",
    ROTARY_BUFFER,
)
_EXPERTS = re.compile(r"\b(experts|local_experts|router|deepspeed_moe|moe_state_dict)\b")


def known_rule(name: str, model: Mapping[str, Bundle]) -> Rule | None:
    """`model` has the tensor and its neighbours, all whole or all of one rank."""
    if _REPLICATED.fullmatch(name):
        return "replicated"
    if _ROW.fullmatch(name):
        return Split(1)
    if _COLUMN.fullmatch(name) or VOCABULARY.fullmatch(name) or name == OLDER_TIED_OUTPUT:
        return Split(0)
    if (up := _UP.fullmatch(name)) and (down := model.get(f"{up['mlp']}.{_DOWN_OF[up['layer']]}.weight")):
        # Forks have several flags for a gated MLP. In all of them it halves its width on the way.
        width = down.weight.shape[-1]
        return {width: Split(0), 2 * width: Split(0, (1, 1))}.get(model[name].weight.shape[0])
    return None


def layers(model: Iterable[str]) -> set[tuple[str, int]]:
    """Each layer's stack and number."""
    return {(match["stack"], int(match["number"])) for name in model if (match := LAYER.fullmatch(name))}


def is_weight(name: str) -> bool:
    """Transformer Engine keeps its FP8 scaling state, a further pickle, among the weights."""
    if _EXPERTS.search(name):
        raise CheckpointError(MOE_REFUSAL)
    return "_extra_state" not in name


def flattened(model: Mapping[str, Any], prefix: str = "") -> dict[str, StoredTensor]:
    """The older model's state dict is nested."""
    flat: dict[str, StoredTensor] = {}
    for key, value in model.items():
        if value is None or not is_weight(name := prefix + key):
            continue
        if isinstance(value, dict):
            flat |= flattened(value, f"{name}.")
        elif isinstance(value, StoredTensor):
            flat[name] = value
        else:
            raise CheckpointError(f"its model's entry {name} is not a tensor.")
    return flat


def nested(flat: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """The older model's state dict: a level for each module that has a `state_dict_for_save_checkpoint`."""
    tree: dict[str, Any] = {}
    for name, tensor in flat.items():
        depth = 1 + name.startswith(OLDER_MODEL) + name.startswith(f"{OLDER_MODEL}embedding.")
        *path, key = name.split(".", depth)
        branch = tree
        for part in path:
            branch = branch.setdefault(part, {})
        branch[key] = tensor
    return tree
