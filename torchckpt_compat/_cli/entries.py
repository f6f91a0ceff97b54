"""Walks an outline, where tensors and DCP items are still on disk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._containers import MAX_DEPTH, SCALARS
from .._formats.stored import Lazy

Path = tuple[Any, ...]


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, Lazy) and value.shape is not None)


def is_pickled(value: Any) -> bool:
    """A DCP item that holds some Python value."""
    return isinstance(value, Lazy) and value.shape is None


def children(value: Any) -> list[tuple[Any, Any]]:
    """The parts of a dict, or of a sequence with more in it than plain data. Else nothing."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if _has_structure(value, 0) else []


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """An empty dict counts as a leaf, except at the top."""
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"The state is nested more than {MAX_DEPTH} levels deep, or contains itself."
        )
    parts = children(value)
    for name, part in parts:
        yield from leaves(part, (*path, name))
    if not parts and (path or not isinstance(value, Mapping)):
        yield path, value


def _has_structure(value: Any, depth: int) -> bool:
    if not isinstance(value, (list, tuple)) or SCALARS.issuperset(map(type, value)):
        return False
    return depth > MAX_DEPTH or any(
        isinstance(part, (Mapping, Lazy, torch.Tensor)) or _has_structure(part, depth + 1)
        for part in value
    )
