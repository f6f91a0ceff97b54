"""Gives a checkpoint's entries other keys. The result is a manifest like any other."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Union

from .._formats.manifest import Container, Entry, Manifest, SavedNode
from .._text import listing, show
from .._tree.containers import substitute
from .._tree.tree import Path, Tree, flat
from .optimizers import FLAT_GROUPS, FLAT_STATE, saved_optimizers

Rename = Union[Mapping[str, str], Callable[[str], Union[str, None]]]


def new_keys(keys: Collection[str], rename: Rename) -> dict[str, str]:
    """Maps each key that changes. A rule replaces whole leading parts, and the longest one wins.

    >>> new_keys(["a.b.w", "a.bb.w"], {"a.b": "a.c"})
    {'a.b.w': 'a.c.w'}
    """
    if callable(rename):
        changes = {key: new for key in keys if (new := rename(key)) is not None and new != key}
        if wrong := [new for new in changes.values() if not isinstance(new, str) or not new]:
            raise TypeError(
                f"rename must return a key or None, and returned {show(repr(wrong[0]))}."
            )
        if not changes:
            raise ValueError("The rename function changes no key of the checkpoint.")
        return changes
    if not isinstance(rename, Mapping) or not all(
        isinstance(n, str) for p in rename.items() for n in p
    ):
        raise TypeError("rename must map saved keys to new ones, as strings, or be a function.")
    rules = {old.strip("."): new.strip(".") for old, new in rename.items()}
    changes, used = {}, set()
    for key in keys:
        head = key
        while head and head not in rules:
            head = head.rpartition(".")[0]
        if head in rules:
            used.add(head)
            changes[key] = ".".join(filter(None, (rules[head], key[len(head) :].removeprefix("."))))
    if unused := [old for old in rules if old not in used]:
        raise ValueError(
            f"The rename of {listing(unused)} matches no key of the checkpoint. A rule takes whole "
            f"leading parts of a saved key, such as these: {listing(list(keys), 3)}."
        )
    return {key: new for key, new in changes.items() if new != key}


def renamed(manifest: Manifest, changes: Mapping[str, str], template: Tree | None) -> Manifest:
    """Optimizer state that is keyed by name follows its parameter."""
    if not changes:
        return manifest
    paths = {key: _new_path(manifest.path(key), new) for key, new in changes.items()}
    followers, lists = _following_optimizers(manifest, paths, template)
    paths = followers | paths
    entries: dict[str, Entry] = {}
    for key, old in manifest.entries.items():
        entry = copy.copy(old)
        entry.path = paths.get(key) or manifest.path(key)
        entry.key = flat(entry.path) if key in paths else key
        entry.renames = lists.get(key, old.renames)
        if not entry.key or entries.setdefault(entry.key, entry) is not entry:
            other = entries[entry.key].source if entry.key else "the top"
            raise ValueError(
                f"The rename would make {show(other)} and {show(key)} one key, {show(entry.key)}."
            )
    moves = {key: entry.path for key, entry in zip(manifest.entries, entries.values())}
    containers: dict[Path, Container] | None = {} if manifest.has_structure else None
    if containers is not None:
        _move_containers(manifest.root, (), moves, containers)
    return Manifest(
        entries, containers, is_flattened=manifest.is_flattened, maybe_legacy=manifest.maybe_legacy
    )


def with_new_names(entry: Entry, value: Any) -> Any:
    """A value that was read, with the parameter names in it following the rename."""
    names = entry.renames
    if not names:
        return value
    return substitute(
        value, lambda part: names.get(part, part) if type(part) is str else part, set()
    )


def _new_path(old: Path, key: str) -> Path:
    """Cuts the new key into steps as the old one was cut, as far as that is possible."""
    tail: list[str | int] = []
    head, parts = list(old), key.split(".")
    while len(head) > 1 and parts[-len(own := str(head[-1]).split(".")) :] == own:
        tail.insert(0, head.pop())
        del parts[-len(own) :]
    steps: list[str | int] = []
    for number, step in enumerate(head):
        size = len(parts) if number == len(head) - 1 else str(step).count(".") + 1
        text, parts = ".".join(parts[:size]), parts[size:]
        is_position = type(step) is int and text.isdecimal() and text.isascii()
        steps += [int(text) if is_position else text] if text else []
    return (*steps, *tail)


def _move_containers(
    node: SavedNode, old: Path, moves: Mapping[str, Path], into: dict[Path, Container]
) -> list[Path]:
    """Records the containers at their new paths, and returns the node's.

    `old` is the path for a node that has no entry below it.
    """
    if node.key is not None:
        return [moves[node.key]]
    own: dict[Path, None] = {}
    children = [(step, node.children[step]) for step in node.steps() if step in node.children]
    moved = {
        step: _move_containers(child, (), moves, into)
        for step, child in children
        if any(child.keys())
    }
    # An empty dict has no key to rename, so it goes where its first neighbour went.
    home = next((path[:-1] for paths in moved.values() for path in paths if path), old)
    for step, child in children:
        name = int(step) if node.is_list else step
        paths = moved.get(step) or _move_containers(child, (*home, name), moves, into)
        for path in filter(None, paths):
            own[path[:-1]] = None
            _note(into, node, path, step)
    if not children and node.container:
        into[old] = node.container
    return list(own) or [old]


def _note(into: dict[Path, Container], parent: SavedNode, path: Path, old_step: str) -> None:
    example, names, _ = parent.container or Container({}, {})
    known = into.get(path[:-1])
    if type(path[-1]) is int:
        length = max(path[-1] + 1, known.length if known else 0)
        into[path[:-1]] = Container(example if names is None else [], None, length)
        return
    if known is None or known.names is None:
        known = into[path[:-1]] = Container({} if names is None else example, {})
    name = (names or {}).get(old_step, old_step) if path[-1] == old_step else path[-1]
    assert known.names is not None
    known.names.setdefault(str(path[-1]), name)


def _following_optimizers(
    manifest: Manifest, paths: Mapping[str, Path], template: Tree | None
) -> tuple[dict[str, Path], dict[str, Mapping[str, str]]]:
    """The new paths of optimizer state, and the names to replace in each list of parameters."""
    tensors = [key for key in manifest.entries if manifest.is_tensor(key)]
    names = {
        old: new
        for key in tensors
        if key in paths
        for old, new in zip(_endings(manifest.path(key)), _endings(paths[key]))
        if old != new
    }
    # Another model in the checkpoint may have the same names, and an optimizer of its own.
    unchanged = {
        name for key in tensors if key not in paths for name in _endings(manifest.path(key))
    }
    followers: dict[str, Path] = {}
    lists: dict[str, Mapping[str, str]] = {}
    for top, keys in saved_optimizers(manifest).items():
        known = _names_in(template.node(flat(top)) if top else template.root) if template else set()
        own = {
            old: new
            for old, new in names.items()
            if (new in known and old not in known) or (not known and old not in unchanged)
        }
        for key in keys if own else ():
            path = manifest.path(key)
            first, *rest = path[len(top) :]
            if first == "param_groups":
                lists[key] = own
            elif first == "state" and rest and rest[0] in own:
                followers[key] = (*top, first, own[str(rest[0])], *rest[1:])
            elif (name := _flat_parameter(str(first), own)) is not None:
                followers[key] = (*top, str(first).replace(f".{name}.", f".{own[name]}.", 1), *rest)
    return followers, lists


def _endings(path: Path) -> list[str]:
    """The names that an optimizer may know a tensor by: its path within any container above it."""
    return [flat(path[start:]) for start in reversed(range(len(path)))]


def _names_in(optimizer: object) -> set[str]:
    """The parameter names that an optimizer of the template has."""
    state = getattr(optimizer, "value", None)
    if not isinstance(state, Mapping):
        return set()
    names = {
        k[len(FLAT_GROUPS) :].rpartition(".")[0]
        for k in map(str, state)
        if k.startswith(FLAT_GROUPS)
    }
    groups = state.get("param_groups")
    for group in groups if isinstance(groups, list) else ():
        listed = (
            [*group.get("params", ()), *group.get("param_names", ())]
            if isinstance(group, Mapping)
            else []
        )
        names.update(name for name in listed if isinstance(name, str))
    return names


def _flat_parameter(step: str, names: Collection[str]) -> str | None:
    name = step.partition(".")[2] if step.startswith((FLAT_GROUPS, FLAT_STATE)) else ""
    while name and name not in names:
        name = name.rpartition(".")[0]
    return name or None
