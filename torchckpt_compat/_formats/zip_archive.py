"""The zip layout of a torch file or a DCP item.

`zipfile` reads the directory. The members, which torch and all messages call records, are read by
their position, so that threads can bring them straight into place.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import struct
import zipfile
import zlib
from typing import Any

from .._errors import FailedWriteError
from .._storage.base import Damage, DamageError, File, FileSlice, MemoryFile
from .._storage.local import LocalFile, why_writes_fail
from .._text import cause, show
from .._torch.serialization import why_torch_refuses
from .._transfer.checksum import crc32
from .._transfer.stored import Blob

# The signatures of a member's header, of its entry in the directory, and of the closing parts.
LOCAL, CENTRAL = b"PK\x03\x04", b"PK\x01\x02"
END, END_64, LOCATOR_64 = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and extra field.
# Of an entry: the checksum, the size, the lengths of the three parts after it, and the place.
_ENTRY = struct.Struct("<16xI4xIHHH8xI")
_Listed = tuple[int, int, int, int]  # A record's checksum, size and place, and its entry's place.
_END = struct.Struct("<4s8xII2x")  # The signature, and the directory's length and place.
_LARGEST_SMALL, _USUAL_HEADER = 1 << 20, 512
_CLOSING_SIZE = 98  # Of the three closing parts together.
_ENCRYPTED_OR_PATCHED, _IS_FOLDER = 0x61, 0x10


class MemberBlob(Blob):
    """One member of an archive. `start` is that of its header, which says where its bytes begin."""

    __slots__ = ("compressed_size", "limit")
    compressed_size: int | None
    limit: int  # Where the archive's members end.

    def locate(self) -> tuple[File, int]:
        """Reads its header. A compressed member is unpacked into memory."""
        header = self.file.read(self.start, _HEADER.size).ljust(_HEADER.size)
        signature, name_length, extra_length = _HEADER.unpack(header)
        start = self.start + _HEADER.size + name_length + extra_length
        size = self.size if self.compressed_size is None else self.compressed_size
        if signature != LOCAL or start + size > self.limit:
            raise DamageError(self.damage(f"the header of the record {show(self.name)} is garbled"))
        if self.compressed_size is None:
            return self.file, start
        try:  # Some tools pack a checkpoint again, with compression.
            data = zlib.decompressobj(-15).decompress(self.file.read(start, size), self.size + 1)
        except zlib.error as error:
            raise DamageError(self.damage(f"the record {show(self.name)} is garbled")) from error
        return MemoryFile(self.file.path, data), 0

    def read(self, checked: bool) -> bytes:
        """All of its bytes. With `checked`, they are compared with the checksum first."""
        file, start = self.locate()
        data = file.read(start, self.size)
        if checked:
            self.check(data)
        return data


class ZipArchive:
    """The archive in one range of a file. `key` names a DCP item in the errors."""

    def __init__(self, file: File, start: int, size: int, key: str | None = None) -> None:
        self.file, self.start, self.size, self.key = file, start, size, key
        self._blobs: dict[str, MemberBlob] = {}
        stream: Any = _DirectoryStream(file, start, size)
        try:
            directory = zipfile.ZipFile(stream)
            self.members = _by_name(directory.infolist())
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise DamageError(self._damage(f"cut short or garbled ({cause(error)})")) from error
        self.directory_start = start + directory.start_dir

    def blob(self, name: str) -> MemberBlob:
        """A member's bytes. It is the same object each time, so tensors can share a storage."""
        if name not in self._blobs:
            member = self.members.get(name)
            # Torch would take a member for a folder, and leave its tensor uninitialised.
            if member is None or member.external_attr & _IS_FOLDER:
                problem = "garbled" if member else "missing"
                raise DamageError(self._damage(f"the record {show(name)} is {problem}"))
            start, size = self.start + member.header_offset, member.file_size
            # After `set_crc32_options(False)`, torch writes zeros.
            crc = member.CRC if member.CRC or not size else None
            blob = self._blobs[name] = MemberBlob(self.file, name, start, size, crc)
            blob.key, blob.limit = self.key, self.directory_start
            blob.compressed_size = member.compress_size if member.compress_type else None
        return self._blobs[name]

    def byte_order(self, checked: bool) -> str:
        """That of the tensors, as `sys.byteorder` spells it."""
        has_order = "byteorder" in self.members
        return self.blob("byteorder").read(checked).decode("latin-1") if has_order else "little"

    def digest(self) -> int:
        """A checksum of the checksums of the pickle and of the tensor data."""
        return digest_of(*[m.CRC for name, m in self.members.items() if name.startswith("data")])

    def why_torch_refuses(self) -> list[Damage]:
        """What stops torch's zip reader, which is strict about fields that we have no use for."""
        if "data.pkl" not in self.members:
            return [self._damage("the record data.pkl is missing")]
        why = why_torch_refuses(FileSlice(self.file, self.start, self.size))
        return [self._damage(f"torch cannot open it ({show(why)})")] if why else []

    def _damage(self, problem: str) -> Damage:
        return Damage(self.file.path, self.key, problem)


