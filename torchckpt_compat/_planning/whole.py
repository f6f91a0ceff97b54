"""Rebuilds a saved value whole, with the template's value at that place as a guide.

The guide lends its tensors, key types and container types, and its empty dicts, of which a
checkpoint keeps no trace. The guide's containers keep their keys and their length.
"""

from __future__ import annotations

import re
from collections.abc import Callable, MutableMapping
from typing import Any, Protocol

from .._containers import emptied, looks_integer
from . import drift, layout, recipes
from .recipes import Recipe
from .saved import Place, Saved
from .template import Kind, Node

# What `str` makes of a key that is no string.
_LITERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|None|True|False|\(.*,.*\)")


class Source(Protocol):
    """Decides about the single items of a value."""

    mirrors: bool  # Whether the guide's dicts get the values of their own keys as well.

    def item(self, key: str, guide: Node | None) -> Recipe | None:
        """The recipe for a saved item, or None to leave it out."""

    def unsaved(self, guide: Node, related: bool) -> Recipe | None:
        """The recipe for a part of the guide that has no saved place, or None to drop it.

        `related` says that the dict around it is the saved one, with keys added.
        """


class Everything:
    """Takes each item that `wanted` accepts, for a load without a template."""

    mirrors = False

    def __init__(self, wanted: Callable[[str], bool] = lambda key: True) -> None:
        self._wanted = wanted

    def item(self, key: str, guide: Node | None) -> Recipe | None:
        return recipes.Item(key) if self._wanted(key) else None

    def unsaved(self, guide: Node, related: bool) -> Recipe | None:
        return None


class Rebuilder:
    def __init__(self, saved: Saved, source: Source, trusted: bool) -> None:
        self._saved, self._source, self._trusted = saved, source, trusted

    def recipe(self, place: Place, key: str, guide: Node | None = None) -> Recipe | None:
        self._saved.check(place, key)
        return self._value(place, key, guide)

    def _value(self, place: Place, key: str, guide: Node | None) -> Recipe | None:
        item = None if place.item is None else self._source.item(place.item, guide)
        if place.item is not None and (not place.children or (guide and guide.is_leaf)):
            return item
        tree = (self._list if place.is_list else self._dict)(place, key, guide)
        return recipes.Both(item, tree) if isinstance(item, recipes.Item) else tree

    def _child(
        self, place: Place | None, key: str, guide: Node | None, related: bool = False
    ) -> Recipe | None:
        recipe = None if place is None else self._value(place, key, guide)
        if guide is None:
            return recipe
        if recipe is None:
            return self._source.unsaved(guide, related)
        return recipes.Either(recipe, guide.value)  # Other ranks may turn out to own the items.

    def _list(self, place: Place, key: str, guide: Node | None) -> Recipe:
        guides = guide.children if guide and guide.kind is Kind.LIST else {}
        entries: list[Recipe | None] = []
        length = place.length
        for index in map(str, range(max(length, len(guides)))):
            child, own = place.children.get(index), guides.get(index)
            entry = self._child(child, f"{key}.{index}", own) if child or own else None
            if entry is None and child is None and len(entries) >= length:
                break
            entries.append(entry)
        is_tuple = place.container is not None and place.container[0] == "tuple"
        return recipes.List(entries, tuple if is_tuple else list)

    def _dict(self, place: Place, key: str, guide: Node | None) -> Recipe:
        guide = guide if guide and guide.kind is Kind.DICT else None
        guides = guide.children if guide else {}
        names: dict[str, Any] = {}
        if place.container is not None and isinstance(place.container[1], list):
            names = {layout.key_text(k): k for k in place.container[1]}
            names = {text: layout.key_value(k, self._trusted) for text, k in names.items()}
        numbered = bool(guides) and all(type(child.name) is int for child in guides.values())
        # If the saved dict has keys of its own, it is another dict than the guide's.
        related = guide is not None and (
            guides.keys() >= place.children.keys() or _is_torchs(guide)
        )
        entries, untyped = [], False
        for text in {**names, **place.children, **guides}:
            child, own = place.children.get(text), guides.get(text)
            if child is None and (own is None or not (related or own.leaves_a_trace)):
                continue
            recipe = self._child(child, f"{key}.{text}" if key else text, own, related)
            if recipe is None:
                continue
            name = own.name if own else names.get(text, text)
            if not own and text not in names:
                name = int(text) if numbered and looks_integer(text) else text
                untyped = untyped or (name is text and bool(_LITERAL.fullmatch(text)))
            entries.append((name, recipe))
        is_mirrored = guide and self._source.mirrors and isinstance(guide.value, MutableMapping)
        mirror = guide.value if guide and is_mirrored else None
        return recipes.Dict(key, _empty_like(guide, place), entries, untyped, mirror)


def _is_torchs(node: Node) -> bool:
    return drift.is_group(node) or drift.is_scheduler(node.children)


def _empty_like(guide: Node | None, place: Place) -> Any:
    if guide is not None and isinstance(guide.value, dict) and type(guide.value) is not dict:
        return emptied(guide.value)
    return layout.empty_mapping(place.container[0], place.container[2]) if place.container else {}
