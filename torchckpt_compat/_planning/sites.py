"""The rules for the single items of a value that is restored whole."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._opaque import without_opaque
from . import drift, recipes
from .outcome import Site
from .recipes import Recipe
from .template import DROP, Kind, Node

if TYPE_CHECKING:
    from .match import Matcher


class SiteSource:
    def __init__(self, matcher: Matcher, guide: Node, lenient: bool) -> None:
        """`lenient` is for `opaque`, where the template asks for whatever was saved."""
        self._matcher, self._lenient = matcher, lenient
        self._own = {leaf.key: leaf for leaf in guide.leaves()}
        self.site = Site(guide.key, was_empty=guide.is_leaf or not self._own)
        self.reshaped, self.mirrors = lenient, not lenient
        self._is_partial = matcher.rules.partial and not lenient
        unsaved = (leaf for leaf in self._own.values() if leaf.key not in matcher.saved.items)
        self._lacks_tensors = any(leaf.has_tensor for leaf in unsaved)

    def item(self, key: str, guide: Node | None) -> Recipe | None:
        matcher, own = self._matcher, self._own.get(key)
        named_elsewhere = key in matcher.template.leaves or key in matcher.edits.added
        if own is None and guide is None and named_elsewhere:
            return None
        if own is not None and own.kind is Kind.OPAQUE:
            own = matcher.template.opened(own)
        if self._lenient and own is not None and own.kind is Kind.TENSOR:
            own = own if self._fits(own, key) else None
        recipe = matcher.stage(key, own)
        if own is None or key in matcher.match.fresh:
            self.site.extras.append(key)
            self.site.optional += [key] if guide is None and self._is_beside_tensors(key) else []
            self.reshaped = True
        guide = own or guide
        if guide is not None and guide.has_tensor and matcher.saved.is_pickle(key):
            return recipes.Inside(key, None, guide, ())
        return recipe

    def unsaved(self, guide: Node, related: bool) -> Recipe | None:
        matcher = self._matcher
        if not guide.leaves_a_trace:
            return None if matcher.saved.record else recipes.Fixed(guide.value)
        if guide.is_leaf and guide.key in matcher.saved.items:  # Saved with another nesting.
            return self.item(guide.key, guide)
        outcomes = [matcher.drifted(leaf) for leaf in guide.leaves()]
        if all(outcome is not None for outcome in outcomes):
            return self._drifted(guide, outcomes[0])
        if self._is_partial and (related or self._lacks_tensors or drift.is_group(guide)):
            return recipes.Fixed(without_opaque(guide.value))
        # A list may be shorter, but a model in a list must not lose a weight in silence.
        if not self._lenient and guide.parent is not None and guide.parent.kind is Kind.DICT:
            tensors = [leaf.key for leaf in guide.leaves() if leaf.has_tensor]
            matcher.match.missing += [key for key in tensors if key not in matcher.saved.items]
        self.reshaped = True
        return None

    def _drifted(self, guide: Node, outcome: object) -> Recipe | None:
        match = self._matcher.match
        (match.changed["drift"] if self._matcher.rules.drift else match.missing).append(guide.key)
        if outcome is DROP:
            return None
        return recipes.Fixed(outcome[0] if isinstance(outcome, tuple) else guide.value)

    def _fits(self, tensor: Node, key: str) -> bool:
        if not self._matcher.saved.is_tensor(key):
            return True
        item = self._matcher.saved.items[key]
        return (item.size, item.properties.dtype) == (tensor.value.shape, tensor.value.dtype)

    def _is_beside_tensors(self, key: str) -> bool:
        template = self._matcher.template
        while "." in key:
            key = key.rpartition(".")[0]
            if (node := template.node(key)) is not None:
                return node.kind is Kind.DICT and node.has_tensor
        return False
