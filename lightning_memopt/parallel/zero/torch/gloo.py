"""Gives FSDP2 collectives that are several times faster than gloo's own, which copy and send more than they must."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class _Allocating:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Allocating):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        chunks = output_tensor.view(group.size(), -1)
        if chunks[group.rank()].data_ptr() != input_tensor.data_ptr():
            chunks[group.rank()] = input_tensor
        sent = [dist.broadcast(chunk, group=group, group_src=rank, async_op=True) for rank, chunk in enumerate(chunks)]
        for work in sent:
            work.wait()


class ReduceScatter(_Allocating):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        rank, size = group.rank(), group.size()
        chunks = input_tensor.view(size, -1)
        for shift in range(1, size):
            target, source = (rank + shift) % size, (rank - shift) % size
            received, sent = (
                [len(output_tensor) * (other == peer) for other in range(size)] for peer in (source, target)
            )
            dist.all_to_all_single(output_tensor, chunks[target], received, sent, group)
            chunks[rank] += output_tensor
        torch.div(chunks[rank], size if op == dist.ReduceOp.AVG else 1, out=output_tensor)
