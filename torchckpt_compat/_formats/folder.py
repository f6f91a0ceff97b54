"""A DCP folder: `.metadata`, and the shards that it points into."""

from __future__ import annotations

import itertools
import math
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from .._errors import CheckpointError, DamagedCheckpointError
from .._paths import METADATA
from .._planning import recipes
from .._planning.saved import Place, Saved
from .._planning.whole import Everything, Rebuilder
from .._tensors import box
from .._text import cause, show
from .base import Checkpoint, Damage, Objects, Progress, selected
from .metadata import MetadataReader
from .shards import LFS_POINTER, Shards, is_lfs_pointer
from .stored import Lazy, Stored
from .torch_file import ItemDamagedError, ZipFile

_MAX_CUT_AXES = 12


class Entry(Lazy):
    """One saved key: a tensor in one or more chunks, or a pickled value."""

    def __init__(self, folder: Folder, key: str, objects: Objects) -> None:
        self.folder, self.key, self.objects = folder, key, objects
        self.chunks = getattr(folder.saved.items[key], "chunks", None)
        self.shape = self.dtype = None
        if self.chunks is not None:
            self.shape = tuple(folder.saved.items[key].size)
            self.dtype = folder.saved.items[key].properties.dtype

    @property
    def nbytes(self) -> int:
        if self.chunks is not None:
            return super().nbytes
        return getattr(self.folder.shards.places.get(MetadataIndex(self.key)), "length", 0)

    def item(self) -> ZipFile:
        return self.folder.shards.item(MetadataIndex(self.key))

    def load(self) -> Any:
        if self.chunks is None:
            return self.item().load(self.objects)
        if len(self.chunks) == 1 and str(self.dtype).startswith("torch.q"):  # It needs its scale.
            index = MetadataIndex(self.key, self.chunks[0].offsets)
            return self.folder.shards.item(index).load(self.objects)
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for chunk in self.chunks:
            if 0 not in chunk.sizes:
                part = tensor[box(chunk.offsets, chunk.sizes)]
                index = MetadataIndex(self.key, chunk.offsets)
                self.folder.shards.read(index, [0] * len(chunk.offsets), part, self.objects)
        return tensor


