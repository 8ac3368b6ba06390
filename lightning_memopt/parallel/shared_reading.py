"""Reads a tensor that every rank needs, each rank reading only its share from the disk."""

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import all_gather_into
from lightning_memopt.checkpoint.tensors import StoredTensor
from lightning_memopt.errors import CheckpointError

_SMALL = 1 << 16  # bytes: less than a collective costs


class HeldFailure:
    """`load_state_dict` would turn a failed read into its own error, and go on without that tensor's collective."""

    def __init__(self) -> None:
        self.is_holding = False
        self.error: CheckpointError | None = None

    def holding(self) -> AbstractContextManager[None]:
        """From a failed read on, each `Held` tensor gives zeros. The caller must raise `error`."""
        return attributes(self, is_holding=True)


class Held(StoredTensor):
    def __init__(self, source: StoredTensor, failure: HeldFailure) -> None:
        self.sources, self._failure = [source], failure
        self.shape, self.dtype = source.shape, source.dtype

    def read_flat(self, start: int, stop: int) -> Tensor:
        try:
            if not (self._failure.is_holding and self._failure.error):
                return self.sources[0].read_flat(start, stop)
        except CheckpointError as error:
            if not self._failure.is_holding:
                raise
            self._failure.error = error
        return torch.zeros(stop - start, dtype=self.dtype, device="cpu")


class ReadTogether(StoredTensor):
    """Every rank must read it at the same time."""

    def __init__(self, source: StoredTensor, device: torch.device) -> None:
        self._source, self._device = source, device
        self.shape, self.dtype = source.shape, source.dtype

    def read_flat(self, start: int, stop: int) -> Tensor:
        rank, size = dist.get_rank(), dist.get_world_size()
        if (stop - start) * self.dtype.itemsize < _SMALL:
            return self._source.read_flat(start, stop)
        share = -(-(stop - start) // size)
        first, last = (min(start + edge * share, stop) for edge in (rank, rank + 1))
        own = torch.empty(share, dtype=self.dtype, device=self._device)
        own[: last - first] = self._source.read_flat(first, last)
        whole = own.new_empty(size * share)
        all_gather_into(whole.view(torch.uint8), own.view(torch.uint8))
        return whole[: stop - start].cpu()
