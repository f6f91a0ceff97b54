"""Bytes and tensors that are still in a file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._storage.base import Damage, DamageError, File
from .._text import show
from .._torch.tensors import Piece, overlaps, span
from .._tree.tree import OnDisk
from .checksum import crc32


class Blob:
    """A run of bytes in a file, with its CRC-32 if the format has one."""

    __slots__ = ("crc", "file", "key", "name", "size", "start")

    def __init__(self, file: File, name: str, start: int, size: int, crc: int | None) -> None:
        self.file, self.name, self.start, self.size, self.crc = file, name, start, size, crc
        self.key: str | None = None  # The saved key to name if the bytes are damaged.

    def locate(self) -> tuple[File, int]:
        """Where the bytes can be read. A subclass may need a read to find that out."""
        return self.file, self.start

    def damage(self, problem: str) -> Damage:
        return Damage(self.file.path, self.key, problem)

    def check(self, data: bytes | memoryview) -> None:
        """Refuses bytes that differ from its checksum, if it has one."""
        if self.crc is not None and crc32(data) != self.crc:
            raise DamageError(self.wrong_checksum())

    def wrong_checksum(self) -> Damage:
        return self.damage(f"the record {show(self.name)} differs from its checksum")


@dataclass(eq=False)
class StoredTensor(OnDisk):
    """A strided view of a blob, as a tensor is of its storage."""

    blob: Blob
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    requires_grad: bool = False
    is_parameter: bool = False

    def checked(self) -> StoredTensor:
        """Refuses numbers from a file that would reach outside the blob."""
        numbers = (*self.shape, *self.strides, self.offset)
        is_whole = all(type(number) is int and 0 <= number < 1 << 63 for number in numbers)
        if len(self.shape) != len(self.strides) or not is_whole:
            raise ValueError("a tensor has an impossible shape")
        length = span(self.shape, self.strides)
        if length and (self.offset + length) * self.dtype.itemsize > self.blob.size:
            raise ValueError("a tensor is larger than its storage")
        return self

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor is given a state")  # A pickle could undo `checked` that way.

    def parts_for(self, piece: Piece) -> list[tuple[StoredTensor, Piece]]:
        """What to read to fill the piece."""
        return [(self, piece)]

    def view_of(self, data: torch.Tensor) -> torch.Tensor:
        """The real tensor, given a tensor that holds the blob's bytes."""
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        tensor.set_(data.untyped_storage(), self.offset, self.shape, self.strides)
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


class Slice(NamedTuple):
    """One stored box of a larger tensor, with the fields that DCP's chunks have."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    tensor: StoredTensor


@dataclass(eq=False)
class SlicedTensor(OnDisk):
    """A tensor whose slices lie in several files."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    slices: list[Slice]

    def parts_for(self, piece: Piece) -> list[tuple[StoredTensor, Piece]]:
        return [(stored.tensor, part) for stored, _, part in overlaps(piece, self.slices)]
