"""Opens the items of a DCP folder shard by shard, so that each shard is opened about once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._storage.base import File, Storage
from .._storage.damage import Damage, DamageError
from .._storage.paths import stays_inside
from .._transfer.reading import Reading
from .._transfer.stored import StoredTensor
from .items import Decoder, Frame, Item, dense_tensor
from .trailer import Checksums

_MAX_OPEN = 32
_NONE: Mapping[int, int] = {}


class Shards:
    def __init__(self, folder: Storage, places: Mapping[Any, Any], checksums: Checksums) -> None:
        """`places` is the metadata's `storage_data`: where each item's bytes are."""
        self._folder, self.places, self._checksums = folder, places, checksums
        self._open: dict[str, File] = {}
        self.versions: dict[str, object] = {}  # Of each shard, when it was first opened.
        self._has_changed = False
        self._frames: dict[tuple[Any, ...], Frame | None] = {}

    def in_file_order(self, indices: Iterable[Any]) -> list[tuple[Any, Any]]:
        """Each index with its place."""
        pairs = [(index, self.places[index]) for index in indices]
        return sorted(pairs, key=lambda pair: (pair[1].relative_path, pair[1].offset))

    def is_inside(self, place: Any) -> bool:
        return place.relative_path in self._open or stays_inside(place.relative_path)

    def item(self, index: Any, place: Any, checked: bool, reading: Reading | None = None) -> Item:
        """`reading` is what may still be using shards that were opened before."""
        file = self.file(place.relative_path, index.fqn, reading)
        item = Item(file, place.offset, place, index.fqn, is_tensor=index.offset is not None)
        if checked:
            item.expect(self.checksum(place))
        return item

    def tensor(
        self,
        index: Any,
        place: Any,
        dtype: Any,
        shape: tuple[int, ...],
        reading: Reading,
        decode: Decoder | None = None,
    ) -> StoredTensor | None:
        """The dense tensor in an item, or None if only torch can rebuild it.

        `dtype` and `shape` are those that the metadata announces.
        """
        kind = dtype, shape, place.length
        expected = self.checksum(place) if reading.checked else None
        if (frame := self._frames.get(kind)) is not None:
            file = self.file(place.relative_path, index.fqn, reading)
            if (stored := frame.tensor_at(file, place.offset, index.fqn, expected)) is not None:
                return stored
        archive = self.item(index, place, reading.checked, reading).archive(decode)
        stored = dense_tensor(archive, dtype, shape, reading.checked)
        if (
            stored is not None
            and frame is None
            and not getattr(place, "transform_descriptors", None)
        ):
            self._frames[kind] = Frame.around(stored, archive)
        return stored

    def checksum(self, place: Any) -> int | None:
        return self._checksums.get(place.relative_path, _NONE).get(place.offset)

    def file(self, name: str, key: str, reading: Reading | None = None) -> File:
        if name not in self._open:
            if len(self._open) >= _MAX_OPEN:
                if reading is not None:
                    reading.wait()
                self.close()
            file = self._open[name] = self._opened(name, key)
            self._has_changed |= self.versions.setdefault(name, file.version) != file.version
        return self._open[name]

    def has_changed(self) -> bool:
        """Whether a shard was written to since it was first opened."""
        return self._has_changed or any(file.has_changed() for file in self._open.values())

    def close(self) -> None:
        while self._open:
            file = self._open.popitem()[1]
            self._has_changed |= not file.is_remote and file.has_changed()
            file.close()

    def _opened(self, name: str, key: str) -> File:
        shard = self._folder / str(name)
        if not stays_inside(name):
            raise DamageError(Damage(shard.path, key, "the metadata points outside the folder"))
        try:
            return shard.open()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise DamageError(Damage(shard.path, key, "the shard is missing")) from error
