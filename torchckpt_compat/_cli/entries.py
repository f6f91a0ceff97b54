"""Describes the parts of an outline, where tensors and DCP items are still on disk."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._formats.manifest import Entry
from .._tree.rules import STATE
from .._tree.tree import Kind, Node, Tree


def is_pickled(value: Any) -> bool:
    """Whether it is a DCP item that holds some Python value."""
    return type(value) is Entry and value.shape is None


def tree_of(value: Any) -> Node:
    """The same leaves that a save and a load see. Keys that print alike all stay."""
    tree = Tree(value, STATE, ambiguous=())
    return (Tree(value, STATE, ambiguous=tree.collisions) if tree.collisions else tree).root


def ends(top: Node) -> Iterator[Node]:
    """The leaves, and the empty dicts below the top."""
    is_empty_top = top.kind is Kind.DICT and not top.children
    return (node for node in top.walk() if not node.children and not is_empty_top)
