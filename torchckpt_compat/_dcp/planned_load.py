"""Takes one load through a `DefaultLoadPlanner`, from `set_up_planner` to its last item.

`PlannedLoad` makes the plan, and does not write to the template before `finish_plan`, when every
rank has accepted its own. `Assembly` then collects what torch's reader delivers, and applies it.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .._errors import CheckpointError, warn
from .._formats.metadata import manifest_of
from .._plan import apply, messages, moments, ranks
from .._plan.edits import Edits
from .._plan.match import Matcher
from .._plan.plan import LoadPlan, Rules
from .._text import listing, show
from .._torch.dcp import consolidated_keys
from .._torch.tensors import Piece, agree, is_meta, is_sharded, local_pieces, overflows, with_memory
from .._tree.containers import ABSENT
from .._tree.tree import DCP, Kind, Node, Tree
from .recognise import Hook, overrides, swapped

if TYPE_CHECKING:
    from io import BytesIO

    from torch.distributed.checkpoint import DefaultLoadPlanner, ReadItem
    from torch.distributed.checkpoint import LoadPlan as TorchPlan

COMMITTED_KEYS = "_torchckpt_compat_commits"  # On a planner: the keys that need `commit_tensor`.
Report = Callable[[str, list[str]], None]  # Called with a rule's name and the keys it changed.

_ATTRIBUTE = "_torchckpt_compat_load"
_MESSAGE = "torchckpt_compat"  # Its key in a torch plan's `planner_data`.
_SLOT = "_torchckpt_compat_item"
_SHAPE_HOOKS = ("create_local_plan", "resolve_tensor", "lookup_tensor", "transform_tensor")


class PlannedLoad:
    """Hooks on one planner that make a `LoadPlan` and settle it with the other ranks."""

    def __init__(
        self, planner: DefaultLoadPlanner, state: Any, rules: Rules, report: Report
    ) -> None:
        self._planner, self.state, self._rules, self._report = planner, state, rules, report
        self._objects = _objects_being_loaded()
        self._template = self._new_tree()
        self._plan: LoadPlan | None = None
        self._flat_values: dict[str, Any] = {}  # As torch set them up, before any subclass's edits.
        self._flat_paths: dict[str, Any] = {}
        self.hooks = InstanceHooks(planner)
        self._has_planned = False
        self._added_keys: list[str] = []  # Those that we put into the planner's flat state dict.
        self._note: ranks.Note | None = None

    @staticmethod
    def of(planner: DefaultLoadPlanner) -> PlannedLoad | None:
        """The load that the planner has been set up for and has not finished, if any."""
        return vars(planner).get(_ATTRIBUTE)

    def set_up(self, stock: Callable[[Any], None]) -> None:
        """Runs torch's set-up on a stand-in, then points the planner at the real template."""
        planner, template = self._planner, self._template
        # Torch asks the process group where to put a meta tensor, and fails without one.
        is_alone = bool(template.metas) and not torch.distributed.is_initialized()
        stand_in = _stand_in(template.root, with_memory_for_metas=is_alone)
        # Torch's pass over nested ShardedTensors costs as much as all our planning.
        is_idle = planner.flatten_state_dict and not template.has_sharded_tensor
        flattens_shards = planner.flatten_sharded_tensors and not is_idle
        with swapped(planner, flatten_sharded_tensors=flattens_shards):
            stock(stand_in)
        values = planner.state_dict
        for key, value in values.items():
            if not isinstance(value, torch.Tensor) and (node := self._node(key)) is not None:
                values[key] = node.value
        self._flat_values, self._flat_paths = dict(values), dict(planner.mappings)
        planner.original_state_dict = self.state
        if values is stand_in:
            planner.state_dict = self.state
        self.hooks.add("create_local_plan", self._create_local_plan)
        self.hooks.add("create_global_plan", self._create_global_plan)
        self.hooks.add("finish_plan", self._finish_plan)
        self.hooks.remember(_ATTRIBUTE, self)

    def plan(self, stock: Callable[[], TorchPlan]) -> TorchPlan:
        """Makes our plan, and has torch turn its reads into read items."""
        planner = self._planner
        if self._has_planned:  # Planning opens `opaque` values in the tree.
            self._template = self._new_tree()
        self._has_planned = True
        for key in self._added_keys:
            planner.state_dict.pop(key, None)
            planner.mappings.pop(key, None)
        plan = self._compare()
        # Megatron's planner loads other shapes on purpose, where torch lets it.
        plan.raise_if_refused(not plan.rules.structure or overrides(planner, *_SHAPE_HOOKS))
        # Without flattening, torch's own fallback and its global flag stay idle.
        with swapped(planner, state_dict=plan.reads, flatten_state_dict=False):
            read_items = stock()
        if plan.mismatched and plan.rules.structure:
            warn(messages.other_shapes(plan.mismatched, "Only the overlap is loaded."))
        if kept := listing(plan.kept_optimizers):
            warn(
                f"{kept} was saved for other parameters, so the partial load keeps its live state."
            )

        self._plan, self._added_keys, self._note = plan, [], ranks.note(plan)
        if planner.flatten_state_dict:
            self._added_keys = [key for key in plan.reads if key not in planner.state_dict]
            planner.state_dict.update((key, plan.reads[key]) for key in self._added_keys)
            planner.mappings.update((key, plan.manifest.path(key)) for key in self._added_keys)
        return read_items

    def _new_tree(self) -> Tree:
        """The template's tree, with each object's state marked as such."""
        template = Tree(self.state, DCP)
        for node in template.root_and_containers() if self._objects else ():
            node.state_of = self._objects.get(id(node.value))
        return template

    def _node(self, key: str) -> Node | None:
        """The template's node for a key of the planner's `state_dict`."""
        if self._planner.flatten_state_dict:
            return self._template.node(key)
        return self._template.root.children.get(str(key))

    def _compare(self) -> LoadPlan:
        """Matches the template with the metadata, in the way that the planner asks for."""
        planner, template = self._planner, self._template
        partial = bool(getattr(planner, "allow_partial_load", False))
        rules = dataclasses.replace(self._rules, partial=partial)
        then, now = (self._flat_values, self._flat_paths), (planner.state_dict, planner.mappings)
        edits = Edits(template, then, now)
        manifest = manifest_of(planner.metadata)
        matcher = Matcher(template, manifest, rules, edits)
        if not planner.flatten_state_dict:
            return matcher.top_level_only(is_direct=planner.state_dict is self.state)
        wanted = consolidated_keys(planner)
        if wanted is not None and rules.structure and not edits.taken:
            return matcher.everything(wanted)
        misfits = dict(moments.reordered_optimizers(template, manifest)) if rules.optimizers else {}
        return matcher.nested(misfits)

    def _create_local_plan(self, create: Callable[[], TorchPlan]) -> TorchPlan:
        plan = create()
        return _with_message(plan, self._note) if self._note else plan

    def _create_global_plan(
        self, create: Callable[..., list[TorchPlan]], global_plan: list[TorchPlan]
    ) -> list[TorchPlan]:
        """Takes the ranks' notes off their plans, and answers with the keys to leave out."""
        notes = [_take_message(plan) for plan in global_plan]
        if not any(notes):
            return create(global_plan)
        dropped = self._settle(global_plan, notes)
        plans = create([_without(plan, keys) for plan, keys in zip(global_plan, dropped)])
        return [
            _with_message(plan, keys) if note else plan
            for plan, note, keys in zip(plans, notes, dropped)
        ]

    def _settle(self, plans: list[TorchPlan], notes: list[ranks.Note | None]) -> list[set[str]]:
        manifest = self._plan.manifest if self._plan else manifest_of(self._planner.metadata)
        reads = [{item.storage_index.fqn for item in plan.items} for plan in plans]
        return ranks.settle(reads, notes, manifest, ignore_drift=self._rules.drift)

    def _finish_plan(self, finish: Callable[..., TorchPlan], new_plan: TorchPlan) -> TorchPlan:
        """Hands the final read items to an `Assembly`."""
        dropped = _take_message(new_plan)
        if self._note and not isinstance(dropped, set):  # A subclass replaced the plan's data.
            dropped = self._settle([new_plan], [self._note])[0]
            new_plan = _without(new_plan, dropped)
        try:
            final_plan = finish(new_plan)
        finally:
            self.hooks.release()
        if self._plan is not None:
            Assembly(self._planner, self._plan, self._report).start(final_plan.items, dropped or ())
        else:  # A subclass made the plan alone, so it gets the tensors that torch allocated.
            targets = set(map(id, self._planner.state_dict.values()))
            for node in self._template.metas:
                tensor = self._flat_values.get(node.key)
                if isinstance(tensor, torch.Tensor) and id(tensor) in targets:
                    apply.put(node, tensor)
        return final_plan


