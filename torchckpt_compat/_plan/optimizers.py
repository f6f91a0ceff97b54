"""What is particular to an optimizer's state: which parameters have any depends on the run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import CheckpointError
from .._formats.manifest import Manifest
from .._text import listing, show
from .._torch.casts import is_narrowing
from .._torch.modules import casts_state_to_parameters, parameters_of
from .._torch.tensors import is_dense, is_sharded, local_tensor
from .._tree.tree import Kind, Node, Path, Tree, below
from .ties import identity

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
    names = {
        step[len(FLAT_GROUPS) :].rpartition(".")[0]
        for step, child in node.children.items()
        if step.startswith(FLAT_GROUPS) and child.key in manifest.entries
    }
    by_parameter: dict[str, list[Node]] = {}
    for step, child in node.children.items() if names else ():
        name = step.removeprefix(FLAT_STATE) if step.startswith(FLAT_STATE) else ""
        while name and name not in names:
            name = name.rpartition(".")[0]
        by_parameter.setdefault(name, []).append(child)
    for name, children in by_parameter.items():
        if name and not any(child.key in manifest.entries for child in children):
            yield from children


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


def live_optimizers(template: Tree) -> list[Node]:
    nodes = (template.root, *template.containers.values())
    return [n for n in nodes if isinstance(n.owner, torch.optim.Optimizer) and is_nested(n)]


def refuse_whole_moments(node: Node, fresh: set[str], manifest: Manifest) -> None:
    """A plain tensor beside a sharded parameter would load, and fail at the next step."""
    for number, parameter in enumerate(parameters_of(node.owner)):
        saved = (
            manifest.find((*node.saved_path, "state", str(number)))
            if is_sharded(parameter)
            else None
        )
        if keys := [
            k for k in (saved.keys() if saved else ()) if k in fresh and manifest.entries[k].shape
        ]:
            raise CheckpointError(
                f"The optimizer has sharded parameters, and no state yet to load {listing(keys)} "
                "into. Take the template from torch.distributed.checkpoint.state_dict."
                "get_state_dict, which creates the sharded tensors, or take one step first."
            )


def refuse_reordered(node: Node, template: Tree, manifest: Manifest) -> None:
    """An optimizer knows its parameters by position, and the checkpoint does not say which.

    So if it follows the order of a model whose saved order is another, the moments would move.
    """
    groups = [group["params"] for group in node.owner.param_groups]
    saved_state = manifest.find((*node.saved_path, "state")) if manifest.has_structure else None
    if saved_state is None or not any(saved_state.keys()):
        return
    for module in template.containers.values():
        saved = (
            manifest.find(module.saved_path) if isinstance(module.owner, torch.nn.Module) else None
        )
        order = [step for step in saved.steps() if step in module.children] if saved else []
        if order == list(filter(set(order).__contains__, module.children)):
            continue
        now, then = _positions(module, list(module.children)), _positions(module, order)
        for parameters in (*groups, parameters_of(node.owner)):
            own = [key for key in map(identity, parameters) if key in then]
            if own == sorted(own, key=now.__getitem__) != sorted(own, key=then.__getitem__):
                raise CheckpointError(
                    f"The modules of {show(module.key)} were saved in another order, and "
                    f"{show(node.key)} knows its parameters only by position, so its moments could "
                    "go to the wrong ones. Build the model in the saved order, or build the "
                    "optimizer in that order and load it in a call of its own."
                )


def rounded_state(optimizer: Any, state_dict: Any) -> list[str]:
    """The state whose values `Optimizer.load_state_dict` is about to change by a cast."""
    try:
        ids = [id_ for group in state_dict["param_groups"] for id_ in group["params"]]
        pairs = [(id_, state_dict["state"].get(id_)) for id_ in ids]
    except (KeyError, TypeError, AttributeError):
        return []  # Torch has its own error for that.
    if not casts_state_to_parameters(optimizer):
        return []
    return [
        f"state.{id_}.{name}"
        for (id_, state), parameter in zip(pairs, parameters_of(optimizer))
        for name, value in (state.items() if isinstance(state, Mapping) else ())
        if name != "step" and parameter.is_floating_point() and _is_rounded(value, parameter.dtype)
    ]


def _is_rounded(value: Any, dtype: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not is_narrowing(value.dtype, dtype):
        return False
    value = local_tensor(value).detach()
    return is_dense(value) and bool(
        ((value.to(dtype).to(value.dtype) != value) & (value == value)).any()
    )


def _positions(module: Node, steps: list[str]) -> dict[Any, int]:
    """Where each tensor first appears among the steps."""
    tensors = [module.children[step].value for step in steps]
    return {identity(tensor): at for at, tensor in reversed(list(enumerate(tensors)))}
