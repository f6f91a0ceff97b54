"""Finds and swaps values inside nested mappings and sequences. It needs no torch."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections import OrderedDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Set
from typing import Any

ABSENT: Any = object()  # Stands for no value, where None is one.
MAX_DEPTH = 200
SCALARS: frozenset[type] = frozenset({int, float, bool, str, bytes, type(None)})
SEQUENCES = (list, tuple, deque, UserList)


class Mark:
    """The base of `opaque` and `per_rank`. It is no container, so DCP does not look inside."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def entries_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """A mapping's keys or a sequence's positions, each with its value. Other values have none."""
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
    """A copy of the same class with some entries replaced. Without changes, the container.

    >>> with_changes(deque("abc", maxlen=5), {1: "x"})
    deque(['a', 'x', 'c'], maxlen=5)
    """
    if not changes:
        return container
    if not isinstance(container, Mapping):
        return sequence_like(container, [changes.get(i, old) for i, old in enumerate(container)])
    result, entries = emptied(container), {**container, **changes}
    if isinstance(container, dict) and type(result) is not type(container):
        return _read_only_dict_like(container, entries)
    for key, value in entries.items():
        result[key] = value
    return result


def sequence_like(example: Any, values: list[Any]) -> Any:
    """The values in a sequence of the example's class and settings, or else in a plain one."""
    with contextlib.suppress(Exception):  # A subclass may refuse any step, with any error.
        if not isinstance(example, tuple):
            result = _cleared_copy(example)
            result.extend(values)
            return result
        if len(getattr(example, "_fields", values)) == len(values):
            try:
                result = tuple.__new__(type(example), values)  # Its constructor may take anything.
            except TypeError:  # It is written in C, as `torch.Size` is.
                return type(example)(values)
            return _with_attributes_of(example, result)
    return tuple(values) if isinstance(example, tuple) else list(values)


def emptied(mapping: Mapping[Any, Any]) -> Any:
    """An empty mapping to fill: of the same class and settings, or else a plain dict."""
    # A copy of any other mapping may share its entries with the original.
    if isinstance(mapping, dict) or (
        isinstance(mapping, MutableMapping) and hasattr(type(mapping), "__copy__")
    ):
        with contextlib.suppress(Exception):  # A read-only class may raise anything.
            empty = _cleared_copy(mapping)
            for key in itertools.islice(mapping, 1):  # Some refuse only to be filled.
                empty[key] = mapping[key]
                empty.clear()
            return _with_attributes_of(mapping, empty)
    return {}


def _cleared_copy(container: Any) -> Any:
    """An empty container of the same class and settings. It shares no entries with this one."""
    try:
        empty = copy.copy(container)
    except KeyError:  # Its `__getattr__` answers `copy`'s questions with the wrong error.
        empty = type(container)()
    if empty is container:
        raise TypeError("An immutable container is its own copy.")
    if type(empty).__dictoffset__ and vars(empty) is not empty:  # One may hold the entries too.
        shared = {name: part for name, part in vars(empty).items() if type(part) in (dict, list)}
        vars(empty).update({name: part.copy() for name, part in shared.items()})
    empty.clear()
    return empty


def _read_only_dict_like(example: dict[Any, Any], entries: dict[Any, Any]) -> Any:
    """Fills a new dict of the example's class, past the methods that refuse a change."""
    base: Any = OrderedDict if isinstance(example, OrderedDict) else dict
    if any(vars(kind).get("__slots__") for kind in type(example).__mro__):
        return entries  # Only its constructor knows what belongs in the slots.
    try:
        result = base.__new__(type(example))
    except TypeError:  # It is written in C.
        return entries
    for key, value in entries.items():
        base.__setitem__(result, key, value)
    return _with_attributes_of(example, result)


def _with_attributes_of(example: Any, new: Any) -> Any:
    if type(example).__dictoffset__ and vars(example) is example:  # Its keys are its attributes.
        object.__setattr__(new, "__dict__", new)
    elif type(example).__dictoffset__ and not vars(new):
        vars(new).update(vars(example))
    return new


def looks_integer(key: object) -> bool:
    """Whether it is the text of an integer, exactly as `str` would write it."""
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
    """The entry whose key or position is this text or its number, or ABSENT."""
    number = int(text) if looks_integer(text) else None
    if not isinstance(value, Mapping):
        return value[number] if number is not None and 0 <= number < len(value) else ABSENT
    names = (text, text if number is None else number)
    return next((value[name] for name in names if name in value), ABSENT)


def _child_by_text(value: Any, text: str) -> Any:
    """The entry whose key, such as a tuple, prints as this text. It takes a search."""
    odd = (k for k in value if type(k) not in (str, int)) if isinstance(value, Mapping) else ()
    return next((value[key] for key in odd if str(key) == text), ABSENT)
