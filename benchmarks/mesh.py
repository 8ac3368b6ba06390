"""Peak memory and traffic of stage 3 on each mesh of four GPUs, counted on the emulator, beside bare FSDP2.

python -m benchmarks.mesh
python -m benchmarks.mesh tensor --accumulation 4

Both sides train one Llama under Lightning, with fused AdamW, whole logits and no recompute. The bare side is
`fully_shard` on each layer, over PyTorch's own tensor parallelism. Figures are of the largest rank, for one update.
"""

import argparse
import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import cuda_emulator
import lightning as L
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import MIB, print_table
from lightning_memopt import MemOptStrategy

RANKS, VOCABULARY = 4, 2048
MESHES = {"shard": (1, 4, 1), "replicas": (2, 2, 1), "tensor": (1, 2, 2)}  # replicate, shard, tensor
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


class Model(L.LightningModule):
    """Keeps the figures of its latest update."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        sizes = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "num_hidden_layers": args.layers}
        config = LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=args.width // 64, use_cache=False, **sizes)
        self.net: Any = LlamaForCausalLM(config)
        self.count = sum(weight.numel() for weight in self.parameters())

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.net(tokens, labels=tokens).loss

    def on_train_batch_start(self, _: Any, index: int) -> None:
        if index % self.trainer.accumulate_grad_batches == 0:
            torch.cuda.reset_peak_memory_stats()
            self.start = cuda_emulator.counters()

    def on_train_batch_end(self, output: Any, *_: Any) -> None:
        sent = (cuda_emulator.counters() - self.start).collective_bytes
        self.figures = torch.cuda.max_memory_allocated(), sent, float(output["loss"]), self.count

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # PyTorch's fused step takes the weights of one mesh at a time.
        by_mesh: dict[Any, list[Any]] = {}
        for weight in self.parameters():
            by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
        return torch.optim.AdamW([{"params": own} for own in by_mesh.values()], 1e-4, fused=True)


class Bare(Model):
    shape: tuple[int, int, int]

    def configure_model(self) -> None:
        mesh, net = init_device_mesh("cuda", self.shape, mesh_dim_names=("replicate", "shard", "tensor")), self.net
        if self.shape[2] > 1:
            plan: dict[str, Any] = {f"model.layers.*.{name}": ColwiseParallel() for name in COLUMNS}
            plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ROWS}
            plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
            parallelize_module(net, mesh["tensor"], plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())})
        for module in (*net.model.layers, net):
            fully_shard(module, mesh=mesh["replicate", "shard"] if self.shape[0] > 1 else mesh["shard"])

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        super().on_train_batch_start(batch, index)
        self.net.set_requires_all_reduce((index + 1) % self.trainer.accumulate_grad_batches == 0)


def measure(args: argparse.Namespace, shape: tuple[int, int, int], rank: int, *, is_bare: bool) -> tuple[Any, ...]:
    gc.collect()
    torch.cuda.empty_cache()
    L.seed_everything(0, verbose=False)
    model, (_, shards, tensor) = Bare(args) if is_bare else Model(args), shape
    model.shape = shape
    ours = MemOptStrategy(zero_stage=3, zero_group_size=shards, tensor_parallel=tensor, chunked_loss=False)
    generator = torch.Generator().manual_seed(rank // tensor)
    batches: Any = list(torch.randint(VOCABULARY, (2 * args.accumulation, 1, args.tokens), generator=generator))
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "use_distributed_sampler")
    settings: dict[str, Any] = dict.fromkeys(quiet, False) | {"accumulate_grad_batches": args.accumulation}
    strategy = ModelParallelStrategy(RANKS, 1) if is_bare else ours
    trainer = L.Trainer(accelerator="cuda", devices=RANKS, strategy=strategy, max_epochs=1, **settings)
    trainer.fit(model, DataLoader(batches, batch_size=None))
    return model.figures


def on_rank(rank: int, args: argparse.Namespace, name: str, is_bare: bool, port: int, folder: str) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", LOCAL_RANK=str(rank))
    torch.cuda.set_device(rank)
    torch.save(measure(args, MESHES[name], rank, is_bare=is_bare), Path(folder, str(rank)))


def largest(args: argparse.Namespace, name: str, *, is_bare: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (args, name, is_bare, find_free_network_port(), folder), RANKS)
        return list(map(max, zip(*map(torch.load, Path(folder).iterdir()), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("meshes", nargs="*", help=f"of {', '.join(MESHES)}; by default all")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=512, help="a multiple of 128")
    parser.add_argument("--tokens", type=int, default=16, help="few, so that the state dominates")
    parser.add_argument("--accumulation", type=int, default=1)
    args = parser.parse_args()

    rows = [["Mesh", "Formula (MiB)", "Peak", "Over formula", "Bare peak", "Sent (MiB)", "Against bare", "Losses"]]
    for name in args.meshes or MESHES:
        (peak, sent, loss, count), bare = (largest(args, name, is_bare=each) for each in (False, True))
        formula = 16 * count / (RANKS // MESHES[name][0])
        memory = [f"{formula / MIB:,.0f}", f"{peak / MIB:,.0f}", f"{peak / formula - 1:+.0%}", f"{bare[0] / MIB:,.0f}"]
        traffic = [f"{sent / MIB:,.0f}", f"{sent / bare[1]:.2f}x"]
        rows.append([" x ".join(map(str, MESHES[name])), *memory, *traffic, f"{loss:.5f}, {bare[2]:.5f}"])
    print_table(rows)


if __name__ == "__main__":
    main()
