"""One call of a block whose activations are dropped, and the replay that brings them back and is checked."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import (
    active_saved_tensor_hooks,
    base_of,
    next_autograd_node,
    storage_id,
    tensors_in,
    version_of,
)
from lightning_memopt.autograd.saved_tensors import pack_checked, saving_with, unpack_checked
from lightning_memopt.blocks.aliases import Likeness
from lightning_memopt.blocks.recompute.fingerprint import Fingerprint, Sample
from lightning_memopt.blocks.recompute.observers import ObserverHooks
from lightning_memopt.blocks.recompute.selective import CostlyResults
from lightning_memopt.blocks.rewind.snapshot import Snapshot
from lightning_memopt.blocks.routing import Forward
from lightning_memopt.blocks.tf32 import uses_tf32
from lightning_memopt.device import device_of
from lightning_memopt.device.failures import failed_allocation
from lightning_memopt.engine.capture import Unchecked
from lightning_memopt.errors import MemOptError, summary

OTHER_VALUES = "its second run gave other values than its first"
_KERNEL_STATE = 128  # bytes


class Mismatch(Exception):
    """Says how a replay failed to repeat the first run."""


class _Complete(BaseException):
    """Ends a replay at its last saved tensor. That of a captured block has no results to go on with."""


class _Saved:
    """What autograd holds in place of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor  # during the first run, and from a replay until it is used
        self.version = version_of(tensor)
        self.restore: Callable[[], Tensor] | None = None  # if it is kept
        self.replay: Callable[[], None] | None = None  # if it is dropped

    def keep(self, *, with_hooks: bool = True) -> None:
        assert self.tensor is not None
        if with_hooks and version_of(self.tensor) == self.version:
            self.restore = kept(self.tensor)
        else:  # if it was overwritten, this gives autograd's error
            self.restore = partial(unpack_checked, (self.tensor.detach(), self.version))
        self.tensor = None

    def unpack(self) -> Tensor:
        if self.restore:
            return self.restore()
        if not self.replay:  # the block takes a gradient in its own forward
            assert self.tensor is not None
            return unpack_checked((self.tensor.detach(), self.version))
        if self.tensor is None:
            self.replay()
        tensor, self.tensor = self.tensor, None
        assert tensor is not None
        return tensor


def kept(tensor: Tensor) -> Callable[[], Tensor]:
    """Saves a tensor as autograd would here, with whichever hooks are active."""
    pack, unpack = active_saved_tensor_hooks() or (pack_checked, unpack_checked)
    with torch.no_grad():
        return partial(unpack, pack(tensor))


def _is_kernel_state(tensor: Tensor) -> bool:
    """A few integers may be a seed that was never written, as FlashAttention's is without dropout.

    They cannot be compared, and need not be: to keep them costs nothing, and gives the backward pass the right ones.
    """
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return is_integer and storage_id(tensor) != 0 and tensor.untyped_storage().nbytes() <= _KERNEL_STATE


