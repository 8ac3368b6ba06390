"""Trains, saves and resumes 2B parameters through `memopt train`, with only a budget and a folder.

It needs 56 GB of disk in the current folder. `--layers` and `--width` make the model smaller.
"""

import argparse
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import psutil
import torch
import transformers as hf

from benchmarks.harness import MIB, cached_bytes, memory, print_table

# Weights are read in both passes, and gradients written. The update reads all four tensors and writes three.
LEAST_READ, LEAST_WRITTEN = 24, 16  # bytes for each parameter


class Meter(L.Callback):
    """Appends a line for each step to a file. It ends the process after step `last`, which spares the disk a save."""

    def __init__(self, path: str, last: int) -> None:
        self._path, self._last = Path(path), last

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = time.perf_counter(), psutil.Process().io_counters()

    def on_train_batch_end(self, trainer: L.Trainer, model: L.LightningModule, output: Any, *_: Any) -> None:
        (start, before), after = self._start, psutil.Process().io_counters()
        figures = {"step": trainer.global_step, "seconds": time.perf_counter() - start, "loss": output["loss"].item()}
        figures |= {"read": after.read_bytes - before.read_bytes, "written": after.write_bytes - before.write_bytes}
        figures |= {"parameters": sum(map(torch.numel, model.parameters())), "cached": cached_bytes()}
        with self._path.open("a") as file:
            print(json.dumps(figures | {"peak": memory("VmHWM")}), file=file)
        if trainer.global_step == self._last:
            os._exit(0)


def sizes(width: int) -> dict[str, int]:
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 128)
    return {"hidden_size": width, "intermediate_size": 11 * width // 4, **heads}


def disk_rates(folder: Path, size: int) -> tuple[float, float]:
    """Returns the bytes a second that the disk reads and writes in sequence, past the page cache."""
    block, count, rates = mmap.mmap(-1, 32 * MIB), -(-size // (32 * MIB)), []
    block.write(os.urandom(len(block)))
    descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
    for transfer in (os.pwritev, os.preadv):
        start = time.perf_counter()
        moved = sum(transfer(descriptor, [block], index * len(block)) for index in range(count))
        os.fsync(descriptor)
        rates.append(moved / (time.perf_counter() - start))
    os.close(descriptor)
    return rates[1], rates[0]


def compute_seconds(layers: int, width: int, tokens: int) -> float:
    """Extrapolates a step in plain PyTorch, with fused AdamW, from models of one and four layers."""

    def step_seconds(depth: int) -> float:
        net = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=depth, **sizes(width)))
        optimizer, batch = torch.optim.AdamW(net.parameters(), fused=True), torch.randint(256, (1, tokens))
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            net(input_ids=batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    one, four = step_seconds(1), step_seconds(4)
    return one + (layers - 1) * (four - one) / 3


def train(folder: Path, args: argparse.Namespace, steps: int) -> int:
    """Returns the process's peak."""
    settings = {"recipe": "pretrain", "model": "llama_7b", "run_dir": folder / "run", "save_every_minutes": "null"}
    config = sizes(args.width) | {"num_hidden_layers": args.layers}
    settings |= {f"model.config.{key}": value for key, value in config.items()}
    settings |= {"data.path": folder / "text.txt", "data.tokenizer": "null", "data.cache_dir": folder / "cache"}
    settings |= {"data.batch_size": 1, "data.sequence_length": args.tokens, "trainer.limit_val_batches": 0}
    settings |= {"trainer.max_steps": steps, "trainer.accelerator": "cpu", "trainer.enable_progress_bar": False}
    settings |= {"strategy.memory_budget": args.budget, "strategy.offload_path": folder / "swap"}
    settings |= {"+callbacks.meter": f"{{_target_:benchmarks.beyond_memory.Meter,path:'{folder}/steps',last:4}}"}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    timed = subprocess.Popen([sys.executable, "-m", "lightning_memopt", "train", *overrides])
    peak = 0
    while timed.poll() is None:  # `ru_maxrss` would start from this process's own
        status = Path(f"/proc/{timed.pid}/status").read_text().partition("VmHWM:")[2].split()
        peak = 1024 * int(status[0]) if status else peak
        time.sleep(0.2)
    if timed.returncode:
        raise SystemExit(timed.returncode)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=37)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--budget", default="1.5GiB")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=".") as name:
        (folder := Path(name).absolute()).joinpath("text.txt").write_text(" ".join(topics.values()))
        peaks = [train(folder, args, steps) for steps in (2, 4)]
        steps = [json.loads(line) for line in (folder / "steps").read_text().splitlines()]
        reading, writing = disk_rates(folder, 4 * steps[0]["parameters"])
    count, computing = steps[0]["parameters"], compute_seconds(args.layers, args.width, args.tokens)
    on_disk = count * (LEAST_READ / reading + LEAST_WRITTEN / writing)
    print(f"\n{count:,} parameters. Peak: {peaks[0] // MIB:,} MiB with the save, {peaks[1] // MIB:,} MiB resumed.")
    read, written = count * LEAST_READ / 1e9, count * LEAST_WRITTEN / 1e9
    print(f"The least without a page cache: {read:.0f} GB read, {written:.0f} GB written.")
    print(f"Disk: {reading / 1e9:.1f} and {writing / 1e9:.1f} GB/s, or {on_disk:.0f} s. Compute: {computing:.0f} s.\n")
    rows = [["Step", "Seconds", "Of the larger", "Read (GB)", "Written (GB)", "Page cache (GB)", "Loss"]]
    for step in steps:
        times = f"{step['seconds']:.0f}", f"{step['seconds'] / max(computing, on_disk):.2f}x"
        amounts = (f"{step[key] / 1e9:.1f}" for key in ("read", "written", "cached"))
        rows.append([str(step["step"]), *times, *amounts, f"{step['loss']:.4f}"])
    print_table(rows)


if __name__ == "__main__":
    main()
