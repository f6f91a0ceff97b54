"""Removes the names of wrappers from a state dict's keys."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from .._text import show
from .._torch.tensors import is_sharded, local_tensor, storage_id
from .modules import inner_of

_ALWAYS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_MAYBE = "module"  # DDP's and DataParallel's, and also a name that people give their own.
Prefix = tuple[str, ...]


class LiveModules:
    """The modules of this process that have a child called `module`.

    Keys cannot tell a wrapper from a module whose only child has that name. A model that still
    owns the state dict's tensors can.
    """

    @cached_property
    def _owners(self) -> dict[tuple[int, str], set[tuple[int, bool]]]:
        owners: dict[tuple[int, str], set[tuple[int, bool]]] = defaultdict(set)
        for value in gc.get_objects():
            if not issubclass(type(value), torch.nn.Module):
                continue
            children = vars(value).get("_modules")
            child = children.get(_MAYBE) if isinstance(children, dict) else None
            if child is None:
                continue
            owner = id(value), inner_of(value) is not None
            for named in (child.named_parameters, child.named_buffers):
                for name, tensor in named(remove_duplicate=False):
                    owners[_identity(tensor, name.split("."))].add(owner)
        return owners

    def is_wrapper(self, tensors: list[tuple[Any, list[str]]]) -> bool | None:
        """Whether a wrapper's child holds these tensors under these names. None if nothing does."""
        found = [own for tensor in tensors if (own := self._owners.get(_identity(*tensor)))]
        common = set.intersection(*found) if found else set()
        return any(is_wrapper for _, is_wrapper in common) if common else None


class Renaming:
    def __init__(self, state: Mapping[Any, Any], live: LiveModules) -> None:
        self._live = live
        self._wrappers: dict[Prefix, bool] = {}
        self._children: dict[Prefix, set[str]] = defaultdict(set)
        self._below: dict[Prefix, list[tuple[Any, list[str]]]] = defaultdict(list)
        versions = versions_of(state)
        is_state_dict = versions is not None or any(map(torch.is_tensor, state.values()))
        keys = [key for key in state if isinstance(key, str)] if is_state_dict else []
        for key in keys:
            parts, is_tensor = _without_known(key.split(".")), torch.is_tensor(state[key])
            for end in range(len(parts)) if is_tensor or len(parts) > 1 else ():
                self._children[tuple(parts[:end])].add(parts[end])
                if is_tensor and parts[end] == _MAYBE:
                    self._below[tuple(parts[:end])].append((state[key], parts[end + 1 :]))
        self._modules: dict[Prefix, set[str]] = defaultdict(set)  # The children that are modules.
        for name in [*(key.rpartition(".")[0] for key in keys), *(versions or ())]:
            parts = _without_known(str(name).split(".")) if name else []
            for end, part in enumerate(parts):
                self._modules[tuple(parts[:end])].add(part)
        self.keys = {key: self._rename_key(key) for key in keys}
        owners: dict[str, str] = {}
        for old, new in self.keys.items():
            if owners.setdefault(new, old) != old:
                raise ValueError(
                    f"The keys {show(owners[new])} and {show(old)} would collide as {show(new)} "
                    "once the wrapper names are removed."
                )

    def metadata(self, versions: Mapping[str, Any]) -> dict[str, Any]:
        """A wrapper's entry gives way to that of the module inside it, whose name is longer."""
        renamed = {name: ".".join(self._kept(name.split("."))) for name in versions}
        winners = {renamed[name]: name for name in sorted(versions, key=len)}
        return {new: versions[winners[new]] for new in renamed.values()}

    def _rename_key(self, key: str) -> str:
        *modules, name = key.split(".")
        return ".".join([*self._kept(modules), name])

    def _kept(self, modules: list[str]) -> list[str]:
        kept: list[str] = []
        modules = _without_known(modules)
        for end, name in enumerate(modules):
            if name != _MAYBE or not self._is_wrapper(tuple(modules[:end]), leading=not kept):
                kept.append(name)
        return kept

    def _is_wrapper(self, prefix: Prefix, leading: bool) -> bool:
        if len(self._modules[prefix]) > 1:  # A wrapper has one child.
            return False
        if prefix not in self._wrappers:
            known = self._live.is_wrapper(self._below[prefix])
            guess = leading and self._children.get(prefix) == {_MAYBE}
            self._wrappers[prefix] = guess if known is None else known
        return self._wrappers[prefix]


def versions_of(state: object) -> dict[str, Any] | None:
    """A state dict's `_metadata`. Some dicts answer any attribute, so it is not asked for."""
    versions = vars(state).get("_metadata") if type(state).__dictoffset__ else None
    return versions if isinstance(versions, dict) else None


def _without_known(names: list[str]) -> list[str]:
    return [name for name in names if name not in _ALWAYS]


def _identity(tensor: Any, path: list[str]) -> tuple[int, str]:
    local = local_tensor(tensor)
    plain = not is_sharded(local) and local.layout == torch.strided
    plain = plain and not torch.nn.parameter.is_lazy(local)
    name = ".".join(_without_known(path))
    return storage_id(local) if plain else id(tensor), name
