"""The folder that a run offloads to."""

import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_memopt.device.mounts import is_in_memory
from lightning_memopt.errors import ConfigurationError


@contextmanager
def swap_folder(offload_path: Path) -> Iterator[Path]:
    """A subfolder for this rank of this run, removed afterwards."""
    try:
        offload_path.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="memopt-", dir=offload_path))
    except OSError as error:
        raise _unsuitable(offload_path, f"it cannot be written to ({error})") from error
    try:
        _require_real_disk(offload_path, folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def require_room(offload_path: Path, needed: int) -> None:
    """DeepSpeed's file operator has no error for a full disk: it ends the process."""
    if (free := shutil.disk_usage(offload_path).free) < needed:
        raise _unsuitable(
            offload_path, f"its disk has {free / 2**20:,.0f} MiB free of the {needed / 2**20:,.0f} needed"
        )


def _require_real_disk(offload_path: Path, folder: Path) -> None:
    if is_in_memory(folder):
        raise _unsuitable(offload_path, "it is on tmpfs, which is memory")
    try:
        descriptor = os.open(folder / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
        try:
            os.write(descriptor, mmap.mmap(-1, mmap.PAGESIZE))  # direct I/O needs aligned memory
        finally:
            os.close(descriptor)
    except OSError as error:
        cause = "its file system has no direct I/O (O_DIRECT)" if error.errno == errno.EINVAL else str(error)
        raise _unsuitable(offload_path, cause) from error


def _unsuitable(offload_path: Path, cause: str) -> ConfigurationError:
    return ConfigurationError(
        f"offload_path={str(offload_path)!r} cannot be used: {cause}. Choose a folder on a local disk with room."
    )
