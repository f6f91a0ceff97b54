"""What a planner subclass changed after `set_up_planner`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .template import Node, Path, Template, flat


class Edits:
    def __init__(self) -> None:
        self.taken: set[Node] = set()  # Renamed or removed: the template no longer speaks for it.
        self.touched: set[Node] = set()  # Taken, or above a node that is.
        self.added: dict[str, tuple[Any, Node | None]] = {}  # With the node that it fills.
        self.renamed: dict[Node, str] = {}

    @classmethod
    def between(
        cls,
        template: Template,
        before: Mapping[str, tuple[Any, Path | None]],
        entries: Mapping[str, Any],
        paths: Mapping[str, Path],
    ) -> Edits:
        """Compares the planner's flat entries and paths with what torch set up."""
        edits, same = cls(), set()
        for key, (value, path) in before.items():
            node = template.node(key)
            if node is None:
                continue
            now = entries.get(key, edits)
            if (now is value or now is node.value) and paths.get(key) == path:
                same.add(key)
            else:
                edits._take(node)
        for key, value in entries.items():
            if key not in same:
                node = template.node(flat(paths[key])) if key in paths else None
                edits.added[key] = value, node
                if node is not None:
                    edits.renamed[node] = key
        if edits.taken:
            edits._take_empty_neighbours(template.root)
        return edits

    def _take(self, node: Node) -> None:
        self.taken.add(node)
        self.touched.update((node, *node.above()))

    def _take_empty_neighbours(self, node: Node) -> bool:
        """An empty dict has no flat key to remove, so it goes when all around it have gone.

        Returns whether any key under `node` remains.
        """
        if node in self.taken:
            return False
        if node not in self.touched:
            return node.leaves_a_trace
        remaining = [self._take_empty_neighbours(child) for child in node.children.values()]
        if not any(remaining):
            self.taken.update(node.children.values())
        return any(remaining)
