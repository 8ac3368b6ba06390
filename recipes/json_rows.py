"""The rows of JSON Lines, or of one JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_memopt import MemOptError
from lightning_memopt.recipes.files import LONGEST_ROW, TOO_LONG, decoded, located

DEEPEST_ROW = 100  # levels of lists and objects

_TOO_DEEP = f"the row is nested more than {DEEPEST_ROW} levels deep."
_DECODER = json.JSONDecoder(strict=False)
_PIECE = 1 << 16  # characters
_NOT_BLANK = re.compile(r"\S")


def rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each with its place."""
    if (reader := _Reader(path)).peek() == "[":
        yield from _items(reader)
        return
    del reader  # and with it the open file
    for number, line in enumerate(decoded(path), 1):
        if not line.isspace():
            with located(f"{path}, line {number}"):
                try:
                    row = parsed(line.lstrip("\ufeff").rstrip())
                except json.JSONDecodeError as error:
                    raise _invalid(f"{error.msg}: column {error.colno}") from error
            yield f"line {number}", row


def parsed(text: str) -> Any:
    with _within_limits():
        value = _DECODER.decode(text)
    return shallow(value) if text.count("[") + text.count("{") > DEEPEST_ROW else value


def shallow(value: Any) -> Any:
    """Returns `value`, unless it is nested too deep for a chat template, which is recursive."""
    level = [value]
    for _ in range(DEEPEST_ROW + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise MemOptError(_TOO_DEEP)


@contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise MemOptError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError as error:
        raise MemOptError("a number has thousands of digits. Put it in quotes.") from error


def _invalid(cause: str) -> MemOptError:
    return MemOptError(
        f"this is not valid JSON ({cause}). Each line must hold one whole object, or the file one array of them."
    )


def _items(reader: "_Reader") -> Iterator[tuple[str, Any]]:
    reader.expect("[")
    number = 0
    while reader.peek() != "]":
        if number:
            reader.expect(",")
        item = reader.value()
        yield f"item {(number := number + 1)}", item
    reader.expect("]")
    reader.expect("")


class _Reader:
    """Holds no more of a file than the value that is being parsed."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, decoded(path, _PIECE)
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or none at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read():
                return ""
        self._advance(found.start())
        return found[0]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            with located(f"{self._path}, line {self._line}"):
                raise _invalid(f"Expecting {character!r}" if character else "Extra data")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                with located(f"{self._path}, line {self._line}"), _within_limits():
                    value, end = _DECODER.raw_decode(self._text, self._at)
                    self._advance(end)
                    return shallow(value)
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut_off and len(self._text) - self._at > LONGEST_ROW:
                    raise MemOptError(f"{self._path}, line {self._line}: {TOO_LONG}") from None
                position = error.pos - self._at
                if not (is_cut_off and self._read()):
                    self._advance(self._at + position)
                    raise MemOptError(f"{self._path}, line {self._line}: {_invalid(error.msg)}") from error

    def _advance(self, position: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, position), position

    def _read(self) -> bool:
        """Doubles what is left, up to a row's limit, so that a long value is parsed only a few times."""
        left = self._text[self._at :]
        more = "".join(islice(self._pieces, min(len(left), max(LONGEST_ROW - len(left), 0)) // _PIECE + 1))
        self._text, self._at = left + more, 0
        return bool(more)
