"""Writes a DCP folder on all ranks, with torch's planner and writer and our own commit."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .._dcp.group import Group
from .._errors import CheckpointError
from .._formats import record
from .._storage import atomic
from .._storage.commit import Commit
from .._storage.write_errors import plain_os_errors
from .._text import cause, show
from .._tree.rules import DCP
from .._tree.tree import Tree


class _Planner(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item: Any) -> Any:
        try:
            data = super().resolve_data(write_item)
            if isinstance(data, torch.Tensor) and (data.is_meta or data.layout != torch.strided):
                raise TypeError("DCP stores no sparse or meta tensor")
            return data
        except Exception as error:
            key = show(write_item.index.fqn)
            raise CheckpointError(f"{key} cannot be saved ({cause(error)}).") from error


def write_folder(
    state: Mapping[Any, Any],
    path: str,
    overwrite: bool,
    group: Group,
    differing: Collection[str] = (),
) -> None:
    """Of the values under the keys in `differing`, the lowest rank's is kept."""
    save = _Save(state, os.path.realpath(path), overwrite, differing)
    try:
        plan = group.step(save.plan, save.combine)
        group.step(lambda: save.write(plan), save.publish)
    finally:
        save.close()


class _Save:
    def __init__(self, state: Any, path: str, overwrite: bool, differing: Collection[str]) -> None:
        self._state, self._path, self._overwrite = state, path, overwrite
        self._differing = set(differing)
        self._planner = _Planner()
        self._commit: Commit | None = None

    def plan(self) -> tuple[Any, Any]:
        containers = record.describe(Tree(self._state, DCP).root)
        # Torch 2.3 and earlier plan plain values only on a rank that it takes for the coordinator.
        self._planner.set_up_planner(self._state, is_coordinator=True)
        return self._planner.create_local_plan(), containers

    def combine(self, results: list[tuple[Any, Any]]) -> list[Any]:
        plans, self._metadata = self._planner.create_global_plan(
            self._lowest_rank_wins([plan for plan, _ in results])
        )
        setattr(self._metadata, record.ATTRIBUTE, record.combined(own for _, own in results))
        self._commit = Commit(self._path, self._overwrite)
        plans = self._writer().prepare_global_plan(plans)
        for plan in plans:
            plan.storage_data.prefix += f"{self._commit.token}_"
        return plans

    def write(self, plan: Any) -> list[Any]:
        plan = self._planner.finish_plan(plan)
        if not plan.items:
            return []
        if not os.path.isdir(self._path):
            raise CheckpointError(
                f"This rank cannot see {show(self._path, 1000)}. Every rank must write to one "
                "shared file system."
            )
        shard = os.path.join(self._path, f"{plan.storage_data.prefix}0.distcp")
        with atomic.syncing(shard), plain_os_errors():
            results = self._writer().write_data(plan, self._planner).wait()
        # Up to 2.14, torch's own sync comes before its last flush.
        for name in {result.storage_data.relative_path for result in results}:
            atomic.sync(os.path.join(self._path, name))
        return results

    def publish(self, results: list[list[Any]]) -> None:
        assert self._commit is not None
        metadata, writer = self._metadata, self._writer()
        metadata.storage_data = {r.index: r.storage_data for own in results for r in own}
        if hasattr(writer, "storage_meta"):
            # Without the path, which would tie the folder to this machine and this Python.
            metadata.storage_meta = dataclasses.replace(writer.storage_meta(), checkpoint_id=None)
        if hasattr(metadata, "version"):
            metadata.version = dcp.filesystem.CURRENT_DCP_VERSION
        self._commit.publish(metadata)
        self.close()  # So that no rank returns before the folder is tidy.

    def close(self) -> None:
        commit, self._commit = self._commit, None
        if commit is not None:
            commit.close()

    def _writer(self) -> Any:
        return dcp.FileSystemWriter(self._path, sync_files=False)

    def _lowest_rank_wins(self, plans: list[Any]) -> list[Any]:
        """Torch would keep the value of whichever rank has the least to write."""
        owners: dict[str, int] = {}
        for rank, plan in enumerate(plans if self._differing else ()):
            items = [
                item
                for item in plan.items
                if item.index.fqn not in self._differing
                or owners.setdefault(item.index.fqn, rank) == rank
            ]
            plans[rank] = dataclasses.replace(plan, items=items)
        return plans
