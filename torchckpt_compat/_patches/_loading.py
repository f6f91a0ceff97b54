"""The wrappers that every patch on a DCP load needs around it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ._calls import DCP, Args, Kwargs, Wrapped, argument, held


def _open(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch 2.6's fsspec stream deletes its file on any error, even while it is only being read."""
    stream = wrapped(*args, **kwargs)
    return _closed_quietly(stream) if argument(args, kwargs, 1, "mode") == "rb" else stream


@contextlib.contextmanager
def _closed_quietly(stream: Any) -> Iterator[Any]:
    """Leaves `stream` without telling it of an error."""
    with contextlib.closing(contextlib.ExitStack()) as stack:
        yield stack.enter_context(stream)


KEEP_FILES = {f"{DCP}._fsspec_filesystem:FileSystem.create_stream": _open}
AROUND_LOAD = {**KEEP_FILES, f"{DCP}.state_dict_loader:_load_state_dict": held}
