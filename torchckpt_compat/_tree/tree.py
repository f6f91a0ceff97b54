"""Nested state as a tree of nodes, each with its path and its flat key.

A leaf rule says where the nesting ends:

| Value                                        | `DCP`     | `STATE`   |
|----------------------------------------------|-----------|-----------|
| Any mapping                                  | container | container |
| A list with a mapping or a tensor in it      | container | container |
| A tuple, deque or `UserList` with one in it  | leaf      | container |
| A sequence of plain values, or anything else | leaf      | leaf      |

A value that only `STATE` opens is a *bundle*: DCP pickles it as one item, tensors and all.
"""

from __future__ import annotations

import math
from collections import UserList, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple, Union

import torch

from .._text import show
from .._torch.tensors import identity, is_a, is_sharded
from .containers import MAX_DEPTH, SCALARS, SEQUENCES, entries_of
from .marks import Opaque, PerRank
from .reachable import is_collection, reachable

Path = tuple[Union[str, int], ...]
_NO_CHILDREN: Any = MappingProxyType({})


class OnDisk:
    """A saved value that has not been read. `shape` and `dtype` are None unless it is a tensor."""

    __slots__ = ()
    shape: Any
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * getattr(self.dtype, "itemsize", 0)


class NestedTooDeeplyError(ValueError):
    """State nests beyond `MAX_DEPTH`. It reaches other ranks as a plain `ValueError`."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"{where} is nested more than {MAX_DEPTH} levels deep, or contains itself."
        )

    def __reduce__(self) -> Any:
        return ValueError, self.args


class LeafRule(NamedTuple):
    """Says which sequences are containers, and which are leaves."""

    sequences: tuple[type[Any], ...]  # Are opened if they hold a mapping or a tensor.

    def opens(self, value: Any, resolve: Callable[[Any], Any], depth: int = 0) -> bool:
        """Whether a sequence is a container. `resolve` gives a stateful object's state."""
        if not isinstance(value, self.sequences) or SCALARS.issuperset(map(type, value)):
            return False
        if depth > MAX_DEPTH:
            raise NestedTooDeeplyError("A sequence")
        # A stateful object counts whatever its state is, because it has to be loaded in place.
        return any(
            isinstance(part, (torch.Tensor, Mapping, OnDisk, PerRank))
            or resolve(part) is not part
            or self.opens(part, resolve, depth + 1)
            for part in value
        )


DCP = LeafRule(sequences=(list,))  # As torch flattens from 2.4.
STATE = LeafRule(sequences=(list, tuple, deque, UserList))


def is_tensor(value: Any) -> bool:
    """Whether it is a tensor, in memory or on disk."""
    return isinstance(value, torch.Tensor) or (
        isinstance(value, OnDisk) and value.shape is not None
    )


class Kind(Enum):
    """What a node's value is. Only `DICT` and `LIST` have children."""

    TENSOR = auto()
    PLAIN = auto()  # Any other leaf, such as a number, a list of numbers or an object.
    OPAQUE = auto()
    PER_RANK = auto()
    BUNDLE = auto()  # A leaf with tensors or mappings inside, such as a tuple of tensors.
    DICT = auto()
    LIST = auto()  # Any sequence that the rule opens.


def flat(path: Path) -> str:
    """The flat key of a path: its steps, joined by dots."""
    return ".".join(map(str, path))


def below(key: str, rest: str) -> str:
    """A flat key under another. The root's own key is empty."""
    return f"{key}.{rest}" if key else rest


def too_deep(key: str) -> ValueError:
    """The error for state that is nested too deeply under this key."""
    return NestedTooDeeplyError(f"The state under {show(key, 80)}")