class Folder(Checkpoint):
    format = "dcp"

    def __init__(self, path: str, trusted: bool) -> None:
        self.path, self.metadata_path = path, os.path.join(path, METADATA)
        with open(self.metadata_path, "rb") as file:
            data, self._identity = file.read(), _identity(file.fileno())
        self.digest = zlib.crc32(data)
        where = show(self.metadata_path, 1000)
        if is_lfs_pointer(data):
            raise CheckpointError(f"{where}: {LFS_POINTER}.")
        if not data:
            raise DamagedCheckpointError(f"{where} is empty. The save or a copy was cut short.")
        self.reader = MetadataReader(data, self.metadata_path, trusted)
        self.metadata, self._trusted = self.reader.read(), trusted
        self.saved, self.shards = Saved(self.metadata), Shards(path, self.metadata.storage_data)
        self.is_exact = self.saved.record is not None
        try:
            self.size = len(data) + sum(place.length for place in self.shards.places.values())
            self._gaps = list(self._uncovered())
        except (AttributeError, TypeError, ValueError) as error:
            raise DamagedCheckpointError(f"{where} is damaged ({cause(error)}).") from error

    def outline(self) -> Any:
        return self.lazy(Objects.PLAIN)

    def lazy(self, objects: Objects) -> Any:
        mixed = {place.item for place in self.saved.root.walk() if place.children}

        def value(key: str) -> Any:
            entry = Entry(self, key, objects)
            return entry.item().outline() if key in mixed and entry.chunks is None else entry

        return self._build(self.saved.root, value)

    def load(self, objects: Objects, select: str | None = None) -> Any:
        place = self.saved.root if select is None else self.saved.find((select,))
        if place is not None:
            return self._build(place, lambda key: Entry(self, key, objects).load())
        holder = self.saved.pickle_above(str(select))
        keys = [key for key in self.saved.items if key == holder or key.startswith(f"{select}.")]
        inside = {key: Entry(self, key, objects).load() for key in keys}
        return selected(inside, select, whole=self.saved.root.children)

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        yield from self._gaps
        present = dict.fromkeys(self.shards.places)
        for index, damage in self.shards.absent():
            del present[index]
            yield damage
        if checksums:
            yield from self.damaged_items(present, progress)

    def damaged_items(self, indices: Iterable[Any], progress: Progress) -> Iterator[Damage]:
        for index in self.shards.in_file_order(indices):
            try:
                item = self.shards.item(index)
                found = list(item.damage(True, progress)) or list(self._misfit(index, item))
                self.unchecked += item.unchecked
            except ItemDamagedError as error:
                found = [error.damage]
            yield from found

    def entry(self, key: str) -> Entry:
        return Entry(self, key, Objects.PLAIN)

    def was_replaced(self) -> bool:
        return _identity(self.metadata_path) != self._identity

    def close(self) -> None:
        self.shards.close()

    def _build(self, place: Place, value: Callable[[str], Any]) -> Any:
        try:
            recipe = Rebuilder(self.saved, Everything(), self._trusted).recipe(place, "")
        except ValueError as error:
            raise CheckpointError(f"{show(self.metadata_path, 1000)}: {error}") from error
        assert recipe is not None  # `Everything` leaves nothing out.
        return recipe.make(recipes.Loaded({key: value(key) for key in place.items()}))

    def _misfit(self, index: Any, item: ZipFile) -> Iterator[Damage]:
        """An item can be intact and still not be the one that the metadata describes."""
        sizes = self._chunk_sizes.get(index)
        stored = None if sizes is None else item.outline()
        if type(stored) is Stored:
            dtype = self.saved.items[index.fqn].properties.dtype
            if (stored.shape, stored.dtype) != (sizes, dtype):
                found = f"{stored.dtype} {list(stored.shape)}"
                problem = f"the shard holds {found} where {dtype} {list(sizes or ())} belongs"
                yield Damage(item.path, index.fqn, problem)

    def _uncovered(self) -> Iterator[Damage]:
        self._chunk_sizes: dict[Any, tuple[int, ...]] = {}
        for key, item in self.saved.items.items():
            chunks = getattr(item, "chunks", None)
            indices = [MetadataIndex(key)] if chunks is None else []
            for chunk in chunks or ():
                if 0 not in chunk.sizes:
                    indices.append(MetadataIndex(key, chunk.offsets))
                    self._chunk_sizes[indices[-1]] = tuple(chunk.sizes)
            if not all(index in self.shards.places for index in indices):
                yield Damage(self.metadata_path, key, "no shard holds its data")
            elif chunks is not None and not _tiles(tuple(item.size), chunks):
                yield Damage(self.metadata_path, key, "its chunks do not cover the tensor exactly")


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_mtime_ns


def _tiles(shape: tuple[int, ...], chunks: list[Any]) -> bool:
    """Boxes tile a box exactly when their corners, counted with signs, cancel to its own."""
    boxes = [(tuple(c.offsets), tuple(c.sizes)) for c in chunks if 0 not in c.sizes]
    whole = ((0,) * len(shape), shape)
    if boxes == [whole] or (not boxes and 0 in shape):
        return min(shape, default=0) >= 0
    if any(
        len(at) != len(shape) or len(sizes) != len(shape) or min(sizes, default=1) < 0
        for at, sizes in boxes
    ):
        return False
    cut = [a for a, size in enumerate(shape) if any((at[a], n[a]) != (0, size) for at, n in boxes)]
    if len(cut) > _MAX_CUT_AXES:
        return sum(math.prod(sizes) for _, sizes in boxes) == math.prod(shape)
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, (at, sizes) in [(-1, whole), *((1, chunk) for chunk in boxes)]:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(at[axis] + sizes[axis] * end for axis, end in zip(cut, far))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())
