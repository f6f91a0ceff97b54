"""A range of a file, read as a file of its own."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

_PIECE = 4 << 20
_THREADS = 4


def open_file(path: str | os.PathLike[str]) -> BinaryIO:
    """The buffer is small, so that reading a header reads little of the data behind it."""
    return open(path, "rb", buffering=512)


class Window(io.RawIOBase):
    def __init__(self, file: Callable[[], BinaryIO], start: int, size: int) -> None:
        """`file` is asked at each read, so its owner may close and reopen it in between."""
        self.file, self.start, self.size = file, start, size
        self._position = 0

    @classmethod
    def whole(cls, file: BinaryIO) -> Window:
        return cls(lambda: file, 0, os.fstat(file.fileno()).st_size)

    def part(self, start: int, size: int) -> Window:
        return Window(self.file, self.start + start, max(0, min(size, self.size - start)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.size - self._position)
        data = self._placed().read(left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        file = self._placed()
        is_large = len(view) >= 2 * _PIECE and hasattr(os, "preadv") and hasattr(file, "raw")
        size = _read_in_parallel(file, view) if is_large else file.readinto(view)
        self._position += size
        return size

    def _placed(self) -> Any:
        file = self.file()
        file.seek(self.start + min(self._position, self.size))
        return file


def _read_in_parallel(file: BinaryIO, view: memoryview) -> int:
    """One thread cannot saturate memory, let alone a network file system."""
    descriptor, start = file.fileno(), file.tell()

    def read(offset: int) -> int:
        piece, done = view[offset : offset + _PIECE], 0
        while done < len(piece):
            size = os.preadv(descriptor, [piece[done:]], start + offset + done)
            if not size:
                break
            done += size
        return done

    offsets = range(0, len(view), _PIECE)
    try:
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            return sum(pool.map(read, offsets))
    except RuntimeError:  # No thread can start while Python shuts down.
        return sum(map(read, offsets))
