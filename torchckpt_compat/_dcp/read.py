"""Reads the tensors of a DCP load into the places that its planner names. Torch reads the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

import torch

from .._engine.attach import is_acting
from .._engine.call import acted, resume_collector, stepped_aside
from .._errors import CheckpointError, DamagedCheckpointError
from .._formats.items import CutShardError, Need, Shards
from .._formats.record import Checksums
from .._plan.messages import PARTLY
from .._storage.base import DamageError, FileSlice, MemoryFile, Storage, StreamFile, read_fully
from .._storage.local import LocalStorage
from .._text import count, listing
from .._torch.tensors import Piece, overlapping
from .._transfer.checksum import crc32
from .._transfer.reading import Reading
from .._transfer.staging import can_transfer, has_address, report_transfers
from .._transfer.stored import Blob, StoredTensor
from . import recognise
from .planned_load import COMMITTED_KEYS

if TYPE_CHECKING:
    from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner, ReadItem
    from torch.distributed.checkpoint.filesystem import _StorageInfo as Place

# The collector stays paused through a read of up to this many bytes, which is soon over and can
# leave little garbage. The plan is then freed without the collector ever having looked at it.
SHORT_READ = 128 << 20
_WORTH_WATCHING = 1 << 20  # A smaller item is checked in a copy, before torch reads it.
_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor", "load_bytes")


def read_items(
    reader: FileSystemReader,
    plan: LoadPlan,
    planner: LoadPlanner,
    torchs_read: Callable[..., torch.futures.Future],
    checksums: Checksums | None,
    require_same_save: Callable[[str], None],
) -> torch.futures.Future:
    """Carries out one rank's plan. With `checksums`, even if empty, it checks what is read.

    `require_same_save` raises, with the given consequence, if another save has replaced the folder.
    """
    folder = recognise.folder_of(reader)
    is_direct = is_acting("direct_read") and _can_read_directly(reader, folder)

    def read(torchs_read: Callable[..., torch.futures.Future]) -> torch.futures.Future:
        if folder is None or not is_direct:
            return torchs_read(plan, planner)
        return _DirectRead(folder, reader, plan, planner, torchs_read, checksums).run()

    if checksums is None:
        return read(torchs_read)
    can_seek = is_direct or isinstance(folder, LocalStorage)
    checker = _Checker(reader, plan, checksums, require_same_save, can_seek)
    with checker.checking():
        return read(functools.partial(checker.read, torchs_read))


def _can_read_directly(reader: FileSystemReader, folder: Storage | None) -> bool:
    """Logs the reason if torch has to read everything."""
    if recognise.overrides(reader, "_slice_file"):
        reason = "the reader overrides _slice_file"
    elif recognise.cache_of(reader) is not None:
        reason = "the reader goes through a cache"
    elif folder is None:
        reason = f"the reader: {recognise.UNKNOWN_STORAGE}"
    else:
        return True
    resume_collector()
    stepped_aside("direct_read", reason)
    return False


class _DirectRead:
    """One rank's reads.

    Where nothing can observe the order, many tensors are filled at once, in the order of the
    shards. The other requests follow one at a time, in the order that torch's reader has.
    """

    def __init__(
        self,
        folder: Storage,
        reader: FileSystemReader,
        plan: LoadPlan,
        planner: LoadPlanner,
        torchs_read: Callable[..., torch.futures.Future],
        checksums: Checksums | None,
    ) -> None:
        self._reader, self._plan, self._planner = reader, plan, planner
        self._torchs_read, self._is_local = torchs_read, isinstance(folder, LocalStorage)
        self._shards = Shards(folder, reader.storage_data, checksums or {})
        self._reading = Reading(
            checked=checksums is not None, pinned=is_acting("cuda_transfer"), examines_casts=False
        )
        self._described = getattr(getattr(planner, "metadata", None), "state_dict_metadata", {})
        self._filled: Counter[str] = Counter()  # Tensors, by the type of their device.
        self._left_to_torch: list[str] = []  # The keys of tensors.

    def run(self) -> torch.futures.Future:
        """Carries out the plan, and returns the future that torch's reader would."""
        requests = self._plan.items
        places = [self._shards.places[request.storage_index] for request in requests]
        if sum(place.length for place in places) > SHORT_READ:
            resume_collector()
        targets = self._order_independent_targets()
        free = sorted(targets, key=lambda n: (places[n].relative_path, places[n].offset))
        items = [list(numbers) for _, numbers in itertools.groupby(free, lambda n: id(places[n]))]
        # Torch reads shard by shard, in the order in which the whole plan first names them.
        turn = {name: n for n, name in enumerate(dict.fromkeys(p.relative_path for p in places))}

        def in_turn(numbers: list[int]) -> list[ReadItem]:
            ordered = sorted(numbers, key=lambda n: (turn[places[n].relative_path], n))
            return [requests[n] for n in ordered]

        rest = [number for number in range(len(requests)) if number not in targets]
        with contextlib.closing(self._shards), self._reading:
            if not self._is_local:
                groups = [[requests[n] for n in item] for item in items]
                self._shards.read_ahead(map(self._need, groups + [[r] for r in in_turn(rest)]))
            unusual = []
            for item in items:
                if not self._start(places[item[0]], [(requests[n], targets[n]) for n in item]):
                    unusual += item
            self._reading.wait()
            ordered = in_turn(rest + unusual)
            if unusual:
                self._shards.read_ahead(self._need([request]) for request in ordered)
            done = self._read_in_order(ordered)
        report_transfers("direct_read", self._filled, "read {} straight into place")
        if self._left_to_torch:
            stepped_aside("direct_read", f"{listing(self._left_to_torch)} is no plain tensor")
        return done

    def _order_independent_targets(self) -> dict[int, torch.Tensor]:
        """The destinations that can be filled in any order, by the number of their request.

        A planner's own hooks may depend on the order, and so do tensors that may share memory.
        """
        if recognise.has_own_hooks(self._planner, *_HOOKS):
            return {}
        requests, resolve = self._plan.items, type(self._planner).resolve_tensor
        keys = [request.dest_index.fqn for request in requests]
        targets = [resolve(self._planner, r) if r.type.name == "TENSOR" else None for r in requests]
        bound = {*vars(self._planner).get(COMMITTED_KEYS, ()), *overlapping(zip(keys, targets))}
        return {
            number: target
            for number, (request, target) in enumerate(zip(requests, targets))
            if keys[number] not in bound and _can_fill(target, request) and has_address(target)
        }

    def _start(self, place: Place, pairs: list[tuple[ReadItem, torch.Tensor]]) -> bool:
        """Starts on all the requests for one item, or on none. Each comes with its target."""
        stored, wanted = self._stored(pairs[0][0], place), []
        for request, target in pairs:
            if stored is None or not _fits(request, stored):
                return False
            wanted.append((stored, Piece(request.storage_offsets, target.detach())))
        self._reading.add(wanted[0][0].blob, wanted)
        self._filled["cuda" if target.is_cuda else "other"] += len(wanted)
        return True

    def _read_in_order(self, requests: list[ReadItem]) -> torch.futures.Future:
        """The planner sees the same calls, in the same order, as from torch's reader."""
        for_torch: list[ReadItem] = []
        for request in requests:
            stored = self._stored(request, self._shards.places[request.storage_index])
            if stored is not None and _fits(request, stored):
                if for_torch:
                    self._hand_to_torch(for_torch)
                    for_torch = []
                self._read_and_commit(request, stored)
            elif self._is_local:
                for_torch.append(request)
            else:  # Its bytes are at hand now.
                self._hand_to_torch([request])
        return self._hand_to_torch(for_torch)

    def _read_and_commit(self, request: ReadItem, stored: StoredTensor) -> None:
        """A destination that is no ordinary tensor is given a new tensor to copy from."""
        target = self._planner.resolve_tensor(request).detach()
        if _can_fill(target, request):
            self._reading.fill(stored, Piece(request.storage_offsets, target))
            self._filled["cuda" if target.is_cuda else "other"] += 1
        else:
            values = torch.empty(request.lengths, dtype=stored.dtype, device="cpu")
            if target.size() != values.size():  # With the class and the words of torch's error.
                sizes = f"{target.size()} vs {values.size()}"
                raise AssertionError(f"req {request.storage_index} mismatch sizes {sizes}")
            self._reading.fill(stored, Piece(request.storage_offsets, values))
            target.copy_(values)
        self._planner.commit_tensor(request, target)

    def _hand_to_torch(self, requests: list[ReadItem]) -> torch.futures.Future:
        """From 2.3, torch's reader takes a remote item's bytes from what was read ahead."""
        self._left_to_torch += [r.dest_index.fqn for r in requests if r.type.name == "TENSOR"]
        files, swaps = getattr(self._reader, "fs", None), {}
        if requests and not self._is_local and hasattr(files, "create_stream"):
            index = requests[0].storage_index
            with contextlib.suppress(DamageError):  # Torch has its own error for a missing shard.
                file = self._shards.file(index, self._shards.places[index])
                stream = FileSlice(file, 0, file.size)
                swaps["fs"] = recognise.Intercepted(files, create_stream=lambda *how: stream)
        with recognise.swapped(self._reader, **swaps):
            return self._torchs_read(dataclasses.replace(self._plan, items=requests), self._planner)

    def _need(self, requests: list[ReadItem]) -> Need:
        """What the requests for one item read of it. A check reads all."""
        place, form = self._shards.places[requests[0].storage_index], self._form(requests[0])
        if self._reading.checked or form is None or getattr(place, "transform_descriptors", None):
            return Need(place)
        boxes = [(tuple(request.storage_offsets), tuple(request.lengths)) for request in requests]
        return Need(place, boxes, form[1], form[0].itemsize)

    def _form(self, request: ReadItem) -> tuple[torch.dtype, tuple[int, ...]] | None:
        """The dtype and shape that the metadata gives for the request's item, if it is a tensor."""
        index = request.storage_index
        described = self._described.get(index.fqn) if request.type.name == "TENSOR" else None
        chunks, number = getattr(described, "chunks", ()), index.index or 0
        if described is None or number >= len(chunks):
            return None
        return described.properties.dtype, tuple(chunks[number].sizes)

    def _stored(self, request: ReadItem, place: Place) -> StoredTensor | None:
        """The request's item, if it holds a tensor in the form that the metadata predicts."""
        if (form := self._form(request)) is None or not self._shards.is_inside(place):
            return None
        try:
            return self._shards.tensor(request.storage_index, place, *form, self._reading)
        except CheckpointError as error:
            if self._reading.has_failed or isinstance(error, CutShardError):
                raise
            # Torch may know a form that we do not, and callers may catch its own error for a
            # missing file. With checks on, the item is examined again on its way to torch.
            return None


