"""Holds which patches are installed and which scopes are open, and works out what is on."""

from __future__ import annotations

import os
import sys
from _thread import RLock, get_ident

from .import_hook import ImportHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

BLOCK = "block"  # A user's `with patched()` or `with unpatched()`. It applies to every thread.
FROZEN = "frozen"  # Fixes the patches of one thread while its load or save runs.
PINNED = "pinned"  # Keeps a patch on in every thread, for a save that uses several.


class Override:
    """A change to the installed patches. It is in force while it is in `overrides`."""

    def __init__(self, kind: str, settings: dict[str, bool]) -> None:
        self.kind, self.settings, self.thread = kind, settings, get_ident()


lock = RLock()
import_hook = ImportHook()
modules: dict[str, str] = {}  # The module that defines each patch.
groups: dict[str, tuple[str, ...]] = {}
opt_in: set[str] = set()
defaults: dict[str, bool] = {}  # Every patch, in the order in which they wrap each other.
installed: dict[str, bool] = {}
overrides: list[Override] = []
answers: dict[object, frozenset[str]] = {}  # A cache. Whoever changes the above clears it.


def switched_on() -> frozenset[str]:
    """The patches that a load or save would begin with."""
    return for_thread(None)


def acting() -> frozenset[str]:
    """The patches that apply to a call made in this thread."""
    return _cached(get_ident(), lambda: for_thread(get_ident()) | _kept_on(PINNED))


def wanted() -> frozenset[str]:
    """The patches whose wrappers must be in place."""
    return _cached("wanted", lambda: switched_on() | _kept_on(PINNED) | _kept_on(FROZEN))


def for_thread(thread: int | None) -> frozenset[str]:
    """Applies the overrides in order. A frozen thread ignores the later blocks of other threads."""
    with lock:
        settings, is_frozen = dict(installed), False
        for override in overrides:
            is_own = override.thread == thread
            if override.kind == FROZEN and is_own:
                settings.update(override.settings)
                is_frozen = True
            elif override.kind == BLOCK and (is_own or not is_frozen):
                settings.update(override.settings)
    return frozenset(name for name, on in settings.items() if on)


def _cached(key: object, compute: Callable[[], frozenset[str]]) -> frozenset[str]:
    answer = answers.get(key)
    if answer is None:
        with lock:
            answer = answers[key] = compute()
    return answer


def _kept_on(kind: str) -> frozenset[str]:
    all_settings = (override.settings for override in overrides if override.kind == kind)
    return frozenset(name for settings in all_settings for name, on in settings.items() if on)


def _after_fork() -> None:
    """Only the forking thread lives on, so no other will release the lock or leave its block.

    Their blocks become the installed state, which the child can still change.
    """
    global lock
    lock = RLock()
    for override in [o for o in overrides if o.thread != get_ident() or o.kind == PINNED]:
        overrides.remove(override)
        if override.kind == BLOCK:
            installed.update(override.settings)
    answers.clear()
    _forget_unfinished_imports()


def _forget_unfinished_imports() -> None:
    """Another thread may have been importing one of our modules, and would hold it for ever."""
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        owner = getattr(reference(), "owner", None)
        if name.startswith("torchckpt_compat.") and owner not in (None, get_ident()):
            del locks[name]
            sys.modules.pop(name, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
