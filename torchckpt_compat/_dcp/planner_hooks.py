"""Steps that are set on one planner object, not on its class.

They run around a subclass's overrides, and they stay if the patches come off during the load.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any


class _Hook(functools.partial[Any]):
    pass


class PlannerHooks:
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
        self.remember(name, _Hook(step, getattr(self._planner, name)))

    def _start_again(self, set_up_planner: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.release()
        set_up_planner(*args, **kwargs)


def overrides(planner: Any, *methods: str) -> bool:
    """Whether a subclass of `DefaultLoadPlanner`, or the object itself, replaces one of them."""
    default = sys.modules["torch.distributed.checkpoint.default_planner"].DefaultLoadPlanner
    if not isinstance(planner, default):
        return True
    kinds = type(planner).__mro__
    layers = [vars(layer) for layer in (planner, *kinds[: kinds.index(default)])]
    return any(m in layer and type(layer[m]) is not _Hook for layer in layers for m in methods)


@contextlib.contextmanager
def swapped(planner: Any, **values: Any) -> Iterator[None]:
    previous = {name: getattr(planner, name) for name in values}
    vars(planner).update(values)
    try:
        yield
    finally:
        vars(planner).update(previous)
