"""Names that tell a live save's files from a dead one's, on any file system and without locks.

A claim's name holds the saver's host and process. On the same host, the process table says
whether the save lives. From any other host, it is presumed dead after `PATIENCE`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import secrets
import socket
import time
from pathlib import Path

from .base import Storage

SUFFIX = ".torchckpt-tmp"
PATIENCE = 3600  # Seconds.
_NAME = re.compile(rf"\.([0-9a-f]{{16}})\.([0-9a-f]{{8}})\.(\d{{1,9}})\.(\d+){re.escape(SUFFIX)}")
_held: set[str] = set()  # The tokens of this process's running saves.


class Claim:
    def __init__(self) -> None:
        self.token = secrets.token_hex(8)
        self.name = f".{self.token}.{_host()}.{os.getpid()}.{_start_of(os.getpid()) or 0}{SUFFIX}"
        _held.add(self.token)

    def release(self) -> None:
        _held.discard(self.token)


def token_in(name: str) -> str | None:
    """The token of the claim with this name, or None if it is no claim."""
    found = _NAME.fullmatch(name)
    return found[1] if found else None


def is_alive(claim: Storage) -> bool:
    found = _NAME.fullmatch(claim.name)
    assert found is not None
    token, host, process, started = found[1], found[2], int(found[3]), int(found[4])
    if host == _host() and process == os.getpid():
        return token in _held
    if host == _host() and started:
        return _start_of(process) == started
    status = claim.status()
    return status is not None and not 0 < status.modified < time.time() - PATIENCE


@functools.cache
def _host() -> str:
    """Equal for processes that see the same process table, which containers do not."""
    parts = [socket.gethostname(), str(getattr(os, "getuid", str)())]
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(os.fsencode("".join(parts))).hexdigest()[:8]


def _start_of(process: int) -> int | None:
    """When a running process started, which tells it from a later one with the same number."""
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else 1 + int(fields[18])
