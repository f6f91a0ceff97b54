"""Brings out the write errors that torch's zip writer misses or hides."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from collections.abc import Iterator

from . import atomic

_ZIP_END = struct.Struct("<4s4xQ4x4s8xII2x")  # The zip64 locator, then the end record.
_ZIP64_RECORD, _END_RECORD = 56, 22  # Bytes.


@contextlib.contextmanager
def plain_os_errors() -> Iterator[None]:
    """On a full disk, torch's zip writer buries the `OSError` under one about file positions."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


@contextlib.contextmanager
def checking(draft: str) -> Iterator[None]:
    """Goes around a `torch.save` to a path, which misses errors in its last write and its close."""
    with open(draft, "ab") as file:
        yield
        atomic.flush(file.fileno())  # Open all along, it is told of every failed write.
    if _is_cut_zip(draft):
        raise OSError(errno.EIO, "The file was not written in full. Is the disk full?")


def _is_cut_zip(path: str) -> bool:
    """The closing records must point to where they stand, unlike those of a zip inside a tensor.

    `zipfile` would read every entry to tell, which costs a sixth of a save.
    """
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            return False
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _ZIP_END.size))
        tail = file.read().rjust(_ZIP_END.size)
    locator, zip64_at, end, length, start = _ZIP_END.unpack(tail)
    if end != b"PK\x05\x06":
        return True
    if locator == b"PK\x06\x07":
        return zip64_at + _ZIP64_RECORD + _ZIP_END.size != size
    return start + length + _END_RECORD != size
