"""Writes loaded values to the template, once every rank has accepted its plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._engine.call import logger
from .._errors import CheckpointError, warn
from .._text import listing, show
from .._torch.modules import is_extra_state
from .._torch.tensors import (
    box,
    is_dense,
    is_meta,
    is_sharded,
    local_pieces,
    overflows,
    whole_shape,
    with_memory,
)
from .._tree.containers import ABSENT, SEQUENCES, entries_of, look_up, sequence_like, with_changes
from .._tree.marks import Opaque, is_stateful, without_opaque
from .._tree.reachable import is_collection, reachable
from .._tree.tree import STATE, Kind, Node, Tree, below
from . import messages, optimizers, ranks
from .drift import DROP, comes_and_goes
from .plan import Item, LoadPlan, Whole
from .restore import Builder


@dataclass
class Loaded:
    """What a load has read for the plan's placeholders."""

    values: dict[str, Any]  # By flat key.
    overflowed: dict[str, None] = field(default_factory=dict)  # Keys whose cast lost values.
    # New tensors, by `id()`, that are filled only after `apply`. It must not look into them.
    unfilled: set[int] = field(default_factory=set)


def allocate(plan: LoadPlan, skipped: Collection[str]) -> Loaded:
    """Gives memory to each new tensor, except under the `skipped` keys, which are not read."""
    read = plan.reads.keys() - skipped
    plan.replaced = {node: key for node, key in plan.replaced.items() if key in read}
    for key in read & plan.fresh.union(plan.replaced.values()):
        if is_meta(plan.reads[key]):
            plan.reads[key] = with_memory(plan.reads[key])
    tensors = filter(plan.manifest.is_tensor, plan.staged & read)
    return Loaded({key: plan.reads[key] for key in tensors})


def note_overflow(plan: LoadPlan, loaded: Loaded, key: str, ending: str = "") -> None:
    """Refuses a value that the template's dtype cannot hold. A partial load only warns of it."""
    if not plan.rules.partial:
        raise CheckpointError(messages.overflowed([key], is_refusal=True) + ending)
    loaded.overflowed[key] = None


def replace_tensors(plan: LoadPlan) -> None:
    """Puts the tensors from `allocate` in the places of those that cannot be filled."""
    for node, key in plan.replaced.items():
        node.value = plan.reads[key]
        put(node, node.value)


def apply(plan: LoadPlan, loaded: Loaded, hand_over: Callable[[], None] = lambda: None) -> None:
    """Puts each planned value in its place, calls `hand_over`, and says what was not exact."""
    builder, merger = Builder(plan.rules.trusted, plan.rules.safe_key), _Merger(plan, loaded)
    values = list(_built_values(plan, loaded, builder))  # If one fails, none is merged.
    merged = [(node, merger.merge(node, value, source)) for node, source, value in values]
    for node in plan.template.holds_opaque:  # In an opened tuple, each mark has a node of its own.
        if node.is_leaf and node.parent and node.parent.value[node.name] is node.value:
            _assign(node.parent, node.name, without_opaque(node.value))
    for node, value in merged:
        put(node, value)
    for parent in {node.parent for node, _ in merged} if plan.extras else ():
        if parent is not None and isinstance(parent.value, dict):
            builder.restore_key_types(parent.value)
    for owner, state in merger.per_rank_objects:
        owner.load_state_dict(state)
    hand_over()
    _warn_about_casts(plan, loaded)
    if plan.resized:
        warn(
            f"The checkpoint has no value of {listing(list(dict.fromkeys(plan.resized)))} for this "
            "rank, because another number of ranks saved it. The live value is kept."
        )
    if merger.gained or merger.lost:
        warn(messages.changed_keys(merger.gained, merger.lost))
    if plan.extras and builder.untyped_keys:
        warn(messages.untyped_keys(builder.untyped_keys))


def put(node: Node, value: Any) -> None:
    """Makes `value` the node's value, in the caller's state."""
    if node.owner is not None:
        node.value = value
    elif node.parent is None:
        node.value.clear()
        node.value.update(value)
    elif value is DROP:
        node.parent.value.pop(node.name, None)
    else:
        _assign(node.parent, node.name, value)


def _assign(parent: Node, name: Any, value: Any) -> None:
    """Sets an entry. A container that cannot change, such as a tuple, is replaced by a copy."""
    if hasattr(parent.value, "__setitem__"):
        parent.value[name] = value
    elif parent.value[name] is not value:
        parent.value = with_changes(parent.value, {name: value})
        put(parent, parent.value)


def _built_values(
    plan: LoadPlan, loaded: Loaded, builder: Builder
) -> Iterator[tuple[Node, Any, Any]]:
    """Each node to write, with its placeholder and the value for that, unless none was read."""
    unsaved = optimizers.unsaved_parameters(plan.stateless, loaded.values)
    if unsaved and not plan.rules.partial:
        raise messages.missing_parameter_error(unsaved[0].key)
    yield from ((node, None, {}) for node in plan.stateless.keys() - unsaved)
    for node, source in plan.writes:
        value = source
        if type(source) is Whole:
            values = {key: loaded.values.get(key, kept) for key, kept in source.values.items()}
            value = builder.build(source._replace(values=values))
        elif type(source) is Item:
            value = loaded.values.get(source.key, ABSENT)
            if source.inside is not None and value is not ABSENT:
                value = look_up(value, source.inside)
                if value is ABSENT and source.is_required:
                    raise messages.missing_inside_error(source.key, source.inside)
        if value is not ABSENT:
            yield node, source, value


