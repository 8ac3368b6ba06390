"""Measures step time and throughput."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_memopt._compat.lightning import Trainer
from lightning_memopt.budget.batches import batch_tensors


@dataclass(frozen=True)
class BatchSize:
    shape: tuple[int, ...]  # of `input_ids`, or else of the first tensor
    tokens: int
    elements: int

    @classmethod
    def of(cls, batch: Any) -> "BatchSize":
        tensors = batch_tensors(batch)
        ids = batch_tensors(batch.get("input_ids")) if isinstance(batch, Mapping) else []
        leading = next((tensor for tensor in ids + tensors if tensor.ndim and not tensor.is_nested), None)
        shape = () if leading is None else tuple(leading.shape)
        return cls(shape, sum(map(Tensor.numel, ids)), sum(map(Tensor.numel, tensors)))

    @property
    def samples(self) -> int:
        return self.shape[0] if self.shape else 0


@dataclass(frozen=True)
class Speed:
    """Holds the seconds of a mean step, and its samples and tokens over all ranks."""

    step_seconds: float = 0.0
    samples: float = 0.0
    tokens: float = 0.0

    @property
    def samples_per_second(self) -> float:
        return self.samples and self.samples / self.step_seconds

    @property
    def tokens_per_second(self) -> float:
        return self.tokens and self.tokens / self.step_seconds


@dataclass
class Tally:
    steps: int = 0
    seconds: float = 0.0
    samples: int = 0
    tokens: int = 0

    def add(self, other: "Tally") -> None:
        self.steps += other.steps
        self.seconds += other.seconds
        self.samples += other.samples
        self.tokens += other.tokens

    def speed(self, trainer: Trainer) -> Speed:
        """Returns the run's speed, if every rank is like this one. A tensor-parallel group shares its samples."""
        if not self.steps:
            return Speed()
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        return Speed(*(total / self.steps for total in (self.seconds, replicas * self.samples, replicas * self.tokens)))


def over_ranks(trainer: Trainer, speed: Speed, peak: int) -> tuple[Speed, list[int]]:
    """Returns the run's speed, and each rank's peak. Every rank must call it."""
    if trainer.world_size == 1 or not dist.is_initialized():
        return speed, [peak]
    table = torch.zeros(trainer.world_size, 4, dtype=torch.float64, device="cpu")
    table[trainer.global_rank] = table.new_tensor([*astuple(speed), peak])
    dist.all_reduce(table := table.to(trainer.strategy.root_device))
    seconds, samples, tokens, peaks = table.T.tolist()
    return Speed(max(seconds), sum(samples) / len(samples), sum(tokens) / len(tokens)), list(map(int, peaks))
