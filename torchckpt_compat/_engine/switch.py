"""Reads the `TORCHCKPT_COMPAT` environment variable."""

import os

from .._errors import warn_without_raising
from . import state

VARIABLE = "TORCHCKPT_COMPAT"
ON = ("1", "true", "yes", "on", "y", "t", "enable", "enabled")
OFF = ("0", "false", "no", "off", "n", "f", "disable", "disabled", "none")

_reported: set[str] = set()


class Switch:
    """What the variable asks for: start-up activation, no patches at all, and single changes."""

    def __init__(self) -> None:
        self.at_startup = False
        self.off = False
        self.changes: dict[str, bool] = {}


def patches_named(word: str, to_turn_on: bool) -> tuple[str, ...]:
    """The patch with this name, or the members of the group. Empty for an unknown word.

    An opt-in patch goes off with its group, but comes on only by its own name.
    """
    name = _spell(word)
    if name in state.defaults:
        return (name,)
    members = state.groups.get(name, ())
    return tuple(patch for patch in members if not (to_turn_on and patch in state.opt_in))


def known_names() -> str:
    return f"{', '.join(state.defaults)}, and the groups {', '.join(state.groups)}"


def read() -> Switch:
    """Parses the variable. Later words win, and unknown ones are reported once."""
    text = os.environ.get(VARIABLE, "")
    switch, unknown, sign = Switch(), [], ""
    for token in text.translate({ord(c): " " for c in ",;\"'"}).split():
        if token[0] in "+-":
            sign, token = token[0], token[1:]
        if not token:  # A sign with a space after it.
            continue
        word = _spell(token)
        if names := patches_named(word, to_turn_on=sign != "-"):
            switch.changes.update(dict.fromkeys(names, sign != "-"))
        elif not sign and word in ON + OFF:
            switch.at_startup, switch.off = word in ON, word in OFF
        else:
            unknown.append(sign + token)
        sign = ""
    if unknown and text not in _reported:
        _reported.add(text)
        warn_without_raising(
            f"{VARIABLE} holds {', '.join(map(repr, unknown))}, which is not known and is ignored. "
            f"Valid words: 1, 0, and +NAME or -NAME for {known_names()}."
        )
    return switch


def _spell(word: str) -> str:
    return word.strip().lower().replace("-", "_")