class Node:
    """One value of nested state, with its place in it."""

    __slots__ = (
        "children",
        "has_tensor",
        "is_leaf",
        "is_moved",
        "key",
        "kind",
        "name",
        "owner",
        "parent",
        "state_of",
        "step",
        "takes_anything",
        "value",
    )

    def __init__(self, parent: Node | None, name: Any, step: Any, key: str, value: Any) -> None:
        self.parent, self.key, self.value = parent, key, value
        self.name = name  # Its dict key or position in the parent.
        self.step = step  # The same as a part of a path: a position, or the key as text.
        self.kind = Kind.PLAIN
        self.children: dict[str, Node] = _NO_CHILDREN
        self.is_leaf, self.has_tensor = True, False
        self.is_moved = False  # Whether a planner subclass gave it another key than its path's.
        # Whether it takes whatever was saved, as the content of an `opaque` does.
        self.takes_anything: bool = parent is not None and parent.takes_anything
        self.state_of: Any = None  # The stateful object whose state `value` is.
        self.owner: Any = None  # The same, if it is for us to hand that state back to the object.

    @property
    def path(self) -> Path:
        return () if self.parent is None else (*self.parent.path, self.step)

    @property
    def names(self) -> tuple[Any, ...]:
        """The dict keys and positions that lead to it."""
        return () if self.parent is None else (*self.parent.names, self.name)

    @property
    def saved_path(self) -> Path:
        """Where to look for it in a checkpoint."""
        return (self.key,) if self.is_moved else self.path

    @property
    def leaves_a_trace(self) -> bool:
        """False for empty dicts, and for containers of nothing else: DCP saves no item for them."""
        return any(self.leaves())

    @property
    def holds_objects(self) -> bool:
        """Whether it is, or has below it, the state of a stateful object."""
        return any(node.owner is not None for node in self.walk())

    def walk(self) -> Iterator[Node]:
        """The node and everything below it, in the state's order."""
        return depth_first(self)

    def leaves(self) -> Iterator[Node]:
        return (node for node in self.walk() if node.is_leaf)

    def above(self) -> Iterator[Node]:
        """The containers that it is in, from its parent to the root."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


class Tree:
    """Indexes nested state by flat key. Building it changes nothing in the state.

    >>> list(Tree({"optim": {"groups": [{"lr": 0.1}]}}, DCP).leaves)
    ['optim.groups.0.lr']
    """

    def __init__(
        self,
        state: Any,
        rule: LeafRule,
        *,
        resolve: Callable[[Any], Any] | None = None,
        ambiguous: Container[object] | None = None,
    ) -> None:
        """`resolve` gives a stateful object's state. Without it, such an object is a leaf.

        Different paths can have one flat key, as "a.b" beside "a" -> "b" does, or 1 beside "1".
        Those keys end up in `collisions`. A node whose key or `names` is in `ambiguous` gets the
        `repr` of its names as its key. Without `ambiguous`, two such keys in one dict are an error.
        """
        self._rule, self._resolve, self._ambiguous = rule, resolve, ambiguous
        self.leaves: dict[str, Node] = {}
        self.containers: dict[str, Node] = {}
        self.collisions: set[str] = set()
        self.repeated: set[int] = set()  # Containers that stand in more than one place, by `id()`.
        self.holds_opaque: list[Node] = []  # The leaves that are, or contain, a mark.
        self.metas: list[Node] = []  # The tensors on the meta device.
        self.has_sharded_tensor = False
        self._seen: set[int] = set()
        self.root = self._build(Node(None, None, None, "", state), 0)

    @classmethod
    def with_every_key(cls, state: Any) -> Tree:
        """A tree by the rule `STATE`, in which keys that print alike all have a node."""
        tree = cls(state, STATE, ambiguous=())
        return cls(state, STATE, ambiguous=tree.collisions) if tree.collisions else tree

    def node(self, key: str) -> Node | None:
        """The leaf with this flat key, or else the container."""
        return self.leaves.get(key) or self.containers.get(key)

    def root_and_containers(self) -> tuple[Node, ...]:
        return self.root, *self.containers.values()

    def saved_twins(self, missing: Iterable[str], saved: Container[str]) -> dict[str, str]:
        """Maps each missing key to a saved one under which the tree has the same tensor."""
        tensors = {key: node.value for key, node in self.leaves.items() if node.has_tensor}
        wanted = {key: identity(tensors[key]) for key in missing if key in tensors}
        known = {identity(value): key for key, value in tensors.items() if wanted and key in saved}
        return {key: known[tensor] for key, tensor in wanted.items() if tensor in known}

    def opened(self, node: Node) -> Node:
        """Turns an `opaque` or a bundle into the nodes of its content, and returns the top one."""
        self.leaves.pop(node.key, None)
        if node.kind is Kind.BUNDLE:
            node.kind = Kind.LIST
            return self._add_children(node, len(node.path))
        inner = Node(node.parent, node.name, node.step, node.key, node.value.value)
        inner.takes_anything, inner.is_moved = True, node.is_moved
        if node.parent is not None:
            node.parent.children[str(node.step)] = inner
        return self._build(inner, len(node.path))

    def opened_fully(self, top: Node, leave: Container[Node] = ()) -> Node:
        """Opens every `opaque` and bundle at or below a node, apart from those in `leave`."""
        if top.kind in (Kind.OPAQUE, Kind.BUNDLE):
            return self.opened_fully(self.opened(top), leave)
        for child in list(top.children.values()):
            if child not in leave:
                self.opened_fully(child, leave)
        return top

    def move(self, top: Node, key: str) -> None:
        """Gives a container, and everything in it, flat keys under another prefix."""
        length = len(top.key)
        for node in top.walk():
            index = self.leaves if node.is_leaf else self.containers
            if index.get(node.key) is node:
                del index[node.key]
            node.key, node.is_moved = key + node.key[length:], True
            index[node.key] = node

    def dismantle(self) -> None:
        """Breaks the tree's cycles, which would keep its tensors alive until a collection."""
        for node in list(self.root.walk()):
            node.children = _NO_CHILDREN

    def _build(self, node: Node, depth: int) -> Node:
        """Indexes a new node, and everything below it."""
        if depth > MAX_DEPTH:
            raise too_deep(node.key)
        if self._resolve and not node.takes_anything:
            state = self._resolve(node.value)
            if state is not node.value:
                node.state_of = node.owner = node.value
                node.value = state
        node.kind = self._kind_of(node)
        if node.kind in (Kind.DICT, Kind.LIST):
            return self._add_children(node, depth)
        node.has_tensor = node.kind is Kind.TENSOR
        if node.key in self.leaves:
            self.collisions.add(node.key)
        self.leaves[node.key] = node
        return node

    def _kind_of(self, node: Node) -> Kind:
        """Also notes the node if it is a mark, a meta tensor or a ShardedTensor."""
        value = node.value
        if isinstance(value, torch.Tensor):
            if type(value) is not torch.Tensor and is_a(value, "ShardedTensor"):
                self.has_sharded_tensor = True
            elif not torch.nn.parameter.is_lazy(value) and value.is_meta:
                self.metas.append(node)
            return Kind.TENSOR
        if type(value) in SCALARS:
            return Kind.PLAIN
        if isinstance(value, Mapping):
            return Kind.DICT
        if type(value) in (Opaque, PerRank):
            self.holds_opaque.append(node)
            return Kind.OPAQUE if type(value) is Opaque else Kind.PER_RANK
        if isinstance(value, SEQUENCES):
            return self._kind_of_sequence(node)
        return Kind.TENSOR if is_tensor(value) or is_sharded(value) else Kind.PLAIN

    def _kind_of_sequence(self, node: Node) -> Kind:
        resolve = self._resolve if self._resolve and not node.takes_anything else _as_it_is
        try:
            if self._rule.opens(node.value, resolve):
                return Kind.LIST
        except NestedTooDeeplyError:
            raise too_deep(node.key) from None
        if any(type(part) is Opaque for part in reachable(node.value, is_collection)):
            self.holds_opaque.append(node)
        try:
            is_bundle = self._rule is DCP and STATE.opens(node.value, resolve)
        except NestedTooDeeplyError:  # DCP pickles it, and pickle copes with cycles.
            is_bundle = False
        return Kind.BUNDLE if is_bundle else Kind.PLAIN

    def _add_children(self, node: Node, depth: int) -> Node:
        node.children, node.is_leaf = {}, False
        if depth:
            self.containers[node.key] = node
        (self.repeated if id(node.value) in self._seen else self._seen).add(id(node.value))
        prefix, is_list = f"{node.key}." if depth else "", node.kind is Kind.LIST
        for name, part in entries_of(node.value):
            text = str(name)
            child = Node(node, name, name if is_list else text, prefix + text, part)
            child.is_moved = node.is_moved
            if self._ambiguous is not None or text in node.children:
                self._tell_apart(child, node)
            node.children[str(child.step)] = self._build(child, depth + 1)
            node.has_tensor = node.has_tensor or child.has_tensor
        return node

    def _tell_apart(self, node: Node, parent: Node) -> None:
        """Gives an ambiguous node its path as its key, and notes a key that is taken."""
        twin = parent.children.get(str(node.step))
        if self._ambiguous is None and twin is not None:
            raise ValueError(
                f"duplicated flatten key {show(node.key)}: DCP cannot tell the keys "
                f"{show(repr(twin.name))} and {show(repr(node.name))} apart."
            )
        if self._ambiguous and (node.key in self._ambiguous or node.names in self._ambiguous):
            node.key = repr(node.names)
            node.step = node.step if parent.kind is Kind.LIST else node.key
        if node.key in self.leaves or node.key in self.containers:
            self.collisions.add(node.key)


def depth_first(top: Any) -> Iterator[Any]:
    """A node of a tree or of a manifest, and everything below it, in order."""
    pending = [top]
    while pending:
        part = pending.pop()
        yield part
        pending.extend(reversed(part.children.values()))


def _as_it_is(value: Any) -> Any:
    return value
