"""Megatron's older model, made from a Hugging Face GPT-2 by a description of the format. Its code needs CUDA."""

from argparse import Namespace
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

HEADS, WIDTH, LAYERS, TOKENS = 4, 16, 4, 50


def gpt2(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": 8, "vocab_size": TOKENS}
    model = GPT2LMHeadModel(GPT2Config(**sizes | {"bos_token_id": None, "eos_token_id": None} | settings))
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model.eval()


def arguments(tp, pp, **more):
    sizes = {"num_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": HEADS, "vocab_size": TOKENS}
    layout = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "make_vocab_size_divisible_by": 8}
    return Namespace(**sizes | layout | {"bias_gelu_fusion": True, "layernorm_epsilon": 1e-5} | more)


def embedding(weights, rank, tp):
    words = weights["transformer.wte.weight"]
    padded = torch.cat([words, torch.full((-TOKENS % (8 * tp), WIDTH), 7.0)])
    return {
        "word_embeddings.weight": padded.chunk(tp)[rank],
        "position_embeddings.weight": weights["transformer.wpe.weight"],
    }


def layer(weights, number, rank, tp, version=3.0):
    own = {
        name.split(".", 3)[3]: value for name, value in weights.items() if name.startswith(f"transformer.h.{number}.")
    }

    def qkv(fused):
        by_head = fused.reshape(3, HEADS, WIDTH // HEADS, -1).chunk(tp, 1)[rank]
        order = {0: (0, 1, 2, 3), 1: (1, 2, 0, 3)}.get(version, (1, 0, 2, 3))
        return by_head.permute(order).reshape(-1, *fused.shape[1:])

    attention = "attention" if version < 3 else "self_attention"
    tensors = {
        "input_layernorm.weight": own["ln_1.weight"],
        "input_layernorm.bias": own["ln_1.bias"],
        f"{attention}.query_key_value.weight": qkv(own["attn.c_attn.weight"].T),
        f"{attention}.query_key_value.bias": qkv(own["attn.c_attn.bias"]),
        f"{attention}.dense.weight": own["attn.c_proj.weight"].chunk(tp)[rank].T,
        f"{attention}.dense.bias": own["attn.c_proj.bias"],
        "post_attention_layernorm.weight": own["ln_2.weight"],
        "post_attention_layernorm.bias": own["ln_2.bias"],
        "mlp.dense_h_to_4h.weight": own["mlp.c_fc.weight"].T.chunk(tp)[rank],
        "mlp.dense_h_to_4h.bias": own["mlp.c_fc.bias"].chunk(tp)[rank],
        "mlp.dense_4h_to_h.weight": own["mlp.c_proj.weight"].chunk(tp)[rank].T,
        "mlp.dense_4h_to_h.bias": own["mlp.c_proj.bias"],
    }
    return {name: tensor.contiguous().clone() for name, tensor in tensors.items()}


def final_norm(weights):
    return {kind: weights[f"transformer.ln_f.{kind}"] for kind in ("weight", "bias")}


def stage_model(weights, rank, tp, stage, pp, version=3.0):
    count, embedded = LAYERS // pp, embedding(weights, rank, tp)
    stack = {
        f"layers.{number}.{name}": tensor
        for number in range(count)
        for name, tensor in layer(weights, stage * count + number, rank, tp, version).items()
    }
    model = {"language_model": {}}
    if stage == 0:
        model["language_model"]["embedding"] = {
            name.split(".")[0]: {"weight": value} for name, value in embedded.items()
        }
    model["language_model"]["transformer" if version < 3 else "encoder"] = stack
    if stage == pp - 1:
        stack |= {f"final_layernorm.{kind}": tensor for kind, tensor in final_norm(weights).items()}
        model |= {"word_embeddings_for_head": {"weight": embedded["word_embeddings.weight"]}} if stage else {}
    return model


def write(root, weights, tp, pp=1, version=3.0, **more):
    args = arguments(tp, pp, **more)
    if version < 3:
        args.model_parallel_size = tp
        del args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    for stage in range(pp):
        for rank in range(tp):
            (folder := Path(root, "release", f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (pp > 1))).mkdir(parents=True)
            saved = {"args": args, "iteration": 5, "model": stage_model(weights, rank, tp, stage, pp, version)}
            saved |= {"checkpoint_version": version} if version else {}
            torch.save(saved, folder / "model_optim_rng.pt", _use_new_zipfile_serialization=version >= 3)
    Path(root, "latest_checkpointed_iteration.txt").write_text("release\n")
