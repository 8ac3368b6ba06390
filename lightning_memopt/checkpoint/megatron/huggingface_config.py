"""The Hugging Face configuration that computes what Megatron's arguments and tensors describe."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_memopt.checkpoint.megatron import names
from lightning_memopt.checkpoint.megatron.arguments import IS_PARTIAL, Args
from lightning_memopt.errors import CheckpointError, UnknownCheckpointError

Shapes = Mapping[str, Sequence[int]]  # by role and kind, such as "qkv.bias"

# Arguments that change what the model computes without leaving a tensor to show it, with their harmless values.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "parallel_attn", "use_alibi", "use_mup"), False),
    **dict.fromkeys(("multi_latent_attention", "attention_output_gate", "qk_l2_norm", "quick_geglu"), False),
    **dict.fromkeys(("window_size", "no_rope_freq", "softmax_scale", "activation_func_clamp_value"), None),
    **{"glu_activation": None, "glu_linear_offset": 0, "softmax_type": "vanilla", "rotary_percent": 1},
}
_NEUTRAL_FOR_EXPERTS: dict[str, Any] = {
    **dict.fromkeys(("moe_router_group_topk", "moe_router_topk_limited_devices", "moe_expert_capacity_factor"), None),
    **dict.fromkeys(("moe_apply_probs_on_input", "moe_router_force_load_balancing"), False),
    **{"moe_router_score_function": "softmax", "moe_router_topk_scaling_factor": 1},
}
_ONLY_IN_TRAINING = ("hidden_dropout", "moe_z_loss_coeff", "moe_input_jitter_eps")
# Megatron-Bridge's classes and layer specs that leave a GPT as it is. Others may change it in their code.
_PLAIN_CODE = {
    "model_provider": r"(GPT|(Code)?Llama\d*|Mistral|Mixtral|Qwen\d+(P5)?(MoE)?)(Model)?(Provider|Config).*",
    "transformer_layer_spec": r"(.*\.)?(get_gpt_\w+|(default|local|transformer_engine(_full)?)_layer_spec)",
}
_LLAMA3_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}  # fixed in Megatron-Core


@dataclass(frozen=True)
class Sizes:
    """What the tensors show."""

    shapes: Shapes
    layers: int
    dense_layers: list[int]
    heads: int
    query_groups: int
    head_size: int


def needed_arguments(args: Args, weights: Collection[str]) -> list[str]:
    """Returns those that no shape can stand in for, given the names of the `weights`."""
    needed = ["norm_epsilon"] if args.get("kv_channels") else ["num_attention_heads", "norm_epsilon"]
    if not any("position_embeddings." in name for name in weights):
        needed += [] if args.get("use_rotary_position_embeddings") else ["position_embedding_type"]
        if _is_rotary(args) or args.get("position_embedding_type") is None:
            needed += ["rotary_base", "max_position_embeddings", "swiglu"]
            needed += ["rope_scaling_factor"] if args.get("use_rope_scaling") else []
    return needed + ["moe_router_topk"] * any(name.endswith(names.ROUTER) for name in weights)


def require_known_computation(args: Args, *, has_experts: bool) -> None:
    for name, neutral in (_NEUTRAL | (_NEUTRAL_FOR_EXPERTS if has_experts else {})).items():
        if args.get(name) not in (None, neutral):
            raise _no_family(f"{name}={args[name]!r}")
    if has_experts and "sinkhorn" in str(args.get("moe_router_load_balancing_type")):
        raise _no_family("Sinkhorn routing")
    for name, plain in _PLAIN_CODE.items():
        if args.get(name) and not re.fullmatch(plain, str(args[name])):
            raise UnknownCheckpointError(
                f"Megatron-Bridge has built the model with {args[name]}, whose code may change what it computes. "
                f"If you know that it does not, pass --arg {name}=None."
            )


def config_for(args: Args, sizes: Sizes) -> dict[str, Any]:
    is_tied = "output.weight" not in sizes.shapes
    if is_tied and args.is_on("untie_embeddings_and_output_weights"):
        raise CheckpointError("The model's output layer is not tied to its embedding, and its weight is missing.")
    return (_gpt2 if "positions.weight" in sizes.shapes else _llama)(args, sizes) | {
        "vocab_size": sizes.shapes["tokens.weight"][0],
        "tie_word_embeddings": is_tied,
        # These are the tokenizer's to say, and a default might lie outside this vocabulary.
        "bos_token_id": None,
        "eos_token_id": None,
    }


def caveats(args: Args, config: Mapping[str, Any]) -> list[str]:
    """Returns sentences on what the files do not record, and on what the configuration has no place for."""
    is_gpt2, has_experts = config["model_type"] == "gpt2", "num_experts_per_tok" in config
    switches = ["apply_layernorm_1p", "attention_dropout", "hidden_dropout"]
    switches += ["openai_gelu", "bias_gelu_fusion", "squared_relu"] if is_gpt2 else ["rotary_percent", "window_size"]
    switches += [] if is_gpt2 else ["rotary_interleaved", "use_rope_scaling", "rotary_seq_len_interpolation_factor"]
    switches += ["moe_router_pre_softmax", "moe_router_score_function", "moe_router_topk_scaling_factor"] * has_experts
    found = []
    if args.get(IS_PARTIAL) and (unknown := [name for name in switches if name not in args]):
        found.append(
            f"The checkpoint does not record whether the run set {', '.join(unknown)}. The model is converted without "
            "them: give any that it did set with --arg NAME=VALUE, or `megatron_args`."
        )
    training = [] if is_gpt2 else _ONLY_IN_TRAINING[: None if has_experts else 1]
    if lost := [f"{name}={args[name]}" for name in training if args.get(name)]:
        found.append(f"Megatron trained with {', '.join(lost)}, which {config['architectures'][0]} does not have.")
    return found


def _gpt2(args: Args, sizes: Sizes) -> dict[str, Any]:
    shapes = sizes.shapes
    if "router.weight" in shapes:
        raise _no_family("learned positions together with experts")
    hidden, ffn = shapes["down.weight"]
    is_gelu = args.get("activation_func", "gelu") == "gelu" or args.get("openai_gelu") or args.get("squared_relu")
    obstacles = {
        "rotary ones": _is_rotary(args),
        "a gated MLP": shapes["up.weight"][0] != ffn or args.is_on("swiglu"),
        f"the activation {args.get('activation_func')}": not is_gelu,
        "grouped-query attention": sizes.query_groups != sizes.heads,
        "heads that are not a share of the hidden size": sizes.heads * sizes.head_size != hidden,
        "RMSNorm, or linear layers without biases": not {"norm.bias", "qkv.bias", "up.bias"} <= shapes.keys(),
    }
    if obstacle := next(filter(obstacles.__getitem__, obstacles), None):
        raise _no_family(f"learned positions together with {obstacle}")
    # Megatron's fused GELU is the tanh approximation.
    gelu = "gelu_new" if args.is_on("openai_gelu") or args.is_on("bias_gelu_fusion") else "gelu"
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": sizes.layers,
        "n_positions": shapes["positions.weight"][0],
        "n_embd": hidden,
        "n_inner": ffn,
        "n_head": sizes.heads,
        "activation_function": "relu2" if args.is_on("squared_relu") else gelu,
        "layer_norm_epsilon": args.number("norm_epsilon"),
        "embd_pdrop": args.number("hidden_dropout", 0),
        "resid_pdrop": args.number("hidden_dropout", 0),
        "attn_pdrop": args.number("attention_dropout", 0),
    }


def _llama(args: Args, sizes: Sizes) -> dict[str, Any]:
    shapes = sizes.shapes
    if not _is_rotary(args):
        raise _no_family(f"position_embedding_type={args['position_embedding_type']!r} and no learned positions")
    if "norm.bias" in shapes or not args.is_on("swiglu"):
        raise _no_family("rotary positions without both RMSNorm and SwiGLU")
    for prefix in ("", "expert_"):
        if (up := shapes.get(f"{prefix}up.weight")) and up[0] != 2 * shapes[f"{prefix}down.weight"][1]:
            raise CheckpointError("The MLP's shapes do not fit swiglu=True.")
    biases = {role for role in shapes if role.endswith(".bias")}
    family = "Qwen3" if "q_norm.weight" in shapes else "Qwen2" if biases == {"qkv.bias"} else "Llama"
    if family == "Qwen3" and (biases or list(shapes["q_norm.weight"]) != [sizes.head_size]):
        raise _no_family("normalized queries and keys together with biases, or across its heads")
    hidden, ffn = shapes.get("down.weight") or shapes["expert_down.weight"]
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": sizes.layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.query_groups,
        "head_dim": sizes.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": args.number("norm_epsilon"),
        "max_position_embeddings": args.size("max_position_embeddings"),
        "attention_dropout": args.number("attention_dropout", 0),
        "rope_theta": args.number("rotary_base"),
        **_rope_scaling(args),
    }
    if "router.weight" in shapes:
        if biases:
            raise _no_family("experts together with biases")
        return config | _experts(args, sizes, is_qwen=family == "Qwen3")
    return config | (
        {"attention_bias": "qkv.bias" in biases, "mlp_bias": "up.bias" in biases} if family == "Llama" else {}
    )


def _experts(args: Args, sizes: Sizes, *, is_qwen: bool) -> dict[str, Any]:
    count, chosen = sizes.shapes["router.weight"][0], args.size("moe_router_topk")
    if chosen > count:
        raise CheckpointError(f"moe_router_topk={chosen} is more than the model's {count} experts.")
    is_normalized = not args.is_on("moe_router_pre_softmax")  # a softmax over the chosen scores alone
    weights = args.get("moe_aux_loss_coeff")  # a list, with several kinds of balancing
    each = [Args(moe_aux_loss_coeff=own) for own in weights] if isinstance(weights, list) else [args]
    balancing = math.fsum(own.number("moe_aux_loss_coeff", 0) for own in each)
    config = {"num_experts_per_tok": chosen, "router_aux_loss_coef": balancing}
    if is_qwen:
        return config | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": count,
            "moe_intermediate_size": sizes.shapes["expert_down.weight"][1],
            "norm_topk_prob": is_normalized,
            "mlp_only_layers": sizes.dense_layers,
        }
    if sizes.dense_layers or not is_normalized:
        feature = "layers without experts" if sizes.dense_layers else "moe_router_pre_softmax=True"
        raise _no_family(f"{feature}, but not Qwen3's normalized queries and keys")
    return config | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": count}


def _is_rotary(args: Args) -> bool:
    return args.get("position_embedding_type") == "rope" or bool(args.get("use_rotary_position_embeddings"))


def _rope_scaling(args: Args) -> dict[str, Any]:
    stretch = args.number("rotary_seq_len_interpolation_factor", 0)
    if not args.is_on("use_rope_scaling"):
        return {"rope_scaling": {"rope_type": "linear", "factor": stretch}} if stretch else {}
    if stretch:
        raise _no_family("two kinds of rotary scaling at once")
    scaling: dict[str, Any] = {name: args.number(name, fixed) for name, fixed in _LLAMA3_SCALING.items()}
    scaling["original_max_position_embeddings"] = int(scaling.pop("old_context_len"))
    return {"rope_scaling": {"rope_type": "llama3", "factor": args.number("rope_scaling_factor"), **scaling}}


def _no_family(feature: str) -> CheckpointError:
    return UnknownCheckpointError(
        f"The model has {feature}, which none of Hugging Face's GPT-2, Llama, Qwen and Mixtral has."
    )
