"""Lays out this backend's shards as a PyTorch Distributed Checkpoint."""

from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.checkpoint.formats import dcp_writer
from lightning_memopt.checkpoint.formats.dcp import TENSOR_SECTIONS
from lightning_memopt.checkpoint.formats.dcp_writer import Chunks
from lightning_memopt.checkpoint.rank_files import RankFiles
from lightning_memopt.parallel.sharded_parameter import shard_of
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, is_sharded, with_full_tensors
from lightning_memopt.parallel.zero.interface import Job, ShardedSave


def rank_files(save: ShardedSave, job: Job, stage: int) -> RankFiles:
    ranks = job.ranks
    checkpoint = {
        key: value if key in TENSOR_SECTIONS else with_full_tensors(value) for key, value in save.checkpoint.items()
    }
    ignored = job.ignored().tensors
    own = {
        id(each) for weight in ignored for each in tensors_in([weight, *(o.state.get(weight) for o in save.optimizers)])
    }

    def chunks_of(tensor: Tensor) -> Chunks | None:
        """Returns None for a tensor that only rank 0 need write, such as a buffer."""
        if not isinstance(tensor, nn.Parameter | ShardedTensor):
            return None
        values = tensor.detach()
        if is_sharded(values):
            boxes = values.shard.layout.boxes(values.shard.local)
        else:
            boxes = [([0] * values.ndim, with_full_tensors(values))]
        return Chunks(values.shape, [] if id(tensor) in own and ranks.data.rank else boxes)

    def identity(tensor: Tensor) -> Any:
        return tensor.shard if is_sharded(tensor) else shard_of(tensor) or id(tensor)

    topology = {"world_size": ranks.size, "zero_stage": stage}
    topology |= {"tensor_parallel": ranks.tensor.size} if ranks.tensor.size > 1 else {}
    with job.placements.full_views():
        return dcp_writer.rank_files(
            checkpoint, chunks_of, identity, save.token, topology, ranks.rank, ranks.gather, ranks.failing_together
        )
