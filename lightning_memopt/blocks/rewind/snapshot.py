"""Rewinds what a block's forward can read and write, so that another run sees the same and leaves no trace."""

import operator
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_memopt._compat.torch import keeping_versions, storage_id, unobserved, version_of
from lightning_memopt.blocks.rewind.reach import Reach
from lightning_memopt.blocks.rewind.variables import Variable, read, write
from lightning_memopt.device.random import RandomState, keeping_random_state
from lightning_memopt.engine.conditions import Conditions

_SMALL = 1 << 16  # bytes. A larger tensor is copied only if it is a buffer, or known to be written
_LARGE = 1 << 20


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
    ) -> None:
        self._conditions = Conditions()
        reach = Reach(block, dict(enumerate(args)) | kwargs, with_weights=with_weights)
        self._places = list(reach.places.values())
        self._contents = self.contents()
        unknown = [label for label, generator in reach.generators if isinstance(generator, random.SystemRandom)]
        self._generators = [item for item in reach.generators if item[0] not in unknown]
        self._states = [_state_of(generator) for _, generator in self._generators]
        unknown += reach.iterators if reach.names & {"next", "__next__", "send", "islice"} else []
        self.obstacle = f"`{unknown[0]}` cannot be rewound" if unknown else None

        self.copies = [_Copy("a weight", tensor) for tensor in written if _is_plain(tensor)]
        self._known = {id(copy.tensor) for copy in self.copies}
        self._uncopied: list[tuple[Tensor, int]] = []
        self._arrays = []
        for label, tensor in reach.tensors if with_tensors else ():
            if isinstance(tensor, np.ndarray):
                if tensor.flags.writeable and tensor.nbytes <= _LARGE:
                    self._arrays.append((label, tensor, tensor.copy()))
            elif not isinstance(tensor, nn.Parameter) and id(tensor) not in self._known and _is_plain(tensor):
                if id(tensor) in reach.buffers or (not tensor.requires_grad and _extent(tensor) <= _SMALL):
                    self.copies.append(_Copy(label, tensor))
                else:
                    self._uncopied.append((tensor, version_of(tensor)))
        self._versions = [version_of(copy.tensor) for copy in self.copies]
        self.storages = {storage_id(copy.tensor) for copy in self.copies} - {0}

    def written_beyond(self) -> list[Tensor]:
        """Returns the tensors that have been written since, and were not copied."""
        return [tensor for tensor, version in self._uncopied if version_of(tensor) != version]

    def forget_constants(self, suspects: Iterable[Tensor] = ()) -> list[Tensor]:
        """Drops the large copies that the forward did not need. Returns those of `suspects` that it has written."""
        compared = set(map(id, suspects))
        changed = [copy.tensor for copy in self.copies if id(copy.tensor) in compared and copy.has_changed()]
        constant = compared - set(map(id, changed))
        # Neither batch norm nor a write through `.data` raises the version, so only what is costly is trusted to it.
        for copy, version in zip(self.copies, self._versions, strict=True):
            is_large = copy.tensor.ndim > 1 and copy.tensor.nbytes >= _LARGE and id(copy.tensor) not in self._known
            if is_large and version_of(copy.tensor) == version and not copy.has_moved():
                constant.add(id(copy.tensor))
        self.storages -= {storage_id(copy.tensor) for copy in self.copies if id(copy.tensor) in compared & constant}
        self.copies = [copy for copy in self.copies if id(copy.tensor) not in constant]
        return changed

    def restore(self) -> None:
        """Goes back for good."""
        self._conditions.random.restore()
        self._set(self._contents, self._states, self.copies, self._arrays)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        present = (
            self.contents(),
            [_state_of(generator) for _, generator in self._generators],
            [_Copy(copy.label, copy.tensor) for copy in self.copies],
            [(label, array, array.copy()) for label, array, _ in self._arrays],
        )
        overlaid = [copy.again() for copy in self.copies if copy.has_moved()]
        with self._conditions.restored(), keeping_versions([copy.tensor for copy in self.copies]):
            try:
                self._set(self._contents, self._states, self.copies, self._arrays)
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
        yield from ((copy.label, copy.tensor) for copy in self.copies)
        yield from ((label, array) for label, array, _ in self._arrays)

    def first_change(self) -> str | None:
        """Names something that is no longer as it was, if anything is."""
        places = zip(self._places, self._contents, strict=True)
        labels = [label for (label, place), before in places if not _is_same(_contents_of(place), before)]
        labels += [copy.label for copy in self.copies if copy.has_changed()]
        labels += [label for label, array, values in self._arrays if array.tobytes() != values.tobytes()]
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

    def _set(self, contents: list[Any], states: list[Any], copies: list["_Copy"], arrays: list[Any]) -> None:
        for (_, place), own in zip(self._places, contents, strict=True):
            _refill(place, own)
        for (_, generator), state in zip(self._generators, states, strict=True):
            _set_state(generator, state)
        for copy in copies:
            copy.restore()
        for _, array, values in arrays:
            array[...] = values


@contextmanager
def keeping_generators(module: nn.Module, *others: Any) -> Iterator[None]:
    """Rewinds only the random streams: the global ones, and those that the module and the other objects reach."""
    found = Reach(module, dict(enumerate(others)), with_weights=False).generators
    with keeping_random_state(), ExitStack() as stack:
        for generator in (each for _, each in found if not isinstance(each, random.SystemRandom)):
            stack.callback(_set_state, generator, _state_of(generator))
        yield


class _Copy:
    """The bytes of a tensor, and where they lie: `tensor.data = ...` moves it."""

    def __init__(self, label: str, tensor: Tensor) -> None:
        self.label, self.tensor = label, tensor
        with unobserved():
            self._data = tensor.data
            span: Any = tensor.storage_offset() * tensor.element_size(), (_extent(tensor),)
            self._bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage(), *span)
            self._values = self._bytes.clone()

    def has_moved(self) -> bool:
        return not self.tensor.is_set_to(self._data) and bool(self.tensor.numel() or self._data.numel())

    def has_changed(self) -> bool:
        return self.has_moved() or not torch.equal(self._bytes, self._values)

    def again(self) -> "_Copy":
        """Returns a copy of what now lies where the tensor lay."""
        return _Copy(self.label, self._data)

    def restore(self) -> None:
        with unobserved():
            self._bytes.copy_(self._values)
            if self.has_moved():
                self.tensor.data = self._data


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) is Tensor or isinstance(tensor, nn.Parameter)
    is_dense = is_ordinary and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not tensor.is_meta and not nn.parameter.is_lazy(tensor) and _fits_storage(tensor)


def _fits_storage(tensor: Tensor) -> bool:
    """A sharded weight may have a shape and no memory."""
    return not tensor.numel() or (storage_id(tensor) != 0 and _extent(tensor) <= tensor.untyped_storage().nbytes())


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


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
