"""Torch writes a checksum for each DCP item and never compares it, so a flipped bit loads."""

from __future__ import annotations

from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._text import count
from ._calls import DCP, Args, Kwargs, Wrapped, argument
from ._loading import AROUND_LOAD


def _read_metadata(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp.checked_read import check_metadata

    check_metadata(reader, is_for_one_rank=kwargs.get("rank") is not None)
    return wrapped(*args, **kwargs)


def _read_data(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp.checked_read import checking_items

    requests = argument(args, kwargs, 0, "plan").items
    with checking_items(reader, requests):
        result = wrapped(*args, **kwargs)
    acted(PATCH.name, f"checked {count(len(requests), 'item')}")
    return result


PATCH = Patch(
    name="checked_load",
    waits_for=DCP,
    wraps={
        f"{DCP}.filesystem:FileSystemReader.read_metadata": _read_metadata,
        f"{DCP}.filesystem:FileSystemReader.read_data": _read_data,
    },
    wraps_if_present={
        **AROUND_LOAD,
        f"{DCP}._fsspec_filesystem:FsspecReader.read_metadata": _read_metadata,
        f"{DCP}._fsspec_filesystem:FsspecReader.read_data": _read_data,
    },
)
