"""Finds the user's files, and decodes them."""

import codecs
import glob
import gzip
import io
import os
import re
import warnings
import zlib
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from lightning_memopt import MemOptError
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.waiting import waiting

_NOT_DATA = re.compile(r"\..*|__MACOSX|_SUCCESS|(README|LICEN[CS]E)(\.\w+)?|Thumbs\.db|desktop\.ini", re.IGNORECASE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that does not decode becomes a lone surrogate


def suffix_of(path: Path) -> str:
    """In lower case, and without a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(location: str, suffixes: Container[str]) -> list[Path]:
    """A file, the matches of a pattern, or the files with these suffixes anywhere in a folder. They are sorted."""
    path = Path(location).expanduser()
    if os.path.isdir(path):  # noqa: PTH112, as `is_dir` raises without permission
        found = sorted(_walk(path))
        files = [file for file in found if suffix_of(file) in suffixes]
        if others := [file for file in found if suffix_of(file) not in suffixes]:
            unknown = f"{len(others)} files of other kinds, such as {others[0]}"
            if not files:
                raise MemOptError(f"{path} has no data that this recipe reads, only {unknown}.")
            warnings.warn(f"{path} has {unknown}, which are left out.", MemOptWarning, stacklevel=2)
    elif os.path.lexists(path) or glob.escape(location) == location:
        files = [path]
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    if not files:
        raise MemOptError(f"There are no files at {path}.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    with reading(folder):
        for entry in folder.iterdir():
            if not _NOT_DATA.fullmatch(entry.name):
                yield from _walk(entry) if entry.is_dir() else [entry]


def identity(path: Path) -> tuple[str, int, int]:
    """Changes when the file does."""
    with reading(path):
        status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise MemOptError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def decoded(path: Path, size: int | None = None) -> Iterator[str]:
    """The lines, or pieces of `size` characters, of UTF-8 or of UTF-16 with a byte-order mark. Lines end in `\\n`."""
    with reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
        line = 1
        for piece in iter(partial(text.read, size) if size else text.readline, ""):
            if fault := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, fault.start())
                cause = (
                    "there is a NUL character, so the file is binary, or UTF-16 without a byte-order mark"
                    if fault[0] == "\0"
                    else "this is not UTF-8 text"
                )
                raise MemOptError(f"{path}, line {line}: {cause}. Save the file as UTF-8.")
            line += piece.count("\n")
            yield piece


def fetching(name: str) -> AbstractContextManager[None]:
    """Surrounds `from_pretrained`. The Hub's own progress bars are off, and it waits for others' downloads too."""
    is_local = os.path.isdir(name)  # noqa: PTH112
    return nullcontext() if is_local else waiting(f"{name} from the Hugging Face Hub, or its cache")
