"""A tensor that several ranks have saved."""

from collections.abc import Sequence

from torch import Tensor

from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor, have_same_values
from lightning_memopt.errors import CheckpointError


class Replicated(StoredTensor):
    """Copies that must be equal, each with the name of its file. They are compared as they are read."""

    def __init__(self, name: str, copies: Sequence[tuple[str, StoredTensor]], advice: str = "") -> None:
        self._name, self._copies, self._advice = name, copies, advice
        self.shape, self.dtype = copies[0][1].shape, copies[0][1].dtype
        self.sources = [copy for _, copy in copies]
        for origin, copy in copies:
            if copy.shape != self.shape:
                raise self._differs(origin)

    def read_flat(self, start: int, stop: int) -> Tensor:
        first = self._copies[0][1].read_flat(start, stop)
        for origin, copy in self._copies[1:]:
            if not have_same_values(InMemory(first), InMemory(copy.read_flat(start, stop))):
                raise self._differs(origin)
        return first

    def _differs(self, origin: str) -> CheckpointError:
        return CheckpointError(
            f"{self._name} should be the same in {self._copies[0][0]} and {origin}, and is not.{self._advice}"
        )
