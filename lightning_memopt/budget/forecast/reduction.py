"""Reduces a trace to a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from lightning_memopt._compat.torch import OpOverload
from lightning_memopt.blocks.cuts import slices_of
from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.forecast.recomputing import recomputation, saved_by
from lightning_memopt.budget.forecast.recording import Buffer, Call, Operation, Saved
from lightning_memopt.budget.forecast.trace import Trace
from lightning_memopt.budget.forecast.workspace import is_generated
from lightning_memopt.budget.plan import MODES, Hardware
from lightning_memopt.budget.profile import ARENA, HEAP, OPERATORS_PER_REPLAY, Cost, Curve, Profile, loss_rows_below
from lightning_memopt.device import device_of
from lightning_memopt.engine.dropout_attention import COPYING_INPUTS
from lightning_memopt.loss.head import piece_rows


class _Span(NamedTuple):
    """Says that `size` bytes are held from operator number `start` until just before `stop`."""

    size: int
    start: int
    stop: int
    row: int = HEAP


def profile_of(trace: Trace, hardware: Hardware, batch_bytes: int) -> Profile:
    return _Reduction(trace, hardware, batch_bytes).profile()


def _is_lowered(operator: OpOverload) -> bool:
    from lightning_memopt.engine.assignment import is_lowered

    return is_lowered(operator)


class _Reduction:
    def __init__(self, trace: Trace, hardware: Hardware, batch_bytes: int) -> None:
        self._trace, self._hardware, self._batch_bytes = trace, hardware, batch_bytes
        self._operations = trace.operations
        self._end = len(trace.operations) + 1
        self._backward_start = trace.backward_start or self._end
        self._seconds = np.array([hardware.seconds(step.flops, step.moved_bytes) for step in trace.operations])
        self._calls: dict[str, list[Call]] = defaultdict(list)
        self._held_until: dict[Buffer, int] = {}  # a block keeps its inputs, and autograd what is saved outside
        self._saved: dict[Call | None, list[Saved]] = defaultdict(list)
        for call in trace.calls:
            self._calls[call.block].append(call)
            for buffer in call.inputs if call.backward else ():
                self._held_until[buffer] = max(self._held_until.get(buffer, 0), call.backward[-1] + 1)
        for saved in trace.saved:
            self._saved[saved.call].append(saved)
        for saved in self._saved[None]:
            self._held_until[saved.buffer] = max(self._held_until.get(saved.buffer, 0), saved.released or self._end)
        device = device_of(hardware.device)
        self._default_rows = {vocabulary: piece_rows(vocabulary, width, device) for vocabulary, width in trace.heads}
        self._add_gradients_in_place()

    def _add_gradients_in_place(self) -> None:
        """Makes gradient sums reuse their first operand, as autograd does with real tensors but not fake ones."""
        for number, step in enumerate(self._operations[self._backward_start :], self._backward_start):
            is_sum = step.operator is torch.ops.aten.add.Tensor and len(step.reads) == 2 and step.makes
            if is_sum and (step.reads[0].died, step.reads[0].size) == (number + 1, step.makes[0].size):
                step.reads[0].died = number

    def profile(self) -> Profile:
        handed_over, arrived = self._gradients()
        gradients = self._curve(arrived)
        step = {
            rows: self._step(rows, handed_over) for rows in loss_rows_below(max(self._default_rows.values(), default=0))
        }
        read = step[None].pinned + self._curve(self._reads(self._trace.saved))
        curves = [read, *(cost.curve for cost in step.values())]
        moments = self._moments([row for curve in curves for row in (*curve, *(curve + gradients))])
        calls = {name: [call for call in own if call.forward] for name, own in self._calls.items()}
        calls = {name: own for name, own in calls.items() if own}
        blocks = {name: {mode: self._cost(own, mode, moments) for mode in MODES[:-1]} for name, own in calls.items()}
        unsliced = {name: cut for name, cut in self._trace.cuts.items() if isinstance(cut, str)}
        idle = [name for name in blocks if not _gains(step[None].curve[:, moments], blocks[name])]
        return Profile(
            step={
                rows: Cost(cost.curve[:, moments], cost.seconds, 0, cost.pinned[:, moments])
                for rows, cost in step.items()
            },
            gradients=gradients[:, moments],
            is_forward=moments < self._backward_start,
            blocks=blocks,
            graphs=len({tuple(buffer.shape for buffer in call.saved) for call in self._trace.calls}),
            turnover=(self._turnover(ARENA), self._turnover(HEAP)),
            entries={name: max(int(moments.searchsorted(own[-1].forward[0])) - 1, 0) for name, own in calls.items()},
            working={name: max(map(self._working, own)) for name, own in calls.items()},
            unsliced=dict.fromkeys(idle, "its results take as much as slices would save") | unsliced
            if self._hardware.may_slice
            else {},
            head_copies=self._copies_of_heads()[:, moments],
            generated_kernels=sum(is_generated(step.operator) for step in self._operations),
        )

    def _own_span(self, buffer: Buffer) -> _Span:
        """Returns for how long the code itself holds a buffer."""
        step = self._operations[buffer.born]
        row = ARENA if step.call and self._hardware.has_arena and _is_lowered(step.operator) else HEAP
        return _Span(buffer.size, buffer.born, buffer.died or self._end, row)

    def _span(self, buffer: Buffer) -> _Span:
        span = self._own_span(buffer)
        return span._replace(stop=max(span.stop, self._held_until.get(buffer, 0)))

    def _reads(self, saved: Iterable[Saved]) -> list[_Span]:
        """Returns when offloaded buffers are back on the device."""
        spans = {(each.buffer, each.read): each.released or self._end for each in saved if each.read}
        return [_Span(buffer.size, read, released) for (buffer, read), released in spans.items() if read]

    def _workspaces(self, numbers: Iterable[int]) -> list[_Span]:
        return [_Span(size, number, number + 1) for number in numbers if (size := self._operations[number].workspace)]

    def _curve(self, spans: Iterable[_Span]) -> Curve:
        changes = np.zeros((2, self._end + 1), np.int64)
        for size, start, stop, row in spans:
            changes[row, start] += size
            changes[row, max(start, stop)] -= size
        return changes.cumsum(1)[:, :-1]

    def _gradients(self) -> tuple[list[_Span], list[_Span]]:
        """Returns the gradients' spans before and after the end of their block's backward.

        That is when a captured block hands them over.
        """
        waiting, arrived = [], []
        for gradient in self._trace.gradients:
            calls = next((calls for name, calls in self._calls.items() if gradient.weight.startswith(f"{name}.")), [])
            arrival = max([gradient.arrival, *(call.backward[-1] + 1 for call in calls if call.backward)])
            row = ARENA if calls and self._hardware.has_arena else HEAP
            waiting.append(_Span(gradient.size, gradient.arrival, arrival, row))
            arrived.append(_Span(gradient.size, arrival, self._end, row))
        return waiting, arrived

    def _turnover(self, row: int) -> int:
        totals: Counter[Call] = Counter()
        for step in self._operations:
            if step.call:
                totals[step.call] += sum(span.size for span in map(self._span, step.makes) if span.row == row)
                if row == HEAP and step.operator in COPYING_INPUTS:
                    totals[step.call] += step.moved_bytes - sum(buffer.size for buffer in step.makes)
        return max(totals.values(), default=0)

    def _segments(self) -> Iterator[slice]:
        """Yields the runs of operators that belong to one direction of one block, or lie between blocks."""
        start = 0
        for _, run in groupby(
            (step.call, number < self._backward_start) for number, step in enumerate(self._operations)
        ):
            yield slice(start, start := start + len(list(run)))

    def _moments(self, curves: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the operator numbers at which a curve peaks within a segment, and the last of each segment."""
        moments = {self._end - 1}
        for segment in self._segments():
            moments |= {segment.stop - 1, *(segment.start + int(curve[segment].argmax()) for curve in curves)}
        return np.array(sorted(moments))

    # The loss

    def _is_chunk(self, step: Operation, buffer: Buffer) -> bool:
        """On a CPU only the product has a chunk's size. On a GPU all that follows it does, of any of the classes."""
        if step.call or len(buffer.shape) != 2:
            return False
        rows, classes = buffer.shape
        if self._hardware.is_on_host:
            return classes in self._default_rows and step.operator is torch.ops.aten.new_empty.default
        return any(rows <= most and each / 2 < classes <= each for each, most in self._default_rows.items())

    def _copies_of_heads(self) -> Curve:
        clones = (step for step in self._operations if step.operator is torch.ops.aten.clone.default and not step.call)
        buffers = (buffer for step in clones for buffer in step.makes if buffer.shape in self._trace.heads)
        return self._curve(self._own_span(buffer) for buffer in buffers if buffer.born < self._backward_start)

    def _step(self, rows: int | None, gradients: list[_Span]) -> Cost:
        spans = [_Span(self._batch_bytes, 0, self._end), *gradients, *self._workspaces(range(len(self._operations)))]
        held = []
        for step in self._operations:
            for buffer in step.makes:
                spans.append(span := self._own_span(buffer))
                held.append(span._replace(start=span.stop, stop=self._held_until.get(buffer, 0)))
                if rows and self._is_chunk(step, buffer) and rows < buffer.shape[0]:
                    spans[-1] = span._replace(size=span.size // buffer.shape[0] * rows)
        seconds = float(self._seconds.sum())
        if rows:  # each further chunk reads the weight twice, and adds to its gradient
            (vocabulary, width), chunks = max(self._trace.heads.items())
            further = chunks * (self._default_rows[vocabulary] / rows - 1)
            seconds += max(further, 0) * self._hardware.seconds(0, 3 * 4 * vocabulary * width)
        own = self._curve(spans)
        return Cost(own + self._curve(held), seconds, 0, own + self._curve(self._reads(self._saved[None])))

    # The blocks

    def _cost(self, calls: Sequence[Call], mode: str, moments: np.ndarray) -> Cost:
        spans: list[_Span] = []
        pinned: list[_Span] = []
        seconds, kept = 0.0, 0
        for call in calls:
            share, slicing, overhead = self._slicing(call, mode)
            spans, pinned, seconds = spans + slicing, pinned + slicing, seconds + overhead
            if not call.backward:
                waiting = self._saved[call] if mode in ("off", "selective") else ()  # for a backward that never comes
                spans += [
                    _Span(each.buffer.size, self._span(each.buffer).stop, each.released or self._end)
                    for each in {each.buffer: each for each in waiting}.values()
                ]
                continue
            buffers, repeated = recomputation(
                "layer" if mode in SLICED else mode, call, self._operations, self._hardware
            )
            start, stop = call.backward[0], call.backward[-1] + 1
            waiting_spans = [span._replace(start=span.stop, stop=start) for span in map(self._span, buffers)]
            needed = map(self._span, {*saved_by(call), *buffers})
            working = [_Span(int(share * span.size), start, stop, span.row) for span in needed]
            spans += waiting_spans + working
            if mode == "off" and not self._hardware.is_captured:  # eager operators read what they saved one by one
                pinned += self._reads(self._saved[call])
            else:
                pinned += working + [_Span(buffer.size, start, stop) for buffer in call.inputs]
                pinned += waiting_spans if mode == "selective" and not self._hardware.is_captured else []
            seconds += float(self._seconds[repeated].sum())
            kept += sum(buffer.size for buffer in (*buffers, *call.inputs))
        return Cost(_at(moments, spans), seconds, kept, _at(moments, pinned))

    def _slicing(self, call: Call, mode: str) -> tuple[float, list[_Span], float]:
        """Returns the share of a call that one slice is, what slicing does to the curve, and the time that it adds."""
        if mode not in SLICED:
            return 1, [], 0
        rows = self._trace.cuts.get(call.block)
        count = slices_of(rows, SLICED[mode]) if isinstance(rows, int) else 1
        share = -(-rows // count) / rows if isinstance(rows, int) else 1
        spans, joined = [], 0
        for numbers in filter(None, (call.forward, call.backward)) if count > 1 else ():
            start, stop = numbers[0], numbers[-1] + 1
            made = [self._own_span(buffer) for number in numbers for buffer in self._operations[number].makes]
            inner = [span for span in made if span.stop <= stop] + self._workspaces(numbers)
            spans += [span._replace(size=-int((1 - share) * span.size)) for span in inner]
            for span in (span for span in made if span.stop > stop):  # the slices' results, and those joined
                spans += [_Span(span.size, start, stop), _Span(span.size, start, span.start)]
                joined += span.size
            read = {buffer for number in numbers for buffer in self._operations[number].reads if buffer.born < start}
            spans += [span._replace(start=span.stop, stop=stop) for span in map(self._span, read)]
        weights = sum(each.size for each in self._trace.gradients if each.weight.startswith(f"{call.block}."))
        if call.backward and count > 1:  # each slice's gradients are added to those so far
            spans.append(_Span(weights, call.backward[0], call.backward[-1] + 1))
        operators = SLICED[mode] * (2 * len(call.forward) + len(call.backward) + OPERATORS_PER_REPLAY)
        return (
            share,
            spans,
            self._hardware.seconds(0, 2 * joined + 5 * count * weights) + operators / self._hardware.rates.operators,
        )

    def _working(self, call: Call) -> int:
        made = [self._own_span(buffer) for number in call.forward for buffer in self._operations[number].makes]
        forward = self._curve(made + self._workspaces(call.forward)).sum(0)[call.forward].max()
        return max(int(forward), sum(buffer.size for buffer in saved_by(call)))


def _gains(step: Curve, costs: Mapping[str, Cost]) -> bool:
    """Returns whether the finest slices lower the peak while a block runs."""
    whole, sliced = ((step + costs[mode].curve).sum(0) for mode in ("layer", [*SLICED][-1]))
    return bool(sliced[sliced != whole].max(initial=0) < whole[sliced != whole].max(initial=0))


def _at(moments: np.ndarray, spans: Iterable[_Span]) -> Curve:
    curve = np.zeros((2, len(moments)), np.int64)
    for size, start, stop, row in spans:
        curve[row, (start <= moments) & (moments < stop)] += size
    return curve
