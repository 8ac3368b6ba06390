"""Runs a block on slices of its batch or of its tokens, so that only one slice's activations exist at a time."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import fake_tensor_mode, flattened, is_within_function_transform
from lightning_memopt.autograd.saved_tensors import is_within_checkpoint
from lightning_memopt.blocks.cuts import NOT_ORDINARY, Cut, NoCut, find_cut, is_ordinary, slices_of
from lightning_memopt.blocks.huggingface import fresh_stand_in, join_stand_ins
from lightning_memopt.blocks.parity import ParityCheck
from lightning_memopt.blocks.policy import BlockCall, BlockPolicy, Inner
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.blocks.routing import Args, Forward, Kwargs

SLICED = {"layer, 4 slices": 4, "layer, 16 slices": 16}  # modes of recompute that only a budget chooses

_ROWS_IN_TRIAL = 4


class Slicing:
    """Slices one block, once its operators and a parity check on real values have shown that this changes nothing."""

    def __init__(self, block: nn.Module) -> None:
        self.obstacle: str | None = None
        self.slices = 1  # of the latest call
        self._block = block
        self._cuts: dict[Any, Cut] = {}

    def __call__(self, inner: Inner, call: BlockCall, policy: BlockPolicy) -> Any:
        def compute(args: Args, kwargs: Kwargs) -> Any:
            return inner(BlockCall(call.forward, args, kwargs), policy)

        self.slices = 1
        if cut := self.cut_for(call, policy):
            start, self.slices = Snapshot(self._block, (), {}), slices_of(cut.size, policy.slices)
            try:
                return _joined(compute, (call.args, call.kwargs), cut, self.slices, partial(_require_unchanged, start))
            except NoCut as reason:
                start.restore()
                self.obstacle, self.slices = str(reason), 1
        return inner(call, policy)

    def cut_for(self, call: BlockCall, policy: BlockPolicy) -> Cut | None:
        """Returns how this call would be sliced, if it would."""
        if policy.slices == 1 or self.obstacle or policy.has_filled_cache:
            return None
        if is_within_checkpoint() or is_within_function_transform():
            return None
        try:
            return self._cut_for(call.forward, call.args, call.kwargs, policy.slices)
        except NoCut as reason:
            self.obstacle = str(reason)
            return None

    def _cut_for(self, forward: Forward, args: Any, kwargs: Any, most_slices: int) -> Cut | None:
        leaves, rebuild = flattened((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not all(map(is_ordinary, tensors)):
            raise NoCut(NOT_ORDINARY)
        if not any(slices_of(size, most_slices) > 1 for tensor in tensors[:1] for size in tensor.shape[:2]):
            return None
        key = (
            tuple((leaf.ndim, leaf.dtype) if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves),
            tuple(module.training for module in self._block.modules()),
            most_slices,
            # A slice of one row's tokens is contiguous, and allows a `view` that a slice of several rows' does not.
            tuple((tensor.shape[:1] == (1,), tensor.is_contiguous()) for tensor in tensors),
        )
        if (known := self._cuts.get(key)) is not None:
            size, *others = {leaves[position].shape[known.dim] for position in known.arguments}
            if others or slices_of(size, most_slices) == 1:
                return None
            if size <= known.size:
                return replace(known, size=size)
        with _collecting_garbage():
            cut = find_cut(self._block, forward, (args, kwargs), fake_tensor_mode(), most_slices)
            if known is None or (known.dim, known.arguments) != (cut.dim, cut.arguments):
                # Each half needs two tokens, as a single one allows any `view` too.
                rows = min(_ROWS_IN_TRIAL, cut.size if cut.dim else cut.size // slices_of(cut.size, most_slices))
                few = [_first(leaf, cut.dim, rows) if at in cut.arguments else leaf for at, leaf in enumerate(leaves)]
                self._try(forward, rebuild(few), replace(cut, size=rows))
        self._cuts[key] = cut
        return cut

    def _try(self, forward: Forward, arguments: Any, cut: Cut) -> None:
        def in_halves(*args: Any, **kwargs: Any) -> Any:
            return _joined(lambda args, kwargs: forward(*args, **kwargs), (args, kwargs), cut, 2, lambda: None)

        args, kwargs = arguments
        if objection := ParityCheck(self._block, args, kwargs, rows=None).objection(forward, in_halves, lambda: None):
            raise NoCut(f"in a parity check {objection}")


@contextmanager
def _collecting_garbage() -> Iterator[None]:
    """An exception in a cycle keeps the frames of all its callers, and so the step's tensors.

    With the collector off meanwhile, such cycles stay in the youngest generation, which is quick to collect.
    """
    was_enabled, reason = gc.isenabled(), None
    gc.disable()
    try:
        yield
    except NoCut as error:
        reason = str(error)
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()
    if reason:
        raise NoCut(reason)


def _first(tensor: Tensor, dim: int, rows: int) -> Tensor:
    return tensor.detach().narrow(dim, 0, rows).clone().requires_grad_(tensor.requires_grad)


def _require_unchanged(start: Snapshot) -> None:
    """A block can begin to draw random numbers or to count long after it was examined."""
    if changed := start.first_change():
        raise NoCut(f"each call changes {changed}")


def _joined(
    compute: Callable[[Args, Kwargs], Any], arguments: Any, cut: Cut, count: int, after_first: Callable[[], None]
) -> Any:
    leaves, rebuild = flattened(arguments)
    sizes = [cut.size // count + (index < cut.size % count) for index in range(count)]
    split = {id(leaves[position]): leaves[position].split(sizes, cut.dim) for position in cut.arguments}
    columns = [split.get(id(leaf)) or [fresh_stand_in(leaf) for _ in sizes] for leaf in leaves]
    outputs = []
    for index, own in enumerate(zip(*columns, strict=True)):
        results, rebuild_output = flattened(compute(*rebuild(list(own))))
        outputs.append(results)
        if not index:
            after_first()
    for leaf, parts in zip(leaves, columns, strict=True):
        join_stand_ins(leaf, parts)
    layouts = iter(cut.results)
    return rebuild_output(
        [
            _cat(parts, *next(layouts)) if isinstance(parts[0], Tensor) else parts[0]
            for parts in zip(*outputs, strict=True)
        ]
    )


def _cat(parts: tuple[Tensor, ...], dim: int, order: tuple[int, ...]) -> Tensor:
    """Keeps the order in memory that the full result has, on which a later `view` or dropout mask depends."""
    if list(order) == sorted(order):
        return torch.cat(parts, dim)
    joined = torch.cat([part.permute(order) for part in parts], order.index(dim))
    return joined.permute([order.index(index) for index in range(len(order))])
