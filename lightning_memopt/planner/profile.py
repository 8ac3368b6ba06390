"""Reduces a trace to the few moments at which memory can peak, with what each choice adds at each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from lightning_memopt._compat.torch import OpOverload
from lightning_memopt.engine.dropout_attention import COPYING_INPUTS
from lightning_memopt.loss.cross_entropy import SMALLEST_ROWS, piece_rows
from lightning_memopt.planner.recomputing import recomputation, saved_by
from lightning_memopt.planner.recording import Buffer, Call
from lightning_memopt.planner.setting import HOST, MODES, Setting
from lightning_memopt.planner.trace import Trace

# Bytes at each moment, in two rows. ONNX Runtime's arena stays as large as it ever was, so the two peaks add up.
Curve = np.ndarray
ARENA, HEAP = 0, 1

_ONCE_PER_CHUNK = torch.ops.aten.scatter_add_.default  # the chunked loss calls it once for each chunk


class _Span(NamedTuple):
    """Says that `size` bytes are held from operator number `start` until just before `stop`."""

    size: int
    start: int
    stop: int
    row: int = HEAP


@dataclass(frozen=True)
class Cost:
    curve: Curve
    seconds: float
    kept: int = 0  # by a block, from its forward to its backward


@dataclass(frozen=True)
class Profile:
    step: Mapping[int | None, Cost]  # by `Plan.loss_rows`, without what the blocks keep
    gradients: Curve  # those that have arrived
    is_forward: np.ndarray
    blocks: Mapping[str, Mapping[str, Cost]] = field(default_factory=dict)  # by name and mode
    graphs: int = 1  # how many different ones the blocks need
    turnover: tuple[int, int] = (0, 0)  # the most that one block allocates, forward and backward, in each row
    heap_rise: int = 0  # the most that the heap gains outside the blocks, as for the loss
    trained: frozenset[str] | None = None  # the weights that got a gradient

    @classmethod
    def of_state_alone(cls, activations: int, gradients: int) -> "Profile":
        """Returns a profile with a single moment, for a step that could not be traced."""
        return cls({None: Cost(np.array([[0], [activations]]), 0.0)}, np.array([[0], [gradients]]), np.zeros(1, bool))


def profile_of(trace: Trace, setting: Setting, batch_bytes: int) -> Profile:
    return _Reduction(trace, setting, batch_bytes).profile()


def _is_lowered(operator: OpOverload) -> bool:
    from lightning_memopt.engine.placement import is_lowered  # it imports onnx, which other engines do without

    return is_lowered(operator)


class _Reduction:
    def __init__(self, trace: Trace, setting: Setting, batch_bytes: int) -> None:
        self._trace, self._setting, self._batch_bytes = trace, setting, batch_bytes
        self._operations = trace.operations
        self._end = len(trace.operations) + 1
        self._backward_start = trace.backward_start or self._end
        self._seconds = np.array([setting.seconds(step.flops, step.moved_bytes) for step in trace.operations])
        self._calls: dict[str, list[Call]] = defaultdict(list)
        self._held_until: dict[Buffer, int] = {}  # a block keeps its inputs
        self._holders: dict[Buffer, int] = defaultdict(int)
        for call in trace.calls:
            self._calls[call.block].append(call)
            for buffer in call.inputs if call.backward else ():
                self._held_until[buffer] = max(self._held_until.get(buffer, 0), call.backward[-1] + 1)
                self._holders[buffer] += 1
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
        step = {rows: self._step(rows, handed_over) for rows in self._loss_rows()}
        moments = self._moments([row for cost in step.values() for row in (*cost.curve, *(cost.curve + gradients))])
        return Profile(
            step={rows: Cost(cost.curve[:, moments], cost.seconds) for rows, cost in step.items()},
            gradients=gradients[:, moments],
            is_forward=moments < self._backward_start,
            blocks={
                name: {mode: self._cost(calls, mode, moments) for mode in MODES} for name, calls in self._calls.items()
            },
            graphs=len({tuple(buffer.shape for buffer in call.saved) for call in self._trace.calls}),
            turnover=(self._turnover(ARENA), self._turnover(HEAP)),
            heap_rise=self._rise((step[None].curve + gradients)[HEAP]),
            trained=frozenset(gradient.weight for gradient in self._trace.gradients),
        )

    def _span(self, buffer: Buffer) -> _Span:
        step = self._operations[buffer.born]
        row = ARENA if step.call and self._setting.has_arena and _is_lowered(step.operator) else HEAP
        return _Span(buffer.size, buffer.born, max(buffer.died or self._end, self._held_until.get(buffer, 0)), row)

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
            row = ARENA if calls and self._setting.has_arena else HEAP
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

    def _rise(self, heap: np.ndarray) -> int:
        outside = [segment for segment in self._segments() if not self._operations[segment.start].call]
        return max((int(heap[segment].max() - heap[max(segment.start - 1, 0)]) for segment in outside), default=0)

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

    def _loss_rows(self) -> list[int | None]:
        """Returns the chunk sizes to try: None for the default, and then its successive halves."""
        choices: list[int | None] = [None]
        rows = max((piece_rows(*head) for head in self._trace.heads), default=0)
        while rows > SMALLEST_ROWS:
            choices.append(rows := SMALLEST_ROWS * -(-rows // (2 * SMALLEST_ROWS)))
        return choices

    def _step(self, rows: int | None, gradients: list[_Span]) -> Cost:
        spans = [_Span(self._batch_bytes, 0, self._end), *gradients]
        defaults = {vocabulary: piece_rows(vocabulary, width) for vocabulary, width in self._trace.heads}
        for step in self._operations:
            for buffer in step.makes:
                spans.append(span := self._span(buffer))
                default = defaults.get(buffer.shape[1], 0) if len(buffer.shape) == 2 and not step.call else 0
                if default and 1 < buffer.shape[0] <= default:  # a chunk of logits
                    spans[-1] = span._replace(size=span.size // buffer.shape[0] * min(rows or default, default))
        seconds = float(self._seconds.sum())
        if rows:  # each further chunk reads the weight twice, and adds to its gradient
            chunks = sum(step.operator is _ONCE_PER_CHUNK for step in self._operations if not step.call)
            vocabulary, width = max(self._trace.heads)
            further = chunks * (defaults[vocabulary] / rows - 1)
            seconds += max(further, 0) * self._setting.seconds(0, 3 * 4 * vocabulary * width)
        return Cost(self._curve(spans), seconds)

    # The blocks

    def _cost(self, calls: Sequence[Call], mode: str, moments: np.ndarray) -> Cost:
        spans: list[_Span] = []
        seconds, kept = 0.0, 0
        for call in (call for call in calls if call.forward and call.backward):
            buffers, repeated = recomputation(mode, call, self._operations, self._setting)
            start, stop = call.backward[0], call.backward[-1] + 1
            spans += [span._replace(start=span.stop, stop=start) for span in map(self._span, buffers)]
            spans += [span._replace(start=start, stop=stop) for span in map(self._span, {*saved_by(call), *buffers})]
            seconds += float(self._seconds[repeated].sum())
            inputs = [buffer for buffer in call.inputs if self._holders[buffer] == 1]
            if mode == HOST:
                spans += [_Span(-buffer.size, buffer.died or start, start) for buffer in inputs]
                seconds += 2 * sum(buffer.size for buffer in inputs) / self._setting.rates.host_bytes
            kept += sum(buffer.size for buffer in (*buffers, *(() if mode == HOST else inputs)))
        curve = np.zeros((2, len(moments)), np.int64)
        for size, start, stop, row in spans:
            curve[row, (start <= moments) & (moments < stop)] += size
        return Cost(curve, seconds, kept)
