"""Walks everything that a pickle of a value would contain, and not only its containers' values."""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch

from .._torch.tensors import is_sharded
from .containers import MAX_DEPTH, SCALARS

# A container that stands in many places counts each time. Its scalars count a fiftieth each.
MAX_REPEATED_ENTRIES = 1_000_000
_COLLECTIONS = (list, tuple, set, frozenset, deque)


class TooComplexError(ValueError):
    """A walk over the value would not end. Torch itself may still be able to load it."""


def parts_of(value: Any) -> list[Any]:
    """The objects that a copy or a pickle of `value` would contain, apart from scalars."""
    if isinstance(value, (type, ModuleType, FunctionType, torch.Tensor)):
        return []
    if isinstance(value, Mapping):
        parts = [*value, *value.values()]
        parts += [value.default_factory] if isinstance(value, defaultdict) else []
    elif isinstance(value, _COLLECTIONS):
        parts = [] if SCALARS.issuperset(map(type, value)) else list(value)
    elif isinstance(value, slice):
        parts = [value.start, value.stop, value.step]
    elif dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        parts = []
    if type(value).__dictoffset__ and vars(value) is not value:
        parts += vars(value).values()
    return [part for part in parts if type(part) not in SCALARS]


def reachable(value: Any, enters: Callable[[Any], bool] = lambda part: True) -> Iterator[Any]:
    """Yields `value` and each object inside it, once. It looks into those that `enters` accepts."""
    pending, seen = [value], {}
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen[id(part)] = part
            yield part
            if enters(part):
                pending += reversed(parts_of(part))


def is_collection(value: Any) -> bool:
    return isinstance(value, (Mapping, slice, *_COLLECTIONS))


def holds_sharded(value: object) -> bool:
    """Whether pickling `value` would store one rank's shard as if it were a whole tensor."""
    return any(map(is_sharded, reachable(value, _is_pickled_as_it_is)))


def check_size(value: Any) -> None:
    """Refuses containers that are nested too deeply, or shared so often that no walk would end."""
    known: dict[int, tuple[float, int, float]] = {}
    expanded, _, _ = _measure(value, known, 0)
    if expanded > MAX_REPEATED_ENTRIES + 10 * sum(own for _, _, own in known.values()):
        raise TooComplexError(
            f"its shared containers expand to more than {MAX_REPEATED_ENTRIES:,} entries"
        )


def _measure(
    value: Any, known: dict[int, tuple[float, int, float]], depth: int
) -> tuple[float, int, float]:
    """A container's entries with all below it, its height, and its own entries."""
    if not is_collection(value):
        return 0, 0, 0
    if id(value) not in known and depth <= MAX_DEPTH:
        parts = parts_of(value)
        own = len(parts) + (0 if isinstance(value, slice) else len(value) / 50)
        below = [_measure(part, known, depth + 1) for part in parts]
        height = 1 + max((height for _, height, _ in below), default=0)
        known[id(value)] = own + sum(entries for entries, _, _ in below), height, own
    if depth > MAX_DEPTH or depth + known[id(value)][1] > MAX_DEPTH + 1:
        raise TooComplexError(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")
    return known[id(value)]


def _is_pickled_as_it_is(value: object) -> bool:
    """False for an object that chooses what to pickle, and may leave a sharded tensor out."""
    if is_collection(value) or isinstance(value, torch.nn.Module):
        return True
    kind, hooks = type(value), ("__getstate__", "__reduce__")
    chooses = any(getattr(kind, hook, None) is not getattr(object, hook, None) for hook in hooks)
    return not chooses or dataclasses.is_dataclass(value)
