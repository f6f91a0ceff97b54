"""Writes loaded values to the template, once every rank has accepted its plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch

from .._errors import CheckpointError, warn
from .._text import listing, show
from .._torch.tensors import box, is_dense, is_meta, is_sharded, local_pieces, whole_shape
from .._tree.containers import ABSENT, SEQUENCES, entries_of, sequence_like, with_changes
from .._tree.opaque import without_opaque
from .._tree.stateful import is_stateful
from .._tree.tree import Kind, Node
from . import explain
from .builders import InsideItem, Item, Loaded
from .drift import DROP
from .plan import LoadPlan


def allocate(plan: LoadPlan, dropped: Collection[str]) -> Loaded:
    """Gives memory to the tensors that the template did not have, and notes all staged tensors.

    `dropped` has the keys that this rank leaves to others.
    """
    for key in plan.fresh.difference(dropped):
        plan.reads[key] = torch.empty_like(plan.reads[key], device="cpu")
    tensors = filter(plan.manifest.is_tensor, plan.staged.difference(dropped))
    return Loaded({key: plan.reads[key] for key in tensors})


def apply(plan: LoadPlan, loaded: Loaded) -> None:
    """Builds each value and puts it in its place. Stateful objects then load their state."""
    values = [(node, builder, builder.build(loaded)) for node, builder in plan.writes]
    merger = _Merger(plan)
    merged = [
        (node, merger.content(node, value, is_one_item=type(builder) in (Item, InsideItem)))
        for node, builder, value in values
        if value is not ABSENT
    ]
    for node in plan.template.holds_opaque:
        if node.parent is not None and node.parent.value[node.name] is node.value:
            _assign(node.parent, node.name, without_opaque(node.value))
    for node, value in merged:
        put(node, value)
    for parent in {node.parent for node, _ in merged} if plan.subtrees else ():
        if parent is not None and isinstance(parent.value, dict):
            loaded.restore_key_types(parent.value)
    _hand_to_owners(plan.template.root)
    gained = [name for name, key in plan.gained.items() if key in loaded.values]
    if gained or plan.lost:
        warn(explain.changed_keys_message(gained, plan.lost))
    if plan.subtrees and loaded.untyped:
        warn(explain.untyped_keys_message([key for key, _ in loaded.untyped.values()]))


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
    if not isinstance(parent.value, tuple):
        parent.value[name] = value
    elif parent.value[name] is not value:
        parent.value = with_changes(parent.value, {name: value})
        put(parent, parent.value)


def _hand_to_owners(node: Node) -> None:
    """Innermost first, since an object's state may hold other objects."""
    for child in node.children.values():
        if child.children or child.owner is not None:
            _hand_to_owners(child)
    if node.owner is not None:
        node.owner.load_state_dict(node.value)


class _Merger:
    """Keeps the template's tensors and objects inside a saved value that replaces a container."""

    def __init__(self, plan: LoadPlan) -> None:
        self._kept, self._may_replace_tensors = plan.kept, plan.rules.through_torch
        self._filled: set[int] = set()

    def content(self, node: Node, value: Any, is_one_item: bool, is_shared: bool = True) -> Any:
        """What the node's value becomes, given the saved one.

        Whoever holds one of the template's dicts sees the new values, as after a load key by key.
        That does not go for the dicts in an `opaque`, nor in a list that was saved as one item.
        """
        if node.owner is not None and is_stateful(value):  # The object itself was pickled.
            value = value.state_dict()
        if value is node.value or value is DROP:
            return value
        if node.kind is Kind.TENSOR:
            return self._filled_tensor(node, value)
        if not node.children:
            return value
        saved, is_mapping = dict(entries_of(value)), isinstance(value, Mapping)
        names = _pairs(node, saved)
        self._check_objects(node, value, names)
        if is_one_item and is_shared and is_mapping and not node.in_opaque:
            _check_rank(node, names, value)
        is_shared = is_shared and not node.in_opaque and (is_mapping or not is_one_item)
        parts = {}
        for child in node.children.values():
            if child in self._kept and (child in names or is_mapping):
                parts[names.get(child, child.name)] = child.value
            elif child in names:
                content = self.content(child, saved[names[child]], is_one_item, is_shared)
                parts[names[child]] = _in_place_of(child, content)
        if is_shared and is_mapping and isinstance(node.value, MutableMapping):
            for child, name in names.items():
                node.value[child.name] = parts[name]
        changes = {name: new for name, new in parts.items() if new is not saved.get(name, ABSENT)}
        return _of_class(node.value, with_changes(value, changes))

    def _check_objects(self, node: Node, value: Any, names: dict[Node, Any]) -> None:
        """A live module or optimizer must be neither dropped nor joined by a bare state dict."""
        holders = [child for child in node.children.values() if child.holds_objects]
        is_longer = isinstance(value, SEQUENCES) and len(value) > len(node.children)
        if holders and (is_longer or not all(child in names for child in holders)):
            raise CheckpointError(
                f"The checkpoint has other entries under {show(node.key)} than the template, so "
                f"{listing([child.key for child in holders])} cannot be loaded in place."
            )

    def _filled_tensor(self, node: Node, value: Any) -> Any:
        """The template's tensor with the saved values, or else the saved tensor."""
        tensor = node.value
        if not (isinstance(value, torch.Tensor) and is_dense(value)) or is_meta(tensor):
            return value
        is_exact = (whole_shape(tensor), tensor.dtype) == (value.shape, value.dtype)
        may_replace = node.in_opaque or self._may_replace_tensors
        if not (is_dense(tensor) or is_sharded(tensor)) or (may_replace and not is_exact):
            return value
        if whole_shape(tensor) != value.shape:
            shapes = node.key, value.shape, torch.Size(whole_shape(tensor))
            raise ValueError(explain.shapes_message([shapes]))
        if id(tensor) in self._filled and is_dense(tensor):  # It stands in two places.
            return tensor if torch.equal(tensor.cpu(), value.to("cpu", tensor.dtype)) else value
        self._filled.add(id(tensor))
        for corner, part in local_pieces(tensor):
            part.copy_(value.detach()[box(corner, part.shape)])
        return tensor


def _in_place_of(node: Node, content: Any) -> Any:
    """A stateful object stays where it is, and is given its state later."""
    if node.owner is None:
        return content
    node.value = content
    return node.owner


def _of_class(own: Any, saved: Any) -> Any:
    """A folder records only "list" or "tuple", so a named tuple or a deque takes its class back."""
    is_special = isinstance(own, SEQUENCES) and type(own) not in (list, tuple)
    if is_special and type(saved) is (tuple if isinstance(own, tuple) else list):
        return sequence_like(own, list(saved))
    return saved


def _pairs(node: Node, saved: Mapping[Any, Any]) -> dict[Node, Any]:
    """Each child with the saved key that is its own, or that prints like it."""
    by_text = {str(name): name for name in saved}
    names = {child: by_text.get(str(child.name), ABSENT) for child in node.children.values()}
    names.update({child: child.name for child in names if child.name in saved})
    return {child: name for child, name in names.items() if name is not ABSENT}


def _check_rank(node: Node, names: dict[Node, Any], saved: Mapping[Any, Any]) -> None:
    distributed = torch.distributed
    if saved and not names and distributed.is_initialized() and distributed.get_rank() > 0:
        warn(
            f"{show(node.key)} was saved as one item that has none of this rank's keys, so it now "
            "holds rank 0's. Torch 2.3 did not write the plain values of other ranks."
        )
