"""Converting Megatron's mixture of experts for Hugging Face, beside PyTorch's own merge of the same DCP folder.

python -m benchmarks.experts
"""

import argparse
import tempfile
from pathlib import Path

import torch.distributed as dist

from benchmarks.checkpoints import merge_in_process, pair
from benchmarks.harness import free_port, join_ranks, print_table
from tests.support import megatron_core as core

# The attention and the experts have the shapes of Qwen3-30B-A3B's.
_SHAPES = {"hidden_size": 2048, "num_attention_heads": 32, "num_query_groups": 4, "kv_channels": 128}
_SHAPES |= {"moe_ffn_hidden_size": 768, "vocab_size": 8192}


def save(folder: Path, layers: int, experts: int) -> int:
    """Has megatron-core write it, and returns the count of its parameters."""
    settings = core.MIXTRAL | _SHAPES | {"num_layers": layers, "num_experts": experts}
    with core.running(args := core.arguments(settings | {"qk_layernorm": True, "bf16": True})):
        core.save_dist(folder, args, chunks := core.build(args))
    return sum(weight.numel() for weight in chunks[0].parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, nargs="+", default=[16, 128])
    args = parser.parse_args()
    join_ranks(0, 1, free_port())
    dist.init_process_group("gloo", rank=0, world_size=1)
    rows = [["Experts", "Parameters", "Private memory added: ours, `dcp_to_torch_save`", "Time"]]
    for experts in args.experts:
        with tempfile.TemporaryDirectory(dir=".") as name:
            source, output = Path(name, "saved").absolute(), Path(name, "output").absolute()
            parameters = save(source, args.layers, experts)
            ours = merge_in_process(source, output, "aggregate(source, output, to='huggingface')")
            theirs = merge_in_process(source, output, "dcp_to_torch_save(source, output)")
        memory = f"{ours[1]:,.0f} MiB, {theirs[1]:,.0f} MiB"
        rows.append([str(experts), f"{parameters / 1e6:,.0f}M", memory, pair(ours[0], theirs[0])])
    print_table(rows)


if __name__ == "__main__":
    main()
