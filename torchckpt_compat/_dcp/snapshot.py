"""Corrects what torch's blocking stager makes of the state for `async_save`.

That stager turns containers into plain ones, shares `BytesIO` objects, and up to 2.6 shares CPU
tensors too. It still copies the tensors, under their usual keys. Everything else is copied here.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Callable
from typing import Any

import torch

from .._torch.tensors import (
    is_a,
    is_ordinary,
    local_pieces,
    local_tensor,
    shard_fields,
    with_local_tensor,
)
from .._transfer import staging
from .._transfer.workers import Workers
from .._transfer.writing import host_copy
from .._tree.containers import SCALARS, entries_of
from .._tree.stateful import TupleAsList

_OPENED = (dict, list, tuple)  # As torch's stager opens them.


class Snapshot:
    """One staging of a state dict.

    >>> Snapshot().take({"size": torch.Size([2]), "w": torch.ones(1)}, stage=dict)
    {'size': torch.Size([2]), 'w': tensor([1.])}
    """

    def __init__(self, takes_gpu_tensors: bool = False) -> None:
        """With `takes_gpu_tensors`, those are copied here too, through pinned buffers."""
        self.gpu_tensors = 0
        self._takes_gpu_tensors = takes_gpu_tensors
        self._memo: dict[int, Any] = {}
        self._buffers: list[torch.Tensor] = []
        self._workers = Workers()

    def take(self, state: dict[Any, Any], stage: Callable[[Any], Any]) -> Any:
        """`stage` is torch's stager."""
        staged = stage(self._only_tensors(state) or {})
        with contextlib.closing(self._workers):
            return self._completed(state, staged)

    def _only_tensors(self, value: Any) -> Any:
        """The part of a value that the stager is to copy. None if there is no such part."""
        if isinstance(value, torch.Tensor):
            return None if self._is_for_pinned_buffers(value) else value
        if not isinstance(value, _OPENED) or _holds_only_scalars(value):
            return None
        parts = {name: self._only_tensors(part) for name, part in entries_of(value)}
        found = {name: part for name, part in parts.items() if part is not None}
        return (found if isinstance(value, dict) else list(parts.values())) if found else None

    def _completed(self, value: Any, staged: Any) -> Any:
        """A copy of the value, given the stager's copy of the tensors in it."""
        if type(value) in SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, staged)
        if not isinstance(value, _OPENED):
            return copy.deepcopy(value, self._memo)
        if _holds_only_scalars(value):
            return _of_same_class(value, dict(value) if isinstance(value, dict) else list(value))
        tensors = dict(entries_of(staged))
        parts = {name: self._completed(part, tensors.get(name)) for name, part in entries_of(value)}
        return _of_same_class(value, parts if isinstance(value, dict) else list(parts.values()))

    def _tensor(self, tensor: torch.Tensor, staged: torch.Tensor | None) -> torch.Tensor:
        """A copy that shares no memory with the live tensor. `staged` is the stager's, if any."""
        if staged is None:
            self._buffers = self._buffers or [staging.new_buffer(pinned=True) for _ in range(2)]
            self.gpu_tensors += 1
            local = host_copy(local_tensor(tensor).detach(), self._buffers, self._workers)
            return with_local_tensor(tensor, local)
        if is_a(tensor, "ShardedTensor"):
            pieces = zip(local_pieces(tensor), local_pieces(staged))
            is_shared = any(live.tensor.data_ptr() == new.tensor.data_ptr() for live, new in pieces)
            return copy.deepcopy(staged) if is_shared else staged
        if staged is tensor or local_tensor(staged) is local_tensor(tensor):
            staged = tensor.detach().clone()
        vars(staged).update(shard_fields(tensor))  # The stager drops them.
        return staged

    def _is_for_pinned_buffers(self, tensor: torch.Tensor) -> bool:
        if not self._takes_gpu_tensors or is_a(tensor, "ShardedTensor") or shard_fields(tensor):
            return False
        local = local_tensor(tensor)
        is_plain = is_ordinary(local) and staging.is_on_gpu(local)
        return is_plain and with_local_tensor(tensor, local) is not None


def _holds_only_scalars(container: Any) -> bool:
    parts = container.values() if isinstance(container, dict) else container
    return SCALARS.issuperset(map(type, parts))


def _of_same_class(original: Any, plain: Any) -> Any:
    """The parts in a container of the original's class, if that survives a pickle.

    Otherwise in a plain container, as on stock torch. `plain` is a dict or a list.
    """
    plain = tuple(plain) if isinstance(original, tuple) else plain
    if type(original) is TupleAsList:
        return TupleAsList(plain)
    if type(original) is type(plain):
        return plain
    parts = dict(entries_of(plain))
    with contextlib.suppress(Exception):
        # Placeholders stand for the parts, so that no value is read for this trial.
        trial = _deep_copy_with(original, dict.fromkeys(parts, 0))
        if list(entries_of(pickle.loads(pickle.dumps(trial)))) == list(entries_of(trial)):
            result = _deep_copy_with(original, parts)
            if type(result) is type(original) and dict(entries_of(result)).keys() == parts.keys():
                return result
    return plain


def _deep_copy_with(container: Any, parts: dict[Any, Any]) -> Any:
    """A shallow copy would share the attributes, in which a subclass may keep its values too."""
    entries = ((name, old) for name, old in entries_of(container) if type(old) not in SCALARS)
    return copy.deepcopy(container, {id(old): parts[name] for name, old in entries})
