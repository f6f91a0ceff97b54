"""Passes each wanted patch through its gate, and puts the wrappers on or takes them off."""

from __future__ import annotations

import importlib
import itertools
import sys

from .._errors import warn_without_raising
from . import state
from .patch import OLDEST, Library, Patch, Step, dotted, release_of
from .target import Target

ACTIVE, OFF, WAITING, NOT_NEEDED, FAILED = "active", "off", "waiting", "not needed", "failed"
LEFT_ALONE = "left alone"
_DYNAMO = "torch._dynamo"

_targets: dict[str, Target] = {}
_verdicts: dict[tuple[str, str], tuple[str, str]] = {}
_reported: set[str] = set()
_applied: frozenset[str] = frozenset()
_tickets = itertools.count()
_latest = 0


def patch_named(name: str) -> Patch:
    return getattr(importlib.import_module(state.modules[name]), name.upper())


def is_acting(name: str) -> bool:
    """Whether a patch is on for this thread and has passed its gate."""
    return name in _applied and name in state.acting()


def verdict(name: str) -> tuple[str, str]:
    """The state that a patch has when it is switched on, and the reason."""
    if not state.import_hook.arrived("torch"):
        return WAITING, "attaches when torch is imported"
    version = str(getattr(sys.modules["torch"], "__version__", "unknown"))
    if (name, version) not in _verdicts:
        try:
            found = _judge(patch_named(name), version)
        except Exception as error:
            found = FAILED, f"{type(error).__name__}: {error}"
        if found[0] == WAITING:
            return found
        _verdicts[name, version] = found
    return _verdicts[name, version]


def update() -> None:
    """Imports and probes run outside the lock, which a thread inside `import torch` needs.

    So two updates can race, and the one that began last, on the newer facts, has the last word.
    """
    global _applied, _latest
    with state.lock:
        ticket, wanted = next(_tickets), state.wanted()
    steps = _steps_by_target(wanted)
    state.import_hook.watch(_DYNAMO)
    dynamo = sys.modules[_DYNAMO] if state.import_hook.arrived(_DYNAMO) else None
    with state.lock:
        if ticket >= _latest:
            _latest = ticket
            _applied = frozenset(name for name in wanted if _is_active(name))
            # Twice, because two paths can name one class, and the inner wrapper comes off last.
            for path, target in list(_targets.items()) * 2:
                target.update(steps.get(path, {}))
                if dynamo is not None:
                    target.hide_from_compiler(dynamo.disable)


def _is_active(name: str) -> bool:
    version = str(getattr(sys.modules["torch"], "__version__", "unknown"))
    return _verdicts.get((name, version), (WAITING,))[0] == ACTIVE


def _judge(patch: Patch, version: str) -> tuple[str, str]:
    """A patch's state on this torch, and the reason."""
    if (release_of(version) or OLDEST) < OLDEST:
        return FAILED, f"torch {version} is older than {dotted(OLDEST)}, the oldest supported"
    for path in patch.wraps_if_present:
        _target(path)
    if patch.library:
        return _judge_library(patch, patch.library)
    state.import_hook.watch(patch.waits_for)
    if not state.import_hook.arrived(patch.waits_for):
        return WAITING, f"attaches when {patch.waits_for} is imported"
    needed, why = patch.gate(version)
    if not needed:
        return NOT_NEEDED, why
    for path in patch.wraps:
        if not callable(_target(path).current()):
            return FAILED, f"torch {version} has no {path.replace(':', '.')}"
    importlib.import_module(f"{__package__}.wrapper")  # A broken wrapt fails here, with a reason.
    return ACTIVE, why


def _judge_library(patch: Patch, library: Library) -> tuple[str, str]:
    """A library that the patch does not fit gets no warning, because its job is healthy."""
    module = next(filter(state.import_hook.arrived, library.modules), None)
    if module is None:
        return WAITING, f"attaches when {library.modules[0]} is imported"
    fits, why = library.gate(module)
    if not fits:
        return LEFT_ALONE, why
    for path in patch.wraps:
        if _target(path).current() is None:
            return LEFT_ALONE, f"{why}, but has no {path.replace(':', '.')}"
    importlib.import_module(f"{__package__}.wrapper")
    return ACTIVE, why


def _target(path: str) -> Target:
    if path not in _targets:
        state.import_hook.watch(_targets.setdefault(path, Target(path)).module)
    return _targets[path]


def _steps_by_target(wanted: frozenset[str]) -> dict[str, dict[str, Step]]:
    """For each target, the step of each active patch. It warns once about a failed patch."""
    steps: dict[str, dict[str, Step]] = {}
    for name in filter(wanted.__contains__, state.defaults):
        outcome, why = verdict(name)
        if outcome == FAILED and name not in _reported:
            _reported.add(name)
            warn_without_raising(f"torchckpt_compat cannot apply {name}: {why}")
        if outcome == ACTIVE:
            patch = patch_named(name)
            for path, step in {**patch.wraps, **patch.wraps_if_present}.items():
                if state.import_hook.arrived(_target(path).module):
                    steps.setdefault(path, {})[name] = step
    return steps
