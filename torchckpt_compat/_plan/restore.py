"""Restores a saved list or dict whole, in the place of the template's value, which is its guide.

`Restore` decides while planning which entries to read, and which parts of the guide stay. Once
they are read, `Builder` puts them together in the shape that the manifest describes. The guide
lends its tensors, the types of its keys and containers, and its empty dicts, of which a checkpoint
without a record keeps no trace.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from .._formats import record
from .._formats.manifest import SavedNode
from .._torch.tensors import is_meta
from .._tree.containers import ABSENT, emptied, looks_integer, sequence_like
from .._tree.tree import Kind, Node, below
from . import drift, ranks
from .optimizers import is_group
from .plan import Extras, Item, LoadPlan, SafeKey, Whole

# What `str` makes of a key that is no string.
_LITERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?|None|True|False|\(.*,.*\)")


class Restore:
    """Plans one whole value: for each key, to fill a tensor, make one, keep a value or refuse."""

    def __init__(self, plan: LoadPlan, guide: Node, may_shrink: bool) -> None:
        """With `may_shrink`, tensors that were not saved are dropped."""
        self._plan, self._guide, self._entries = plan, guide, plan.manifest.entries
        self._leaves = {leaf.key: leaf for leaf in guide.leaves()}
        self._may_shrink = may_shrink or guide.takes_anything
        unsaved = (leaf for key, leaf in self._leaves.items() if key not in self._entries)
        self._lacks_tensors = any(leaf.has_tensor for leaf in unsaved)
        self._values: dict[str, Any] = {}
        self._extras = Extras(guide.key, was_empty=guide.is_leaf or not self._leaves)
        self.is_reshaped = guide.takes_anything  # Whether the value gains or loses anything.

    def placeholder_for(self, saved: SavedNode) -> Item | Whole:
        """Adds the value's reads to the plan, and returns what stands for it until then."""
        self._visit(saved, self._guide)
        self._extras.is_all_new = self._values.keys().isdisjoint(self._leaves)
        self._plan.extras.append(self._extras)
        if saved.key is not None and _is_entry(saved, self._guide):
            return Item(saved.key)
        return Whole(saved, self._guide, self._values)

    def _visit(self, saved: SavedNode, guide: Node | None) -> None:
        """Plans a saved node and all below it, in the order of the guide."""
        if guide is not None and guide.kind is Kind.PER_RANK:
            return self._read_share(saved, guide)
        if saved.key is not None:
            self._read(saved.key, guide)
        if _is_entry(saved, guide):
            return
        guides = _guides(saved, guide)
        if (safe_key := self._plan.rules.safe_key) and saved.container:
            for step, stored in (saved.container.names or {}).items():
                if type(stored) is list and step not in guides:
                    safe_key(*stored)  # It may refuse, which must come before the first write.
        # In a list, a saved dict with keys that the guide lacks is another dict than the guide's.
        is_same_dict = guides.keys() >= saved.children.keys() or drift.has_torchs_keys(guide)
        is_same_dict = is_same_dict or self._guide.kind is Kind.DICT
        holds_objects = saved.is_list and any(part.holds_objects for part in guides.values())
        for step in list({**guides, **saved.children}):
            child, part = saved.children.get(step), guides.get(step)
            if child is not None:
                self._extras.surplus += child.keys() if holds_objects and part is None else ()
                self._visit(child, part)
            elif part is not None and (saved.is_list or is_same_dict or part.leaves_a_trace):
                self._keep_or_drop(part, is_same_dict and not saved.is_list)

    def _read_share(self, saved: SavedNode, guide: Node) -> None:
        """Reads this rank's part of a `per_rank` value, which `apply` copies to the live one."""
        keys = [] if saved.key is None else [saved.key]  # In one item, `apply` finds the part.
        step = None if keys else ranks.share_of_this_rank(self._plan, guide, list(saved.children))
        if step is not None:
            keys = list((saved.children[step] if step else saved).keys())
        for key in keys:
            self._plan.stage(key)
            self._plan.awaited.add(key)
            self._values[key] = ABSENT

    def _read(self, key: str, guide: Node | None) -> None:
        """Reads an entry into the guide's tensor with that key, or else as a new value."""
        plan, leaf = self._plan, self._leaves.get(key)
        is_named_elsewhere = key in plan.template.leaves or key in plan.edits.added
        if leaf is None and guide is None and is_named_elsewhere:
            return
        if leaf is not None and leaf.kind in (Kind.OPAQUE, Kind.BUNDLE):
            leaf = plan.template.opened_fully(leaf)
        if leaf is not None and leaf.takes_anything and not self._can_take(leaf, key):
            leaf = None
        if leaf is not None and leaf.kind is Kind.PER_RANK:
            plan.awaited.add(key)
        plan.stage(key, leaf)
        self._values[key] = ABSENT
        if leaf is None or key in plan.fresh:
            self.is_reshaped = True
            self._extras.keys.append(key)
            if guide is None and self._is_beside_tensors(key):
                self._extras.optional.append(key)

    def _keep_or_drop(self, guide: Node, is_same_dict: bool) -> None:
        """Decides about a part of the guide that was not saved, and notes it if it is missing."""
        plan = self._plan
        if not guide.leaves_a_trace and guide.owner is None:
            if not plan.manifest.has_structure:
                self._values[guide.key] = guide.value
            return
        if guide.is_leaf and guide.key in self._entries:  # It was saved with another nesting.
            return self._read(guide.key, guide)
        defaults = [drift.value_for(leaf, plan.was_saved) for leaf in guide.leaves()]
        if all(default is not ABSENT for default in defaults):
            (plan.changed["drift"] if plan.rules.drift else plan.missing).append(guide.key)
            value = defaults[0] if defaults else drift.KEEP
            if value is not drift.DROP:
                self._values[guide.key] = guide.value if value is drift.KEEP else value
            return
        required = [] if self._may_shrink else self._required_keys(guide)
        is_partial = plan.rules.partial and not self._may_shrink
        if is_partial and (is_same_dict or self._lacks_tensors or required):
            plan.missing += [leaf.key for leaf in guide.leaves()]
            self._values[guide.key] = guide.value
        else:
            plan.missing += required
            if guide.parent is self._guide and self._guide.kind is Kind.DICT:
                self._extras.lost.append(guide.key)
            self.is_reshaped = True

    def _required_keys(self, guide: Node) -> list[str]:
        """The unsaved keys that must not be dropped: a list may shrink, but not lose a weight."""
        leaves = [leaf for leaf in guide.leaves() if leaf.key not in self._entries]
        has_marks = any(leaf.kind is Kind.PER_RANK for leaf in leaves)
        if is_group(guide) or guide.holds_objects or has_marks:
            return [leaf.key for leaf in leaves]
        in_dict = guide.parent is not None and guide.parent.kind is Kind.DICT
        renamed = self._plan.manifest.renamed_from
        return [leaf.key for leaf in leaves if (in_dict and leaf.has_tensor) or leaf.key in renamed]

    def _can_take(self, node: Node, key: str) -> bool:
        """False for a tensor that cannot hold the entry exactly as it was saved."""
        entry, tensor = self._entries[key], node.value
        if node.kind is not Kind.TENSOR:
            return True
        if torch.nn.parameter.is_lazy(tensor) or is_meta(tensor):
            return False
        return entry.is_pickle or (entry.shape, entry.dtype) == (tensor.shape, tensor.dtype)

    def _is_beside_tensors(self, key: str) -> bool:
        """Whether the template's nearest container above the key is a dict with tensors."""
        while "." in key:
            key = key.rpartition(".")[0]
            if (node := self._plan.template.node(key)) is not None:
                return node.kind is Kind.DICT and node.has_tensor
        return False


