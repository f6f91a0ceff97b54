"""The keys that torch added to or removed from its optimizers and schedulers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from .._engine.patch import Releases
from .._tree.containers import looks_integer
from .._tree.tree import Kind, Node

KEEP = object()  # The template's value stays.
DROP = object()  # As a value, it removes the key.


class Drift(NamedTuple):
    name: str
    beside: str  # A key that tells whose state this is.
    default: Any = KEEP  # What `Optimizer.load_state_dict` gives a group that lacks the key.
    releases: Releases = Releases()  # Where a scheduler has the key, for `inspect` to tell.


def _since(minor: int) -> Releases:
    return Releases(since=(2, minor))


def _before(minor: int) -> Releases:
    return Releases(before=(2, minor))


# tests/planning/test_drift_table.py names the rows that a new torch needs.
GROUP_KEYS = (
    Drift("capturable", "lambd", False),  # ASGD
    Drift("capturable", "rho", False),  # Adadelta
    Drift("capturable", "centered", False),  # RMSprop
    Drift("capturable", "etas", False),  # Rprop
    Drift("capturable", "betas", False),  # Adamax, RAdam
    Drift("decoupled_weight_decay", "amsgrad", False),  # Adam; AdamW resets it to True
    Drift("decoupled_weight_decay", "betas", False),  # RAdam
    Drift("fused", "nesterov", False),  # SGD
    Drift("fused", "lr_decay", None),  # Adagrad
    Drift("maximize", "max_iter", False),  # LBFGS
    Drift("maximize", "betas", False),  # NAdam, RAdam
    Drift("base_momentum", "initial_lr"),  # CyclicLR
    Drift("max_momentum", "initial_lr"),
)
SCHEDULER_KEYS = (
    Drift("verbose", "base_lrs", releases=_before(7)),
    Drift("verbose", "min_lrs", releases=_before(7)),  # ReduceLROnPlateau
    Drift("default_min_lr", "min_lrs", releases=_since(6)),
    Drift("_last_lr", "min_lrs", releases=_since(2)),
    Drift("_is_initial", "base_lrs", releases=_since(8)),
    Drift("use_beta1", "max_lrs", releases=_since(3)),  # CyclicLR
    Drift("anneal_func", "total_steps", releases=_before(4)),  # OneCycleLR
    Drift("_anneal_func_type", "total_steps", releases=_since(4)),
    Drift("anneal_func", "anneal_epochs", releases=_before(10)),  # SWALR
    Drift("_anneal_strategy", "anneal_epochs", releases=_since(10)),
)
# Keys that a scheduler or the optimizer itself puts into a group, some time after it was made.
_ADDED_TO_GROUPS = {"initial_lr", "max_lr", "min_lr", "swa_lr", "param_names"}
_FLAT = "param_groups."  # As in `param_groups.layer.weight.lr`, from flatten_optimizer_state_dict.


def is_group(node: Node) -> bool:
    groups = node.parent
    in_groups = groups is not None and groups.kind is Kind.LIST and groups.name == "param_groups"
    return in_groups and "params" in node.children


def is_scheduler(names: Container[str]) -> bool:
    return "last_epoch" in names


def has_torchs_keys(node: Node) -> bool:
    """Whether the dict is a parameter group or a scheduler's state, whose keys torch chooses."""
    return is_group(node) or is_scheduler(node.children)


def comes_and_goes(parent: Node, name: str) -> bool:
    """Whether torch itself adds this key to the dict, or removes it, between save and load."""
    if is_group(parent):
        return name in _ADDED_TO_GROUPS or any(drift.name == name for drift in GROUP_KEYS)
    nodes = [parent, *parent.above()][:2]
    in_optimizer = any(
        node.name == "state" and node.parent and "param_groups" in node.parent.children
        for node in nodes
    )
    return in_optimizer or row(name, parent.children, in_group=False) is not None


def row(name: str, siblings: Container[str], in_group: bool) -> Drift | None:
    """The table's row for a key among its siblings, if it has one."""
    table, prefix = GROUP_KEYS, ""
    if name.startswith(_FLAT):
        prefix, name = name[: name.rindex(".") + 1], name.rpartition(".")[2]
    elif not in_group:
        return _first(SCHEDULER_KEYS, name, "", siblings) if is_scheduler(siblings) else None
    return _first(table, name, prefix, siblings)


def outcome(node: Node, was_saved: Callable[[Node], bool]) -> Any:
    """For a template key that the checkpoint lacks: KEEP, DROP or a 1-tuple with the new value.

    None means that it is no drifted key.
    """
    if node.parent is None:
        return None
    if _is_idle_momentum(node):
        return KEEP
    name, siblings, in_group = str(node.name), node.parent.children, is_group(node.parent)
    drift = row(name, siblings, in_group)
    if drift is None:
        return None
    is_flat = name.startswith(_FLAT)
    witness = name[: -len(drift.name)] + "lr" if is_flat else "params" if in_group else "last_epoch"
    if witness not in siblings or not was_saved(siblings[witness]):
        return None  # The whole optimizer or scheduler is missing.
    if in_group:
        return DROP  # `load_state_dict` then applies torch's own default.
    # A flat name cannot be dropped: `set_optimizer_state_dict` looks each one up.
    return KEEP if drift.default is KEEP else (drift.default,)


def restore_key_types(state: Any) -> list[Any]:
    """Optimizer ids and MultiStepLR's milestones are known to be integers, which DCP forgets.

    Returns the dicts in `state` that it replaced.
    """
    groups, by_id, replaced = state.get("param_groups"), state.get("state"), []
    if isinstance(groups, list) and isinstance(by_id, dict):
        lists = [group.get("params") for group in groups if isinstance(group, Mapping)]
        ids = {str(i): i for own in lists if isinstance(own, list) for i in own if type(i) is int}
        if not ids.keys().isdisjoint(by_id):
            state["state"] = {ids.get(key, key): value for key, value in by_id.items()}
            replaced.append(by_id)
    milestones = state.get("milestones")
    if is_scheduler(state) and "gamma" in state and isinstance(milestones, dict):
        epochs = {int(key) if looks_integer(key) else key: n for key, n in milestones.items()}
        if epochs != milestones:
            state["milestones"] = Counter(epochs)
            replaced.append(milestones)
    return replaced


def _first(table: tuple[Drift, ...], name: str, prefix: str, names: Container[str]) -> Drift | None:
    return next((d for d in table if d.name == name and prefix + d.beside in names), None)


def _is_idle_momentum(node: Node) -> bool:
    """Up to 2.3, SGD without momentum kept `momentum_buffer: None` for each parameter."""
    if node.name != "momentum_buffer" or node.value is not None:
        return False
    above = list(node.above())
    return len(above) > 2 and above[1].name == "state" and "param_groups" in above[2].children
