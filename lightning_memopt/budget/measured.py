"""Turns the record of a measured step into profiles. A block's curves say what each mode adds to that step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_memopt.blocks.slicing import SLICED
from lightning_memopt.budget.meter import Call, Moment
from lightning_memopt.budget.plan import FINER, MODES, Hardware
from lightning_memopt.budget.planner import Candidate
from lightning_memopt.budget.profile import HEAP, OPERATORS_PER_REPLAY, Cost, Curve, Profile, loss_rows_below
from lightning_memopt.device.footprint import MIB
from lightning_memopt.device.state_files import is_on_file
from lightning_memopt.loss.head import SMALLEST_ROWS, HeadSize

_PASSES = 4  # a replay moves what it saves about this often
_TEMPORARIES = (0.3, 1.5)  # the least and the most that a call needs beside what it saves, in multiples of that
_UNSEEN = MIB // 2  # of a slice's working memory, on a CPU
_COPIES_OF_A_CHUNK = 4  # of logits, on a GPU
_LARGE = 1 / 4  # of all that is saved, for a block whose parts are worth a choice each
_MOST_CELLS = 40_000  # blocks times moments. Beyond that neighbouring moments are merged

Span = tuple[float, int, int]  # that many bytes, from one moment until just before another


@dataclass
class MeasuredStep:
    calls: Sequence[Call]
    moments: Sequence[Moment]
    activations: np.ndarray  # at each moment's peak, without those that were offloaded
    gradients: np.ndarray  # that would have arrived by then
    heads: Sequence[HeadSize]
    hardware: Hardware
    recompute: str | None  # if the user has chosen

    def candidates(self) -> list[Candidate]:
        """Returns that of the outermost blocks, and then others in which the largest give way to their parts."""
        found, calls, split = [], list(self.calls), list[Call]()
        while True:
            found.append(self._candidate(calls, split))
            totals = {name: sum(call.saved for call in own) for name, own in _by_block(calls).items()}
            large = {each.block.name for each in calls if each.children}
            if not (large := {name for name in large if totals[name] > _LARGE * sum(totals.values())}):
                return found
            split += [call for call in calls if call.block.name in large]
            calls = [each for call in calls for each in (call.children if call.block.name in large else [call])]

    def _candidate(self, calls: Sequence[Call], split: Sequence[Call]) -> Candidate:
        blocks = _by_block(calls)
        stride = -(-len(self.moments) * max(len(blocks), 1) // _MOST_CELLS)
        grid = _Grid(len(self.moments), stride)
        finer = {name: _modes_within(own) for name, own in blocks.items() if any(call.children for call in own)}
        measured = {name: FINER if name in finer else _leanest(own) for name, own in blocks.items()}
        modes = {name: self._open_modes(own, measured[name]) for name, own in blocks.items()}
        opened = [span for call in split for span in self._between(call, call.usage.total)]
        offloaded = np.array([each.offloaded for each in self.moments])
        # Memory is read in pages, and what autograd has saved is known to the byte.
        known = _Grid(len(self.moments), 1).curve(span for call in self.calls for span in self._known(call))[HEAP]
        total = grid.pooled(np.maximum(self.activations + offloaded, known)) + grid.curve(opened)
        pinned = grid.pooled(self.activations) if offloaded.any() else total
        profile = Profile(
            step=dict(self._steps(total, pinned, grid)),
            gradients=grid.pooled(self.gradients),
            is_forward=grid.pooled(np.array([each.is_forward for each in self.moments]))[HEAP] > 0,
            blocks={name: {mode: self._cost(own, mode, grid) for mode in modes[name]} for name, own in blocks.items()},
            graphs=len({type(call.block.module) for call in self.calls}),
            turnover=(0, 3 * max((call.saved for call in calls), default=0)),
            entries={name: max(min(own[-1].forward, default=0) - 1, 0) // stride for name, own in blocks.items()},
            working={name: max(call.saved for call in own) for name, own in blocks.items()},
            unsliced={name: why for name, own in blocks.items() if (why := own[0].block.slicing.obstacle)},
            generated_kernels=sum(call.generated for call in self.calls),
        )
        return Candidate([profile], modes, measured, finer)

    def _open_modes(self, calls: Sequence[Call], measured: str) -> tuple[str, ...]:
        modes: Sequence[str] = [self.recompute] if self.recompute else MODES[:3]
        if calls[0].block.recompute.obstacle or not self.hardware.is_training:
            modes = ["off"]
        elif not (self.recompute or any(call.products for call in calls)):  # so nothing is known of what it would keep
            modes = ["off", "layer"]
        return (*modes, *(SLICED if measured in SLICED else [FINER] * (measured == FINER)))

    def _steps(self, total: Curve, pinned: Curve, grid: "_Grid") -> Iterator[tuple[int | None, Cost]]:
        """The step ran with the smallest chunks of the loss. Larger ones add to the moments outside the blocks."""
        outside = grid.pooled(np.array([not each.in_block for each in self.moments]))
        copies, hardware = 1 if self.hardware.is_on_host else _COPIES_OF_A_CHUNK, self.hardware
        seconds = sum(hardware.seconds(3 * self._flops(call), 3 * _PASSES * call.saved) for call in self.calls)
        seconds += 3 * sum(call.operators for call in self.calls) / hardware.rates.operators
        for rows in loss_rows_below(max((head.default_rows for head in self.heads), default=0)):
            own = [(head, min(rows or head.default_rows, head.default_rows, head.tokens)) for head in self.heads]
            more = sum(4 * copies * head.vocabulary * max(count - SMALLEST_ROWS, 0) for head, count in own)
            chunks = sum(
                head.tokens / count * hardware.seconds(0, 12 * head.vocabulary * head.width) for head, count in own
            )
            chunks += sum(hardware.seconds(6 * head.tokens * head.vocabulary * head.width, 0) for head in self.heads)
            yield rows, Cost(total + more * outside, seconds + chunks, 0, pinned + more * outside)

    # What a mode changes

    def _cost(self, calls: Sequence[Call], mode: str, grid: "_Grid") -> Cost:
        spans, pinned = [], []
        for call in calls if mode != FINER else ():
            own = self._unsliced(call, SLICED.get(mode, 1))
            inner = [span for child in call.children for span in self._without_recompute(child)]
            if mode == "off":
                spans += self._without_recompute(call)
                pinned += [span for each in _with_descendants(call) for span in self._unsliced(each, 1)]
                continue
            # What a replay brings back is all there at once, and cannot be offloaded.
            spans += own + [each for span in inner for each in _cut(span, self._own(call))]
            pinned += own + self._within(call, (call.saved + call.inputs) * (call.mode == "off") + _inner(call))
            if call.mode == "off":
                spans += self._between(call, call.inputs - call.usage.kept)
            if mode == "selective" != call.mode:
                spans += self._between(call, call.products) + self._within(call, call.products / 4)
                pinned += self._between(call, call.products)
        kept = sum(call.inputs + {"off": call.saved, "selective": call.products}.get(mode, 0) for call in calls)
        curve = grid.curve(spans)
        seconds = sum(self._seconds(call, mode) for call in calls)
        return Cost(curve, seconds, kept, grid.curve(pinned) if self.hardware.has_tier else curve)

    def _without_recompute(self, call: Call) -> list[Span]:
        calls = _with_descendants(call)
        return [span for each in calls for span in (*self._between(each, each.usage.total), *self._unsliced(each, 1))]

    def _unsliced(self, call: Call, slices: int) -> list[Span]:
        """Returns what fewer slices add to the call's working memory."""
        if call.slices == 1:
            return []
        # Streamed weights, the copies that products pack and their gradients come and go whatever a slice's size.
        streamed = sum(weight.nbytes for weight in call.block.module.parameters() if is_on_file(weight))
        forward, backward = call.outputs + 2 * streamed, 2 * call.outputs + 3 * streamed
        rises = [self.moments[at].peak - self.moments[at].end - forward for at in call.forward]
        rises += [self.moments[at].peak - self.moments[at].start - backward for at in call.backward]
        temporaries: float = call.slices * (max(*rises, 0) + _UNSEEN * self.hardware.is_on_host) - call.saved
        if call.saved:
            temporaries = min(max(temporaries, _TEMPORARIES[0] * call.saved), _TEMPORARIES[1] * call.saved)
        rows = 2 * call.slices if call.slices < max(SLICED.values()) else 0  # so few that slices differ in size
        share = 1 / min(slices, call.slices) + (1 / rows if rows and 1 < slices < call.slices else 0)
        return self._within(call, (call.saved + temporaries) * (share - 1 / call.slices))

    def _known(self, call: Call) -> list[Span]:
        """Returns what a call has surely held."""
        if call.children or not call.forward:
            return []
        kept = (call.inputs if call.usage.total else 0) + call.usage.kept
        return self._between(call, kept) + self._within(call, kept + call.usage.total / call.slices + call.outputs)

    def _within(self, call: Call, count: float) -> list[Span]:
        return [(count, start, stop) for start, stop in self._own(call)]

    def _between(self, call: Call, count: float) -> list[Span]:
        """Returns the moments at which the call's saved tensors wait for a backward pass."""
        if not (own := self._own(call)):  # a Sequential that the step walks has none
            return [(count, 0, len(self.moments))]
        starts = [*(start for start, _ in own[1:]), *[len(self.moments)] * call.is_kept]
        return [(count, stop, start) for (_, stop), start in zip(own, starts, strict=False)]

    def _own(self, call: Call) -> list[tuple[int, int]]:
        """Returns the runs of moments in which the call runs, forward or backward."""
        if call not in self._runs:
            runs = self._runs[call] = []
            for at in sorted({*call.forward, *call.backward}):
                runs.append((runs.pop()[0] if runs and runs[-1][1] == at else at, at + 1))
        return self._runs[call]

    @cached_property
    def _runs(self) -> dict[Call, list[tuple[int, int]]]:
        return {}

    def _seconds(self, call: Call, mode: str) -> float:
        hardware = self.hardware
        if mode == FINER:
            return self._seconds(call, call.mode) + sum(self._seconds(child, FINER) for child in call.children)
        slices = SLICED.get(mode, 1)
        operators = (3 * (slices - 1) + 1) * max(call.operators, 1) + slices * OPERATORS_PER_REPLAY
        if mode == "off" or (not call.saved and slices == 1):
            return 0.0
        seconds = hardware.seconds(0, _PASSES * call.saved) + operators / hardware.rates.operators
        return seconds + hardware.seconds(self._flops(call), 0) * (mode != "selective")

    def _flops(self, call: Call) -> float:
        """Takes each product to have the mean number of inputs for each result that the block's matrices have."""
        if (module := call.block.module) not in self._fan_in:
            matrices = [weight.shape for weight in module.parameters() if weight.ndim > 1]
            self._fan_in[module] = sum(each.numel() for each in matrices) / max(sum(each[0] for each in matrices), 1)
        return 2 * call.products / (2 if "16" in self.hardware.precision else 4) * self._fan_in[module]

    @cached_property
    def _fan_in(self) -> dict[object, float]:
        return {}


