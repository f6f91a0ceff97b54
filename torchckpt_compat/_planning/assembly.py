"""The part of a load that writes to the template, once every rank has accepted its plan."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .._containers import ABSENT
from .._errors import warn
from .._opaque import without_opaque
from .._text import listing
from . import recipes
from .hooks import Hooks, overrides
from .outcome import Match
from .saved import Saved
from .template import Template

_SLOT = "_torchckpt_compat_item"
Report = Callable[[str, list[str]], None]  # A rule's name, and the keys that it changed.


class Assembly:
    def __init__(
        self, planner: Any, template: Template, saved: Saved, match: Match, report: Report
    ) -> None:
        self._planner, self._template, self._saved = planner, template, saved
        self._match, self._report = match, report
        self._hooks, self._lock = Hooks(planner), threading.Lock()
        self._loaded = recipes.Loaded()
        self._pending: Counter[str] = Counter()  # Items that the recipes wait for.

    def allocate(self, dropped: set[str]) -> None:
        """Gives memory to the tensors that the template did not have."""
        reads = self._match.reads
        for key in self._match.fresh - dropped:
            self._planner.state_dict[key] = reads[key] = torch.empty_like(reads[key], device="cpu")
        tensors = filter(self._saved.is_tensor, self._match.staged - dropped)
        self._loaded.values.update((key, reads[key]) for key in tensors)

    def wait_for(self, items: list[Any]) -> None:
        """Runs the recipes after the last of the final plan's items that they need."""
        match = self._match
        keys = [item.dest_index.fqn for item in items if item.dest_index.fqn in match.staged]
        for key in match.fresh.difference(keys):  # A subclass took it out, so it holds no data.
            if match.reads[key].numel():
                self._loaded.values.pop(key, None)
        # Such a planner may read into a tensor of its own, and put that in our tensor's place.
        commits = match.fresh if overrides(self._planner, "commit_tensor") else set()
        self._pending = Counter(key for key in keys if key in commits or self._saved.is_pickle(key))
        if not self._pending:
            return self._assemble()
        self._hooks.add("load_bytes", self._load_bytes)
        if commits:
            self._hooks.add("commit_tensor", self._commit_tensor)

    def _load_bytes(self, load_bytes: Callable[..., None], read_item: Any, value: Any) -> None:
        """Lets the planner decode the item as usual, but into a slot of ours."""
        planner, key = self._planner, read_item.dest_index.fqn
        if key not in self._pending:
            return load_bytes(read_item, value)
        with self._lock:
            path, planner.mappings[key] = planner.mappings.get(key), (_SLOT,)
            try:
                load_bytes(read_item, value)
            finally:
                planner.mappings[key] = path
                item = self._template.root.value.pop(_SLOT, ABSENT)
            self._received(key, item if planner.flatten_state_dict else planner.state_dict[key])

    def _commit_tensor(self, commit: Callable[..., None], read_item: Any, tensor: Any) -> None:
        commit(read_item, tensor)
        key = read_item.dest_index.fqn
        with self._lock:
            if key in self._pending:
                self._received(key, self._planner.state_dict[key])

    def _received(self, key: str, value: Any) -> None:
        self._loaded.values[key] = value
        self._pending[key] -= 1
        if not self._pending[key]:
            del self._pending[key]
        if not self._pending:
            self._hooks.release()
            self._assemble()

    def _assemble(self) -> None:
        match, loaded = self._match, self._loaded
        values = [(node, recipe.make(loaded)) for node, recipe in match.writes]
        for node in self._template.holds_opaque:
            if node.parent is not None and node.parent.value[node.name] is node.value:
                node.put(without_opaque(node.value))
        for node, value in values:
            if value is not ABSENT:
                node.put(value)
        for parent in {node.parent for node, _ in values} if match.sites else ():
            if parent is not None and isinstance(parent.value, dict):
                recipes.restore_key_types(parent.value, loaded)
        self._template.dismantle()
        for rule, keys in match.changed.items():
            self._report(rule, keys)
        if match.sites and loaded.unsure:
            keys = [key for key, _ in loaded.unsure.values()]
            warn(
                f"The keys of {listing(keys)} look like numbers or other literals, and were "
                "restored as strings: this checkpoint does not say which they were. To keep key "
                "types, save that state with torchckpt_compat.opaque()."
            )
