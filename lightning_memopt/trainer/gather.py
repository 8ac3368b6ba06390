"""Gathers a run's weights and optimizer state for one ordinary file: over the data-parallel ranks, then the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.errors import CheckpointError
from lightning_memopt.parallel.data.base import Job
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded, with_full_tensors
from lightning_memopt.parallel.state import weights_of
from lightning_memopt.parallel.tensor.weights import Splits

_IN_MEMORY = 1 << 22  # bytes; the rest of a checkpoint waits in mapped files


class Gatherer:
    """Keeps full tensors on rank 0 as they arrive. A failure waits for the end, since other ranks keep sending."""

    def __init__(self, spill: Spill, rank: int, splits: Splits) -> None:
        self._spill, self._rank, self._splits = spill, rank, splits
        self.failure: CheckpointError | None = None

    def state_dict(self, model: nn.Module, value_of: Callable[[nn.Parameter], Tensor]) -> dict[str, Any]:
        state_dict = model.state_dict(keep_vars=True)
        kept: dict[Tensor, Tensor] = {}  # tied weights stay one tensor
        for name, value in state_dict.items():
            if isinstance(value, nn.Parameter):
                if value not in kept:
                    kept[value] = self._keep(value, value_of(value))
                state_dict[name] = kept[value]
            elif isinstance(value, Tensor):
                state_dict[name] = value.detach()
        return state_dict

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        def full(weight: Tensor, value: Any) -> Any:
            if is_sharded(value):
                return self._keep(weight, value.shard.flat_layout.on_first_rank(value.shard.local))
            value = value.full_tensor() if isinstance(value, ShardedTensor) else value
            is_split = isinstance(value, Tensor) and value.ndim and self._splits.of(weight)
            return self._keep(weight, value) if is_split else value

        state_dict, weights = optimizer.state_dict(), weights_of(optimizer)
        state = {
            position: mapped(entries, partial(full, weights[position])) if type(position) is int else entries
            for position, entries in sorted(
                state_dict["state"].items(), key=lambda item: (type(item[0]) is not int, item[0])
            )
        }
        return {**state_dict, "state": state}

    def with_full_tensors(self, value: Any) -> Any:
        kept: dict[Any, Tensor] = {}

        def gather(tensor: ShardedTensor) -> Tensor:
            if (key := (tensor.shard, tensor.view_of_full)) not in kept:
                kept[key] = self._keep(None, tensor.full_tensor())
            return kept[key]

        return with_full_tensors(value, gather)

    def _keep(self, weight: Tensor | None, part: Tensor) -> Tensor:
        tensor = self._splits.joined(weight, part)
        if self._rank == 0 and is_on_file(tensor):
            return tensor
        if self._rank == 0 and not self.failure:
            try:
                return self._spill.keep(tensor)
            except CheckpointError as error:
                self.failure = error
        return tensor.to("meta")


@contextmanager
def gathering(job: Job) -> Iterator[Gatherer]:
    scratch, ranks, splits = job.scratch, job.ranks, job.splits
    gatherer = Gatherer(Spill(scratch, _IN_MEMORY), ranks.rank, splits)
    with splits.seals.lifted(state=True), splits.as_parts():
        yield gatherer
    with ranks.failing_together():
        if gatherer.failure:
            raise gatherer.failure
