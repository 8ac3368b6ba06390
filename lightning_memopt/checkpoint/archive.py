"""The uncompressed ZIP archive that `torch.save` uses, which has a CRC-32 for each record.

A ZeRO partition is one record that holds many tensors. So we add the record `checksums.json`, with the length and the
CRC-32 of each segment of such a record. Other readers ignore it.
"""

import json
import struct
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import IO, Any

from lightning_memopt.checkpoint.checksums import Checksum, Checksums, crc32, crc32_combine
from lightning_memopt.checkpoint.files import FileRange, checked_size
from lightning_memopt.checkpoint.paths import is_local
from lightning_memopt.errors import CheckpointError, DamagedCheckpointError, UnknownCheckpointError, listed

MAGIC = b"PK\x03\x04"
PICKLE = "data.pkl"

_SEGMENTS = "checksums.json"
_ALIGNMENT = 64  # lets `torch.load(mmap=True)` use the data in place
_ZIP64, _IN_ZIP64_FIELD = 45, 0xFFFFFFFF
_IS_FOLDER = 0x10
_HAS_DESCRIPTOR = 0x8  # the CRC-32 and the sizes come after the data, as `torch.save` has them


@dataclass(frozen=True)
class Record:
    offset: int
    nbytes: int
    checksums: Sequence[Checksum] = ()


class Reader:
    """Finds the records in `window`, and verifies all but the tensors'."""

    def __init__(self, window: FileRange) -> None:
        self._path, self._window, self._start, self._length = window.path, window, window.start, window.length
        listing = zipfile.ZipFile(window).infolist()
        entries = {entry.filename.partition("/")[2]: entry for entry in listing}
        self._next_header = dict(pairwise(sorted(entry.header_offset for entry in entries.values())))
        if any(entry.compress_type == zipfile.ZIP_DEFLATED for entry in listing) or PICKLE not in entries:
            names = listed(entry.filename for entry in listing) or "nothing"
            raise UnknownCheckpointError(f"it is not laid out as `torch.save` writes it, but an archive of {names}.")
        # They are all zero after `torch.serialization.set_crc32_options(False)`.
        self.has_checksums = any(entry.CRC for entry in entries.values())
        self.contents = {name: self._read(entry) for name, entry in entries.items() if not name.startswith("data/")}
        segments = json.loads(self.contents.get(_SEGMENTS, "{}"))
        checksums = Checksums.current()
        self.tensors = {
            name.removeprefix("data/"): self._record(entry, segments.get(name), checksums)
            for name, entry in entries.items()
            if name not in self.contents
        }

    def _offset(self, entry: zipfile.ZipInfo) -> int:
        self._window.seek(entry.header_offset)
        magic, *lengths = struct.unpack("<4s22xHH", self._window.read(30))  # of the name and of the padding
        is_empty_to_torch = entry.external_attr & _IS_FOLDER and not entry.is_dir()
        is_stored = entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size
        if magic != MAGIC or not is_stored or is_empty_to_torch:
            raise DamagedCheckpointError(f"{self._path} is damaged in the header of {entry.filename}.")
        if (offset := entry.header_offset + 30 + sum(lengths)) + entry.file_size > self._length:
            raise CheckpointError("it is truncated.")
        return offset

    def _inferred_offset(self, entry: zipfile.ZipInfo) -> int | None:
        """Saves a request for each header: aligned data ends where the next header, or its own descriptor, begins.

        The checksum proves the result. On a disk the header is read, since `torch.load` may go by it.
        """
        if is_local(self._path) or not self.has_checksums or entry.header_offset not in self._next_header:
            return None
        end = min(self._next_header[entry.header_offset], self._length)
        gaps = (16, 24) if entry.flag_bits & _HAS_DESCRIPTOR else (0,)
        offsets = (end - gap - entry.file_size for gap in gaps)
        return next((offset for offset in offsets if offset > entry.header_offset and not offset % _ALIGNMENT), None)

    def _read(self, entry: zipfile.ZipInfo) -> bytes:
        self._window.seek(self._offset(entry))
        data = self._window.read(entry.file_size)
        if self.has_checksums and crc32(data) != entry.CRC:
            raise DamagedCheckpointError(f"{self._path} is damaged: the checksum is wrong for {entry.filename}.")
        return data

    def _record(self, entry: zipfile.ZipInfo, segments: Any, checksums: Checksums) -> Record:
        offset = self._start + (self._inferred_offset(entry) or self._offset(entry))
        if not self.has_checksums:
            return Record(offset, entry.file_size)
        parts = [(length, int(crc, 16)) for length, crc in segments] if segments else [(entry.file_size, entry.CRC)]
        lengths, crcs = zip(*parts, strict=True)
        edges = list(accumulate(map(checked_size, lengths), initial=offset))
        if edges[-1] != offset + entry.file_size:
            raise DamagedCheckpointError(f"{self._path} is damaged: its checksums do not cover {entry.filename}.")
        spans = zip(edges[:-1], edges[1:], crcs, strict=True)
        return Record(offset, entry.file_size, [checksums.add(self._path, *span) for span in spans])


class Writer:
    """Writes ZIP64, with no seek. `zipfile` could too, but its CRC-32 would take a third of a merge's time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._start = file, file.tell()
        self._directory: list[bytes] = []
        self._segments: dict[str, list[tuple[int, str]]] = {}

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add(name, [(data, crc32(data))])

    def add(self, name: str, *segments: Iterable[tuple[Any, int]]) -> None:
        """Writes a record from its segments, each of which yields buffers with their CRC-32s."""
        file, encoded = self._file, f"archive/{name}".encode()
        position = file.tell()
        padding = -(position - self._start + 30 + len(encoded) + 20 + 4) % _ALIGNMENT

        def common(crc: int, extra: int) -> bytes:
            fields = _ZIP64, _HAS_DESCRIPTOR, zipfile.ZIP_STORED, 0, 0x21, crc, _IN_ZIP64_FIELD, _IN_ZIP64_FIELD
            return struct.pack("<5H3I2H", *fields, len(encoded), extra)

        extra = struct.pack("<2H2Q2sH", 1, 16, 0, 0, b"FB", padding) + bytes(padding)
        file.write(MAGIC + common(0, len(extra)) + encoded + extra)
        crc = size = 0
        for segment in segments:
            length = own = 0
            for data, part in segment:
                file.write(data)
                length, own = length + len(data), crc32_combine(own, part, len(data))
            size, crc = size + length, crc32_combine(crc, own, length)
            if len(segments) > 1:
                self._segments.setdefault(name, []).append((length, f"{own:08x}"))
        file.write(struct.pack("<4sI2Q", b"PK\x07\x08", crc, size, size))
        extra = struct.pack("<2H3Q", 1, 24, size, size, position - self._start)
        rest = struct.pack("<3H2I", 0, 0, 0, 0, _IN_ZIP64_FIELD)
        self._directory.append(
            struct.pack("<4sH", b"PK\x01\x02", _ZIP64) + common(crc, len(extra)) + rest + encoded + extra
        )

    def finish(self) -> None:
        if self._segments:
            self.add_bytes(_SEGMENTS, json.dumps(self._segments).encode())
        offset, count = self._file.tell() - self._start, len(self._directory)
        self._file.write(directory := b"".join(self._directory))
        size = len(directory)
        self._file.write(
            struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, size, offset)
            + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
            + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _IN_ZIP64_FIELD, _IN_ZIP64_FIELD, 0)
        )
