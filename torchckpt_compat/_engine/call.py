"""One running save or load, and what the patches did in it: counts, log lines and `status()`."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from .._text import cause
from . import attach, log, scopes, state

T = TypeVar("T")
C = TypeVar("C", bound="Call")

logger = logging.getLogger("torchckpt_compat")
_running: list[Call] = []  # Oldest first. A signal handler can start one inside another.
_has_paused_collector = False
_acted: Counter[str] = Counter()
_stepped_aside: Counter[str] = Counter()


class Call:
    """A save or load from its start to its end. It keeps the patches that it began with.

    Wrappers further down in torch find it with `current` or `using`.
    """

    def __init__(self, name: str, path: str = "", **patches: bool) -> None:
        """`patches` are switched on or off for this call alone."""
        self.name, self.path = name, path
        self.size: int | None = None  # The bytes that this rank wrote or read, if that is known.
        self.parts: tuple[object, ...] = ()  # Its planner, and its reader or writer.
        self.acted: dict[str, str] = {}  # What each patch did.
        self.stepped_aside: dict[str, str] = {}  # Why each patch did not.
        self._inner_sizes: list[int] = []  # Those of the calls inside it.
        self._scopes = [scopes.freeze_for_thread(**patches)]
        self._thread = threading.get_ident()

    @classmethod
    def current(cls: type[C]) -> C | None:
        """The innermost call of this thread, if it is of this class."""
        thread = threading.get_ident()
        call = next((call for call in _running[::-1] if call._thread == thread), None)
        return call if isinstance(call, cls) else None

    @classmethod
    def is_running_here(cls) -> bool:
        """Whether this thread is inside a call of this class, at whatever depth."""
        thread = threading.get_ident()
        return any(isinstance(call, cls) and call._thread == thread for call in _running[:])

    @classmethod
    def using(cls: type[C], part: object) -> C | None:
        """The call that this planner, reader or writer works for, in whatever thread."""
        for call in (cls.current(), *_running[::-1]):
            if isinstance(call, cls) and any(part is candidate for candidate in call.parts):
                return call
        return None

    def keep_on_in_all_threads(self, patch: str) -> None:
        """If the patch is on, it also stays on for the threads that torch starts."""
        if self._scopes[0].settings[patch]:
            self._scopes.append(scopes.pin_for_all_threads(patch))

    def scope_for_worker(self) -> scopes.Scope:
        """A scope in which another thread has the patches that the call's own thread has now."""
        return scopes.freeze_for_thread(self._thread)

    def run(self, work: Callable[[], T]) -> T:
        """Does the work as the running call, and then logs it."""
        started, failure = time.perf_counter(), None
        try:
            try:
                _running.append(self)
                for scope in self._scopes:
                    scope.open()
                return work()
            finally:
                self._end()
        except BaseException as error:
            failure = _summary(error)
            raise
        finally:
            self._end()  # An interrupt may have landed in the first attempt.
            self._log(time.perf_counter() - started, failure)

    def _end(self) -> None:
        resume_collector()
        for scope in self._scopes:
            scope.close()
        if self in _running:
            _running.remove(self)

    def _log(self, seconds: float, failure: str | None) -> None:
        """A call inside another one gets no line of its own, and adds its facts to that one's."""
        facts = self.name, self.path, seconds, list(self.acted), self.stepped_aside
        logger.debug("%s %r took %.3f s. Acted: %s. Stepped aside: %s.", *facts)
        size = sum(self._inner_sizes) if self.size is None and self._inner_sizes else self.size
        # In its caller's thread, `async_save` only stages. The save itself follows elsewhere.
        is_staging = self.name == "dcp.async_save" and not self.parts
        if outer := Call.current():
            outer.acted = self.acted | outer.acted
            outer.stepped_aside = self.stepped_aside | outer.stepped_aside
            if size is not None:
                outer._inner_sizes.append(size)
        elif is_logging() and (failure or not is_staging):
            line = {"call": self.name, "path": self.path, "bytes": size}
            outcome = {"acted": self.acted, "stepped_aside": self.stepped_aside, "error": failure}
            log.write({**line, "seconds": round(seconds, 6), **outcome})


def is_logging() -> bool:
    """Whether `TORCHCKPT_COMPAT_LOG` asks for a line for each save and load."""
    return log.destination() is not None


def _summary(error: BaseException) -> str:
    """An error in one line. DCP's own holds each rank's error, with a long traceback."""
    with contextlib.suppress(Exception):
        for first, _ in getattr(error, "failures", {}).values():
            return cause(first)
        return cause(error)
    return type(error).__name__


def pause_collector() -> None:
    """Holds back the garbage collector, until `resume_collector` or the end of the running call.

    Planning creates some twenty small objects for each tensor, none of them garbage. The collector
    would answer with several passes over the whole heap, which take as long as the rest of the
    work. It does nothing outside the main thread, where training may be going on meanwhile.
    """
    global _has_paused_collector
    if gc.isenabled() and threading.current_thread() is threading.main_thread() and Call.current():
        _has_paused_collector = True
        gc.disable()


def resume_collector() -> None:
    """Ends a pause early, before work that may be long or may leave large garbage."""
    global _has_paused_collector
    if _has_paused_collector and threading.current_thread() is threading.main_thread():
        gc.enable()
        _has_paused_collector = False


def _after_fork() -> None:
    """The child has only the forking thread, so the other threads' calls never end there."""
    _running[:] = [call for call in _running if call._thread == threading.get_ident()]
    resume_collector()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def acted(name: str, what: str) -> None:
    """Records that a patch changed a load or a save."""
    with state.lock:
        _acted[name] += 1
    if call := Call.current():
        call.acted[name] = what
    logger.info("%s: %s", name, what)


def stepped_aside(name: str, why: str) -> None:
    """Records that a patch left a load or a save to torch."""
    with state.lock:
        _stepped_aside[name] += 1
    if call := Call.current():
        call.stepped_aside[name] = why
    logger.info("%s stepped aside: %s", name, why)


@dataclass(frozen=True)
class PatchStatus:
    """Whether a patch is on and why, and how often it acted or left a call to torch."""

    name: str
    state: str  # "active", "off", "waiting", "not needed", "left alone" or "failed"
    reason: str
    acted: int
    stepped_aside: int


class Status(dict[str, PatchStatus]):
    """Maps each patch's name to its status, and prints as a table."""

    def __repr__(self) -> str:
        rows = [("patch", "state", "acted", "aside", "why")]
        rows += [
            (p.name, p.state, str(p.acted), str(p.stepped_aside), p.reason) for p in self.values()
        ]
        return "\n".join("{:<22}{:<12}{:>5}{:>7}  {}".format(*row) for row in rows)


def status() -> Status:
    """For each patch: its state, the reason, and how often it acted. Imports no torch."""
    scopes.refresh()  # Another library may have dropped our wrapper along with its own.
    table = Status()
    for name in state.defaults:
        is_on = name in state.switched_on()
        verdict = attach.verdict(name) if is_on else (attach.OFF, scopes.why_off(name))
        table[name] = PatchStatus(name, *verdict, _acted[name], _stepped_aside[name])
    return table
