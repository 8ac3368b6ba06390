"""Rewinds what a block's forward can read and write, so that another run sees the same and leaves no trace."""

import operator
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_memopt._compat.torch import keeping_versions, storage_id, version_of
from lightning_memopt.blocks.rewind.copies import Copy, Values, can_copy, copy_of, extent_of
from lightning_memopt.blocks.rewind.reach import Reach
from lightning_memopt.blocks.rewind.tables import Table, is_new
from lightning_memopt.blocks.rewind.variables import Variable, read, write
from lightning_memopt.device.random import RandomState
from lightning_memopt.engine.conditions import Conditions
from lightning_memopt.errors import RecomputeError

# In bytes. Up to the first two sizes a copy costs less than finding out whether it is needed.
_SMALL, _SMALL_STATE = 1 << 16, (1 << 20) - 1  # a tensor; a buffer or an array
_ON_SUSPICION = 8 << 20  # of larger ones together. Beyond that a copy must be known to be needed


class Snapshot:
    """Covers the random streams, and all that `Reach` finds. `written` are tensors to cover besides."""

    def __init__(
        self,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        written: Iterable[Tensor] = (),
        with_weights: bool = False,
        with_tensors: bool = True,
        is_checked: bool = False,
    ) -> None:
        """If it `is_checked`, `forget_constants` must follow the forward, and finds what that has written."""
        self._conditions = Conditions()
        reach = Reach(block, dict(enumerate(args)) | kwargs, with_weights=with_weights)
        self._places = list(reach.places.values())
        self._contents = self.contents()
        unknown = [label for label, generator in reach.generators if isinstance(generator, random.SystemRandom)]
        self._generators = [item for item in reach.generators if item[0] not in unknown]
        self._states = [_state_of(generator) for _, generator in self._generators]
        unknown += reach.iterators if reach.names & {"next", "__next__", "send", "islice"} else []
        self.obstacle = f"`{unknown[0]}` cannot be rewound" if unknown else None

        self._copies = [copy_of("a weight", tensor) for tensor in written if can_copy(tensor)]
        self._tables: list[Table] = []
        self._inputs: list[tuple[Tensor, int]] = []  # autograd's own check is enough for these
        if with_tensors and reach.tensors:
            passed = {id(each) for value in (*args, *kwargs.values()) if type(value) is tuple for each in value}
            self._cover(reach, passed, is_checked=is_checked)
        covered = [each.original for each in self._copies]
        covered += [each.original for each in self._tables if each.copy or id(each.original) in reach.buffers]
        self.storages = {storage_id(each) for each in covered if isinstance(each, Tensor)} - {0}

    def _cover(self, reach: Reach, passed: set[int], *, is_checked: bool) -> None:
        known, room = {id(copy.original) for copy in self._copies}, _ON_SUSPICION
        for label, values in reach.tensors:
            if isinstance(values, nn.Parameter) or id(values) in known or not can_copy(values):
                continue
            is_buffer, size = id(values) in reach.buffers, extent_of(values)
            is_small = size <= (_SMALL_STATE if is_buffer or isinstance(values, np.ndarray) else _SMALL)
            is_input = isinstance(values, Tensor) and (values.grad_fn or (id(values) in passed and not is_small))
            if isinstance(values, Tensor) and is_input and not is_buffer:
                self._inputs.append((values, version_of(values)))
            elif is_small:
                self._copies.append(copy_of(label, values))
            elif size <= room or not isinstance(values, np.memmap):  # a file may be larger than the memory
                fits, is_suspect = size <= room, is_buffer and (is_new(values) or not is_checked)
                room -= size * fits
                self._tables.append(Table(label, values, copies=fits or is_suspect, is_checked=is_checked))

    @property
    def _all_copies(self) -> list[Copy]:
        for table in self._tables:
            table.settle()
        return [*self._copies, *(table.copy for table in self._tables if table.copy)]

    def written_beyond(self) -> list[Values]:
        """Returns the tensors and arrays that are known to have been written since, and were not copied."""
        lost = [table.original for table in self._tables if table.is_lost]
        return [*lost, *(tensor for tensor, version in self._inputs if version_of(tensor) != version)]

    def forget_constants(self, suspects: Sequence[Tensor] = (), *, may_wait: bool = False) -> list[Any]:
        """Drops the large copies that the forward did not need. Returns those of `suspects` that it has written."""
        for table in self._tables:
            table.check(may_wait=may_wait)
        if not (compared := set(map(id, suspects))):
            return []
        changed = [copy.original for copy in self._copies if id(copy.original) in compared and copy.differs()]
        constant = compared - set(map(id, changed))
        self.storages -= {storage_id(each) for each in suspects if id(each) in constant}
        self._copies = [copy for copy in self._copies if id(copy.original) not in constant]
        return changed

    def restore(self) -> None:
        """Goes back for good."""
        copies = self._all_copies
        for table in (table for table in self._tables if table.is_lost):
            raise RecomputeError(
                f"`{table.label}` was written for the first time in a forward that has to run again, and is too large "
                "to have been copied in case. Register it as a buffer."
            )
        self._conditions.random.restore()
        self._set(self._contents, self._states, copies)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        copies, uncopied = self._all_copies, [table for table in self._tables if not table.copy]
        kept = [copy_of(each.label, each.original) for each in (*copies, *(t for t in uncopied if t.is_written))]
        present = self.contents(), [_state_of(generator) for _, generator in self._generators], kept
        overlaid = [copy.again() for copy in copies if copy.has_moved()]
        tensors = [copy.original for copy in kept if isinstance(copy.original, Tensor)]
        with self._conditions.restored(), keeping_versions(tensors), ExitStack() as stack:
            for table in (table for table in uncopied if not table.is_written):
                stack.enter_context(table.guarded())
            try:
                self._set(self._contents, self._states, copies)
                yield
            finally:
                for copy in overlaid:
                    copy.restore()
                self._set(*present)

    def contents(self) -> list[Any]:
        """Returns a shallow copy of each container and variable as it is now."""
        return [_contents_of(place) for _, place in self._places]

    def replace(self, function: Callable[[Any], Any]) -> None:
        """Within `rewound`, replaces each value in a container or variable with what `function` returns for it."""
        for (_, place), contents in zip(self._places, self.contents(), strict=True):
            if isinstance(contents, dict):
                _refill(place, {key: function(value) for key, value in contents.items()})
            elif not isinstance(place, set):
                _refill(place, list(map(function, contents)))

    def changes(self, since: list[Any]) -> Iterator[tuple[str, Any]]:
        """Yields, with a name, the containers and variables whose `contents` differ, and the other state as it is."""
        for (label, place), before in zip(self._places, since, strict=True):
            if not _is_same(now := _contents_of(place), before):
                yield label, set(now) if isinstance(place, set) else now
        yield from ((copy.label, copy.original) for copy in self._all_copies)

    def first_change(self) -> str | None:
        """Names something that is no longer as it was, if anything is."""
        places = zip(self._places, self._contents, strict=True)
        labels = [label for (label, place), before in places if not _is_same(_contents_of(place), before)]
        labels += [copy.label for copy in self._all_copies if copy.differs()]
        labels += [table.label for table in self._tables if table.is_lost]
        before = self._conditions.random.by_name() | self._by_label(self._states)
        streams = (name for name, state in self.random_states().items() if not is_equal(state, before[name]))
        return f"`{labels[0]}`" if labels else next(streams, None)

    def used_python_generator(self) -> str | None:
        """Names a `random.Random` of the block's that has been drawn from since."""
        pairs = zip(self._generators, self._states, strict=True)
        used = (label for (label, each), state in pairs if isinstance(each, random.Random) and each.getstate() != state)
        return next(used, None)

    def random_states(self) -> dict[str, Any]:
        return RandomState().by_name() | self._by_label([_state_of(generator) for _, generator in self._generators])

    def _by_label(self, states: list[Any]) -> dict[str, Any]:
        labels = [f"the random stream of `{label}`" for label, _ in self._generators]
        return dict(zip(labels, states, strict=True))

    def _set(self, contents: list[Any], states: list[Any], copies: list[Copy]) -> None:
        for (_, place), own in zip(self._places, contents, strict=True):
            _refill(place, own)
        for (_, generator), state in zip(self._generators, states, strict=True):
            _set_state(generator, state)
        for copy in copies:
            copy.restore()


def _contents_of(place: Any) -> Any:
    if isinstance(place, dict):
        return dict(place.items())
    return read(place) if isinstance(place, Variable) else list(place)


def _is_same(one: Any, other: Any) -> bool:
    if len(one) != len(other) or not all(map(operator.is_, one, other)):
        return False
    return not isinstance(one, dict) or all(map(operator.is_, one.values(), other.values()))


def _refill(place: Any, contents: Any) -> None:
    if _is_same(read(place) if isinstance(place, Variable) else place, contents):
        return
    if isinstance(place, Variable):
        write(place, contents)
    elif isinstance(place, dict):
        # No `clear`: another thread may be reading a module's attributes. A subclass may refuse to be written.
        base: Any = OrderedDict if isinstance(place, OrderedDict) else dict
        for key in place.keys() - contents.keys():
            base.__delitem__(place, key)
        for key, value in contents.items():
            base.__setitem__(place, key, value)
            if isinstance(place, OrderedDict):
                place.move_to_end(key)
    else:
        place.clear()
        (place.update if isinstance(place, set) else place.extend)(contents)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor | np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_equal(one[key], other[key]) for key in one)
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(is_equal, one, other))
    return bool(one == other)
