"""`torch.save` empties the old file first, so a save that dies takes the last checkpoint too."""

from __future__ import annotations

import os
from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._errors import warn
from .._storage import atomic
from .._storage.write_errors import checking
from .._text import show
from ._calls import Args, Kwargs, Wrapped, argument, replaced

_OPEN_FILES = ("/dev/fd/", "/dev/std", "/proc/")  # Names for a file that someone holds open.


def _save(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    destination = argument(args, kwargs, 1, "f")
    path = os.fspath(destination) if isinstance(destination, (str, os.PathLike)) else None
    if not isinstance(path, str) or not _can_replace(path):
        return wrapped(*args, **kwargs)
    with atomic.replacing(path) as draft, checking(draft):
        args, kwargs = replaced(args, kwargs, 1, "f", draft)
        result = wrapped(*args, **kwargs)
    acted(PATCH.name, f"replaced {show(path)} in one step")
    return result


def _can_replace(path: str) -> bool:
    """False for devices and pipes, and for any path that torch has its own error for."""
    parent = os.path.dirname(os.path.realpath(path))
    if not os.path.basename(path) or os.path.abspath(path).startswith(_OPEN_FILES):
        return False
    if not os.path.exists(path):
        return os.path.isdir(parent) and os.access(parent, os.W_OK)
    if not (os.path.isfile(path) and os.access(path, os.W_OK)):
        return False
    if not os.access(parent, os.W_OK):
        warn(f"{show(path)} is overwritten in place, because its folder is not writable.")
        return False
    return True


PATCH = Patch(name="atomic_save", wraps={"torch:save": _save})
