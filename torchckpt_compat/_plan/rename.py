"""Gives a checkpoint's entries other keys. The result is a manifest like any other."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Union

from .._formats.manifest import Container, Entry, Manifest, SavedNode
from .._text import listing, show
from .._tree.containers import substitute
from .._tree.tree import Path, Tree, flat
from .rename_optimizers import follow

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
    followers, lists = follow(manifest, paths, template)
    paths |= followers
    entries: dict[str, Entry] = {}
    for key, old in manifest.entries.items():
        entry = copy.copy(old)
        entry.path = paths.get(key) or manifest.path(key)
        entry.key = flat(entry.path) if key in paths else key
        entry.parameter_names = lists.get(key, old.parameter_names)
        if not entry.key or entries.setdefault(entry.key, entry) is not entry:
            other = entries[entry.key].source if entry.key else "the top"
            raise ValueError(
                f"The rename would make {show(other)} and {show(key)} one key, {show(entry.key)}."
            )
    above = {entry.path[:end] for entry in entries.values() for end in range(len(entry.path))}
    if taken := [flat(path) for path in paths.values() if path in above]:
        raise ValueError(f"The rename would put a value at {listing(taken)}, where a container is.")
    moves = {key: entry.path for key, entry in zip(manifest.entries, entries.values())}
    containers: dict[Path, Container] | None = {} if manifest.has_structure else None
    if containers is not None:
        _move_containers(manifest.root, (), moves, containers)
    return Manifest(
        entries, containers, is_flattened=manifest.is_flattened, maybe_legacy=manifest.maybe_legacy
    )


def with_new_parameter_names(entry: Entry, value: Any) -> Any:
    """A value that was read, with the parameter names in it following the rename."""
    names = entry.parameter_names
    if not names:
        return value
    return substitute(
        value, lambda part: names.get(part, part) if type(part) is str else part, set()
    )


def _new_path(old: Path, key: str) -> Path:
    """Cuts the new key into steps at the old path's cuts, as far as that is possible.

    >>> _new_path(("model", "a.weight"), "model.inner.a.weight")
    ('model', 'inner.a.weight')
    """
    tail: list[str | int] = []
    head, parts = list(old), key.split(".")
    while len(head) > 1 and parts[-len(own := str(head[-1]).split(".")) :] == own:
        tail.insert(0, head.pop())
        del parts[-len(own) :]
    added = ".".join(parts).removeprefix(f"{flat(tuple(head))}.")
    if tail and type(tail[0]) is str and added != ".".join(parts):
        return (*head, f"{added}.{tail[0]}", *tail[1:])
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
    """Records the containers at their new paths, and returns where this node went.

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
            _add_to_parent(into, node, path, step)
    if not children and node.container:
        into[old] = node.container
    return list(own) or [old]


def _add_to_parent(
    into: dict[Path, Container], parent: SavedNode, path: Path, old_step: str
) -> None:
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