class Assembly:
    """Hooks on one planner that collect the items of a plan, and apply it after the last.

    Most tensors are not waited for: they are read into place, before or after that moment.
    """

    def __init__(self, planner: DefaultLoadPlanner, plan: LoadPlan, report: Report) -> None:
        self._planner, self._plan, self._report = planner, plan, report
        self._hooks, self._lock = InstanceHooks(planner), threading.Lock()
        self._loaded = apply.Loaded({})
        self._pending: Counter[str] = Counter()  # The items that the plan waits for, by key.
        # The saved dtype of each tensor that is examined before it goes to its place.
        self._examined: dict[str, torch.dtype] = {}
        self._targets: dict[int, torch.Tensor] = {}  # Where those go, by the read item's `id()`.
        # For each key of a tied tensor, what all its keys have filled so far. They share one list.
        self._filled: dict[str, list[tuple[str, Piece]]] = {}

    def start(self, items: list[ReadItem], dropped: Collection[str]) -> None:
        """Allocates the new tensors that the final read items fill, and waits for what it must."""
        planner, plan = self._planner, self._plan
        if not plan.rules.structure or overrides(planner, "resolve_tensor"):  # It may fill none.
            plan.replaced = {n: k for n, k in plan.replaced.items() if not is_meta(plan.reads[k])}
        self._loaded = apply.allocate(plan, {*dropped, *_unread_new_tensors(plan, items)})
        apply.replace_tensors(plan)
        planner.state_dict.update(self._loaded.values)
        planner.state_dict.update((key, plan.reads[key]) for key in plan.replaced.values())

        # Such a planner may read into a tensor of its own, and put that in our tensor's place.
        has_own_commit = overrides(planner, "commit_tensor")
        commits = set(plan.fresh) if has_own_commit else plan.fresh & plan.awaited
        commits.update(key for key, target in plan.reads.items() if _is_quantized(target))
        if plan.rules.structure and not overrides(planner, "resolve_tensor", "commit_tensor"):
            compares_ties = plan.rules.reader_commits and not plan.rules.partial
            for keys in plan.tied_keys() if compares_ties else ():
                filled: list[tuple[str, Piece]] = []
                self._filled |= dict.fromkeys(keys, filled)
            keys = [*plan.keys_that_can_overflow(), *self._filled]
            self._examined = {key: plan.manifest.entries[key].dtype for key in keys}
        commits.update(self._examined)
        self._loaded.unfilled = {id(plan.reads[key]) for key in plan.fresh - commits}
        awaited = commits.union(filter(plan.manifest.is_pickle, plan.staged))
        self._pending = Counter(filter(awaited.__contains__, (i.dest_index.fqn for i in items)))
        if not self._pending:
            return self._apply()
        self._hooks.add("load_bytes", self._load_bytes)
        if commits:
            self._hooks.add("commit_tensor", self._commit_tensor)
            self._hooks.add("resolve_tensor", self._resolve_tensor)
            self._hooks.remember(COMMITTED_KEYS, commits)

    def _load_bytes(
        self, load_bytes: Callable[..., None], read_item: ReadItem, value: BytesIO
    ) -> None:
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
                item = self._plan.template.root.value.pop(_SLOT, ABSENT)
            self._received(key, item if planner.flatten_state_dict else planner.state_dict[key])

    def _resolve_tensor(
        self, resolve: Callable[..., torch.Tensor], read_item: ReadItem
    ) -> torch.Tensor:
        """Has a tensor that must be examined read into new memory, in its saved dtype."""
        target, key = resolve(read_item), read_item.dest_index.fqn
        if key not in self._examined:
            return target
        self._targets[id(read_item)] = target.detach()
        return torch.empty(target.shape, dtype=self._examined[key], device="cpu")

    def _commit_tensor(
        self, commit: Callable[..., None], read_item: ReadItem, tensor: torch.Tensor
    ) -> None:
        """Copies an examined tensor into its place, and counts the item as received."""
        key = read_item.dest_index.fqn
        if (target := self._targets.pop(id(read_item), None)) is not None:
            if overflows(tensor, target.dtype):
                apply.note_overflow(self._plan, self._loaded, key, f" {messages.PARTLY}")
            with self._lock:
                if key in self._filled:
                    self._require_agreement(read_item, tensor, target)
                tensor = target.copy_(tensor)
        commit(read_item, tensor)
        with self._lock:
            if key in self._pending:
                target = self._planner.state_dict[key]
                if _is_quantized(target) and _is_quantized(tensor):
                    _take_scale(key, target, tensor)
                self._received(key, target)

    def _require_agreement(
        self, item: ReadItem, values: torch.Tensor, target: torch.Tensor
    ) -> None:
        """Refuses values for a tied tensor that differ from what another key has put there."""
        key, shard = item.dest_index.fqn, item.dest_index.offset or (0,) * target.dim()
        corner = tuple(map(operator.add, shard, item.dest_offsets))
        new, filled = Piece(corner, values.to(target.dtype)), self._filled[key]
        for other, piece in filled:
            if not agree(piece, new):
                message = messages.untied([other, key], is_refusal=True)
                raise CheckpointError(f"{message} {messages.PARTLY}")
        if not any(at == corner and part.shape == target.shape for _, (at, part) in filled):
            filled.append((key, Piece(corner, target)))

    def _received(self, key: str, value: Any) -> None:
        """Keeps an item's value, and applies the plan if it was the last."""
        self._loaded.values[key] = value
        self._pending[key] -= 1
        if not self._pending[key]:
            del self._pending[key]
        if not self._pending:
            self._hooks.release()
            self._apply()

    def _apply(self) -> None:
        for rule, keys in self._plan.changed.items():
            self._report(rule, keys)
        try:
            apply.apply(self._plan, self._loaded)
        finally:
            self._plan.template.dismantle()


