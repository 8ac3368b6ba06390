"""Megatron's GPT as a Hugging Face GPT-2, or as a model of the Llama family."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_memopt.checkpoint.bundles import Bundle, bundled, with_bundles
from lightning_memopt.checkpoint.megatron import names, rows
from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.checkpoint.megatron.huggingface_config import config_for
from lightning_memopt.checkpoint.state import LogicalState
from lightning_memopt.checkpoint.tensors import StoredTensor, Strided
from lightning_memopt.errors import CheckpointError, listed

# Each module's role: how Megatron spells it, and what it is called in GPT-2 and in Llama. `{}` is a part of it.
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
}
_LINEAR = ("qkv", "projection", "up", "down")


class _PlusOne(StoredTensor):
    """In float32: 16 bits hold a scale's distance from 1 far better than the scale."""

    def __init__(self, source: StoredTensor) -> None:
        self._source, self.shape, self.dtype = source, source.shape, torch.promote_types(source.dtype, torch.float32)

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._source.read_flat(start, stop).to(self.dtype) + 1


def converted(state: LogicalState) -> tuple[LogicalState, dict[str, Any]]:
    """The weights and moments under Hugging Face's names and in its layout, and the model's configuration."""
    if (args := Args.of_state(state)) is None:
        raise CheckpointError("Only a checkpoint from Megatron can be converted for Hugging Face.")
    model = bundled(state.weights, state.optimizers)
    places = {name: _place(name) for name in model if not name.endswith(names.ROTARY_BUFFER)}
    if strangers := [name for name, place in places.items() if place is None]:
        raise CheckpointError(f"Neither GPT-2 nor the Llama family has a place for {listed(strangers)}.")
    tensors = {place: model[name] for name, place in places.items() if place}
    config = _config(args, tensors)
    is_gpt2 = config["model_type"] == "gpt2"
    result: dict[str, Bundle] = {}
    for (layer, role, kind), bundle in tensors.items():
        if role.endswith("norm") and kind == "weight" and args.value("apply_layernorm_1p", False):
            bundle = replace(bundle, weight=_PlusOne(bundle.weight))  # a shift leaves the moments as they are
        if (module := _MODULES[role][1 if is_gpt2 else 2]) is None:
            raise CheckpointError(f"GPT-2 has no place for {role}.{kind} of layer {layer}.")
        stack = "" if layer is None else f"transformer.h.{layer}." if is_gpt2 else f"model.layers.{layer}."
        parts = [("", _for_gpt2(role, bundle, args))] if is_gpt2 else _for_llama(role, bundle, args)
        result |= {f"{stack}{module.format(part)}.{kind}": piece for part, piece in parts}
    return with_bundles(state, result), config


def _place(name: str) -> tuple[int | None, str, str] | None:
    """The layer, the module's role, and `weight` or `bias`."""
    name = name.removeprefix(names.OLDER_MODEL)
    layer = names.LAYER.fullmatch(name)
    for role, (spelling, _, _) in _MODULES.items():
        match = re.fullmatch(f"(?:{spelling})(?P<kind>weight|bias)", layer["rest"] if layer else name)
        if match and (role, match["kind"]) != ("output", "bias"):
            return int(layer["number"]) if layer else None, role, match["kind"]
    return None


def _config(args: Args, tensors: dict[tuple[int | None, str, str], Bundle]) -> dict[str, Any]:
    shapes: dict[str, torch.Size] = {}
    for (layer, role, kind), bundle in tensors.items():
        if shapes.setdefault(f"{role}.{kind}", bundle.weight.shape) != bundle.weight.shape or not bundle.weight.numel:
            raise CheckpointError(f"The {role} {kind} of layer {layer} is empty, or unlike that of the first layer.")
    dimensions = {"norm": 1} | dict.fromkeys(("tokens", *_LINEAR), 2)
    if lacking := [role for role, count in dimensions.items() if len(shapes.get(f"{role}.weight", ())) != count]:
        raise CheckpointError(f"The model is no GPT: it has no weight for {listed(lacking)}.")
    head_size = shapes["projection.weight"][1] // args.heads
    if shapes["qkv.weight"][0] != (args.heads + 2 * args.query_groups) * head_size or args.heads % args.query_groups:
        raise CheckpointError(
            f"The fused attention weight of shape {list(shapes['qkv.weight'])} does not fit {args.heads} heads in "
            f"{args.query_groups} query groups."
        )
    if shapes["up.weight"][0] != shapes["down.weight"][1] * (2 if args.get("swiglu") else 1):
        raise CheckpointError(f"The MLP's shapes do not fit swiglu={args.get('swiglu')}, the only gate that is known.")
    return config_for(args, shapes, layers=len({layer for layer, _, _ in tensors} - {None}), head_size=head_size)


def _attention_spans(fused: StoredTensor, args: Args) -> dict[str, list[tuple[int, int]]]:
    """Each query group has its query heads, then one of keys and one of values."""
    groups, queries = args.query_groups, args.heads // args.query_groups
    size = fused.shape[0] // (groups * (queries + 2))
    heads = {"q": (0, queries), "k": (queries, 1), "v": (queries + 1, 1)}
    return {
        part: [((group * (queries + 2) + first) * size, count * size) for group in range(groups)]
        for part, (first, count) in heads.items()
    }


def _for_gpt2(role: str, bundle: Bundle, args: Args) -> Bundle:
    if role == "qkv":
        spans = [span for part in _attention_spans(bundle.weight, args).values() for span in part]
        bundle = bundle.map(partial(rows.gathered, spans=spans))
    if role in _LINEAR and len(shape := bundle.weight.shape) == 2:  # `Conv1D` is `[in, out]`
        bundle = bundle.map(lambda tensor: Strided(tensor, shape[::-1], [1, shape[1]]))
    return bundle


def _for_llama(role: str, bundle: Bundle, args: Args) -> Iterator[tuple[str, Bundle]]:
    half = bundle.weight.shape[0] // 2
    fused = {"gate": [(0, half)], "up": [(half, half)]} if role == "up" else {}
    fused = _attention_spans(bundle.weight, args) if role == "qkv" else fused
    pieces = {part: bundle.map(partial(rows.gathered, spans=spans)) for part, spans in fused.items()} or {"": bundle}
    for part, piece in pieces.items():
        heads = {"q": args.heads, "k": args.query_groups, "q_norm": 1, "k_norm": 1}.get(part or role)
        if heads and args.get("rotary_interleaved"):  # Hugging Face rotates a head's first half against its second
            piece = piece.map(partial(rows.deinterleaved, heads=heads, parts=2, name=role))
        yield part, piece
