"""Whole, unpadded tensors that are read only when asked for."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class StoredTensor(ABC):
    shape: torch.Size
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def read_flat(self, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` in row-major order. The result may share memory with the source."""

    def read(self) -> Tensor:
        return self.read_flat(0, self.numel).view(self.shape)


class InMemory(StoredTensor):
    """An ordinary tensor, which may be mapped from a file."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()
        self.shape, self.dtype = tensor.shape, tensor.dtype

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._tensor.reshape(-1)[start:stop]

    def read(self) -> Tensor:
        return self._tensor
