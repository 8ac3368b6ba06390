"""Rearranges the rows of fused attention tensors and of the vocabulary, without reading them."""

import math
from collections.abc import Iterable

from lightning_memopt.checkpoint.splits import Narrowed
from lightning_memopt.checkpoint.tensors import Joined, StoredTensor, Strided, joined
from lightning_memopt.errors import CheckpointError


def gathered(tensor: StoredTensor, spans: Iterable[tuple[int, int]]) -> StoredTensor:
    """The rows of each span, given by its start and length."""
    width = math.prod(tensor.shape[1:])
    spans = list(spans)
    runs = [(tensor, start * width, (start + length) * width) for start, length in spans]
    return Joined(runs, [sum(length for _, length in spans), *tensor.shape[1:]], "a fused tensor")


def share(tensor: StoredTensor, count: int, name: str) -> int:
    """The rows of each of `count` equal parts."""
    if not tensor.shape or not tensor.numel or not count or tensor.shape[0] % count:
        raise CheckpointError(f"{name} of shape {list(tensor.shape)} does not fit the checkpoint's count of heads.")
    return tensor.shape[0] // count


def deinterleaved(tensor: StoredTensor, heads: int, parts: int, name: str) -> StoredTensor:
    """From rows in the order `[heads, size, parts]` to `[heads, parts, size]`."""
    size, width = share(tensor, heads * parts, name), math.prod(tensor.shape[1:])
    each = (gathered(tensor, [(head * size * parts, size * parts)]) for head in range(heads))
    swapped = [Strided(head, [parts, size, width], [width, parts * width, 1]) for head in each]
    return joined(swapped, name, tensor.shape)


def in_current_order(shard: StoredTensor, version: float, heads: int, parts: int, name: str) -> StoredTensor:
    """One rank's fused query, key and value as `[heads, parts, size]`, from a `checkpoint_version` before 2."""
    if version == 1:
        return deinterleaved(shard, heads, parts, name)
    size = share(shard, heads * parts, name)
    return gathered(shard, (((part * heads + head) * size, size) for head in range(heads) for part in range(parts)))


class _Unpadded(Narrowed):
    def __init__(self, padded: StoredTensor, rows: int) -> None:
        super().__init__(padded, 0, 0, rows)
        self.padded = padded


def resized(vocabulary: StoredTensor, rows: int) -> StoredTensor:
    """Padding rows are trained to be unlikely tokens, so trimmed ones come back. Any more repeat the last."""
    source = vocabulary.padded if isinstance(vocabulary, _Unpadded) else vocabulary
    if rows <= (saved := source.shape[0]):
        return _Unpadded(source, rows)
    return gathered(source, [(0, saved), *[(saved - 1, 1)] * (rows - saved)])
