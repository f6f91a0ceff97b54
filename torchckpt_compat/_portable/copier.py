"""Walks nested state, and copies each part in its portable form."""

from __future__ import annotations

import copy
import dataclasses
import io
from collections import OrderedDict, UserDict, UserList, deque
from types import MappingProxyType
from typing import Any

import torch

from .._text import cause, show
from .._torch.tensors import is_a, is_sharded
from .._tree.containers import MAX_DEPTH, SCALARS, SEQUENCES, emptied, with_changes
from .._tree.opaque import Opaque
from .._tree.per_rank import PerRank
from .._tree.reachable import holds_sharded, parts_of, reachable
from . import modules
from .keys import LiveModules, Renaming, versions_of
from .tensors import Tensors


class PortableCopier:
    def __init__(self, snapshot: bool) -> None:
        """Without `snapshot` the result is about to be saved, perhaps by one rank alone.

        It may then share memory with the original, and nothing is gathered.
        """
        self._snapshot = snapshot
        self._tensors, self._live = Tensors(snapshot), LiveModules()
        self._memo: dict[int, Any] = {}  # Shared with `copy.deepcopy`.
        self._alive: list[Any] = []
        self.left_sharded: list[str] = []
        self.changed = False

    def convert(self, value: Any, key: str = "", depth: int = 0) -> Any:
        if type(value) in SCALARS:
            return value
        if not self._alive:  # The top of the state.
            self._tensors.expect(p for p in reachable(value) if isinstance(p, torch.Tensor))
        if id(value) in self._memo:
            return self._memo[id(value)]
        if depth > MAX_DEPTH:
            raise ValueError(f"{show(key, 80)} is nested more than {MAX_DEPTH} levels deep.")
        self._alive.append(value)
        result = self._memo[id(value)] = self._convert(value, key, depth)
        return result

    def _convert(self, value: Any, key: str, depth: int) -> Any:
        prefix, depth = f"{key}." if key else "", depth + 1
        if isinstance(value, torch.Tensor) or is_sharded(value):
            return self._tensor(value, key)
        if type(value) is Opaque:
            return Opaque(self.convert(value.value, key, depth))
        if type(value) is PerRank:
            return PerRank(self.convert(value.state(), key, depth), value.on_resize)
        if isinstance(value, (dict, UserDict, MappingProxyType)):
            return self._mapping(value, prefix, depth)
        if isinstance(value, (list, deque, UserList)) and self._snapshot:
            items = self._memo[id(value)] = copy.copy(value)
            for index, inner in enumerate(value):
                if (new := self.convert(inner, f"{prefix}{index}", depth)) is not inner:
                    items[index] = new
            return items
        if isinstance(value, SEQUENCES):
            if not isinstance(value, tuple):
                self._memo[id(value)] = value  # In case it contains itself.
            parts = [self.convert(inner, f"{prefix}{i}", depth) for i, inner in enumerate(value)]
            return with_changes(
                value, {i: new for i, new in enumerate(parts) if new is not value[i]}
            )
        is_module = isinstance(value, torch.nn.Module)
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_module:
            record = self._memo[id(value)] = copy.copy(value)
            fields = [
                field.name for field in dataclasses.fields(value) if hasattr(value, field.name)
            ]
            for name in dict.fromkeys([*fields, *getattr(value, "__dict__", ())]):
                object.__setattr__(
                    record, name, self.convert(getattr(value, name), prefix + name, depth)
                )
            return record
        return self._object(value, key) if self._snapshot or is_module else value

    def _tensor(self, tensor: Any, key: str) -> Any:
        if is_sharded(tensor) and not self._snapshot:
            self.left_sharded.append(key)
            return tensor
        result = self._tensors.on_cpu(tensor)
        self.changed = self.changed or result is not tensor
        return result

    def _mapping(self, value: Any, prefix: str, depth: int) -> Any:
        renaming = Renaming(value, self._live)
        result = self._memo[id(value)] = emptied(value) if self._snapshot else value
        entries = list(value.items())
        # In sorted order, so that ranks whose dicts are ordered differently gather alike.
        for index in sorted(range(len(entries)), key=lambda i: _text(entries[i][0])):
            name, inner = entries[index]
            new = renaming.keys.get(name, name) if isinstance(name, str) else name
            if isinstance(name, torch.Tensor):  # As in `optimizer.state`.
                new = self.convert(name, prefix, depth)
            is_renamed = isinstance(name, str) and new != name
            self.changed = self.changed or is_renamed
            name = name if isinstance(name, str) and not is_renamed else new
            entries[index] = name, self.convert(inner, prefix + _text(name), depth)
        if result is value:
            if all(new[0] is k and new[1] is v for new, (k, v) in zip(entries, value.items())):
                return value
            result = emptied(value)
        for name, inner in entries:
            result[name] = inner
        if (versions := versions_of(value)) is not None:
            vars(result)["_metadata"] = OrderedDict(copy.deepcopy(renaming.metadata(versions)))
        return result

    def _object(self, value: Any, key: str) -> Any:
        """A deep copy, for which every tensor and wrapper has been settled beforehand."""
        if not self._snapshot and holds_sharded(value):
            self.left_sharded.append(key)
            return value
        found: list[Any] = []
        self._prepare(value, key, set(), found)
        try:
            for module in found:  # Innermost first.
                if (inner := modules.inner_of(module)) is not None:
                    self._memo[id(module)] = copy.deepcopy(inner, self._memo)
                    self.changed = True
            result = copy.deepcopy(value, self._memo)
        except Exception as error:
            raise TypeError(
                f"portable() cannot copy {show(key) or 'the object'}, a {type(value).__name__} "
                f"({cause(error)}). Pass its state dict instead."
            ) from error
        for module in found:
            if id(module) in self._memo and modules.inner_of(module) is None:
                modules.tidy(self._memo[id(module)], module)
        return result

    def _prepare(self, value: Any, key: str, seen: set[int], found: list[Any]) -> None:
        if type(value) in SCALARS or id(value) in seen or id(value) in self._memo:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self.convert(value, key)
        elif is_a(value, "ScriptModule"):  # Its tensors live in C++.
            torch.jit.save(value, buffer := io.BytesIO())
            self._memo[id(value)] = torch.jit.load(io.BytesIO(buffer.getvalue()), "cpu")
        elif isinstance(value, torch.nn.Module):
            modules.refuse_fsdp(value)
            inner = modules.inner_of(value)
            for part in parts_of(value) if inner is None else [inner]:
                self._prepare(part, key, seen, found)
            found.append(value)
        else:
            for part in parts_of(value):
                self._prepare(part, key, seen, found)


def _text(key: object) -> str:
    return "(tensor)" if isinstance(key, torch.Tensor) else str(key)
