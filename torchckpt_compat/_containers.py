"""Swaps values inside nested dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 200
SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


def substitute(value: Any, swap: Callable[[Any], Any]) -> Any:
    """Applies `swap` to each part, outermost first. A container with no change is not copied."""
    done: dict[int, tuple[Any, Any]] = {}

    def visit(part: Any, depth: int) -> Any:
        if type(part) in SCALARS:
            return part
        if id(part) in done:
            return done[id(part)][1]
        if depth > MAX_DEPTH:
            raise ValueError(f"The state is nested more than {MAX_DEPTH} levels deep.")
        new = swap(part)
        done[id(part)] = part, new
        if isinstance(new, (dict, list, tuple)):
            items = new.items() if isinstance(new, dict) else enumerate(new)
            changes = {k: to for k, old in items if (to := visit(old, depth + 1)) is not old}
            done[id(part)] = part, with_changes(new, changes)
        return done[id(part)][1]

    try:
        return visit(value, 0)
    finally:
        done.clear()  # `visit` refers to itself, which would keep every part alive.


def with_changes(container: Any, changes: dict[Any, Any]) -> Any:
    if not changes:
        return container
    result = list(container) if isinstance(container, tuple) else copy.copy(container)
    for key, value in changes.items():
        result[key] = value
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(result)
    return result
