"""What each rank tells the coordinator of a save, for the record."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._formats import record
from .._torch import dcp
from .._tree.rules import DCP
from .._tree.tree import Path, Tree
from . import agreement

Note = dict[str, Any]


def of_rank(state: Any, planner: Any, compare_ranks: bool) -> Note:
    """The planner has been set up, so it shows what will really be saved."""
    values = getattr(planner, "state_dict", None)
    values = values if isinstance(values, Mapping) else {}
    tensors = values.items() if dcp.caches_plans(planner) else ()
    return {
        "containers": _containers(state, planner),
        "digests": agreement.digests(values.items(), sample=False) if compare_ranks else {},
        "dtypes": {key: t.dtype for key, t in tensors if isinstance(t, torch.Tensor)},
    }


def add_to_metadata(notes: Sequence[Note | None], metadata: Any) -> None:
    containers: list[Any] = [own and own["containers"] for own in notes]
    if None not in containers:
        setattr(metadata, record.ATTRIBUTE, record.combined(containers))
    # A caching planner does not notice that a dtype has changed.
    dtypes = {key: dtype for own in filter(None, notes) for key, dtype in own["dtypes"].items()}
    for key, dtype in dtypes.items():
        item = metadata.state_dict_metadata.get(key)
        if hasattr(item, "properties") and item.properties.dtype != dtype:
            item.properties = copy.copy(item.properties)
            item.properties.dtype = dtype


def _containers(state: Any, planner: Any) -> dict[Path, record.Recorded] | None:
    """None if the planner saves other paths than the state has, so that a record would mislead."""
    paths = getattr(planner, "mappings", None)
    if not getattr(planner, "flatten_state_dict", False) or not isinstance(paths, Mapping):
        return None
    try:
        tree = Tree(state, DCP)
    except ValueError:  # It is deeper than a load would go, or has keys that print alike.
        return None
    try:
        return record.describe(tree.root) if all(map(tree.node, paths)) else None
    finally:
        tree.dismantle()
