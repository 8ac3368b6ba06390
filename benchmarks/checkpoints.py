"""Merging a ZeRO checkpoint, beside DeepSpeed's converters and a synced copy.

python -m benchmarks.checkpoints
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.harness import MIB, bare_trainer, free_port, join_ranks, print_table
from lightning_memopt import MemOptStrategy

RANKS = 4
LAYER = (2048, 2048)  # the largest tensor is 16 MiB

# Prints the seconds and the growth of private memory of a call, both from after the imports.
_IN_PROCESS = """
import sys, threading, time, psutil
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from lightning_memopt.checkpoint import aggregate
source, output = sys.argv[2:]
private = lambda: (lambda info: info.rss - info.shared)(psutil.Process().memory_info())
peak = base = private()
worker, start = threading.Thread(target=eval, args=(sys.argv[1], globals())), time.perf_counter()
worker.start()
while worker.is_alive():
    peak = max(peak, private())
    worker.join(0.01)
print(time.perf_counter() - start, peak - base)
"""


class Layers(L.LightningModule):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*LAYER) for _ in range(count))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return sum(layer(batch).square().mean() for layer in self.layers)  # type: ignore[return-value]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def save(rank: int, port: int, stage: Any, layers: int, folder: Path) -> None:
    join_ranks(rank, RANKS, port)
    sharding = {"zero_stage": stage, "zero_backend": "deepspeed", "sharded_checkpoints": True}  # for its converters
    trainer = bare_trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=MemOptStrategy(engine="torch", recompute="off", **sharding),
        max_epochs=1,
    )
    trainer.fit(Layers(layers), DataLoader([torch.ones(1, LAYER[0])], batch_size=None))
    trainer.save_checkpoint(folder / "sharded/last.ckpt")


def save_on_all_ranks(stage: int, layers: int, folder: Path) -> None:
    context, port = multiprocessing.get_context("spawn"), free_port()
    processes = [context.Process(target=save, args=(rank, port, stage, layers, folder)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def run(output: Path, *command: Any) -> tuple[float, str]:
    """Seconds for a whole command whose result is on the disk, and what it printed."""
    for file in output.parent.glob("sharded/**/*.pt"):  # every command finds its input in the page cache
        subprocess.run(["cat", file], stdout=subprocess.DEVNULL, check=True)
    os.sync()
    start = time.perf_counter()
    printed = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return seconds, printed


def merge_in_process(source: Path, output: Path, call: str = "aggregate(source, output)") -> tuple[float, float]:
    seconds, grown = map(float, run(output, sys.executable, "-c", _IN_PROCESS, call, source, output)[1].split())
    return seconds, grown / MIB


def measure(stage: int, layers: int, folder: Path) -> dict[str, str]:
    save_on_all_ranks(stage, layers, folder)
    source, out = folder / "sharded/last.ckpt", folder / "out"
    inner = source / (source / "latest").read_text()
    memopt, python = Path(sys.executable).with_name("memopt"), (sys.executable, "-m")
    weights_file, whole_file = folder / "out.safetensors", folder / "out.ckpt"
    weights = run(weights_file, memopt, "aggregate", source, weights_file)[0]
    to_fp32 = run(out, *python, "deepspeed.utils.zero_to_fp32", source, out, "--safe_serialization")[0]
    whole = run(whole_file, memopt, "aggregate", source, whole_file)[0]
    converter = "deepspeed.checkpoint.ds_to_universal"
    to_universal = run(out, *python, converter, "--input_folder", inner, "--output_folder", out)[0]
    copy = run(out, "cp", "-r", "--reflink=never", source, out)[0]
    merge, grown = merge_in_process(source, whole_file)

    (small := folder / "small").mkdir()
    save_on_all_ranks(stage, max(layers // 10, 1), small)
    grown_small = merge_in_process(small / "sharded/last.ckpt", whole_file)[1]
    return {
        "Weights: `memopt aggregate`, `zero_to_fp32`": pair(weights, to_fp32),
        "Everything: `memopt aggregate`, `ds_to_universal`": pair(whole, to_universal),
        "Everything without start-up, a synced copy": pair(merge, copy),
        "Private memory added; for a tenth of the parameters": f"{grown:.0f} MiB; {grown_small:.0f} MiB",
    }


def pair(ours: float, theirs: float) -> str:
    ratio = f"{theirs / ours:.1f}x as fast" if ours < theirs else f"{ours / theirs:.2f}x as long"
    return f"{ours:.1f} s, {theirs:.1f} s: {ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60, help="of 4.2M parameters each")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 3])
    args = parser.parse_args()
    columns = []
    for stage in args.stages:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            columns.append(measure(stage, args.layers, Path(folder).absolute()))
    title = f"{args.layers * LAYER[0] * LAYER[1] / 1e6:.0f}M parameters"
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table([[title, *(f"Stage {stage}" for stage in args.stages)], *rows])


if __name__ == "__main__":
    main()
