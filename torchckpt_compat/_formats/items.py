"""Reads and writes the items of a DCP folder. Each is a range of a shard, and a torch file."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import pickle
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import torch

from .._errors import CheckpointError
from .._pickling.unpicklers import InertUnpickler
from .._storage.base import (
    LFS_POINTER,
    Damage,
    DamageError,
    File,
    MemoryFile,
    Storage,
    is_lfs_pointer,
    refuse,
)
from .._storage.paths import stays_inside
from .._storage.url import UrlStorage
from .._text import cause, show
from .._torch.serialization import can_pickle, tensor_pickle
from .._torch.tensors import Box, contiguous_strides, is_quantized, span
from .._transfer.checksum import crc32
from .._transfer.read_ahead import BATCH_SIZE, ENVELOPE, Range, ReadAhead, range_of_box
from .._transfer.reading import Reading
from .._transfer.stored import Blob, StoredTensor
from .._transfer.workers import ask_each
from .._transfer.writing import Writing
from .record import Checksums
from .zip_archive import CENTRAL, END, END_64, LOCAL, LOCATOR_64, ZipArchive, digest_of, entries_in

if TYPE_CHECKING:
    from torch.distributed.checkpoint.filesystem import _StorageInfo as Place
    from torch.distributed.checkpoint.metadata import MetadataIndex as Index

# Undoes stream transforms such as compression. It gets their names and the stored stream.
Decoder = Callable[[Sequence[str], IO[bytes]], IO[bytes]]
_Shape = tuple[int, ...]

_MAX_OPEN = 32
_READ_AT_ONCE = 32 << 10  # A smaller item takes one read, and is parsed in memory.
_DIRECTORY_SIZES = range(129, ENVELOPE)  # Of an item's zip directory, in bytes.
_FROM_CRC_TO_NAME = 30  # In an entry of a zip's directory.
_PICKLED_INTEGERS = re.compile(rb"(?:K.|M..|J....)+", re.DOTALL)

_ALIGNMENT = 64  # Of the tensor's bytes, as in torch's own files.
_DATA = b"archive/data/0"
_CHECKSUM_FOLLOWS = 8  # A flag: the checksum comes after the data, so nothing is written twice.
_DESCRIPTOR, _ZIP_64, _PADDING = b"PK\x07\x08", 1, 0x4246
_DATE = 0x21  # The first day that the format has.
_TOO_LARGE = 0xFFFFFFFF  # In a size or an offset, it means that the real one is in a zip64 field.


class CutShardError(DamageError):
    """A shard is shorter than the metadata says."""


class Need(NamedTuple):
    """An item that is about to be read: all of it, or only these boxes of its tensor."""

    place: Place
    boxes: Sequence[Box] | None = None
    shape: _Shape = ()
    width: int = 1  # Of an element.

    def ranges(self, file: File) -> Iterator[Range]:
        """What is read of the shard, in that order. A zip is opened from its end."""
        start, end = self.place.offset, self.place.offset + self.place.length
        wanted = sum(math.prod(sizes) for _, sizes in self.boxes or ())
        is_partial = self.boxes is not None and wanted < math.prod(self.shape)
        is_partial = is_partial and end - start > 2 * ENVELOPE
        if is_partial or end - start > BATCH_SIZE:
            yield Range(file, end - ENVELOPE, end)
        yield Range(file, start, start + ENVELOPE if is_partial else end)
        if is_partial and self.boxes:
            steps = [stride * self.width for stride in contiguous_strides(self.shape)]
            for corner, sizes in sorted(self.boxes):
                _, first, last = range_of_box(file, start, corner, sizes, steps)
                yield Range(file, first, min(last, end))


class Shards:
    """Opens the items of a folder. Taken in file order, they open each shard about once."""

    def __init__(
        self, folder: Storage | None, places: Mapping[Index, Place], checksums: Checksums
    ) -> None:
        """`places` is the metadata's `storage_data`. Without `folder`, the caller fetches items."""
        self._folder, self.places, self._checksums = folder, places, checksums
        self._open: dict[str, File] = {}
        self._last: File | None = None  # The shard that was asked for last.
        self._read_ahead = ReadAhead()
        self.versions: dict[str, object] = {}  # Of each shard, when it was first opened.
        self._has_changed = False
        self._frames: dict[tuple[Any, ...], _Frame | None] = {}

    def in_file_order(self, indices: Iterable[Index]) -> list[tuple[Index, Place]]:
        """Each index with its place."""
        pairs = [(index, self.places[index]) for index in indices]
        return sorted(pairs, key=lambda pair: (pair[1].relative_path, pair[1].offset))

    def is_inside(self, place: Place) -> bool:
        """Whether the item's shard is in the folder."""
        return place.relative_path in self._open or stays_inside(place.relative_path)

    def checksum(self, place: Place) -> int | None:
        """The checksum that the save recorded for an item."""
        return self._checksums.get(place.relative_path, {}).get(place.offset)

    def read_ahead(self, needs: Iterable[Need], keep: bool = False) -> None:
        """If the folder is remote, starts to download these items, to be read in this order.

        With `keep`, what fits the memory limit is not downloaded again for the next pass.
        """
        if not isinstance(self._folder, UrlStorage):
            return
        needs = list(needs)
        self.open_all(need.place for need in needs)
        files = (self._open.get(need.place.relative_path) for need in needs)
        ranges = (part for need, file in zip(needs, files) if file for part in need.ranges(file))
        self._read_ahead.plan(ranges, keep)

    def open_all(self, places: Iterable[Place]) -> None:
        """Opens these items' shards at once if the folder is remote, where each takes a request."""

        def try_to_open(name: str) -> None:
            with contextlib.suppress(DamageError):  # It is reported when the item's turn comes.
                self._open_shard(name, "")

        if isinstance(self._folder, UrlStorage):
            names = {place.relative_path for place in places} - self._open.keys()
            ask_each(self._folder, try_to_open, names)

    def read_item(self, index: Index, place: Place, fetched: File | None = None) -> Item:
        """Opens an item, and checks its length and its recorded checksum.

        `fetched` holds the item alone, if the caller has its own way to its bytes.
        """
        file, start = (fetched, 0) if fetched else (self.file(index, place), place.offset)
        item = Item(file, start, place, index.fqn, is_tensor=index.offset is not None)
        item.expect(self.checksum(place))
        return item

    def tensor(
        self, index: Index, place: Place, dtype: torch.dtype, shape: _Shape, reading: Reading
    ) -> StoredTensor | None:
        """The tensor in an item, if it is stored as usual, with the dtype and shape given here."""
        file, kind = self.file(index, place, reading), (dtype, shape, place.length)
        if (frame := self._frames.get(kind)) is not None:
            expected = self.checksum(place) if reading.checked else None
            if (blob := frame.blob_at(file, place.offset, place.length, expected)) is not None:
                blob.key = index.fqn
                return StoredTensor(blob, dtype, shape, frame.strides)
        if getattr(place, "transform_descriptors", None):
            return None
        archive = self.read_item(index, place).archive()
        stored = usual_tensor(archive, dtype, shape, reading.checked)
        if stored is not None and frame is None:
            self._frames[kind] = _Frame.around(stored, archive)
        return stored

    def file(self, index: Index, place: Place, reading: Reading | None = None) -> File:
        """The shard of an item. `reading` may still be using shards that have to be closed."""
        name = place.relative_path
        if name not in self._open:
            if len(self._open) >= _MAX_OPEN and not isinstance(self._folder, UrlStorage):
                if reading is not None:
                    reading.wait()
                self.close()
            self._open_shard(name, index.fqn)
        last, self._last = self._last, self._open[name]
        if last is not self._last and last is not None:
            last.disconnect()
        return self._last

    def has_changed(self) -> bool:
        """Whether a shard was written to since it was first opened."""
        files = self._open.values()
        return self._has_changed or any(ask_each(self._folder, lambda f: f.has_changed(), files))

    def close(self) -> None:
        self._read_ahead.close()
        while self._open:
            file = self._open.popitem()[1]
            self._has_changed |= not file.is_remote and file.has_changed()
            file.close()

    def _open_shard(self, name: str, key: str) -> None:
        assert self._folder is not None
        shard = self._folder / str(name)
        if not stays_inside(name):
            raise DamageError(Damage(shard.path, key, "the metadata points outside the folder"))
        try:
            file = self._open[name] = shard.open()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise DamageError(Damage(shard.path, key, "the shard is missing")) from error
        if self.versions.setdefault(name, file.version) != file.version:
            self._has_changed = True


