"""Keeps equal what the ranks of a tensor-parallel group each have a copy of: weights, batches and gradients."""

import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_memopt._compat.ddp import ignored_by_ddp
from lightning_memopt.checkpoint.tensors import raw_bytes
from lightning_memopt.device.state_files import drop_pages, is_on_file
from lightning_memopt.errors import ConfigurationError, listed
from lightning_memopt.parallel.layout import start_broadcast
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.placements import marked_split
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.zero.interface import Job

_SAMPLED = 64  # elements of each gradient
_DEPTH = 6  # of containers in a batch


def common_values(
    model: nn.Module, ranks: Ranks, device: torch.device, split: Container[Tensor]
) -> Iterator[tuple[Any, Tensor]]:
    """Yields each weight and buffer with the first rank's value. DDP and ZeRO share it only among their own ranks."""
    own = ignored_by_ddp(model).not_broadcast
    to_split = [(name, weight) for name, weight in model.named_parameters() if weight in own and weight in split]
    differing = [name for name, weight in to_split if not is_same(weight, ranks.tensor)]
    if differing := next(filter(None, ranks.gather(differing)), []):
        raise ConfigurationError(
            f"`_ddp_params_and_buffers_to_ignore` leaves {listed(differing)} to each rank, but the ranks of a "
            "tensor-parallel group would split it, and have different values. Initialize it by the rank in "
            "`trainer.distributed_sampler_kwargs`, or leave it out of `tensor_parallel_plan`."
        )
    for tensor in (*model.parameters(), *model.buffers()):
        value = tensor.detach().to(device, copy=is_on_file(tensor)).contiguous()
        if tensor not in own:
            start_broadcast(value, 0, ranks.data if marked_split(tensor) else ranks.world)()
        yield tensor, value
        drop_pages()


def from_first(value: Any, group: Group) -> Any:
    values = [value]
    dist.broadcast_object_list(values, group=group.host_group, group_src=0)
    return values[0]


def is_same(batch: Any, group: Group) -> bool:
    return group.agrees_on(_checksum(batch, 0, _DEPTH))


def _checksum(value: Any, running: int, depth: int) -> int:
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return zlib.crc32(raw_bytes(value.detach()), zlib.crc32(str(value.shape).encode(), running))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), running)
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode(), running)
    for item in _contents(value) if depth else ():
        running = _checksum(item, running, depth - 1)
    return running


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    return (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()


class GradientCheck:
    """Watches the first backward pass. The loss and the replicated weights' gradients must be the same on all ranks.

    A weight whose gradient is still zero is watched again, ever more rarely.
    """

    def __init__(self, job: Job, shared: Container[nn.Parameter]) -> None:
        own, cut_of = job.ignored().not_reduced, job.placements.cut_of
        weights = job.model.named_parameters() if job.training.is_fitting else ()
        self._weights = {
            name: each for name, each in weights if each.requires_grad and not (each in own or cut_of(each))
        }
        self._shared = {name: each.shape for name, each in self._weights.items() if each in shared}
        self._group, self._is_half = job.ranks.tensor, "16" in job.training.precision
        self._samples: dict[str, Tensor] = {}
        self._not_partial: set[torch.Size] = set()
        self._passes, self._hooks = 0, ExitStack()
        self._watch()

    def close(self) -> None:
        self._hooks.close()

    def note_share(self, own: Tensor, total: Tensor) -> None:
        if self._passes or not own.any() or not total.isfinite().all():
            return
        may_be_chance = self._is_half and own.unique().numel() < 3
        if not may_be_chance and torch.allclose(own * self._group.size, total, rtol=1e-6, atol=0):
            self._not_partial.add(own.shape)

    def after_backward(self, loss: Tensor) -> None:
        """Raises on every rank of the group."""
        self._passes += 1
        if self._passes == 1:
            self._compare_first(float(loss.detach().sum()))
        if self._weights and self._passes.bit_count() == 1:
            self._compare_gradients()
        if (self._passes + 1).bit_count() == 1:
            self._watch()

    def _watch(self) -> None:
        for name, weight in self._weights.items():
            if weight.requires_grad:
                self._hooks.enter_context(weight.register_hook(partial(self._sample, name)))

    def _compare_first(self, loss: float) -> None:
        losses, shapes = zip(*self._group.gather((loss, self._not_partial)), strict=True)
        if max(losses) - min(losses) > (0.02 if self._is_half else 1e-4) * max(0.01, *map(abs, losses)):
            raise ConfigurationError(
                f"The ranks of a tensor-parallel group got different losses, {min(losses):.6g} and {max(losses):.6g}. "
                "What lies between a column and its row, such as attention weights, is each rank's share, so the loss "
                "cannot read it. In `tensor_parallel_plan` a row must follow every column."
            )
        if whole := [name for name, shape in self._shared.items() if shape in set.intersection(*shapes)]:
            raise ConfigurationError(
                f'Of the "shared" weights {listed(whole)}, some act on features that are not split, so the sum would '
                f'multiply their gradient by {self._group.size}. Keep "shared" for those between a column and its row.'
            )

    def _compare_gradients(self) -> None:
        self.close()
        firsts, *others = self._group.gather(self._samples)
        # Kernels that are not deterministic leave noise, which is all there is to a gradient that should be zero.
        noise = 1e-4 * max((float(sample.norm()) for sample in firsts.values()), default=0)
        differing = {
            name: None
            for samples in others
            for name, sample in samples.items()
            if name not in firsts or (sample - firsts[name]).norm() > 0.02 * sample.norm() + noise
        }
        if differing:
            raise ConfigurationError(
                f"The ranks of a tensor-parallel group got different gradients for {listed(list(differing))}, which "
                "each holds whole. In `tensor_parallel_plan` a row must follow every column, and a weight that acts "
                'between the two must be "shared", by its own name if its module is not called. No other activation '
                "may join in there, and nothing may depend on the rank."
            )
        self._weights = {
            name: each for name, each in self._weights.items() if not (name in firsts and firsts[name].any())
        }
        self._samples = {}

    def _sample(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.is_sparse:
            flat = gradient.detach().reshape(-1)
            self._samples[name] = flat[:: len(flat) // _SAMPLED + 1].to("cpu", torch.float64, copy=True)
