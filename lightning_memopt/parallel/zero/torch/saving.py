"""Lays out this backend's shards as a PyTorch Distributed Checkpoint."""

from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.checkpoint.formats import dcp_writer
from lightning_memopt.checkpoint.formats.dcp import TENSOR_SECTIONS
from lightning_memopt.checkpoint.formats.dcp_writer import Chunks
from lightning_memopt.checkpoint.rank_files import RankFiles
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.optim.parameters import weights_of
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded, with_full_tensors
from lightning_memopt.parallel.zero.interface import Job, ShardedSave


def rank_files(save: ShardedSave, job: Job, stage: int) -> RankFiles:
    ranks = job.ranks
    checkpoint = {
        key: value if key in TENSOR_SECTIONS else with_full_tensors(value) for key, value in save.checkpoint.items()
    }
    owners = {
        id(value): weight
        for optimizer, saved in zip(save.optimizers, checkpoint.get("optimizer_states", []), strict=False)
        for position, weight in enumerate(weights_of(optimizer))
        for value in tensors_in(saved["state"].get(position, {}))
        if value.ndim
    }
    ignored = job.ignored().tensors

    def chunks_of(tensor: Tensor) -> Chunks | None:
        """Returns None for a tensor that only rank 0 need write, such as a buffer."""
        weight = owners.get(id(tensor), tensor)
        split, is_own = job.placements.of(weight), weight in ignored
        if not split and (is_own or not isinstance(tensor, nn.Parameter | ShardedTensor)):
            return None
        chunks = Chunks(tensor.shape, []) if is_own and ranks.data.rank else _own_rows(tensor.detach())
        return _of_full_tensor(chunks, split, ranks.tensor.rank, ranks.tensor.size) if split else chunks

    def identity(tensor: Tensor) -> Any:
        return tensor.shard if is_sharded(tensor) else shard_of(tensor) or id(tensor)

    topology = {"world_size": ranks.size, "zero_stage": stage}
    topology |= {"tensor_parallel": ranks.tensor.size} if ranks.tensor.size > 1 else {}
    return dcp_writer.rank_files(
        checkpoint, chunks_of, identity, save.token, topology, ranks.rank, ranks.gather, ranks.failing_together
    )


def _own_rows(tensor: Any) -> Chunks:
    shape, corner = tensor.shape, [0] * tensor.ndim
    if not is_sharded(tensor):
        full = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor
        return Chunks(shape, [(corner, full)])
    (start, stop), row = tensor.shard.flat_layout.span, shape[1:].numel()
    if start == stop:
        return Chunks(shape, [])
    if not shape:
        return Chunks(shape, [([], tensor.shard.local.view(()))])
    return Chunks(shape, [([start // row, *corner[1:]], tensor.shard.local.view(-1, *shape[1:]))])


def _of_full_tensor(chunks: Chunks, split: Split, rank: int, size: int) -> Chunks:
    """Places the chunks of a tensor-parallel shard in the tensor that it was cut from."""
    dim, length = split.dim, chunks.shape[split.dim]
    placed = []
    for (own, count), (target, _) in zip(
        split.ranges(length, 0, 1), split.ranges(length * size, rank, size), strict=True
    ):
        for corner, values in chunks.pieces:
            start, stop = max(own, corner[dim]), min(own + count, corner[dim] + values.shape[dim])
            if start < stop:
                moved = [*corner[:dim], target + start - own, *corner[dim + 1 :]]
                placed.append((moved, values.narrow(dim, start - corner[dim], stop - start)))
    return Chunks([*chunks.shape[:dim], length * size, *chunks.shape[dim + 1 :]], placed)
