"""Works out what each recompute mode keeps of one call of a block, and which operators it runs again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_memopt.blocks.recompute.selective import COSTLY
from lightning_memopt.budget.forecast.recording import Buffer, Call, Operation
from lightning_memopt.budget.plan import Hardware
from lightning_memopt.engine.dropout_attention import DRAW_BITS

aten = torch.ops.aten

# With the point-wise operators, those that PyTorch's partitioner is willing to run twice.
_CHEAP = {aten._to_copy, aten.amax, aten.clone, aten.gelu, aten.mean, aten.sum, aten.var, aten.var_mean}


class Recomputation(NamedTuple):
    kept: list[Buffer]  # besides the inputs
    repeated: list[int]  # operators, by number


def saved_by(call: Call) -> list[Buffer]:
    """Returns the buffers that a call saves for its backward without recompute, besides its inputs."""
    own = set(call.forward)
    return [buffer for buffer in call.saved if buffer.born in own]


def recomputation(mode: str, call: Call, operations: Sequence[Operation], hardware: Hardware) -> Recomputation:
    saved = saved_by(call)
    if mode == "off" or not saved:
        return Recomputation(saved, [])
    if mode == "selective" and hardware.is_captured:
        return _cut(saved, set(call.forward), operations)
    replayed = [number for number in call.forward if number <= max(buffer.born for buffer in saved)]
    if mode == "selective":
        costly = [number for number in call.forward if operations[number].operator in COSTLY]
        kept = [buffer for number in costly for buffer in operations[number].makes]
        return Recomputation(kept, [number for number in replayed if number not in costly])
    return Recomputation([buffer for buffer in saved if operations[buffer.born].operator is DRAW_BITS], replayed)


def _cut(saved: list[Buffer], own: set[int], operations: Sequence[Operation]) -> Recomputation:
    """Keeps each buffer, or what it can be computed from cheaply if that adds no more bytes. This is near a min-cut."""
    kept: dict[Buffer, None] = {}
    repeated: set[int] = set()
    for buffer in sorted(saved, key=lambda buffer: buffer.born):
        sources, between, pending = dict[Buffer, None](), set[int](), [buffer]
        while pending:
            current = pending.pop()
            if current in kept or current.born not in own or current.born in repeated | between:
                continue
            if _is_cheap(operations[current.born]) and not current.is_random:
                between.add(current.born)
                pending += operations[current.born].reads
            else:
                sources[current] = None
        if sum(source.size for source in sources) <= buffer.size:
            kept |= sources
            repeated |= between
        else:
            kept[buffer] = None
    return Recomputation(list(kept), sorted(repeated))


def _is_cheap(operation: Operation) -> bool:
    return torch.Tag.pointwise in operation.operator.tags or operation.operator.overloadpacket in _CHEAP
