"""What a checkpoint holds: its flat items, and the tree that their paths describe."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .._containers import MAX_DEPTH
from .._text import show
from . import layout
from .template import Path, depth_first, flat, too_deep

# A list entry that left no trace was an empty dict. More than this many means a false index.
MAX_GAPS = 1_000_000


class Place:
    """One step of the saved paths. It has an item, children, or a recorded empty container."""

    __slots__ = ("children", "container", "indexed", "item", "too_deep")

    def __init__(self) -> None:
        self.item: str | None = None
        self.children: dict[str, Place] = {}
        self.indexed = True  # All children are list positions.
        self.container: layout.Container | None = None
        self.too_deep = False

    @property
    def is_list(self) -> bool:
        if self.container is not None:
            return self.indexed and isinstance(self.container[1], int)
        return self.indexed and bool(self.children)

    @property
    def length(self) -> int:
        recorded = self.container[1] if self.container else 0
        return max(recorded, 1 + max(map(int, self.children), default=-1))

    def walk(self) -> Iterator[Place]:
        return depth_first(self)

    def items(self) -> Iterator[str]:
        return (place.item for place in self.walk() if place.item is not None)

    def step(self, part: str | int) -> Place:
        self.indexed = self.indexed and type(part) is int and part >= 0
        child = self.children.get(text := str(part))
        if child is None:
            child = self.children[text] = Place()
        return child


class Saved:
    def __init__(self, metadata: Any) -> None:
        self.items: dict[str, Any] = metadata.state_dict_metadata
        paths = getattr(metadata, "planner_data", None)
        self._paths = paths if isinstance(paths, dict) else {}
        self.record = layout.record_of(metadata)
        # From 2.4, torch's own writers stamp each save with an id.
        self.maybe_legacy = not getattr(getattr(metadata, "storage_meta", None), "save_id", None)
        self._gaps = 0

    def is_tensor(self, key: str) -> bool:
        return hasattr(self.items.get(key), "chunks")

    def is_pickle(self, key: str) -> bool:
        return key in self.items and not self.is_tensor(key)

    def is_sharded(self, key: str) -> bool:
        return self.is_tensor(key) and len(self.items[key].chunks) > 1

    def path(self, key: str) -> Path:
        path = self._paths.get(key)
        # A subclass may have renamed items without renaming their paths.
        return (
            tuple(path) if isinstance(path, (tuple, list)) and flat(tuple(path)) == key else (key,)
        )

    @cached_property
    def root(self) -> Place:
        root = Place()
        for path, container in (self.record or {}).get("containers", {}).items():
            self._reach(root, path).container = container
        for key in self.items:
            self._reach(root, self.path(key)).item = key
        for place in root.walk() if self.record else ():
            if place.item is not None and not any(key != place.item for key in place.items()):
                place.children, place.container = {}, None  # Torch 2.3 stored it as one item.
        return root

    def find(self, path: Path) -> Place | None:
        """The place at `path`, or else one with the same flat name and another nesting."""
        place: Place | None = self.root
        for part in path:
            place = place and place.children.get(str(part))
        return place or _find_flat(self.root, flat(path))

    def pickle_above(self, key: str) -> str | None:
        """The nearest pickled item whose name is a prefix of `key`."""
        while "." in key:
            key = key.rpartition(".")[0]
            if self.is_pickle(key):
                return key
        return None

    def check(self, top: Place, key: str) -> None:
        """Refuses paths that would take absurd time or memory to rebuild."""
        for place in top.walk():
            if place.too_deep:
                raise too_deep(place.item or key)
            self._gaps += place.length - len(place.children) if place.is_list else 0
            if self._gaps > MAX_GAPS:
                raise ValueError(
                    f"{show(next(place.items(), key))} is in a list with a list index of "
                    f"{place.length - 1:,}, and over {MAX_GAPS:,} entries were never saved. The "
                    "checkpoint is probably damaged."
                )

    @staticmethod
    def _reach(place: Place, path: Path) -> Place:
        for part in path[: MAX_DEPTH + 1]:
            place = place.step(part)
        place.too_deep = len(path) > MAX_DEPTH
        return place


def _find_flat(place: Place, name: str) -> Place | None:
    if name in place.children:
        return place.children[name]
    dot = name.find(".")
    while dot >= 0:
        child = place.children.get(name[:dot])
        if child is not None and (found := _find_flat(child, name[dot + 1 :])):
            return found
        dot = name.find(".", dot + 1)
    return None
