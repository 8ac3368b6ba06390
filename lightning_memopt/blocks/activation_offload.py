"""Moves what autograd has saved to the tier below the device, and brings it back for the backward pass."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import base_of, unobserved, users_of, version_of
from lightning_memopt.autograd.saved_tensors import outer_hooks, saving_with, unpack_checked
from lightning_memopt.device.tiers import Stored, Tier
from lightning_memopt.device.watch import MemoryWatch

SMALLEST = 1 << 16  # bytes. A smaller tensor stays
_ALLOCATED_PER_SAVED = 16
_READ_AHEAD = 1 << 26
_TENSORS_IN_FLIGHT = 3  # that an operator may make before the next one saves something


class ActivationOffload:
    """Moves the oldest first, since the backward pass needs those last. It needs neither blocks nor a trace."""

    def __init__(self, tier: Tier, watch: MemoryWatch, on_failure: Callable[[OSError], None]) -> None:
        self.planned = 0.0  # how many bytes move whether or not memory is short
        self.headroom = 0  # what the step can allocate before it saves or reads the next tensor
        self.away = self.most_away = 0  # now, and in the latest step
        self.is_usable = True
        self.overlaps = True  # with the computation, which takes memory
        self._tier, self._watch, self._on_failure = tier, watch, on_failure
        self._resident: weakref.WeakValueDictionary[int, _Activation] = weakref.WeakValueDictionary()
        self._moved: weakref.WeakValueDictionary[int, _Activation] = weakref.WeakValueDictionary()  # oldest first
        self._numbers = count()
        self._largest = self._slack = 0

    def saving(self) -> AbstractContextManager[None]:
        """Surrounds one step's forward pass."""
        self._tier.begin_step()
        self._largest = self._slack = self.most_away = 0
        pack_other, unpack_other = outer_hooks()

        def pack(tensor: Tensor) -> Any:
            if not self._is_movable(tensor):
                return pack_other(tensor)
            storage = tensor.untyped_storage()
            activation = self._resident.get(id(storage)) or self._resident.setdefault(id(storage), _Activation(storage))
            self._largest = max(self._largest, activation.size)
            saved = _Saved(tensor, activation)
            self._move_as_planned()
            if self._is_time_to_look(activation.size):
                self._relieve()
            return saved

        return saving_with(pack, lambda saved: self._unpack(saved) if type(saved) is _Saved else unpack_other(saved))

    def make_room(self) -> None:
        self._move_as_planned()
        self._relieve()

    def close(self) -> None:
        self.is_usable = False
        self._tier.close()

    def _is_movable(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.device == self._watch.device
        if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return False
        return tensor.untyped_storage().nbytes() >= SMALLEST and not isinstance(base_of(tensor), nn.Parameter)

    @property
    def _needed(self) -> int:
        return max(self.headroom, _TENSORS_IN_FLIGHT * self._largest)

    def _oldest(self) -> "_Activation | None":
        """To move one that the model itself still holds would free nothing."""
        unused = (each for each in self._resident.values() if each.is_only_saved())
        return next(unused, None) if self.is_usable else None

    def _move_as_planned(self) -> None:
        while self.away < self.planned and self._move_oldest():
            pass

    def _is_time_to_look(self, size: int) -> bool:
        """To read the memory in use takes as long as a small operator, so far from the budget that is done seldom."""
        self._slack -= _ALLOCATED_PER_SAVED * size
        return self._slack < _TENSORS_IN_FLIGHT * size

    def _relieve(self) -> None:
        while (self._tier.in_flight or self._oldest()) and not self._watch.has_room(self._needed):
            enough = self.away + self._needed // 2 * (not self._tier.in_flight)
            self._tier.flush()
            while self.away < enough and self._move_oldest():
                pass
        self._slack = self._watch.budget - self._watch.level() - self._needed

    def _move_oldest(self) -> bool:
        if (activation := self._oldest()) is None:
            return False
        key = id(activation.storage)
        try:
            activation.move_to(self._tier)
        except OSError as error:
            self.is_usable = False
            self._on_failure(error)
            return False
        if not self.overlaps:
            self._tier.flush()
        del self._resident[key]
        self._moved[next(self._numbers)] = activation
        self.away += activation.size
        self.most_away = max(self.most_away, self.away)
        weakref.finalize(activation, self._forget, activation.size)
        return True

    def _forget(self, size: int) -> None:
        self.away -= size

    def _unpack(self, saved: "_Saved") -> Tensor:
        tensor, ahead = saved.restored(), 0
        if self._is_time_to_look(saved.activation.size):
            self._watch.has_room(saved.activation.size)  # mapped pages arrive faster than the watch's thread looks
            self._relieve()
        for activation in reversed(list(self._moved.values())) if self.overlaps else ():
            if ahead >= _READ_AHEAD:
                break
            ahead += activation.size
            if activation.is_due and not (self._tier.prefetch_takes_memory and self._is_short_of(activation.size)):
                activation.prefetch()
        return tensor

    def _is_short_of(self, size: int) -> bool:
        return not self._watch.has_room(self._needed + size)


class _Activation:
    """Is one storage, of which autograd may have saved several views."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: torch.UntypedStorage | None = storage
        self.size = storage.nbytes()
        self.views: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.is_due = True  # to be prefetched
        self._stored: Stored
        self._loaded: Callable[[], torch.UntypedStorage | None] = lambda: None

    def is_only_saved(self) -> bool:
        return self.storage is not None and users_of(self.storage) == len(self.views)

    def move_to(self, tier: Tier) -> None:
        assert self.storage is not None
        with unobserved():
            self._stored = tier.store(torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage))
        self.storage = None
        for view in self.views:
            view.let_go()

    def prefetch(self) -> None:
        self.is_due = False
        self._stored.prefetch()

    def loaded(self) -> torch.UntypedStorage:
        self.is_due = False
        if (storage := self._loaded()) is None:
            self._loaded = weakref.ref(storage := self._stored.load().untyped_storage())
        return storage


class _Saved:
    """Is what autograd holds in place of a tensor."""

    def __init__(self, tensor: Tensor, activation: _Activation) -> None:
        self.activation = activation
        self._tensor: Tensor | None = tensor.detach()
        self._version = version_of(tensor)
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        activation.views.add(self)

    def let_go(self) -> None:
        """One that was overwritten stays, to give autograd's error if it is read."""
        if self._tensor is not None and version_of(self._tensor) == self._version:
            self._tensor = None

    def restored(self) -> Tensor:
        if self._tensor is not None:
            return unpack_checked((self._tensor, self._version)).detach()
        with unobserved():
            storage = self.activation.loaded()
            return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._layout)
