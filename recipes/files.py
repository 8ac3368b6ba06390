"""Finds the user's data files, and decodes them."""

import codecs
import gzip
import io
import re
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.inputs.listing import files_at, reading

LONGEST_ROW = 64 << 20  # characters
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters. Split it, or leave it out."

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that does not decode becomes a lone surrogate


def suffix_of(path: Path) -> str:
    """In lower case, and without a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(location: str, suffixes: Container[str]) -> list[Path]:
    """A file, the matches of a pattern, or the files with these suffixes anywhere in a folder. They are sorted."""
    if "://" in location:
        raise MemOptError(f"{location} is a URL, and data is read only from a mounted file system. Download it first.")
    path, found = local_path(location), files_at(location, prefers=lambda file: suffix_of(file) in suffixes)
    if not found:
        raise MemOptError(f"There are no files at {path}.")
    if found == [path] or not path.is_dir():
        return found
    files = [file for file in found if suffix_of(file) in suffixes]
    if others := [file for file in found if suffix_of(file) not in suffixes]:
        unknown = f"{len(others)} files of other kinds, such as {others[0]}"
        if not files:
            raise MemOptError(f"{path} has no data that this recipe reads, only {unknown}.")
        warnings.warn(f"{path} has {unknown}, which are left out.", MemOptWarning, stacklevel=2)
    return files


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts the file and the line before the message of an error."""
    try:
        yield
    except MemOptError as error:
        raise MemOptError(f"{place}: {error}") from error


def decoded(path: Path, size: int | None = None) -> Iterator[str]:
    """The lines, or pieces of `size` characters, of UTF-8 or of UTF-16 with a byte-order mark. Lines end in `\\n`."""
    with reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
        line = 1
        for piece in iter(partial(text.read, size) if size else partial(text.readline, LONGEST_ROW + 1), ""):
            if fault := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, fault.start())
                cause = (
                    "there is a NUL character, so the file is binary, or UTF-16 without a byte-order mark"
                    if fault[0] == "\0"
                    else "this is not UTF-8 text"
                )
                raise MemOptError(f"{path}, line {line}: {cause}. Save the file as UTF-8.")
            if len(piece) > LONGEST_ROW and not piece.endswith("\n"):
                raise MemOptError(f"{path}, line {line}: {TOO_LONG}")
            line += piece.count("\n")
            yield piece
