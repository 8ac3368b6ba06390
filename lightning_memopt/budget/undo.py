"""Takes back what a failed step has done, so that its batch can run again with the same result."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_memopt._compat.torch import has_plain_memory, norms_of, version_of
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.budget.batches import batch_tensors
from lightning_memopt.device.paging import WINDOW
from lightning_memopt.device.state_files import drop_pages, is_on_file
from lightning_memopt.optim.parameters import weights_of


class Writes:
    """Learns which weights a step itself writes to, as it may a teacher's, and whether it writes to its batch.

    A write through `.data` shows only in the values.
    """

    def __init__(self) -> None:
        self.weights: set[nn.Parameter] = set()
        self.updated: set[nn.Parameter] = set()  # by an optimizer within the step, which is no write of the step's
        self.to_batch = False
        self._watched: list[nn.Parameter] = []
        self._before: Sequence[Tensor] = []
        self._pairs: list[tuple[nn.Parameter, Tensor, Tensor]] = []
        self._batch: list[tuple[Tensor, int]] = []

    def begin_step(self, weights: Iterable[nn.Parameter], batch: Any) -> None:
        self.changed()
        self.updated, self._batch = set(), [(each, version_of(each)) for each in batch_tensors(batch)]
        self._watched = [*filter(has_plain_memory, weights)]
        self._before = checksums_of(self._watched)

    def look(self) -> None:
        """Takes the checksums again. Only to compare them waits for a GPU, which is left to the next step."""
        self._pairs = [*zip(self._watched, self._before, checksums_of(self._watched), strict=True)]
        self.to_batch |= any(version_of(each) != version for each, version in self._batch)

    def changed(self) -> set[nn.Parameter]:
        """Returns the weights that had changed by the last `look`, once."""
        found = {weight for weight, old, new in self._pairs if not torch.equal(old, new)}
        self.weights, self._pairs = self.weights | (found - self.updated), []
        return found

    def end_step(self) -> None:
        self._watched, self._before, self._batch = [], [], []


@torch.no_grad()
def checksums_of(weights: Sequence[nn.Parameter]) -> Sequence[Tensor]:
    if weights and all(weight.is_floating_point() and not weight.is_cpu for weight in weights):
        return norms_of(weights)  # in a few kernels
    return [_checksum(weight) for weight in weights]


def _checksum(weight: Tensor) -> Tensor:
    kind = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
    bits = weight.detach().flatten().view(kind)
    if not is_on_file(weight):
        return bits.sum(dtype=kind)
    sums = []
    for part in bits.split(WINDOW // kind.itemsize):  # a sum maps pages faster than a thread can drop them
        sums.append(part.sum(dtype=kind))
        drop_pages()
    return torch.stack(sums).sum(dtype=kind)


class Undo:
    """Covers the random streams, the module's buffers and attributes, gradients, the batch and the `others`."""

    def __init__(
        self, module: nn.Module, batch: Any, others: list[Any], written: set[nn.Parameter], *, writes_batch: bool
    ) -> None:
        """It copies the weights that are `written`."""
        named = dict(module.named_parameters())
        copied = [*written, *(batch_tensors(batch) if writes_batch else ())]
        self._snapshot = Snapshot(module, ([batch], *others), {}, written=copied)
        self._names = {weight: name for name, weight in named.items() if weight not in written}
        self._weights = [_Weight(weight) for weight in named.values()]
        self._modules = list(module.modules())
        self._updates: list[_Update | None] = []  # those that a module with manual optimization has made
        self._next_update = 0

    @property
    def adds_to_gradients(self) -> bool:
        """Tells whether gradients from before the step are still there."""
        return any(each.has_earlier_gradient for each in self._weights)

    def obstacle(self, overwritten: set[nn.Parameter]) -> str | None:
        """Returns why the step cannot be taken back, if it cannot. The values of the `overwritten` have changed."""
        if None in self._updates:
            return "an optimizer had begun its update, and there was no copy of the weights from before"
        updated = {weight for update in self._updates if update for weight in update.weights}
        changed = [each.weight for each in self._weights if each.has_changed or each.weight in overwritten]
        changed = [weight for weight in changed if weight not in updated]
        if name := next(filter(None, map(self._names.get, changed)), None):
            return f"the step had already written to the weight {name}"
        if self._snapshot.written_beyond():
            return "the step had already overwritten a large tensor that is not a buffer"
        return self._snapshot.obstacle

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        """Goes back to the start of the step. The batch runs again within this context."""
        # A new plan may have chosen other blocks since, which is no doing of the step's.
        routes = {module: vars(module).get("forward") for module in self._modules}
        self._snapshot.restore()
        for module, forward in routes.items():
            vars(module).pop("forward", None) if forward is None else vars(module).update(forward=forward)
        for update in reversed(self._updates[: self._next_update]):
            assert update
            update.swap()
        self._next_update = 0
        with ExitStack() as stack:
            for each in self._weights:
                each.take_back(stack)
            yield

    def updating(
        self, optimizer: Optimizer, closure: Callable[[], Any], step: Callable[[], Any], *, may_copy: bool
    ) -> Any:
        """Makes an update within the step. If the failed attempt has made this one, its result is used instead."""
        index, self._next_update = self._next_update, self._next_update + 1
        if index < len(self._updates) and (done := self._updates[index]):
            result = closure()
            done.swap()
            return result
        update = _Update(weights_of(optimizer)) if may_copy else None
        self._updates.append(None)  # its state is half updated until it returns
        result = step()
        self._updates[index] = update
        return result

    @property
    def updates(self) -> int:
        return len(self._updates)


