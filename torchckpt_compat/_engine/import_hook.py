"""Calls back when a watched module has been imported.

wrapt has such a hook, but importing wrapt costs ten times the start-up budget.
"""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


class ImportHook:
    """A finder on `sys.meta_path` that finds nothing itself, and wraps the others' loaders."""

    def __init__(self) -> None:
        self.on_arrival: Callable[[], None] = lambda: None
        self.watched = {"torch"}
        self.loading: set[str] = set()
        self._asking: set[tuple[int, str]] = set()

    def listen(self, wanted: bool) -> None:
        if wanted and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not wanted and self in sys.meta_path:
            # A new list, because another thread may be importing through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def watch(self, module: str) -> None:
        self.watched.update(_with_parents(module))

    def arrived(self, module: str) -> bool:
        """Whether `module` and the packages around it are fully imported."""
        for name in _with_parents(module):
            if name in self.loading or sys.modules.get(name) is None:
                return False
        # An import that began before we listened may still be running in another thread.
        for name in _with_parents(module):
            __import__(name)
        return True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.watched or (get_ident(), name) in self._asking:
            return None
        self._asking.add((get_ident(), name))  # Another library's hook may ask us in turn.
        try:
            finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard((get_ident(), name))
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(self, name, spec.loader)
        return spec


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, hook: ImportHook, name: str, loader: Any) -> None:
        self._hook, self._name, self._loader = hook, name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if getattr(spec, "loader", None) is self:
            module.__loader__ = spec.loader = self._loader
        self._hook.loading.add(self._name)
        try:
            self._loader.exec_module(module)
        finally:
            self._hook.loading.discard(self._name)
        self._hook.on_arrival()


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]
