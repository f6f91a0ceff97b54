"""One load through a `DefaultLoadPlanner`, from `set_up_planner` to the last item.

The steps after planning are hooked on the planner object, not on its class. So they run around
a subclass's overrides, and they stay if the patches come off while the load is under way.
The template is not written to before `finish_plan`, when every rank has accepted its plan.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._containers import ABSENT
from .._errors import warn
from .._opaque import without_opaque
from .._tensors import is_a, is_meta
from .._text import listing
from . import drift, explain, ranks, recipes
from .edits import Edits
from .match import Matcher
from .outcome import Match, Rules
from .saved import Saved
from .template import Node, Template
from .template import flat as flat_key

_ATTRIBUTE = "_torchckpt_compat_load"
_SHAPE_HOOKS = ("create_local_plan", "resolve_tensor", "lookup_tensor", "transform_tensor")
Report = Callable[[str, list[str]], None]  # A rule's name, and the keys that it changed.


def overrides(planner: Any, *methods: str) -> bool:
    """Whether a subclass of `DefaultLoadPlanner`, or the object itself, replaces one of them."""
    default = sys.modules["torch.distributed.checkpoint.default_planner"].DefaultLoadPlanner
    if not isinstance(planner, default):
        return True
    kinds = type(planner).__mro__
    found = (
        vars(layer).get(m) for layer in (planner, *kinds[: kinds.index(default)]) for m in methods
    )
    return any(method is not None and type(method) is not _Hook for method in found)


class _Hook(functools.partial[Any]):
    pass


class Load:
    def __init__(self, planner: Any, state: Any, rules: Rules, report: Report) -> None:
        self.planner, self.state, self.rules, self.report = planner, state, rules, report
        self.template = Template(state)
        self.match: Match | None = None
        self._before: dict[str, Any] = {}  # The flat entries and their paths, as torch set them up.
        self._paths: dict[str, Any] = {}
        self._hooked: dict[str, Any] = {}
        self._planned = False
        self._listed: list[str] = []
        self._note: ranks.Note | None = None
        self._loaded = recipes.Loaded()
        self._pending: Counter[str] = Counter()  # Items that the assembly waits for.
        self._lock = threading.Lock()

    @staticmethod
    def of(planner: Any) -> Load | None:
        return vars(planner).get(_ATTRIBUTE)

    def set_up(self, stock: Callable[[Any], None]) -> None:
        """Runs torch's set-up on a stand-in, then points the planner at the real template."""
        # Torch asks the process group where to put a meta tensor, and fails without one.
        alone = self.template.metas and not torch.distributed.is_initialized()
        planner = self.planner
        stand_in = self.template.stand_in(lambda t: _materialised(t) if alone and is_meta(t) else t)
        # Torch's pass over nested ShardedTensors costs as much as all our planning.
        is_idle = planner.flatten_state_dict and not self.template.has_sharded_tensor
        with _swapped(
            planner, flatten_sharded_tensors=planner.flatten_sharded_tensors and not is_idle
        ):
            stock(stand_in)
        flat = planner.state_dict
        for key, value in flat.items():
            if not isinstance(value, torch.Tensor) and (node := self._node(key)) is not None:
                flat[key] = node.value
        self._before, self._paths = dict(flat), dict(planner.mappings)
        planner.original_state_dict = self.state
        if flat is stand_in:
            planner.state_dict = self.state
        setattr(planner, _ATTRIBUTE, self)
        self._hook("set_up_planner", self._start_again)
        self._hook("create_local_plan", self._create_local_plan)
        self._hook("create_global_plan", self._create_global_plan)
        self._hook("finish_plan", self._finish_plan)

    def plan(self, stock: Callable[[], Any]) -> Any:
        planner = self.planner
        if self._planned:  # Planning opens `opaque` values in the tree.
            self.template = Template(self.state)
        self._planned = True
        for key in self._listed:  # From an earlier call.
            planner.state_dict.pop(key, None)
            planner.mappings.pop(key, None)
        self.saved = Saved(planner.metadata)
        partial = bool(getattr(planner, "allow_partial_load", False))
        edits = Edits(
            self.template, (self._before, self._paths), (planner.state_dict, planner.mappings)
        )
        match = self._compare(dataclasses.replace(self.rules, partial=partial), edits)
        if match.missing and not partial:
            raise explain.missing_keys_error(match.missing, self.saved, self.template)
        mismatches = list(self._mismatches(match)) if self.rules.structure else []
        # Megatron's planner loads other shapes on purpose, where torch lets it.
        if mismatches and not overrides(planner, *_SHAPE_HOOKS):
            raise ValueError(explain.shapes_message(mismatches))
        with _swapped(planner, state_dict=match.reads, flatten_state_dict=False):
            plan = (
                stock()
            )  # Without flattening, torch's own fallback and its global flag stay idle.
        if mismatches:
            warn(f"{explain.shapes_message(mismatches)}\nOnly the overlap is loaded.")

        self.match, self._listed = match, []
        if planner.flatten_state_dict:
            self._listed = [key for key in match.reads if key not in planner.state_dict]
            planner.state_dict.update((key, match.reads[key]) for key in self._listed)
            planner.mappings.update((key, self.saved.path(key)) for key in self._listed)
        self._note = ranks.note(match, (node.key for node in edits.taken), partial)
        return plan

    def release(self) -> None:
        for name, previous in self._hooked.items():
            vars(self.planner).pop(name, None)
            if previous is not None:
                setattr(self.planner, name, previous)
        self._hooked = {}
        vars(self.planner).pop(_ATTRIBUTE, None)

    def _node(self, key: str) -> Node | None:
        if self.planner.flatten_state_dict:
            return self.template.node(key)
        return self.template.root.children.get(str(key))

    def _compare(self, rules: Rules, edits: Edits) -> Match:
        planner = self.planner
        entries = edits.unchanged
        if self.template.metas and rules.structure and not overrides(planner, "resolve_tensor"):
            # Torch 2.1 and 2.4 would "fill" a meta tensor, and leave it without data.
            entries.update({k: _materialised(v) for k, v in entries.items() if is_meta(v)})
        matcher = Matcher(self.template, self.saved, rules, edits)
        if not planner.flatten_state_dict:
            return matcher.top_level_only(direct=planner.state_dict is self.state)
        if rules.structure and is_a(planner, "_EmptyStateDictLoadPlanner") and not edits.taken:
            if getattr(planner, "keys", None) is None:
                return matcher.everything(lambda key: True)
            return matcher.everything(
                lambda key: planner._should_include_key(key, planner.metadata)
            )
        return matcher.nested()

    def _mismatches(self, match: Match) -> Iterator[tuple[str, Any, Any]]:
        for key, value in match.reads.items():
            size = getattr(self.saved.items[key], "size", None)
            differs = size is not None and isinstance(value, torch.Tensor) and size != value.size()
            if differs and not hasattr(value, "global_shape"):
                yield key, size, value.size()

    def _hook(self, name: str, step: Callable[..., Any]) -> None:
        self._hooked[name] = vars(self.planner).get(name)
        setattr(self.planner, name, _Hook(step, getattr(self.planner, name)))

    def _start_again(self, set_up_planner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.release()
        set_up_planner(*args, **kwargs)

    def _create_local_plan(self, create: Callable[..., Any]) -> Any:
        plan = create()
        return ranks.wrap(dataclasses.replace(plan), self._note) if self._note else plan

    def _create_global_plan(self, create: Callable[..., Any], global_plan: list[Any]) -> Any:
        notes = [ranks.unwrap(plan) for plan in global_plan]
        if not any(notes):
            return create(global_plan)
        saved = Saved(self.planner.metadata) if self.match is None else self.saved
        dropped = ranks.settle(global_plan, notes, saved, self.rules.drift)
        plans = create([_without(plan, keys) for plan, keys in zip(global_plan, dropped)])
        return [
            ranks.wrap(dataclasses.replace(plan), keys) if note else plan
            for plan, note, keys in zip(plans, notes, dropped)
        ]

    def _finish_plan(self, finish: Callable[..., Any], new_plan: Any) -> Any:
        dropped = ranks.unwrap(new_plan)
        if self._note and not isinstance(dropped, set):  # A subclass replaced the plan's data.
            dropped = ranks.settle([new_plan], [self._note], self.saved, self.rules.drift)[0]
            new_plan = _without(new_plan, dropped)
        try:
            self._allocate(dropped or set())
            plan = finish(new_plan)
        finally:
            self.release()
        if self.match is not None:
            self._wait_for(plan.items, self.match)
        return plan

    def _wait_for(self, items: list[Any], match: Match) -> None:
        staged = [item for item in items if item.dest_index.fqn in match.staged]
        read = {item.dest_index.fqn for item in staged}
        for key in match.fresh - read:  # A subclass took it out of the plan, so it holds no data.
            if match.reads[key].numel():
                self._loaded.values.pop(key, None)
        # Such a planner may read into a tensor of its own, and put that in our tensor's place.
        commits = match.fresh if overrides(self.planner, "commit_tensor") else set()
        keys = (item.dest_index.fqn for item in staged)
        self._pending = Counter(key for key in keys if key in commits or self.saved.is_pickle(key))
        if not self._pending:
            return self._assemble(match)
        self._hook("set_up_planner", self._start_again)
        self._hook("load_bytes", self._load_bytes)
        if commits:
            self._hook("commit_tensor", self._commit_tensor)

    def _allocate(self, dropped: set[str]) -> None:
        """Gives every tensor that will be read its memory, and meta tensors their stand-ins."""
        match, flat = self.match, self.planner.state_dict
        reads = match.reads if match else flat
        for key in match.fresh - dropped if match else ():
            flat[key] = reads[key] = torch.empty_like(reads[key], device="cpu")
        for key in match.staged - dropped if match else ():
            if self.saved.is_tensor(key):
                self._loaded.values[key] = reads[key]
        metas = self.template.metas
        filled = {id(value) for value in reads.values()} if metas else set()
        for node in metas:
            value = self._before.get(flat_key(node.path))
            value = value if id(value) in filled else reads.get(node.key)
            if isinstance(value, torch.Tensor) and not value.is_meta:
                _put(node, value)
                if node.key in flat and is_meta(flat[node.key]):
                    flat[node.key] = value

    def _load_bytes(self, load_bytes: Callable[..., None], read_item: Any, value: Any) -> None:
        """Lets the planner decode the item as usual, but into a slot of ours."""
        planner, key = self.planner, read_item.dest_index.fqn
        if key not in self._pending or self.match is None:
            return load_bytes(read_item, value)
        with self._lock:
            path, planner.mappings[key] = planner.mappings.get(key), (_ATTRIBUTE,)
            try:
                load_bytes(read_item, value)
            finally:
                planner.mappings[key] = path
                item = self.state.pop(_ATTRIBUTE, ABSENT)
            self._received(key, item if planner.flatten_state_dict else planner.state_dict[key])

    def _commit_tensor(self, commit: Callable[..., None], read_item: Any, tensor: Any) -> None:
        commit(read_item, tensor)
        key = read_item.dest_index.fqn
        with self._lock:
            if key in self._pending:
                self._received(key, self.planner.state_dict[key])

    def _received(self, key: str, value: Any) -> None:
        self._loaded.values[key] = value
        self._pending[key] -= 1
        if not self._pending[key]:
            del self._pending[key]
        if not self._pending and self.match is not None:
            self.release()
            self._assemble(self.match)

    def _assemble(self, match: Match) -> None:
        values = [(node, recipe.make(self._loaded)) for node, recipe in match.writes]
        for node in self.template.holds_opaque:
            if node.parent is not None and _get(node) is node.value:
                _put(node, without_opaque(node.value))
        parents: dict[Node, None] = {}
        for node, value in values:
            if value is not ABSENT:
                _put(node, value)
                if node.parent is not None and isinstance(node.parent.value, dict):
                    parents[node.parent] = None
        for parent in parents if match.sites else ():
            recipes.restore_key_types(parent.value, self._loaded)
        self.template.dismantle()
        for rule, keys in match.changed.items():
            self.report(rule, keys)
        if match.sites and self._loaded.unsure:
            keys = [key for key, _ in self._loaded.unsure.values()]
            warn(
                f"The keys of {listing(keys)} look like numbers or other literals, and were "
                "restored as strings: this checkpoint does not say which they were. To keep key "
                "types, save that state with torchckpt_compat.opaque()."
            )


def _get(node: Node) -> Any:
    assert node.parent is not None
    return node.parent.value[node.name]


def _put(node: Node, value: Any) -> None:
    if node.parent is None:
        node.value.clear()
        node.value.update(value)
    elif value is drift.DROP:
        node.parent.value.pop(node.name, None)
    else:
        node.parent.value[node.name] = value


def _without(plan: Any, keys: set[str]) -> Any:
    items = [item for item in plan.items if item.storage_index.fqn not in keys]
    return dataclasses.replace(plan, items=items)


def _materialised(tensor: Any) -> Any:
    mesh = getattr(tensor, "device_mesh", None)
    return torch.empty_like(tensor, device="cpu" if mesh is None else mesh.device_type)


@contextlib.contextmanager
def _swapped(planner: Any, **values: Any) -> Iterator[None]:
    previous = {name: getattr(planner, name) for name in values}
    vars(planner).update(values)
    try:
        yield
    finally:
        vars(planner).update(previous)