def _warn_about_casts(plan: LoadPlan, loaded: Loaded) -> None:
    """Rounded weights get a line in the log. Rounded moments and lost values get a warning."""
    if rounded := [key for key in plan.narrowed if key not in loaded.overflowed]:
        logger.info("cast to the template's narrower dtype: %s", listing(rounded))
        state = set().union(*optimizers.saved_optimizers(plan.manifest).values())
        if moments := [key for key in rounded if key in state and plan.manifest.entries[key].shape]:
            warn(
                f"The optimizer state {listing(moments)} is cast to a narrower dtype, which rounds "
                "it. To continue exactly, give the parameters the dtype that they were saved with."
            )
    if loaded.overflowed:
        warn(messages.overflowed(list(loaded.overflowed), is_refusal=False))


class _Merger:
    """Keeps the template's tensors and objects inside a saved value that replaces a container."""

    def __init__(self, plan: LoadPlan, loaded: Loaded) -> None:
        self._plan, self._loaded = plan, loaded
        self._filled: set[int] = set()  # The tensors that were copied to, by `id()`.
        self.gained: list[str] = []  # Keys that the user would want to hear about.
        self.lost: list[str] = []
        self.per_rank_objects: list[tuple[Any, Any]] = []  # Each with the state to give it.

    def merge(self, node: Node, value: Any, source: Any) -> Any:
        """What the node's value becomes, given the saved one and the placeholder that it is for."""
        if type(source) is Whole and source.guide is None:
            return value
        return self._content(node, value, is_item=type(source) is Item, is_shared=True)

    def _content(self, node: Node, value: Any, is_item: bool, is_shared: bool) -> Any:
        """`is_item` says that the value comes from one pickled item.

        With `is_shared`, whoever holds the template's dict sees the new values, as after a load
        key by key. That ends inside an `opaque`, and inside a list that was saved as one item.
        """
        if node.owner is not None and is_stateful(value):  # The object itself was pickled.
            value = value.state_dict()
        if value is node.value or value is DROP:  # It was filled in place, or is kept, or goes.
            return value if node.kind is Kind.TENSOR else without_opaque(value)
        if node.kind is Kind.PER_RANK:
            return self._share_of_this_rank(node, value)
        if node.kind is Kind.TENSOR:
            return self._filled_tensor(node, value)
        if not node.children:
            return value
        saved, is_mapping = dict(entries_of(value)), isinstance(value, Mapping)
        names = _saved_names(node, saved)
        _check_objects(node, value, names)
        if is_mapping and not node.takes_anything:
            self._note_changed_keys(node, names, saved, is_item)
            if is_item and is_shared and saved and not names:
                _warn_on_other_ranks(node)
        is_shared = is_shared and not node.takes_anything and (is_mapping or not is_item)
        parts = {}
        for child in node.children.values():
            if child in self._plan.edits.taken and (child in names or is_mapping):
                parts[names.get(child, child.name)] = child.value
            elif child in names:
                content = self._content(child, saved[names[child]], is_item, is_shared)
                if child.owner is not None:  # The object stays, and is given its state later.
                    child.value, content = content, child.owner
                parts[names[child]] = content
        if is_shared and is_mapping and isinstance(node.value, MutableMapping):
            for child, name in names.items():
                node.value[child.name] = parts[name]
        changes = {name: new for name, new in parts.items() if new is not saved.get(name, ABSENT)}
        return _with_class_of(node.value, with_changes(value, changes))

    def _note_changed_keys(
        self, node: Node, names: dict[Node, Any], saved: dict[Any, Any], is_item: bool
    ) -> None:
        """Notes the keys that a parameter group, or a dict with tensors, gains or loses."""
        if is_item:
            is_watched = node.has_tensor and node.owner is None
        else:
            is_watched = node.kind is Kind.DICT and (node.has_tensor or optimizers.is_group(node))
        if not is_watched:
            return
        for child in node.children.values():
            is_lost = child not in names and child not in self._plan.edits.taken
            if is_lost and child.leaves_a_trace and not comes_and_goes(node, str(child.name)):
                self.lost.append(child.key)
        known = set(names.values())
        gained = [str(name) for name in saved if name not in known]
        self.gained += [below(node.key, name) for name in gained if not comes_and_goes(node, name)]

    def _share_of_this_rank(self, node: Node, value: Any) -> Any:
        """What a `per_rank` value becomes: this rank's saved one, merged with the live one."""
        live = without_opaque(node.value.value)
        saved_keys = list(value) if isinstance(value, Mapping) else []
        step = ranks.share_of_this_rank(self._plan, node, saved_keys)
        if self._plan.refusal:
            raise CheckpointError(self._plan.refusal)
        if step is None:
            return live
        value = self._with_live_objects(node.key, live, value[step] if step else value)
        if value is live:
            return live
        inside = Tree({"": Opaque(live)}, STATE, ambiguous=())
        try:
            top = inside.opened(inside.root.children[""])
            return self._content(top, value, is_item=True, is_shared=False)
        finally:
            inside.dismantle()

    def _with_live_objects(self, key: str, live: Any, saved: Any) -> Any:
        """The saved `per_rank` value, with the template's objects in the places of their states."""
        if is_stateful(live):
            self.per_rank_objects.append((live, saved))
            return live
        states, changes = dict(entries_of(saved)), {}
        for name, part in entries_of(live):
            if any(map(is_stateful, reachable(part, is_collection))):
                if name not in states:
                    raise messages.missing_inside_error(key, str(name))
                changes[name] = self._with_live_objects(f"{key}.{name}", part, states[name])
        return with_changes(saved, changes)

    def _filled_tensor(self, node: Node, value: Any) -> Any:
        """The template's tensor with the saved values, or else the saved value itself."""
        tensor = node.value
        if not isinstance(value, torch.Tensor) or id(value) in self._loaded.unfilled:
            return value
        may_replace = node.takes_anything or self._plan.rules.through_torch
        in_module = any(isinstance(part.owner, torch.nn.Module) for part in node.above())
        is_cast = not may_replace or (in_module and not is_extra_state(node.key))
        if is_cast and is_dense(value) and overflows(value, tensor.dtype):
            note_overflow(self._plan, self._loaded, node.key, f" {messages.PARTLY}")
        if torch.nn.parameter.is_lazy(tensor):
            return value
        has_same_shape = whole_shape(value) == whole_shape(tensor)
        if may_replace and not (has_same_shape and value.dtype == tensor.dtype):
            return value
        if not has_same_shape:
            raise ValueError(messages.other_shapes([(node.key, value.size(), tensor.size())]))
        if is_meta(tensor) or is_meta(value):
            return value
        if tensor.is_quantized or value.is_quantized:
            return _filled_quantized(node, value)
        if value.layout != torch.strided and tensor.layout == torch.strided and not may_replace:
            value = value.to_dense()
        if not (is_dense(value) and (is_dense(tensor) or is_sharded(tensor))):
            return value
        if id(tensor) in self._filled and is_dense(tensor):  # It stands in two places.
            return tensor if torch.equal(tensor.cpu(), value.to("cpu", tensor.dtype)) else value
        self._filled.add(id(tensor))
        for corner, part in local_pieces(tensor):
            part.copy_(value.detach()[box(corner, part.shape)])
        return tensor


