"""The layout of an optimizer's state dict, which the rest of a load asks this module about.

    nested  {"state": {P: {"exp_avg": ...}}, "param_groups": [{"params": [P], "lr": ...}]}
    flat    {"state.P.exp_avg": ..., "param_groups.P.lr": ...}

A parameter P is a number in `optimizer.state_dict()`, and a name in what `get_state_dict` gives.
Only the latter can be flat. A parameter that has had no gradient yet has no state.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._formats.manifest import Manifest
from .._torch.modules import parameters_of
from .._tree.tree import Kind, Node, Path, below

STATE, GROUPS, PARAMS, NAMES = "state", "param_groups", "params", "param_names"
SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")
FLAT_STATE, FLAT_GROUPS = f"{STATE}.", f"{GROUPS}."
Read = Callable[[list[str]], dict[str, Any]]  # Gives the values of some small pickled entries.


class Group(NamedTuple):
    """What a parameter group says about its parameters."""

    parameters: list[Any]  # Numbers or names in a state dict, and tensors in a live optimizer.
    names: list[str]  # Its `param_names`, if it has any.


def is_nested(node: Node) -> bool:
    """Whether the node is an optimizer's state dict in the nested layout."""
    state, groups = node.children.get(STATE), node.children.get(GROUPS)
    if state is None or groups is None or (state.kind, groups.kind) != (Kind.DICT, Kind.LIST):
        return False
    return all(PARAMS in group.children for group in groups.children.values())


def is_optimizer(node: Node) -> bool:
    """Whether the node is an optimizer's state dict in either layout."""
    return is_nested(node) or any(step.startswith(FLAT_GROUPS) for step in node.children)


def is_keyed_by_id(node: Node) -> bool:
    """Whether a nested optimizer knows its parameters by number."""
    lists = [group.children[PARAMS].value for group in node.children[GROUPS].children.values()]
    return all(isinstance(ids, list) and all(type(id_) is int for id_ in ids) for ids in lists)


def is_group(node: Node) -> bool:
    """Whether the node is a parameter group of a nested optimizer."""
    groups = node.parent
    in_groups = groups is not None and groups.kind is Kind.LIST and groups.name == GROUPS
    return in_groups and PARAMS in node.children


def is_state(node: Node | None) -> bool:
    """Whether the node is the dict that holds the state of each parameter."""
    return bool(node and node.name == STATE and node.parent and GROUPS in node.parent.children)


def saved_optimizers(manifest: Manifest) -> dict[Path, list[str]]:
    """The path of each saved optimizer, with its keys."""
    paths = {key: manifest.path(key) for key in manifest.entries}
    tops: dict[Path, list[str]] = {
        path[:depth]: []
        for path in paths.values()
        for depth, step in enumerate(path)
        if f"{step}.".startswith(FLAT_GROUPS)
    }
    for key, path in paths.items() if tops else ():
        for depth in range(len(path)):
            if path[:depth] in tops:
                tops[path[:depth]].append(key)
    return tops


def parameter_lists(node: Node, manifest: Manifest) -> tuple[str, ...]:
    """The entries that list the saved optimizer's parameters. There are none if it is unsaved."""
    groups = below(node.key, GROUPS)
    if manifest.is_pickle(groups):  # Torch 2.3 saved all groups as one item.
        return (groups,)
    keys = (f"{groups}.{number}.{PARAMS}" for number in itertools.count())
    return tuple(itertools.takewhile(manifest.is_pickle, keys))


def saved_groups(node: Node, manifest: Manifest, read: Read) -> list[Group]:
    """Reads the parameters of each group that was saved for a nested optimizer."""
    keys = parameter_lists(node, manifest)
    names = [key.removesuffix(PARAMS) + NAMES for key in keys]
    values = read([*keys, *filter(manifest.is_pickle, names)])
    groups = [{PARAMS: values[key], NAMES: values.get(name)} for key, name in zip(keys, names)]
    return contents_of(values.get(below(node.key, GROUPS), groups))


def contents_of(groups: Iterable[Mapping[str, Any]]) -> list[Group]:
    """The parameters and names of each group, live or saved."""
    return [Group(group.get(PARAMS, []), list(group.get(NAMES) or ())) for group in groups]


def saved_state(
    node: Node, optimizer: torch.optim.Optimizer, manifest: Manifest
) -> Iterator[tuple[torch.Tensor, list[str]]]:
    """Each parameter of a live optimizer, with the keys that were saved for its position."""
    for number, parameter in enumerate(parameters_of(optimizer)):
        saved = manifest.find((*node.saved_path, STATE, str(number)))
        yield parameter, list(saved.keys()) if saved else []


def without_saved_state(node: Node, manifest: Manifest) -> Iterator[Node]:
    """In a nested optimizer, the state of each parameter for which nothing was saved."""
    for state in node.children[STATE].children.values():
        if not any(leaf.key in manifest.entries for leaf in state.leaves()):
            saved = manifest.find(state.saved_path)
            if state.kind is Kind.DICT and state.children and not (saved and any(saved.keys())):
                yield state


