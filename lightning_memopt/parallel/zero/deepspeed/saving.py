"""Lays out this backend's shards as a folder that DeepSpeed's own tools read."""

from typing import Any

from torch import Tensor, nn

from lightning_memopt._compat.torch import tensors_in
from lightning_memopt.checkpoint.formats import deepspeed_writer
from lightning_memopt.checkpoint.plain import mapped
from lightning_memopt.checkpoint.rank_files import RankFiles
from lightning_memopt.optim.parameters import parameter_names, weight_names
from lightning_memopt.parallel.sharded_tensor import with_full_tensors
from lightning_memopt.parallel.zero.deepspeed.shards import Shards
from lightning_memopt.parallel.zero.deepspeed.weights import PartitionedWeights
from lightning_memopt.parallel.zero.interface import Job, ShardedSave


def rank_files(save: ShardedSave, shards: Shards, weights: PartitionedWeights, stage: int, job: Job) -> RankFiles:
    ranks, [optimizer] = job.ranks, save.optimizers
    checkpoint: dict[str, Any] = {
        key: value if key == "optimizer_states" else with_full_tensors(value) for key, value in save.checkpoint.items()
    }
    saved = {tensor for tensor in tensors_in(mapped(checkpoint, lambda leaf: leaf)) if isinstance(tensor, nn.Parameter)}
    names, partitions = weight_names(job.model), shards.flat_partitions()
    trained = {name for partition in partitions for name in partition.shapes}

    def untrained(weight: nn.Parameter) -> Tensor:
        """DeepSpeed stores a frozen weight in full, or at stage 3 as each rank's padded slice."""
        if stage < 3:
            return weight.detach()
        length = -(-weight.numel() // ranks.size)
        own = weights.own_elements(weight, ranks.rank * length, (ranks.rank + 1) * length)
        return nn.functional.pad(own, (0, length - len(own))).cpu()

    groups = zip(optimizer.param_groups, parameter_names(job.model, optimizer), strict=True)
    shard = deepspeed_writer.RankShard(
        token=save.token,
        stage=stage,
        rank=ranks.data.rank,
        world_size=ranks.data.size,
        partitions=partitions,
        groups=[group | {"params": members} for group, members in groups],
        names=names,
        untrained={
            name: (each.shape, untrained(each)) for each, name in names.items() if name not in trained and each in saved
        },
        tensor_rank=ranks.tensor.rank,
        tensor_size=ranks.tensor.size,
        splits={name: cut.split for weight, name in names.items() if (cut := job.placements.cut_of(weight))},
    )
    with ranks.failing_together():
        return deepspeed_writer.rank_files(checkpoint, shard)
