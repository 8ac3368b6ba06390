"""Feeds a tensor's bytes to a writer."""

import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from lightning_memopt.checkpoint.checksums import crc32
from lightning_memopt.checkpoint.tensors import CHUNK_BYTES, CRC_AS_READ, StoredTensor, raw_bytes


def stream(tensor: StoredTensor, file: IO[bytes], progress: Callable[[int], Any]) -> Iterator[tuple[memoryview, int]]:
    """Yields the chunks to write to `file`, with their CRC-32s.

    Each starts on its way to the disk at once, so the final sync has little left.
    """
    is_on_disk = isinstance(file, io.BufferedWriter) and hasattr(os, "posix_fadvise")
    for chunk in tensor.chunks():
        data = raw_bytes(chunk)
        yield data, getattr(chunk, CRC_AS_READ, None) or crc32(data)
        if is_on_disk and chunk.nbytes >= CHUNK_BYTES // 4:
            os.posix_fadvise(file.fileno(), file.tell() - chunk.nbytes, chunk.nbytes, os.POSIX_FADV_DONTNEED)
        progress(chunk.nbytes)
