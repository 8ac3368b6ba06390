"""One path class for a disk and for a bucket."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self, cast

from upath import UPath
from upath.extensions import ProxyUPath
from upath.implementations.cloud import CloudPath

from lightning_memopt.errors import ConfigurationError, summary

_BUCKETS_SEEN: set[tuple[str, str]] = set()


class Url(ProxyUPath):
    """Answers as a disk does: from what is there now, and with an `OSError` if it cannot tell.

    fsspec answers from cached listings, which another rank's save makes wrong, and takes most failures for absence.
    """

    @property
    def fs(self) -> Any:
        return self._anew().fs

    def _anew(self) -> UPath:
        """A `UPath` keeps its file system, which may not be used after a fork."""
        return self.__wrapped__.joinpath()

    @contextmanager
    def asking(self) -> Iterator[Any]:
        """Yields the file system, and turns what its client library raises into `OSError`."""
        try:
            filesystem = self.fs
            filesystem.invalidate_cache()
            yield filesystem
        except FileNotFoundError as error:
            self._require_bucket()
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from error
        except Exception as error:
            code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            raise OSError(code, summary(error), str(self)) from error

    def _require_bucket(self) -> None:
        if not isinstance(self.__wrapped__, CloudPath) or (bucket := (self.protocol, self.drive)) in _BUCKETS_SEEN:
            return
        try:
            self.fs.info(self.drive)
        except FileNotFoundError:
            raise OSError(errno.ENXIO, f"the bucket {self.drive} does not exist", str(self)) from None
        except Exception:  # a user may have rights to one prefix only
            return
        _BUCKETS_SEEN.add(bucket)

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        with self.asking():
            return self._anew().stat()

    lstat = stat

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._mode() is not None

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode() or 0)

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode() or 0)

    def is_symlink(self) -> bool:
        return False

    def _mode(self) -> int | None:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return None

    def read_bytes(self) -> bytes:
        with self.asking() as filesystem:
            return filesystem.cat_file(self.path)

    def read_text(self, encoding: str | None = None, errors: str | None = None, newline: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8", errors or "strict")

    def iterdir(self) -> Iterator[Self]:
        return iter([self / name for name in self._listing()])

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:
        """Lists one level at a time, and takes no character of this folder's own name for a wildcard."""
        first, separator, rest = pattern.partition("/")
        try:
            listing = self._listing()
        except FileNotFoundError:
            return
        for name, is_folder in listing.items():
            if fnmatchcase(name, first) and (is_folder or not separator):
                yield from (self / name).glob(rest) if rest else [self / name]

    def rglob(self, pattern: str, **_: Any) -> Iterator[Self]:
        yield from self.glob(pattern)
        for inner in self.glob("*/"):
            yield from inner.rglob(pattern)

    def _listing(self) -> dict[str, bool]:
        """Returns the names in this folder, each with whether it is a folder."""
        with self.asking() as filesystem:
            entries = {entry["name"].strip("/"): entry["type"] for entry in filesystem.ls(self.path, detail=True)}
        entries.pop(self.path.strip("/"), None)
        return {name.rpartition("/")[2]: kind == "directory" for name, kind in sorted(entries.items())}


def local_path(location: str | Path) -> Path:
    """Expands `~` as a shell does, which leaves it before a name that is no user's."""
    return Path(os.path.expanduser(location))  # noqa: PTH111


def as_path(location: Any) -> Path:
    """Returns a `pathlib.Path` for a place on a disk, and for any other URL a `Url`, which has the same methods."""
    if isinstance(location, Url):
        return cast(Path, location)
    if isinstance(location, str | Path) and "://" not in str(location) and not str(location).startswith("file:"):
        return local_path(location)
    try:
        url = UPath(location.rstrip("/") if isinstance(location, str) else location)
    except (ValueError, ImportError) as error:
        raise ConfigurationError(f"{location} is no path, and no URL that fsspec knows: {error}") from error
    return local_path(url.path) if isinstance(url, os.PathLike) else cast(Path, Url(url))


def is_local(path: Path) -> bool:
    return isinstance(path, os.PathLike)


def is_within(path: Path, folder: Path) -> bool:
    """Unlike `is_relative_to`, it takes a path on a disk and one in a bucket."""
    return f"{path.resolve()}/".startswith(f"{str(folder.resolve()).rstrip('/')}/")


def is_web_address(location: Any) -> bool:
    """Lightning downloads these with `torch.hub`. A web server has no folders to list."""
    return str(location).startswith(("http://", "https://"))


def identity(path: Path) -> tuple[Any, ...]:
    """Any write to the file, or to a file in the folder, changes this, and its writer cannot set it back.

    The first entry is this machine's own.
    """
    if isinstance(path, Url):
        with path.asking() as filesystem:
            about = filesystem.info(path.path)
            return str(path), repr(filesystem.ls(path.path, detail=True) if about["type"] == "directory" else about)
    status = path.stat()
    inside = tuple(map(identity, filter(Path.is_file, sorted(path.iterdir())))) if path.is_dir() else status.st_ctime_ns
    return status.st_dev, status.st_ino, status.st_size, inside
