"""Gives each parameter of an optimizer its own saved state, with the dtype that it was saved in.

Torch hands out state by position. That the order has changed can show in the parameters' names,
in their shapes, or in the model that is loaded beside the optimizer.
"""

from __future__ import annotations

import contextlib
import gc
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._engine.call import Call, acted
from .._errors import CheckpointError, warn
from .._formats.manifest import Manifest
from .._text import listing, show
from .._torch.modules import (
    has_load_hooks,
    is_torchs_optimizer,
    parameters_of,
    steps_with_torchs_code,
)
from .._torch.tensors import identity, is_dense, is_narrowing, is_sharded, local_tensor
from .._tree.containers import ABSENT, entries_of, with_changes
from .._tree.tree import Kind, Node, Tree, below
from . import messages, optimizers
from .optimizers import GROUPS, NAMES, PARAMS, SHAPED_LIKE_THE_PARAMETER, STATE, Group

# The state that torch's algorithms can only step with in the dtype of the parameter.
_LIKE_THE_PARAMETER = {
    *SHAPED_LIKE_THE_PARAMETER,
    *("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "acc_delta", "grad_avg", "prev", "step_size"),
    *("ax", "row_var", "col_var", "variance"),
    *("d", "t", "H_diag", "prev_flat_grad", "old_dirs", "old_stps", "ro", "al"),  # LBFGS
}


class LoadOfObjects(Call):
    """A one-call load. While it runs, an optimizer refuses plain moments for sharded parameters.

    The load's plan cannot check that for an optimizer that is inside another object.
    """


@contextlib.contextmanager
def loading_exactly(optimizer: Optimizer, state_dict: Any) -> Iterator[None]:
    """Goes around torch's `load_state_dict`. It acts after the user's hooks and before them."""
    if not (_is_well_formed(optimizer, state_dict) or has_load_hooks(optimizer)):
        yield  # Torch has its own errors for that.
        return
    load = _Load(optimizer, state_dict)
    before = optimizer.register_load_state_dict_pre_hook(load.match)
    with before, optimizer.register_load_state_dict_post_hook(load.undo_casts, prepend=True):
        yield
    if load.rounded:
        warn(
            "Torch's optimizers need their state in the parameter's dtype, which rounds "
            f"{listing(load.rounded)}. To continue exactly, give the parameters the saved dtype."
        )


class _Load:
    """The two hooks of one `Optimizer.load_state_dict`."""

    def __init__(self, optimizer: Optimizer, given: Any) -> None:
        self._given = _states_in(given) if _is_well_formed(optimizer, given) else None
        self._states: list[tuple[Any, Any]] = []  # Each parameter's id, and its saved state.
        self._is_torchs = steps_with_torchs_code(optimizer)
        self._has_no_load_hooks = not has_load_hooks(optimizer)
        self._kept: list[str] = []
        self.rounded: list[str] = []

    def match(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The state dict with its parameters in the live order. Refuses if that is not known."""
        if not _is_well_formed(optimizer, state_dict):
            return state_dict
        now, given = _states_in(state_dict), self._given or ()
        # A hook that moves state around has taken charge of the order.
        if [id(state) for _, state in now] == [id(state) for _, state in given]:
            state_dict = _in_live_order(optimizer, state_dict)
        self._states = _states_in(state_dict)
        if misplaced := _permuted_shapes(optimizer, self._states):
            raise _another_order(
                f"the shapes of {listing(misplaced)} are those of each other's parameters"
            )
        if LoadOfObjects.is_running_here() and (keys := _unsharded(optimizer, self._states)):
            raise CheckpointError(messages.unsharded_moments(keys))
        return state_dict

    def undo_casts(self, optimizer: Optimizer) -> None:
        """Puts the saved values in the places of those that torch should not have cast."""
        for (id_, saved), parameter in zip(self._states, parameters_of(optimizer)):
            state = optimizer.state.get(parameter)
            for name in saved.keys() & state.keys() if isinstance(saved, dict) and state else ():
                if name != "step":  # Torch has rules of its own for that.
                    must_cast = self._is_torchs and name in _LIKE_THE_PARAMETER
                    key = f"{STATE}.{id_}.{name}"
                    state[name] = self._uncast(key, saved[name], state[name], must_cast)
        if self._kept:
            acted("optimizer_state", f"kept {listing(self._kept)} as saved")

    def _uncast(self, key: str, saved: Any, cast: Any, must_cast: bool) -> Any:
        """The saved value where it can stay as it was, and else what torch made of it."""
        if isinstance(saved, str):  # Torch makes the text of a generator of it.
            return saved
        if not (isinstance(saved, torch.Tensor) and isinstance(cast, torch.Tensor)):
            parts = dict(entries_of(saved))
            pairs = ((n, part, parts.get(n, ABSENT)) for n, part in entries_of(cast))
            new = ((n, part, self._uncast(key, old, part, must_cast)) for n, part, old in pairs)
            return with_changes(cast, {n: to for n, part, to in new if to is not part})
        if saved.dtype == cast.dtype or saved.shape != cast.shape:
            return cast
        is_wider = saved.dtype == torch.float32 and is_narrowing(saved.dtype, cast.dtype)
        is_counter = self._is_torchs and saved.dim() == 0  # Such as NAdam's `mu_product`.
        if not must_cast and (is_wider or is_counter or not saved.is_floating_point()):
            self._kept.append(key)
            return saved.to(cast.device, copy=True)
        if self._has_no_load_hooks and _is_rounded(saved, cast.dtype):
            self.rounded.append(key)
        return cast


def _is_well_formed(optimizer: Optimizer, state_dict: Any) -> bool:
    """Whether it is an optimizer's state dict with groups of the live sizes."""
    try:
        sizes = [len(group[PARAMS]) for group in state_dict[GROUPS]]
        _states_in(state_dict)
    except (KeyError, TypeError, AttributeError):
        return False
    return sizes == [len(group[PARAMS]) for group in optimizer.param_groups]


def _states_in(state_dict: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """By position, each parameter's id and its state or None."""
    return [
        (id_, state_dict[STATE].get(id_)) for group in state_dict[GROUPS] for id_ in group[PARAMS]
    ]


def _unsharded(optimizer: Optimizer, states: list[tuple[Any, Any]]) -> list[str]:
    """The keys of plain moments for sharded parameters, which would fail at the next step."""
    return [
        f"{STATE}.{id_}.{name}"
        for (id_, state), parameter in zip(states, parameters_of(optimizer))
        for name, value in entries_of(state)
        if is_torchs_optimizer(optimizer) and is_sharded(parameter) and name != "step"
        if isinstance(value, torch.Tensor) and value.dim() and not is_sharded(value)
    ]


def _is_rounded(value: torch.Tensor, dtype: torch.dtype) -> bool:
    if not is_narrowing(value.dtype, dtype):
        return False
    value = local_tensor(value).detach()
    return is_dense(value) and bool(
        ((value.to(dtype).to(value.dtype) != value) & (value == value)).any()
    )


def _another_order(evidence: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer was saved with its parameters in another order: {evidence}. Its moments "
        "go by position, so they would reach the wrong ones. Build it in the saved order."
    )


# From names


def places(groups: list[Group]) -> list[tuple[int, int]]:
    """Each parameter's group, and its position in that."""
    return [(n, at) for n, group in enumerate(groups) for at in range(len(group.parameters))]


def places_by_name(saved: list[Group], live: list[Group]) -> list[tuple[int, int]] | None:
    """For each live parameter, where it was saved. Empty if the names do not say.

    None if a name has moved, and the others cannot be told. Renamed parameters keep their places.

    >>> places_by_name([Group([0, 1, 2], ["a", "b", "c"])], [Group([0, 1, 2], ["b", "a", "x"])])
    [(0, 1), (0, 0), (0, 2)]
    """
    then, now = ([name for group in groups for name in group.names] for groups in (saved, live))
    if set(then) != set(now):
        then, now = ([messages.without_wrappers(str(n)) for n in names] for names in (then, now))
    spots = places(live)
    if places(saved) != spots or not len(set(then)) == len(set(now)) == len(then) == len(spots):
        return []
    where = dict(zip(then, spots))
    found = [where.get(name, spot) for name, spot in zip(now, spots)]
    if sorted(found) == spots:
        return found
    # A layer without parameters, such as dropout, renumbers the later ones in a `Sequential`.
    unnumbered = [[re.sub(r"\d+", "", str(name)) for name in names] for names in (then, now)]
    kept = [where[name] for name in now if name in where]
    return spots if unnumbered[0] == unnumbered[1] and kept == sorted(kept) else None


def _in_live_order(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Sorts each saved group's parameters by their names, if both sides have names."""
    saved, live = map(optimizers.contents_of, (state_dict[GROUPS], optimizer.param_groups))
    found, spots = places_by_name(saved, live), places(live)
    if found in ([], spots):
        return state_dict
    groups = [{**group, NAMES: now.names} for group, now in zip(state_dict[GROUPS], live)]
    # `set_state_dict` has put the parameters in order, but not their names.
    if not any(isinstance(id_, str) for group in saved for id_ in group.parameters):
        if found is None or [group for group, _ in found] != [group for group, _ in spots]:
            pairs = (pair for then, now in zip(saved, live) for pair in zip(then.names, now.names))
            old, new = next((old, new) for old, new in pairs if old != new)
            raise _another_order(f"{show(new)} is now in the position of {show(old)}")
        for number, group in enumerate(groups):
            group[PARAMS] = [saved[n].parameters[at] for n, at in found if n == number]
        acted("optimizer_state", "matched the state to parameters in another order by their names")
    return {**state_dict, GROUPS: groups}


# From shapes


def _permuted_shapes(optimizer: Optimizer, states: list[tuple[Any, Any]]) -> list[str]:
    """The keys of the states that fit not their parameters, and would in another order.

    Factored and quantized state fits no parameter at all.
    """
    keys, wanted, offered = [], Counter[torch.Size](), Counter[torch.Size]()
    is_known = is_torchs_optimizer(optimizer) and not isinstance(optimizer, torch.optim.LBFGS)
    for (id_, state), parameter in zip(states, parameters_of(optimizer)):
        tensors = {n: part for n, part in entries_of(state) if isinstance(part, torch.Tensor)}
        shapes = [t.size() for n, t in tensors.items() if n in _LIKE_THE_PARAMETER or not is_known]
        if is_lazy(parameter) or parameter.size() in filter(None, shapes):
            continue
        if is_known and {"row_var", "col_var"} <= tensors.keys():  # Adafactor.
            shapes = [torch.broadcast_shapes(*shapes)]
        shape = max(shapes, key=lambda size: (len(size), size.numel()), default=None)
        if shape is not None and shape != parameter.size() and (shape or is_known):
            keys.append(f"{STATE}.{id_}")
            wanted[shape] += 1
            offered[parameter.size()] += 1
        elif shape is None and is_known:
            offered[parameter.size()] += 1
    return [] if wanted - offered else keys


# From the model


def reordered_optimizers(template: Tree, manifest: Manifest) -> Iterator[tuple[Node, str]]:
    """Each optimizer's state that we do not hand over ourselves, if its model has been reordered.

    It comes with the message that says so. If both sides have names, `loading_exactly` uses those.
    """
    for node in template.root_and_containers():
        is_by_id = optimizers.is_nested(node) and optimizers.is_keyed_by_id(node)
        if node.owner is not None or not is_by_id:
            continue
        if not any(_changed_models(node, template, manifest)):  # As in nearly every load.
            continue
        groups = optimizers.contents_of(node.value[GROUPS])
        names = below(node.key, f"{GROUPS}.0.{NAMES}")
        if all(group.names for group in groups) and names in manifest.entries:
            continue
        candidates = _optimizers_behind(node, template)
        reasons = [
            next(modules_that_moved(node, one, template, manifest), "") for one in candidates
        ]
        if reasons and all(reasons):
            yield node, messages.other_parameters(node.key, reasons[0])


def _optimizers_behind(node: Node, template: Tree) -> list[Optimizer]:
    """The live optimizers whose state dict the node may be. It does not say so itself."""
    if isinstance(node.state_of, Optimizer):
        return [node.state_of] if _is_well_formed(node.state_of, node.value) else []
    tensors = {identity(leaf.value) for leaf in template.leaves.values() if leaf.has_tensor}
    alive = (value for value in gc.get_objects() if issubclass(type(value), Optimizer))
    return [
        optimizer
        for optimizer in alive
        if GROUPS in vars(optimizer)
        and _is_well_formed(optimizer, node.value)
        and not tensors.isdisjoint(map(identity, parameters_of(optimizer)))
    ]


def _changed_models(
    node: Node, template: Tree, manifest: Manifest
) -> Iterator[tuple[Node, list[str]]]:
    """Each dict outside the optimizer with new or reordered tensors, and its saved keys."""
    in_optimizer = set(node.walk())
    for model in template.root_and_containers():
        tensors = {step: None for step, part in model.children.items() if part.kind is Kind.TENSOR}
        if tensors and model.kind is Kind.DICT and model not in in_optimizer:
            saved = manifest.find(model.saved_path)
            order = saved.steps() if saved else []
            if order and [step for step in order if step in tensors] != list(tensors):
                yield model, order


def modules_that_moved(
    node: Node, optimizer: Optimizer, template: Tree, manifest: Manifest
) -> Iterator[str]:
    """A sentence for each model whose order the optimizer follows, and whose order has changed."""
    parameters = parameters_of(optimizer)
    saved_states = optimizers.saved_state(node, optimizer, manifest)
    states = {identity(parameter): keys for parameter, keys in saved_states}
    shapes = {identity(tensor): tensor.size() for tensor in parameters if not is_lazy(tensor)}

    def could_have_been(place: Hashable, parameter: Hashable) -> bool:
        moments = (key for key in states[place] if key.endswith(SHAPED_LIKE_THE_PARAMETER))
        return all(manifest.entries[key].shape == shapes.get(parameter) for key in moments)

    for model, order in _changed_models(node, template, manifest) if any(states.values()) else ():
        now, then = _positions(model, list(model.children)), _positions(model, order)
        for group in (*(group[PARAMS] for group in optimizer.param_groups), parameters):
            in_model = [key for key in map(identity, group) if key in now]
            shared = [key for key in in_model if key in then]
            as_saved = sorted(shared, key=then.__getitem__)
            if in_model != sorted(in_model, key=now.__getitem__):
                continue
            # A state dict may just have been sorted. Its order then does not fit the moments.
            if shared != as_saved and all(map(could_have_been, shared, as_saved)):
                yield f"The modules of {show(model.key)} were saved in another order"
            elif len(shared) < len(in_model) and any(now[key] != then[key] for key in shared):
                yield f"{show(model.key)} has gained or lost layers, which moved the others"


def _positions(module: Node, steps: list[str]) -> dict[Hashable, int]:
    """Where each of the module's tensors first appears among the steps."""
    numbered = [(at, module.children.get(step)) for at, step in enumerate(steps)]
    return {identity(node.value): at for at, node in reversed(numbered) if node}
