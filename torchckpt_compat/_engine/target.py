"""One attribute of torch, and the single wrapper that all patches share on it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import state
from .patch import Step

_LONGEST_CHAIN = 100


class Target:
    """An attribute, named `module:attribute`, with the step of each patch that wraps it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.module, _, attribute = path.partition(":")
        *self._classes, self._name = attribute.split(".")
        self._steps: dict[str, Step] = {}
        self._chains: dict[frozenset[str], tuple[Step, ...]] = {}
        self._wrappers: list[Any] = []
        self._placed = False
        self._running = threading.local()
        self._dispatch = self._run_steps

    def current(self) -> Any:
        """The attribute as it is now, or None. An inherited method does not count."""
        return getattr(self._owner(), "__dict__", {}).get(self._name)

    def update(self, steps: dict[str, Step]) -> None:
        """Sets the step of each wanted patch. With none, restores the attribute if it can."""
        if steps != self._steps:
            self._steps, self._chains = steps, {}
        current = self.current()
        if not steps:
            # Under another library's wrapper ours has to stay. It then has no steps to run.
            while self._is_ours(current):
                current = current.__wrapped__
                setattr(self._owner(), self._name, current)
        elif self._needs_wrapper(current):
            wrapper = next((w for w in self._wrappers if w.__wrapped__ is current), None)
            if wrapper is None:
                from .wrapper import wrap

                wrapper = wrap(current, functools.partial(self._call, object()), self.path)
                self._wrappers.append(wrapper)
            setattr(self._owner(), self._name, wrapper)
        self._placed = bool(steps)

    def hide_from_compiler(self, disable: Callable[[Any], Any]) -> None:
        """Inside a compiled function, Dynamo would trace the patches, and warn or crash."""
        if self._dispatch == self._run_steps:
            self._dispatch = disable(self._run_steps)

    def _owner(self) -> Any:
        owner = sys.modules.get(self.module)
        for name in self._classes:
            owner = getattr(owner, name, None)
        return owner

    def _is_ours(self, value: object) -> bool:
        return any(value is wrapper for wrapper in self._wrappers)

    def _needs_wrapper(self, current: Any) -> bool:
        if current is None or any(map(self._is_ours, _layers(current))):
            return False
        # `mock.patch` has set our wrapper aside, and will put it back.
        mock = vars(current).get("mock", current) if hasattr(current, "__dict__") else current
        return not (self._placed and type(mock).__module__ == "unittest.mock")

    def _call(self, token: object, *call: Any) -> Any:
        return self._dispatch(token, *call)

    def _run_steps(
        self, token: object, wrapped: Any, instance: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs the steps that act in this thread. `token` tells this target's wrappers apart."""
        acting, chains = state.acting(), self._chains
        chain = chains.get(acting)
        if chain is None:
            steps = (
                step
                for name, step in self._steps.items()
                if name in acting or hasattr(step, "runs_while_attached")
            )
            chain = chains[acting] = tuple(dict.fromkeys(steps))
        if len(self._wrappers) == 1:
            return _run(chain, wrapped, instance, args, kwargs)
        # A foreign wrapper can hide an older one of ours. Only the outermost acts.
        outer = getattr(self._running, "token", None)
        if outer is not None and outer is not token:
            return wrapped(*args, **kwargs)
        self._running.token = token
        try:
            return _run(chain, wrapped, instance, args, kwargs)
        finally:
            self._running.token = outer


def _run(chain: tuple[Step, ...], wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if not chain:
        return wrapped(*args, **kwargs)
    if len(chain) == 1:
        return chain[0](wrapped, instance, args, kwargs)
    return chain[0](
        lambda *a, **k: _run(chain[1:], wrapped, instance, a, k), instance, args, kwargs
    )


def _layers(function: Any) -> Iterator[Any]:
    for _ in range(_LONGEST_CHAIN):
        if function is None:
            return
        yield function
        function = getattr(function, "__wrapped__", None)
