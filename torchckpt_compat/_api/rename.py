"""Gives a checkpoint's entries other keys. The result is a manifest like any other."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Union

from .._errors import warn
from .._formats.checkpoint import Checkpoint, manifest_of_state
from .._formats.manifest import Container, Entry, Manifest, SavedNode
from .._plan import optimizers
from .._plan.plan import Whole
from .._plan.restore import Builder
from .._text import listing, show
from .._tree.containers import substitute
from .._tree.tree import Path, Tree, flat

Rename = Union[Mapping[str, str], Callable[[str], Union[str, None]]]
Names = dict[str, str]  # The new name of each parameter that gets one.


def keys_in_rules(rename: Rename | None) -> list[str]:
    """The saved keys that the rules name. A pickled object that hides one has to be built first."""
    if not rename or callable(rename):
        return []
    return [old.strip(".") for old in rename if isinstance(old, str) and old.strip(".")]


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
    names = [*rename, *rename.values()] if isinstance(rename, Mapping) else [None]
    if not all(isinstance(name, str) for name in names):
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
    """The manifest with the new keys. Optimizer state that goes by name follows its parameter."""
    if not changes:
        return manifest
    paths = {key: _new_path(manifest.path(key), new) for key, new in changes.items()}
    followers, lists = _follow_in_optimizers(manifest, paths, template)
    paths |= followers
    moves = {key: paths.get(key) or manifest.path(key) for key in manifest.entries}
    entries: dict[str, Entry] = {}
    for key, old in manifest.entries.items():
        entry = copy.copy(old)
        entry.path = moves[key]
        entry.key = flat(moves[key]) if key in paths else key
        entry.parameter_names = lists.get(key, old.parameter_names)
        if not entry.key or entries.setdefault(entry.key, entry) is not entry:
            other = entries[entry.key].source if entry.key else "the top"
            raise ValueError(
                f"The rename would make {show(other)} and {show(key)} one key, {show(entry.key)}."
            )
    above = {path[:end] for path in moves.values() for end in range(len(path))}
    if taken := [flat(path) for path in paths.values() if path in above]:
        raise ValueError(f"The rename would put a value at {listing(taken)}, where a container is.")
    containers: dict[Path, Container] | None = {} if manifest.has_structure else None
    if containers is not None:
        _move_containers(manifest.root, (), moves, containers)
    return Manifest(
        entries, containers, is_flattened=manifest.is_flattened, maybe_legacy=manifest.maybe_legacy
    )


def read_values(checkpoint: Checkpoint, manifest: Manifest, keys: list[str]) -> dict[str, Any]:
    """Reads pickled entries by their keys in a manifest that may have been renamed."""
    entries = [manifest.entries[key] for key in keys]
    values = checkpoint.read_values([entry.source for entry in entries]) if entries else {}
    return {entry.key: _with_new_names(entry, values[entry.source]) for entry in entries}


def with_renamed_keys(state: Any, rename: Rename) -> Any:
    """A loaded state in new containers. Its tensors stay the same objects, and so stay tied.

    >>> with_renamed_keys({"old": {"step": 3}}, {"old": "new"})
    {'new': {'step': 3}}
    """
    manifest = manifest_of_state(state, None)
    if manifest.ambiguous:
        raise ValueError(
            f"A rename cannot tell apart the keys {listing(sorted(manifest.ambiguous))}."
        )
    manifest = renamed(manifest, new_keys(manifest.entries, rename), None)
    values = {key: _with_new_names(entry, entry.value) for key, entry in manifest.entries.items()}
    return Builder(trusted=True).build(Whole(manifest.root, None, values))


def _with_new_names(entry: Entry, value: Any) -> Any:
    """An entry's value, in which the names of parameters follow the rename."""
    names = entry.parameter_names
    if not names:
        return value
    return substitute(value, lambda v: names.get(v, v) if type(v) is str else v, skip=set())


def _new_path(old: Path, key: str) -> Path:
    """Cuts the new key into steps at the old path's cuts, as far as that is possible.

    >>> _new_path(("model", "a.weight"), "model.inner.a.weight")
    ('model', 'inner.a.weight')
    """
    tail: list[str | int] = []
    head, parts = list(old), key.split(".")
    while len(head) > 1 and parts[-len(last := str(head[-1]).split(".")) :] == last:
        tail.insert(0, head.pop())
        del parts[-len(last) :]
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
    places: dict[Path, None] = {}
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
            places[path[:-1]] = None
            _add_to_parent(into, node, path, step)
    if not children and node.container:
        into[old] = node.container
    return list(places) or [old]


