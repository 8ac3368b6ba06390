"""Copies the tensors of a save to where training cannot change them, and where the device's budget does not count them.

That is pinned host memory for a GPU, and otherwise a file without a name. Both serve one save after another, since new
pages take several times as long to fill.
"""

import errno
import io
import mmap
import os
import pickle
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_memopt._compat.torch import loaded_storage
from lightning_memopt.checkpoint.tensors import InMemory, StoredTensor, raw_bytes
from lightning_memopt.checkpoint.torch_writer import Pickled
from lightning_memopt.device import HOST, device_of
from lightning_memopt.device.footprint import MIB, size
from lightning_memopt.device.mounts import is_in_memory
from lightning_memopt.device.paging import PageWindow
from lightning_memopt.device.pinning import pin_together
from lightning_memopt.device.polling import Poller
from lightning_memopt.device.scratch_file import ScratchFile
from lightning_memopt.device.state_files import is_on_file, place_of
from lightning_memopt.session import Session

_IS_COPY = "_memopt_is_copy"
_ALIGNMENT = 64
_PIECE = 16 * MIB  # on its way from a GPU to a file


def note_as_copy(tensor: Tensor) -> Tensor:
    """Spares a tensor that was gathered for this save a second copy."""
    if is_on_file(tensor):
        setattr(tensor.untyped_storage(), _IS_COPY, True)
    return tensor


class _OnFile(StoredTensor):
    """Is read without a mapping, whose pages would count as the process's memory."""

    def __init__(self, like: StoredTensor, file: ScratchFile, start: int, owner: Tensor | None = None) -> None:
        self.shape, self.dtype, self.file, self.start, self.owner = like.shape, like.dtype, file, start, owner

    def read_flat(self, start: int, stop: int) -> Tensor:
        flat = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        missing, offset = raw_bytes(flat), self.start + start * self.dtype.itemsize
        while missing:
            if not (count := os.preadv(self.file.descriptor, [missing], offset)):
                raise OSError(errno.EIO, "its copy has been cut short")
            missing, offset = missing[count:], offset + count
        return flat


class Space:
    """Is where the snapshots of one run go."""

    def __init__(self, session: Session) -> None:
        job = session.job
        self.session = session
        self.pinned_bytes = 0  # for the writes that are pending
        self.may_pin = not (device_of(job.device).is_host or session.options.zero.offload_path)
        self._spares: list[ScratchFile] = []
        self._warming: Poller | None = None
        self._is_closed = False

    @cached_property
    def room(self) -> int:
        """Is the host memory to pin, or to count on as cache. It is asked once: pinned blocks never look free."""
        return HOST.share(HOST.free(), self.session.job.training.processes) // 2

    def warm(self, count: int) -> None:
        """Has a thread fill a file of about the size that the first save will need."""
        if self.may_pin or self._warming or count > self.room or is_in_memory(self.session.job.scratch):
            return
        with suppress(OSError):  # the save will say so
            self._spares.append(file := self.file_for(count))
            starts, zeros = iter(range(0, count - MIB, MIB)), bytes(MIB)

            def fill() -> float | None:
                with suppress(OSError, StopIteration):
                    os.pwrite(file.descriptor, zeros, next(starts))
                    return 0
                return None

            self._warming = Poller("scratch", fill)

    def file_for(self, count: int) -> ScratchFile:
        job = self.session.job
        if self._warming:
            self._warming.close()
        job.scratch.mkdir(parents=True, exist_ok=True)
        if is_in_memory(job.scratch) and (count > self.room or (device_of(job.device).is_host and self.session.budget)):
            raise OSError(errno.ENOMEM, f"{job.scratch} is a tmpfs, whose files are kept in memory")
        file = self._spares.pop() if self._spares else ScratchFile(job.scratch)
        # The other ranks have as much, and the checkpoint itself may need this disk.
        needed = (2 * count - os.fstat(file.descriptor).st_size) * job.training.processes
        if needed > shutil.disk_usage(job.scratch).free:
            raise OSError(errno.ENOSPC, f"{job.scratch} has no room for {size(needed)}")
        return file

    def give_back(self, file: ScratchFile) -> None:
        """One that the kernel cannot cache is not worth its room."""
        if self._is_closed or os.fstat(file.descriptor).st_size > self.room or is_in_memory(self.session.job.scratch):
            os.ftruncate(file.descriptor, 0)  # a loader's worker that was forked meanwhile has it open too
        else:
            self._spares.append(file)

    def close(self) -> None:
        self._is_closed = True
        if self._warming:
            self._warming.close()
        while self._spares:
            self.give_back(self._spares.pop())


