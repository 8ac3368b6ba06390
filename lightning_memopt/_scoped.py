"""Changes that undo themselves."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def attributes(target: object, **values: Any) -> Iterator[None]:
    """Shadows attributes of one object, leaving its class alone."""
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
