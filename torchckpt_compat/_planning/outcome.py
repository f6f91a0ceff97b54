"""What goes into a comparison of template and checkpoint, and what comes out."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from .recipes import Recipe
from .template import Node, Path


@dataclass(frozen=True)
class Rules:
    legacy: bool  # Containers that torch 2.3 saved as one item.
    structure: bool  # Lists, empty dicts, None, opaque and key types.
    drift: bool
    trusted: bool  # Whether a dict key that the record holds as a pickle may be unpickled.
    partial: bool = False


@dataclass
class Site:
    """A value that is restored whole."""

    key: str
    was_empty: bool
    extras: list[str] = field(default_factory=list)  # Saved keys that the template does not name.
    # Those that stand beside the template's tensors, in a dict that it could select from.
    optional: list[str] = field(default_factory=list)


@dataclass
class Match:
    reads: dict[str, Any] = field(default_factory=dict)  # Flat key -> its destination.
    fresh: set[str] = field(default_factory=set)  # Tensors that have yet to be allocated.
    staged: set[str] = field(default_factory=set)  # Items that go to a recipe.
    writes: list[tuple[Node, Recipe]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    namespaces: list[Path] = field(default_factory=list)  # Tensor-free, with unread keys.
    changed: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By rule.
