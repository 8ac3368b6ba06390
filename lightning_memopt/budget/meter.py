"""Runs one real step in the least memory, and records what each call of a block keeps and costs.

The first call of each kind of block runs in slices. If it cannot, the blocks within it are recomputed too, or what it
saves is offloaded. Later calls of that kind do without, if the first has shown that there is room.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lightning_memopt._compat.scoped import attributes
from lightning_memopt._compat.torch import (
    UnderCompiler,
    after_backward,
    is_graph_retained,
    is_within_function_transform,
    next_autograd_node,
    result_bytes,
    storage_id,
    tensors_in,
)
from lightning_memopt.autograd.graph import upstream
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint
from lightning_memopt.blocks.activation_offload import ActivationOffload
from lightning_memopt.blocks.block import Block
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, Inner, Peers, Usage
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.batches import batch_tensors
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.watch import MemoryWatch

FINEST = max(SLICED, key=SLICED.__getitem__)
MAY_KEEP = 1 / 128  # of the room, for calls so small that it is not worth recomputing them

_PRODUCTS = ("Mm", "Addmm", "Convolution", "ScaledDotProduct")  # the nodes whose results "selective" keeps
_GENERATED = ("Convolution", "Mkldnn")
_WORKING = 2.5  # a call's working memory, in multiples of what it saves
_LARGEST_EXPANSION = 64  # of an input, in a block that is mostly weights
_NEGLIGIBLE = 4 * MIB


@dataclass(eq=False)
class Call:
    """Records one call of a block. Its sizes are bytes, and its moments are positions in `Meter.moments`."""

    block: Block
    parent: "Call | None"
    mode: str
    inputs: int  # that no earlier call had
    usage: Usage = field(default_factory=Usage)
    slices: int = 1
    outputs: int = 0
    products: int = 0  # their results
    operators: int = 0
    generated: int = 0  # how many of its operators need machine code for their shapes
    is_kept: bool = True  # no backward pass has freed its graph
    children: list["Call"] = field(default_factory=list)
    forward: list[int] = field(default_factory=list)
    backward: list[int] = field(default_factory=list)

    @property
    def dropped(self) -> int:
        return self.usage.total + sum(child.dropped for child in self.children)

    @property
    def saved(self) -> int:
        """Is what it would keep without recompute, besides its inputs."""
        return self.usage.kept + self.dropped

    def lineage(self) -> list["Call"]:
        return [*(self.parent.lineage() if self.parent else ()), self]


class Moment(NamedTuple):
    """Is a stretch of the step in which the same calls run."""

    start: int
    peak: int
    end: int
    offloaded: int
    arrived: int  # of this step's gradients, at its end
    freed: int  # of those, by an update in the backward pass
    optimizer: int
    is_forward: bool  # no backward pass has begun
    in_block: bool


class _Example(NamedTuple):
    working: float
    inputs: int
    weights: int


@dataclass(frozen=True)
class Rules:
    """Says how the calls of a measured step may run."""

    parts: Mapping[str, Sequence[Block]]  # the blocks directly within each
    recompute: str | None  # if all must have that mode
    may_slice: bool
    to_come: int  # the gradients and the optimizer's state that are not there yet
    most_offloaded: float
    is_strict: bool  # an allocation has failed, so the budget says nothing of the room that there is
    peers: Peers


class Meter:
    def __init__(self, rules: Rules, watch: MemoryWatch, offload: ActivationOffload | None) -> None:
        self.calls: list[Call] = []  # the outermost ones
        self.moments: list[Moment] = []
        self.arrived = self.optimizer = 0
        self.freed: Callable[[], int] = int
        self.is_replaying = False
        self.could_take_less = False  # some call has used the room that there was
        self._rules, self._watch, self._offload = rules, watch, offload
        self._forward: Call | None = None
        self._backward: list[Call] = []
        self._is_forward = True
        self._level = self._away = self._kept = self._largest_rise = 0
        self._examples: dict[Any, _Example] = {}
        self._decided: dict[Block, bool] = {}  # whether the blocks within it run as blocks
        self._weights = cache(lambda block: sum(weight.nbytes for weight in block.module.parameters()))
        self._inputs: WeakSet[torch.UntypedStorage] = WeakSet()
        self._hooks = ExitStack()

    @contextmanager
    def recording(self, weights: Sequence[nn.Parameter]) -> Iterator[None]:
        pending = {weight: weight.nbytes for weight in weights if weight.requires_grad and weight.is_leaf}

        def arrive(weight: Any) -> None:
            self.arrived += pending.pop(weight, 0)

        with self._hooks:
            for weight in pending:
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(arrive))
            self._level = self._watch.take_peak()[1]
            yield
            self.mark()

    def mark(self) -> None:
        """Ends a moment."""
        (peak, level), away = self._watch.take_peak(), self._offload.away if self._offload else 0
        running = self._forward.lineage() if self._forward else []
        for moments in (*(call.forward for call in running), *(call.backward for call in self._backward)):
            moments.append(len(self.moments))
        state = self.arrived, self.freed(), self.optimizer
        in_block = bool(running or self._backward)
        self.moments.append(Moment(self._level, peak, level, max(away, self._away), *state, self._is_forward, in_block))
        if self._backward:
            self._largest_rise = max(self._largest_rise, peak - max(level, self._level))
        self._level, self._away = level, away

    def before_backward(self) -> None:
        self.mark()
        self._is_forward = False

    def is_short_of(self, count: int) -> bool:
        """Tells whether that much more would pass the budget, during the backward pass of another block."""
        return not self._watch.has_room(count + self._largest_rise)

    # A block's call

    def __call__(self, block: Block, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        if self.is_replaying or is_within_checkpoint() or is_within_function_transform():
            return inner(call, replace(policy, meter=None, usage=None))
        inputs = [each for each in batch_tensors((call.args, call.kwargs), 4) if _is_dense(each)]
        kind = type(block.module), tuple(map(type, block.module.children())), torch.is_grad_enabled()
        mode = self._choose(block, call, policy, self._examples.get(kind), inputs)
        block.set_mode(mode)
        new = {each.untyped_storage(): each.nbytes for each in inputs if storage_id(each)}
        record = Call(block, self._forward, mode, sum(new[each] for each in new if each not in self._inputs))
        self._inputs.update(new)
        (self._forward.children if self._forward else self.calls).append(record)
        self.mark()
        first_node = next_autograd_node()
        with attributes(self, _forward=record):
            own = replace(policy, recompute=block.policy.recompute, slices=block.policy.slices, usage=record.usage)
            output = inner(call, own)
            self.mark()
        record.slices = block.slicing.slices
        self._examine(record, tensors_in(output), first_node)
        moments = [self.moments[index] for index in record.forward]
        rise = max(each.peak for each in moments) - moments[-1].end
        working = _WORKING * record.saved or record.slices * max(rise, MIB // 8) + record.outputs
        self._examples[kind] = _Example(working, sum(each.nbytes for each in inputs), self._weights(block))
        self._kept += record.usage.kept * (mode == "off" and not record.children)
        return output

    def _working(self, block: Block, example: _Example | None, inputs: list[Tensor]) -> tuple[float, float]:
        """Returns the working memory of a whole call, by the last of its kind, and a bound from its sizes alone."""
        count, weights = sum(each.nbytes for each in inputs), self._weights(block)
        bound = sum(each.numel() for each in inputs) * (weights + count) or math.inf
        if not example:
            return math.inf, bound
        scale = max(count / max(example.inputs, 1), 1) ** 2 * max(weights / max(example.weights, 1), 1)
        return example.working * scale, bound

    def _choose(
        self, block: Block, call: BlockCall, policy: BlockPolicy, example: _Example | None, inputs: list[Tensor]
    ) -> str:
        """A replay must find the blocks within a recomputed one as they were, so they keep their first mode."""
        rules, (expected, bound) = self._rules, self._working(block, example, inputs)
        floats = sum(each.nbytes for each in inputs if each.is_floating_point())
        is_settled = block in self._decided
        if is_settled and any(each.mode != "off" for each in (self._forward.lineage() if self._forward else ())):
            return block.mode
        room = 0 if rules.is_strict else self._watch.budget - self._watch.level() - rules.to_come
        offload = self._offload
        is_tight, must_stay, must_drop = map(bool, rules.peers.highest([
            expected > _NEGLIGIBLE and 2 * min(expected, bound) > room,
            not (offload and offload.is_usable and offload.away < rules.most_offloaded),
            self._kept + expected / _WORKING > _NEGLIGIBLE + MAY_KEEP * max(room, 0),
        ]))  # fmt: skip
        self.could_take_less |= expected > _NEGLIGIBLE and not is_tight
        is_tight &= not isinstance(call.forward, UnderCompiler)
        mode, has_parts = rules.recompute or "layer", False
        may_slice = rules.may_slice and not (self._decided.get(block) or block.recompute.obstacle)
        # Each slice has gradients of its own for the weights, which a few rows' activations do not outweigh.
        may_slice &= is_tight and not (
            torch.is_grad_enabled() and 0 < floats * _LARGEST_EXPANSION < _trained_bytes(block)
        )
        if may_slice and self._can_slice(block, call, policy):
            mode = FINEST
        else:
            has_parts = is_tight
            mode = mode if rules.recompute or (must_stay if is_tight else must_drop) else "off"
        if not is_settled:
            self._decided[block] = has_parts
            for part in () if has_parts else self._undecided_within(block):
                part.is_suspended, self._decided[part] = True, False
        return mode

    def _can_slice(self, block: Block, call: BlockCall, policy: BlockPolicy) -> bool:
        with ExitStack() as stack:
            for part in self._within(block):
                stack.enter_context(attributes(part, is_suspended=True))
            return block.slicing.cut_for(call, replace(policy, slices=SLICED[FINEST])) is not None

    def _within(self, block: Block) -> list[Block]:
        return [each for part in self._rules.parts.get(block.name, ()) for each in (part, *self._within(part))]

    def _undecided_within(self, block: Block) -> list[Block]:
        return [part for part in self._within(block) if part not in self._decided]

    def _examine(self, call: Call, results: list[Tensor], first_node: int) -> None:
        """Reads the call's operators off autograd's graph, and has the backward pass say when it gets there."""
        call.outputs = sum(each.nbytes for each in results if _is_dense(each))
        nodes = upstream(results, since=first_node)
        call.operators, call.is_kept = len(nodes) // call.slices, bool(nodes)
        for node in nodes:
            name = node.name()
            call.products += result_bytes(node) if name.startswith(_PRODUCTS) else 0
            call.generated += name.startswith(_GENERATED)
        call.generated = 2 * call.generated // call.slices
        for node in nodes.intersection(each.grad_fn for each in results):
            self._hooks.enter_context(node.register_prehook(partial(self._enter_backward, call)))

    def _enter_backward(self, call: Call, _: Any) -> None:
        if call in self._backward:
            return
        self.mark()
        if not self._backward:
            after_backward(self._leave_backward)
        self._backward = call.lineage()
        for each in self._backward:
            each.is_kept = is_graph_retained()

    def _leave_backward(self) -> None:
        self.mark()
        self._backward = []


def _trained_bytes(block: Block) -> int:
    return sum(weight.nbytes for weight in block.module.parameters() if weight.requires_grad)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
