"""One item of a DCP shard: a range of bytes that is a torch file of its own."""

from __future__ import annotations

import dataclasses
import io
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import CheckpointError
from .._storage.base import File, MemoryFile
from .._storage.damage import LFS_POINTER, Damage, DamageError, is_lfs_pointer
from .._text import cause, show
from .._torch.serialization import can_pickle, tensor_pickle
from .._torch.tensors import contiguous_strides, is_quantized
from .._transfer.checksum import crc32
from .._transfer.stored import Blob, StoredTensor
from .checkpoint import TrustLevel
from .torch_file import ZipFile
from .zip_archive import ZipArchive, digest_of

_READ_AT_ONCE = 32 << 10  # A smaller item takes one read, and is parsed in memory.
_NO_FILE = MemoryFile("", b"")
# Undoes stream transforms such as compression. It gets their names and the stored stream.
Decoder = Callable[[Any, Any], Any]


class CutShardError(DamageError):
    """A shard is shorter than the metadata says."""


class Item:
    def __init__(self, file: File, start: int, place: Any, key: str, is_tensor: bool) -> None:
        """`place` is the metadata's entry for the item. `start` is where it lies in `file`."""
        self._file, self._start, self._length, self.key = file, start, place.length, key
        self._transforms = getattr(place, "transform_descriptors", None)
        self._is_plain_tensor = is_tensor and not self._transforms
        self._archive: ZipArchive | None = None
        if problem := shortfall(file, start, place.length):
            raise CutShardError(Damage(file.path, key, problem))
        if self._length <= _READ_AT_ONCE or not self._is_plain_tensor:
            self._file, self._start = MemoryFile(file.path, file.read(start, self._length)), 0

    def checksum(self) -> int:
        """What a save records: for a tensor a digest of its zip's checksums, else its CRC-32."""
        if self._is_plain_tensor:
            return self.archive().digest()
        return crc32(self._file.read(0, self._length))

    def expect(self, checksum: int | None) -> None:
        if checksum is not None and checksum != self.checksum():
            raise self.error(
                "it differs from the checksum in .metadata, so the shard is damaged or belongs "
                "to another save"
            )

    def archive(self, decode: Decoder | None = None) -> ZipArchive:
        if self._archive is None:
            file = self._decoded(decode) if self._transforms else self._file
            size = file.size if self._transforms else self._length
            try:
                self._archive = ZipArchive(file, self._start, size, self.key)
            except (ValueError, struct.error) as error:
                raise self.error(f"cut short or garbled ({cause(error)})") from error
        return self._archive

    def error(self, problem: str) -> DamageError:
        return DamageError(Damage(self._file.path, self.key, problem))

    def _decoded(self, decode: Decoder | None) -> File:
        try:
            assert decode is not None
            stream = decode(self._transforms, io.BytesIO(self._file.read(0, self._length)))
        except Exception as error:
            raise CheckpointError(
                f"{show(self.key)} was saved through {show(', '.join(self._transforms or ()))}, "
                f"which cannot be undone here ({cause(error)})."
            ) from error
        try:
            return MemoryFile(self._file.path, stream.read(-1))
        except Exception as error:
            raise self.error(cause(error)) from error


class Frame(NamedTuple):
    """What small items with one dtype, shape and length have in common, so one parse serves all."""

    head: bytes  # All that comes before the tensor's bytes, the pickle and byte order included.
    length: int
    checksum_at: int  # Where the directory has the checksum of the tensor's bytes.
    pickle_checksum: int
    example: StoredTensor

    @classmethod
    def around(cls, tensor: StoredTensor, archive: ZipArchive) -> Frame | None:
        members, (file, start) = archive.members, tensor.blob.locate()
        if archive.size > _READ_AT_ONCE or file is not archive.file:
            return None
        described = [members[name] for name in ("data.pkl", "byteorder") if name in members]
        is_simple = [name for name in members if name.startswith("data")] == ["data.pkl", "data/0"]
        if not is_simple or any(member.offset > start for member in described):
            return None
        example = dataclasses.replace(tensor, blob=Blob(_NO_FILE, "", 0, tensor.blob.size, None))
        checksums = members["data/0"].crc_at, members["data.pkl"].crc
        return cls(file.read(0, start), archive.size, *checksums, example)

    def tensor_at(
        self, file: File, start: int, key: str, expected: int | None
    ) -> StoredTensor | None:
        """None unless the item there has this frame, and the checksum that the record expects."""
        head, length, at, pickle_checksum, example = self
        data = file.read(start, length) if start >= 0 else b""
        crc = int.from_bytes(data[at : at + 4], "little")
        if len(data) != length or not data.startswith(head):
            return None
        if expected is not None and expected != digest_of(pickle_checksum, crc):
            return None
        blob = Blob(
            MemoryFile(file.path, data), "data/0", len(head), example.blob.size, crc or None
        )
        blob.key = key
        return StoredTensor(blob, example.dtype, example.shape, example.strides, example.offset)


def dense_tensor(
    archive: ZipArchive, dtype: Any, shape: tuple[int, ...], checked: bool
) -> StoredTensor | None:
    """The tensor in an item, or None if only torch can rebuild it.

    Nearly every item has the very pickle that its dtype and shape predict, and needs no unpickling.
    """
    members = archive.members
    if (
        "data.pkl" in members
        and "data/0" in members
        and can_pickle(dtype)
        and not is_quantized(dtype)
    ):
        has_order = "byteorder" in members
        order = archive.blob("byteorder").read(checked) if has_order else b"little"
        is_usual = archive.blob("data.pkl").read(checked) == tensor_pickle(dtype, shape)
        if is_usual and order.decode("latin-1") == sys.byteorder:
            stored = StoredTensor(archive.blob("data/0"), dtype, shape, contiguous_strides(shape))
            if stored.blob.size == stored.nbytes:
                return stored
    outline = ZipFile(archive, None, TrustLevel.PLAIN, checked).outline()
    return outline if type(outline) is StoredTensor else None


def shortfall(file: File, start: int, length: int) -> str | None:
    """What is wrong if the shard does not have this range of bytes."""
    if start + length <= file.size and min(start, length) >= 0:
        return None
    if is_lfs_pointer(file.read(0, 64)):
        return LFS_POINTER
    return (
        f"the shard is cut short, with {file.size:,} bytes where {start + length:,} are needed. "
        "If a save without this package is writing there, load again when it has ended"
    )
