"""Keeps the checksums of a `torch.save` true while other threads or processes change its tensors.

Torch's zip writer reads memory once for the checksum and once for the write. So it is handed a
copy of each storage that may change. One that is too large to copy gets its checksum from the
bytes that were written, which is possible because a zip file has the checksum after the data.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from collections.abc import Callable, Iterator
from types import BuiltinMethodType
from typing import IO, Any

import torch

from .._errors import FailedWriteError, is_failed_write
from .._storage.local import LocalFile
from .._torch.serialization import saves_as_usual
from .._transfer.checksum import crc32
from .._transfer.reading import Transfer
from .._transfer.staging import memory_at, move
from .zip_archive import CENTRAL, ZipArchive, entries_in

_LARGEST_COPY = 128 << 20
_PIECE = 1 << 20
_CRC_IN_ENTRY, _CRC_AFTER_DATA = 16, 4


def open_zip_on_stream(open_zip: Callable[[Any], Any], stream: Any) -> Any:
    """Torch's zip writer, guarded if `stream` is a stream that has no guard yet."""
    is_path = isinstance(stream, (str, os.PathLike))
    if is_path or type(stream) is SteadyStream or not callable(getattr(stream, "write", None)):
        return open_zip(stream)
    return _guarded_zip(open_zip, SteadyStream(stream))


@contextlib.contextmanager
def _guarded_zip(open_zip: Callable[[Any], Any], stream: SteadyStream) -> Iterator[SteadyWriter]:
    try:
        with open_zip(stream) as writer:
            yield SteadyWriter(writer, stream)
            stream.is_closing = True
    except RuntimeError as error:
        if is_failed_write(error) and isinstance(reason := error.__context__, OSError):
            raise FailedWriteError(*reason.args) from reason
        raise


class SteadyWriter:
    """Stands for torch's zip writer. `stream` is what that writes to, unless it has a path."""

    def __init__(self, torchs: Any, stream: SteadyStream | None = None) -> None:
        self._torchs, self._stream = torchs, stream
        self._has_threads = threading.active_count() > 1
        self._copy: torch.UntypedStorage | None = None
        self._uncopied: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchs, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        """Hands torch a copy of memory that may change, or notes that its checksum may be wrong."""
        # Torch 2.1 gives only an address, which does not show whether the memory is shared.
        is_shared = type(data) is torch.UntypedStorage and data.is_shared()
        may_change = self._has_threads or is_shared or type(data) is int
        live = live_memory(data, size) if may_change and saves_as_usual() else None
        if live is not None and size <= _LARGEST_COPY:
            if self._copy is None or self._copy.nbytes() < size:
                self._copy = torch.UntypedStorage(size)
            move(memory_at(self._copy.data_ptr(), size), live)
            data = self._copy.data_ptr() if type(data) is int else self._copy
        elif live is not None and self._stream is not None:
            self._stream.expect(name, size)
        elif live is not None:
            self._uncopied.append(name)
        self._torchs.write_record(name, data, size)

    def mend(self, path: str) -> None:
        """Corrects the checksums of the records that were not copied, in the finished file."""
        if not (self._uncopied and os.path.isfile(path)):
            return
        with contextlib.closing(LocalFile(path)) as file:
            archive, checksums, ends = ZipArchive(file, 0, file.size), {}, {}
            for blob in map(archive.blob, self._uncopied):
                start = blob.locate()[1]
                crc = Transfer(file, start, blob.size, None).run(checked=True)
                if crc not in (None, blob.crc):
                    checksums[blob.name], ends[blob.name] = crc, start + blob.size
            directory = file.read(archive.directory_start, file.size)
        if checksums:
            with open(path, "r+b") as stream:
                for name, crc in checksums.items():
                    stream.seek(ends[name] + _CRC_AFTER_DATA)
                    stream.write(struct.pack("<I", crc))
                stream.seek(archive.directory_start)
                stream.write(_with_checksums(directory, checksums))


class SteadyStream:
    """Stands for the caller's stream, and corrects checksums on their way to it.

    Torch's zip writer makes one write of a record's data, one of the part after it that holds the
    checksum, and one of the whole directory.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._name, self._size = "", -1  # Of the record whose data is yet to come.
        self._crc: int | None = None  # Of the data that was just written.
        self._corrected: dict[str, int] = {}
        self.is_closing = False  # Set once all records are written.
        # Python code would let a signal handler raise inside torch's writer, which then reports an
        # error of its own. So a built-in `write` is called directly, until `expect`.
        if isinstance(stream.write, BuiltinMethodType):
            vars(self)["write"] = stream.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def expect(self, name: str, size: int) -> None:
        """Notes that the next record is too large to copy, so its checksum may need correcting."""
        self._name, self._size = name, size
        vars(self).pop("write", None)

    def write(self, data: memoryview) -> Any:
        """Computes the expected record's checksum, and puts it after it and in the directory."""
        if len(data) == self._size:
            self._size, self._crc = -1, 0
            for done in range(0, len(data), _PIECE):
                self._stream.write(piece := bytes(data[done : done + _PIECE]))
                self._crc = crc32(piece, self._crc)
            return len(data)
        if self._crc is not None:
            mended = bytearray(data)
            struct.pack_into("<I", mended, _CRC_AFTER_DATA, self._crc)
            self._corrected[self._name], self._crc, data = self._crc, None, memoryview(mended)
        elif self.is_closing and self._corrected and bytes(data[: len(CENTRAL)]) == CENTRAL:
            data = memoryview(_with_checksums(bytes(data), self._corrected))
        return self._stream.write(data)


def live_memory(data: Any, size: int) -> memoryview | None:
    """The memory of a record that is given as a storage, or up to 2.1 as its address."""
    is_storage = type(data) is torch.UntypedStorage and size <= data.nbytes()
    address = data.data_ptr() if is_storage else data
    return memory_at(address, size) if type(address) is int and address and size else None


def _with_checksums(directory: bytes, checksums: dict[str, int]) -> bytearray:
    """A zip directory in which the named records have these checksums."""
    mended, entries = bytearray(directory), entries_in(directory)
    for name, crc in checksums.items():
        struct.pack_into("<I", mended, entries[name.encode()][-1] + _CRC_IN_ENTRY, crc)
    return mended
