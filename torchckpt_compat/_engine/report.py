"""What the patches did: counts, log lines and `status()`."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass

from . import attach, scopes, state

_logger = logging.getLogger("torchckpt_compat")
_acted: Counter[str] = Counter()


def acted(name: str, what: str) -> None:
    """Records that a patch changed a load or a save."""
    with state.lock:
        _acted[name] += 1
    _logger.info("%s: %s", name, what)


def log(message: str) -> None:
    _logger.info("%s", message)


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: str  # "active", "off", "waiting", "not needed" or "failed"
    reason: str
    acted: int


class Status(dict[str, PatchStatus]):
    """Maps each patch's name to its status, and prints as a table."""

    def __repr__(self) -> str:
        rows = [("patch", "state", "acted", "why")]
        rows += [(p.name, p.state, str(p.acted), p.reason) for p in self.values()]
        return "\n".join(f"{name:<19}{state:<12}{n:>5}  {why}" for name, state, n, why in rows)


def status() -> Status:
    """For each patch: its state, the reason, and how often it acted. Imports no torch."""
    scopes.refresh()  # Another library may have dropped our wrapper along with its own.
    table = Status()
    for name in state.defaults:
        is_on = name in state.switched_on()
        verdict = attach.verdict(name) if is_on else (attach.OFF, scopes.why_off(name))
        table[name] = PatchStatus(name, *verdict, _acted[name])
    return table
