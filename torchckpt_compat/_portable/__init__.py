"""`portable`: a copy of nested state that loads without a GPU, a process group or a wrapper."""

from __future__ import annotations

import copy
import dataclasses
import io
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist

from .._text import cause, show
from .._torch import tensors
from .._torch.modules import inner_of, versions_of
from .._torch.tensors import is_a, is_sharded
from .._tree.compact import Compactor
from .._tree.containers import MAX_DEPTH, SCALARS, SEQUENCES, emptied, sequence_like, with_changes
from .._tree.marks import Opaque, PerRank
from .._tree.reachable import holds_sharded, parts_of
from .wrappers import LiveModules, Renaming, cut_loose


def portable(obj: Any) -> Any:
    """Returns a copy of `obj` on the CPU, without DDP, compile or activation-checkpoint wrappers.

    `obj` is a module, a state dict, or any nesting of them. It is not changed, and later training
    does not change the copy. Sharded tensors are gathered, so every rank must then call this.

    >>> portable({"model": {"_orig_mod.weight": torch.ones(1)}})
    {'model': {'weight': tensor([1.])}}
    """
    return PortableCopier(snapshot=True).convert(obj)


class PortableCopier:
    """Walks one state, and copies each part in its portable form.

    Without `snapshot` the result is about to be saved, perhaps by one rank alone. It may then share
    memory with the original, and nothing is gathered.
    """

    def __init__(self, snapshot: bool) -> None:
        self._snapshot, self._live = snapshot, LiveModules()
        self._memo: dict[int, Any] = {}  # Shared with `copy.deepcopy`.
        self._alive: list[Any] = []  # The originals, so that their ids stay in use.
        self.left_sharded: list[str] = []
        self.changed = False

    def convert(self, state: Any) -> Any:
        self._tensors = _TensorCopier(Compactor(state))
        return self._part(state, "", 0)

    def _part(self, value: Any, key: str, depth: int) -> Any:
        """The portable form of a value, which is made once however often the value appears."""
        if type(value) in SCALARS:
            return value
        if id(value) not in self._memo:
            if depth > MAX_DEPTH:
                raise ValueError(f"{show(key, 80)} is nested more than {MAX_DEPTH} levels deep.")
            self._alive.append(value)
            self._memo[id(value)] = self._new_part(value, key, depth + 1)
        return self._memo[id(value)]

    def _new_part(self, value: Any, key: str, depth: int) -> Any:
        prefix = f"{key}." if key else ""
        if isinstance(value, torch.Tensor) or is_sharded(value):
            return self._tensor(value, key)
        if type(value) is Opaque:
            return Opaque(self._part(value.value, key, depth))
        if type(value) is PerRank:
            return PerRank(self._part(value.state(), key, depth), value.on_resize)
        if isinstance(value, (dict, UserDict, MappingProxyType)):
            return self._mapping(value, prefix, depth)
        if isinstance(value, SEQUENCES):
            return self._sequence(value, prefix, depth)
        if isinstance(value, torch.nn.Module):
            return self._object(value, key)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._dataclass(value, prefix, depth)
        return self._object(value, key) if self._snapshot else value

    def _tensor(self, tensor: torch.Tensor, key: str) -> torch.Tensor:
        if is_sharded(tensor) and not self._snapshot:
            self.left_sharded.append(key)
            return tensor
        is_lazy = torch.nn.parameter.is_lazy(tensor)
        if not self._snapshot and not is_lazy and tensor.is_cpu:
            return tensor
        self.changed = True
        return copy.deepcopy(tensor) if is_lazy else self._tensors.on_cpu(tensor)

    def _sequence(self, value: Sequence[Any], prefix: str, depth: int) -> Any:
        result: Any = value
        if not isinstance(value, tuple):  # It is noted before its parts, as it may contain itself.
            result = self._memo[id(value)] = sequence_like(value, []) if self._snapshot else value
        parts = [self._part(old, f"{prefix}{index}", depth) for index, old in enumerate(value)]
        if result is not value:
            result.extend(parts)
            return result
        pairs = enumerate(zip(value, parts))
        return with_changes(value, {index: new for index, (old, new) in pairs if new is not old})

    def _mapping(self, value: Mapping[Any, Any], prefix: str, depth: int) -> Any:
        """A mapping with portable values, and without the names of wrappers in its keys."""
        renaming = Renaming(value, self._live)
        result: Any = emptied(value) if self._snapshot else value
        self._memo[id(value)], entries = result, list(value.items())
        # In sorted order, so that ranks whose dicts are ordered differently gather alike.
        for index in sorted(range(len(entries)), key=lambda i: _text(entries[i][0])):
            name, inner = entries[index]
            if isinstance(name, torch.Tensor):  # As in `optimizer.state`.
                name = self._part(name, prefix, depth)
            elif isinstance(name, str) and renaming.keys.get(name, name) != name:
                name, self.changed = renaming.keys[name], True
            entries[index] = name, self._part(inner, prefix + _text(name), depth)
        if result is value:
            if all(new[0] is k and new[1] is v for new, (k, v) in zip(entries, value.items())):
                return value
            result = emptied(value)
        for name, inner in entries:
            result[name] = inner
        if (versions := versions_of(value)) is not None and type(result) is not dict:
            vars(result)["_metadata"] = OrderedDict(copy.deepcopy(renaming.metadata(versions)))
        return result

    def _dataclass(self, value: Any, prefix: str, depth: int) -> Any:
        result = self._memo[id(value)] = copy.copy(value)
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        for name in dict.fromkeys([*fields, *getattr(value, "__dict__", ())]):
            object.__setattr__(result, name, self._part(getattr(value, name), prefix + name, depth))
        return result

    def _object(self, value: Any, key: str) -> Any:
        """A deep copy, which finds each tensor and each wrapper already replaced in the memo."""
        if not self._snapshot and holds_sharded(value):
            self.left_sharded.append(key)
            return value
        modules: list[torch.nn.Module] = []
        self._prepare(value, key, set(), modules)
        try:
            for module in modules:
                if (inner := inner_of(module)) is not None:
                    self._memo[id(module)] = copy.deepcopy(inner, self._memo)
                    self.changed = True
            result = copy.deepcopy(value, self._memo)
        except Exception as error:
            raise TypeError(
                f"portable() cannot copy {show(key) or 'the object'}, a {type(value).__name__} "
                f"({cause(error)}). Pass its state dict instead."
            ) from error
        for module in modules:
            if id(module) in self._memo and inner_of(module) is None:
                cut_loose(self._memo[id(module)], module)
        return result

    def _prepare(self, value: Any, key: str, seen: set[int], found: list[torch.nn.Module]) -> None:
        """Copies the tensors inside an object, and adds its modules to `found`, innermost first."""
        if id(value) in seen or id(value) in self._memo:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._part(value, key, 0)
        elif is_a(value, "ScriptModule"):  # Its tensors live in C++.
            torch.jit.save(value, buffer := io.BytesIO())
            self._memo[id(value)] = torch.jit.load(io.BytesIO(buffer.getvalue()), "cpu")
        elif is_a(value, "FullyShardedDataParallel") or is_a(value, "FSDPModule"):
            raise TypeError(
                "portable() cannot unwrap an FSDP module. On every rank, call portable("
                "torch.distributed.checkpoint.state_dict.get_model_state_dict(model)) instead."
            )
        else:
            is_module = isinstance(value, torch.nn.Module)
            inner = inner_of(value) if is_module else None
            for part in parts_of(value) if inner is None else [inner]:
                self._prepare(part, key, seen, found)
            if is_module:
                found.append(value)


