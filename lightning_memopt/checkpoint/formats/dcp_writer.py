"""Writes Lightning's dict as a PyTorch Distributed Checkpoint, with each rank's chunks of the sharded tensors.

DCP gets the tensors of the model and of the optimizers, under dotted keys such as `state_dict.head.weight`. The rest of
the dict goes into `meta.pt`, with a reference in the place of each of those tensors.

`dcp.save` is not used. It renames, keeps a host copy of each chunk until a file is whole, and needs collectives after
it has begun to write.
"""

import math
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata

from lightning_memopt._compat.torch import dcp_place
from lightning_memopt.checkpoint import torch_writer
from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.checksums import crc32
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.formats.dcp import MARK, METADATA, REST, TENSOR_SECTIONS
from lightning_memopt.checkpoint.rank_files import Lengths, RankFiles
from lightning_memopt.checkpoint.torch_writer import Pickled
from lightning_memopt.errors import CheckpointError, listed

_DCP_VERSION = "1.0.0"


@dataclass(frozen=True)
class Chunks:
    """Holds the boxes of a tensor that this rank can write, each with the index of its first element."""

    shape: Sequence[int]
    pieces: Sequence[tuple[Sequence[int], Tensor]]


class _Offer(NamedTuple):
    key: str
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    shape: tuple[int, ...]  # of the full tensor
    dtype: torch.dtype


def rank_files(
    checkpoint: Mapping[str, Any],
    chunks_of: Callable[[Tensor], Chunks | None],
    identity: Callable[[Tensor], Hashable],
    token: str,
    topology: Mapping[str, int],
    rank: int,
    gather: Callable[[Any], list[Any]],
    failing_together: Callable[[], AbstractContextManager[None]],
) -> RankFiles:
    """Every rank must call it. Tensors of one `identity` are written once."""
    tensors: dict[str, Chunks] = {}
    keys: dict[Hashable, str] = {}

    def referenced(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: referenced(item, f"{key}.{name}") for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(referenced(item, f"{key}.{index}") for index, item in enumerate(value))
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.numel():
            return value
        if (chunks := chunks_of(value)) is None and not value.ndim and not key.startswith("state_dict."):
            return value  # a step count
        if keys.setdefault(identity(value), key) == key:
            tensors[key] = chunks or Chunks(value.shape, [([0] * value.ndim, value)] * (rank == 0))
        return f"{token}:{keys[identity(value)]}"

    rest = {key: referenced(value, key) if key in TENSOR_SECTIONS else value for key, value in checkpoint.items()}
    own = {
        _Offer(key, tuple(corner), tuple(values.shape), tuple(chunks.shape), values.dtype): values
        for key, chunks in tensors.items()
        for corner, values in chunks.pieces
    }
    shares = _dealt(gather(list(own)))
    parts = [torch_writer.pickled(own[offer]) for offer in shares[rank]]
    # DCP reads by offsets, and never gets to the token.
    files: dict[str, list[Pickled | bytes]] = {_file_of(rank): [*parts, MARK + token.encode()]} if parts else {}
    lightning.note(rest, token=token, topology=dict(topology), metadata_crc32=(blank := int(token, 16)))
    with failing_together():
        pickled_rest = torch_writer.pickled_as_by_torch(rest if rank == 0 else None)
    return RankFiles(files, partial(_write_index, shares, pickled_rest, blank), [pickled_rest])


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _dealt(of_each_rank: list[list[_Offer]]) -> list[list[_Offer]]:
    """A chunk that several ranks have goes to the one with the least to write so far."""
    holders: dict[_Offer, list[int]] = {}
    for rank, offers in enumerate(of_each_rank):
        for offer in offers:
            holders.setdefault(offer, []).append(rank)
    loads, writers = [0] * len(of_each_rank), {}
    for offer, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        writers[offer] = rank = min(ranks, key=loads.__getitem__)
        loads[rank] += math.prod(offer.sizes) * offer.dtype.itemsize
    return [[offer for offer in offers if writers[offer] == rank] for rank, offers in enumerate(of_each_rank)]


def _write_index(shares: list[list[_Offer]], rest: Pickled, blank: int, folder: Path, lengths: Lengths) -> None:
    """`rest` was pickled before the index was known, with `blank` in place of its checksum."""
    entries: dict[str, Any] = {}
    places = {}
    for rank, offers in enumerate(shares):
        offset = 0
        for (key, corner, sizes, shape, dtype), length in zip(offers, lengths.get(_file_of(rank), ()), strict=False):
            if key not in entries:
                entries[key] = metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), torch.Size(shape), [])
            index = metadata.MetadataIndex(key, torch.Size(corner), len(entries[key].chunks))
            entries[key].chunks.append(metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)))
            places[index] = dcp_place(_file_of(rank), offset, length)
            offset += length
    held = {key: sum(chunk.sizes.numel() for chunk in entry.chunks) for key, entry in entries.items()}
    if unfilled := [key for key, entry in entries.items() if held[key] != entry.size.numel()]:
        raise CheckpointError(f"the ranks' shards of {listed(unfilled)} do not make up one tensor.")
    listing = metadata.Metadata(entries, {}, places)
    listing.version = _DCP_VERSION
    with atomic_write(folder / METADATA) as file:
        file.write(data := pickle.dumps(listing))
    before, after = (pickle.dumps(number, 2)[2:-1] for number in (blank, crc32(data)))
    with atomic_write(folder / REST) as file:
        replace(rest, data=rest.data.replace(before, after)).write(file)
