"""Feeds a tensor's bytes to a writer."""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from lightning_memopt.checkpoint.tensors import CHUNK_BYTES, StoredTensor, raw_bytes


def stream(tensor: StoredTensor, file: IO[bytes], progress: Callable[[int], Any]) -> Iterator[memoryview]:
    """The chunks to write to `file`. Each starts on its way to the disk at once, so the final sync has little left."""
    for chunk in tensor.chunks():
        yield raw_bytes(chunk)
        if hasattr(os, "posix_fadvise") and chunk.nbytes >= CHUNK_BYTES // 4:
            os.posix_fadvise(file.fileno(), file.tell() - chunk.nbytes, chunk.nbytes, os.POSIX_FADV_DONTNEED)
        progress(chunk.nbytes)