@dataclass(frozen=True)
class _Grid:
    """Merges each `stride` moments into one, and errs on the high side."""

    moments: int
    stride: int

    def pooled(self, values: np.ndarray) -> Curve:
        pooled = np.maximum.reduceat(values.astype(np.int64), np.arange(0, self.moments, self.stride))
        return np.stack([np.zeros_like(pooled), pooled])

    def curve(self, spans: Iterable[Span]) -> Curve:
        changes = np.zeros(self.moments + 1, np.int64)
        for count, start, stop in spans:
            changes[start] += int(count)
            changes[max(start, stop)] -= int(count)
        return self.pooled(changes.cumsum()[:-1])


def _by_block(calls: Iterable[Call]) -> dict[str, list[Call]]:
    blocks = defaultdict(list)
    for call in calls:
        blocks[call.block.name].append(call)
    return blocks


def _with_descendants(call: Call) -> list[Call]:
    return [call, *(each for child in call.children for each in _with_descendants(child))]


def _leanest(calls: Iterable[Call]) -> str:
    return max(
        (call.mode if call.slices > 1 or call.mode not in SLICED else "layer" for call in calls), key=MODES.index
    )


def _modes_within(calls: Sequence[Call]) -> Mapping[str, str]:
    inner = _by_block(child for call in calls for child in call.children).values()
    return {calls[0].block.name: _leanest(calls)} | dict(item for own in inner for item in _modes_within(own).items())


def _inner(call: Call) -> int:
    """Returns what the blocks within a recomputed one had dropped."""
    return (call.dropped - call.usage.total) * (call.mode != "off")


def _cut(span: Span, runs: Sequence[tuple[int, int]]) -> list[Span]:
    count, start, stop = span
    return [(count, max(start, first), min(stop, last)) for first, last in runs if first < stop and start < last]