def flat_keys_without_saved_state(node: Node, manifest: Manifest) -> Iterator[Node]:
    """In a flat optimizer, the state keys of each saved parameter that has no saved state."""
    names = _flat_names(
        step for step, part in node.children.items() if part.key in manifest.entries
    )
    by_parameter: dict[str, list[Node]] = {}
    for step, child in node.children.items() if names else ():
        if step.startswith(FLAT_STATE):
            by_parameter.setdefault(_parameter_in(step, names), []).append(child)
    for name, children in by_parameter.items():
        if name and not any(child.key in manifest.entries for child in children):
            yield from children


def unsaved_parameters(
    stateless: Mapping[Node, tuple[str, ...]], values: Mapping[str, Any]
) -> list[Node]:
    """Of the parameters with no saved state, those that the saved optimizer did not even have.

    `values` holds what was read for their `parameter_lists`.
    """
    names = {}
    for keys in set(stateless.values()):
        items = [item for key in keys for item in values.get(key) or ()]
        groups = contents_of(item for item in items if isinstance(item, dict))
        saved = [name for parameters, _ in groups for name in parameters] if groups else items
        names[keys] = set(map(str, saved))
    return [node for node, keys in stateless.items() if str(node.name) not in names[keys]]


def with_integer_ids(state_dict: Mapping[Any, Any]) -> dict[Any, Any] | None:
    """The state with its parameters' numbers as keys, where DCP made text of them. Else None.

    >>> with_integer_ids({"state": {"0": {}}, "param_groups": [{"params": [0]}]})
    {0: {}}
    """
    groups, state = state_dict.get(GROUPS), state_dict.get(STATE)
    if not (isinstance(groups, list) and isinstance(state, dict)):
        return None
    lists = [group.get(PARAMS) for group in groups if isinstance(group, Mapping)]
    ids = {str(n): n for part in lists if isinstance(part, list) for n in part if type(n) is int}
    return None if ids.keys().isdisjoint(state) else {ids.get(k, k): v for k, v in state.items()}


def flattening_of_save(key: str, unread: Collection[str]) -> bool | None:
    """For a missing key of a group: whether the save was flat, if it had the other layout."""

    def is_nested_key(rest: str) -> bool:
        position, _, option = rest.partition(".")
        return position.isdecimal() and "." not in option

    head, is_in_groups, rest = f".{key}".partition(f".{FLAT_GROUPS}")
    prefix = f"{head}.{FLAT_GROUPS}"[1:]
    other = next((name[len(prefix) :] for name in unread if name.startswith(prefix)), None)
    if not is_in_groups or (other is None and prefix[:-1] not in unread):
        return None
    was_nested = other is None or is_nested_key(other)
    return None if was_nested == is_nested_key(rest) else not was_nested


def names_in_paths(paths: Collection[Path]) -> set[str]:
    """The parameter names in paths inside an optimizer. There are none if it goes by number."""
    names = {str(path[1]) for path in paths if path[0] == STATE and len(path) > 2}
    names |= _flat_names(str(path[0]) for path in paths)
    return set() if all(map(str.isdecimal, names)) else names


def names_in(state_dict: Any) -> set[str]:
    """The parameter names in an optimizer's state dict of either layout."""
    if not isinstance(state_dict, Mapping):
        return set()
    names, groups = _flat_names(map(str, state_dict)), state_dict.get(GROUPS)
    groups = [g for g in groups if isinstance(g, Mapping)] if isinstance(groups, list) else []
    for parameters, listed in contents_of(groups):
        names.update(name for name in (*parameters, *listed) if isinstance(name, str))
    return names


def with_new_name(path: Path, names: Mapping[str, str]) -> Path:
    """A path inside an optimizer, with its parameter renamed.

    >>> with_new_name(("state.a.weight.step",), {"a.weight": "b.weight"})
    ('state.b.weight.step',)
    """
    first, *rest = map(str, path)
    if first == STATE and rest:
        return (first, names.get(rest[0], rest[0]), *path[2:])
    name = _parameter_in(first, names) if first.startswith((FLAT_GROUPS, FLAT_STATE)) else ""
    return (first.replace(f".{name}.", f".{names[name]}.", 1), *path[1:]) if name else path


def _flat_names(steps: Iterable[str]) -> set[str]:
    """The parameters that a flat optimizer's keys name, as in `param_groups.a.weight.lr`."""
    options = (step for step in steps if step.startswith(FLAT_GROUPS))
    return {step[len(FLAT_GROUPS) :].rpartition(".")[0] for step in options}


def _parameter_in(step: str, names: Container[str]) -> str:
    """Which of the parameters a flat optimizer's key belongs to, or "" if none."""
    name = step.partition(".")[2]
    while name and name not in names:
        name = name.rpartition(".")[0]
    return name