class Slot:
    """Every release treats a `Stateful` well enough: it asks for the state and hands it back."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, value: Any) -> None:
        self.value = value


def _objects_being_loaded() -> dict[int, object]:
    """The objects that the running `dcp.load` has asked for their state, by that state's `id()`.

    Only its frame has them. A wrapper would miss a `load` that was imported by name before us.
    """
    loader = "torch.distributed.checkpoint.state_dict_loader"
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "load" and frame.f_globals.get("__name__") == loader:
            given = frame.f_locals["state_dict"]
            states = frame.f_locals.get("stateful_sd") or frame.f_locals.get("statetful_sd", {})
            pairs = ((given[key], state) for key, state in states.items())
            return {
                id(state): value
                for value, state in pairs
                if value is not state and type(value) is not Slot
            }
    return {}


def _is_quantized(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_quantized


def _take_scale(key: str, target: torch.Tensor, filled: torch.Tensor) -> None:
    """Gives a quantized tensor the saved scale, which torch's reader sets only on a view of it."""
    if filled.shape != target.shape:
        raise ValueError(f"{key} is quantized and was saved in shards, each with its own scale.")
    target.copy_(filled.clone())


def _unread_new_tensors(plan: LoadPlan, items: list[ReadItem]) -> Iterator[str]:
    """The keys of the new tensors that no read item fills. To fill a part is an error."""
    keys = plan.fresh.union(plan.replaced.values())
    covered: Counter[str] = Counter()
    for item in items if keys else ():
        covered[item.dest_index.fqn] += math.prod(item.lengths)
    for key in keys:
        tensor = plan.reads[key]
        parts = [piece.tensor for piece in local_pieces(tensor)] if is_sharded(tensor) else [tensor]
        if covered[key] < sum(part.numel() for part in parts):
            if covered[key] or not plan.manifest.entries[key].chunks:
                raise CheckpointError(
                    f"The saved chunks of {show(key)} do not cover the tensor, so a part of it "
                    "would hold no data. The checkpoint is probably damaged."
                )
            yield key


