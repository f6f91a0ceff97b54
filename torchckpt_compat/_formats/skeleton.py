"""Unpickles a torch file's plain data, leaving tensors on disk and other objects unbuilt."""

from __future__ import annotations

import collections
import dataclasses
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._containers import MAX_DEPTH, SCALARS
from .._pickling.inert import Foreign, InertUnpickler, foreign
from .stored import Storage, Stored, Unusual

MAX_ENTRIES = 50_000_000  # Counting a shared container each time that it appears.
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


def _from_data(kind: type) -> Callable[..., Any]:
    def build(*arguments: Any) -> Any:
        if arguments and isinstance(arguments[0], int):
            raise ValueError(f"{kind.__name__} is asked to allocate {arguments[0]:,} bytes")
        return kind(*arguments)

    return build


def _latin_1(text: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes."""
    if encoding != "latin1":
        raise ValueError("bytes have an unexpected encoding")
    return text.encode(encoding)


def _only_item(values: tuple[Any], index: int) -> Any:
    """How `opaque` spells its value."""
    if type(values) is tuple and len(values) == 1 and index == 0:
        return values[0]
    return foreign("operator.getitem")()


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    """`rest` is requires_grad, hooks, the dtype (in `_v3` only), and flags such as conjugation."""
    dtype, flags = storage.dtype, rest[2:]
    if flags and isinstance(flags[0], torch.dtype):
        dtype, flags = flags[0], flags[1:]
    if not isinstance(dtype, torch.dtype) or any(isinstance(flag, type) for flag in flags):
        return foreign("torch.Tensor of an unknown dtype")()
    oddity = "torch.Tensor with flags" if any(flags) else storage.oddity
    needs_grad = bool(rest and rest[0])
    return Stored(storage, dtype, tuple(shape), tuple(strides), offset, needs_grad, False, oddity)


def _parameter(data: Any, requires_grad: bool, hooks: Any, state: Any = None) -> Any:
    if type(data) is not Stored:
        return data
    oddity = "torch.nn.Parameter with attributes" if state else data.oddity
    return dataclasses.replace(data, requires_grad=requires_grad, is_parameter=True, oddity=oddity)


def _subclass(rebuild: Any, kind: Any, arguments: Any, state: Any) -> Any:
    data = rebuild(*arguments)
    name = getattr(kind, "name", "torch.Tensor")
    return dataclasses.replace(data, oddity=name) if type(data) is Stored else foreign(name)()


def _sparse(layout: Any, data: tuple[Any, ...]) -> Unusual:
    values, shape = data[2:4] if type(data[2]) is Stored else data[1:3]  # Compressed, or COO.
    return Unusual("torch.Tensor, sparse", getattr(values, "dtype", None), tuple(map(int, shape)))


def _quantized(storage: Any, offset: int, shape: Any, *rest: Any) -> Unusual:
    return Unusual("torch.Tensor, quantized", storage.dtype, tuple(map(int, shape)))


def _meta(dtype: Any, shape: Any, *rest: Any) -> Unusual:
    return Unusual("torch.Tensor, meta", dtype, tuple(map(int, shape)))


_PLAIN: dict[str, Any] = {
    **{
        f"builtins.{k.__name__}": k
        for k in (set, frozenset, complex, slice, dict, list, int, float)
    },
    **{f"builtins.{kind.__name__}": _from_data(kind) for kind in (bytes, bytearray)},
    **{f"collections.{n}": getattr(collections, n) for n in ("OrderedDict", "Counter", "deque")},
    "collections.defaultdict": collections.defaultdict,
    "_codecs.encode": _latin_1,
    "_operator.getitem": _only_item,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    **{f"torch._utils._rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}


class Skeleton(InertUnpickler):
    def __init__(self, data: Any, start: int, storage: Callable[[str, Any, int], Storage]) -> None:
        """`storage` finds the bytes for a storage's key, dtype and size."""
        super().__init__(data, start)
        self._storage = storage

    def resolve(self, name: str) -> Any:
        module, _, attribute = name.rpartition(".")
        if module == "torch" and isinstance(vars(torch).get(attribute), torch.dtype):
            return vars(torch)[attribute]
        return _PLAIN[name] if name in _PLAIN else foreign(name)

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # The old format keeps a module's source beside its class.
            return identity[1]
        _, kind, key, _, count, *view = identity
        dtypes = torch.storage._storage_type_to_dtype_map()
        dtype = dtypes.get(kind.name.rpartition(".")[2], torch.uint8)
        storage = self._storage(str(key), dtype, int(count) * dtype.itemsize)
        if any(view):
            storage.oddity = "torch.Tensor on a view of a storage"
        return storage

    def load(self) -> Any:
        value = super().load()
        _count(value, {}, 0)
        return value


def parts(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Everything that is no container or scalar, with its flat key."""
    pending = [(key, value)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            inner = [*value.items(), *((name, name) for name in value if type(name) not in SCALARS)]
            inner += getattr(value, "__dict__", {}).items()
            inner.append(("default_factory", getattr(value, "default_factory", None)))
        elif isinstance(value, _CONTAINERS):
            inner = [] if SCALARS.issuperset(map(type, value)) else list(enumerate(value))
        elif isinstance(value, slice):
            inner = list(enumerate((value.start, value.stop, value.step)))
        else:
            yield key, value
            continue
        named = [(f"{key}.{n}" if key else str(n), v) for n, v in inner if type(v) not in SCALARS]
        pending.extend(reversed(named))


def foreign_name(part: Any) -> str | None:
    """What `part` stands in for, if it is no plain data."""
    if isinstance(part, Foreign) or (isinstance(part, type) and issubclass(part, Foreign)):
        return part.name
    if callable(part) and not isinstance(part, type):  # One of the builders above, as a value.
        return "a function"
    return part.oddity if isinstance(part, (Stored, Unusual)) else None


def _count(value: Any, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """The entries and the height of `value`. Refuses what nobody could walk."""
    if isinstance(value, slice):
        value, known = (value.start, value.stop, value.step), {}
    if not isinstance(value, _CONTAINERS):
        return 1, 0
    if id(value) not in known and depth <= MAX_DEPTH:
        inner = [*value, *value.values()] if isinstance(value, dict) else list(value)
        inner += getattr(value, "__dict__", {}).values()
        sizes = [_count(part, known, depth + 1) for part in inner if type(part) not in SCALARS]
        entries = len(inner) + sum(size for size, _ in sizes)
        known[id(value)] = entries, 1 + max((height for _, height in sizes), default=0)
        if entries > max(MAX_ENTRIES, 2 * len(inner)):
            raise TooComplexError(f"it expands to more than {MAX_ENTRIES:,} entries")
    if depth > MAX_DEPTH or depth + known[id(value)][1] > MAX_DEPTH + 1:
        raise TooComplexError(f"it is nested more than {MAX_DEPTH} levels deep, or contains itself")
    return known[id(value)]


class TooComplexError(pickle.UnpicklingError):
    """Not damage: torch itself may load such a file."""
