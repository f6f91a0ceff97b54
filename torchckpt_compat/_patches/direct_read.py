"""DCP loads each item into a new tensor and then copies it, which mostly costs page faults."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._text import count
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced
from ._loading import AROUND_LOAD

SMALLEST = 64 << 10  # Bytes. Below this, torch's reader is as fast.
_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def _read(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._formats.shards import Shards
    from .._planning.hooks import overrides

    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    if not _is_plain_and_local(reader) or overrides(planner, *_TENSOR_HOOKS):
        return wrapped(*args, **kwargs)
    with contextlib.closing(Shards(str(reader.path), reader.storage_data)) as shards:
        rest = [
            request
            for request in plan.items
            if not _is_large_tensor(request, reader.storage_data[request.storage_index])
            or not shards.read_direct(request, planner.resolve_tensor(request).detach())
        ]
    args, kwargs = replaced(args, kwargs, 0, "plan", dataclasses.replace(plan, items=rest))
    result = wrapped(*args, **kwargs)
    if len(rest) < len(plan.items):
        acted(PATCH.name, f"read {count(len(plan.items) - len(rest), 'item')} straight into place")
    return result


def _is_plain_and_local(reader: Any) -> bool:
    module = sys.modules[f"{DCP}.filesystem"]
    slices_as_usual = type(reader)._slice_file is module.FileSystemReader._slice_file
    return slices_as_usual and (not hasattr(reader, "fs") or type(reader.fs) is module.FileSystem)


def _is_large_tensor(request: Any, place: Any) -> bool:
    is_transformed = getattr(place, "transform_descriptors", None)
    return request.type.name == "TENSOR" and place.length >= SMALLEST and not is_transformed


PATCH = Patch(
    name="direct_read",
    waits_for=DCP,
    wraps={f"{DCP}.filesystem:FileSystemReader.read_data": _read},
    wraps_if_present=AROUND_LOAD,
)
