"""What a checkpoint holds: its entries by flat key, and the tree that their paths describe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .._text import show
from .._tree.containers import ABSENT, MAX_DEPTH
from .._tree.tree import OnDisk, Path, depth_first, flat, too_deep

# A list entry that left no trace was an empty dict. More than this many means a false index.
MAX_GAPS = 1_000_000


class Entry(OnDisk):
    """One saved leaf: a tensor, or a pickled value."""

    __slots__ = (
        "chunks",
        "dtype",
        "is_pickle",
        "key",
        "parameter_names",
        "path",
        "shape",
        "source",
        "value",
    )

    def __init__(
        self,
        key: str,
        path: Path | None,
        dtype: torch.dtype | None = None,
        shape: torch.Size | None = None,
        chunks: Sequence[Any] = (),
        value: Any = ABSENT,
    ) -> None:
        self.key, self.path = key, path
        self.dtype, self.shape = dtype, shape
        self.source = key  # Its key in the checkpoint, before any rename.
        self.parameter_names: Mapping[str, str] | None = None  # To replace in its value.
        self.is_pickle = shape is None  # Whether it is read as a value, and not into a tensor.
        self.chunks = chunks  # In a folder, the boxes that ranks saved: `offsets` and `sizes`.
        self.value = value  # In a file, the value itself, or a `StoredTensor` with its byte range.


class Container(NamedTuple):
    """What is known of a saved mapping or sequence, beyond the paths of its entries."""

    example: Any  # A container of the saved class.
    names: dict[str, Any] | None  # A mapping's keys in order, by their text in a path.
    length: int = 0  # A sequence's.


class SavedNode:
    """One step of the saved paths. It has an entry, children, or a recorded empty container."""

    __slots__ = ("children", "container", "indexed", "key", "too_deep")

    def __init__(self) -> None:
        self.key: str | None = None  # That of its entry.
        self.children: dict[str, SavedNode] = {}
        self.indexed = True  # All children are list positions.
        self.container: Container | None = None
        self.too_deep = False

    @property
    def is_list(self) -> bool:
        if self.container is not None:
            return self.indexed and self.container.names is None
        return self.indexed and bool(self.children)

    @property
    def length(self) -> int:
        """The length of a list, with the entries that left no trace."""
        recorded = self.container.length if self.container else 0
        return max(recorded, 1 + max(map(int, self.children), default=-1))

    def steps(self) -> list[str]:
        """The names of its children, in the saved order if that is known."""
        if self.is_list:
            return list(map(str, range(self.length)))
        return list({**((self.container and self.container.names) or {}), **self.children})

    def walk(self) -> Iterator[SavedNode]:
        return depth_first(self)

    def keys(self) -> Iterator[str]:
        """The flat keys of all entries at or below this node."""
        return (node.key for node in self.walk() if node.key is not None)

    def reach(self, path: Path) -> SavedNode:
        """The node at `path` below this one, which is added if it is new."""
        node = self
        for step in path[: MAX_DEPTH + 1]:
            node.indexed = node.indexed and type(step) is int and step >= 0
            child = node.children.get(text := str(step))
            if child is None:
                child = node.children[text] = SavedNode()
            node = child
        node.too_deep = len(path) > MAX_DEPTH
        return node


class Manifest:
    """The entries of a checkpoint by flat key, and the tree of their paths."""

    def __init__(
        self,
        entries: dict[str, Entry],
        containers: Mapping[Path, Container] | None,
        *,
        is_flattened: bool,
        maybe_legacy: bool = False,
        ambiguous: set[str] | None = None,
    ) -> None:
        """`containers` is None for a checkpoint that has no record of its structure.

        `is_flattened` is for DCP, whose flat keys outrank their paths. `maybe_legacy` says that
        torch 2.3 or earlier may have written it. `ambiguous` is for a format that knows entries by
        path: it has the flat keys that several paths share, for which `Tree` makes up others.
        """
        self.entries, self._containers = entries, containers
        self.has_structure = containers is not None
        self.is_flattened, self.maybe_legacy = is_flattened, maybe_legacy
        self.ambiguous = ambiguous

    def is_tensor(self, key: str) -> bool:
        return key in self.entries and not self.entries[key].is_pickle

    def is_pickle(self, key: str) -> bool:
        return key in self.entries and self.entries[key].is_pickle

    def is_sharded(self, key: str) -> bool:
        """Whether it is a tensor that was saved in several chunks."""
        return key in self.entries and len(self.entries[key].chunks) > 1

    def path(self, key: str) -> Path:
        """The path of an entry. If a planner renamed its key and not its path, just the key."""
        path = self.entries[key].path
        return path if path is not None and (not self.is_flattened or flat(path) == key) else (key,)

    @cached_property
    def renamed_from(self) -> set[str]:
        """The flat names of the paths whose entries were saved under another key."""
        paths = ((key, e.path) for key, e in self.entries.items() if e.path is not None)
        return {flat(path) for key, path in paths if self.path(key) is not path}

    @cached_property
    def root(self) -> SavedNode:
        """The top of the tree that the paths and the recorded containers describe."""
        root = SavedNode()
        for path, container in (self._containers or {}).items():
            root.reach(path).container = container
        for key in self.entries:
            root.reach(self.path(key)).key = key
        if self.has_structure and self.is_flattened:
            _prune(root)
        return root

    def at(self, path: Path) -> SavedNode | None:
        """The node at exactly this path."""
        node: SavedNode | None = self.root
        for step in path:
            node = node and node.children.get(str(step))
        return node

    def find(self, path: Path) -> SavedNode | None:
        """The node at `path`, or else one with the same flat name and another nesting."""
        return self.at(path) or _find_flat(self.root, flat(path))

    def pickle_above(self, key: str) -> str | None:
        """The nearest pickled entry whose name is a prefix of `key`."""
        while "." in key:
            key = key.rpartition(".")[0]
            if self.is_pickle(key):
                return key
        return None


def refuse_absurd_paths(top: SavedNode, key: str, gaps: int = 0) -> int:
    """Refuses what would take absurd time or memory to rebuild. Returns the gaps so far."""
    for node in top.walk():
        if node.too_deep:
            raise too_deep(node.key or key)
        gaps += node.length - len(node.children) if node.is_list else 0
        if gaps > MAX_GAPS:
            raise ValueError(
                f"{show(next(node.keys(), key))} is in a list with a list index of "
                f"{node.length - 1:,}, and over {MAX_GAPS:,} entries were never saved. The "
                "checkpoint is probably damaged."
            )
    return gaps


def _prune(node: SavedNode) -> bool:
    """Takes out what the record has and the checkpoint does not. Returns whether `node` stays."""
    if node.key is not None and (not node.children or set(node.keys()) == {node.key}):
        node.children, node.container = {}, None  # Torch 2.3 stored it as one item.
        return True
    node.children = {step: child for step, child in node.children.items() if _prune(child)}
    # A container that had entries and has none now was removed by a tool that edits metadata.
    container = node.container
    was_saved_empty = container is not None and not (container.names or container.length)
    return bool(node.children) or was_saved_empty


def _find_flat(node: SavedNode, name: str) -> SavedNode | None:
    """The node below this one whose steps, however they are cut, spell the flat name."""
    if name in node.children:
        return node.children[name]
    dot = name.find(".")
    while dot >= 0:
        child = node.children.get(name[:dot])
        if child is not None and (found := _find_flat(child, name[dot + 1 :])):
            return found
        dot = name.find(".", dot + 1)
    return None
