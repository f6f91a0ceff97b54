"""Plans one load through a `DefaultLoadPlanner`, from `set_up_planner` to `finish_plan`.

The template is not written to before `finish_plan`, when every rank has accepted its plan.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import warn
from .._tensors import is_a, is_meta
from . import explain, ranks
from .assembly import Assembly, Report
from .edits import Edits
from .hooks import Hooks, overrides, swapped
from .match import Matcher
from .outcome import Match, Rules
from .saved import Saved
from .template import Node, Template
from .template import flat as flat_key

_ATTRIBUTE = "_torchckpt_compat_load"
_SHAPE_HOOKS = ("create_local_plan", "resolve_tensor", "lookup_tensor", "transform_tensor")


class Load:
    def __init__(self, planner: Any, state: Any, rules: Rules, report: Report) -> None:
        self.planner, self.state, self.rules, self.report = planner, state, rules, report
        self.template = Template(state)
        self.match: Match | None = None
        self._before: dict[str, Any] = {}  # The flat entries and their paths, as torch set them up.
        self._paths: dict[str, Any] = {}
        self.hooks = Hooks(planner)
        self._planned = False
        self._listed: list[str] = []
        self._note: ranks.Note | None = None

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
        is_needed = planner.flatten_sharded_tensors and not is_idle
        with swapped(planner, flatten_sharded_tensors=is_needed):
            stock(stand_in)
        flat = planner.state_dict
        for key, value in flat.items():
            if not isinstance(value, torch.Tensor) and (node := self._node(key)) is not None:
                flat[key] = node.value
        self._before, self._paths = dict(flat), dict(planner.mappings)
        planner.original_state_dict = self.state
        if flat is stand_in:
            planner.state_dict = self.state
        self.hooks.add("create_local_plan", self._create_local_plan)
        self.hooks.add("create_global_plan", self._create_global_plan)
        self.hooks.add("finish_plan", self._finish_plan)
        self.hooks.remember(_ATTRIBUTE, self)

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
        # Without flattening, torch's own fallback and its global flag stay idle.
        with swapped(planner, state_dict=match.reads, flatten_state_dict=False):
            plan = stock()
        if mismatches:
            warn(f"{explain.shapes_message(mismatches)}\nOnly the overlap is loaded.")

        self.match, self._listed = match, []
        if planner.flatten_state_dict:
            self._listed = [key for key in match.reads if key not in planner.state_dict]
            planner.state_dict.update((key, match.reads[key]) for key in self._listed)
            planner.mappings.update((key, self.saved.path(key)) for key in self._listed)
        self._note = ranks.note(match, (node.key for node in edits.taken), partial)
        return plan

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
        assembly = self.match and Assembly(
            self.planner, self.template, self.saved, self.match, self.report
        )
        try:
            if assembly:
                assembly.allocate(dropped or set())
            self._replace_metas()
            plan = finish(new_plan)
        finally:
            self.hooks.release()
        if assembly:
            assembly.wait_for(plan.items)
        return plan

    def _replace_metas(self) -> None:
        """Puts a real tensor in the place of each meta tensor that will be read."""
        flat = self.planner.state_dict
        reads = self.match.reads if self.match else flat
        filled = {id(value) for value in reads.values()} if self.template.metas else set()
        for node in self.template.metas:
            value = self._before.get(flat_key(node.path))
            value = value if id(value) in filled else reads.get(node.key)
            if isinstance(value, torch.Tensor) and not value.is_meta:
                node.put(value)
                if is_meta(flat.get(node.key)):
                    flat[node.key] = value


def _without(plan: Any, keys: set[str]) -> Any:
    items = [item for item in plan.items if item.storage_index.fqn not in keys]
    return dataclasses.replace(plan, items=items)


def _materialised(tensor: Any) -> Any:
    mesh = getattr(tensor, "device_mesh", None)
    return torch.empty_like(tensor, device="cpu" if mesh is None else mesh.device_type)
