"""Writes a rank's shards as torch's writer would name and fill them, straight from the tensors."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.distributed.checkpoint.storage import WriteResult

from .._formats.item_writer import write_tensor
from .._storage.base import Storage
from .._torch import dcp
from .._torch.serialization import can_pickle, saves_as_usual
from .._torch.tensors import is_ordinary
from .._transfer import staging
from .._transfer.checksum import crc32
from .._transfer.workers import Workers
from .._transfer.writing import Writing
from .instance_hooks import overrides

CHECKSUM = "_torchckpt_compat_checksum"  # An attribute of a write result.
_DATA_HOOKS = ("resolve_data", "lookup_object", "transform_object")


def ordinary_tensors(
    writer: Any, plan: Any, planner: Any, devices: set[str]
) -> dict[int, Any] | None:
    """The tensor of each write item, by the item's `id()`. None if torch has to write the plan."""
    if (
        overrides(planner, *_DATA_HOOKS)
        or dcp.has_stream_transforms(writer)
        or not saves_as_usual()
    ):
        return None
    if type(getattr(plan.storage_data, "prefix", None)) is not str:
        return None
    tensors = {}
    for item in plan.items:
        if item.tensor_data is not None:
            tensor = tensors[id(item)] = planner.resolve_data(item)
            if not (is_ordinary(tensor) and can_pickle(tensor.dtype)):
                return None
            if ("cpu" if tensor.is_cpu else "cuda") not in devices:
                return None
    return tensors


def write_shards(
    folder: Storage, writer: Any, plan: Any, planner: Any, tensors: dict[int, Any]
) -> list[Any]:
    """Returns torch's write results, each with its item's checksum."""
    is_for_gpu = any(tensor.is_cuda for tensor in tensors.values())

    def write(name: str, items: list[Any]) -> list[Any]:
        with (folder / name).create(getattr(writer, "sync_files", True)) as stream:
            writing = Writing(stream, workers, pinned=is_for_gpu)
            return [
                _write_item(item, tensors.get(id(item)), planner, name, writing) for item in items
            ]

    shards = dcp.shards_of(writer, plan)
    with contextlib.closing(Workers()) as workers:
        if writer.thread_count == 1 or len(shards) < 2:
            return [result for shard in shards for result in write(*shard)]
        staging.finish_queued_work(tensors.values())  # Other threads use another stream.
        with contextlib.closing(Workers(writer.thread_count)) as writers:
            waits = [writers.start(write, *shard) for shard in shards]
            return [result for wait in waits for result in wait()]


def _write_item(item: Any, tensor: Any, planner: Any, shard: str, writing: Writing) -> Any:
    start = writing.position
    if tensor is None:
        data = planner.resolve_data(item).getbuffer()
        checksum = crc32(data)
        writing.write(data)
    else:
        checksum = write_tensor(tensor, writing)
    length = writing.position - start
    result = WriteResult(item.index, length, dcp.new_place(shard, start, length))
    vars(result)[CHECKSUM] = checksum
    return result
