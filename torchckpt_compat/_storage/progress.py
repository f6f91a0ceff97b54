"""Lets the command line watch the bytes that are written, however deep in a save that happens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_listeners: list[Callable[[int], None]] = []


@contextlib.contextmanager
def watching_writes(listener: Callable[[int], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def watched(file: Any) -> Any:
    return _Watched(file) if _listeners else file


class _Watched:
    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush

    def write(self, data: Any) -> int:
        self._file.write(data)
        for listener in _listeners:
            listener(len(data))
        return len(data)
