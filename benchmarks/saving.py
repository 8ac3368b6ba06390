"""How long training stands still for a save, and the peak: beside plain Lightning and `dcp.async_save`.

python -m benchmarks.saving
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.harness import MIB, bare_trainer, free_port, join_ranks, memory, print_table
from lightning_memopt import AggregateCheckpoint, MemOptStrategy

WIDTH = 1024
STEPS_PER_SAVE = 3


@dataclass(frozen=True)
class Row:
    name: str
    options: dict[str, Any] | None = None  # of the strategy. None for Lightning's own
    how: str = "ordinary"
    against: str = ""  # the ordinary save that it is compared with
    ranks: int = 1


def rows(budget: str) -> list[Row]:
    capped = {"memory_budget": budget, "offload_path": "scratch"}
    stage_3 = {"zero_stage": 3}
    shards = {"zero_stage": 3, "sharded_checkpoints": True}
    deepspeed = shards | {"zero_backend": "deepspeed"}
    return [
        Row(plain := "Plain Lightning"),
        Row("  with `AsyncCheckpointIO`", None, "plugin", plain),
        Row("  with `dcp.async_save`", None, "dcp", plain),
        Row(ours := "`MemOptStrategy`", {}),
        Row("  with `AsyncCheckpointIO`", {}, "plugin", ours),
        Row(ours := f"Under a budget of {budget}", capped),
        Row("  with `AsyncCheckpointIO`", capped, "plugin", ours),
        Row(plain := "Two ranks: `ddp`", ranks=2),
        Row("  with `AsyncCheckpointIO`", None, "plugin", plain, ranks=2),
        Row("  with `dcp.async_save`", None, "dcp", plain, ranks=2),
        Row(ours := "Stage 3, one file", stage_3, ranks=2),
        Row("  with `AsyncCheckpointIO`", stage_3, "plugin", ours, ranks=2),
        Row("  and a hook, for which it is gathered", stage_3, "hook", ours, ranks=2),
        Row("  with `AggregateCheckpoint`", stage_3, "aggregate", ours, ranks=2),
        Row(ours := "Stage 3, shards", shards, ranks=2),
        Row("  with `AsyncCheckpointIO`", shards, "plugin", ours, ranks=2),
        Row(ours := "Stage 3, DeepSpeed's shards", deepspeed, ranks=2),
        Row("  with `AsyncCheckpointIO`", deepspeed, "plugin", ours, ranks=2),
    ]


class Layers(L.LightningModule):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def configure_model(self) -> None:
        if not hasattr(self, "net"):
            self.net = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(self.count)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Hook(L.Callback):
    def on_save_checkpoint(self, *_: Any) -> None:
        pass


class Saving(L.Callback):
    """Times each save. Training goes on beside a write, and then rests until it is done: real saves are far apart."""

    def __init__(self, how: str) -> None:
        self.merging = [AggregateCheckpoint("saved", save_top_k=0)] * (how == "aggregate")
        self.stalls: list[float] = []
        self._how = how
        self._latest: Path | None = None

    def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self._group = dist.new_group() if self._how == "dcp" and trainer.world_size > 1 else None  # for its thread

    def on_train_batch_end(self, trainer: L.Trainer, model: L.LightningModule, *_: Any) -> None:
        if trainer.global_step % STEPS_PER_SAVE:
            return
        while self._latest and (not self._latest.exists() or any(Path("saved").glob(".*.partial"))):
            time.sleep(0.05)
        time.sleep(0.2)
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            shutil.rmtree("saved", ignore_errors=True)
        if trainer.global_step == trainer.max_steps:
            return
        os.sync()
        trainer.strategy.barrier()
        self._latest, start = Path(f"saved/{trainer.global_step}.ckpt").absolute(), time.perf_counter()
        if self._how == "dcp":
            state = {"model": model.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
            dcp.async_save(state, checkpoint_id=self._latest, process_group=self._group, no_dist=self._group is None)
            self._latest /= ".metadata"
        elif self.merging:
            self.merging[0]._save_checkpoint(trainer, str(self._latest))
        else:
            trainer.save_checkpoint(self._latest)
        trainer.strategy.barrier()
        self.stalls.append(time.perf_counter() - start)


def train(row: Row, rank: int, port: int, folder: str, layers: int, saves: int) -> tuple[list[float], int]:
    os.chdir(folder)
    join_ranks(rank, row.ranks, port)
    saving, steps = Saving(row.how), STEPS_PER_SAVE * (saves + 1)
    plain = "ddp" if row.ranks > 1 else "auto"
    trainer = bare_trainer(
        accelerator="cpu",
        devices=row.ranks,
        strategy=plain if row.options is None else MemOptStrategy(engine="torch", **row.options),
        max_steps=steps,
        plugins=[AsyncCheckpointIO()] * (row.how in ("plugin", "hook")),
        callbacks=[saving, *saving.merging, *[Hook()] * (row.how == "hook")],
        enable_checkpointing=bool(saving.merging),
        use_distributed_sampler=False,
    )
    trainer.fit(Layers(layers), DataLoader([torch.ones(4, WIDTH)] * steps, batch_size=None))
    return saving.stalls, memory("VmHWM")


def measure(row: Row, layers: int, saves: int) -> tuple[list[float], int]:
    """Returns the stalls of rank 0, and the highest peak of a rank."""
    port, context = free_port(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=".") as folder, ProcessPoolExecutor(row.ranks, context) as pool:
        place = str(Path(folder).absolute())
        started = [pool.submit(train, row, rank, port, place, layers, saves) for rank in range(row.ranks)]
        results = [each.result() for each in started]
    return results[0][0], max(peak for _, peak in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="of 1M parameters each")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--budget", default="700MiB")
    parser.add_argument("--rows", type=int, nargs="+", help="by their numbers, from 0")
    args = parser.parse_args()
    table = [
        [f"A checkpoint of {args.layers * WIDTH * WIDTH * 12 / MIB:.0f} MiB", "Stall", "Ratio", "The first", "Peak"]
    ]
    ordinary: dict[str, float] = {}
    for number, row in enumerate(rows(args.budget)):
        if args.rows is None or number in args.rows:
            stalls, peak = measure(row, args.layers, args.saves)
            ordinary[row.name] = stall = statistics.median(stalls)
            ratios = [
                f"{each / ordinary[row.against]:.2f}" if row.against in ordinary else "" for each in (stall, stalls[0])
            ]
            table.append([row.name.replace("  ", "... "), f"{stall:.2f} s", *ratios, f"{peak / MIB:,.0f} MiB"])
            print(*table[-1], sep=", ", file=sys.stderr, flush=True)
    print_table(table)


if __name__ == "__main__":
    main()