def _filled_quantized(node: Node, value: torch.Tensor) -> torch.Tensor:
    """Copies between two quantized tensors where that carries the scale along."""
    tensor = node.value
    if tensor.dtype != value.dtype:
        raise CheckpointError(
            f"{show(node.key)} was saved as {value.dtype}, and the template has {tensor.dtype}. "
            "A quantized tensor cannot be cast."
        )
    has_one_scale = tensor.qscheme() == value.qscheme() == torch.per_tensor_affine
    return tensor.copy_(value) if has_one_scale else value


def _saved_names(node: Node, saved: Mapping[Any, Any]) -> dict[Node, Any]:
    """Each child with the saved key that equals its own, or else prints like it."""
    by_text = {str(name): name for name in saved}
    names = {child: by_text.get(str(child.name), ABSENT) for child in node.children.values()}
    names.update({child: child.name for child in names if child.name in saved})
    return {child: name for child, name in names.items() if name is not ABSENT}


def _check_objects(node: Node, value: Any, names: dict[Node, Any]) -> None:
    """Refuses to drop a live module or optimizer, or to put a bare state dict beside one."""
    holders = [child for child in node.children.values() if child.holds_objects]
    is_longer = isinstance(value, SEQUENCES) and len(value) > len(node.children)
    if holders and (is_longer or not all(child in names for child in holders)):
        raise CheckpointError(
            f"{show(node.key)} holds objects that are loaded in place, so it must have the "
            f"saved entries. The template has {len(node.children)}, and the checkpoint "
            f"{len(list(entries_of(value)))}, with {len(names)} in common."
        )


def _with_class_of(live: Any, saved: Any) -> Any:
    """Gives a named tuple or a deque its class back. A folder records only "list" or "tuple"."""
    is_special = isinstance(live, SEQUENCES) and type(live) not in (list, tuple)
    if is_special and type(saved) is (tuple if isinstance(live, tuple) else list):
        has_room = (getattr(live, "maxlen", None) or math.inf) >= len(saved)
        return sequence_like(live, list(saved)) if has_room else saved
    return saved


def _warn_on_other_ranks(node: Node) -> None:
    """Tells each rank but the first that its dict is replaced by that of rank 0."""
    if torch.distributed.is_initialized() and torch.distributed.get_rank() > 0:
        warn(
            f"{show(node.key)} was saved as one item that has none of this rank's keys, so it now "
            "holds rank 0's. Torch 2.3 did not write the plain values of other ranks."
        )
