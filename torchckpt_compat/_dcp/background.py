"""Keeps the saves of `async_save` out of each other's way, and off the training group."""

from __future__ import annotations

import concurrent.futures
import os
import weakref
from typing import Any

import torch.distributed as dist

from .._torch.dcp import longest_timeout

_running: dict[Any, list[Any]] = {}  # Each save's future, with what the save uses.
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
        created = dist.new_group(backend="gloo", timeout=longest_timeout())
        _group = weakref.ref(dist.group.WORLD), created
    return _group[1]


def add(future: Any, resources: list[Any]) -> None:
    """`resources` are what another save must wait for: a folder, a process group, a stager."""
    _running[future] = [resource for resource in resources if resource is not None]
    future.add_done_callback(lambda done: _running.pop(done, None))


def running(resources: list[Any]) -> list[Any]:
    """The futures of this process's unfinished saves that use any of the resources."""
    saves = list(_running.items())
    return [future for future, used in saves if any(resource in used for resource in resources)]


def wait_for(futures: list[Any]) -> None:
    """Their errors are for their own callers."""
    concurrent.futures.wait(futures)
    futures.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
