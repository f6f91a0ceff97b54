"""Checks the framing of a pickle without building any object."""

from __future__ import annotations

import pickle
import pickletools
import re
from pickle import UnpicklingError
from typing import Any, NamedTuple

_PREFIXES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_CHECKED = pickle.STOP + pickle.FRAME + pickle.LONG_BINPUT + pickle.PUT
_CHECKED += pickle.EXT1 + pickle.EXT2 + pickle.EXT4


def _run_of_simple_opcodes() -> re.Pattern[bytes]:
    """Matches opcodes of a fixed size that protocol 2 already had, and that need no check."""
    by_size: dict[int, bytes] = {}
    for code, op in _OPCODES.items():
        size = op.arg.n if op.arg else 0
        if size >= 0 and op.proto <= 2 and code not in _CHECKED:
            by_size[size] = by_size.get(size, b"") + re.escape(bytes([code]))
    choices = b"|".join(b"[%s].{%d}" % (codes, size) for size, codes in by_size.items())
    return re.compile(b"(?:%s){0,1000}" % choices, re.DOTALL)


_SIMPLE = _run_of_simple_opcodes()


class Framing(NamedTuple):
    protocol: int  # As labelled.
    opcodes_from: int  # The newest protocol whose opcodes it uses; at least 2.
    end: int


def peek_protocol(file: Any) -> int | None:
    """The protocol label at the stream's position, which stays where it is."""
    try:
        start = file.tell()
        file.seek(start)
    except (AttributeError, OSError):
        return None
    head = file.read(2)
    file.seek(start)
    return head[1] if len(head) == 2 and head[:1] == pickle.PROTO else None


def check(data: Any, start: int = 0) -> Framing:
    """Walks the pickle at `start` of a bytes-like object.

    Python's C unpickler allocates whatever a length or a memo index claims, so untrusted data
    comes through here first.
    """
    position, newest, size = start, 2, len(data)
    protocol = (
        data[start + 1] if data[start : start + 1] == pickle.PROTO and size > start + 1 else 0
    )
    while True:
        position = _SIMPLE.match(data, position).end()  # type: ignore[union-attr]
        if position >= size:
            raise UnpicklingError("the pickle is cut short")
        op = _OPCODES.get(data[position])
        if op is None:
            raise UnpicklingError(f"byte {position - start:,} of the pickle is no opcode")
        if op.name.startswith("EXT"):  # Python caches these process-wide, past `find_class`.
            raise UnpicklingError(f"Unsupported operand {ord(op.code)}")
        position += 1
        newest = max(newest, op.proto)
        if op.name == "STOP":
            return Framing(protocol, newest, position)
        if op.arg is not None:
            position = _skip_argument(op, data, position, start)


def _skip_argument(op: Any, data: Any, position: int, start: int) -> int:
    width = _PREFIXES.get(op.arg.n, op.arg.n)
    if op.arg.n == pickletools.UP_TO_NEWLINE:
        end = position
        for _ in range(2 if op.name in ("GLOBAL", "INST") else 1):
            end = data.find(b"\n", end) + 1 or len(data)
        line = data[position : min(end, position + 20)].strip()
        number = int(line) if op.name == "PUT" and line.isdigit() else 0
    else:
        end = position + width
        number = int.from_bytes(data[position:end], "little")
    if op.arg.n in _PREFIXES:
        return end + number
    if op.name == "FRAME" and end + number > len(data):
        raise UnpicklingError("the pickle is cut short")
    if op.name in ("PUT", "LONG_BINPUT") and number > position - start + 256:
        raise UnpicklingError(f"the pickle's memo index {number:,} is impossible")
    return end
