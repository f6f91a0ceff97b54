"""Compares a template with a checkpoint. It reads no data and changes neither."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._opaque import without_opaque
from .._tensors import is_sharded
from . import drift, recipes
from .edits import Edits
from .recipes import Recipe
from .saved import Place, Saved
from .template import Kind, Node, Path, Template
from .whole import Everything, Rebuilder

_OPEN = (list, type(None))


@dataclass(frozen=True)
class Rules:
    legacy: bool  # Containers that torch 2.3 saved as one item.
    structure: bool  # Lists, empty dicts, None, opaque and key types.
    drift: bool
    partial: bool = False


@dataclass
class Site:
    """A value that is restored whole."""

    key: str
    was_empty: bool
    extras: list[str] = field(default_factory=list)  # Saved keys that the template does not name.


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


class Matcher:
    def __init__(
        self,
        template: Template,
        saved: Saved,
        rules: Rules,
        entries: Mapping[str, Any],
        edits: Edits,
    ) -> None:
        """`entries` is the template as this torch flattened it."""
        self.template, self.saved, self.rules = template, saved, rules
        self.entries, self.edits = entries, edits
        self.match = Match()
        self._unnamed = saved.items.keys() - template.leaves.keys() - edits.added.keys()
        self._plain_dicts: list[Node] = []

    def nested(self) -> Match:
        for child in list(self.template.root.children.values()):
            self._visit(child)
        self._visit_added()
        if self.rules.structure and not self._unnamed <= self.match.reads.keys():
            self.match.namespaces = [node.path for node in self._plain_dicts if self._unread(node)]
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
            self._stage(key, self.template.leaves.get(key))
        recipe = Rebuilder(self.saved, Everything(self.match.reads.__contains__))
        if built := recipe.recipe(self.saved.root, ""):
            self.match.writes.append((self.template.root, built))
        return self.match

    def _visit(self, node: Node, holder: str | None = None) -> None:
        """`holder` is a pickled item further up that may have the plain parts of `node`."""
        key, rules, saved = node.key, self.rules, self.saved
        if node in self.edits.taken:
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
            self._write(node, self._stage(key, None), "structure")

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
            self._write(
                node, recipes.Fixed(outcome if outcome is drift.DROP else outcome[0]), "drift"
            )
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
        self._stage(key, None)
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
        place = self.saved.find(node.path if key == node.key else (key,))
        if place is None or (not node.is_leaf and place.item in self.template.leaves):
            return False
        if node.children and self._is_as_saved(node, place):
            return False
        lenient = node.kind is Kind.OPAQUE
        guide = self.template.opened(node) if lenient else node
        source = _SiteSource(self, guide, lenient)
        recipe = Rebuilder(self.saved, source).recipe(place, key, guide)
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
        place = self.saved.find(node.path)
        keys = place.items() if place else ()
        return any(key in self._unnamed and key not in self.match.reads for key in keys)

    def _write(self, node: Node, recipe: Recipe, rule: str | None = None) -> None:
        self.match.writes.append((node, recipe))
        if rule is not None:
            self.match.changed[rule].append(node.key)

    def _stage(self, key: str, node: Node | None) -> recipes.Item:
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


class _SiteSource:
    """Decides about the items of one value that is restored whole."""

    def __init__(self, matcher: Matcher, guide: Node, lenient: bool) -> None:
        self._matcher, self._lenient = matcher, lenient
        self._own = {leaf.key: leaf for leaf in guide.leaves()}
        self.site = Site(guide.key, was_empty=guide.is_leaf or not self._own)
        self.reshaped = lenient
        items = matcher.saved.items
        # A partial load keeps a list's tensors that the checkpoint lacks, as stock torch does.
        self._keep = (
            matcher.rules.partial
            and not lenient
            and any(leaf.has_tensor and leaf.key not in items for leaf in self._own.values())
        )

    def item(self, key: str, guide: Node | None) -> Recipe | None:
        matcher, own = self._matcher, self._own.get(key)
        named_elsewhere = key in matcher.template.leaves or key in matcher.edits.added
        if own is None and named_elsewhere and key != self.site.key and guide is None:
            return None
        if own is not None and own.kind is Kind.OPAQUE:
            own = matcher.template.opened(own)
        if matcher.saved.is_tensor(key) and own is not None and own.kind is Kind.TENSOR:
            other_shape = self._lenient and own.value.shape != matcher.saved.items[key].size
            own = None if other_shape else own
        recipe = matcher._stage(key, own)
        if own is None or key in matcher.match.fresh:
            self.site.extras.append(key)
            self.reshaped = True
        guide = own or guide
        if guide is not None and guide.has_tensor and matcher.saved.is_pickle(key):
            return recipes.Inside(key, None, guide, ())
        return recipe

    def unsaved(self, guide: Node) -> Recipe | None:
        matcher = self._matcher
        if not guide.leaves_a_trace:
            return None if matcher.saved.record else recipes.Fixed(guide.value)
        if guide.is_leaf and guide.key in matcher.saved.items:  # Saved with another nesting.
            return self.item(guide.key, guide)
        outcome = matcher.drifted(guide)
        if outcome is not None and not matcher.rules.drift:
            matcher.match.missing.append(guide.key)
        elif outcome is not None:
            matcher.match.changed["drift"].append(guide.key)
            if outcome is not drift.KEEP:
                return None if outcome is drift.DROP else recipes.Fixed(outcome[0])
        elif not self._keeps(guide):
            self.reshaped = True
            return None
        return recipes.Fixed(without_opaque(guide.value))

    def _keeps(self, guide: Node) -> bool:
        in_group = guide.parent is not None and drift.is_group(guide.parent)
        return self._keep or (self._matcher.rules.partial and in_group)
