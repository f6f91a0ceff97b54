"""The inner parts of `torch.distributed.checkpoint`. Callers have imported it already."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from .tensors import is_a

_DCP = "torch.distributed.checkpoint"
_OWN_MODULES = (
    *("default_planner", "staging", "filesystem"),
    *("_fsspec_filesystem", "fsspec_filesystem", "fsspec"),
)


def consolidated_keys(planner: Any) -> Callable[[str], bool] | None:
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


def new_writer(files: Any, path: str) -> Any:
    """Torch's writer for a local path, or for an fsspec file system that is set up already."""
    if files is None:
        return _filesystem().FileSystemWriter(path)
    writer = importlib.import_module(f"{_DCP}._fsspec_filesystem").FsspecWriter("memory://")
    holder_of_files(writer).fs, writer.path = files, path
    return writer


def holder_of_files(reader_or_writer: Any) -> Any:
    """The object whose `fs` is fsspec's file system. From 2.3, one of torch's stands between."""
    files = getattr(reader_or_writer, "fs", None)
    return files if hasattr(files, "create_stream") else reader_or_writer


def shards_of(writer: Any, plan: Any) -> list[tuple[str, list[Any]]]:
    """The name of each shard that torch's writer would write for the plan, with its items."""
    groups = [[item] for item in plan.items]
    if writer.single_file_per_rank:
        groups = _filesystem()._split_by_size_and_type(writer.thread_count, plan.items)
    return [(f"{plan.storage_data.prefix}{n}.distcp", items) for n, items in enumerate(groups)]


def new_place(shard: str, offset: int, length: int) -> Any:
    """What the metadata holds to say where an item is."""
    return _filesystem()._StorageInfo(shard, offset, length)


def is_place(value: Any) -> bool:
    return type(value).__name__ == "_StorageInfo" and is_torchs_own(type(value))


def complete_metadata(writer: Any, metadata: Any, results: list[list[Any]]) -> None:
    """Sets the fields that the writer's own `finish` would."""
    metadata.storage_data = {result.index: result.storage_data for own in results for result in own}
    if hasattr(metadata, "storage_meta"):
        metadata.storage_meta = writer.storage_meta()
    if hasattr(_filesystem(), "CURRENT_DCP_VERSION"):
        metadata.version = _filesystem().CURRENT_DCP_VERSION


def has_stream_transforms(writer: Any) -> bool:
    transforms = getattr(writer, "transforms", None)
    return transforms is not None and (not is_torchs_own(type(transforms)) or transforms.extensions)


def caches_plans(planner: Any) -> bool:
    return getattr(planner, "_enable_plan_caching", False)


def longest_timeout() -> datetime.timedelta:
    """That of the default process group, or gloo's usual one if that is longer."""
    group, timeouts = torch.distributed.group.WORLD, [torch.distributed.default_pg_timeout]
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            timeouts.append(group._get_backend(device).options._timeout)
    return max(timeouts)


def _filesystem() -> Any:
    return sys.modules[f"{_DCP}.filesystem"]
