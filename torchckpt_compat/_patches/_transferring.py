"""The wrappers that `direct_read`, `direct_write` and `cuda_transfer` share."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

import torch

from .._dcp import collector
from .._engine.attach import is_acting
from .._engine.report import acted
from .._text import count
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced
from ._loading import around_load
from ._saving import WRITERS

_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def _read(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import checked_read, direct_read, known
    from .._dcp.instance_hooks import overrides

    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    folder = known.folder_of(reader)
    is_customised = overrides(reader, "_slice_file") or overrides(planner, *_TENSOR_HOOKS)
    wants_cache = known.cache_of(reader) is not None  # Our own reads would go past it.
    if folder is None or is_customised or wants_cache:
        collector.resume()
        return wrapped(*args, **kwargs)
    checksums = checked_read.checksums_of(reader) if is_acting("checked_load") else None
    direct = direct_read.DirectRead(folder, reader.storage_data, checksums, _devices("direct_read"))
    rest = direct.run(plan.items, planner)
    args, kwargs = replaced(args, kwargs, 0, "plan", dataclasses.replace(plan, items=rest))
    result = wrapped(*args, **kwargs)
    _report("direct_read", direct.filled, "read {} straight into place")
    return result


def _write(wrapped: Wrapped, writer: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import direct_write, known

    collector.resume()
    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    folder = known.folder_of(writer) if known.writes_torch_items(writer) else None
    if folder is None:
        return wrapped(*args, **kwargs)
    tensors = direct_write.ordinary_tensors(writer, plan, planner, _devices("direct_write"))
    if tensors is None:
        return wrapped(*args, **kwargs)
    future: Any = torch.futures.Future()
    future.set_result(direct_write.write_shards(folder, writer, plan, planner, tensors))
    written = Counter("cpu" if tensor.is_cpu else "cuda" for tensor in tensors.values())
    _report("direct_write", written, "wrote {} straight from memory")
    return future


def _load(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp.instance_hooks import overrides

    reader = argument(args, kwargs, 1, "storage_reader")
    with collector.paused(not overrides(reader, "read_data")):  # `_read` may end the pause.
        return around_load(wrapped, instance, args, kwargs)


def _devices(patch: str) -> set[str]:
    """The types of the devices whose tensors the patch takes. Torch gets all others."""
    is_on = {"cpu": is_acting(patch), "cuda": is_acting(patch) and is_acting("cuda_transfer")}
    return {device for device, on in is_on.items() if on}


def _report(patch: str, by_device: Counter[str], what: str) -> None:
    for name, number in ((patch, sum(by_device.values())), ("cuda_transfer", by_device["cuda"])):
        if number:
            acted(name, what.format(count(number, "tensor")))


READ = {f"{DCP}.filesystem:FileSystemReader.read_data": _read}
READ_IF_PRESENT = {
    f"{DCP}._fsspec_filesystem:FsspecReader.read_data": _read,
    f"{DCP}.state_dict_loader:_load_state_dict": _load,
}
WRITE = {f"{writer}.write_data": _write for writer in WRITERS}
