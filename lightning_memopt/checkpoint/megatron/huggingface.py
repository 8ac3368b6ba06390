"""Megatron's GPT as a Hugging Face GPT-2, or as a model of the Llama family, with or without experts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memopt.checkpoint.bundles import Bundle, bundled, with_bundles
from lightning_memopt.checkpoint.megatron import huggingface_config, names, rows
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.huggingface_config import Sizes
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor, Strided
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError, listed

# Each module's role: how Megatron spells it, and what it is called in GPT-2 and in Llama. `{}` is a part of it,
# and `#` an expert's number.
_MODULES = {
    "tokens": (r"embedding\.word_embeddings\.", "transformer.wte", "model.embed_tokens"),
    "positions": (r"embedding\.position_embeddings\.", "transformer.wpe", None),
    "norm": (r"(decoder|encoder|transformer)\.final_(layer)?norm\.", "transformer.ln_f", "model.norm"),
    "output": (r"output_layer\.", "lm_head", "lm_head"),
    "attention_norm": (r"input_(layer)?norm\.|self_attention\.linear_qkv\.layer_norm_", "ln_1", "input_layernorm"),
    "qkv": (r"(self_)?attention\.(linear_qkv|query_key_value)\.", "attn.c_attn", "self_attn.{}_proj"),
    "q_norm": (r"self_attention\.q_layernorm\.", None, "self_attn.q_norm"),
    "k_norm": (r"self_attention\.k_layernorm\.", None, "self_attn.k_norm"),
    "projection": (r"(self_)?attention\.(linear_proj|dense)\.", "attn.c_proj", "self_attn.o_proj"),
    "mlp_norm": (
        r"(pre_mlp|post_attention)_(layer)?norm\.|mlp\.linear_fc1\.layer_norm_",
        "ln_2",
        "post_attention_layernorm",
    ),
    "up": (r"mlp\.(linear_fc1|dense_h_to_4h)\.", "mlp.c_fc", "mlp.{}_proj"),
    "down": (r"mlp\.(linear_fc2|dense_4h_to_h)\.", "mlp.c_proj", "mlp.down_proj"),
    "router": (r"mlp\.router\.", None, "mlp.gate"),
    "expert_up": (r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.linear_fc1\.", None, "mlp.experts.#.{}_proj"),
    "expert_down": (r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.linear_fc2\.", None, "mlp.experts.#.down_proj"),
}
_SPELLINGS = {role: re.compile(f"(?:{own[0]})(?P<kind>weight|bias)") for role, own in _MODULES.items()}
_IN_MIXTRAL = {"mlp.": "block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_OF_EXPERTS = ("router", "expert_up", "expert_down")
_LINEAR = ("qkv", "projection", "up", "down")


class _Place(NamedTuple):
    layer: int | None
    expert: int | None
    role: str
    kind: str  # `weight` or `bias`


class _PlusOne(StoredTensor):
    """In float32: 16 bits hold a scale's distance from 1 far better than the scale."""

    def __init__(self, source: StoredTensor) -> None:
        self._source, self.shape, self.dtype = source, source.shape, torch.promote_types(source.dtype, torch.float32)
        self.sources = [source]

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._source.read_flat(start, stop).to(self.dtype) + 1


def converted(state: LogicalState) -> tuple[LogicalState, dict[str, Any]]:
    """The weights and moments under Hugging Face's names and in its layout, and the model's configuration."""
    if (args := Args.of_state(state)) is None:
        raise CheckpointError("Only a checkpoint from Megatron can be converted for Hugging Face.")
    model = bundled(state.weights, state.optimizers)
    places = {name: _place(name) for name in model if not name.endswith(names.ROTARY_BUFFER)}
    if strangers := [name for name, place in places.items() if place is None]:
        raise UnknownCheckpointError(
            f"None of Hugging Face's GPT-2, Llama, Qwen and Mixtral has a place for {listed(strangers)}."
        )
    tensors = {place: model[name] for name, place in places.items() if place}
    huggingface_config.require_known_computation(args, has_experts=any(place.role == "router" for place in tensors))
    args.require(*huggingface_config.needed_arguments(args, model))
    config = huggingface_config.config_for(args, sizes := _sizes(args, tensors))
    is_gpt2 = config["model_type"] == "gpt2"
    result: dict[str, Bundle] = {}
    for (layer, expert, role, kind), bundle in tensors.items():
        if role.endswith("norm") and kind == "weight" and args.is_on("apply_layernorm_1p"):
            bundle = replace(bundle, weight=_PlusOne(bundle.weight))  # a shift leaves the moments as they are
        if (module := _MODULES[role][1 if is_gpt2 else 2]) is None:
            raise CheckpointError(f"GPT-2 has no place for {role}.{kind} of layer {layer}.")
        stack = "" if layer is None else f"transformer.h.{layer}." if is_gpt2 else f"model.layers.{layer}."
        for part, piece in [("", _for_gpt2(role, bundle, sizes))] if is_gpt2 else _for_llama(role, bundle, sizes, args):
            name = module.format(part).replace("#", str(expert))
            for usual, own in _IN_MIXTRAL.items() if config["model_type"] == "mixtral" else ():
                name = name.replace(usual, own)
            result[f"{stack}{name}.{kind}"] = piece
    state = replace(state, caveats=state.caveats + huggingface_config.caveats(args, config))
    return with_bundles(state, result), config


