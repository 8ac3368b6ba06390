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
    """Watches one backward pass. If a replicated weight's gradient differs between ranks, the plan is wrong."""

    def __init__(self, weights: Mapping[str, nn.Parameter], ranks: Ranks) -> None:
        self._ranks = ranks
        self._samples: dict[str, Tensor] = {}
        self._hooks = ExitStack()
        for name, weight in weights.items():
            self._hooks.enter_context(weight.register_hook(partial(self._sample, name)))

    def close(self) -> None:
        self._hooks.close()

    def finish(self) -> None:
        """Raises if the sampled gradients differ between the ranks of a group. Every rank must call it."""
        self.close()
        firsts = from_first(self._samples, self._ranks.tensor)
        # Kernels that are not deterministic leave noise, which is all there is to a gradient that should be zero.
        noise = 1e-4 * max((float(sample.norm()) for sample in firsts.values()), default=0)
        differing = [
            name
            for name, sample in self._samples.items()
            if name not in firsts or (sample - firsts[name]).norm() > 0.02 * sample.norm() + noise
        ]
        if differing := next(filter(None, self._ranks.gather(differing)), []):
            raise ConfigurationError(
                f"The ranks of a tensor-parallel group got different gradients for {listed(differing)}, which each "
                "holds whole. In `tensor_parallel_plan` a row must follow every column, a weight that acts between "
                'the two must be "shared", and nothing else may depend on the rank.'
            )

    def _sample(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.is_sparse:
            flat = gradient.detach().reshape(-1)
            self._samples[name] = flat[:: len(flat) // _SAMPLED + 1].to("cpu", torch.float64, copy=True)
