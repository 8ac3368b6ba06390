"""Keeps lowered graphs, and their timings, on disk."""

import hashlib
from pathlib import Path

from lightning_memopt.checkpoint.atomic import atomic_write
from lightning_memopt.errors import Notices

_DIGEST_BYTES = 32


class GraphCache:
    """An entry is a SHA-256 of its key and payload, then the payload.

    Entries appear by rename, so ranks need no lock: those that race write the same thing.
    """

    def __init__(self, folder: Path, notices: Notices) -> None:
        self._folder = folder
        self._notices = notices

    def get(self, key: str) -> bytes | None:
        """The payload, or None if the entry is absent or damaged."""
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return payload if digest == _digest(key, payload) else None

    def put(self, key: str, payload: bytes) -> None:
        try:
            with atomic_write(self._path(key), durable=False) as file:
                file.write(_digest(key, payload) + payload)
        except OSError as error:
            self._notices.say(
                "cache",
                f"Graphs cannot be cached in {self._folder} ({error}), so every run exports them again. "
                "Set `cache_dir` to a writable folder.",
            )

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.graph"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
