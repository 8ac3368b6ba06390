"""Whether a value from YAML suits a parameter's annotation. What cannot be judged is accepted."""

import json
import os
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaError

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
    try:
        text = json.dumps([value])  # which YAML's values are too, so a list passes for a tuple and text for a path
        TypeAdapter(tuple[annotation], config={"arbitrary_types_allowed": True}).validate_json(text, strict=True)
    except ValidationError as error:
        # Hydra builds a `_target_`, and any class may be a mapping.
        is_open = isinstance(value, dict) and any(each["type"] == "needs_python_object" for each in error.errors())
        return (
            is_open
            or '"_target_"' in text
            or (type(value) is int and value in (0, 1) and accepts(annotation, bool(value)))
        )
    except (TypeError, NameError, RuntimeError, SchemaError):
        pass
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
