"""The wrappers that `direct_read`, `direct_write` and `cuda_transfer` share."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from .._engine.attach import is_acting
from .._engine.report import acted
from .._text import count
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced
from ._saving import WRITERS

_TENSOR_HOOKS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


def _read(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import checked_read, direct_read, known
    from .._dcp.instance_hooks import overrides

    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    folder = known.folder_of(reader)
    if folder is None or overrides(reader, "_slice_file") or overrides(planner, *_TENSOR_HOOKS):
        return wrapped(*args, **kwargs)
    checksums = checked_read.checksums_of(reader) if is_acting("checked_load") else None
    takes = _devices("direct_read")
    rest, done = direct_read.read_tensors(
        folder, reader.storage_data, checksums, plan, planner, takes
    )
    args, kwargs = replaced(args, kwargs, 0, "plan", dataclasses.replace(plan, items=rest))
    result = wrapped(*args, **kwargs)
    _report("direct_read", done, "read {} straight into place")
    return result


def _write(wrapped: Wrapped, writer: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import direct_write, known

    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    folder = known.folder_of(writer) if known.writes_torch_items(writer) else None
    if folder is None:
        return wrapped(*args, **kwargs)
    tensors = direct_write.ordinary_tensors(writer, plan, planner, _devices("direct_write"))
    if tensors is None:
        return wrapped(*args, **kwargs)
    future: Any = torch.futures.Future()
    future.set_result(direct_write.write_shards(folder, writer, plan, planner, tensors))
    _report("direct_write", list(tensors.values()), "wrote {} straight from memory")
    return future


def _devices(patch: str) -> set[str]:
    """The types of the devices whose tensors are taken. A shard with any other is torch's."""
    is_on = {"cpu": is_acting(patch), "cuda": is_acting(patch) and is_acting("cuda_transfer")}
    return {device for device, on in is_on.items() if on}


def _report(patch: str, tensors: list[Any], what: str) -> None:
    on_gpu = sum(tensor.is_cuda for tensor in tensors)
    for name, number in ((patch, len(tensors)), ("cuda_transfer", on_gpu)):
        if number:
            acted(name, what.format(count(number, "tensor")))


READ = {f"{DCP}.filesystem:FileSystemReader.read_data": _read}
READ_IF_PRESENT = {f"{DCP}._fsspec_filesystem:FsspecReader.read_data": _read}
WRITE = {f"{writer}.write_data": _write for writer in WRITERS}