def _stand_in(node: Node, with_memory_for_metas: bool) -> Any:
    """A copy for torch's `set_up_planner`, which overwrites values that it does not know."""
    if node.kind is Kind.TENSOR:
        needs_memory = with_memory_for_metas and is_meta(node.value)
        return with_memory(node.value) if needs_memory else node.value
    parts = {part.name: _stand_in(part, with_memory_for_metas) for part in node.children.values()}
    return None if node.is_leaf else parts if node.kind is Kind.DICT else list(parts.values())


def _with_message(plan: TorchPlan, message: object) -> TorchPlan:
    """The plan with a message for another rank, beside whatever a subclass put there."""
    return dataclasses.replace(plan, planner_data={_MESSAGE: message, "other": plan.planner_data})


def _take_message(plan: TorchPlan) -> Any:
    """Takes our message off a plan, and returns it or None."""
    data = getattr(plan, "planner_data", None)
    if not (type(data) is dict and _MESSAGE in data):
        return None
    plan.planner_data = data["other"]
    return data[_MESSAGE]


def _without(plan: TorchPlan, keys: set[str]) -> TorchPlan:
    """The plan without the read items for these saved keys."""
    items = [item for item in plan.items if item.storage_index.fqn not in keys]
    return dataclasses.replace(plan, items=items)


class InstanceHooks:
    """The hooks on one load planner."""

    def __init__(self, planner: DefaultLoadPlanner) -> None:
        self._planner = planner
        self._previous: dict[str, Any] = {}

    def add(self, name: str, step: Callable[..., Any]) -> None:
        """`step` receives the method that it replaces, and then that method's arguments."""
        if not self._previous:  # A planner that is used again must not finish this load.
            self._set("set_up_planner", self._start_again)
        self._set(name, step)

    def remember(self, name: str, value: Any) -> None:
        """Sets an attribute that goes when the hooks go."""
        self._previous.setdefault(name, vars(self._planner).get(name))
        setattr(self._planner, name, value)

    def release(self) -> None:
        for name, previous in self._previous.items():
            vars(self._planner).pop(name, None)
            if previous is not None:
                setattr(self._planner, name, previous)
        self._previous = {}

    def _set(self, name: str, step: Callable[..., Any]) -> None:
        self.remember(name, Hook(step, getattr(self._planner, name)))

    def _start_again(self, set_up_planner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.release()
        set_up_planner(*args, **kwargs)