class Snapshot:
    """Puts copies in the place of the tensors of `pickles`. Raises `OSError` if there is no room for them."""

    def __init__(self, pickles: Sequence[Pickled], space: Space) -> None:
        self._pickles, self._space = pickles, space
        self._file: ScratchFile | None = None
        self._is_mapped = False
        live = []
        for pickled in pickles:
            for key, stored in enumerate(pickled.tensors):
                if getattr((tensor := stored.read()).untyped_storage(), _IS_COPY, False) and tensor.is_contiguous():
                    pickled.tensors[key] = _OnFile(stored, *place_of(tensor), tensor)
                else:
                    live.append((pickled, key))
        sources = [pickled.tensors[key] for pickled, key in live]
        device, total = device_of(space.session.job.device), sum(each.nbytes for each in sources)
        device.synchronize()  # offloaded state may still be on its way
        copies = None
        if space.may_pin and space.pinned_bytes + total <= space.room:
            with suppress(OSError):
                copies = _pinned(sources)
                device.synchronize()
                space.pinned_bytes += total
        if copies is None and total:
            self._file = space.file_for(total)
            copies = _filed(sources, self._file)
        for (pickled, key), copy in zip(live, copies or (), strict=False):
            pickled.tensors[key] = copy

    @contextmanager
    def unpickled(self) -> Iterator[Any]:
        """Yields what `pickled_as_by_torch` was given, with ordinary tensors on the host."""
        [pickled], mapping = self._pickles, None
        if self._file:
            mapping, self._is_mapped = self._file.map(0, 0, is_shared=True), True
            window = PageWindow(lambda: mapping.madvise(mmap.MADV_DONTNEED))

        def storage(stored: StoredTensor) -> torch.UntypedStorage:
            if not stored.nbytes:
                return torch.UntypedStorage()
            if not isinstance(stored, _OnFile):
                return stored.read().untyped_storage()
            if stored.owner is not None:
                return stored.owner.untyped_storage()
            assert mapping
            view = memoryview(mapping)[stored.start : stored.start + stored.nbytes]
            return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()

        yield _Unpickler(pickled.data, list(map(storage, pickled.tensors))).load()
        if mapping:
            window.drop()

    def release(self) -> None:
        for pickled in self._pickles:
            pickled.tensors.clear()
        if self._file and not self._is_mapped:  # else a plugin may have kept a tensor on it
            self._space.give_back(self._file)
        self._file = None


def _pinned(sources: Sequence[StoredTensor]) -> list[StoredTensor]:
    """PyTorch keeps the blocks for the next save."""
    copies: list[StoredTensor] = []
    for source, storage in zip(sources, pin_together([each.nbytes for each in sources]), strict=True):
        target = torch.empty(0, dtype=source.dtype, device="cpu").set_(storage)[: source.numel].view(source.shape)
        copies.append(InMemory(target.copy_(source.read(), non_blocking=True)))
    return copies


def _filed(sources: Sequence[StoredTensor], file: ScratchFile) -> list[StoredTensor]:
    starts = list(accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each in sources), initial=0))
    with suppress(AttributeError):  # it makes the writes faster
        os.posix_fallocate(file.descriptor, 0, starts[-1])
    for source, start in zip(sources, starts, strict=False):
        for piece in source.chunks(_PIECE // source.dtype.itemsize):
            file.write(start, piece.cpu().resolve_conj().resolve_neg())
            start += piece.nbytes
    return [_OnFile(source, file, start) for source, start in zip(sources, starts, strict=False)]


class _Unpickler(pickle.Unpickler):
    """Reads only what this process has just pickled."""

    def __init__(self, data: bytes, storages: Sequence[torch.UntypedStorage]) -> None:
        super().__init__(io.BytesIO(data))
        self._storages = storages

    def persistent_load(self, reference: Any) -> Any:
        return loaded_storage(self._storages[int(reference[2])], reference[1])
