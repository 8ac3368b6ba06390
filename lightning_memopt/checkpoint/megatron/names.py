"""Megatron's files say how a tensor is split only through its name, in Megatron-Core's spelling or the older one."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from lightning_memopt.checkpoint.bundles import Bundle
from lightning_memopt.checkpoint.hints import Rule
from lightning_memopt.checkpoint.megatron.arguments import DEEPSPEED_EXPERTS
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError

Model = dict[str, Bundle]

LAYER = re.compile(r"(?P<stack>(?:\w+\.)*?layers)\.(?P<number>\d+)\.(?P<rest>.+)")
EMBEDDING = re.compile(r"(language_model\.)?embedding\.word_embeddings\.weight")
VOCABULARY = re.compile(r"(.*\.)?((word_embeddings|output_layer)\.(weight|bias)|lm_head\.bias)")
EMBEDDING_OR_OUTPUT = re.compile(r"(.*\.)?(word_embeddings(_for_head)?|output_layer)\.weight")
QK_NORM = re.compile(r".*\.[qk]_layernorm\..*")
OF_EXPERTS = re.compile(r"(?P<mlp>.*mlp)\.experts\.(?P<rest>.+)")  # in any implementation
EXPERT = re.compile(r"(?P<mlp>.*mlp)\.experts\.local_experts\.(?P<number>\d+)\.(?P<rest>.+)")  # once merged
ROUTER = "router.weight"
OLDER_MODEL = "language_model."
OUTPUT = "output_layer.weight"
OLDER_TIED_OUTPUT = "word_embeddings_for_head.weight"
ROTARY_BUFFER = "inv_freq"
BUFFERS = (ROTARY_BUFFER, "router.expert_bias")

_T = TypeVar("_T")


def _ending_in(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(.*[._])?({'|'.join(patterns)})")


_MLP = r"mlp(?:\.experts\.local_experts\.\d+|\.shared_experts)?"
_ROW_LAYERS = rf"(attention\.(linear_proj|dense)|{_MLP}\.(linear_fc2|dense_4h_to_h))"
_ROW = _ending_in(rf"{_ROW_LAYERS}\.weight")
_COLUMN = _ending_in(r"attention\.(linear_(qkv|q|kv)|query_key_value|query|key_value)\.(weight|bias)")
_UP = re.compile(rf"(?P<mlp>.*{_MLP})\.(?P<layer>linear_fc1|dense_h_to_4h)\.(weight|bias)")
_DOWN_OF = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_REPLICATED = _ending_in(
    rf"{_ROW_LAYERS}\.bias",
    r"(input|pre_mlp|pre_cross_attn|post_attention|post_inter_attention|final|q|k)_(layer)?norm\.(weight|bias)",
    r"layer_norm_(weight|bias)",
    r"(position|tokentype)_embeddings\.weight",
    r"(word_embeddings\.norm|pooler\.dense|binary_head|lm_head\.(dense|norm|layer_?norm))\.(weight|bias)",
    r"mlp\.(router\.(weight|bias|expert_bias)|shared_experts\.gate_weight)",
    ROTARY_BUFFER,
)
_OTHER_EXPERTS = re.compile(r"\b(language_model\..*\.router|mlp\.local_experts|deepspeed_moe|moe_state_dict)\b")
_MODULE_ORDER = (
    *("embedding", "word_embeddings", "position_embeddings", "encoder", "decoder", "layers", "final_layernorm"),
    *("output_layer", "input_layernorm", "self_attention", "linear_proj", "linear_qkv", "q_layernorm", "k_layernorm"),
    *("pre_mlp_layernorm", "mlp", "router", "experts", "shared_experts", "gate_weight", "linear_fc1", "linear_fc2"),
    *("layer_norm_weight", "layer_norm_bias", "weight", "bias"),
)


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


def in_module_order(model: Mapping[str, _T]) -> dict[str, _T]:
    """For files that keep no order: optimizer state goes by position when it is written for Megatron again."""
    known = {part: place for place, part in enumerate(_MODULE_ORDER)}

    def place(name: str) -> list[tuple[int, str]]:
        return [(int(part) if part.isdecimal() else known.get(part, len(known)), part) for part in name.split(".")]

    return {name: model[name] for name in sorted(model, key=place)}


def is_weight(name: str) -> bool:
    """Transformer Engine keeps its FP8 scaling state, a further pickle, among the weights."""
    if _OTHER_EXPERTS.search(name):
        raise UnknownCheckpointError(f"{DEEPSPEED_EXPERTS} Nor are those of Megatron's older model.")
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