class SmallRecords:
    """A short cut to the records of an archive as torch writes it, below 4 GiB.

    `zipfile` takes a fifth as long over a small tensor as all of `torch.load` does. This trusts
    nothing but the checksum, and leaves any record that does not match it to `ZipArchive`.
    """

    def __init__(self, file: File, start: int) -> None:
        """The archive must end with the file."""
        self._file, self._start = file, start
        self._entries: dict[bytes, _Listed] = {}
        end = file.read(max(0, file.size - _END.size), _END.size).ljust(_END.size)
        signature, length, offset = _END.unpack(end)
        if signature == END and start + offset + length + _CLOSING_SIZE == file.size:
            with contextlib.suppress(struct.error):
                self._entries = entries_in(file.read(start + offset, length))

    def has_checksum(self, name: str) -> bool:
        return self._entries.get(name.encode(), (0,))[0] != 0

    def read(self, name: str) -> tuple[bytes, int] | None:
        """A record's checked bytes, and where in the file they end."""
        crc, size, offset, _ = self._entries.get(name.encode(), (0, 0, 0, 0))
        if not crc or size > _LARGEST_SMALL:
            return None
        data = self._file.read(self._start + offset, _USUAL_HEADER + size)
        _, name_length, extra_length = _HEADER.unpack_from(data.ljust(_HEADER.size))
        skipped = _HEADER.size + name_length + extra_length
        data = data[skipped : skipped + size]
        return (data, self._start + offset + skipped + size) if crc32(data) == crc else None


def entries_in(directory: bytes) -> dict[bytes, _Listed]:
    """The entries of a directory that torch wrote, by the names of their records."""
    entries, at = {}, 0
    while directory.startswith(CENTRAL, at):
        crc, size, name_length, extra, comment, offset = _ENTRY.unpack_from(directory, at)
        end = at + _ENTRY.size + name_length
        entries[directory[end - name_length : end].partition(b"/")[2]] = crc, size, offset, at
        at = end + extra + comment
    return entries


def require_whole(written: str, name: str) -> None:
    """Refuses a cut file from torch's zip writer, which misses an error in its last write.

    `name` is the path to give in the error.
    """
    descriptor = os.open(written, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        closing = max(0, os.lseek(descriptor, 0, os.SEEK_END) - _CLOSING_SIZE)
        os.lseek(descriptor, closing, os.SEEK_SET)
        # Closing parts that know their own place spare the time of reading the directory.
        if LOCATOR_64 + struct.pack("<4xQI", closing, 1) not in os.read(descriptor, _CLOSING_SIZE):
            file = LocalFile(written, descriptor)
            if LOCAL.startswith(file.read(0, len(LOCAL))):
                ZipArchive(file, 0, file.size)
    except DamageError:
        unknown = OSError(errno.EIO, "The file was not written in full. Is the disk full?")
        reason = why_writes_fail(written) or unknown
        raise FailedWriteError(reason.errno, reason.strerror, name) from None
    finally:
        os.close(descriptor)


def digest_of(*checksums: int) -> int:
    """The checksum of several checksums."""
    return crc32(struct.pack(f"<{len(checksums)}I", *checksums))


def _by_name(members: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Names the members as torch does, without the folder that the first of them is in."""
    # In a cut file, the last directory may be that of an archive that is stored inside it.
    if min([member.header_offset for member in members], default=None) != 0:
        raise ValueError("its list of records is missing")
    found, top = {}, members[0].orig_filename.partition("/")[0]
    for member in members:
        method, is_same_size = member.compress_type, member.compress_size == member.file_size
        is_plain = method == zipfile.ZIP_DEFLATED or (method == zipfile.ZIP_STORED and is_same_size)
        if member.flag_bits & _ENCRYPTED_OR_PATCHED or not is_plain:
            raise ValueError("its list of records is garbled")
        folder, _, name = member.orig_filename.partition("/")
        if folder == top and name and not name.endswith("/"):
            found[name] = member
    return found


class _DirectoryStream:
    """A range of a file for `zipfile`, whose several small reads at the end cost one request."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0
        self._tail_start = max(0, size - _CLOSING_SIZE)
        self._tail = file.read(start + self._tail_start, size - self._tail_start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = 1 << 17) -> bytes:
        at, self._position = self._position, min(self._position + size, self._size)
        if at >= self._tail_start:
            return self._tail[at - self._tail_start : self._position - self._tail_start]
        if size > 1 << 20 and self._file.read(self._start + at, len(CENTRAL)) != CENTRAL:
            return b""  # The directory's size is false, and may be gigabytes.
        return self._file.read(self._start + at, self._position - at)
