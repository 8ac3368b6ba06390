"""Pins host memory, whose blocks PyTorch's allocator rounds up to powers of two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_memopt.device.footprint import size
from lightning_memopt.errors import first_line

_ALIGNMENT = 512


def pinned_size(count: int) -> int:
    """Returns what a block of `count` bytes takes."""
    return count and 1 << (count - 1).bit_length()


def pin(count: int) -> Tensor:
    """Returns a block of bytes. PyTorch's own error would read as that of a full GPU, so it is not the cause."""
    try:
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        if "out of memory" not in first_line(error):
            raise
        raise OSError(f"the host could not pin {size(count)} more") from None


def pin_together(counts: Sequence[int]) -> list[torch.UntypedStorage]:
    """Returns a storage of each size. They lie in a few blocks, each of which lives as long as any of its storages."""
    storages: dict[int, torch.UntypedStorage] = {}
    for total, starts in packed(counts):
        block = pin(total).untyped_storage()
        storages |= {index: block[start : start + counts[index]] for index, start in starts.items()}
    return [storages[index] for index in range(len(counts))]


def packed(counts: Sequence[int]) -> list[tuple[int, dict[int, int]]]:
    """Returns the size of each block, and by index where its members start. It fits the largest first."""
    sizes = [-(-max(count, 1) // _ALIGNMENT) * _ALIGNMENT for count in counts]
    left, blocks = sorted(range(len(sizes)), key=lambda index: -sizes[index]), []
    while left:
        fillable = pinned_size(sum(sizes[index] for index in left) + 1) // 2
        total, starts, end = max(fillable, pinned_size(sizes[left[0]])), {}, 0
        for index in left:
            if end + sizes[index] <= total:
                starts[index], end = end, end + sizes[index]
        blocks.append((total, starts))
        left = [index for index in left if index not in starts]
    return blocks
