"""The wrappers that `legacy_flattening`, `saved_structure` and `drifted_keys` share."""

from __future__ import annotations

import sys
from collections.abc import MutableMapping
from typing import Any

from .._engine.attach import NOT_NEEDED, is_acting, verdict
from .._engine.report import acted
from .._text import listing
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced
from ._loading import loading_group

_CHANGES = {
    "legacy": ("legacy_flattening", "read as one item, the way torch 2.3 saved it"),
    "structure": ("saved_structure", "restored with the structure that was saved"),
    "optimizer": ("optimizer_state", "given exactly the optimizer state that was saved"),
    "drift": ("drifted_keys", "not kept by the torch that wrote the checkpoint"),
}


def _set_up(wrapped: Wrapped, planner: Any, args: Args, kwargs: Kwargs) -> None:
    from .._dcp.planned_load import PlannedLoad
    from .._plan.plan import Rules

    if previous := PlannedLoad.of(planner):
        previous.hooks.release()
    state = argument(args, kwargs, 0, "state_dict")
    if not isinstance(state, MutableMapping):
        return wrapped(*args, **kwargs)

    def stock(stand_in: object) -> None:
        new_args, new_kwargs = replaced(args, kwargs, 0, "state_dict", stand_in)
        wrapped(*new_args, **new_kwargs)

    # Planning replaces torch's own, so it must read old checkpoints wherever stock torch does:
    # up to 2.3, and through its fallback from 2.5.
    stock_can = verdict("legacy_flattening")[0] == NOT_NEEDED or f"{DCP}._version" in sys.modules
    legacy = stock_can or is_acting("legacy_flattening")
    rules = Rules(
        trusted=True,
        legacy=legacy,
        structure=is_acting("saved_structure"),
        drift=is_acting("drifted_keys"),
        optimizers=is_acting("optimizer_state"),
        rank=loading_group().as_rank(),
        through_torch=True,
    )
    enabled = {rule for rule, (name, _) in _CHANGES.items() if is_acting(name)}

    def report(rule: str, keys: list[str]) -> None:
        if rule in enabled:
            acted(_CHANGES[rule][0], f"{_CHANGES[rule][1]}: {listing(keys)}")

    PlannedLoad(planner, state, rules, report).set_up(stock)


def _plan(wrapped: Wrapped, planner: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp.planned_load import PlannedLoad

    load = PlannedLoad.of(planner)
    # A subclass that set itself up, or swapped the template, has taken charge of the keys.
    if load is None or planner.metadata is None or planner.original_state_dict is not load.state:
        return wrapped(*args, **kwargs)
    return load.plan(lambda: wrapped(*args, **kwargs))


PLANNER = {
    f"{DCP}.default_planner:DefaultLoadPlanner.set_up_planner": _set_up,
    f"{DCP}.default_planner:DefaultLoadPlanner.create_local_plan": _plan,
}
