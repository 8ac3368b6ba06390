"""Takes the norm of a gradient that is spread over ranks, and clips by it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_memopt.parallel.layout import start_broadcast
from lightning_memopt.parallel.mesh import Group
from lightning_memopt.parallel.sharded_tensor import is_sharded, local_of
from lightning_memopt.parallel.zero.interface import Job
from lightning_memopt.parallel.zero.lazy_scaling import UntouchedGradient

_NORM_CHUNK = 1 << 20


def grad_norm(weights: Iterable[nn.Parameter], job: Job) -> Tensor:
    """Returns the 2-norm of the full gradient. As under DDP, that includes those of this rank's own weights."""
    ignored, weights = job.ignored().not_reduced, list(weights)
    with job.placements.full_views():
        shared = _gradients(each for each in weights if each not in ignored)
        own = _gradients(each for each in weights if each in ignored)
    is_spread = job.ranks.tensor.size > 1 or any(map(is_sharded, shared))
    norm = norm_over_ranks(shared, job.ranks.world, job.device, are_copies=True) if is_spread else _norm(shared)
    if not ignored:
        return norm
    return torch.hypot(norm, norm_over_ranks(own, job.ranks.tensor, job.device, are_copies=True).to(norm))


def _gradients(weights: Iterable[nn.Parameter]) -> list[Tensor]:
    gradients = (each.grad for each in weights)
    return [each.known_norm if type(each) is UntouchedGradient else each for each in gradients if each is not None]


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    return nn.utils.get_total_norm([each.coalesce().values() if each.is_sparse else each for each in gradients])


def clip_by_norm(weights: Sequence[nn.Parameter], limit: float, job: Job) -> None:
    factor = (limit / (grad_norm(weights, job) + 1e-6)).clamp(max=1)  # the formula of `clip_grad_norm_`
    ignored = job.ignored().not_reduced
    if job.shares_update and any(each.requires_grad for each in ignored):
        job.notices.say(
            "clipping",
            "Each rank's gradient norm includes the weights that DDP is told to ignore, so under `ddp` the ranks clip "
            "by different factors, and their copies of the other weights drift apart. Sharded weights have no copies, "
            "and are clipped by the first rank's factor.",
        )
        _scale([each for each in weights if each in ignored], factor)
        weights = [each for each in weights if each not in ignored]
        start_broadcast(factor, 0, job.ranks.data)()
    _scale(weights, factor)


def _scale(weights: Sequence[nn.Parameter], factor: Tensor) -> None:
    if factor.is_cpu and factor == 1:
        return
    factor_on = cache(factor.to)
    for gradient in (weight.grad for weight in weights if weight.grad is not None):
        if type(gradient) is UntouchedGradient:
            gradient.scale(factor)
        else:
            (local := local_of(gradient).detach()).mul_(factor_on(local.device))


def share_overflow(job: Job) -> None:
    """Has a loss scaler skip the step on all ranks if one's own weights overflow, since all take part in an update."""
    if not (job.shares_update and (ignored := job.ignored().not_reduced)):
        return
    own = [each for each in job.model.parameters() if each in ignored and each.requires_grad]
    norm = _norm([each.grad for each in own if each.grad is not None]).to(job.device, torch.float32)
    dist.all_reduce(norm)
    has_own = all(each.grad is not None for each in own)
    _scale(own if has_own else list(job.model.parameters()), torch.where(norm.isfinite(), 1.0, torch.nan))


def norm_over_ranks(tensors: Sequence[Tensor], group: Group, device: torch.device, *, are_copies: bool) -> Tensor:
    """Returns the 2-norm of all ranks' tensors together. The ordinary ones among them `are_copies`, or else shards."""
    norms: dict[tuple[torch.device, int], list[Tensor]] = defaultdict(list)  # by place, and by how many ranks have each
    for tensor in tensors:
        copies = group.size // tensor.shard.layout.ranks if is_sharded(tensor) else group.size if are_copies else 1
        values = tensor.coalesce().values() if tensor.is_sparse else local_of(tensor).detach()
        # In chunks: over a large tensor a CPU's float32 sum loses digits, and a float64 one needs a copy.
        for chunk in values.reshape(-1).split(_NORM_CHUNK) if values.is_cpu else [values]:
            norm = torch.linalg.vector_norm(chunk, dtype=torch.promote_types(chunk.dtype, torch.float32))
            norms[norm.device, copies].append(norm)
    square = torch.zeros((), dtype=torch.float64, device=device)
    for (_, copies), alike in norms.items():
        square += torch.stack(alike).double().square().sum().to(device) / copies
    if group.size > 1:
        dist.all_reduce(square, group=group.process_group)
    return square.sqrt().to(torch.promote_types(torch.get_default_dtype(), torch.float32))
