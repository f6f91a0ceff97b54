"""Reads the items of a DCP folder, straight into their destination where that is possible."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import torch

from .._errors import CheckpointError
from .._text import cause, show
from .base import Damage, Objects, refuse
from .stored import Stored
from .torch_file import ItemDamagedError, ZipFile
from .window import Window, open_file

_MAX_OPEN = 32


class Shards:
    def __init__(self, folder: str, places: dict[Any, Any]) -> None:
        """`places` is the metadata's `storage_data`: where each item's bytes are."""
        self.folder, self.places = folder, places
        self._open: dict[str, BinaryIO] = {}

    def path(self, index: Any) -> str:
        return os.path.join(self.folder, self.places[index].relative_path)

    def in_file_order(self, indices: Iterable[Any]) -> list[Any]:
        return sorted(indices, key=lambda i: (self.places[i].relative_path, self.places[i].offset))

    def absent(self) -> Iterator[tuple[Any, Damage]]:
        """The items whose shard is missing or too short. It opens no file."""
        sizes: dict[str, int | None] = {}
        for index, place in self.places.items():
            name, problem = place.relative_path, None
            if name not in sizes:
                path = os.path.join(self.folder, name)
                sizes[name] = os.path.getsize(path) if os.path.isfile(path) else None
            size, end = sizes[name], place.offset + place.length
            if os.path.isabs(name) or ".." in name.replace("\\", "/").split("/"):
                problem = "the metadata points outside the folder"
            elif size is None:
                problem = "the shard is missing"
            elif end > size or min(place.offset, place.length) < 0:
                problem = f"the shard is cut short, with {size:,} bytes where {end:,} are needed"
                problem = LFS_POINTER if size < 1024 and _is_lfs(self.path(index)) else problem
            if problem:
                yield index, Damage(self.path(index), index.fqn, problem)

    def item(self, index: Any) -> ZipFile:
        place, path = self.places[index], self.path(index)
        window = Window(lambda: self._file(path), place.offset, place.length)
        if transforms := getattr(place, "transform_descriptors", None):
            window = self._decoded(window, transforms, index)
        return ZipFile(window, path, index.fqn)

    def read_direct(self, request: Any, target: Any) -> bool:
        """Returns False if the item or the target is unusual, and nothing was read."""
        try:
            item = self.item(request.storage_index)
            stored = item.outline()
        except CheckpointError:
            place = {request.storage_index: self.places[request.storage_index]}
            refuse(damage for _, damage in Shards(self.folder, place).absent())
            return False  # Torch may know a form that we do not.
        if type(stored) is not Stored or tuple(target.shape) != tuple(request.lengths):
            return False
        with item.reading():
            return stored.read_into(target, request.storage_offsets)

    def read(self, index: Any, corner: Iterable[int], target: Any, objects: Objects) -> None:
        item, corner = self.item(index), tuple(corner)
        stored = item.outline()
        is_plain = type(stored) is Stored and not stored.oddity
        if is_plain:
            with item.reading():
                if stored.read_into(target, corner):
                    return
        tensor = stored.load() if is_plain else item.load(objects)
        with item.reading():
            for axis, (start, size) in enumerate(zip(corner, target.shape)):
                tensor = tensor if size == tensor.size(axis) else tensor.narrow(axis, start, size)
            if tensor.shape != target.shape:
                raise ValueError(f"it has the shape {list(tensor.shape)}")
        with torch.no_grad():
            target.copy_(tensor)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _file(self, path: str) -> BinaryIO:
        if path not in self._open:
            if len(self._open) >= _MAX_OPEN:
                self._open.pop(next(iter(self._open))).close()
            self._open[path] = open_file(path)
        return self._open[path]

    def _decoded(self, window: Window, transforms: list[str], index: Any) -> Window:
        """Undoes a transform such as compression, with torch's own code for it."""
        from torch.distributed.checkpoint import FileSystemReader

        try:
            undo = FileSystemReader(self.folder).transforms.transform_load_stream
            stream = undo(None, transforms, window)
        except Exception as error:
            raise CheckpointError(
                f"{show(index.fqn)} was saved through {show(', '.join(transforms))}, which cannot "
                f"be undone here ({cause(error)})."
            ) from error
        try:
            data = stream.read(-1)
        except Exception as error:
            raise ItemDamagedError(Damage(self.path(index), index.fqn, cause(error))) from error
        buffer = io.BytesIO(data)
        return Window(lambda: buffer, 0, len(data))


LFS_POINTER = "it is a git-LFS pointer, not the data. Run `git lfs pull`"


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def _is_lfs(path: str) -> bool:
    with open(path, "rb") as file:
        return is_lfs_pointer(file.read(64))
