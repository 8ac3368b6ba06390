"""The Hugging Face configuration that computes what Megatron's arguments and tensors describe."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_memopt.checkpoint.megatron.arguments import Args
from lightning_memopt.errors import CheckpointError

Shapes = Mapping[str, Sequence[int]]  # by role and kind, such as "qkv.bias"

# Arguments that change what the model computes without leaving a tensor to show it, with their harmless values.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "parallel_attn", "use_alibi", "use_mup"), False),
    **dict.fromkeys(("multi_latent_attention", "attention_output_gate", "qk_l2_norm", "quick_geglu"), False),
    **dict.fromkeys(("window_size", "no_rope_freq", "softmax_scale", "activation_func_clamp_value"), None),
    **{"glu_activation": None, "glu_linear_offset": 0, "softmax_type": "vanilla", "rope_type": "rope"},
    "rotary_percent": 1,
}


def config_for(args: Args, shapes: Shapes, *, layers: int, head_size: int) -> dict[str, Any]:
    for name, neutral in _NEUTRAL.items():
        if args.get(name) not in (None, neutral):
            raise _no_family(f"{name}={args[name]!r}")
    return (_gpt2 if "positions.weight" in shapes else _llama)(args, shapes, layers, head_size) | {
        "vocab_size": shapes["tokens.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        # These are the tokenizer's to say, and a default might lie outside this vocabulary.
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _gpt2(args: Args, shapes: Shapes, layers: int, head_size: int) -> dict[str, Any]:
    hidden, ffn = shapes["down.weight"]
    obstacles = {
        "rotary ones": _is_rotary(args),
        "a gated MLP": args.get("swiglu"),
        "grouped-query attention": args.query_groups != args.heads,
        "heads that are not a share of the hidden size": args.heads * head_size != hidden,
        "RMSNorm, or linear layers without biases": not {"norm.bias", "qkv.bias", "up.bias"} <= shapes.keys(),
    }
    if obstacle := next(filter(obstacles.__getitem__, obstacles), None):
        raise _no_family(f"learned positions together with {obstacle}")
    # Megatron's fused GELU is the tanh approximation.
    gelu = "gelu_new" if args.get("openai_gelu") or args.get("bias_gelu_fusion") else "gelu"
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": layers,
        "n_positions": shapes["positions.weight"][0],
        "n_embd": hidden,
        "n_inner": ffn,
        "n_head": args.heads,
        "activation_function": "relu2" if args.get("squared_relu") else gelu,
        "layer_norm_epsilon": args.value("norm_epsilon", 1e-5),
        "embd_pdrop": args.value("hidden_dropout", 0.1),
        "resid_pdrop": args.value("hidden_dropout", 0.1),
        "attn_pdrop": args.value("attention_dropout", 0.1),
    }


def _llama(args: Args, shapes: Shapes, layers: int, head_size: int) -> dict[str, Any]:
    hidden, ffn = shapes["down.weight"]
    if not _is_rotary(args):
        raise _no_family("neither learned nor rotary positions")
    if "norm.bias" in shapes or not args.get("swiglu"):
        raise _no_family("rotary positions without both RMSNorm and SwiGLU")
    biases = {role for role in shapes if role.endswith(".bias")}
    family = "Qwen3" if "q_norm.weight" in shapes else "Qwen2" if biases == {"qkv.bias"} else "Llama"
    if family == "Qwen3" and biases:
        raise _no_family("normalized queries and keys together with biases")
    config = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": args.heads,
        "num_key_value_heads": args.query_groups,
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": args.value("norm_epsilon", 1e-5),
        "max_position_embeddings": args.size("max_position_embeddings"),
        "attention_dropout": args.value("attention_dropout", 0.0),
        "rope_theta": float(args.value("rotary_base", 10000)),
        **_rope_scaling(args),
    }
    return config | (
        {"attention_bias": "qkv.bias" in biases, "mlp_bias": "up.bias" in biases} if family == "Llama" else {}
    )


def _is_rotary(args: Args) -> bool:
    return args.get("position_embedding_type") == "rope" or bool(args.get("use_rotary_position_embeddings"))


def _rope_scaling(args: Args) -> dict[str, Any]:
    stretch = args.get("rotary_seq_len_interpolation_factor")
    if not args.get("use_rope_scaling"):
        return {"rope_scaling": {"rope_type": "linear", "factor": float(stretch)}} if stretch else {}
    if stretch:
        raise _no_family("two kinds of rotary scaling at once")
    fixed = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_scaling": {"rope_type": "llama3", "factor": float(args.value("rope_scaling_factor", 8)), **fixed}}


def _no_family(feature: str) -> CheckpointError:
    return CheckpointError(f"The model has {feature}, which neither GPT-2 nor the Llama family has in Hugging Face.")
