"""Plans how to rebuild a saved value whole, with the template's value at that place as a guide.

The guide lends its tensors, key types and container types, and its empty dicts, of which a
checkpoint without a record keeps no trace.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from .._formats import record
from .._formats.manifest import SavedNode
from .._tree.containers import looks_integer
from .._tree.tree import Kind, Node
from . import builders, drift
from .builders import Builder

# What `str` makes of a key that is no string.
_LITERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|None|True|False|\(.*,.*\)")


class Rebuilder:
    """Takes each saved entry that `wanted` accepts. A subclass decides more finely."""

    def __init__(self, trusted: bool, wanted: Callable[[str], bool] = lambda key: True) -> None:
        self._trusted, self._wanted = trusted, wanted

    def builder(self, saved: SavedNode, key: str, guide: Node | None = None) -> Builder | None:
        item = None if saved.key is None else self.entry(saved.key, guide)
        if saved.key is not None and (not saved.children or (guide and guide.is_leaf)):
            return item
        tree = (self._list if saved.is_list else self._dict)(saved, key, guide)
        return builders.Both(item, tree) if isinstance(item, builders.Item) else tree

    def entry(self, key: str, guide: Node | None) -> Builder | None:
        """The builder for a saved entry, or None to leave it out."""
        return builders.Item(key) if self._wanted(key) else None

    def unsaved(self, guide: Node, is_same_dict: bool) -> Builder | None:
        """The builder for a part of the guide that was not saved, or None to drop it.

        `is_same_dict` says that the dict around it is the saved one, with keys added.
        """
        return None

    def note_extra(self, saved: SavedNode, name: str, parent: Node) -> None:
        """Is told of each saved child that a container of the guide does not have."""

    def _child(
        self, saved: SavedNode | None, key: str, guide: Node | None, is_same_dict: bool = False
    ) -> Builder | None:
        builder = None if saved is None else self.builder(saved, key, guide)
        if guide is None:
            return builder
        if builder is None:
            return self.unsaved(guide, is_same_dict)
        return builders.Either(builder, guide.value)  # Other ranks may turn out to own the entries.

    def _list(self, saved: SavedNode, key: str, guide: Node | None) -> Builder:
        guide = guide if guide and guide.kind is Kind.LIST else None
        guides = guide.children if guide else {}
        entries: list[Builder | None] = []
        length = saved.length
        for index in map(str, range(max(length, len(guides)))):
            child, own = saved.children.get(index), guides.get(index)
            if guide and child and not own:
                self.note_extra(child, index, guide)
            entry = self._child(child, f"{key}.{index}", own) if child or own else None
            if entry is not None or child is not None or len(entries) < length:
                entries.append(entry)
        return builders.List(saved.container.example if saved.container else [], entries)

    def _dict(self, saved: SavedNode, key: str, guide: Node | None) -> Builder:
        guide = guide if guide and guide.kind is Kind.DICT else None
        guides = guide.children if guide else {}
        names = (saved.container.names if saved.container else None) or {}
        numbered = bool(guides) and all(type(child.name) is int for child in guides.values())
        # If the saved dict has keys of its own, it is another dict than the guide's.
        is_same_dict = guide is not None and (
            guides.keys() >= saved.children.keys() or drift.has_torchs_keys(guide)
        )
        entries, has_literals = [], False
        for text in {**names, **saved.children, **guides}:
            child, own = saved.children.get(text), guides.get(text)
            if child is None and (own is None or not (is_same_dict or own.leaves_a_trace)):
                continue
            if guide and child and not own:
                self.note_extra(child, text, guide)
            builder = self._child(child, f"{key}.{text}" if key else text, own, is_same_dict)
            if builder is None:
                continue
            if own or text in names:
                name = own.name if own else record.key_value(names[text], self._trusted)
            else:
                name = int(text) if numbered and looks_integer(text) else text
                has_literals = has_literals or (name is text and bool(_LITERAL.fullmatch(text)))
            entries.append((name, builder))
        return builders.Dict(key, _example(guide, saved), entries, bool(names), has_literals)


def _example(guide: Node | None, saved: SavedNode) -> Any:
    """A class that the template chose outranks the saved one."""
    if guide is not None and type(guide.value) is not dict:
        return guide.value
    return saved.container.example if saved.container and saved.container.names is not None else {}