class Item:
    """One tensor or pickled value. `start` is where it lies in `file`."""

    def __init__(self, file: File, start: int, place: Place, key: str, is_tensor: bool) -> None:
        self._file, self._start, self._length, self._key = file, start, place.length, key
        self._transforms = getattr(place, "transform_descriptors", None)
        self._is_plain_tensor = is_tensor and not self._transforms
        self._is_checked = False  # Whether a checksum has covered every byte.
        self._archive: ZipArchive | None = None
        require_range(file, start, place.length, key)
        if self._length <= _READ_AT_ONCE or not self._is_plain_tensor:
            self._file, self._start = MemoryFile(file.path, file.read(start, self._length)), 0

    def checksum(self) -> int:
        """What a save records: for a tensor a digest of its zip's checksums, else its CRC-32."""
        if self._is_plain_tensor:
            return self.archive().digest()
        return crc32(self._file.read(0, self._length))

    def expect(self, checksum: int | None) -> None:
        """Refuses the item if its checksum is another."""
        if checksum is not None and checksum != self.checksum():
            raise self._error(
                "it differs from the checksum in .metadata, so the shard is damaged or belongs "
                "to another save"
            )
        self._is_checked = checksum is not None and not self._is_plain_tensor

    def archive(self, decode: Decoder | None = None) -> ZipArchive:
        """The item as a zip archive. One behind a stream transform needs `decode`."""
        if self._archive is None:
            file = self._decoded(decode) if self._transforms else self._file
            size = file.size if self._transforms else self._length
            self._archive = ZipArchive(file, self._start, size, self._key)
        return self._archive

    def check_records(self, decode: Decoder, but_storages: bool = False) -> list[Blob]:
        """Checks the bytes that the recorded checksum does not cover, before torch reads them.

        With `but_storages`, it returns the tensors' own records unchecked.
        """
        if self._is_checked:
            return []
        try:
            archive = self.archive(decode)
        except CheckpointError:
            return []  # A planner can have a format of its own, so being no zip is no damage yet.
        left = [name for name in archive.members if but_storages and name.startswith("data/")]
        with Reading(checked=True) as reading:
            for name in archive.members:
                if name not in left:
                    reading.add(archive.blob(name))
        return list(map(archive.blob, left))

    def find_damage(self, decode: Decoder) -> DamageError | None:
        """After torch has failed on the item, the damage that explains it, if there is any."""
        if self._is_checked:
            return None
        try:
            archive = self.archive(decode)
            refuse(archive.why_torch_refuses())
            if self._is_plain_tensor:
                archive.blob("data/0")
            InertUnpickler(archive.blob("data.pkl").read(checked=True)).load()
        except pickle.UnpicklingError as error:
            return self._error(f"cut short or garbled ({cause(error)})")
        except CheckpointError as error:
            return error if isinstance(error, DamageError) else None
        return None

    def _error(self, problem: str) -> DamageError:
        return DamageError(Damage(self._file.path, self._key, problem))

    def _decoded(self, decode: Decoder | None) -> File:
        """The item's bytes, with its stream transforms undone."""
        try:
            assert decode and self._transforms
            stream = decode(self._transforms, io.BytesIO(self._file.read(0, self._length)))
        except Exception as error:
            raise CheckpointError(
                f"{show(self._key)} was saved through {show(', '.join(self._transforms or ()))}, "
                f"which cannot be undone here ({cause(error)})."
            ) from error
        try:
            return MemoryFile(self._file.path, stream.read(-1))
        except Exception as error:
            raise self._error(cause(error)) from error


