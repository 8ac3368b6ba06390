"""Copies tensors to files, and moves live ones between memory and files. Those stay the same objects."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import base_of, storage_id, unobserved, users_of
from lightning_memopt.device import heap
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.paging import WINDOW
from lightning_memopt.device.state_files import StateFiles, can_stream, drop_pages, is_on_file
from lightning_memopt.errors import CheckpointError, ConfigurationError


class Spill:
    """Copies tensors to host memory until `memory_bytes` are used, and from then on to files in `folder`."""

    def __init__(self, folder: Path, memory_bytes: int) -> None:
        self._folder, self._room = folder, memory_bytes
        self._files: StateFiles | None = None

    def keep(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if not can_stream(tensor) or tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return tensor.to("cpu", copy=True)
        heap.trim()  # of the tensors before this one
        try:
            self._files = self._files or StateFiles(self._folder)
            return self._files.copy_of(tensor)
        except (ConfigurationError, OSError) as error:
            cause = error.__cause__ or error
            raise CheckpointError(f"Gathered tensors cannot be written to {self._folder}: {cause}") from error


def to_files(tensors: Iterable[Tensor], files: StateFiles) -> list[Tensor]:
    """Returns the tensors that must stay in memory, since something else refers to it and would be left behind."""
    movable = [each for each in tensors if can_stream(each) and each.is_cpu and not is_on_file(each)]
    return _move(movable, files.copy_of)


def to_memory(tensors: Iterable[Tensor]) -> None:
    def read(values: Tensor) -> Tensor:
        copy = torch.empty_like(values)
        for target, source in zip(copy.split(WINDOW), values.split(WINDOW), strict=True):
            target.copy_(source)
            drop_pages()
        return copy

    _move([each for each in tensors if type(each) in (Tensor, nn.Parameter) and is_on_file(each)], read)


def relocate(sharing: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> None:
    """Gives tensors that lie in one storage a copy of its bytes instead."""
    with unobserved(), torch.inference_mode(False):
        storage = copy(torch.empty(0, dtype=torch.uint8, device="cpu").set_(sharing[0].untyped_storage()))
        for tensor in _with_bases(sharing):
            moved = torch.empty(0, dtype=tensor.dtype, device="cpu")
            tensor.data = moved.set_(storage.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _move(tensors: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    by_storage: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_storage[storage_id(tensor)].append(tensor)
    left, freed = [], 0
    for sharing in by_storage.values():
        if users_of(sharing[0].untyped_storage()) > len(_with_bases(sharing)) or sharing[0].is_inference():
            left += sharing
            continue
        relocate(sharing, copy)
        if (freed := freed + sharing[0].nbytes) > WINDOW:
            heap.trim()
            freed = 0
    if freed > MIB:  # a model is built a weight at a time, and glibc would keep them all
        heap.trim()
    return left


def _with_bases(tensors: Sequence[Tensor]) -> list[Tensor]:
    bases = [base for base in map(base_of, tensors) if storage_id(base) == storage_id(tensors[0])]
    return list({id(each): each for each in (*tensors, *bases)}.values())
