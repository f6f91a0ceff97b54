"""DCP loads each item into a new tensor and then copies it, which mostly costs page faults."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._text import count
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced
from ._loading import AROUND_LOAD

_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def _read(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import direct_read, known
    from .._dcp.planner_hooks import overrides
    from .._transfer.reading import Reading

    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    folder = known.storage_of(reader)
    if (
        folder is None
        or known.replaces(reader, "_slice_file")
        or overrides(planner, *_TENSOR_HOOKS)
    ):
        return wrapped(*args, **kwargs)
    reading = Reading(checked=False)
    rest = direct_read.read_tensors(folder, reader.storage_data, {}, plan.items, planner, reading)
    args, kwargs = replaced(args, kwargs, 0, "plan", dataclasses.replace(plan, items=rest))
    result = wrapped(*args, **kwargs)
    if len(rest) < len(plan.items):
        acted(PATCH.name, f"read {count(len(plan.items) - len(rest), 'item')} straight into place")
    return result


PATCH = Patch(
    name="direct_read",
    waits_for=DCP,
    wraps={f"{DCP}.filesystem:FileSystemReader.read_data": _read},
    wraps_if_present=AROUND_LOAD,
)
