"""Runs torch's own save with a commit around it, and a record and checksums in its metadata.

Torch's save gets a stand-in for the planner and one for the writer. They pass every call on to
the caller's objects, and add notes to the plans and results that the ranks exchange anyway.
The notes are made of builtins, so a rank without the package ignores them.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .._errors import CheckpointError, warn
from .._formats import record, trailer
from .._formats.shards import Shards
from .._storage import commit
from .._storage.base import Storage
from .._storage.local import LocalStorage
from .._text import listing
from .._torch import dcp
from . import agreement, known, notes
from .direct_write import CHECKSUM
from .instance_hooks import swapped

_NOTE = "_torchckpt_compat_note"  # An attribute of a plan.
_USUAL_PREFIX = re.compile(r"__\d+_")
_finishing = threading.local()


class GuardedSave:
    def __init__(
        self,
        state: Any,
        writer: Any,
        planner: Any,
        folder: Storage,
        *,
        is_atomic: bool,
        is_recorded: bool,
    ) -> None:
        self._state, self._writer, self._planner, self._folder = state, writer, planner, folder
        self._is_atomic, self._is_recorded = is_atomic, is_recorded
        self._sync = getattr(writer, "sync_files", True)
        # On every rank.
        self._token, self._claim_name = "", ""
        self._old_local_shards: list[Storage] = []
        # On the coordinator.
        self._commit: commit.Commit | None = None
        self._notes: list[notes.Note | None] = []
        self._checksums: dict[str, dict[int, int]] = defaultdict(dict)
        self._has_torchs_prefixes = True
        self.has_recorded = False

    @property
    def has_replaced(self) -> bool:
        return bool(self._token)

    def run(self, save: Callable[[Any, Any], Any], compare_ranks: bool) -> Any:
        """`save` is torch's function, which takes the writer and the planner."""
        self._compare_ranks = compare_ranks
        writer = _StandIn(
            self._writer,
            prepare_local_plan=self._prepare_local_plan,
            prepare_global_plan=self._prepare_global_plan,
            write_data=self._write_data,
            finish=self._finish,
        )
        planner = _StandIn(
            self._planner,
            create_global_plan=self._create_global_plan,
            finish_plan=self._finish_plan,
        )
        has_failed = True
        try:
            metadata = save(writer, planner)
            has_failed = False
        finally:
            if self._commit is not None:
                self._commit.close(has_failed)
        for shard in self._old_local_shards:
            with contextlib.suppress(OSError):
                shard.remove()
        return metadata

    @staticmethod
    def finishing(writer: Any) -> GuardedSave | None:
        """The save whose writer is in `finish` in this thread."""
        save = getattr(_finishing, "save", None)
        if save is None or save._writer is not writer:
            return None
        folder = known.folder_of(writer)
        return save if folder is not None and folder.path == save._folder.path else None

    def publish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Takes the place of the `finish` of torch's own writer, also under a subclass's."""
        dcp.complete_metadata(self._writer, metadata, results)
        vars(metadata).pop(record.ATTRIBUTE, None)  # With plan caching, it is the last save's.
        if self._is_recorded:
            notes.add_to_metadata(self._notes, metadata)
        data = pickle.dumps(metadata, 4)
        data = trailer.sealed(data, self._checksums) if self._is_recorded else data
        if self._commit is not None:
            self._commit.publish(data)
        else:
            (self._folder / ".metadata").publish(data, ".metadata.tmp", self._sync)
        self.has_recorded = self._is_recorded

    def _prepare_local_plan(self, plan: Any) -> Any:
        plan = self._writer.prepare_local_plan(plan)
        self._folder = known.folder_of(self._writer) or self._folder  # Its set-up may change it.
        if not self._is_recorded:
            return plan
        return _with_note(plan, notes.of_rank(self._state, self._planner, self._compare_ranks))

    def _create_global_plan(self, plans: list[Any]) -> Any:
        self._notes = [vars(plan).pop(_NOTE, None) for plan in plans]
        if differing := agreement.differing([own["digests"] for own in self._notes if own]):
            warn(agreement.differing_message(differing, "only one rank's"))
        return self._planner.create_global_plan(plans)

    def _prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        plans = self._writer.prepare_global_plan(plans)
        prefixes = [getattr(plan.storage_data, "prefix", None) for plan in plans]
        self._has_torchs_prefixes = all(
            type(p) is str and _USUAL_PREFIX.fullmatch(p) for p in prefixes
        )
        if not (self._is_atomic and self._has_torchs_prefixes):
            return plans
        self._commit = commit.Commit(self._folder, self._sync)
        return [_with_note(plan, (self._commit.token, self._commit.claim_name)) for plan in plans]

    def _finish_plan(self, plan: Any) -> Any:
        """The token is kept apart from the plan, because a caching planner reuses an older one."""
        self._token, self._claim_name = vars(plan).pop(_NOTE, ("", ""))
        return self._planner.finish_plan(plan)

    def _write_data(self, plan: Any, stand_in: Any) -> Any:
        writer, folder = self._writer, self._folder
        if self._token:
            if (folder / self._claim_name).kind is None:
                # This node has a disk of its own, which the coordinator cannot tidy.
                self._old_local_shards = commit.shards_of_rank(folder, plan.storage_data.prefix)
            prefix = copy.copy(plan.storage_data)
            vars(prefix)["prefix"] += f"{self._token}_"
            plan = dataclasses.replace(plan, storage_data=prefix)
        # Asked to sync an upload, torch fails or syncs the whole machine.
        is_upload = self._is_atomic and not isinstance(folder, LocalStorage)
        with swapped(writer, sync_files=False) if is_upload else contextlib.nullcontext():
            future = writer.write_data(plan, self._planner)
            future.wait()
        by_torch = [result for result in future.value() if CHECKSUM not in vars(result)]
        if self._is_atomic:
            self._require_all_written(plan, future.value())
        if all(dcp.is_place(result.storage_data) for result in by_torch):
            self._sync_and_check(by_torch)
        return future

    def _require_all_written(self, plan: Any, results: list[Any]) -> None:
        """Before 2.16, torch loses the errors of its extra threads, and their results with them."""
        if self._writer.thread_count > 1 and len(results) < len(plan.items):
            written = {result.index for result in results}
            keys = [item.index.fqn for item in plan.items if item.index not in written]
            raise CheckpointError(
                f"A writer thread failed, so {listing(keys)} could not be saved. "
                "Its error was printed above."
            )

    def _sync_and_check(self, results: list[Any]) -> None:
        """For the items that torch's own code wrote."""
        places = {result.index: result.storage_data for result in results}
        if self._is_atomic and self._sync:  # Before 2.16, torch syncs before its last flush.
            for name in {place.relative_path for place in places.values()}:
                with contextlib.suppress(FileNotFoundError):  # A subclass may have moved it.
                    (self._folder / name).sync()
        if not self._is_recorded:
            return
        by_index = {result.index: result for result in results}
        # A place that cannot be read back still takes a save. Its items then have no checksum.
        with contextlib.closing(Shards(self._folder, places, {})) as shards:
            for index, place in shards.in_file_order(places):
                with contextlib.suppress(CheckpointError, OSError):
                    vars(by_index[index])[CHECKSUM] = shards.item(index, place, False).checksum()

    def _finish(self, metadata: Any, results: list[list[Any]]) -> None:
        for result in (result for own in results for result in own):
            if (checksum := vars(result).get(CHECKSUM)) is not None:
                place = result.storage_data
                self._checksums[place.relative_path][place.offset] = checksum
        outer = getattr(_finishing, "save", None)
        _finishing.save = self if self._has_torchs_prefixes else None
        try:
            self._writer.finish(metadata=metadata, results=results)
        finally:
            _finishing.save = outer


class _StandIn:
    """Has some methods of its own, and takes everything else from the real object."""

    def __init__(self, real: Any, **methods: Callable[..., Any]) -> None:
        vars(self).update(methods, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _with_note(plan: Any, note: Any) -> Any:
    """A copy, because the planner may have cached the plan."""
    plan = copy.copy(plan)
    vars(plan)[_NOTE] = note
    return plan
