"""Checks, before anything is loaded, that saved optimizer state belongs to the live parameters.

An optimizer knows its parameters by position, and a checkpoint rarely says which they were.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._formats.manifest import Manifest
from .._text import count, show
from .._torch.modules import is_torchs_optimizer, parameters_of
from .._torch.tensors import is_sharded, whole_shape
from .._tree.containers import ABSENT
from .._tree.tree import Kind, Node, Tree, below
from . import builders, explain
from .optimizers import is_nested, saved_lists_of_parameters
from .plan import LoadPlan, Mismatch
from .ties import identity

Read = Callable[[list[str]], dict[str, Any]]  # Gives the values of some small pickled entries.
_is_lazy = torch.nn.parameter.is_lazy
_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def live_optimizers(template: Tree) -> list[Node]:
    nodes = template.root_and_containers()
    return [n for n in nodes if isinstance(n.owner, torch.optim.Optimizer) and is_nested(n)]


def why_not_its_state(node: Node, template: Tree, manifest: Manifest, read: Read) -> str | None:
    """Says why the saved state of a live optimizer could go to the wrong parameters, if so."""
    saved = _saved_groups(node, manifest, read)
    reasons = list(_groups_that_differ(node, saved))
    names = [group.get("param_names") for group in saved]
    if not (all(names) and names == [own.get("param_names") for own in node.owner.param_groups]):
        reasons += _modules_that_moved(node, template, manifest)
    if not reasons:
        return None
    return (
        f"{reasons[0]}. An optimizer knows its parameters only by position, so its moments could "
        "go to the wrong ones. Pass strict=False to keep the live optimizer. Or build it with the "
        "saved parameters in the saved order, and load it in a call of its own."
    )


def note_unsaved_parameters(plan: LoadPlan, read: Read) -> None:
    """For state that is keyed by name. A load through torch learns this only as it reads."""
    stateless = [(n, builder) for n, builder in plan.writes if type(builder) is builders.NoState]
    loaded = builders.Loaded(read(list({key for _, own in stateless for key in own.lists})))
    for node, builder in stateless:
        builder.required = False
        if builder.build(loaded) is ABSENT:
            plan.missing += [leaf.key for leaf in node.leaves()]


def check_new_state(plan: LoadPlan, node: Node) -> None:
    """For the saved moments that a live optimizer has no tensors for yet."""
    is_torchs = is_torchs_optimizer(node.owner)
    for parameter, keys in _saved_state(node, plan.manifest):
        new = [key for key in keys if key in plan.fresh and plan.manifest.entries[key].shape]
        if new and is_sharded(parameter):  # They would load, and fail at the next step.
            plan.refusal = explain.unsharded_moments_message(new)
        for key in new if is_torchs and not _is_lazy(parameter) else ():
            saved = plan.manifest.entries[key].shape
            if key.endswith(_SHAPED_LIKE_THE_PARAMETER) and saved != whole_shape(parameter):
                plan.mismatched.append(Mismatch(key, saved, parameter.size()))


def state_of_kept_parameters(plan: LoadPlan, kept: set[str]) -> Iterator[str]:
    """The optimizer state to leave out, because the keys in `kept` keep their live values."""
    leaves = plan.template.leaves
    tensors = {identity(leaves[key].value) for key in kept if key in leaves}
    for node in live_optimizers(plan.template):
        for parameter, keys in _saved_state(node, plan.manifest):
            if identity(parameter) in tensors or not kept.isdisjoint(keys):
                yield from keys
    for node in filter(is_nested, plan.template.root_and_containers()):
        for own in node.children["state"].children.values():
            keys = [leaf.key for leaf in own.leaves()]
            yield from () if kept.isdisjoint(keys) else keys


def _saved_state(node: Node, manifest: Manifest) -> Iterator[tuple[Any, list[str]]]:
    for number, parameter in enumerate(parameters_of(node.owner)):
        saved = manifest.find((*node.saved_path, "state", str(number)))
        yield parameter, list(saved.keys()) if saved else []


def _saved_groups(node: Node, manifest: Manifest, read: Read) -> list[dict[str, Any]]:
    keys = saved_lists_of_parameters(node, manifest)
    names = [key.removesuffix("params") + "param_names" for key in keys]
    values = read([*keys, *filter(manifest.is_pickle, names)])
    groups = [{"params": values[k], "param_names": values.get(n)} for k, n in zip(keys, names)]
    return values.get(below(node.key, "param_groups"), groups)  # Torch 2.3 saved one item.


def _groups_that_differ(node: Node, saved: list[dict[str, Any]]) -> Iterator[str]:
    prefix = below(node.key, "param_groups")
    if len(saved) > len(node.owner.param_groups):
        yield f"{show(prefix)} was saved with {len(saved)} groups, and now has fewer"
    for number, (then, now) in enumerate(zip(saved, node.owner.param_groups)):
        where, size = show(f"{prefix}.{number}"), len(then["params"])
        if size != len(now["params"]) and len(saved) == len(node.owner.param_groups):
            yield f"{where} was saved with {count(size, 'parameter')}, and has {len(now['params'])}"
        old, new = (list(group.get("param_names") or ()) for group in (then, now))
        if any(name != other and name in new for name, other in zip(old, new)):
            yield f"The parameters of {where} were saved in another order"


def _modules_that_moved(node: Node, template: Tree, manifest: Manifest) -> Iterator[str]:
    """An optimizer that follows the order of its model probably did so when it was saved."""
    states = {identity(parameter): keys for parameter, keys in _saved_state(node, manifest)}
    shapes = {identity(own): own.size() for own in parameters_of(node.owner) if not _is_lazy(own)}

    def could_have_been(place: Any, parameter: Any) -> bool:
        moments = (key for key in states[place] if key.endswith(_SHAPED_LIKE_THE_PARAMETER))
        return all(manifest.entries[key].shape == shapes.get(parameter) for key in moments)

    groups = [*(group["params"] for group in node.owner.param_groups), parameters_of(node.owner)]
    models = template.root_and_containers() if any(states.values()) else ()
    for model in (own for own in models if own.kind is Kind.DICT and own.has_tensor):
        saved = manifest.find(model.saved_path)
        live, order = list(model.children), saved.steps() if saved else []
        if order == live or not any(identity(n.value) in states for n in model.children.values()):
            continue
        now, then = _positions(model, live), _positions(model, order)
        for parameters in groups:
            own = [key for key in map(identity, parameters) if key in now]
            shared = [key for key in own if key in then]
            as_saved = sorted(shared, key=then.__getitem__)
            if own != sorted(own, key=now.__getitem__):
                continue
            # A state dict may just have been sorted. Its order then does not fit the moments.
            if shared != as_saved and all(map(could_have_been, shared, as_saved)):
                yield f"The modules of {show(model.key)} were saved in another order"
            elif len(shared) < len(own) and any(now[key] != then[key] for key in shared):
                yield f"{show(model.key)} has gained or lost layers, which moved the others"


def _positions(module: Node, steps: list[str]) -> dict[Any, int]:
    """Where each of the module's tensors first appears among the steps."""
    numbered = [(at, module.children.get(step)) for at, step in enumerate(steps)]
    return {identity(node.value): at for at, node in reversed(numbered) if node}