def _add_to_parent(
    into: dict[Path, Container], parent: SavedNode, path: Path, old_step: str
) -> None:
    """Records that the container above `path` has that child, which came from `parent`."""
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


def _follow_in_optimizers(
    manifest: Manifest, paths: Mapping[str, Path], template: Tree | None
) -> tuple[dict[str, Path], dict[str, Names]]:
    """The new paths of optimizer state, and the names to replace in each list of parameters.

    `paths` has the new path of each key that the rename itself changes.
    """
    saved = optimizers.saved_optimizers(manifest)
    in_optimizers = set().union(*saved.values())
    tensors = filter(manifest.is_tensor, manifest.entries) if saved else ()
    weights = {k: flat(paths[k]) if k in paths else k for k in tensors if k not in in_optimizers}
    moved: dict[str, Path] = {}
    lists: dict[str, Names] = {}
    for top, keys in saved.items():
        tails = {key: manifest.path(key)[len(top) :] for key in keys}
        tops = {key: paths.get(key, manifest.path(key))[: -len(tails[key])] for key in keys}
        new_top = tops[keys[0]]
        live = template and (template.node(flat(new_top)) if new_top else template.root)
        if template and not live:
            continue
        saved_names = optimizers.names_in_paths(tails.values())
        models = _models_with(saved_names, weights) if saved_names else _parents(manifest, paths)
        known = optimizers.names_in(live.value) if live else set()
        candidates = {model: _new_names(model, weights, known) for model in models}
        names = _choose(candidates, top, saved_names, known)
        for key, tail in tails.items() if names else ():
            if tail[0] == optimizers.GROUPS:
                lists[key] = names
            elif paths.get(key, tail)[-len(tail) :] == tail:  # Else a rule names it itself.
                moved[key] = (*tops[key], *optimizers.with_new_name(tail, names))
    return moved, lists


def _models_with(names: set[str], keys: Collection[str]) -> list[str]:
    """Each prefix, with its dot, under which a tensor was saved for all of the names."""
    one = min(names)
    prefixes = [key[: -len(one)] for key in keys if f".{key}".endswith(f".{one}")]
    return [prefix for prefix in prefixes if all(prefix + name in keys for name in names)]


def _parents(manifest: Manifest, paths: Mapping[str, Path]) -> list[str]:
    """The prefix of one container in which tensors were renamed, if there is just one."""
    parents = {manifest.path(key)[:-1] for key in paths if manifest.is_tensor(key)}
    return [f"{flat(parent)}." if parent else "" for parent in parents if len(parents) == 1]


def _new_names(model: str, weights: Mapping[str, str], known: set[str]) -> Names:
    """The new names of a model's parameters, given the new key of each saved weight.

    A new name is the end of a new key. Where it could start anywhere, the `known` names decide.
    """
    names = {}
    for key, new in weights.items():
        if key != new and key.startswith(model):
            name, parts = key[len(model) :], new.split(".")
            is_only_moved = not new.startswith(model) and f".{new}".endswith(f".{name}")
            likely = name if is_only_moved else ".".join(parts[model.count(".") :])
            endings = (".".join(parts[start:]) for start in range(len(parts)))
            names[name] = next(filter(known.__contains__, (likely, *endings)), likely)
    return {old: new for old, new in names.items() if old != new}


def _choose(candidates: Mapping[str, Names], top: Path, saved: set[str], known: set[str]) -> Names:
    """Of several models with the same names, takes the one that the optimizer at `top` fits."""

    def fit(model: str) -> tuple[int, int]:
        names = {candidates[model].get(name, name) for name in saved}
        nearness = max(n for n in range(len(top) + 1) if not n or model.startswith(flat(top[:n])))
        return len(names & known), nearness

    best = max(map(fit, candidates), default=None)
    models = [model for model in candidates if fit(model) == best]
    if all(candidates[model] == candidates[models[0]] for model in models):
        return candidates[models[0]] if models else {}
    message = (
        f"The optimizer {show(flat(top))} could belong to any of "
        f"{listing([model[:-1] for model in models])}, which are not renamed alike."
    )
    if known:
        raise ValueError(f"{message} Give them the same rules.")
    warn(f"{message} Its names stay as they were saved.")
    return {}
