"""Reads stored tensors into live ones, and checks their bytes in the same pass."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._storage.base import Damage, DamageError, File
from .._torch.tensors import Piece, is_ordinary, overflows, span
from . import staging
from .checksum import crc32, joined
from .read_ahead import ENVELOPE, Range, ReadAhead, range_of_box
from .stored import Blob, StoredTensor
from .workers import THREADS_PER_RANK, Workers

Wanted = Sequence[tuple[StoredTensor, Piece]]
Progress = Callable[[int], None]  # Is told of each run of bytes that was read.

TRANSFER_SIZE = 4 << 20  # The most that one thread takes at a time.
_CACHED = 1 << 20  # Bytes are checked in pieces that are still in the processor's cache.
_WORTH_A_THREAD = 128 << 10
_SHORTEST_RUN = 512  # Below this many bytes, skipping a gap is slower than reading it.
_MAX_PENDING = 256  # Blobs whose transfers may be under way.


class Transfer(NamedTuple):
    """One range of a file, and the memory that it goes to."""

    file: File
    start: int
    size: int
    address: int | None  # None if the bytes are only checked.
    owner: Any = None  # Keeps that memory alive.

    def run_through_a_copy(self) -> int | None:
        """As `run`, for memory that something else writes to. It checks the bytes on their way."""
        data = self.file.read(self.start, self.size)
        ctypes.memmove(self.address or 0, data, len(data))
        return crc32(data) if len(data) == self.size else None

    def run(self, checked: bool) -> int | None:
        """Returns the checksum of the bytes, or None if the file ends before them."""
        step = _CACHED if checked and not self.file.is_remote else self.size or 1
        if self.address is None:
            memory = memoryview(bytearray(min(step, self.size)))
        else:
            memory = staging.memory_at(self.address, self.size)
        crc = 0
        for done in range(0, self.size, step):
            at = 0 if self.address is None else done
            part = memory[at : at + min(step, self.size - done)]
            if self.file.read_into(self.start + done, part) != len(part):
                return None
            crc = crc32(part, crc) if checked else 0
        return crc


class _Started(NamedTuple):
    """A transfer that is under way. `result` waits for what its `run` returns."""

    start: int
    size: int
    result: Callable[[], int | None]
    into_template: Transfer | None = None  # Set if its memory is the caller's own.


class _Pass:
    """The transfers of one blob, in the order in which they were started."""

    def __init__(self, blob: Blob, file: File, start: int, checked: bool, is_alone: bool) -> None:
        """`is_alone` says that no other blob is read meanwhile, so threads have to share this."""
        self.blob, self.file, self.checked, self.is_alone = blob, file, checked, is_alone
        self.started: list[_Started] = []
        self.reached = start  # Up to here, the transfers' checksums join without a gap.


class _Buffer:
    """A staging buffer, with the copies that wait for their bytes to arrive in it."""

    def __init__(self) -> None:
        self.memory: Any = None
        self.used = 0
        # Each has its key, its target, its source, and the transfers that fill that source.
        self.copies: list[tuple[str | None, torch.Tensor, torch.Tensor, list[_Started]]] = []


class Reading:
    """One pass over some blobs. Leaving the `with` block waits for it, and raises any damage."""

    def __init__(
        self,
        *,
        checked: bool,
        only_check: bool = False,
        pinned: bool = False,
        examines_casts: bool = True,
        progress: Progress = lambda size: None,
        on_damage: Callable[[Damage], None] | None = None,
    ) -> None:
        """With `only_check`, no tensor is written to. `pinned` is for copies to a GPU."""
        self.checked, self.only_check = checked, only_check
        self.has_failed = False
        self.overflowed: dict[Any, None] = {}  # It stays empty without `examines_casts`.
        self._examines_casts = examines_casts
        self.unchecked = 0  # Blobs that were passed without a checksum.
        self._pinned, self._progress, self._on_damage = pinned, progress, on_damage
        self._workers = Workers()
        self._pending: deque[_Pass] = deque()
        self._remote: list[tuple[Blob, Wanted]] = []  # They wait, so that requests can be joined.
        self._buffers = deque([_Buffer(), _Buffer()])  # One is filled while the other is copied.

    def __enter__(self) -> Reading:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            self._workers.close()

    def add(self, blob: Blob, wanted: Wanted = ()) -> None:
        """Starts to fill each piece from the box at its corner in the stored tensor."""
        file = blob.file
        if file.is_remote and not (file.read_ahead and file.read_ahead.has_plan_for(file)):
            self._remote.append((blob, wanted))
        else:
            self._begin(blob, wanted)

    def fill(self, stored: StoredTensor, piece: Piece) -> None:
        """Fills one piece, and returns once its bytes are in and checked."""
        self._begin(stored.blob, [(stored, piece)], is_alone=True)
        self.wait()

    def bytes_of(self, blob: Blob) -> torch.Tensor:
        """A new tensor that holds the blob's bytes once the reading is done."""
        data = staging.new_bytes(blob.size)
        whole = StoredTensor(blob, torch.uint8, (blob.size,), (1,))
        self.add(blob, [(whole, Piece((0,), data))])
        return data

    def copy(self, key: str | None, target: torch.Tensor, source: torch.Tensor) -> None:
        """The one place where values are cast. It notes a key whose values do not survive that."""
        is_cast = source.dtype != target.dtype
        if is_cast and self._examines_casts and overflows(source, target.dtype):
            self.overflowed[key] = None
        target.copy_(source)

    def wait(self) -> None:
        if self._remote:
            self._read_remote_blobs()
        self._drain_all()
        while self._pending:
            self._finish(self._pending.popleft())

    def report(self, damage: Damage) -> None:
        self.has_failed = True
        if self._on_damage is None:
            raise DamageError(damage)
        self._on_damage(damage)

    def _read_remote_blobs(self) -> None:
        """Plans the requests for all that were added, and reads them in file order."""
        blobs = sorted(self._remote, key=lambda pair: (pair[0].file.path, pair[0].start))
        self._remote = []
        # An earlier pass may have kept what it has downloaded.
        earlier = next(filter(None, (blob.file.read_ahead for blob, _ in blobs)), None)
        with contextlib.closing(earlier or ReadAhead()) as read_ahead:
            ranges = (part for pair in blobs for part in self._ranges(*pair))
            read_ahead.plan(ranges, keep=self.only_check)
            for blob, wanted in blobs:
                try:
                    self._begin(blob, wanted)
                except DamageError as error:
                    self.report(error.damage)

    def _ranges(self, blob: Blob, wanted: Wanted) -> Iterator[Range]:
        """What `_begin` reads of a blob's file. A subclass's blob starts with a header."""
        is_checked = self.checked and blob.crc is not None
        header = 0 if type(blob) is Blob else ENVELOPE
        yield Range(blob.file, blob.start, blob.start + header + blob.size * is_checked)
        for stored, (corner, target) in () if is_checked or self.only_check else _in_order(wanted):
            width = stored.dtype.itemsize
            base, steps = blob.start + stored.offset * width, [n * width for n in stored.strides]
            yield range_of_box(blob.file, base, corner, target.shape, steps)

    def _begin(self, blob: Blob, wanted: Wanted, is_alone: bool = False) -> None:
        """Starts a blob's transfers, from its first byte to its last."""
        checked = self.checked and blob.crc is not None
        self.unchecked += not checked
        file, base = blob.locate()
        if blob.size < _WORTH_A_THREAD and self._read_small_blob(blob, file, base, wanted, checked):
            return
        transfers = _Pass(blob, file, base, checked, is_alone)
        for stored, piece in () if self.only_check else _in_order(wanted):
            self._fill(transfers, base, stored, piece)
        self._check_up_to(transfers, base + blob.size)
        if blob.size < _WORTH_A_THREAD or file.is_remote:  # Its transfers have run already.
            return self._finish(transfers)
        self._pending.append(transfers)
        if len(self._pending) > _MAX_PENDING:
            self._finish(self._pending.popleft())

    def _read_small_blob(
        self, blob: Blob, file: File, base: int, wanted: Wanted, checked: bool
    ) -> bool:
        """Reads a blob that is only checked or is one whole tensor. False for any other."""
        target = None
        if wanted and not self.only_check:
            stored, (_, target) = wanted[0]
            is_whole = len(wanted) == 1 and target.nbytes == blob.size
            if not (is_whole and _has_same_layout(target, stored)):
                return False
        elif not checked:
            return True
        data = file.read(base, blob.size)
        if len(data) != blob.size:
            self.report(blob.damage("the file is cut short"))
        elif checked and crc32(data) != blob.crc:
            self.report(blob.wrong_checksum())
        elif target is not None:
            ctypes.memmove(target.data_ptr(), data, blob.size)
            torch.autograd.graph.increment_version(target)
        self._progress(blob.size)
        return True

    def _fill(self, transfers: _Pass, base: int, stored: StoredTensor, piece: Piece) -> None:
        """Starts to read a piece straight into its memory, or else through the buffers."""
        target, width, strides = piece.tensor, stored.dtype.itemsize, stored.strides
        if not target.numel():
            return
        file, start = transfers.file, base + _first_byte(stored, piece)
        if _has_same_layout(target, stored):
            torch.autograd.graph.increment_version(target)  # As an in-place copy would.
            whole = Transfer(file, start, target.numel() * width, target.data_ptr(), target)
            self._start(transfers, whole, is_into_template=True)
            return
        if not staging.has_address(target):
            values = torch.empty(target.shape, dtype=stored.dtype, device="cpu")
            self._fill(transfers, base, stored, Piece(piece.corner, values))
            self._buffers[0].copies.append((stored.blob.key, target, values, transfers.started))
            self._drain_all()
            return
        for offset, slab in staging.slabs(target, strides, width):
            size = span(slab.shape, strides) * width
            buffer, memory = self._reserve(size, target.is_cuda)
            whole = Transfer(file, start + offset, size, memory.data_ptr(), memory)
            reads_gaps = transfers.checked or file.is_remote
            if (runs := None if reads_gaps else _runs(slab.shape, strides, width)) is None:
                started = self._start(transfers, whole)
            else:
                transfers.started += (started := [_read_runs(whole, runs)])
            source = memory.view(stored.dtype).as_strided(slab.shape, strides)
            buffer.copies.append((stored.blob.key, slab, source, started))

    def _drain_all(self) -> None:
        for buffer in reversed(self._buffers):
            self._drain(buffer)

    def _drain(self, buffer: _Buffer) -> None:
        for key, target, source, transfers in buffer.copies:
            if None not in [transfer.result() for transfer in transfers]:
                self.copy(key, target, source)
        buffer.used, buffer.copies = 0, []

    def _reserve(self, size: int, is_for_gpu: bool) -> tuple[_Buffer, torch.Tensor]:
        if self._buffers[0].used + size > staging.BUFFER_SIZE:
            self._buffers.rotate()
            self._drain(self._buffers[0])
        buffer = self._buffers[0]
        if buffer.memory is None:
            buffer.memory = staging.new_buffer(self._pinned and is_for_gpu)
        start, buffer.used = buffer.used, buffer.used + size + -size % 64
        return buffer, buffer.memory[start : start + size]

    def _start(
        self, transfers: _Pass, whole: Transfer, is_into_template: bool = False
    ) -> list[_Started]:
        """Cuts a transfer into parts, and runs them now or hands them to the threads."""
        file, start, size, address, owner = whole
        step, least = TRANSFER_SIZE, _WORTH_A_THREAD
        if transfers.is_alone:
            step, least = min(step, max(_CACHED, size // THREADS_PER_RANK)), 2 * _CACHED
        started = []
        for done in range(0, size, step):
            at = None if address is None else address + done
            part = Transfer(file, start + done, min(step, size - done), at, owner)
            self._check_up_to(transfers, part.start)
            if part.start == transfers.reached:
                transfers.reached += part.size
            if file.allows_threads and size >= least and not file.is_remote:
                result = self._workers.start(part.run, transfers.checked)
            else:  # A remote file's bytes come from threads of their own.
                result = _known(part.run(transfers.checked))
            started.append(
                _Started(part.start, part.size, result, part if is_into_template else None)
            )
            transfers.started.append(started[-1])
        return started

    def _check_up_to(self, transfers: _Pass, end: int) -> None:
        """Starts on the bytes that nobody wants, because a checksum needs them all."""
        if transfers.checked and (at := transfers.reached) < end:
            self._start(transfers, Transfer(transfers.file, at, end - at, None))

    def _finish(self, transfers: _Pass) -> None:
        """Waits for a blob's transfers, and reports any damage."""
        blob, started = transfers.blob, transfers.started
        total = _checksum(started)
        if self.checked and blob.crc not in (None, total):
            # Another thread or process may have written to the template before it was checked.
            again = [(s, s.into_template and s.into_template.run_through_a_copy) for s in started]
            total = _checksum([s._replace(result=run) if run else s for s, run in again])
        self._progress(min(blob.size, sum(transfer.size for transfer in started)))
        if total is None:
            self.report(blob.damage("the file is cut short"))
        elif self.checked and blob.crc not in (None, total):
            self.report(blob.wrong_checksum())


def _first_byte(stored: StoredTensor, piece: Piece) -> int:
    """Where in its blob the piece starts."""
    steps = [at * stride for at, stride in zip(piece.corner, stored.strides)]
    return (stored.offset + sum(steps)) * stored.dtype.itemsize


def _in_order(wanted: Wanted) -> Wanted:
    return wanted if len(wanted) < 2 else sorted(wanted, key=lambda pair: _first_byte(*pair))


def _read_runs(whole: Transfer, runs: Iterator[tuple[int, int]]) -> _Started:
    """Reads only some runs of a range, each to its own place in the range's memory."""
    memory = staging.memory_at(whole.address or 0, whole.size)
    is_whole = all(
        whole.file.read_into(whole.start + at, memory[at : at + size]) == size for at, size in runs
    )
    return _Started(whole.start, whole.size, _known(0 if is_whole else None))


def _checksum(started: list[_Started]) -> int | None:
    """That of the transfers' bytes together. None if the file ends before them."""
    total, at = 0, 0
    for start, size, result, _ in started:
        if (crc := result()) is None:
            return None
        if start >= at:  # Else it overlaps a transfer that was counted.
            total, at = joined(total, crc, size), start + size
    return total


def _known(crc: int | None) -> Callable[[], int | None]:
    return lambda: crc


def _has_same_layout(target: torch.Tensor, stored: StoredTensor) -> bool:
    """Whether the stored box is one run of bytes that can go straight into the target's memory."""
    if target.dtype != stored.dtype or not target.is_cpu or not is_ordinary(target):
        return False
    if target.is_inference():
        return False
    if target.stride() == stored.strides and target.is_contiguous():
        return True
    axes = sorted(zip(target.stride(), stored.strides, target.shape))
    run = 1
    for live, saved, size in axes:
        if size != 1 and not live == saved == run:
            return False
        run *= size
    return True


def _runs(
    shape: Sequence[int], strides: Sequence[int], width: int
) -> Iterator[tuple[int, int]] | None:
    """The byte ranges that a box covers. None if it has no gaps that are worth skipping."""
    axes = sorted((axis for axis in zip(strides, shape) if axis[1] != 1), reverse=True)
    run = 1
    while axes and axes[-1][0] == run:
        run *= axes.pop()[1]
    if not axes or run * width < _SHORTEST_RUN or axes[-1][0] < run:
        return None
    steps = [range(0, stride * size * width, stride * width) for stride, size in axes]
    return ((sum(offsets), run * width) for offsets in itertools.product(*steps))