def _text(key: object) -> str:
    return "(tensor)" if isinstance(key, torch.Tensor) else str(key)


class _TensorCopier:
    """Copies tensors to the CPU, whole. Those that share memory still do so afterwards."""

    def __init__(self, compactor: Compactor) -> None:
        self._compactor = compactor
        self._copies: dict[Hashable, tuple[Any, Any]] = {}  # The original keeps the key in use.

    def on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            data = self._gathered(tensor) if is_sharded(tensor) else self._copied(tensor.detach())
        if not isinstance(tensor, torch.nn.Parameter):
            return data.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        if is_sharded(tensor) or type(data) is not torch.Tensor:
            return torch.nn.Parameter(data, tensor.requires_grad)
        parameter = tensors.as_parameter(type(tensor), data, tensor.requires_grad)
        # Tags such as a learning-rate factor, but not what ties it to a job or a device.
        vars(parameter).update((k, v) for k, v in vars(tensor).items() if type(v) in SCALARS)
        return parameter

    def _copied(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU of a tensor that is not sharded."""
        is_plain = type(tensor) is torch.Tensor and tensors.is_dense(tensor)
        is_plain = is_plain and not (tensor.is_conj() or tensor.is_neg())
        if not is_plain or not (tensor.is_cpu or tensor.is_cuda):
            return tensor.clone() if tensor.is_cpu or tensor.is_meta else tensor.cpu()
        if (smaller := self._compactor.smaller(tensor)) is not None:
            return smaller
        # Copying the storage keeps views tied, and needs no contiguous copy on the GPU.
        storage, key = tensor.untyped_storage(), tensors.storage_id(tensor)
        if key not in self._copies:
            self._copies[key] = storage, storage.clone() if tensor.is_cpu else storage.cpu()
        view, data = torch.empty(0, dtype=tensor.dtype, device="cpu"), self._copies[key][1]
        return view.set_(data, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_a(tensor, "DTensor"):
            return _gathered_shards(tensor)
        if tensor.device_mesh.get_coordinate() is None:
            raise ValueError(
                "This rank is outside a DTensor's device mesh, so it cannot gather it."
            )
        key = tensors.identity(tensor), tensor.shape, tuple(tensor.placements)
        if key not in self._copies:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies[key] = tensor, whole.copy_(tensors.replicated(tensor))
        return self._copies[key][1].detach()


def _gathered_shards(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a sharded tensor that is no DTensor, from the pieces of all ranks."""
    local = [(corner, part.to("cpu", copy=True)) for corner, part in tensors.local_pieces(tensor)]
    shape, group, everyone = tensors.whole_shape(tensor), tensors.process_group_of(tensor), [local]
    if dist.is_available() and dist.is_initialized():
        everyone *= dist.get_world_size(group)
        dist.all_gather_object(everyone, local, group)
    pieces = {(at, tuple(part.shape)): part for shards in everyone for at, part in shards}
    if not tensors.tiles(shape, [(at, sizes) for at, sizes in pieces if 0 not in sizes]):
        raise ValueError(
            f"The ranks' shards do not make up a tensor of the shape {list(shape)}. "
            "Call portable() on every rank that holds a part of it."
        )
    whole = torch.empty(shape, dtype=tensor.dtype, device="cpu")
    for (corner, sizes), part in pieces.items():
        whole[tensors.box(corner, sizes)] = part
    return whole
