"""Compares a template with a checkpoint. It reads no data and changes neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._tensors import is_sharded
from . import drift, recipes
from .edits import Edits
from .outcome import Match, Rules
from .recipes import Recipe
from .saved import Place, Saved
from .sites import SiteSource
from .template import DROP, Kind, Node, Template
from .whole import Everything, Rebuilder

_OPEN = (list, type(None))


class Matcher:
    def __init__(self, template: Template, saved: Saved, rules: Rules, edits: Edits) -> None:
        self.template, self.saved, self.rules, self.edits = template, saved, rules, edits
        self.entries = edits.unchanged  # The template as this torch flattened it.
        self.match = Match()
        self._unnamed = saved.items.keys() - template.leaves.keys() - edits.added.keys()
        self._plain_dicts: list[Node] = []

    def nested(self) -> Match:
        for child in list(self.template.root.children.values()):
            self._visit(child)
        self._visit_added()
        if self.rules.structure and not self._unnamed <= self.match.reads.keys():
            self.match.namespaces = [
                node.saved_path for node in self._plain_dicts if self._unread(node)
            ]
        return self.match

    def top_level_only(self, direct: bool) -> Match:
        """For `flatten_state_dict=False`. Unless `direct`, torch loads values into a copy."""
        for node in list(self.template.root.children.values()):
            if node in self.edits.taken or (direct and node.key not in self.entries):
                continue
            if node.key in self.saved.items:
                self._read(node.key, node, exact=direct or not self.rules.structure)
            elif node.key in self.entries:
                self.match.missing.append(node.key)
        self._visit_added()
        return self.match

    def everything(self, wanted: Callable[[str], bool]) -> Match:
        """For the planner that consolidates a checkpoint, whose template torch made up."""
        for key in filter(wanted, self.saved.items):
            self.stage(key, self.template.leaves.get(key))
        recipe = Rebuilder(
            self.saved, Everything(self.match.reads.__contains__), self.rules.trusted
        )
        if built := recipe.recipe(self.saved.root, ""):
            self.match.writes.append((self.template.root, built))
        return self.match

    def _visit(self, node: Node, holder: str | None = None) -> None:
        """`holder` is a pickled item further up that may have the plain parts of `node`."""
        key, rules, saved = node.key, self.rules, self.saved
        if node in self.edits.taken:
            return
        if node.has_tensor and node.is_leaf and saved.is_tensor(key):  # By far the most common.
            self.match.reads[key] = self.destination(node)
            return
        if node.is_leaf and key in saved.items:
            return self._read(key, node, exact=node.exact or not rules.structure)
        if holder and not node.has_tensor and not self._matches(node):
            return self._pick(holder, key, node)
        if node.is_leaf:
            return self._absent(key, node)
        if saved.is_pickle(key) and self._may_be_one_item(node):
            if not node.has_tensor:
                return self._read_one_item(node)
            holder = key if rules.partial else None
        restorable = node.kind is Kind.LIST or not node.children
        if rules.structure and restorable and self._restore_whole(key, node):
            return
        if key in self.entries and not node.has_tensor and key not in self.template.leaves:
            # Torch 2.3 and earlier would stop here.
            if not rules.structure:
                return self.match.missing.append(key)
            self.match.changed["structure"].append(key)
        if not node.has_tensor and node.children and _is_first_without_tensors(node):
            self._plain_dicts.append(node)
        for child in list(node.children.values()):
            self._visit(child, holder)

    def _visit_added(self) -> None:
        for key, (value, node) in self.edits.added.items():
            if key not in self.saved.items:
                self._absent(key, node)
            elif node is None or node.exact or isinstance(value, torch.Tensor):
                self.match.reads[key] = value
            else:
                self._read(key, node, exact=not self.rules.structure)

    def _read(self, key: str, node: Node, exact: bool) -> None:
        if self.saved.is_tensor(key):
            if node.kind is Kind.TENSOR:
                self.match.reads[key] = self.destination(node)
            elif self.rules.structure or (self.rules.drift and node.name == "step"):
                if not self._restore_whole(key, node):
                    self.match.missing.append(key)
            else:
                self.match.reads[key] = node.value  # Torch refuses this, in its own words.
        elif node.kind is Kind.OPAQUE and self.rules.structure:
            self._write(node, self._inside(key, None, node))
        elif exact:
            self.match.reads[key] = node.value
        else:
            self._write(node, self.stage(key, None), "structure")

    def _absent(self, key: str, node: Node | None) -> None:
        if node is None:
            return self.match.missing.append(key)
        if node.kind is Kind.TENSOR and is_sharded(node.value) and node.key not in self.entries:
            return  # Torch leaves out a ShardedTensor of which this rank has no shard.
        restorable = node.kind not in (Kind.PLAIN, Kind.TENSOR) or isinstance(node.value, _OPEN)
        if self.rules.structure and restorable and self._restore_whole(key, node):
            return
        outcome = self.drifted(node) if self.rules.drift else None
        holder = self.saved.pickle_above(key) if self.rules.legacy else None
        if (
            holder
            and not node.has_tensor
            and self.saved.maybe_legacy
            and self._is_foreign(holder, key)
        ):
            self._pick(holder, key, node)
        elif outcome is drift.KEEP:
            self.match.changed["drift"].append(key)
        elif outcome is not None:
            self._write(node, recipes.Fixed(outcome if outcome is DROP else outcome[0]), "drift")
        elif (self.template.opened(node) if node.kind is Kind.OPAQUE else node).leaves_a_trace:
            self.match.missing.append(key)

    def _is_foreign(self, holder: str, key: str) -> bool:
        """Whether the item has no counterpart in the template, because of a rename or a nesting."""
        return key in self.edits.added or self.template.node(holder) is None

    def _may_be_one_item(self, node: Node) -> bool:
        if node.key in self.template.leaves:  # The item belongs to a key with a dot in it.
            return False
        if node.key in self.entries and not node.has_tensor:
            return True
        if self._matches(node):
            return False
        return self.rules.legacy or (self.rules.structure and not self.saved.maybe_legacy)

    def _read_one_item(self, node: Node) -> None:
        if node.key not in self.entries:
            recipe = self._inside(node.key, None, node)
            recipe.write_through = True
            self._write(node, recipe, "legacy" if self.saved.maybe_legacy else "structure")
        elif self.rules.structure and any(leaf.kind is Kind.OPAQUE for leaf in node.leaves()):
            self._write(node, self._inside(node.key, None, node))
        else:  # Torch 2.3 and earlier match it themselves.
            self._read(node.key, node, exact=node.exact or not self.rules.structure)

    def _pick(self, holder: str, key: str, node: Node) -> None:
        recipe = self._inside(holder, key[len(holder) + 1 :], node)
        is_listed = self.rules.drift and drift.outcome(node, lambda sibling: True) is not None
        recipe.required = not self.rules.partial and not is_listed and node.leaves_a_trace
        self._write(node, recipe, "legacy")

    def _inside(self, key: str, rest: str | None, node: Node) -> recipes.Inside:
        self.stage(key, None)
        for leaf in list(node.leaves()):
            if leaf.kind is Kind.OPAQUE and (leaf is node or leaf not in self.edits.taken):
                inner = self.template.opened(leaf)
                node = inner if leaf is node else node
        return recipes.Inside(key, rest, node, self.edits.taken)

    def _restore_whole(self, key: str, node: Node) -> bool:
        """Returns False where there is nothing to rebuild, and the keys match one by one."""
        is_edited = node.children and node in self.edits.touched
        if key == node.key and (is_edited or self._is_as_saved(node)):
            return False
        if self.saved.is_pickle(key) and not node.is_leaf and not self._may_be_one_item(node):
            return False
        place = self.saved.find(node.saved_path if key == node.key else (key,))
        if place is None or (not node.is_leaf and place.item in self.template.leaves):
            return False
        if node.children and self._is_as_saved(node, place):
            return False
        lenient = node.kind is Kind.OPAQUE
        guide = self.template.opened(node) if lenient else node
        source = SiteSource(self, guide, lenient)
        recipe = Rebuilder(self.saved, source, self.rules.trusted).recipe(place, key, guide)
        if recipe is None:
            return False
        self.match.sites.append(source.site)
        self._write(node, recipe, "structure" if source.reshaped else None)
        return True

    def _is_as_saved(self, node: Node, place: Place | None = None) -> bool:
        """Without `place`, answers only when the whole checkpoint has no unnamed key."""
        if node.is_leaf or self.saved.record or not self._all_saved(node):
            return False
        if not self._unnamed.isdisjoint(place.items()) if place else self._unnamed:
            return False
        # A dict that stands twice in a list cannot take two values.
        return not any(id(part.value) in self.template.repeated for part in node.walk())

    def _matches(self, node: Node) -> bool:
        return node.leaves_a_trace and self._all_saved(node)

    def _all_saved(self, node: Node) -> bool:
        return all(leaf.key in self.saved.items for leaf in node.leaves())

    def _unread(self, node: Node) -> bool:
        if not any(leaf.key in self.match.reads for leaf in node.leaves()):
            return False
        place = self.saved.find(node.saved_path)
        keys = place.items() if place else ()
        return any(key in self._unnamed and key not in self.match.reads for key in keys)

    def _write(self, node: Node, recipe: Recipe, rule: str | None = None) -> None:
        self.match.writes.append((node, recipe))
        if rule is not None:
            self.match.changed[rule].append(node.key)

    def stage(self, key: str, node: Node | None) -> recipes.Item:
        self.match.staged.add(key)
        if not self.saved.is_tensor(key):
            self.match.reads[key] = None
        elif node is not None and node.kind is Kind.TENSOR:
            self.match.reads[key] = self.destination(node)
        else:
            item = self.saved.items[key]
            self.match.reads[key] = torch.empty(
                item.size, dtype=item.properties.dtype, device="meta"
            )
            self.match.fresh.add(key)
        return recipes.Item(key)

    def destination(self, node: Node) -> Any:
        return self.entries.get(node.key, node.value)

    def drifted(self, node: Node) -> Any:
        return drift.outcome(node, lambda n: self.edits.renamed.get(n, n.key) in self.saved.items)


def _is_first_without_tensors(node: Node) -> bool:
    return node.parent is not None and (node.parent.has_tensor or node.parent.parent is None)
