"""Decides which patches are on: those installed, overridden by the open scopes."""

from __future__ import annotations

import os
import sys
from _thread import RLock, get_ident

from .._errors import warn_without_raising
from . import switch
from .hook import ImportHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeVar

    F = TypeVar("F", bound=Callable[..., Any])


class Scope:
    """An override of the installed set, in force from `open` to `close`.

    A "block" is a user's `with`. A "hold" freezes the patches for one thread while its load or
    save runs. A "pin" keeps patches on in every thread, for a save that uses several.
    """

    def __init__(self, kind: str, settings: dict[str, bool]) -> None:
        self.kind, self.settings, self.thread = kind, settings, get_ident()

    def open(self) -> Scope:
        with lock:
            before = wanted()
            _open.append(self)
            _views.clear()
        try:
            if self.kind == "block" or wanted() != before:
                refresh()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        with lock:
            before = wanted()
            if self in _open:  # A fork may have ended it.
                _open.remove(self)
            _views.clear()
        if self.kind == "block" or wanted() != before:
            refresh()

    def __enter__(self) -> None:
        self.open()

    def __exit__(self, *error: object) -> None:
        self.close()


class Block:
    """A context manager and decorator. One object may be entered many times, in any thread."""

    def __init__(self, settings: dict[str, bool]) -> None:
        self._settings = settings
        self._entered: list[Scope] = []

    def __enter__(self) -> None:
        self._entered.append(Scope("block", self._settings).open())

    def __exit__(self, *error: object) -> None:
        with lock:
            own = [scope for scope in self._entered if scope.thread == get_ident()]
            scope = (own or self._entered)[-1]
            self._entered.remove(scope)
        scope.close()

    def __call__(self, function: F) -> F:
        from .decorate import inside

        return inside(lambda: Scope("block", self._settings), function)


lock = RLock()
package = ""  # Holds one module for each patch.
_defaults: dict[str, bool] = {}
_installed: dict[str, bool] = {}
_open: list[Scope] = []
_views: dict[object, frozenset[str]] = {}


def start(patches: str, on_by_default: dict[str, bool]) -> None:
    """Installs what the import should: the default patches, as the switch changes them."""
    global package
    package = patches
    asked = switch.read(tuple(on_by_default))
    _defaults.update({**on_by_default, **asked.changes})
    _set({**dict.fromkeys(_defaults, False), **(asked.changes if asked.off else _defaults)})


def install(*names: str) -> None:
    """Turns the named patches on. With no names, the default ones."""
    _set(dict.fromkeys(_checked(names) or _default_names(), True))


def uninstall(*names: str) -> None:
    """Turns the named patches off. With no names, all of them."""
    _set(dict.fromkeys(_checked(names) or _defaults, False))


def patched(*names: str) -> Block:
    """Turns patches on, process-wide, inside a `with` block or a decorated function.

    With no names, the default patches.
    """
    return Block(dict.fromkeys(_checked(names) or _default_names(), True))


def unpatched(*names: str) -> Block:
    """Turns patches off, process-wide, inside a `with` block or a decorated function.

    With no names, all of them.
    """
    return Block(dict.fromkeys(_checked(names) or _defaults, False))


def hold(**changes: bool) -> Scope:
    """Keeps this thread's patches as they are now, apart from `changes`."""
    now = _for_thread(get_ident())
    return Scope("hold", {**{name: name in now for name in _defaults}, **changes})


def pin(name: str) -> Scope:
    return Scope("pin", {name: True})


def names() -> tuple[str, ...]:
    return tuple(_defaults)


def switched_on() -> frozenset[str]:
    """The patches that a load or save would begin with."""
    return _for_thread(None)


def why_off(name: str) -> str:
    asked = switch.read(names())
    if any(scope.kind == "block" and name in scope.settings for scope in _open):
        return "inside an unpatched() block"
    if not asked.changes.get(name, not asked.off):
        return f"switched off by {switch.VARIABLE}"
    return "uninstalled" if _defaults[name] else f"opt-in: install({name!r})"


def acting() -> frozenset[str]:
    """The patches that apply to a call made in this thread."""
    return _view(get_ident(), lambda: _for_thread(get_ident()) | _kept_on("pin"))


def wanted() -> frozenset[str]:
    """The patches whose wrappers must be in place."""
    return _view("wanted", lambda: switched_on() | _kept_on("pin") | _kept_on("hold"))


def refresh() -> None:
    """Brings the wrappers in line with the scopes. Never raises: `import torch` runs it."""
    with lock:
        import_hook.listen(bool(wanted()))
    try:
        if (wanted() or f"{__package__}.attach" in sys.modules) and import_hook.arrived("torch"):
            from .attach import update

            update()
    except Exception as error:
        warn_without_raising(f"torchckpt_compat could not apply its patches: {error!r}")


def _view(key: object, compute: Callable[[], frozenset[str]]) -> frozenset[str]:
    view = _views.get(key)
    if view is None:
        with lock:
            view = _views[key] = compute()
    return view


def _for_thread(thread: int | None) -> frozenset[str]:
    with lock:
        settings, held = dict(_installed), False
        for scope in _open:
            own = scope.thread == thread
            if (scope.kind == "hold" and own) or (scope.kind == "block" and (own or not held)):
                settings.update(scope.settings)
                held = held or scope.kind == "hold"
    return frozenset(name for name, on in settings.items() if on)


def _kept_on(kind: str) -> frozenset[str]:
    return frozenset(n for s in _open if s.kind == kind for n, on in s.settings.items() if on)


def _set(settings: dict[str, bool]) -> None:
    with lock:
        _installed.update(settings)
        _views.clear()
    refresh()


def _default_names() -> list[str]:
    return [name for name, on in _defaults.items() if on]


def _checked(given: Iterable[object]) -> list[str]:
    spelt = []
    for name in given:
        if not isinstance(name, str):
            raise TypeError(
                f"Expected patch names as separate strings, got {name!r}. "
                "As a decorator, write @patched() or @unpatched(), with the parentheses."
            )
        if switch.spell(name) not in _defaults:
            raise ValueError(f"Unknown patch {name!r}. The patches are: {', '.join(_defaults)}.")
        spelt.append(switch.spell(name))
    return spelt


def _after_fork() -> None:
    """Only the forking thread lives on, so no other will release the lock or leave its block.

    Their blocks become the installed state, which the child can still change.
    """
    global lock
    lock = RLock()
    for scope in [scope for scope in _open if scope.thread != get_ident() or scope.kind == "pin"]:
        _open.remove(scope)
        if scope.kind == "block":
            _installed.update(scope.settings)
    _views.clear()


import_hook = ImportHook(refresh)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
