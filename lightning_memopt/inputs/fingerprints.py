"""The SHA-256 of files, which are read again only once they have been touched."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.checkpoint.paths import local_path
from lightning_memopt.errors import MemOptError
from lightning_memopt.inputs.listing import CACHE, reading
from lightning_memopt.waiting import waiting

_COARSEST_CLOCK = 2 * 10**9  # nanoseconds, within which a second write may leave a file's times as they are


def cache_in(cache_dir: str | Path | None) -> Path:
    """Returns the folder for all that is cached about the user's files."""
    return local_path(cache_dir or platformdirs.user_cache_path("lightning-memopt") / "data") / CACHE


def fingerprints(files: Sequence[Path], cache: Path) -> list[str]:
    """Processes that share `cache` leave the reading to one of them. It need not be writable."""
    if not files:
        return []
    memo = cache / "fingerprints" / f"{hashlib.sha256(bytes(files[0].absolute())).hexdigest()[:32]}.json"
    with waiting(f"{files[0]}{' and other files' * (len(files) > 1)} to be read"), _locked(memo):
        known: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            known = dict(json.loads(memo.read_bytes()))
        digests, settled = [], {}
        for file in files:
            name, began = str(file.absolute()), time.time_ns()
            with reading(file):
                status = file.stat()
                stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                seen, _, digest = str(known.get(name)).partition(":")
                digests.append(digest if seen == stamp else sha256_of(file))
            if status.st_ctime_ns + _COARSEST_CLOCK < began:  # unlike the time of modification, nobody can set it back
                settled[name] = f"{stamp}:{digests[-1]}"
        if settled != known:
            with suppress(OSError), atomic_write(memo, durable=False) as written:
                written.write(json.dumps(settled).encode())
    return digests


def sha256_of(file: Path) -> str:
    if not file.is_file():
        raise MemOptError(f"{file} is not a regular file, and could be read only once. Save its contents in one.")
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


@contextmanager
def _locked(memo: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # each reads for itself
            stack.enter_context(FileLock(memo.with_suffix(".lock")))
        yield
