"""Whether a value from YAML suits a parameter's annotation. What cannot be judged is accepted."""

import os
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

_IN_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
    os.PathLike: "a path",
    Mapping: "a mapping",
}


def accepts(annotation: Any, value: Any) -> bool:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(value, dict) and "_target_" in value:
        return True
    if kind in (Union, UnionType):
        return any(accepts(option, value) for option in arguments)
    if kind is Literal:
        return value in arguments
    if kind is Annotated:
        return accepts(arguments[0], value)
    if kind is Any or not isinstance(kind, type):
        return True
    if kind is bool:
        return value in (True, False)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool)
    if issubclass(kind, os.PathLike):
        return isinstance(value, str | os.PathLike)
    if isinstance(value, list) and kind in (tuple, set, frozenset):
        return True
    try:
        if not isinstance(value, kind):
            return isinstance(value, dict) and issubclass(kind, Mapping)  # such as a TypedDict or a DictConfig
    except TypeError:  # a protocol
        return True
    if isinstance(value, dict) and len(arguments) == 2:
        return all(accepts(arguments[1], item) for item in value.values())
    if isinstance(value, list | str) and len(arguments) == 1:
        return isinstance(value, list) and all(accepts(arguments[0], item) for item in value)
    return True


def in_words(annotation: Any) -> list[str]:
    """Each thing that the annotation allows."""
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, UnionType):
        return list(dict.fromkeys(words for option in arguments for words in in_words(option)))
    if kind is Literal:
        return [str(choice) for choice in arguments if choice is not False]  # which is how YAML reads `off`
    if kind is Annotated:
        return in_words(arguments[0])
    for known, words in _IN_WORDS.items():
        if isinstance(kind, type) and issubclass(kind, known):
            return [words]
    if accepts(annotation, []):
        return [f"a list (each {' or '.join(in_words(arguments[0]))})" if len(arguments) == 1 else "a list"]
    return [f"a {getattr(kind, '__name__', kind)} by `_target_`"]