def _place(name: str) -> _Place | None:
    name = name.removeprefix(names.OLDER_MODEL)
    layer = names.LAYER.fullmatch(name)
    for role, spelling in _SPELLINGS.items():
        match = spelling.fullmatch(layer["rest"] if layer else name)
        if match and (role, match["kind"]) != ("output", "bias"):
            expert = match.groupdict().get("expert")
            return _Place(int(layer["number"]) if layer else None, int(expert) if expert else None, role, match["kind"])
    return None


def _sizes(args: Args, tensors: dict[_Place, Bundle]) -> Sizes:
    shapes: dict[str, torch.Size] = {}
    for (layer, _, role, kind), bundle in tensors.items():
        if shapes.setdefault(f"{role}.{kind}", bundle.weight.shape) != bundle.weight.shape or not bundle.weight.numel:
            raise CheckpointError(f"The {role} {kind} of layer {layer} is empty, or unlike that of the first layer.")
    layers = {place.layer for place in tensors if place.layer is not None}
    dense = sorted(layers - {place.layer for place in tensors if place.role == "router"})
    matrices = ["tokens", "qkv", "projection", *["up", "down"] * bool(dense), *_OF_EXPERTS * (len(dense) < len(layers))]
    dimensions = dict.fromkeys(("norm", "attention_norm", "mlp_norm"), 1) | dict.fromkeys(matrices, 2)
    if lacking := [role for role, count in dimensions.items() if len(shapes.get(f"{role}.weight", ())) != count]:
        raise CheckpointError(f"The model is no GPT: it has no weight for {listed(lacking)}.")
    _require_like_layers(tensors, layers, dense, experts=shapes.get("router.weight", [0])[0])

    queries, fused = shapes["projection.weight"][1], shapes["qkv.weight"][0]
    heads = args.size("num_attention_heads", max(1, queries // args.size("kv_channels", queries)))
    head_size = queries // heads
    groups = (fused - queries) // (2 * head_size) if head_size else 0
    said = Args(args, num_attention_heads=heads).query_groups
    if groups < 1 or heads % groups or fused != (heads + 2 * groups) * head_size or said not in (None, groups):
        raise CheckpointError(
            f"The fused attention weight of shape {list(shapes['qkv.weight'])} does not fit {heads} heads"
            + (f" in {said} query groups." if said else ".")
        )
    return Sizes(shapes, len(layers), dense, heads, groups, head_size)


def _require_like_layers(tensors: dict[_Place, Bundle], layers: set[int], dense: list[int], experts: int) -> None:
    """`from_pretrained` would fill a gap with random numbers."""
    for role, kind in sorted({(place.role, place.kind) for place in tensors if place.layer is not None}):
        own = dense if role in ("up", "down") else layers.difference(dense) if role in _OF_EXPERTS else layers
        for layer, expert in product(own, range(experts) if role.startswith("expert") else [None]):
            if (layer, expert, role, kind) not in tensors:
                raise CheckpointError(f"Layer {layer} lacks the {role} {kind} that the other layers have.")


def _attention_spans(sizes: Sizes) -> dict[str, list[tuple[int, int]]]:
    """Each query group has its query heads, then one of keys and one of values."""
    groups, queries, size = sizes.query_groups, sizes.heads // sizes.query_groups, sizes.head_size
    heads = {"q": (0, queries), "k": (queries, 1), "v": (queries + 1, 1)}
    return {
        part: [((group * (queries + 2) + first) * size, count * size) for group in range(groups)]
        for part, (first, count) in heads.items()
    }


def _for_gpt2(role: str, bundle: Bundle, sizes: Sizes) -> Bundle:
    if role == "qkv":
        spans = [span for part in _attention_spans(sizes).values() for span in part]
        bundle = bundle.map(partial(rows.gathered, spans=spans))
    if role in _LINEAR and len(shape := bundle.weight.shape) == 2:  # `Conv1D` is `[in, out]`
        bundle = bundle.map(lambda tensor: Strided(tensor, shape[::-1], [1, shape[1]]))
    return bundle


def _for_llama(role: str, bundle: Bundle, sizes: Sizes, args: Args) -> Iterator[tuple[str, Bundle]]:
    half = bundle.weight.shape[0] // 2
    fused = {"gate": [(0, half)], "up": [(half, half)]} if role in ("up", "expert_up") else {}
    fused = _attention_spans(sizes) if role == "qkv" else fused
    pieces = {part: bundle.map(partial(rows.gathered, spans=spans)) for part, spans in fused.items()} or {"": bundle}
    for part, piece in pieces.items():
        heads = {"q": sizes.heads, "k": sizes.query_groups, "q_norm": 1, "k_norm": 1}.get(part or role)
        if heads and args.is_on("rotary_interleaved"):  # Hugging Face rotates a head's first half against its second
            piece = piece.map(partial(rows.deinterleaved, heads=heads, parts=2, name=role))
        yield part, piece
