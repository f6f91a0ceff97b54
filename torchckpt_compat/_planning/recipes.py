"""How values are put together once their items have been read."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from .._tensors import is_sharded
from . import drift
from .explain import missing_keys_error
from .template import Kind, Node

ABSENT: Any = object()


@dataclass
class Loaded:
    """The items that were read, by flat key."""

    values: dict[str, Any] = field(default_factory=dict)
    # Dicts that got keys such as "0", which may have been integers. By `id()`.
    unsure: dict[int, tuple[str, object]] = field(default_factory=dict)


class Recipe(Protocol):
    def make(self, loaded: Loaded) -> Any:
        """The value, or ABSENT when nothing was read for it."""


@dataclass
class Fixed:
    value: Any

    def make(self, loaded: Loaded) -> Any:
        return self.value


@dataclass
class Item:
    key: str

    def make(self, loaded: Loaded) -> Any:
        return loaded.values.get(self.key, ABSENT)


@dataclass
class Either:
    first: Recipe
    otherwise: Any

    def make(self, loaded: Loaded) -> Any:
        value = self.first.make(loaded)
        return self.otherwise if value is ABSENT else value


@dataclass
class Dict:
    key: str
    empty: Any
    entries: list[tuple[Any, Recipe]]
    untyped: bool  # Some names are strings only because their type was not saved.

    def make(self, loaded: Loaded) -> Any:
        for name, recipe in self.entries:
            if (value := recipe.make(loaded)) is not ABSENT:
                self.empty[name] = value
        if self.entries and not self.empty:
            return ABSENT
        if self.untyped:
            loaded.unsure[id(self.empty)] = self.key, self.empty
        restore_key_types(self.empty, loaded)
        return self.empty


@dataclass
class List:
    entries: list[Recipe | None]  # None is a gap, where an empty dict was saved.
    kind: type = list

    def make(self, loaded: Loaded) -> Any:
        values = [ABSENT if recipe is None else recipe.make(loaded) for recipe in self.entries]
        while values and values[-1] is ABSENT:
            values.pop()
        return self.kind({} if value is ABSENT else value for value in values) or ABSENT


@dataclass
class Both:
    """Ranks saved an item and a tree under one name, such as `{}` beside another's tensors."""

    item: Item
    tree: Recipe

    def make(self, loaded: Loaded) -> Any:
        item, tree = self.item.make(loaded), self.tree.make(loaded)
        if tree is ABSENT or item is ABSENT:
            return item if tree is ABSENT else tree
        if isinstance(item, Mapping) and isinstance(tree, Mapping):
            return {**item, **tree}
        if item is None or (isinstance(item, list) and not item):
            return tree
        raise ValueError(f"Ranks saved different structures under {self.item.key!r}.")


@dataclass
class Inside:
    """A value that was saved as, or inside, the one item `key`."""

    key: str
    rest: str | None  # The flat name below the item.
    node: Node
    kept: Container[Node]  # What a planner subclass took out of the load.
    required: bool = True
    write_through: bool = False

    def make(self, loaded: Loaded) -> Any:
        value = loaded.values.get(self.key, ABSENT)
        if value is not ABSENT and self.rest is not None:
            value = _look_up(value, self.rest)
            if value is ABSENT and self.required:
                raise missing_keys_error([f"{self.key}.{self.rest}"])
        return ABSENT if value is ABSENT else self._blend(self.node, value, self.write_through)

    def _blend(self, node: Node, value: Any, write_through: bool) -> Any:
        if node.kind is Kind.TENSOR:
            return _filled(node.value, value)
        if not node.children or not isinstance(value, (dict, list)):
            return value
        write_through = write_through and isinstance(node.value, dict) and isinstance(value, dict)
        write_through = write_through and not node.in_opaque
        names = {
            str(name): name for name in (value if isinstance(value, dict) else range(len(value)))
        }
        result = value
        for text, child in node.children.items():
            if child in self.kept:
                new = child.value
            elif text in names:
                new = self._blend(child, value[names[text]], write_through)
            else:
                continue
            if write_through:  # As a flattened checkpoint would, for whoever holds the old dict.
                node.value[child.name] = new
            if new is not value[names[text]] if text in names else isinstance(value, dict):
                result = copy.copy(value) if result is value else result
                result[names.get(text, child.name)] = new
        return result


def restore_key_types(state: Any, loaded: Loaded) -> None:
    before = [state.get("state"), state.get("milestones")]
    drift.restore_key_types(state)
    for old, new in zip(before, [state.get("state"), state.get("milestones")]):
        if old is not new:
            loaded.unsure.pop(id(old), None)


def _filled(tensor: Any, value: Any) -> Any:
    fits = isinstance(value, torch.Tensor) and value.shape == tensor.shape
    if not fits or tensor.is_meta or is_sharded(tensor) or value.layout != tensor.layout:
        return value
    tensor.detach().copy_(value.detach())
    return tensor


def _look_up(value: Any, name: str) -> Any:
    if not isinstance(value, (Mapping, list)):
        return ABSENT
    ends = [end for end, letter in enumerate(f"{name}.") if letter == "."]
    for end in reversed(ends):
        part = _child(value, name[:end])
        found = part if end == len(name) else _look_up(part, name[end + 1 :])
        if found is not ABSENT:
            return found
    return ABSENT


def _child(value: Any, text: str) -> Any:
    number = int(text) if drift.looks_integer(text) else None
    if isinstance(value, list):
        return value[number] if number is not None and 0 <= number < len(value) else ABSENT
    for name in (text, text if number is None else number):
        if name in value:
            return value[name]
    return next((part for name, part in value.items() if str(name) == text), ABSENT)