class _WatchedItem(StreamFile):
    """An item behind torch's own stream. It notes the checksum of each run that torch reads."""

    stream: Any

    def __init__(self, path: str, stream: IO[bytes], size: int) -> None:
        super().__init__(path, stream, size)
        self._checksums: dict[tuple[int, int], int] = {}  # By the start and the size of the run.

    def read_into(self, start: int, buffer: memoryview) -> int:
        self.stream.seek(start)
        done = 0
        while done < len(buffer) and (size := self.stream.readinto(buffer[done:])):
            done += size
        self._checksums[start, done] = crc32(buffer[:done])
        return done

    def check(self, records: list[Blob]) -> None:
        """Reads a record again only if torch did not read it in one run, or it looks damaged."""
        with Reading(checked=True) as reading:
            for record in records:
                if self._checksums.get((record.locate()[1], record.size)) != record.crc:
                    reading.add(record)


class _Checker:
    """Checks each item that torch's reader reads, in the same pass.

    A pickle is checked before torch unpickles it, and a tensor's bytes before the planner is asked
    for their destination.
    """

    def __init__(
        self,
        reader: FileSystemReader,
        plan: LoadPlan,
        checksums: Checksums,
        require_same_save: Callable[[str], None],
        can_seek: bool,
    ) -> None:
        """`can_seek` says that jumps within a shard cost no requests."""
        self._can_seek = can_seek
        self._check_last_item: Callable[[], None] = lambda: None
        self._reader, self._requests = reader, plan.items
        self._shards = Shards(None, reader.storage_data, checksums)
        self._require_same_save = require_same_save
        self._has_checksums = any(checksums.values())
        self._explain_last_item: Callable[[], DamageError | None] = lambda: None

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Goes around the read. It blames an error on another save or on damage, if either fits."""
        # All ranks have read `.metadata` by now. So if none sees it replaced, they read one save.
        self._require_same_save("Nothing was read.")
        hook = recognise.Hook(self._slice_file, self._reader._slice_file)
        try:
            with recognise.swapped(self._reader, _slice_file=hook):
                yield
            if not self._has_checksums:
                self._require_same_save(PARTLY)
        except Exception as error:
            is_damage = isinstance(error, DamagedCheckpointError)
            damage = error if is_damage else self._explain_last_item()
            if damage is not None or isinstance(error, FileNotFoundError):
                self._require_same_save(PARTLY)
            if damage is None:
                raise
            raise DamagedCheckpointError(f"{damage} {PARTLY}") from error
        acted("checked_load", f"checked {count(len(self._requests), 'item')}")

    def read(
        self, torchs_read: Callable[..., torch.futures.Future], plan: LoadPlan, planner: LoadPlanner
    ) -> torch.futures.Future:
        """Runs torch's reader, inside `checking`."""

        def resolve_tensor(request: ReadItem) -> torch.Tensor:
            self._check_last_item()
            return planner.resolve_tensor(request)

        return torchs_read(plan, recognise.Intercepted(planner, resolve_tensor=resolve_tensor))

    @functools.cached_property
    def _by_place(self) -> dict[int, Any]:
        places = self._reader.storage_data
        return {id(places.get(request.storage_index)): request for request in self._requests}

    def _slice_file(self, torchs: Callable[..., IO[bytes]], file: IO[bytes], place: Place) -> Any:
        """Reads the item's bytes once, for the check and for torch."""
        self._explain_last_item = self._check_last_item = lambda: None
        stream: Any = torchs(file, place)
        if (request := self._by_place.get(id(place))) is None:
            return stream

        def decode(*how: Any) -> IO[bytes]:
            return self._reader.transforms.transform_load_stream(request, *how)

        path = f"{self._reader.path}/{place.relative_path}"
        if self._can_watch(request, place, stream):
            watched = _WatchedItem(path, stream, place.length)
            item = self._shards.read_item(request.storage_index, place, watched)
            storages = item.check_records(decode, but_storages=True)
            self._check_last_item = lambda: watched.check(storages)
            stream = FileSlice(watched, 0, place.length)
        else:
            data = read_fully(stream, place.length)
            item = self._shards.read_item(request.storage_index, place, MemoryFile(path, data))
            item.check_records(decode)
            stream = io.BytesIO(data)
        self._explain_last_item = lambda: item.find_damage(decode)
        return stream

    def _can_watch(self, request: ReadItem, place: Place, stream: IO[bytes]) -> bool:
        """Whether it is a large tensor that is all there, and that torch reads as it is stored."""
        is_plain = request.type.name == "TENSOR" and not getattr(place, "transform_descriptors", ())
        if not (is_plain and self._can_seek and place.length >= _WORTH_WATCHING):
            return False
        if not (hasattr(stream, "readinto") and stream.seekable()):
            return False
        start = stream.tell()
        stream.seek(place.length - 1)
        is_whole = bool(stream.read(1))
        stream.seek(start)
        return is_whole and not start


def _can_fill(target: torch.Tensor | None, request: ReadItem) -> bool:
    """Whether the request is a plain copy into an ordinary tensor."""
    return target is not None and can_transfer(target) and target.shape == request.lengths


def _fits(request: ReadItem, stored: StoredTensor) -> bool:
    """Whether the request's box lies inside the stored tensor."""
    corner, sizes = request.storage_offsets, request.lengths
    if sizes == stored.shape and not any(corner):
        return True
    if not len(corner) == len(sizes) == len(stored.shape):
        return False
    return all(0 <= at <= whole - n for at, n, whole in zip(corner, sizes, stored.shape))
