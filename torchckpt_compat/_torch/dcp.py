"""The inner parts of `torch.distributed.checkpoint`. Callers have imported it already."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from .tensors import is_a

if TYPE_CHECKING:
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem
    from torch.distributed.checkpoint.storage import WriteResult

Results = list[list["WriteResult"]]  # What each rank's writer has returned.

_DCP = "torch.distributed.checkpoint"
_OWN_MODULES = (
    *("default_planner", "staging", "filesystem"),
    *("_fsspec_filesystem", "fsspec_filesystem", "fsspec"),
)


def consolidated_keys(planner: dcp.LoadPlanner) -> Callable[[str], bool] | None:
    """Tells which keys torch's planner for loads without a template wants. None for any other."""
    if not is_a(planner, "_EmptyStateDictLoadPlanner"):
        return None
    if getattr(planner, "keys", None) is None:
        return lambda key: True
    return lambda key: planner._should_include_key(key, planner.metadata)


def is_torchs_own(kind: type) -> bool:
    """Whether it is torch's default planner or stager, or its class for local files or fsspec."""
    package, _, module = kind.__module__.rpartition(".")
    return package == _DCP and module in _OWN_MODULES


def save_function() -> Callable[..., Any]:
    """The core of `dcp.save`: (state, writer, group, coordinator, no_dist, planner)."""
    saver = sys.modules[f"{_DCP}.state_dict_saver"]
    return getattr(saver, "_save_state_dict", None) or saver.save_state_dict


def checkpoint_exception() -> Any:
    return sys.modules[_DCP].CheckpointException


def open_in_folder(reader: dcp.FileSystemReader, name: str) -> Any:
    """Opens a file as torch's reader would."""
    files = getattr(reader, "fs", None)
    if files is not None and holder_of_files(reader) is files:
        return files.create_stream(files.concat_path(reader.path, name), "rb")
    # Up to 2.2, the local and the fsspec reader share no code.
    opener = open if files is None else sys.modules["fsspec"].open
    return opener(os.path.join(reader.path, name), "rb")


def default_save_planner() -> dcp.SavePlanner:
    return sys.modules[_DCP].DefaultSavePlanner()


def with_states(state: Mapping[str, Any]) -> dict[str, Any]:
    """Asks the top-level objects for their state, as torch does before it saves."""
    stateful = sys.modules[f"{_DCP}.stateful"].Stateful
    return {key: v.state_dict() if isinstance(v, stateful) else v for key, v in state.items()}


def blocking_stager_option() -> dict[str, Any]:
    """The argument that has `async_save` use its blocking stager, where that is no default."""
    if "async_stager" not in inspect.signature(sys.modules[_DCP].async_save).parameters:
        return {}
    return {"async_stager": sys.modules[f"{_DCP}.staging"].BlockingAsyncStager()}


def tensor_to_save(tensor: torch.Tensor) -> torch.Tensor:
    """What torch's writer hands to `torch.save` for a tensor: a compact one on the CPU."""
    loader = _filesystem()._SerialCpuLoader(lambda item: tensor)
    loader.add(0, None)
    return next(iter(loader.values()))[0]


def new_writer(files: Any, path: str) -> dcp.FileSystemWriter:
    """Torch's writer for a local path, or for an fsspec file system that is set up already."""
    if files is None:
        return _filesystem().FileSystemWriter(path)
    names = (f"{_DCP}.fsspec_filesystem", f"{_DCP}._fsspec_filesystem")  # From 2.16, and before.
    module = importlib.import_module(next(filter(importlib.util.find_spec, names)))
    writer = module.FsspecWriter("memory://")
    holder_of_files(writer).fs, writer.path = files, path
    return writer


def holder_of_files(reader_or_writer: Any) -> Any:
    """The object whose `fs` is fsspec's file system. From 2.3, one of torch's stands between."""
    files = getattr(reader_or_writer, "fs", None)
    return files if hasattr(files, "create_stream") else reader_or_writer


def shards_of(
    writer: dcp.FileSystemWriter, plan: dcp.SavePlan
) -> list[tuple[str, list[WriteItem]]]:
    """The name of each shard that torch's writer would write for the plan, with its items."""
    groups = [[item] for item in plan.items]
    if writer.single_file_per_rank:
        groups = _filesystem()._split_by_size_and_type(writer.thread_count, plan.items)
    return [(f"{plan.storage_data.prefix}{n}.distcp", items) for n, items in enumerate(groups)]


def shard_count(writer: dcp.FileSystemWriter, plan: dcp.SavePlan) -> int:
    """How many shards torch's writer writes for the plan, with the empty ones."""
    return writer.thread_count if writer.single_file_per_rank else len(plan.items)


def shard_names(metadata: dcp.Metadata) -> set[str]:
    places = (getattr(metadata, "storage_data", None) or {}).values()
    return {place.relative_path for place in places if hasattr(place, "relative_path")}


def new_result(item: WriteItem, shard: str, offset: int, length: int) -> WriteResult:
    """What a writer returns to say where it has put an item."""
    place = _filesystem()._StorageInfo(shard, offset, length)
    return _filesystem().WriteResult(item.index, length, place)


def is_place(value: Any) -> bool:
    return type(value).__name__ == "_StorageInfo" and is_torchs_own(type(value))


def places_in(results: Results) -> dict[MetadataIndex, Any]:
    """Where the ranks have put each item. For torch's writer, that is a `_StorageInfo`."""
    return {result.index: result.storage_data for written in results for result in written}


def complete_metadata(
    writer: dcp.FileSystemWriter, metadata: dcp.Metadata, results: Results
) -> None:
    """Sets the fields that the writer's own `finish` would."""
    metadata.storage_data = places_in(results)
    if hasattr(metadata, "storage_meta"):
        metadata.storage_meta = writer.storage_meta()
    if hasattr(_filesystem(), "CURRENT_DCP_VERSION"):
        metadata.version = _filesystem().CURRENT_DCP_VERSION


def changes_streams(transforms: Any) -> bool:
    """Whether a writer's `transforms` may do anything to the bytes."""
    if transforms is None:
        return False
    return not is_torchs_own(type(transforms)) or bool(transforms.extensions)


def caches_plans(planner: dcp.SavePlanner) -> bool:
    return getattr(planner, "_enable_plan_caching", False)


def job_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def job_timeout() -> datetime.timedelta:
    """That of the default process group: of its CPU backend, or else of another."""
    group = torch.distributed.group.WORLD
    for device in sorted(group._device_types, key=lambda device: device.type != "cpu"):
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(device).options._timeout
    return job_store().timeout


def _filesystem() -> Any:
    return sys.modules[f"{_DCP}.filesystem"]
