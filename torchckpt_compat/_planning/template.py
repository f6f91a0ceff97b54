"""The caller's state dict as a tree, cut where torch 2.4 and later cut it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, Union

import torch

from .._containers import MAX_DEPTH, SCALARS
from .._opaque import Opaque
from .._tensors import is_a
from .._text import show

Path = tuple[Union[str, int], ...]
DROP = object()  # As a value, it removes the key.
_NO_CHILDREN: Any = MappingProxyType({})


class Kind(Enum):
    TENSOR = auto()
    PLAIN = auto()  # Anything that DCP pickles as one item, such as a list of numbers.
    OPAQUE = auto()
    DICT = auto()
    LIST = auto()  # A list with a dict or a tensor in it.


def flat(path: Path) -> str:
    return ".".join(map(str, path))


def too_deep(key: str) -> ValueError:
    return ValueError(
        f"The state under {show(key, 80)} is nested more than {MAX_DEPTH} levels deep, "
        "or contains itself."
    )


class Node:
    __slots__ = (
        "children",
        "exact",
        "has_tensor",
        "is_leaf",
        "key",
        "kind",
        "name",
        "parent",
        "value",
    )

    def __init__(self, parent: Node | None, name: Any, key: str, value: Any, exact: bool) -> None:
        self.parent, self.name, self.key, self.value = parent, name, key, value
        # Whether torch's own write, which turns every dict key into a string, lands here.
        self.exact = exact
        self.kind = Kind.PLAIN
        self.children: dict[str, Node] = _NO_CHILDREN
        self.is_leaf, self.has_tensor = True, False

    @property
    def path(self) -> Path:
        if self.parent is None:
            return ()
        return (*self.parent.path, self.name if self.parent.kind is Kind.LIST else str(self.name))

    @property
    def saved_path(self) -> Path:
        path = self.path
        return path if flat(path) == self.key else (self.key,)

    def walk(self) -> Iterator[Node]:
        return depth_first(self)

    def leaves(self) -> Iterator[Node]:
        return (node for node in self.walk() if node.is_leaf)

    @property
    def leaves_a_trace(self) -> bool:
        """False for empty dicts, and for containers of nothing else."""
        return any(self.leaves())

    @property
    def in_opaque(self) -> bool:
        """Whether this is the content of an `opaque`, whose containers belong to its owner."""
        return self.parent is not None and type(self.parent.value[self.name]) is Opaque

    def put(self, value: Any) -> None:
        """Writes to the caller's state."""
        if self.parent is None:
            self.value.clear()
            self.value.update(value)
        elif value is DROP:
            self.parent.value.pop(self.name, None)
        else:
            self.parent.value[self.name] = value

    def above(self) -> Iterator[Node]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


class Template:
    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.leaves: dict[str, Node] = {}
        self.containers: dict[str, Node] = {}
        self.repeated: set[int] = set()  # Containers that stand in more than one place.
        self.holds_opaque: list[Node] = []
        self.metas: list[Node] = []
        self.has_sharded_tensor = False
        self._seen: set[int] = set()
        self.root = self._build(Node(None, None, "", state, True), 0)

    def node(self, key: str) -> Node | None:
        return self.leaves.get(key) or self.containers.get(key)

    def opened(self, node: Node) -> Node:
        """Puts what an `opaque` wraps in its place in the tree. The state is not changed."""
        self.leaves.pop(node.key, None)
        inner = Node(node.parent, node.name, node.key, node.value.value, False)
        if node.parent is not None:
            node.parent.children[str(node.name)] = inner
        return self._build(inner, len(node.path))

    def move(self, top: Node, key: str) -> None:
        """Gives a container, and everything in it, flat keys under another prefix."""
        length = len(top.key)
        for node in top.walk():
            index = self.leaves if node.is_leaf else self.containers
            if index.get(node.key) is node:
                del index[node.key]
            node.key = key + node.key[length:]
            index[node.key] = node

    def dismantle(self) -> None:
        """The tree's cycles would keep the template's tensors alive until a collection."""
        for node in (self.root, *self.containers.values()):
            node.children = _NO_CHILDREN

    def stand_in(self, tensor: Callable[[Any], Any], node: Node | None = None) -> Any:
        """A copy for torch's `set_up_planner`, which overwrites values that it does not know."""
        node = node or self.root
        if node.kind is Kind.DICT:
            return {part.name: self.stand_in(tensor, part) for part in node.children.values()}
        if node.kind is Kind.LIST:
            return [self.stand_in(tensor, part) for part in node.children.values()]
        return tensor(node.value) if node.kind is Kind.TENSOR else None

    def _build(self, node: Node, depth: int) -> Node:
        value = node.value
        if depth > MAX_DEPTH:
            raise too_deep(node.key)
        if isinstance(value, torch.Tensor):
            node.kind, node.has_tensor = Kind.TENSOR, True
            if type(value) is not torch.Tensor and is_a(value, "ShardedTensor"):
                self.has_sharded_tensor = True
            elif value.is_meta:
                self.metas.append(node)
        elif type(value) is Opaque:
            node.kind = Kind.OPAQUE
            self.holds_opaque.append(node)
        elif isinstance(value, Mapping):
            node.kind, node.is_leaf = Kind.DICT, False
        elif isinstance(value, list) and self._is_flattened(value, node, depth):
            node.kind, node.is_leaf = Kind.LIST, False
        if node.is_leaf:
            self.leaves[node.key] = node
            return node

        node.children = {}
        if depth:
            self.containers[node.key] = node
        (self.repeated if id(value) in self._seen else self._seen).add(id(value))
        prefix, is_list = f"{node.key}." if depth else "", node.kind is Kind.LIST
        for name, part in enumerate(value) if is_list else value.items():
            text, exact = str(name), node.exact and (is_list or type(name) is str)
            if text in node.children:
                raise ValueError(
                    f"duplicated flatten key {show(prefix + text)}: DCP cannot tell the keys "
                    f"{show(repr(node.children[text].name))} and {show(repr(name))} apart."
                )
            child = self._build(Node(node, name, prefix + text, part, exact), depth + 1)
            node.children[text] = child
            node.has_tensor = node.has_tensor or child.has_tensor
        return node

    def _is_flattened(self, values: list[Any], node: Node, depth: int) -> bool:
        if depth > MAX_DEPTH:
            raise too_deep(node.key)
        if SCALARS.issuperset(map(type, values)):
            return False
        for value in values:
            if isinstance(value, (Mapping, torch.Tensor)):
                return True
            if isinstance(value, list) and self._is_flattened(value, node, depth + 1):
                return True
            if type(value) is Opaque and node not in self.holds_opaque[-1:]:
                self.holds_opaque.append(node)
        return False


def depth_first(top: Any) -> Iterator[Any]:
    """A template's node or a saved place, and everything below it, in order."""
    pending = [top]
    while pending:
        part = pending.pop()
        yield part
        pending.extend(reversed(part.children.values()))
