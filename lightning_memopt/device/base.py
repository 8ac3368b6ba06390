"""What the package asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from lightning_memopt.device.tiers import Tier


@dataclass(frozen=True)
class Device(ABC):
    torch_device: torch.device

    # Its memory is the process's: it holds the imports and the heap too, and the ranks of a node share it.
    is_host: ClassVar[bool]
    # It runs behind the host, which must wait to read a value, and pays for each kernel that it launches.
    is_asynchronous: ClassVar[bool]
    # A kernel may add in another order each time.
    uses_atomics: ClassVar[bool]
    # Of weights in one call of an optimizer that steps in chunks.
    update_chunk_bytes: ClassVar[int]

    @abstractmethod
    def name(self) -> str: ...

    # Memory, in bytes

    @abstractmethod
    def capacity(self) -> int: ...

    @abstractmethod
    def in_use(self) -> int: ...

    @abstractmethod
    def free(self) -> int:
        """Returns what this process could still take."""

    @abstractmethod
    def peak(self) -> int:
        """Returns the most that was in use since the process started, or since `reset_peak`."""

    @abstractmethod
    def reset_peak(self) -> bool:
        """Returns whether that was possible."""

    @abstractmethod
    def uncounted(self) -> int:
        """Returns what is taken although `in_use` leaves it out."""

    def share(self, count: int, processes: int) -> int:
        """Returns what falls to each of a node's processes."""
        return count // processes if self.is_host else count

    def resident_bytes(self, tensors: Iterable[Tensor]) -> int:
        """Returns the size of those of the tensors' storages that are here."""
        return sum({each.data_ptr(): each.nbytes() for each in self._storages(tensors)}.values())

    def _storages(self, tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
        plain = (each for each in tensors if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided)
        return [each.untyped_storage() for each in plain if self.holds(each)]

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.torch_device.type

    @abstractmethod
    def tier_below(self, folder: Path | None) -> Tier | None:
        """Returns where activations can wait."""

    # Work

    @abstractmethod
    def has_bfloat16(self, *, natively: bool) -> bool: ...

    @abstractmethod
    def make_current(self) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @property
    @abstractmethod
    def generator(self) -> torch.Generator:
        """Is the default one."""