class Builder:
    """Builds saved values in new containers from their entries. It never touches a guide.

    >>> top = SavedNode()
    >>> top.reach(("history", 1, "loss")).key = "history.1.loss"
    >>> Builder(trusted=False).build(Whole(top, None, {"history.1.loss": 0.5}))
    {'history': [{}, {'loss': 0.5}]}
    """

    def __init__(self, trusted: bool, safe_key: SafeKey | None = None) -> None:
        """The arguments say what becomes of a pickled dict key, as they do in `Rules`."""
        self._trusted, self._safe_key = trusted, safe_key
        self._values: Mapping[str, Any] = {}
        self._untyped: dict[int, tuple[str, object]] = {}  # By `id()`, which the dict keeps valid.

    @property
    def untyped_keys(self) -> list[str]:
        """The flat keys of the dicts that got keys such as "0", which may have been integers."""
        return [key or "the top" for key, _ in self._untyped.values()]

    def build(self, whole: Whole) -> Any:
        """The value, or ABSENT if none of its entries was read."""
        self._values = whole.values
        return self._build(whole.saved, whole.guide.key if whole.guide else "", whole.guide)

    def _key_for(self, stored: Any) -> Any:
        """The dict key for its form in the record."""
        if self._safe_key and type(stored) is list:
            return self._safe_key(*stored)
        return record.key_value(stored, self._trusted)

    def restore_key_types(self, state: Any) -> None:
        """Turns keys into integers in those dicts of `state` that are known to have such keys."""
        for old in drift.restore_key_types(state):
            self._untyped.pop(id(old), None)

    def _build(self, saved: SavedNode, key: str, guide: Node | None) -> Any:
        """The value of a saved node, whose flat key is `key`. ABSENT if nothing of it was read."""
        item = ABSENT if saved.key is None else self._values.get(saved.key, ABSENT)
        if _is_entry(saved, guide):
            return item
        tree = self._list(saved, key, guide) if saved.is_list else self._dict(saved, key, guide)
        if tree is ABSENT or item is ABSENT:
            return item if tree is ABSENT else tree
        # Ranks saved an item and a tree under one name, such as `{}` beside another's tensors.
        if isinstance(item, Mapping) and isinstance(tree, Mapping):
            return {**item, **tree}
        if item is None or (isinstance(item, list) and not item):
            return tree
        raise ValueError(f"Ranks saved different structures under {saved.key!r}.")

    def _part(self, saved: SavedNode | None, key: str, guide: Node | None) -> Any:
        """One value of a container. Where other ranks own its entries, the guide's stays."""
        if saved is None:
            return ABSENT if guide is None else self._values.get(guide.key, ABSENT)
        value = self._build(saved, key, guide)
        return guide.value if value is ABSENT and guide is not None else value

    def _list(self, saved: SavedNode, key: str, guide: Node | None) -> Any:
        """A sequence of the saved class, or ABSENT if it would be empty."""
        guides, length, values = _guides(saved, guide), saved.length, []
        for index in range(max(length, len(guides))):
            child = saved.children.get(str(index))
            value = self._part(child, below(key, str(index)), guides.get(str(index)))
            if value is ABSENT and child and not self._values.keys().isdisjoint(child.keys()):
                break  # The list ends before the first entry that is left to another rank.
            if value is not ABSENT or index < length:
                values.append(value)
        while values and values[-1] is ABSENT:
            values.pop()
        values = [{} if value is ABSENT else value for value in values]  # A gap was an empty dict.
        example = saved.container.example if saved.container else []
        return sequence_like(example, values) if values else ABSENT

    def _dict(self, saved: SavedNode, key: str, guide: Node | None) -> Any:
        """A mapping whose keys have the guide's types, or else the recorded ones."""
        guides = _guides(saved, guide)
        recorded = (saved.container.names if saved.container else None) or {}
        is_numbered = bool(guides) and all(type(part.name) is int for part in guides.values())
        result = emptied(_example_dict(saved, guide))
        for step in {**recorded, **saved.children, **guides}:
            value = self._part(saved.children.get(step), below(key, step), guides.get(step))
            if value is ABSENT:
                continue
            if step in guides:
                result[guides[step].name] = value
            elif step in recorded:
                result[self._key_for(recorded[step])] = value
            elif is_numbered and looks_integer(step):
                result[int(step)] = value
            else:
                result[step] = value
                if _LITERAL.fullmatch(step):
                    self._untyped[id(result)] = key, result
        if not recorded:
            self.restore_key_types(result)
        return ABSENT if saved.children and not result else result


def _is_entry(saved: SavedNode, guide: Node | None) -> bool:
    """Whether the node's entry is all of its value. A leaf does not ask for more."""
    return saved.key is not None and (not saved.children or (guide is not None and guide.is_leaf))


def _guides(saved: SavedNode, guide: Node | None) -> dict[str, Node]:
    """The guide's children, if it is the same kind of container as the saved one."""
    kind = Kind.LIST if saved.is_list else Kind.DICT
    return guide.children if guide is not None and guide.kind is kind else {}


def _example_dict(saved: SavedNode, guide: Node | None) -> Mapping[Any, Any]:
    """A mapping of the class to build. A class that the template chose outranks the saved one."""
    if guide is not None and guide.kind is Kind.DICT and type(guide.value) is not dict:
        return guide.value
    return saved.container.example if saved.container and saved.container.names is not None else {}