class _Frame(NamedTuple):
    """What the items of one dtype, shape and length have in common, so one parse serves all."""

    head: bytes  # All that comes before the tensor's bytes, the pickle and byte order included.
    size: int  # Of the tensor's bytes.
    crc_at: int  # Where the directory has their checksum.
    pickle_crc: int
    strides: tuple[int, ...]

    @classmethod
    def around(cls, tensor: StoredTensor, archive: ZipArchive) -> _Frame | None:
        """The frame of an item, or None if its layout is not torch's usual one."""
        members, size, (file, start) = archive.members, tensor.blob.size, tensor.blob.locate()
        described = [members[name] for name in ("data.pkl", "byteorder") if name in members]
        is_simple = [name for name in members if name.startswith("data")] == ["data.pkl", "data/0"]
        is_in_head = all(archive.start + member.header_offset < start for member in described)
        if not is_simple or not is_in_head or file is not archive.file:
            return None
        head, member = file.read(archive.start, start - archive.start), members["data/0"]
        tail = file.read(start + size, archive.size - len(head) - size)
        at = tail.rfind(member.orig_filename.encode()) - _FROM_CRC_TO_NAME
        if at < 0 or tail[at : at + 4] != member.CRC.to_bytes(4, "little"):
            return None
        return cls(head, size, len(head) + size + at, members["data.pkl"].CRC, tensor.strides)

    def blob_at(self, file: File, start: int, length: int, expected: int | None) -> Blob | None:
        """The tensor's bytes, if the item there has this frame and the `expected` checksum."""
        if start >= 0 and length <= _READ_AT_ONCE:
            file, start = MemoryFile(file.path, file.read(start, length)), 0
        if not 0 <= start <= file.size - length or file.read(start, len(self.head)) != self.head:
            return None
        crc = int.from_bytes(file.read(start + self.crc_at, 4), "little")
        if expected is not None and expected != digest_of(self.pickle_crc, crc):
            return None
        return Blob(file, "data/0", start + len(self.head), self.size, crc or None)


