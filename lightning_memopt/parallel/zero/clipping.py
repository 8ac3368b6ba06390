"""Takes the norm of a gradient that is spread over ranks, and clips by it."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_memopt.parallel.ranks import Ranks
from lightning_memopt.parallel.sharded_tensor import ShardedTensor, local_of
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.lazy_scaling import UntouchedGradient

_NORM_CHUNK = 1 << 20


def grad_norm(weights: Iterable[nn.Parameter], job: Job) -> Tensor:
    """Returns the 2-norm of the full gradient, in which a weight that ranks replicate counts once."""
    with job.placements.full_views.local():
        gradients = [each.grad for each in weights if each.grad is not None and not job.placements.is_copy(each)]
    gradients = [each.known_norm if type(each) is UntouchedGradient else each for each in gradients]
    if job.ranks.tensor.size == 1 and not any(isinstance(each, ShardedTensor) for each in gradients):
        return nn.utils.get_total_norm([each.coalesce().values() if each.is_sparse else each for each in gradients])
    own = [each for each in gradients if isinstance(each, ShardedTensor) or job.ranks.data.rank == 0]
    return norm_over_ranks([local_of(gradient).detach() for gradient in own], job.ranks, job.device)


def clip_by_norm(weights: Sequence[nn.Parameter], limit: float, job: Job) -> None:
    factor = (limit / (grad_norm(weights, job) + 1e-6)).clamp(max=1)  # the formula of `clip_grad_norm_`
    if factor.is_cpu and factor == 1:
        return
    factor_on = cache(factor.to)
    for gradient in (weight.grad for weight in weights if weight.grad is not None):
        if type(gradient) is UntouchedGradient:
            gradient.scale(factor)
        else:
            (local := local_of(gradient).detach()).mul_(factor_on(local.device))


def norm_over_ranks(shards: Sequence[Tensor], ranks: Ranks, device: torch.device) -> Tensor:
    """Returns the 2-norm of all ranks' shards together."""
    values = [shard.coalesce().values() if shard.is_sparse else shard for shard in shards]
    # In chunks: over a large tensor a CPU's float32 sum loses digits, and a float64 one needs a copy.
    chunks = [chunk for each in values for chunk in (each.reshape(-1).split(_NORM_CHUNK) if each.is_cpu else [each])]
    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in chunks]
    square = torch.zeros((), dtype=torch.float64, device=device)
    for place in {norm.device for norm in norms}:
        square += torch.stack([norm for norm in norms if norm.device == place]).double().square().sum().to(device)
    if ranks.size > 1:
        dist.all_reduce(square)
    return square.sqrt().to(torch.promote_types(torch.get_default_dtype(), torch.float32))
