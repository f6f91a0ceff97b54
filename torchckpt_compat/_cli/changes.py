"""What `--portable`, `--rename` and `--dtype` do to a state."""

from __future__ import annotations

import argparse
import re
from typing import Any

import torch

from .._errors import warn
from .._plan.ties import identity
from .._plan.whole import with_renamed_keys
from .._portable.copier import PortableCopier
from .._text import show
from .._torch.casts import overflows
from .._torch.tensors import is_dense
from .._tree.containers import substitute
from .._tree.reachable import reachable
from .entries import tree_of

_STEP = re.compile(r"(^|\.)state\..+\.step$")


def with_options_applied_to_keys(state: Any, arguments: argparse.Namespace) -> Any:
    """A rule may name the keys with or without the part that `--select` took off."""
    prefix = f"{arguments.select}."
    rules: dict[str, str] = {}
    keys = [f"{node.key}." for node in tree_of(state).leaves()] if arguments.rename else []
    for old, new in arguments.rename:
        is_whole = arguments.select and old.startswith(prefix) and f"{new}.".startswith(prefix)
        is_whole = is_whole and not any(key.startswith(f"{old.rstrip('.')}.") for key in keys)
        old, new = (old[len(prefix) :], new[len(prefix) :]) if is_whole else (old, new)
        if rules.setdefault(old, new) != new:
            raise ValueError(f"--rename gives {show(old)} two new names.")
    state = with_renamed_keys(state, rules) if rules else state
    return PortableCopier(snapshot=False).convert(state) if arguments.portable else state


def with_new_dtype(state: Any, dtype: str | None) -> Any:
    """Tied tensors stay tied."""
    if dtype is None:
        return state
    if any(isinstance(part, torch.nn.Module) for part in reachable(state)):
        raise ValueError("--dtype cannot cast inside a pickled module. Save its state_dict().")
    keys = {id(node.value): node.key for node in tree_of(state).leaves()}
    done: dict[Any, Any] = {}

    def swap(part: Any) -> Any:
        # An optimizer counts its steps in a float, which a cast would round.
        if not isinstance(part, torch.Tensor) or _STEP.search(keys.get(id(part), "")):
            return part
        if identity(part) not in done:
            done[identity(part)] = cast(keys.get(id(part), "a tensor"), part, dtype)
        return done[identity(part)]

    return substitute(state, swap)


def new_dtype(saved: Any, wanted: str | None) -> Any:
    """Only floating-point tensors are cast."""
    if wanted is None or not saved.is_floating_point:
        return saved
    if not hasattr(torch, wanted):
        raise ValueError(f"torch {torch.__version__} has no dtype {wanted}.")
    return getattr(torch, wanted)


def cast(key: str, tensor: Any, wanted: str | None) -> Any:
    dtype = new_dtype(tensor.dtype, wanted)
    if dtype != tensor.dtype and "_x2" in str(tensor.dtype):
        raise ValueError(f"{show(key)} is packed as {tensor.dtype}, which torch cannot cast.")
    if is_dense(tensor) and overflows(tensor, dtype):
        warn(f"{show(key)} has values that overflow {wanted}.")
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(tensor.detach().to(dtype), tensor.requires_grad)
    return tensor.to(dtype)
