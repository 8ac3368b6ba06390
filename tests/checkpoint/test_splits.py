import pytest
import torch

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.splits import Split
from lightning_memopt.checkpoint.tensors import InMemory


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("parts", [(1,), (1, 1), (4, 1, 1)])
def test_a_shard_is_its_slice_of_every_part(dim, parts):
    whole, split = torch.arange(12.0**3).view(12, 12, 12), Split(dim, parts)
    pieces = whole.split([12 // sum(parts) * part for part in parts], dim)
    shards = [torch.cat([piece.chunk(2, dim)[rank] for piece in pieces], dim) for rank in range(2)]
    for rank, shard in enumerate(shards):
        assert torch.equal(torch.cat(list(split.cut(InMemory(whole), rank, 2).chunks(37))), shard.flatten())
    assert torch.equal(split.join([InMemory(shard) for shard in shards], "w").read(), whole)


def test_shapes_that_do_not_fit_are_named():
    with pytest.raises(MemOptError, match=r"shapes \[2\], \[3\]"):
        Split(0).join([InMemory(torch.ones(2)), InMemory(torch.ones(3))], "w")
