"""Questions about tensors, answered without importing `torch.distributed`'s tensor classes."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch

from ._containers import SCALARS

_ATOMS = SCALARS | {torch.Tensor, torch.nn.Parameter}


def is_a(value: object, class_name: str) -> bool:
    """Whether `value` is an instance of torch's class of that name, wherever it is defined."""
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("torch.")
        for kind in type(value).__mro__
    )


def is_sharded(value: object) -> bool:
    return type(value) not in _ATOMS and (is_a(value, "DTensor") or is_a(value, "ShardedTensor"))


def is_meta(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return bool(value.is_meta)
    return isinstance(value, torch.Tensor) and not is_a(value, "ShardedTensor") and value.is_meta


def parts_of(value: Any) -> Iterable[Any]:
    """The objects that a copy or a pickle of `value` would contain, as far as that can be seen."""
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return () if SCALARS.issuperset(map(type, value)) else value
    if isinstance(value, (type, ModuleType, FunctionType, torch.Tensor)):
        return ()
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()


def holds_sharded(value: object) -> bool:
    """Whether pickling `value` would store one rank's shard as if it were a whole tensor."""
    pending, seen = [value], {}
    while pending:
        part = pending.pop()
        if type(part) in _ATOMS or id(part) in seen:
            continue
        seen[id(part)] = part
        if is_sharded(part):
            return True
        if not _picks_own_state(part):
            pending.extend(parts_of(part))
    return False


def _picks_own_state(value: object) -> bool:
    if isinstance(value, (Mapping, list, tuple, set, frozenset, deque, torch.nn.Module)):
        return False
    kind = type(value)
    hooks = ("__getstate__", "__reduce__")
    custom = any(getattr(kind, hook, None) is not getattr(object, hook, None) for hook in hooks)
    return custom and not dataclasses.is_dataclass(value)


def is_dense(tensor: Any) -> bool:
    """Whether its values lie in memory of its own, as plain numbers."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or is_sharded(tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def plain_values(tensor: Any) -> Any:
    """A dense tensor's values, contiguous and on the CPU. It copies only if it must."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def box(corner: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    """The index of a chunk in its whole tensor."""
    return tuple(slice(at, at + size) for at, size in zip(corner, sizes))
