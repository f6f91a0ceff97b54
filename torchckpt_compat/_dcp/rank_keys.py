"""Turns `per_rank` values into what DCP stores."""

from __future__ import annotations

from typing import Any

import torch

from .._engine.patch import Releases, release_of
from .._tree.opaque import Opaque
from .._tree.rules import DCP
from .._tree.stateful import with_own_rank_keys
from .._tree.tree import Tree
from .group import Group


def with_rank_keys(state: Any, group: Group) -> Any:
    marked = with_own_rank_keys(state, group.as_rank())
    if marked is not state:
        share_on_old_torch(marked, group)
    return marked


def share_on_old_torch(marked: Any, group: Group) -> None:
    """Up to 2.3, torch saves a dict without tensors as one item, from one rank.

    So that rank needs the values of all, which costs one exchange.
    """
    rank = group.as_rank()
    if group.size == 1 or release_of(torch.__version__) in Releases(since=(2, 4)):
        return
    nodes = Tree(marked, DCP, ambiguous=()).containers.values()
    dicts = {node.key: node.value for node in nodes if list(node.children) == [rank.key]}
    own = {key: values[rank.key].storable() for key, values in dicts.items()}
    everyone = group.step(lambda: own, lambda all_own: [all_own] * len(all_own))
    for number, values in enumerate(everyone):
        for key in dicts.keys() & values.keys():
            dicts[key][rank._replace(number=number).key] = Opaque(values[key])
