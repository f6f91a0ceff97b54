"""What is particular to an optimizer's state: which parameters have any depends on the run."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from .._errors import CheckpointError
from .._formats.manifest import Manifest
from .._torch.casts import is_narrowing
from .._torch.modules import casts_state_to_parameters, is_torchs_optimizer, parameters_of
from .._torch.tensors import is_dense, is_sharded, local_tensor
from .._tree.tree import Kind, Node, Path, below
from . import explain

_is_refusing = ContextVar("is_refusing", default=False)
FLAT_GROUPS, FLAT_STATE = "param_groups.", "state."  # With `flatten_optimizer_state_dict=True`.


def is_nested(node: Node) -> bool:
    state, groups = node.children.get("state"), node.children.get("param_groups")
    if state is None or groups is None or (state.kind, groups.kind) != (Kind.DICT, Kind.LIST):
        return False
    return all("params" in group.children for group in groups.children.values())


def is_keyed_by_id(node: Node) -> bool:
    """True for `optimizer.state_dict()`, and False for `get_state_dict`, which uses names."""
    groups = node.children["param_groups"].children.values()
    lists = [group.children["params"].value for group in groups]
    return all(isinstance(own, list) and all(type(id_) is int for id_ in own) for own in lists)


def saved_lists_of_parameters(node: Node, manifest: Manifest) -> list[str]:
    """The entries that say which parameters the saved optimizer had. Empty if it was not saved."""
    groups = below(node.key, "param_groups")
    if manifest.is_pickle(groups):  # As torch 2.3 saved them.
        return [groups]
    keys = (f"{groups}.{number}.params" for number in itertools.count())
    return list(itertools.takewhile(manifest.is_pickle, keys))


def without_saved_state(node: Node, manifest: Manifest) -> Iterator[Node]:
    """In a nested optimizer, the state of each parameter for which nothing was saved."""
    for own in node.children["state"].children.values():
        if not any(leaf.key in manifest.entries for leaf in own.leaves()):
            saved = manifest.find(own.saved_path)
            if own.kind is Kind.DICT and own.children and (saved is None or not any(saved.keys())):
                yield own


def flat_keys_without_saved_state(node: Node, manifest: Manifest) -> Iterator[Node]:
    """In a flat optimizer, the state keys of each saved parameter that has no saved state."""
    names = flat_parameter_names(
        step for step, child in node.children.items() if child.key in manifest.entries
    )
    by_parameter: dict[str, list[Node]] = {}
    for step, child in node.children.items() if names else ():
        name = step.removeprefix(FLAT_STATE) if step.startswith(FLAT_STATE) else ""
        while name and name not in names:
            name = name.rpartition(".")[0]
        by_parameter.setdefault(name, []).append(child)
    for name, children in by_parameter.items():
        if name and not any(child.key in manifest.entries for child in children):
            yield from children


def flat_parameter_names(steps: Iterable[str]) -> set[str]:
    """The parameters that a flat optimizer's steps name, as in `param_groups.a.weight.lr`."""
    own = (step for step in steps if step.startswith(FLAT_GROUPS))
    return {step[len(FLAT_GROUPS) :].rpartition(".")[0] for step in own}


def saved_optimizers(manifest: Manifest) -> dict[Path, list[str]]:
    """The path of each saved optimizer, with its keys."""
    paths = {key: manifest.path(key) for key in manifest.entries}
    tops: dict[Path, list[str]] = {
        path[:at]: []
        for path in paths.values()
        for at, step in enumerate(path)
        if f"{step}.".startswith(FLAT_GROUPS)
    }
    for key, path in paths.items():
        for at in range(len(path)):
            if path[:at] in tops:
                tops[path[:at]].append(key)
    return tops


@contextlib.contextmanager
def refusing_unsharded_moments() -> Iterator[None]:
    """For the one-call load, whose plan cannot see an optimizer inside another object."""
    token = _is_refusing.set(True)
    try:
        yield
    finally:
        _is_refusing.reset(token)


def check_sharding(optimizer: Any, state_dict: Any) -> None:
    """A plain moment beside a sharded parameter would load, and fail at the next step."""
    if _is_refusing.get() and is_torchs_optimizer(optimizer):
        unsharded = [
            key
            for key, value, parameter in _state_tensors(optimizer, state_dict)
            if value.dim() and is_sharded(parameter) and not is_sharded(value)
        ]
        if unsharded:
            raise CheckpointError(explain.unsharded_moments_message(unsharded))


def rounded_state(optimizer: Any, state_dict: Any) -> list[str]:
    """The state whose values `Optimizer.load_state_dict` is about to change by a cast."""
    if not casts_state_to_parameters(optimizer):
        return []
    return [
        key
        for key, value, parameter in _state_tensors(optimizer, state_dict)
        if parameter.is_floating_point() and _is_rounded(value, parameter.dtype)
    ]


def _state_tensors(optimizer: Any, state_dict: Any) -> list[tuple[str, Any, Any]]:
    """Each tensor of a state dict but the step count, between its key and its parameter."""
    try:
        ids = [id_ for group in state_dict["param_groups"] for id_ in group["params"]]
        pairs = [(id_, state_dict["state"].get(id_)) for id_ in ids]
    except (KeyError, TypeError, AttributeError):
        return []  # Torch has its own error for that.
    return [
        (f"state.{id_}.{name}", value, parameter)
        for (id_, state), parameter in zip(pairs, parameters_of(optimizer))
        for name, value in (state.items() if isinstance(state, Mapping) else ())
        if name != "step" and isinstance(value, torch.Tensor)
    ]


def _is_rounded(value: Any, dtype: Any) -> bool:
    if not is_narrowing(value.dtype, dtype):
        return False
    value = local_tensor(value).detach()
    return is_dense(value) and bool(
        ((value.to(dtype).to(value.dtype) != value) & (value == value)).any()
    )