class _Update:
    """Holds the weights from the other side of an update."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self.weights = weights
        self._other = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def swap(self) -> None:
        for weight, other in zip(self.weights, self._other, strict=True):
            present = weight.clone()
            weight.copy_(other)
            other.copy_(present)


class _Weight:
    """A gradient that was added to earlier ones cannot be taken out exactly. It stays, and its repeat is dropped."""

    def __init__(self, weight: nn.Parameter) -> None:
        self.weight, self._version, self._is_trained = weight, version_of(weight), weight.requires_grad
        self._gradient = None if weight.grad is None else (weakref.ref(weight.grad), version_of(weight.grad))
        self._added = self._repeats = 0  # how often the step has added to it, and how many of those are still to come
        self._is_hooked = False

    @property
    def has_changed(self) -> bool:
        return version_of(self.weight) != self._version

    @property
    def has_earlier_gradient(self) -> bool:
        return self.weight.grad is not None and self._gradient is not None and self._gradient[0]() is self.weight.grad

    def take_back(self, stack: ExitStack) -> None:
        weight, gradient = self.weight, self.weight.grad
        if weight.requires_grad != self._is_trained:  # by `toggle_optimizer`
            weight.requires_grad_(self._is_trained)
        if not self.has_earlier_gradient:
            weight.grad = None
            return
        assert gradient is not None and self._gradient
        self._added += version_of(gradient) - self._gradient[1]
        self._gradient = weakref.ref(gradient), version_of(gradient)
        self._repeats = self._added
        if self._added and weight.requires_grad and not self._is_hooked:
            self._is_hooked = True
            stack.enter_context(weight.register_hook(self._drop))

    def _drop(self, arriving: Tensor) -> Tensor | None:
        assert self._gradient
        reference, version = self._gradient
        is_as_left = (
            (gradient := self.weight.grad) is not None and gradient is reference() and version_of(gradient) == version
        )
        if not is_as_left or not self._repeats:  # `zero_grad` has cleared it, or all repeats have come
            return None
        self._gradient, self._repeats = (reference, version + 1), self._repeats - 1
        return torch.zeros_like(arriving)
