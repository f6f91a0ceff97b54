"""The wrappers that every patch on a DCP load needs around it."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from ._calls import DCP, Args, Kwargs, Wrapped, argument, with_patches_frozen

_load = threading.local()


def around_load(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Freezes the patches, and notes the process group, which the planner is not told."""
    outer = getattr(_load, "group", ())
    _load.group = argument(args, kwargs, 2, "process_group"), argument(args, kwargs, 4, "no_dist")
    try:
        return with_patches_frozen(wrapped, instance, args, kwargs)
    finally:
        _load.group = outer


def loading_group() -> Any:
    from .._dcp.group import Group

    return Group(*getattr(_load, "group", ()))


def _open(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch 2.6's fsspec stream deletes its file on any error, even while it is only being read."""
    stream = wrapped(*args, **kwargs)
    return _closed_quietly(stream) if argument(args, kwargs, 1, "mode") == "rb" else stream


@contextlib.contextmanager
def _closed_quietly(stream: Any) -> Iterator[Any]:
    """Leaves `stream` without telling it of an error."""
    with contextlib.closing(contextlib.ExitStack()) as stack:
        yield stack.enter_context(stream)


def _sendable_error(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """From Python 3.13 a traceback holds code, so older releases fail to send a rank's error."""
    error, frames = wrapped(*args, **kwargs)
    if any(getattr(frame, "_code", None) for frame in frames):
        frames = traceback.StackSummary.from_list([tuple(frame) for frame in frames])
    return error, frames


# What makes it safe for a patch to raise during a load.
SAFE_ERRORS = {f"{DCP}._fsspec_filesystem:FileSystem.create_stream": _open}
if sys.version_info >= (3, 13):
    SAFE_ERRORS[f"{DCP}.utils:_wrap_exception"] = _sendable_error
AROUND_LOAD = {**SAFE_ERRORS, f"{DCP}.state_dict_loader:_load_state_dict": around_load}
