"""Writes tensors to a stream, with checksums that match the stored bytes.

Another thread or process may change a tensor meanwhile. So the checksum and the write both read
one copy of it, which is made a piece at a time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import BinaryIO

import torch

from . import staging
from .checksum import crc32, joined
from .reading import TRANSFER_SIZE
from .workers import Workers

_WORTH_A_THREAD = 1 << 20
_PIECES_AHEAD = 4  # How many copies threads may have ready for the stream.


class Writing:
    """One pass over one stream. Files are written in order, which every file system allows."""

    def __init__(self, stream: BinaryIO, workers: Workers, pinned: bool) -> None:
        """`pinned` is for tensors on a GPU."""
        self._stream, self._workers, self._pinned = stream, workers, pinned
        self._buffer: torch.Tensor | None = None
        self._spare_pieces: list[memoryview] = []
        self.position = 0

    def write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self.position += len(data)

    def flush(self) -> None:
        """`torch.save` asks for it. The stream is flushed when it is closed."""

    def write_tensor(self, tensor: torch.Tensor) -> int:
        """Writes an ordinary tensor's values in row-major order. Returns their checksum."""
        if tensor.is_cpu and tensor.is_contiguous():
            return self._write_memory(staging.memory_of(tensor))
        if self._buffer is None:
            self._buffer = staging.new_buffer(self._pinned)
        total = 0
        for values in staging.through(self._buffer, tensor) if tensor.numel() else ():
            memory = staging.memory_of(values)
            checksum = self._workers.start(crc32, memory, total)
            self.write(memory)
            total = checksum()
        return total

    def _write_memory(self, memory: memoryview) -> int:
        """Writes copies of the memory, which threads make a few pieces ahead."""
        if len(memory) < _WORTH_A_THREAD:
            self.write(data := bytes(memory))
            return crc32(data)
        total, starts = 0, deque(range(0, len(memory), TRANSFER_SIZE))
        ahead: deque[tuple[memoryview, int, Callable[[], int]]] = deque()
        while starts or ahead:
            while starts and len(ahead) < _PIECES_AHEAD:
                source = memory[starts.popleft() :][:TRANSFER_SIZE]
                spare = self._spare_pieces
                piece = spare.pop() if spare else memoryview(bytearray(TRANSFER_SIZE))
                ahead.append((piece, len(source), self._workers.start(_copy, piece, source)))
            piece, size, checksum = ahead.popleft()
            total = joined(total, checksum(), size)
            self.write(piece[:size])
            self._spare_pieces.append(piece)
        return total


def _copy(piece: memoryview, source: memoryview) -> int:
    """Copies to the start of the piece, and returns the checksum of the copy."""
    staging.move(piece, source)
    return crc32(piece[: len(source)])


def host_copy(tensor: torch.Tensor, buffers: list[torch.Tensor], workers: Workers) -> torch.Tensor:
    """A contiguous copy on the CPU, made through two staging buffers.

    Most of the time goes into the first touch of new memory, so threads share that.
    """
    copy = tensor.new_empty(tensor.shape, device="cpu")
    target = staging.memory_of(copy)
    waiting: list[list[Callable[[], None]]] = [[] for _ in buffers]  # The moves out of each.
    for number, (start, slab) in enumerate(staging.slabs(tensor) if tensor.numel() else ()):
        turn = number % len(buffers)
        for wait in waiting[turn]:
            wait()
        (values,) = staging.through(buffers[turn], slab)
        source = staging.memory_of(values)
        waiting[turn] = [
            workers.start(staging.move, target[start + at :], source[at : at + TRANSFER_SIZE])
            for at in range(0, len(source), TRANSFER_SIZE)
        ]
    for wait in (wait for moves in waiting for wait in moves):
        wait()
    return copy
