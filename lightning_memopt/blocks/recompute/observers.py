"""Keeps the forward hooks inside a block from acting again in its replay."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

from lightning_memopt._compat.torch import forward_hook_tables, tensors_in, version_of


class ObserverHooks:
    """Finds the calls of hooks that only observed the first run. The others are part of the computation."""

    def __init__(self, block: nn.Module, saved_so_far: Callable[[], int]) -> None:
        self.saved_by_observers: set[int] = set()  # by position among the saved tensors
        self._tables = list(filter(None, forward_hook_tables(list(block.modules())[1:])))
        self._saved_so_far = saved_so_far
        self._observed: dict[int, list[bool]] = defaultdict(list)  # by a hook's id, for each of its calls

    @property
    def has_observers(self) -> bool:
        return any(map(any, self._observed.values()))

    def watched(self) -> AbstractContextManager[None]:
        return self._wrapped(self._watch)

    def without_observers(self) -> AbstractContextManager[None]:
        observed = {key: deque(calls) for key, calls in self._observed.items()}

        def call(key: int, hook: Any, *arguments: Any) -> Any:
            return None if observed.get(key) and observed[key].popleft() else hook(*arguments)

        return self._wrapped(call)

    def _watch(self, key: int, hook: Any, module: nn.Module, *arguments: Any) -> Any:
        tensors, first = tensors_in(arguments), self._saved_so_far()
        versions, attributes = list(map(version_of, tensors)), list(vars(module).values())
        result = hook(module, *arguments)
        has_set = len(attributes) != len(vars(module)) or any(map(operator.is_not, attributes, vars(module).values()))
        observes = result is None and not has_set and versions == list(map(version_of, tensors))
        self._observed[key].append(observes)
        if observes:
            self.saved_by_observers.update(range(first, self._saved_so_far()))
        return result

    @contextmanager
    def _wrapped(self, call: Callable[..., Any]) -> Iterator[None]:
        hooks = [(table, key, hook) for table in self._tables for key, hook in table.items()]
        for table, key, hook in hooks:
            table[key] = partial(call, key, hook)
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:  # else it has removed itself
                    table[key] = hook
