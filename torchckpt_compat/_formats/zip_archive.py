"""The zip layout of a torch file or a DCP item, read by position.

`zipfile` cannot say where a member's bytes lie, and takes longer to open one small item than a
whole load of it should. Messages call a member a record, as torch's own do.
"""

from __future__ import annotations

import contextlib
import errno
import struct
import zlib
from typing import NamedTuple

from .._storage.base import File, MemoryFile, Storage
from .._storage.damage import Damage, DamageError, refuse
from .._text import show
from .._transfer.checksum import crc32
from .._transfer.reading import Reading
from .._transfer.stored import Blob

# Each begins with its signature. The fields that a reader has no use for are skipped.
LOCAL, CENTRAL = b"PK\x03\x04", b"PK\x01\x02"
END, END_64, LOCATOR_64 = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
_LOCAL = struct.Struct("<4s22xHH")  # The lengths of the name and of the extra field.
# Flags, method, CRC, two sizes, three lengths, attributes and offset.
_CENTRAL = struct.Struct("<4s4xHH4xIIIHHH4xII")
_END = struct.Struct("<4s6xHII")  # The number of members, the directory's size, its offset.
_END_64 = struct.Struct("<4s28xQQQ")  # The same.
_END_SIZE, _LOCATOR_SIZE, _LONGEST_COMMENT = 22, 20, 0xFFFF
TOO_LARGE = 0xFFFFFFFF  # In a size or an offset, it means that the real one is in a zip64 field.
_STORED, _DEFLATED, _GARBLED = 0, 8, -1
_ENCRYPTED_OR_PATCHED, _IS_FOLDER = 0x61, 0x10


class Member(NamedTuple):
    """An entry of the directory. Positions count from the start of the archive."""

    method: int
    crc: int
    packed_size: int
    size: int
    offset: int
    crc_at: int


class MemberBlob(Blob):
    """One member of an archive. `start` is that of its header, which says where it ends."""

    __slots__ = ("compressed_size", "limit")
    compressed_size: int | None
    limit: int  # Where the archive's members end.

    def locate(self) -> tuple[File, int]:
        header = self.file.read(self.start, _LOCAL.size).ljust(_LOCAL.size)
        signature, name_length, extra_length = _LOCAL.unpack(header)
        start = self.start + _LOCAL.size + name_length + extra_length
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
        file, start = self.locate()
        data = file.read(start, self.size)
        if checked and self.crc is not None and crc32(data) != self.crc:
            refuse([self.wrong_checksum()])
        return data


class ZipArchive:
    def __init__(self, file: File, start: int, size: int, key: str | None = None) -> None:
        """Reads the directory of the archive in that range. `key` is for a DCP item's errors.

        Raises `ValueError` or `struct.error` if the directory is cut short or garbled.
        """
        self.file, self.start, self.size, self.key = file, start, size, key
        count, length, offset = _find_directory(file, start, size)
        self._limit = start + offset
        self._directory = file.read(self._limit, length)
        self.members: dict[str, Member] = {}  # By name, without the archive's own folder.
        self._read_directory(count)

    def blob(self, name: str) -> MemberBlob:
        if name not in self.members:
            raise ValueError(f"the record {name} is missing")
        method, crc, packed, size, offset, _ = self.members[name]
        if method == _GARBLED:
            raise DamageError(
                Damage(self.file.path, self.key, f"the record {show(name)} is garbled")
            )
        # After `set_crc32_options(False)`, torch writes zeros.
        checksum = crc if crc or not size else None
        blob = MemberBlob(self.file, name, self.start + offset, size, checksum)
        blob.key, blob.limit = self.key, self._limit
        blob.compressed_size = None if method == _STORED else packed
        return blob

    def digest(self) -> int:
        """A checksum of the checksums of the pickle and of the tensor data."""
        names = [name for name in self.members if name.startswith("data")]
        return digest_of(*[self.members[name].crc for name in names])

    def check_members(self) -> None:
        with Reading(checked=True) as reading:
            for name in self.members:
                reading.add(self.blob(name))

    def _read_directory(self, count: int) -> None:
        directory, at, folder = self._directory, 0, None
        for _ in range(count):
            fields = _CENTRAL.unpack_from(directory, at)
            signature, flags, method, crc, packed, size = fields[:6]
            name_length, extra, comment, attributes, offset = fields[6:]
            crc_at = self._limit - self.start + at + 16
            at += _CENTRAL.size + name_length
            own_folder, _, name = directory[at - name_length : at].partition(b"/")
            if TOO_LARGE in (size, packed, offset):
                size, packed, offset = _widened(directory[at : at + extra], size, packed, offset)
            at += extra + comment
            is_plain = (method == _STORED and packed == size) or method == _DEFLATED
            if signature != CENTRAL or flags & _ENCRYPTED_OR_PATCHED or not is_plain:
                raise ValueError("its list of records is garbled")
            folder = own_folder if folder is None else folder
            if own_folder == folder and name and not name.endswith(b"/"):  # As torch looks them up.
                # Torch would take the member for a folder, and leave its tensor uninitialised.
                method = _GARBLED if attributes & _IS_FOLDER else method
                member = Member(method, crc, packed, size, offset, crc_at)
                self.members[name.decode("utf-8", "replace")] = member


def require_whole(draft: Storage) -> None:
    """Torch's zip writer misses an error in its last write and in its close, as on a full disk."""
    with contextlib.closing(draft.open()) as file:
        try:
            if LOCAL.startswith(file.read(0, len(LOCAL))):
                _find_directory(file, 0, file.size)
        except (ValueError, struct.error):
            raise OSError(
                errno.EIO, "The file was not written in full. Is the disk full?"
            ) from None


def digest_of(*checksums: int) -> int:
    return crc32(struct.pack(f"<{len(checksums)}I", *checksums))


def _find_directory(file: File, start: int, size: int) -> tuple[int, int, int]:
    """The number of members, and the length and the offset of the directory."""
    for length in (128, _END_SIZE + _LONGEST_COMMENT + _LOCATOR_SIZE):
        tail_start = max(0, size - length)
        tail = file.read(start + tail_start, size - tail_start)
        at = tail.rfind(END, 0, len(tail) - _END_SIZE + len(END))
        if at >= _LOCATOR_SIZE:
            break
    else:
        raise ValueError("its list of records is missing")
    _, count, length, offset = _END.unpack_from(tail, at)
    end = tail_start + at
    if tail.startswith(LOCATOR_64, at - _LOCATOR_SIZE):
        end -= _LOCATOR_SIZE + _END_64.size
        found = file.read(start + max(0, end), _END_64.size)
        signature, count, length, offset = _END_64.unpack(found)
        count = count if signature == END_64 else -1
    # In a cut file, the last directory may be that of an archive that is stored inside it.
    if count < 0 or offset + length != end:
        raise ValueError("its list of records is missing")
    return count, length, offset


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """The zip64 field holds, in order, those of the numbers that did not fit 32 bits."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(TOO_LARGE)}Q", extra, at + 4))
    return [next(wide) if number == TOO_LARGE else number for number in numbers]
