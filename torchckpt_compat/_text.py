"""Turns names from a checkpoint into text that is safe to print."""

from __future__ import annotations

from collections.abc import Sequence

LISTED = 10
_WIDTH = 300


def escape(text: object) -> str:
    """Spells out control characters, so that a key cannot drive a terminal or forge a line."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: object, width: int = _WIDTH) -> str:
    """Escapes, and drops the middle of an absurdly long text."""
    text = str(text)
    if len(text) > width:
        text = f"{text[: width // 2]}...{text[-width // 2 :]}"
    return escape(text)


def show_path(path: object) -> str:
    """As `show`, with room for a deep folder."""
    return show(path, 1000)


def listing(names: Sequence[object], limit: int = LISTED) -> str:
    shown = ", ".join(show(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {show(error, 1000)}"
