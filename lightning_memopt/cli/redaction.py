"""Puts `${oc.env:...}` back where its value is about to be printed or saved."""

import copy
import operator
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

CREDENTIAL = re.compile(
    r"(token|key|secret|passw(or)?d|passphrase|credentials?|webhook|cookie|(?<![a-z])(auth|pass|pwd|pat|dsn))(?![a-z])",
    re.IGNORECASE,
)

_OPAQUE = (int, float, Tensor, nn.Module, type, FunctionType, ModuleType)
_KEPT_FROM_OUTPUT: dict[str, str] = {}


def is_distinct(value: str, spelling: str) -> bool:
    """A short value could be part of any text, and is replaced only where it is the whole."""
    return len(value) >= (4 if CREDENTIAL.search(spelling) else 8)


def keep_from_output(spellings: Mapping[str, str]) -> None:
    """`spellings` goes from values to how the config spells them, and replaces those of the job before."""
    _KEPT_FROM_OUTPUT.clear()
    _KEPT_FROM_OUTPUT.update(spellings)


def for_output(text: str) -> str:
    return _within(text, _KEPT_FROM_OUTPUT)


def redacted(value: Any, spellings: Mapping[str, str]) -> Any:
    """Returns `value` itself, or a copy if it holds one of the values, in containers or in an object's attributes."""
    done: dict[int, Any] = {}

    def visit(each: Any) -> Any:
        if isinstance(each, str | PurePath):
            text = spellings.get(str(each)) or _within(str(each), spellings)
            return each if text == str(each) else text
        if id(each) not in done and not isinstance(each, _OPAQUE):
            done[id(each)] = each  # it may hold itself
            done[id(each)] = _mapped(each, visit)
        return done.get(id(each), each)

    return visit(value)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(function, value))
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if not (changed := {key: new for key, item in list(held.items()) if (new := function(item)) is not item}):
        return value
    other = copy.copy(value)
    (other if isinstance(value, dict) else vars(other)).update(changed)
    return other


def _within(text: str, spellings: Mapping[str, str]) -> str:
    found = sorted(
        (value for value in spellings if value in text and is_distinct(value, spellings[value])), key=len, reverse=True
    )
    return re.sub("|".join(map(re.escape, found)), lambda match: spellings[match[0]], text) if found else text
