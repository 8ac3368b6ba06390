"""The collectives that Lightning and the user's code call on the strategy."""

from abc import abstractmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_memopt._compat.lightning import StrategyBase


class DataParallelCollectives(StrategyBase):
    """Values are reduced and gathered over the data-parallel ranks, so that each sample counts once."""

    @property
    @abstractmethod
    def _data_group(self) -> dist.ProcessGroup | None:
        """None if that is all ranks."""

    @abstractmethod
    def _before_collective(self) -> None: ...

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._before_collective()
        is_default = group in (None, dist.group.WORLD)  # which LightningModule.all_gather fills in
        return super().all_gather(tensor, self._data_group if is_default else group, sync_grads)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._before_collective()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._before_collective()
        return super().broadcast(obj, src)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        self._before_collective()
        return super().reduce(tensor, self._data_group if group is None else group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.world_size == 1:
            return decision
        votes = self.reduce(torch.tensor(int(decision), device=self.root_device), dist.group.WORLD, "sum")
        return bool(votes == self.world_size if all else votes)
