"""Walks everything that a pickle of a value would contain, and not only its containers' values."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from .._torch.tensors import is_sharded
from .containers import MAX_DEPTH, SCALARS, Mark

# A container that stands in many places counts each time. Those that a load does not open, and
# scalars, take so much less time that they count for a fraction of an entry.
MAX_REPEATED_ENTRIES = 50_000
_CLOSED_CONTAINER, _SCALAR = 0.01, 0.001
_COLLECTIONS = (list, tuple, set, frozenset, deque)


class TooComplexError(ValueError):
    """A walk over the value would not end. Torch itself may still be able to load it."""


def parts_of(value: Any) -> list[Any]:
    """The objects that a copy or a pickle of `value` would contain, apart from scalars."""
    if isinstance(value, (type, ModuleType, FunctionType, torch.Tensor)):
        return []
    if is_collection(value):
        parts = _entries_in(value)
        parts += [value.default_factory] if isinstance(value, defaultdict) else []
    elif dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, Mark):
        parts = [value.value]
    else:
        parts = []
    if type(value).__dictoffset__ and vars(value) is not value:
        parts += vars(value).values()
    return [part for part in parts if type(part) not in SCALARS]


def reachable(value: Any, enters: Callable[[Any], bool] = lambda part: True) -> Iterator[Any]:
    """Yields `value` and each object inside it, once. It looks into those that `enters` accepts.

    >>> list(reachable({"a": [1, {2}]}))
    [{'a': [1, {2}]}, [1, {2}], {2}]
    """
    pending, seen = [value], {}
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen[id(part)] = part
            yield part
            if type(part) is not torch.Tensor and enters(part):  # Most parts are tensors.
                pending += reversed(parts_of(part))


def is_collection(value: Any) -> bool:
    """Whether it only holds other values, as a mapping, a list, a set or a slice does."""
    return isinstance(value, (Mapping, slice, *_COLLECTIONS))


def holds_sharded(value: object) -> bool:
    """Whether pickling `value` would store one rank's shard as if it were a whole tensor."""
    return any(map(is_sharded, reachable(value, _is_pickled_as_it_is)))


def check_size(value: Any) -> None:
    """Refuses containers that are nested too deeply, or shared so often that no walk would end."""
    known: dict[int, _Size] = {}
    expanded = _measure(value, known, 0).entries
    if expanded > MAX_REPEATED_ENTRIES + 10 * sum(size.direct_entries for size in known.values()):
        raise TooComplexError(
            f"its shared containers expand to more than {MAX_REPEATED_ENTRIES:,} entries"
        )


class _Size(NamedTuple):
    """How much work a walk over one container is."""

    entries: float  # With all below it.
    direct_entries: float
    height: int
    has_structure: bool  # Whether it is, or holds, a mapping or something that is no container.


def _measure(value: Any, known: dict[int, _Size], depth: int) -> _Size:
    """The size of a value. `known` has each container that was measured, by `id()`."""
    if not is_collection(value):
        return _Size(0, 0, 0, True)
    if id(value) not in known and depth <= MAX_DEPTH:
        is_mapping, parts = isinstance(value, Mapping), _entries_in(value)
        below = [_measure(part, known, depth + 1) for part in parts]
        has_structure = is_mapping or any(size.has_structure for size in below)
        length = 3 if isinstance(value, slice) else len(value)
        direct = length if has_structure else len(parts) * _CLOSED_CONTAINER + length * _SCALAR
        entries = direct + sum(size.entries for size in below)
        height = 1 + max((size.height for size in below), default=0)
        known[id(value)] = _Size(entries, direct, height, has_structure)
    if depth > MAX_DEPTH or depth + known[id(value)].height > MAX_DEPTH + 1:
        raise TooComplexError(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")
    return known[id(value)]


def _entries_in(value: Any) -> list[Any]:
    """A collection's keys and values, apart from scalars."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    parts = [*value, *value.values()] if isinstance(value, Mapping) else value
    if SCALARS.issuperset(map(type, parts)):  # Much faster on a long list of numbers.
        return []
    return [part for part in parts if type(part) not in SCALARS]


def _is_pickled_as_it_is(value: object) -> bool:
    """False for an object that chooses what to pickle, and may leave a sharded tensor out."""
    if is_collection(value) or isinstance(value, torch.nn.Module):
        return True
    kind, hooks = type(value), ("__getstate__", "__reduce__")
    chooses = any(getattr(kind, hook, None) is not getattr(object, hook, None) for hook in hooks)
    return not chooses or dataclasses.is_dataclass(value)
