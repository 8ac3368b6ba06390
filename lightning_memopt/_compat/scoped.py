"""Changes that undo themselves."""

import operator
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Self

from lightning_memopt._compat import lacks
from lightning_memopt.errors import DependencyError


def attributes(target: object, **values: Any) -> AbstractContextManager[None]:
    """Shadows attributes that one object has, leaving its class alone."""
    for name in values:
        if not hasattr(target, name):  # nobody would read it, and the change would be lost without a word
            owner = getattr(target, "__name__", type(target).__name__)
            raise DependencyError(lacks("lightning-memopt", f"{owner}.{name}", target))
    return new_attributes(target, **values)


def methods(target: object, **functions: Callable[..., Any]) -> AbstractContextManager[None]:
    """Shadows methods of one object. A copy or a pickle of it has those from before."""
    return attributes(target, **{name: _Method(each).of(target, name) for name, each in functions.items()})


class _Method(partial[Any]):
    def of(self, target: object, name: str) -> Self:
        self._pickled = pickled_method(target, name)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._pickled


def pickled_method(target: object, name: str) -> tuple[Any, ...]:
    """Returns a `__reduce__` for what is about to shadow a method: the object's own function, or else its class's."""
    return pickled_as(vars(target)[name]) if name in vars(target) else (getattr, (target, name))


def pickled_as(value: Any) -> tuple[Any, ...]:
    """Returns a `__reduce__` for an object that stands in for `value`."""
    return operator.itemgetter(0), ([value],)


@contextmanager
def new_attributes(target: object, **values: Any) -> Iterator[None]:
    """Sets attributes on one object, whether or not it has them."""
    own = vars(target)
    previous = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(previous)


@contextmanager
def environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextmanager
def ignoring(message: str) -> Iterator[None]:
    """Filters one warning. Unlike `catch_warnings` it keeps the filters that others add meanwhile."""
    warnings.filterwarnings("ignore", message)
    added = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]
