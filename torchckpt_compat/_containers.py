"""Finds and swaps values inside nested dicts, lists and tuples."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping, Set
from types import MappingProxyType
from typing import Any

ABSENT: Any = object()
MAX_DEPTH = 200
SCALARS: frozenset[type] = frozenset({int, float, bool, str, bytes, type(None)})


def substitute(
    value: Any,
    swap: Callable[[Any], Any],
    done: dict[int, tuple[Any, Any]] | None = None,
    skip: Set[type] = SCALARS,
) -> Any:
    """Applies `swap` to each part, outermost first. A container with no change is not copied.

    `done` receives each part and what became of it, by `id()`. Types in `skip` are passed over.
    """
    return value if type(value) in skip else _visit(value, swap, {} if done is None else done, skip)


def _visit(
    part: Any, swap: Callable[[Any], Any], done: dict[int, Any], skip: Set[type], depth: int = 0
) -> Any:
    if id(part) in done:
        return done[id(part)][1]
    if depth > MAX_DEPTH:
        raise ValueError(f"The state is nested more than {MAX_DEPTH} levels deep.")
    new = swap(part)
    done[id(part)] = part, new
    if isinstance(new, (dict, list, tuple, deque)):
        changes = {}
        for key, old in new.items() if isinstance(new, dict) else enumerate(new):
            to = old if type(old) in skip else _visit(old, swap, done, skip, depth + 1)
            if to is not old:
                changes[key] = to
        done[id(part)] = part, with_changes(new, changes)
    return done[id(part)][1]


def with_changes(container: Any, changes: dict[Any, Any]) -> Any:
    if not changes:
        return container
    result = list(container) if isinstance(container, tuple) else copy.copy(container)
    for key, value in changes.items():
        result[key] = value
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(result)
    return result


def emptied(mapping: Any) -> Any:
    """An empty mapping of the same class and settings."""
    if isinstance(mapping, MappingProxyType):
        return {}
    try:
        empty = copy.copy(mapping)
    except KeyError:  # Its `__getattr__` answers `copy`'s questions with the wrong error.
        empty = type(mapping)()
    empty.clear()
    if type(mapping).__dictoffset__ and vars(mapping) is mapping:  # Its keys are its attributes.
        empty.__dict__ = empty
    return empty


def looks_integer(key: object) -> bool:
    if type(key) is not str or len(key) > 20 or not key.isascii():
        return False
    return key.removeprefix("-").isdigit() and str(int(key)) == key


def look_up(value: Any, name: str) -> Any:
    """The part of `value` that has the flat name `name`, or ABSENT."""
    if not isinstance(value, (Mapping, list)):
        return ABSENT
    ends = [end for end, letter in enumerate(f"{name}.") if letter == "."]
    for child in (_child, _child_by_text):
        for end in reversed(ends):
            part = child(value, name[:end])
            found = part if end == len(name) else look_up(part, name[end + 1 :])
            if found is not ABSENT:
                return found
    return ABSENT


def _child(value: Any, text: str) -> Any:
    number = int(text) if looks_integer(text) else None
    if isinstance(value, list):
        return value[number] if number is not None and 0 <= number < len(value) else ABSENT
    names = (text, text if number is None else number)
    return next((value[name] for name in names if name in value), ABSENT)


def _child_by_text(value: Any, text: str) -> Any:
    """The slow way, for keys such as tuples."""
    odd = (k for k in value if type(k) not in (str, int)) if isinstance(value, Mapping) else ()
    return next((value[key] for key in odd if str(key) == text), ABSENT)
