"""Makes optimizer state that is keyed by name follow its parameter through a rename."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from .._errors import warn
from .._formats.manifest import Manifest
from .._text import listing, show
from .._tree.tree import Path, Tree, flat
from .optimizers import FLAT_GROUPS, FLAT_STATE, flat_parameter_names, saved_optimizers

Names = dict[str, str]  # The new name of each parameter that gets one.


def follow(
    manifest: Manifest, paths: Mapping[str, Path], template: Tree | None
) -> tuple[dict[str, Path], dict[str, Names]]:
    """The new paths of optimizer state, and the names to replace in each list of parameters.

    `paths` has the new path of each key that the rename itself changes.
    """
    optimizers = saved_optimizers(manifest)
    in_optimizers = {key for keys in optimizers.values() for key in keys}
    tensors = filter(manifest.is_tensor, manifest.entries) if optimizers else ()
    new_keys = {k: flat(paths[k]) if k in paths else k for k in tensors if k not in in_optimizers}
    moved: dict[str, Path] = {}
    lists: dict[str, Names] = {}
    for top, keys in optimizers.items():
        tails = {key: manifest.path(key)[len(top) :] for key in keys}
        tops = {key: paths.get(key, manifest.path(key))[: -len(tails[key])] for key in keys}
        new_top = tops[keys[0]]
        live = template and (template.node(flat(new_top)) if new_top else template.root)
        if template and not live:
            continue
        saved_names = _saved_names(tails.values())
        models = _models_with(saved_names, new_keys) if saved_names else _parents(manifest, paths)
        known = _names_in(live.value) if live else set()
        candidates = {model: _new_names(model, new_keys, known) for model in models}
        names = _choose(candidates, top, saved_names, known)
        for key, tail in tails.items() if names else ():
            if tail[0] == "param_groups":
                lists[key] = names
            elif paths.get(key, tail)[-len(tail) :] == tail:  # Else a rule names it itself.
                moved[key] = (*tops[key], *_with_new_name(tail, names))
    return moved, lists


def _saved_names(tails: Collection[Path]) -> set[str]:
    """Empty for an optimizer that knows its parameters by number."""
    names = {str(tail[1]) for tail in tails if tail[0] == "state" and len(tail) > 2}
    names |= flat_parameter_names([str(tail[0]) for tail in tails])
    return set() if all(map(str.isdecimal, names)) else names


def _models_with(names: set[str], keys: Collection[str]) -> list[str]:
    """Each prefix, with its dot, under which a tensor was saved for all of the names."""
    one = min(names)
    prefixes = [key[: -len(one)] for key in keys if f".{key}".endswith(f".{one}")]
    return [prefix for prefix in prefixes if all(prefix + name in keys for name in names)]


def _parents(manifest: Manifest, paths: Mapping[str, Path]) -> list[str]:
    """The prefix of one container in which tensors were renamed, if there is just one."""
    parents = {manifest.path(key)[:-1] for key in paths if manifest.is_tensor(key)}
    return [f"{flat(parent)}." if parent else "" for parent in parents if len(parents) == 1]


def _new_names(model: str, new_keys: Mapping[str, str], known: set[str]) -> Names:
    """A new name is the end of a new key. Where that could start anywhere, the template decides."""
    names = {}
    for key, new in new_keys.items():
        if key != new and key.startswith(model):
            name, parts = key[len(model) :], new.split(".")
            is_only_moved = not new.startswith(model) and f".{new}".endswith(f".{name}")
            likely = name if is_only_moved else ".".join(parts[model.count(".") :])
            endings = (".".join(parts[start:]) for start in range(len(parts)))
            names[name] = next(filter(known.__contains__, (likely, *endings)), likely)
    return {old: new for old, new in names.items() if old != new}


def _choose(candidates: Mapping[str, Names], top: Path, saved: set[str], known: set[str]) -> Names:
    """Several models may have the same names, as an average of the weights or a critic does."""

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


def _names_in(state: Any) -> set[str]:
    """The parameter names that an optimizer of the template has."""
    if not isinstance(state, Mapping):
        return set()
    names, groups = flat_parameter_names(list(map(str, state))), state.get("param_groups")
    for group in groups if isinstance(groups, list) else ():
        for listed in ("params", "param_names") if isinstance(group, Mapping) else ():
            names.update(name for name in group.get(listed, ()) if isinstance(name, str))
    return names


def _with_new_name(tail: Path, names: Names) -> Path:
    """`tail` is a path within the optimizer, such as `("state", "a.weight", "step")`."""
    first, *rest = map(str, tail)
    if first == "state" and rest:
        return (first, names.get(rest[0], rest[0]), *tail[2:])
    name = first.partition(".")[2] if first.startswith((FLAT_GROUPS, FLAT_STATE)) else ""
    while name and name not in names:
        name = name.rpartition(".")[0]
    return (first.replace(f".{name}.", f".{names[name]}.", 1), *tail[1:]) if name else tail
