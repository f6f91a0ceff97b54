"""Writes tensors to a stream, while other threads compute their checksums."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

from .._torch.tensors import contiguous_strides
from . import staging
from .checksum import crc32, joined
from .reading import TRANSFER_SIZE
from .workers import Workers

_WORTH_A_THREAD = 1 << 20


class Writing:
    """One pass over one stream. Files are written in order, which every file system allows."""

    def __init__(self, stream: BinaryIO, workers: Workers, pinned: bool) -> None:
        self._stream, self._workers, self._pinned = stream, workers, pinned
        self._buffer: Any = None
        self.position = 0

    def write(self, data: Any) -> None:
        self._stream.write(data)
        self.position += len(data)

    def write_tensor(self, tensor: Any) -> int:
        """Writes an ordinary tensor's values in row-major order. Returns their checksum."""
        total = 0
        for run in self._runs(tensor):
            if len(run) < _WORTH_A_THREAD:
                total = crc32(run, total)
                self.write(run)
                continue
            parts = [run[at : at + TRANSFER_SIZE] for at in range(0, len(run), TRANSFER_SIZE)]
            checksums = [self._workers.start(crc32, part) for part in parts]
            for part, checksum in zip(parts, checksums):
                self.write(part)
                total = joined(total, checksum(), len(part))
        return total

    def _runs(self, tensor: Any) -> Iterator[memoryview]:
        """Each run is valid until the next is asked for."""
        if tensor.is_cpu and tensor.is_contiguous():
            yield staging.memory_of(tensor)
        elif tensor.numel():
            if self._buffer is None:
                self._buffer = staging.new_buffer(self._pinned)
            for values in staging.through(self._buffer, tensor):
                yield staging.memory_of(values)


def host_copy(tensor: Any, buffers: list[Any], workers: Workers) -> Any:
    """A contiguous copy on the CPU, made through two staging buffers.

    Most of the time goes into the first touch of new memory, so threads share that.
    """
    copy = tensor.new_empty(tensor.shape, device="cpu")
    target = staging.memory_of(copy)
    waiting: list[list[Any]] = [[] for _ in buffers]
    slabs = staging.slabs(tensor, contiguous_strides(tensor.shape), tensor.element_size())
    for number, (start, slab) in enumerate(slabs if tensor.numel() else ()):
        own = number % len(buffers)
        for wait in waiting[own]:
            wait()
        (values,) = staging.through(buffers[own], slab)
        source = staging.memory_of(values)
        waiting[own] = [
            workers.start(staging.move, target[start + at :], source[at : at + TRANSFER_SIZE])
            for at in range(0, len(source), TRANSFER_SIZE)
        ]
    for wait in (wait for own in waiting for wait in own):
        wait()
    return copy
