"""Writes a tensor as a DCP item: the smallest zip that every release of `torch.load` reads."""

from __future__ import annotations

import functools
import struct
import sys
from typing import Any, NamedTuple

from .._torch.serialization import tensor_pickle
from .._transfer.checksum import crc32
from .._transfer.writing import Writing
from .zip_archive import CENTRAL, END, END_64, LOCAL, LOCATOR_64, TOO_LARGE, digest_of

_ALIGNMENT = 64  # Of the tensor's bytes, as in torch's own files.
_DATA = b"archive/data/0"
_CHECKSUM_FOLLOWS = 8  # A flag: the checksum comes after the data, so nothing is written twice.
_DESCRIPTOR, _ZIP_64, _PADDING = b"PK\x07\x08", 1, 0x4246
_DATE = 0x21  # The first day that the format has.


class _Envelope(NamedTuple):
    """The bytes around a tensor's data, cut where its checksum goes."""

    head: bytes
    tail: tuple[bytes, ...]
    pickle_crc: int


def write_tensor(tensor: Any, writing: Writing) -> int:
    """Returns the item's checksum for the record."""
    envelope = _envelope(tensor.dtype, tuple(tensor.shape))
    writing.write(envelope.head)
    crc = writing.write_tensor(tensor)
    writing.write(crc.to_bytes(4, "little").join(envelope.tail))
    return digest_of(envelope.pickle_crc, crc)


@functools.lru_cache(maxsize=4096)
def _envelope(dtype: Any, shape: tuple[int, ...]) -> _Envelope:
    pickled = tensor_pickle(dtype, shape)
    head, directory = _constant_members()
    local, central = _small_member(b"archive/data.pkl", pickled, len(head))
    head, directory = head + local, directory + central

    size, offset = dtype.itemsize * functools.reduce(int.__mul__, shape, 1), len(head)
    is_large = size + offset + (1 << 16) >= TOO_LARGE
    wide = struct.pack("<HHQQ", _ZIP_64, 16, size, size) if is_large else b""
    narrow = TOO_LARGE if is_large else size
    padding = -(offset + 30 + len(_DATA) + len(wide) + 4) % _ALIGNMENT
    extra = wide + struct.pack("<HH", _PADDING, padding) + bytes(padding)
    before, after = _fields(_DATA, _CHECKSUM_FOLLOWS, narrow, is_large)
    head += LOCAL + before + bytes(4) + after + struct.pack("<H", len(extra)) + _DATA + extra

    sizes = struct.pack("<QQ" if is_large else "<II", size, size)
    start = len(head) + size + len(_DESCRIPTOR) + 4 + len(sizes)
    directory += CENTRAL + before[:2] + before
    rest = after + struct.pack("<H10xI", len(wide), offset) + _DATA + wide
    end = _ending(len(directory) + 4 + len(rest), start, is_large)
    return _Envelope(head, (_DESCRIPTOR, sizes + directory, rest + end), crc32(pickled))


@functools.cache
def _constant_members() -> tuple[bytes, bytes]:
    first = _small_member(b"archive/version", b"3\n", 0)
    second = _small_member(b"archive/byteorder", sys.byteorder.encode(), len(first[0]))
    return first[0] + second[0], first[1] + second[1]


def _small_member(name: bytes, data: bytes, offset: int) -> tuple[bytes, bytes]:
    """The member with its header, and its entry in the directory."""
    before, after = _fields(name, 0, len(data), is_large=False)
    fields = before + crc32(data).to_bytes(4, "little") + after
    entry = CENTRAL + before[:2] + fields + struct.pack("<12xI", offset) + name
    return LOCAL + fields + bytes(2) + name + data, entry


def _fields(name: bytes, flags: int, size: int, is_large: bool) -> tuple[bytes, bytes]:
    """What a member's header and its directory entry share, before and after the checksum."""
    version = 45 if is_large else 20
    before = struct.pack("<HHHHH", version, flags, 0, 0, _DATE)
    return before, struct.pack("<IIH", size, size, len(name))


def _ending(length: int, start: int, is_large: bool) -> bytes:
    """`length` and `start` are the directory's, which lists four members."""
    end = END + struct.pack("<4xHHII2x", 4, 4, length, TOO_LARGE if is_large else start)
    if not is_large:
        return end
    wide = END_64 + struct.pack("<QHH8xQQQQ", 44, 45, 45, 4, 4, length, start)
    return wide + LOCATOR_64 + struct.pack("<4xQI", start + length, 1) + end