def usual_tensor(
    archive: ZipArchive, dtype: torch.dtype, shape: _Shape, checked: bool
) -> StoredTensor | None:
    """The tensor in an item whose pickle is the one that the dtype and shape predict.

    That holds for nearly every item, apart from the strides, so nothing has to be unpickled.
    """
    has_records = "data.pkl" in archive.members and "data/0" in archive.members
    if not has_records or not can_pickle(dtype) or is_quantized(dtype):
        return None
    strides = _strides_in(archive.blob("data.pkl").read(checked), dtype, shape)
    if strides is None or archive.byte_order(checked) != sys.byteorder:
        return None
    stored = StoredTensor(archive.blob("data/0"), dtype, shape, strides)
    return stored if stored.blob.size == stored.nbytes else None


def _strides_in(pickled: bytes, dtype: torch.dtype, shape: _Shape) -> _Shape | None:
    """A tensor's strides. None if its pickle differs from the predicted one in anything else."""
    predicted, usual = tensor_pickle(dtype, shape), contiguous_strides(shape)
    if pickled == predicted:
        return usual
    usual_bytes = b"".join(pickle.dumps(stride, 2)[2:-1] for stride in usual)
    before, _, after = predicted.rpartition(usual_bytes or predicted)
    found = pickled[len(before) : len(pickled) - len(after)]
    if before + found + after != pickled or not _PICKLED_INTEGERS.fullmatch(found):
        return None
    strides = pickle.loads(pickle.MARK + found + pickle.TUPLE + pickle.STOP)
    is_sound = len(strides) == len(shape) and min(strides) >= 0
    return strides if is_sound and span(shape, strides) == math.prod(shape) else None


def require_range(file: File, start: int, length: int, key: str) -> None:
    """Refuses a shard that does not have this range of bytes."""
    if start + length > file.size or min(start, length) < 0:
        problem = (
            f"the shard is cut short, with {file.size:,} bytes where {start + length:,} are "
            "needed. If a save without this package is writing there, load again when it has ended"
        )
        problem = LFS_POINTER if is_lfs_pointer(file.read(0, 64)) else problem
        raise CutShardError(Damage(file.path, key, problem))


class ItemStream:
    """Stands for a shard's stream while torch writes one item to it, to learn its checksum."""

    def __init__(self, stream: Any, is_plain_tensor: bool) -> None:
        self._stream, self._is_plain_tensor = stream, is_plain_tensor
        self._crc, self._directory = 0, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, data: Any) -> int:
        """Torch's zip writer makes one write of the whole directory, after all the data."""
        written = self._stream.write(data)
        if not self._is_plain_tensor:
            self._crc = crc32(memoryview(data).cast("B")[:written], self._crc)
        elif len(data) in _DIRECTORY_SIZES and data[: len(CENTRAL)] == CENTRAL:
            self._directory = bytes(data)
        return len(data) if written is None else written

    def checksum(self) -> int | None:
        """As `Item.checksum` would give it. None for a tensor that was not written as a zip."""
        if not self._is_plain_tensor:
            return self._crc
        entries = entries_in(self._directory).items()
        checksums = [crc for name, (crc, *_) in entries if name.startswith(b"data")]
        return digest_of(*checksums) if checksums else None


class _Envelope(NamedTuple):
    """The bytes around a tensor's data, cut where its checksum goes."""

    head: bytes
    tail: tuple[bytes, ...]
    pickle_crc: int


def write_tensor(tensor: torch.Tensor, writing: Writing) -> int:
    """Writes the smallest zip that every release of `torch.load` reads. Returns its checksum."""
    envelope = _envelope(tensor.dtype, tuple(tensor.shape))
    writing.write(envelope.head)
    crc = writing.write_tensor(tensor)
    writing.write(crc.to_bytes(4, "little").join(envelope.tail))
    return digest_of(envelope.pickle_crc, crc)


@functools.lru_cache(maxsize=4096)
def _envelope(dtype: torch.dtype, shape: _Shape) -> _Envelope:
    """Lays out the zip: three small members, the tensor's header, and after it the directory."""
    pickled = tensor_pickle(dtype, shape)
    head, directory = _constant_members()
    local, central = _small_member(b"archive/data.pkl", pickled, len(head))
    head, directory = head + local, directory + central

    size, offset = dtype.itemsize * math.prod(shape), len(head)
    is_large = size + offset + (1 << 16) >= _TOO_LARGE
    wide = struct.pack("<HHQQ", _ZIP_64, 16, size, size) if is_large else b""
    narrow = _TOO_LARGE if is_large else size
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
    """The members that are the same in every item, and their entries in the directory."""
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
    """The closing parts after a directory of four members, which has this length and start."""
    end = END + struct.pack("<4xHHII2x", 4, 4, length, _TOO_LARGE if is_large else start)
    if not is_large:
        return end
    wide = END_64 + struct.pack("<QHH8xQQQQ", 44, 45, 45, 4, 4, length, start)
    return wide + LOCATOR_64 + struct.pack("<4xQI", start + length, 1) + end
