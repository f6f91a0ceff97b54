"""Changes which patches are on, for good or for a while, and brings the wrappers in line."""

from __future__ import annotations

import sys
from _thread import get_ident

from .._errors import warn_without_raising
from . import state, switch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    F = TypeVar("F", bound=Callable[..., Any])


class Scope(state.Override):
    """An override that is in force from `open` to `close`."""

    def open(self) -> Scope:
        with state.lock:
            before = state.wanted()
            state.overrides.append(self)
            state.answers.clear()
        try:
            if self.kind == state.BLOCK or state.wanted() != before:
                refresh()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        with state.lock:
            before = state.wanted()
            if self in state.overrides:  # A fork may have ended it.
                state.overrides.remove(self)
            state.answers.clear()
        if self.kind == state.BLOCK or state.wanted() != before:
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
        self._entered.append(Scope(state.BLOCK, self._settings).open())

    def __exit__(self, *error: object) -> None:
        with state.lock:
            in_this_thread = [scope for scope in self._entered if scope.thread == get_ident()]
            scope = (in_this_thread or self._entered)[-1]
            self._entered.remove(scope)
        scope.close()

    def __call__(self, function: F) -> F:
        from .decorate import inside

        return inside(lambda: Scope(state.BLOCK, self._settings), function)


def start(
    modules: dict[str, str],
    on_by_default: dict[str, bool],
    groups: dict[str, tuple[str, ...]],
    libraries: tuple[str, ...] = (),
) -> None:
    """Installs what the import should: the default patches, as the switch changes them.

    `libraries` are patched modules whose import may be what brings torch in. They are watched
    from now on, because the end of an import that has begun cannot be noticed.
    """
    for module in libraries:
        state.import_hook.watch(module)
    state.import_hook.on_arrival = refresh
    state.modules.update(modules)
    state.groups.update(groups)
    state.defaults.update(on_by_default)
    state.opt_in.update(name for name, is_on in on_by_default.items() if not is_on)
    asked = switch.read()
    state.defaults.update(asked.changes)
    _set(dict.fromkeys(state.defaults, False) | (asked.changes if asked.off else state.defaults))


def install(*names: str) -> None:
    """Turns the named patches or groups on. With no names, the default patches."""
    _set(_settings(names, is_on=True))


def uninstall(*names: str) -> None:
    """Turns the named patches or groups off. With no names, all patches."""
    _set(_settings(names, is_on=False))


def patched(*names: str) -> Block:
    """Turns patches or groups on, process-wide, inside a `with` block or a decorated function.

    With no names, the default patches.
    """
    return Block(_settings(names, is_on=True))


def unpatched(*names: str) -> Block:
    """Turns patches or groups off, process-wide, inside a `with` block or a decorated function.

    With no names, all patches.
    """
    return Block(_settings(names, is_on=False))


def freeze_for_thread(like_thread: int | None = None, /, **changes: bool) -> Scope:
    """Keeps this thread's patches as they are now, here or in `like_thread`, but for `changes`."""
    now = state.for_thread(like_thread or get_ident())
    return Scope(state.FROZEN, {name: name in now for name in state.defaults} | changes)


def pin_for_all_threads(name: str) -> Scope:
    return Scope(state.PINNED, {name: True})


def keep_attached(settings: dict[str, bool]) -> Scope:
    """Keeps the wrappers of these patches in place, for a thread that has yet to freeze them."""
    scope = Scope(state.FROZEN, settings)
    scope.thread = -1
    return scope


def why_off(name: str) -> str:
    asked = switch.read()
    if any(scope.kind == state.BLOCK and name in scope.settings for scope in state.overrides):
        return "inside an unpatched() block"
    if not asked.changes.get(name, not asked.off):
        return f"switched off by {switch.VARIABLE}"
    return "uninstalled" if state.defaults[name] else f"opt-in: install({name!r})"


def refresh() -> None:
    """Brings the wrappers in line with the scopes. Never raises: `import torch` runs it."""
    with state.lock:
        state.import_hook.listen(bool(state.wanted()))
    try:
        has_work = state.wanted() or f"{__package__}.attach" in sys.modules
        if has_work and state.import_hook.arrived("torch"):
            from .attach import update

            update()
    except Exception as error:
        warn_without_raising(f"torchckpt_compat could not apply its patches: {error!r}")


def _set(settings: dict[str, bool]) -> None:
    with state.lock:
        state.installed.update(settings)
        state.answers.clear()
    refresh()


def _settings(words: tuple[object, ...], is_on: bool) -> dict[str, bool]:
    """With no words, the default patches come on, or all go off."""
    if not words:
        return {name: is_on for name, usual in state.defaults.items() if usual or not is_on}
    names: list[str] = []
    for word in words:
        if not isinstance(word, str):
            raise TypeError(
                f"Expected patch names as separate strings, got {word!r}. "
                "As a decorator, write @patched() or @unpatched(), with the parentheses."
            )
        if not switch.patches_named(word, is_on):
            raise ValueError(f"Unknown patch {word!r}. The patches are: {switch.known_names()}.")
        names += switch.patches_named(word, is_on)
    return dict.fromkeys(names, is_on)
