"""How values are put together once their items have been read."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from .._containers import ABSENT, look_up
from .._errors import warn
from .._tensors import is_sharded
from .._text import show
from . import drift
from .explain import missing_inside_error
from .template import Kind, Node


@dataclass
class Loaded:
    """The items that were read, by flat key."""

    values: dict[str, Any] = field(default_factory=dict)
    # Dicts that got keys such as "0", which may have been integers. By `id()`.
    unsure: dict[int, tuple[str, object]] = field(default_factory=dict)
    filled: set[int] = field(default_factory=set)  # Tensors of the template, by `id()`.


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
    # The template's own dict. Its keys get their values too, for whoever holds it.
    mirror: Any = None

    def make(self, loaded: Loaded) -> Any:
        for name, recipe in self.entries:
            if (value := recipe.make(loaded)) is not ABSENT:
                self.empty[name] = value
        if self.entries and not self.empty:
            return ABSENT
        if self.untyped:
            loaded.unsure[id(self.empty)] = self.key, self.empty
        restore_key_types(self.empty, loaded)
        for name in list(self.mirror or ()):
            if name in self.empty:
                self.mirror[name] = self.empty[name]
        return self.empty


@dataclass
class List:
    entries: list[Recipe | None]  # None is a gap, where an empty dict was saved.
    kind: type = list

    def make(self, loaded: Loaded) -> Any:
        values = [ABSENT if recipe is None else recipe.make(loaded) for recipe in self.entries]
        for index, recipe in enumerate(self.entries):
            if recipe is not None and values[index] is ABSENT:  # It belongs to another rank.
                del values[index:]
                break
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
            value = look_up(value, self.rest)
            if value is ABSENT and self.required:
                raise missing_inside_error(self.key, self.rest)
        if self.write_through and isinstance(value, Mapping):
            _check_rank(self.node, value)
        return (
            ABSENT if value is ABSENT else self._blend(self.node, value, self.write_through, loaded)
        )

    def _blend(self, node: Node, value: Any, write_through: bool, loaded: Loaded) -> Any:
        if node.kind is Kind.TENSOR:
            return _filled(node.value, value, loaded.filled)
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
                new = self._blend(child, value[names[text]], write_through, loaded)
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


def _check_rank(node: Node, saved: Mapping[Any, Any]) -> None:
    is_foreign = saved and node.children and node.children.keys().isdisjoint(map(str, saved))
    if is_foreign and torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        warn(
            f"{show(node.key)} was saved as one item that has none of this rank's keys, so it now "
            "holds rank 0's. Torch 2.3 did not write the plain values of other ranks."
        )


def _filled(tensor: Any, value: Any, filled: set[int]) -> Any:
    """The template's tensor, if it can hold the saved one exactly."""
    if not isinstance(value, torch.Tensor) or tensor.is_meta or is_sharded(tensor):
        return value
    if (value.shape, value.dtype, value.layout) != (tensor.shape, tensor.dtype, tensor.layout):
        return value
    if id(tensor) in filled:
        return tensor if torch.equal(tensor.cpu(), value.cpu()) else value
    filled.add(id(tensor))
    tensor.detach().copy_(value.detach())
    return tensor
