"""Writes Lightning's dict as a PyTorch Distributed Checkpoint, with each rank's chunks of the sharded tensors.

DCP gets the tensors of the model and of the optimizers, under dotted keys such as `state_dict.head.weight`. The rest of
the dict goes into `meta.pt`, with a reference in the place of each of those tensors.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from lightning_memopt._compat.scoped import ignoring
from lightning_memopt.checkpoint.checksums import crc32
from lightning_memopt.checkpoint.formats import lightning
from lightning_memopt.checkpoint.formats.dcp import MARK, METADATA, REST, TENSOR_SECTIONS
from lightning_memopt.errors import CheckpointError


@dataclass(frozen=True)
class Chunks:
    """Holds the boxes of a tensor that this rank can write, each with the index of its first element."""

    shape: Sequence[int]
    pieces: Sequence[tuple[Sequence[int], Tensor]]


def write(
    folder: Path,
    checkpoint: Mapping[str, Any],
    chunks_of: Callable[[Tensor], Chunks | None],
    identity: Callable[[Tensor], Hashable],
    token: str,
    topology: Mapping[str, int],
    group: dist.ProcessGroup | None,
    world_size: int,
) -> None:
    """Every rank must call it, and a failure on one is raised on all. Tensors of one `identity` are written once."""
    is_first = world_size == 1 or dist.get_rank() == 0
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
            tensors[key] = chunks or Chunks(value.shape, [([0] * value.ndim, value)] * is_first)
        return f"{token}:{keys[identity(value)]}"

    rest = {key: referenced(value, key) if key in TENSOR_SECTIONS else value for key, value in checkpoint.items()}
    lightning.note(rest, token=token, topology=dict(topology))
    writer = _Writer(folder, rest, token)
    try:
        with ignoring("torch.distributed is (disabled|unavailable)"), lightning.computing_checksums():
            dcp.save({}, storage_writer=writer, planner=_Planner(tensors), process_group=group, no_dist=world_size == 1)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"rank {rank} failed with {type(cause).__name__}: {cause}") from cause


class _Planner(dcp.DefaultSavePlanner):
    """Offers this rank's chunks. Of those that several ranks offer, DCP gives each to one."""

    def __init__(self, tensors: Mapping[str, Chunks]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = tensors

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan(
            [
                WriteItem(
                    MetadataIndex(key, torch.Size(corner)),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(
                        ChunkStorageMetadata(torch.Size(corner), values.shape),
                        TensorProperties(values.dtype),
                        torch.Size(chunks.shape),
                    ),
                )
                for key, chunks in self._tensors.items()
                for corner, values in chunks.pieces
            ]
        )
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        index = write_item.index
        [values] = [values for corner, values in self._tensors[index.fqn].pieces if torch.Size(corner) == index.offset]
        return values.detach().contiguous()


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, rest: dict[str, Any], token: str) -> None:
        super().__init__(folder)
        self._folder, self._rest, self._token = folder, rest, token

    def storage_meta(self) -> None:
        """Leaves out DCP's note of the folder, which is only a hidden one for staging."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Ends each file with the save's token. DCP reads by offsets, and never gets there."""
        written = super().write_data(plan, planner)
        for name in {result.storage_data.relative_path for result in written.wait()}:
            with (self._folder / name).open("ab") as file:
                file.write(MARK + self._token.encode())
                file.flush()
                os.fsync(file.fileno())
        return written

    def finish(self, metadata: Any, results: Any) -> None:
        """Runs on rank 0, once every rank has written."""
        names = {result.storage_data.relative_path for own in results for result in own}
        if unseen := [name for name in sorted(names) if not (self._folder / name).exists()]:
            raise CheckpointError(f"it cannot see {unseen[0]}: sharded checkpoints need a folder that all ranks share.")
        super().finish(replace(metadata, planner_data={}), results)
        lightning.note(self._rest, metadata_crc32=crc32((self._folder / METADATA).read_bytes()))
        lightning.write(self._rest, str(self._folder / REST))
