"""Keeps the saves of `async_save` out of each other's way, and off the training group."""

from __future__ import annotations

import concurrent.futures
import os
import weakref
from typing import Any

import torch.distributed as dist

_running: dict[Any, str | None] = {}  # Each save's future, with its folder if that is known.
_group: tuple[Any, Any] | None = None  # The default group that it was made under, and the group.


def own_group() -> Any:
    """A gloo group of all ranks for saving. None where the default group has to do.

    Two threads that share a group can issue their collectives in another order on each rank.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.is_gloo_available()):
        return None
    backend = str(dist.get_backend())
    if not any(name in backend for name in ("gloo", "nccl", "xccl", "undefined")):
        return None
    # The reference is strong on purpose. If `destroy_process_group` dropped the last one, the
    # group would wait for its threads while holding the interpreter lock that they need.
    global _group
    if _group is None or _group[0]() is not dist.group.WORLD:
        _group = weakref.ref(dist.group.WORLD), dist.new_group(backend="gloo")
    return _group[1]


def add(future: Any, folder: str | None) -> None:
    _running[future] = folder
    future.add_done_callback(lambda done: _running.pop(done, None))


def running(folder: str | None = None) -> list[Any]:
    """The futures of this process's unfinished saves: all of them, or those to one folder."""
    return [future for future, own in list(_running.items()) if folder in (None, own)]


def wait_for(futures: list[Any]) -> None:
    """Their errors are for their own callers."""
    concurrent.futures.wait(futures)
    futures.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