class RecordedCall:
    """Runs a block, holding what it saves until the caller either keeps or drops that."""

    def __init__(
        self,
        forward: Forward,
        block: nn.Module,
        snapshot: Snapshot,
        context: Callable[[], AbstractContextManager[Any]],
        *,
        keeps_costly: bool,
        is_compiled: bool,
    ) -> None:
        """`forward` repeats all that `run` is given, within `context`."""
        self.costly = CostlyResults() if keeps_costly else None
        self._is_compiled = is_compiled
        self._forward, self._snapshot, self._context = forward, snapshot, context
        self._trained = [(weight, weight.requires_grad) for weight in block.parameters() if weight.is_leaf]
        self._saved: list[weakref.ref[_Saved]] = []
        self._hooks = ObserverHooks(block, self._saved.__len__)
        self._dropped: set[int] = set()  # by position among the saved tensors
        self._weights: set[int] = set()  # by position among the dropped ones
        self._expected: Fingerprint
        self._block, self._first_node, self._uses_tf32 = block, next_autograd_node(), False
        self._arguments: dict[Any, Any] = {}
        self._inputs: list[tuple[list[Any], Callable[[], Tensor], Likeness]] = []  # each with its keys
        self._nested: list[tuple[Tensor, int]] = []

    def run(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        saved = self._saved

        def pack(tensor: Tensor) -> _Saved:
            saved.append(weakref.ref(held := _Saved(tensor)))
            return held

        with ExitStack() as stack:
            stack.enter_context(saving_with(pack, _Saved.unpack))
            if self.costly:
                stack.enter_context(self.costly)
            # A compiled graph applies the effects of its hooks after its last saved tensor, where a replay has ended.
            if not self._is_compiled:
                stack.enter_context(self._hooks.watched())
            return forward(*args, **kwargs)

    def droppable_bytes(self, inputs: list[Tensor]) -> int:
        """Returns what the run has saved, besides inputs, weights and buffers."""
        saved = [held.tensor for _, held in self._held() if type(held.tensor) is Tensor]
        own = {storage_id(each): each for each in saved if not isinstance(base_of(each), nn.Parameter)}
        others = {0, *self._snapshot.storages, *map(storage_id, inputs)}
        return sum(tensor.untyped_storage().nbytes() for key, tensor in own.items() if key not in others)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any, *, copy_inputs: bool) -> None:
        """Keeps what a replay starts from, and takes the fingerprints that it must match.

        The caller may go on to overwrite an input that the block has not saved itself. `copy_inputs` allows for that.
        """
        saved = {storage_id(held.tensor) for _, held in self._held() if held.tensor is not None} if copy_inputs else ()
        self._arguments = dict(enumerate(args)) | kwargs
        inputs = {id(value): value for value in self._arguments.values() if type(value) is Tensor}
        for tensor in inputs.values():
            keys = [key for key, value in self._arguments.items() if value is tensor]
            if not tensor.is_inference():
                is_exposed = copy_inputs and tensor.requires_grad and storage_id(tensor) not in saved
                own = tensor.detach().clone().requires_grad_() if is_exposed else tensor
                likeness = Likeness.of(tensor)
                self._inputs.append((keys, kept(own), likeness._replace(base=None) if is_exposed else likeness))
                self._arguments.update(dict.fromkeys(keys))
        self._nested = [(tensor, version_of(tensor)) for tensor in tensors_in(list(self._arguments.values()))]

        dropped = {}
        for position, held in self._held():
            assert held.tensor is not None
            # A buffer stays autograd's to check, and to read as it is by then.
            is_state = storage_id(held.tensor) in self._snapshot.storages or _is_kernel_state(held.tensor)
            if is_state or position in self._hooks.saved_by_observers or version_of(held.tensor) != held.version:
                held.keep()
            else:
                dropped[position] = held.tensor
        tensors, self._dropped = list(dropped.values()), set(dropped)
        self._weights = {index for index, tensor in enumerate(tensors) if isinstance(base_of(tensor), nn.Parameter)}
        self._expected = Fingerprint(tensors, unread=self._weights)
        if self._expected.could_use_tf32:
            self._uses_tf32 = uses_tf32(self._block, tensors_in(output), self._first_node)

    def keep(self, *, with_hooks: bool = True) -> None:
        for _, held in self._held():
            held.keep(with_hooks=with_hooks)

    def drop(self, replay: Callable[[], None]) -> None:
        for _, held in self._held():
            held.tensor, held.replay = None, replay

    def refill(self, tensors: dict[int, Tensor]) -> None:
        for position, tensor in tensors.items():
            if held := self._saved[position]():
                held.tensor = tensor

    def replay(self, *, may_defer: bool = False) -> tuple[dict[int, Tensor], Tensor | None]:
        """Returns the dropped tensors. Raises if they differ; with `may_defer`, a GPU's verdict is returned unread.

        Before `drop`, each is sampled as it comes and let go, so that the activations are not in memory twice.
        """
        if not self._dropped:
            return {}, None
        if self._hooks.has_observers:
            with suppress(Mismatch):  # else the forward reads what a hook has stored
                return self._replay(observers=False, may_defer=False)
        return self._replay(observers=True, may_defer=may_defer)

    def _replay(self, *, observers: bool, may_defer: bool) -> tuple[dict[int, Tensor], Tensor | None]:
        skipped = set() if observers else self._hooks.saved_by_observers
        positions = (position for position in range(len(self._saved)) if position not in skipped)
        last, tensors = max(self._dropped), {}
        firsts = {position: held.tensor for position, held in self._held() if not held.replay}
        samples: dict[int, Sample] = {}

        def pack(tensor: Tensor) -> Tensor:
            position, tensor = next(positions, last), tensor.detach()
            if position in self._dropped and (first := firsts.get(position)) is not None:
                samples[position] = Sample.copied(tensor, is_read=not isinstance(base_of(first), nn.Parameter))
                tensor = first.detach()
            if position in self._dropped:
                tensors[position] = tensor
            if position == last:
                raise _Complete
            return tensor

        # A replay stops at the last saved tensor. What it left unused would be out of place in the next one.
        costly, self.costly = self.costly, None
        args, kwargs = self._restored_arguments()
        try:
            with ExitStack() as stack:
                stack.enter_context(self._context())
                stack.enter_context(self._snapshot.rewound())
                stack.enter_context(torch.enable_grad())
                for weight, was_trained in self._trained:  # a GAN may freeze a network for one forward
                    if weight.requires_grad != was_trained:
                        stack.callback(weight.requires_grad_(was_trained).requires_grad_, not was_trained)
                stack.enter_context(saving_with(pack, lambda tensor: tensor))
                if not observers:
                    stack.enter_context(self._hooks.without_observers())
                if costly:
                    stack.enter_context(costly.reusing())
                self._forward(*args, **kwargs)
        except _Complete:
            found = dict(tensors)
        except Unchecked:
            raise Mismatch("its second run took another path than its first") from None
        except Exception as error:
            if isinstance(error, MemOptError) or failed_allocation(error):
                raise
            raise Mismatch(f"its second run raised {summary(error)}") from error
        else:
            raise Mismatch("its second run took another path than its first")
        finally:
            tensors.clear()  # the replay's own graph may outlive it, and holds `pack`
            firsts.clear()
        second = Fingerprint([samples.get(position, tensor) for position, tensor in found.items()], self._weights)
        verdict = self._expected.differs_from(second, uses_tf32=self._uses_tf32)
        if may_defer and device_of(verdict.device).is_asynchronous:
            return found, verdict
        if verdict:
            raise Mismatch(OTHER_VALUES)
        return found, None

    def _restored_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        values = dict(self._arguments)
        try:
            for tensor, version in self._nested:
                unpack_checked((tensor, version))
            for keys, restore, likeness in self._inputs:
                values.update(dict.fromkeys(keys, likeness.alias(restore())))
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            raise Mismatch("one of its inputs was overwritten by an in-place operation") from None
        return [values.pop(key) for key in list(values) if isinstance(key, int)], values

    def _held(self) -> list[tuple[int, _Saved]]:
        alive = ((position, reference()) for position, reference in enumerate(self._saved))
        return [(position, held) for position, held in alive if held and held.tensor is not None]
