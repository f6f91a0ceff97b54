"""Finds and swaps values inside nested mappings and sequences. It needs no torch."""

from __future__ import annotations

import copy
from collections import UserList, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Set
from types import MappingProxyType
from typing import Any

ABSENT: Any = object()
MAX_DEPTH = 200
SCALARS: frozenset[type] = frozenset({int, float, bool, str, bytes, type(None)})
SEQUENCES = (list, tuple, deque, UserList)


class Mark:
    """Wraps a value to say how it is saved: the base of `opaque` and `per_rank`."""

    __slots__ = ("value",)
    value: Any


def entries_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """A mapping's keys or a sequence's positions, each with its value. Else nothing."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, SEQUENCES) else ()


def substitute(value: Any, swap: Callable[[Any], Any], skip: Set[type] = SCALARS) -> Any:
    """Applies `swap` to each part, outermost first. A container with no change is not copied.

    Parts whose type is in `skip` are passed over.

    >>> substitute({"a": (1.5, [2j])}, lambda part: abs(part) if type(part) is complex else part)
    {'a': (1.5, [2.0])}
    """
    return value if type(value) in skip else _substitute(value, swap, skip, {}, 0)


def _substitute(
    part: Any, swap: Callable[[Any], Any], skip: Set[type], done: dict[int, Any], depth: int
) -> Any:
    if id(part) in done:
        return done[id(part)][1]
    if depth > MAX_DEPTH:
        raise ValueError(f"The state is nested more than {MAX_DEPTH} levels deep.")
    new = swap(part)
    done[id(part)] = part, new
    changes = {}
    for key, old in entries_of(new):
        to = old if type(old) in skip else _substitute(old, swap, skip, done, depth + 1)
        if to is not old:
            changes[key] = to
    done[id(part)] = part, with_changes(new, changes)
    return done[id(part)][1]


def with_changes(container: Any, changes: dict[Any, Any]) -> Any:
    """A copy of the same class with some entries replaced. Without changes, the container."""
    if not changes:
        return container
    if isinstance(container, tuple):
        return sequence_like(container, [changes.get(i, old) for i, old in enumerate(container)])
    result: Any
    if isinstance(container, Mapping):
        result = emptied(container)
        changes = {**container, **changes}
    else:
        result = copy.copy(container)
    for key, value in changes.items():
        result[key] = value
    return result


def sequence_like(example: Any, values: list[Any]) -> Any:
    """The values in a sequence of the example's class and settings."""
    if isinstance(example, tuple):
        fits = len(getattr(example, "_fields", values)) == len(values)
        return getattr(example, "_make", type(example))(values) if fits else tuple(values)
    result = copy.copy(example)
    result.clear()
    result.extend(values)
    return result


def emptied(mapping: Any) -> Any:
    """An empty mapping of the same class and settings, or a dict if that cannot be had."""
    # A copy of any other mapping may share its entries with the original.
    if isinstance(mapping, MappingProxyType) or not (
        isinstance(mapping, dict)
        or (isinstance(mapping, MutableMapping) and hasattr(type(mapping), "__copy__"))
    ):
        return {}
    try:
        empty: Any = copy.copy(mapping)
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
    """The part of `value` that has the flat name `name`, or ABSENT.

    >>> look_up({"run": ({"layer.weight": 3},)}, "run.0.layer.weight")
    3
    """
    if not isinstance(value, (Mapping, *SEQUENCES)):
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
    if not isinstance(value, Mapping):
        return value[number] if number is not None and 0 <= number < len(value) else ABSENT
    names = (text, text if number is None else number)
    return next((value[name] for name in names if name in value), ABSENT)


def _child_by_text(value: Any, text: str) -> Any:
    """The slow way, for keys such as tuples."""
    odd = (k for k in value if type(k) not in (str, int)) if isinstance(value, Mapping) else ()
    return next((value[key] for key in odd if str(key) == text), ABSENT)
