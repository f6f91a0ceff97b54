"""Writes a DCP folder on all ranks, through `dcp.save` and the patches on it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .._dcp import commit
from .._dcp.ranks import Group, error_from
from .._dcp.recognise import Hook
from .._engine import scopes
from .._errors import CheckpointError
from .._storage.base import Storage
from .._storage.url import UrlStorage
from .._text import cause, show, show_path
from .._torch.dcp import Results, new_writer, places_in, save_function
from .._tree.compact import compacted


class _Planner(dcp.DefaultSavePlanner):
    """Torch's planner, but its errors name the key, and it keeps every rank's plain values."""

    def __init__(self) -> None:
        super().__init__()
        self.transform_object = Hook(_naming_the_key, super().transform_object)

    def create_local_plan(self) -> dcp.SavePlan:
        # Torch 2.3 and earlier plan plain values only on a rank that it takes for the coordinator.
        self.is_coordinator = True
        return super().create_local_plan()


def check_destination(folder: Storage, overwrite: bool) -> None:
    kind = folder.kind
    if kind not in (None, "folder"):
        code = errno.ENOTDIR if overwrite else errno.EEXIST
        raise OSError(code, "A file already exists where this state would be a folder", folder.path)
    if kind and not overwrite:
        commit.require_vacant(folder)


def write_folder(state: Mapping[Any, Any], folder: Storage, overwrite: bool, group: Group) -> None:
    """Every rank of the group calls it. A failure raises an ordinary exception on each."""
    is_new = group.step(first=lambda _: [_is_new(folder, overwrite)] + [False] * (group.size - 1))
    planner = _Planner()
    try:
        with scopes.freeze_for_thread(safe_overwrite=True, recorded_save=True):
            save_function()(state, _writer(folder), group.process_group, 0, group.is_alone, planner)
    except dcp.CheckpointException as failure:
        if is_new:
            with contextlib.suppress(OSError):
                folder.remove()
        rank = group.rank if group.rank in failure.failures else min(failure.failures)
        error = failure.failures[rank][0]
        raise (error if rank == group.rank else error_from(rank, error)) from None
    finally:
        del planner.transform_object  # It refers to the planner, and would keep the state alive.


def _is_new(folder: Storage, overwrite: bool) -> bool:
    check_destination(folder, overwrite)
    return folder.kind is None


def _writer(folder: Storage) -> dcp.FileSystemWriter:
    """Torch's own writer, without its warning about an overwrite or its note of the path."""
    writer = new_writer(folder.files if isinstance(folder, UrlStorage) else None, folder.resolved())

    def prepare_local_plan(plan: dcp.SavePlan) -> dcp.SavePlan:
        folder.make_folder()
        return plan

    def finish(finish: Callable[..., None], metadata: dcp.Metadata, results: Results) -> None:
        _require_visible(folder, places_in(results).values())
        finish(metadata, results)

    if not torch.cuda.is_initialized():
        writer.per_thread_copy_ahead = 0  # Or torch's writer would create a CUDA context.
    writer.prepare_local_plan = Hook(prepare_local_plan)
    writer.finish = Hook(finish, writer.finish)
    if hasattr(writer, "storage_meta"):
        writer.storage_meta = Hook(dataclasses.replace, writer.storage_meta(), checkpoint_id=None)
    return writer


def _require_visible(folder: Storage, places: Iterable[Any]) -> None:
    """Refuses shards that rank 0 cannot see in full, as when each node has its own disk."""
    ends: dict[str, int] = {}
    for place in places:
        name = place.relative_path
        ends[name] = max(ends.get(name, 0), place.offset + place.length)
    for name, end in ends.items():
        size = -1
        # Opening a file refreshes NFS's cached size.
        with (
            contextlib.suppress(FileNotFoundError),
            contextlib.closing((folder / name).open()) as file,
        ):
            size = file.size
        if size < end:
            raise CheckpointError(
                f"Rank 0 cannot see all of {show_path((folder / name).path)}. Every rank must "
                "write to one shared file system. The save was not committed."
            )


def _naming_the_key(transform: Callable[..., Any], item: dcp.WriteItem, value: Any) -> Any:
    try:
        if isinstance(value, torch.Tensor) and (value.is_meta or value.layout != torch.strided):
            raise TypeError("DCP stores no sparse or meta tensor")
        return transform(item, value if item.tensor_data else compacted(value))
    except Exception as error:
        raise CheckpointError(
            f"{show(item.index.fqn)} cannot be saved ({cause(error)})."
        ) from error
