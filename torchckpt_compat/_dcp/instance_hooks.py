"""Steps that are set on one planner or reader, not on its class.

They run around a subclass's overrides, and they stay if the patches come off during the load.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._torch.dcp import is_torchs_own


class Hook(functools.partial[Any]):
    """Marks a step as ours, so that it does not pass for the user's override."""


class InstanceHooks:
    """The hooks on one load planner."""

    def __init__(self, planner: Any) -> None:
        self._planner = planner
        self._previous: dict[str, Any] = {}

    def add(self, name: str, step: Callable[..., Any]) -> None:
        """`step` receives the method that it replaces, and then that method's arguments."""
        if not self._previous:  # A planner that is used again must not finish this load.
            self._set("set_up_planner", self._start_again)
        self._set(name, step)

    def remember(self, name: str, value: Any) -> None:
        """Sets an attribute that goes when the hooks go."""
        self._previous.setdefault(name, vars(self._planner).get(name))
        setattr(self._planner, name, value)

    def release(self) -> None:
        for name, previous in self._previous.items():
            vars(self._planner).pop(name, None)
            if previous is not None:
                setattr(self._planner, name, previous)
        self._previous = {}

    def _set(self, name: str, step: Callable[..., Any]) -> None:
        self.remember(name, Hook(step, getattr(self._planner, name)))

    def _start_again(self, set_up_planner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.release()
        set_up_planner(*args, **kwargs)


def overrides(instance: Any, *methods: str) -> bool:
    """Whether any of the methods is not that of torch's default planner, reader or writer."""
    kinds = type(instance).__mro__
    for method in methods:
        if method in vars(instance) and type(vars(instance)[method]) is not Hook:
            return True
        owner = next((kind for kind in kinds if method in vars(kind)), None)
        if owner is None or not is_torchs_own(owner):
            return True
    return False


@contextlib.contextmanager
def swapped(instance: Any, **values: Any) -> Iterator[None]:
    """Gives an object other attributes for a while."""
    previous = {name: vars(instance)[name] for name in values if name in vars(instance)}
    vars(instance).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(instance).pop(name, None)
        vars(instance).update(previous)
