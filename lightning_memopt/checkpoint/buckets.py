"""Writes and removes at a `Url`, where the methods of a path are missing or are not safe."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import has_magic
from typing import Any

from fsspec import AbstractFileSystem

_MIB = 1 << 20
_PART = 8 * _MIB
UPLOAD_BYTES = 3 * _PART  # in fsspec's buffer, in the request and in the socket's
# A part is at least this share of what came before it. S3's limit of 10,000 parts is then beyond its largest object.
_GROWTH = 1 / 1250
_SECONDS_UNTIL_STALE = 24 * 3600
_SUFFIXES = (".ckpt", ".shards", ".safetensors", ".distcp", ".pt")


def is_object_store(path: Any) -> bool:
    """Tells whether an object appears only once its upload is complete, unlike a file on a disk or over SFTP."""
    return bool(hasattr(path, "asking") and path.fs.async_impl)


def files_in(url: Any) -> list[Any]:
    """Returns the files at any depth below `url`, or the file that it is."""
    with url.asking() as filesystem:
        names = filesystem.find(url.path)
    return [url.joinpath(*filter(None, name.removeprefix(url.path).split("/"))) for name in names]


class _Upload(io.RawIOBase):
    """Holds one part at a time. fsspec's own file would take in a whole `write`."""

    def __init__(self, url: Any) -> None:
        self._url = url
        with url.asking() as filesystem:
            self._may_grow = not getattr(filesystem, "fixed_upload_size", False)  # as for Cloudflare's R2
            self._file = filesystem.open(url.path, "wb", block_size=_PART if self._may_grow else None)

    def write(self, data: Any) -> int:
        view, file = memoryview(data).cast("B"), self._file
        with self._url.asking():
            for start in range(0, len(view), _MIB):
                file.write(view[start : start + _MIB])
        if self._may_grow:
            file.blocksize = max(file.blocksize, int(file.tell() * _GROWTH) // _MIB * _MIB)
        return len(view)

    def tell(self) -> int:
        return self._file.tell()

    def commit(self) -> None:
        with self._url.asking():
            self._file.close()

    def discard(self) -> None:
        with suppress(Exception):
            self._file.discard()
        self._file.closed = True  # or its finalizer would commit it


@contextmanager
def uploading(url: Any) -> Iterator[Any]:
    """Leaves the object as it was after a failure, where fsspec's file would commit the half that it has."""
    upload = _Upload(url)
    try:
        yield upload
        upload.commit()
    except BaseException:
        upload.discard()
        raise


def copy(source: Any, destination: Any) -> None:
    """The store does it, so the bytes do not pass through this machine."""
    with source.asking() as filesystem:
        filesystem.cp_file(source.path, destination.path)


def rename(source: Any, destination: Any) -> None:
    with source.asking() as filesystem:
        if type(filesystem).mv is AbstractFileSystem.mv:  # a copy, which would take brackets for a pattern
            filesystem.cp_file(source.path, destination.path)
            filesystem.rm_file(source.path)
        else:
            filesystem.mv(source.path, destination.path)


def unlink(url: Any) -> None:
    with suppress(FileNotFoundError), url.asking() as filesystem:
        filesystem.rm_file(url.path)


def remove_tree(url: Any) -> None:
    if has_magic(url.path):  # which `rm` would take for a pattern
        for file in files_in(url):
            unlink(file)
        return
    with suppress(FileNotFoundError), url.asking() as filesystem:
        filesystem.rm(url.path, recursive=True)


def abort_stale_uploads(folder: Any) -> None:
    """The parts of a killed upload are in no listing, and S3 keeps them for good. Not every user may list them."""
    bucket, _, prefix = f"{folder.path.rstrip('/')}/".partition("/")
    with suppress(OSError), folder.asking() as filesystem:
        for upload in filesystem.list_multipart_uploads(bucket) if hasattr(filesystem, "abort_mpu") else ():
            is_ours = upload["Key"].startswith(prefix) and upload["Key"].endswith(_SUFFIXES)
            if is_ours and time.time() > upload["Initiated"].timestamp() + _SECONDS_UNTIL_STALE:
                filesystem.abort_mpu(bucket, upload["Key"], upload["UploadId"])
