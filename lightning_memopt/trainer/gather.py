"""Gathers a run's weights and optimizer state for one ordinary file: over the data-parallel ranks, then the others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt.checkpoint.spill import Spill
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError
from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.tensor.weights import Splits

_IN_MEMORY = 1 << 22  # bytes; the rest of a checkpoint waits in mapped files


class Gatherer:
    """Keeps whole tensors on rank 0 as they arrive. A failure waits for the end, since other ranks keep sending."""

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

    def optimizer_state(self, optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """`state_dict` is the optimizer's, with this rank's moments as tensors or as stored tensors."""

        def whole(weight: Tensor, value: Any) -> Any:
            if isinstance(value, StoredTensor):
                return self._keep(weight, value.read())
            is_part = isinstance(value, Tensor) and value.ndim and self._splits.of(weight)
            return self._keep(weight, value) if is_part else value

        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        state = {
            position: {key: whole(weights[position], value) for key, value in entries.items()}
            for position, entries in sorted(state_dict["state"].items())
        }
        return {**state_dict, "state": state}

    def _keep(self, weight: Tensor, part: Tensor) -> Tensor:
        tensor = self._splits.joined(weight, part)
        if self._rank == 0 and not self.failure:
            try:
                return self._spill.keep(tensor)
            except CheckpointError as error:
                self.failure = error
        return tensor.to("meta")


@contextmanager
def collecting(scratch: Path, ranks: Ranks, splits: Splits) -> Iterator[Gatherer]:
    gatherer = Gatherer(Spill(scratch, _IN_MEMORY), ranks.rank, splits)
    with splits.as_parts():
        yield gatherer
    with ranks.failing_together():
        if gatherer.failure:
            raise gatherer.failure
