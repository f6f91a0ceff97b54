"""Writes a rank's shards as torch's writer would name and fill them, straight from the tensors."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import IO, TYPE_CHECKING, Any

import torch

from .._engine.attach import is_acting
from .._engine.call import stepped_aside
from .._formats.items import ItemStream, write_tensor
from .._storage.base import Storage
from .._text import listing
from .._torch import dcp
from .._torch.serialization import can_pickle, saves_as_usual
from .._transfer import staging
from .._transfer.checksum import crc32
from .._transfer.workers import Workers
from .._transfer.writing import Writing
from . import recognise

if TYPE_CHECKING:
    from torch.distributed.checkpoint import FileSystemWriter, SavePlan, SavePlanner
    from torch.distributed.checkpoint.planner import WriteItem
    from torch.distributed.checkpoint.storage import WriteResult

CHECKSUM = "_torchckpt_compat_checksum"  # An attribute that travels with a write result.


def write_plan(
    writer: FileSystemWriter,
    plan: SavePlan,
    planner: SavePlanner,
    values: SavePlanner,
    torchs_write: Callable[..., torch.futures.Future],
) -> torch.futures.Future:
    """Writes one rank's items, directly or through torch's own `write_data`.

    `values` stands for the planner, and has any pickles that were made already.
    """
    if not is_acting("direct_write"):
        return torchs_write(plan, values)
    folder, reason = recognise.folder_of(writer), _why_torch_must_write(writer, plan, planner)
    if folder is None or reason:
        stepped_aside("direct_write", reason or f"the writer: {recognise.UNKNOWN_STORAGE}")
        return torchs_write(plan, values)
    # By the `id()` of the write item.
    tensors = {id(i): planner.resolve_data(i) for i in plan.items if i.tensor_data is not None}
    odd = {key for key, tensor in tensors.items() if not _is_writable(tensor)}
    future = torch.futures.Future()
    future.set_result(_write_shards(folder, writer, plan, values, tensors, odd))
    devices = Counter(tensor.device.type for key, tensor in tensors.items() if key not in odd)
    staging.report_transfers("direct_write", devices, "wrote {} straight from memory")
    if keys := [item.index.fqn for item in plan.items if id(item) in odd]:
        stepped_aside("direct_write", f"{listing(keys)} is no ordinary tensor")
    return future


def _is_writable(tensor: torch.Tensor) -> bool:
    return staging.can_transfer(tensor) and can_pickle(tensor.dtype)


def write_with_checksum(
    torchs_write: Callable[[Any], WriteResult], stream: IO[bytes], is_plain_tensor: bool
) -> WriteResult:
    """Has torch's writer write one item to the stream, and adds its checksum to the result."""
    result = torchs_write(watched := ItemStream(stream, is_plain_tensor))
    stream.flush()  # Before 2.16, torch syncs a shard before its last flush.
    is_transformed = getattr(result.storage_data, "transform_descriptors", None)
    is_tensor = result.index.offset is not None and not is_transformed
    if is_tensor == is_plain_tensor and (checksum := watched.checksum()) is not None:
        vars(result)[CHECKSUM] = checksum
    return result


def _why_torch_must_write(
    writer: FileSystemWriter, plan: SavePlan, planner: SavePlanner
) -> str | None:
    if recognise.has_own_data(planner):
        return "the planner overrides how data is resolved"
    if recognise.overrides(writer, "_write_data"):
        return "the writer overrides _write_data"
    if dcp.changes_streams(getattr(writer, "transforms", None)):
        return "the writer has stream transforms"
    if not saves_as_usual():
        return "torch is set to leave out checksums or data"
    if type(getattr(plan.storage_data, "prefix", None)) is not str:
        return "the writer names its shards in a way of its own"
    return recognise.why_foreign(writer)


def _write_shards(
    folder: Storage,
    writer: FileSystemWriter,
    plan: SavePlan,
    values: SavePlanner,
    tensors: dict[int, torch.Tensor],
    left_to_torch: Collection[int],
) -> list[WriteResult]:
    """Returns torch's write results, each with its checksum.

    Items go by their `id()`. Those that are left to torch go through `torch.save`.
    """
    pinned = is_acting("cuda_transfer") and any(tensor.is_cuda for tensor in tensors.values())

    def write_item(item: WriteItem, writing: Writing) -> int | None:
        """Returns its checksum."""
        if id(item) not in tensors:
            data = values.resolve_data(item).getbuffer()
            writing.write(data)
            return crc32(data)
        if id(item) not in left_to_torch:
            return write_tensor(tensors[id(item)], writing)
        stream: Any = ItemStream(writing, is_plain_tensor=True)
        torch.save(dcp.tensor_to_save(tensors[id(item)]), stream)
        return stream.checksum()

    def write_shard(shard: tuple[str, list[WriteItem]]) -> list[WriteResult]:
        (name, items), results = shard, []
        with (folder / name).create(getattr(writer, "sync_files", True)) as stream:
            writing = Writing(stream, copiers, pinned)
            for item in items:
                start, checksum = writing.position, write_item(item, writing)
                results.append(dcp.new_result(item, name, start, writing.position - start))
                if checksum is not None:
                    vars(results[-1])[CHECKSUM] = checksum
        return results

    shards = dcp.shards_of(writer, plan)
    with contextlib.closing(Workers()) as copiers:
        if writer.thread_count == 1 or len(shards) < 2:
            return [result for shard in shards for result in write_shard(shard)]
        staging.finish_queued_work(tensors.values())  # Other threads use another stream.
        written = Workers(writer.thread_count).map(write_shard, shards)
        return [result for results in written for result in results]
