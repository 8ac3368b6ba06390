"""Keeps tensors on mapped files, of which only a window of pages counts as the process's memory.

Such a tensor is an ordinary one, so any code may read or write it at any time. Dropping its pages loses nothing: the
kernel caches them, writes them back, and brings them in again at the next touch.
"""

import errno
import mmap
import os
import shutil
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_memopt._compat.libc import make_writable, map_privately
from lightning_memopt._compat.torch import storage_id, unobserved
from lightning_memopt.device.footprint import MIB, size
from lightning_memopt.device.mounts import is_in_memory
from lightning_memopt.device.paging import PageWindow
from lightning_memopt.device.scratch_file import ScratchFile, in_pages
from lightning_memopt.errors import ConfigurationError

_SMALLEST = 1 << 14  # bytes. A smaller tensor stays in memory
_SMALLEST_FILE = 64 * MIB

_open: weakref.WeakValueDictionary[Path, "StateFiles"] = weakref.WeakValueDictionary()
_files: weakref.WeakSet["_File"] = weakref.WeakSet()


class StateFiles:
    """Allocates from scratch files. Every byte has its room on the disk beforehand."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.window = PageWindow(self._drop_pages)
        self._own: list[_File] = []
        self._free: dict[int, list[tuple[_File, int]]] = defaultdict(list)  # by size
        self._reuses, self._process = False, os.getpid()
        self._reader = ThreadPoolExecutor(1, "memopt-read-ahead")

    @classmethod
    def at(cls, folder: Path) -> "StateFiles":
        """Returns the process's files in a folder on a disk. They last for as long as one of their tensors does."""
        if not (files := _open.get(folder)):
            with (files := cls(folder))._explaining():
                ScratchFile(folder)
            if is_in_memory(folder):
                raise files._unsuitable("it is a tmpfs, whose files are kept in memory")
        return _open.setdefault(folder, files)

    # Room

    def reserve(self, sizes: Iterable[int]) -> None:
        """Takes room on the disk for tensors of these sizes, which are still to come."""
        if needed := sum(in_pages(each) for each in sizes if is_worth_a_file(each)):
            with self._explaining(needed):
                if needed > shutil.disk_usage(self.folder).free:  # a failed attempt would fill the disk for a moment
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.posix_fallocate((file := _File(self.folder, needed)).descriptor, 0, needed)
            self._own.append(file)

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """Within this context a dead tensor's room waits for the next of its size. Then all spare room is returned."""
        self._reuses = True
        try:
            yield
        finally:
            self._reuses = False
            for count in list(self._free):
                for file, start in self._free.pop(count):
                    file.give_back(start, count)
            for file in self._own:
                file.give_back(file.used, len(file.mapping) - file.used)

    def _allocate(self, count: int) -> Tensor:
        room = in_pages(count)
        if self._free[room]:
            file, start = self._free[room].pop()
        else:
            with self._explaining(room):
                if not (fitting := [each for each in self._own if each.used + room <= len(each.mapping)]):
                    so_far = sum(each.used for each in self._own)
                    self._own.append(_File(self.folder, max(room, in_pages(so_far // 4), _SMALLEST_FILE)))
                file = (fitting or self._own)[-1]
                os.posix_fallocate(file.descriptor, start := file.used, room)
            file.used += room
        view = memoryview(file.mapping)[start : start + count]
        weakref.finalize(view, self._on_death, file, start, room).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)

    def _on_death(self, file: "_File", start: int, room: int) -> None:
        if self._reuses:
            self._free[room].append((file, start))
        elif os.getpid() == self._process:
            file.give_back(start, room)

    # Tensors

    def empty_like(self, tensor: Tensor) -> Tensor:
        with unobserved(), torch.inference_mode(False):
            strides = torch.empty_like(tensor, device="meta").stride()
            storage = self._allocate(tensor.nbytes).untyped_storage()
            return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, strides)

    def copy_of(self, tensor: Tensor) -> Tensor:
        self.write(copy := self.empty_like(tensor), tensor)
        return copy

    def keep(self, tensor: Tensor) -> Tensor:
        """Returns the tensor on a file, unless it is too small for that or of a kind that needs its own memory."""
        return self.copy_of(tensor) if can_stream(tensor) and not is_on_file(tensor) else tensor.to("cpu")

    def write(self, target: Tensor, values: Tensor) -> None:
        """Fills a dense tensor on a file."""
        if not target.numel():
            return
        file, start = place_of(target)
        with unobserved(), self._explaining():
            is_alike = values.stride() == target.stride() and values.is_cpu and values.dtype == target.dtype
            source = values if is_alike else torch.empty_like(target).copy_(values)
            file.write(start, source, self.window.limit)  # the source may be mapped

    def prepare_to_write(self, tensor: Tensor) -> None:
        """Maps a dense tensor's pages at once. A file system that copies on write says here if it is full."""
        if is_on_file(tensor):
            with self._explaining():
                make_writable(tensor.data_ptr(), tensor.nbytes)

    def read_ahead(self, tensors: Iterable[Tensor]) -> None:
        """Has another thread bring the dense tensors among these from the disk into the kernel's cache."""
        for tensor in (each for each in tensors if each.numel() and is_on_file(each)):
            file, start = place_of(tensor)
            if not file.seems_cached(start, tensor.nbytes):
                self._reader.submit(file.read, start, tensor.nbytes)

    def _drop_pages(self) -> None:
        for file in self._own:
            file.mapping.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def _explaining(self, needed: int = 0) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if needed and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                free = size(shutil.disk_usage(self.folder).free)
                raise self._unsuitable(f"{size(needed)} more do not fit ({error.strerror}; {free} free)") from error
            raise self._unsuitable(f"it cannot be written to ({error})") from error

    def _unsuitable(self, cause: str) -> ConfigurationError:
        return ConfigurationError(
            f"offload_path={str(self.folder)!r} cannot be used: {cause}. Choose a folder on a local disk with room."
        )


class _File(ScratchFile):
    def __init__(self, folder: Path, length: int) -> None:
        super().__init__(folder)
        os.ftruncate(self.descriptor, length)
        self.mapping, self.used = self.map(0, length, is_shared=True), 0
        self.address = torch.frombuffer(self.mapping, dtype=torch.uint8).data_ptr()
        _files.add(self)

    def give_back(self, start: int, count: int) -> None:
        with suppress(OSError, ValueError):  # then it goes with the file
            self.mapping.madvise(mmap.MADV_REMOVE, start, count)

    def seems_cached(self, start: int, count: int) -> bool:
        try:
            places = (start, start + count // 2, start + count - 1)
            return all(os.preadv(self.descriptor, [bytearray(1)], place, os.RWF_NOWAIT) for place in places)
        except OSError:
            return False

    def read(self, start: int, count: int) -> None:
        """`POSIX_FADV_WILLNEED` would fill the cache with small pages, which take three times as long to map."""
        with Path(os.devnull).open("wb") as nowhere:
            while count and (sent := os.sendfile(nowhere.fileno(), self.descriptor, start, count)):
                start, count = start + sent, count - sent


def is_worth_a_file(count: int) -> bool:
    return count >= _SMALLEST


def can_stream(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_dense = is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj())
    return is_dense and is_worth_a_file(tensor.nbytes)


def is_on_file(tensor: Tensor) -> bool:
    return bool(_files) and _file_at(storage_id(tensor)) is not None


def copy_on_file(folder: Path, tensor: Tensor) -> Tensor:
    return StateFiles.at(folder).copy_of(tensor) if can_stream(tensor) else tensor.clone()


def drop_pages() -> None:
    """Takes the pages of all files out of the process's resident memory."""
    for files in list(_open.values()):
        files.window.drop()


@contextmanager
def loading() -> Iterator[None]:
    """Surrounds code that reads weights from a file that it has mapped, such as a checkpoint."""
    with ExitStack() as stack:
        for files in list(_open.values()):
            stack.enter_context(files.window.loading())
        yield


def _file_at(address: int) -> _File | None:
    return next((file for file in _files if 0 <= address - file.address < len(file.mapping)), None)


def place_of(tensor: Tensor) -> tuple[_File, int]:
    file = _file_at(tensor.data_ptr())
    assert file
    return file, tensor.data_ptr() - file.address


def _leave_to_parent() -> None:
    """A forked process gets its own copy of what it writes, as with any other tensor."""
    for file in _files:
        map_privately(file.address, len(file.mapping), file.descriptor)
    _files.clear()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
