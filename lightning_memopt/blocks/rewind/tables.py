"""Finds out, from their values, which large tensors and arrays a forward has written. Most are constant.

A version counter misses a write through `.data`, those of batch norm, and all of NumPy's.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_memopt._compat.torch import running_backward, storage_id, unobserved, version_of
from lightning_memopt.blocks.rewind.copies import Checksum, Copy, Values, copied_to_file, copy_of, extent_of

_MOST_UNDECIDED = 32 << 20  # bytes of copies that wait for a GPU's verdict. Beyond that the host waits for the oldest


@dataclass
class _History:
    is_written: bool = False
    was_checked: bool = False
    tables: weakref.WeakSet["Table"] = field(default_factory=weakref.WeakSet)


_histories = WeakIdKeyDictionary()  # of each tensor or array, since several blocks may share one
_undecided: deque[tuple[weakref.ref["Table"], int, Tensor, torch.Event]] = deque()
_serial = count()


def is_new(values: Values) -> bool:
    return not (values in _histories and _histories[values].was_checked)


class Table:
    """Is a large tensor or array at the time of one snapshot. One that has ever been written gets a copy."""

    def __init__(self, label: str, values: Values, *, copies: bool, is_checked: bool) -> None:
        """Unless it `is_checked` later on, only a write that raises the version shows."""
        self.label, self.original, self.is_checked = label, values, is_checked
        self._history: _History = _histories.get(values) or _histories.setdefault(values, _History())
        self._history.tables.add(self)
        self.copy: Copy | None = copy_of(label, values) if copies or self.is_written else None
        self._checksum = Checksum(values) if is_checked and not self.copy else None
        self._number, self._mark = next(_serial), _mark_of(values)
        self._is_of_replay = running_backward() is not None  # of a block around this one, which has rewound the values
        self._was_written = self._is_undecided = False

    @property
    def is_written(self) -> bool:
        """Tells whether any forward has written it so far."""
        return self._history.is_written

    @property
    def is_lost(self) -> bool:
        """Tells whether it is known to have changed, and there is no copy."""
        return not self.copy and (self._was_written or _mark_of(self.original) != self._mark)

    def check(self, *, may_wait: bool) -> None:
        """Follows the forward, and drops the copy unless that has written. A GPU's verdict is read once it is there."""
        earlier = self.copy or self._checksum
        assert earlier
        self._history.was_checked = True
        differs = _mark_of(self.original) != self._mark or earlier.differs()
        with unobserved():
            if isinstance(differs, bool) or may_wait:
                return self._decide(bool(differs))
            flag = differs.to("cpu", non_blocking=True)
        landed = torch.accelerator.current_stream(differs.device).record_event()
        held = extent_of(self.original) if self.copy and not self.is_written else 0
        self._is_undecided = True
        _undecided.append((weakref.ref(self), held, flag, landed))
        while _undecided and (_undecided[0][3].query() or sum(each[1] for each in _undecided) > _MOST_UNDECIDED + held):
            _read_oldest()

    def settle(self) -> None:
        """Waits for the verdicts that could give it a copy, or show that it is lost."""
        while not self.copy and _undecided and any(each._is_undecided for each in self._history.tables):
            _read_oldest()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Surrounds a run of a forward that may never have run before, if there is no copy."""
        array = self.original
        if self.is_checked or not isinstance(array, np.ndarray) or array.dtype.hasobject:
            yield
            return
        was_written: list[bool] = []
        try:
            with copied_to_file(array) as was_written:
                yield
        finally:
            if was_written:
                self.copy = copy_of(self.label, array)
                self._decide(True)

    def _decide(self, has_changed: bool) -> None:
        self._is_undecided, self._checksum = False, None
        if not has_changed:
            if not self._was_written:
                self.copy = None
            return
        self._history.is_written = True
        # The snapshots of a block around this one, of one that only read it, and of the step have the same values.
        for table in [self] if self._is_of_replay else self._history.tables:
            if table._number <= self._number and not table._was_written:
                is_same = table._mark == self._mark
                table.copy, table._was_written = table.copy or (self.copy if is_same else None), True


def _read_oldest() -> None:
    reference, _, flag, landed = _undecided.popleft()
    if table := reference():
        if not landed.query():
            landed.synchronize()
        with unobserved():
            table._decide(bool(flag))


def _mark_of(values: Values) -> Any:
    if isinstance(values, np.ndarray):
        return values.shape
    return version_of(values), storage_id(values), values.storage_offset(), values.shape
