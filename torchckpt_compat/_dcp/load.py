"""One DCP load from top to bottom: torch's own, with checks around its reads.

Torch reads `.metadata` (`read_metadata` below), has the planner make a plan (`planned_load.py`),
and has the reader carry it out (`read_plan` below). Trainers also call a reader by themselves, so
those two functions work without a `LoadCall`.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._engine.attach import is_acting
from .._engine.call import Call, acted, is_logging, pause_collector
from .._errors import CheckpointError
from .._formats import rank_values
from .._formats.metadata import MetadataReader, check_fields
from .._formats.record import Checksums, checksums_in
from .._storage import steps
from .._storage.base import METADATA
from .._text import cause, show_path
from .._torch import dcp
from .._transfer.checksum import crc32
from .._tree.marks import Rank
from .._tree.tree import DCP, Node, Tree
from . import recognise
from .async_save import wait_for_saves_to
from .ranks import Group
from .read import read_items

if TYPE_CHECKING:
    from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner, Metadata

PARAMETERS = (
    *("state_dict", "storage_reader", "process_group"),
    *("coordinator_rank", "no_dist", "planner"),
)
_OPENED = "_torchckpt_compat_metadata"  # The attribute of a reader that holds an `_Opened`.


class LoadCall(Call):
    """One load on one rank. `arguments` are those of torch's function, by their names."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__("dcp.load")
        self._arguments, self.reader = arguments, arguments["storage_reader"]
        self.group = Group(arguments.get("process_group"), bool(arguments.get("no_dist")))
        self.parts, self.path = (self.reader,), str(getattr(self.reader, "path", ""))
        self._differing = rank_values.Differing(self.group.size, {})
        self._refusal: CheckpointError | None = None

    def load(self, torchs_load: Callable[..., None]) -> None:
        self.run(lambda: self._load(torchs_load))

    def _load(self, torchs_load: Callable[..., None]) -> None:
        """Gives torch's load a stand-in for the reader, which shows this rank's own values."""
        wait_for_saves_to(recognise.folder_of(self.reader))
        if is_acting("direct_read") and not recognise.overrides(self.reader, "read_data"):
            pause_collector()
        arguments = dict(self._arguments)
        if is_acting("saved_structure"):
            read = self.reader.read_metadata  # Torch looks at its signature.
            arguments["storage_reader"] = recognise.Intercepted(
                self.reader,
                read_metadata=functools.wraps(read)(lambda *a, **k: self._own_view(read(*a, **k))),
                prepare_local_plan=self._prepare_local_plan,
                prepare_global_plan=self._prepare_global_plan,
            )
        try:
            torchs_load(**arguments)
        except dcp.checkpoint_exception() as error:
            if is_acting("newer_metadata"):
                self._name_the_cause([failure for failure, _ in error.failures.values()])
            raise

    def _own_view(self, metadata: Metadata) -> Metadata:
        """The metadata with this rank's own values under their keys."""

        def template() -> dict[str, Node]:
            return Tree(self._arguments["state_dict"], DCP, ambiguous=()).leaves

        self._differing = rank_values.differing_in(metadata)
        if dcp.consolidated_keys(self._arguments.get("planner")) is not None:
            return metadata
        try:
            return rank_values.view_for(metadata, self._rank(), template)
        except CheckpointError as refusal:  # Torch would swallow it here.
            self._refusal = refusal
            return metadata

    def _prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if self._refusal is not None:
            raise self._refusal
        return self.reader.prepare_local_plan(plan)

    def _rank(self) -> Rank:
        """With `no_dist`, a rank of a job of the saved size still gets its own values."""
        in_job = Group().as_rank()
        is_same_job = self.group.is_alone and in_job.world_size == self._differing.world_size
        return in_job if is_same_job else self.group.as_rank()

    def _prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """On the coordinator, refuses what has no right value on this number of ranks."""
        planner, (size, kinds) = self._arguments.get("planner"), self._differing
        keys = (item.storage_index.fqn for plan in plans for item in plan.items if kinds)
        if dcp.consolidated_keys(planner) is not None:  # Such a tool sees an ordinary checkpoint.
            weights = [key for key in keys if kinds.get(key) == rank_values.WEIGHTS]
            self._differing.refuse_or_warn(weights, allow_rank_0=True)
        elif size != self._rank().world_size:
            self._differing.refuse_or_warn(keys, getattr(planner, "allow_partial_load", False))
        return self.reader.prepare_global_plan(plans)

    def _name_the_cause(self, failures: list[BaseException]) -> None:
        """Some releases swallow the reader's error, and say only `metadata is None`."""
        vague = [f for f in failures if type(f) is AssertionError]
        if vague := [f for f in vague if str(f) in ("", "metadata is None")]:
            try:
                self.reader.read_metadata()
            except Exception as real:
                for failure in vague:
                    failure.args = (f"metadata is None; reading it failed with {cause(real)}",)


class _Opened(NamedTuple):
    """What `.metadata` was when a reader read it."""

    path: str
    version: object
    digest: int
    checksums: Checksums

    @classmethod
    def by(cls, reader: FileSystemReader) -> _Opened | None:
        fields = vars(reader).get(_OPENED)  # A plain tuple, because readers get pickled.
        return cls(*fields) if fields and fields[0] == str(reader.path) else None


def read_metadata(
    reader: FileSystemReader, rank: int | None, torchs_read: Callable[[], Metadata]
) -> Metadata:
    """Takes the place of the reader's method. With `rank`, torch wants that rank's own metadata."""
    if is_acting("checked_load"):
        _check_metadata(reader, rank)
    if not is_acting("newer_metadata"):
        return torchs_read()
    name = METADATA if rank is None else f"__{rank}{METADATA}"
    where = os.path.join(str(reader.path), name)
    try:
        metadata = torchs_read()
    except OSError:
        raise
    except Exception:
        with dcp.open_in_folder(reader, name) as file:
            tolerant = MetadataReader(file.read(), where, trusted=True)
        metadata = tolerant.read()
        if not tolerant.tolerated:
            raise
        if hasattr(reader, "load_id"):  # As torch's reader does from 2.4.
            blank = sys.modules["torch.distributed.checkpoint.metadata"].StorageMeta
            metadata.storage_meta = metadata.storage_meta or blank()
            metadata.storage_meta.load_id = reader.load_id
        acted("newer_metadata", f"read metadata with {', '.join(tolerant.tolerated)}")
    else:
        check_fields(metadata, where)
    return metadata


def _check_metadata(reader: FileSystemReader, rank: int | None) -> None:
    """Refuses a damaged `.metadata`, and keeps its checksums for `read_plan`.

    It does so also for a rank's own metadata, to which torch turns after any error, and which may
    be an older save's.
    """
    vars(reader).pop(_OPENED, None)
    folder, has_cache = recognise.folder_of(reader), recognise.cache_of(reader) is not None
    try:
        data, version = (folder / METADATA).read_all() if folder else (b"", None)
    except OSError as error:
        if error.errno in (errno.EIO, errno.EBUSY):  # Torch's read may succeed, and go unchecked.
            raise
        if isinstance(error, FileNotFoundError) and has_cache:
            recognise.bypass_cache(reader)
        return  # Torch's own read fails next, with the error that callers expect.
    checksums = checksums_in(data, f"{reader.path}/{METADATA}")
    if data and has_cache and not _cache_is_current(reader, data, checksums):
        recognise.bypass_cache(reader)
    if data and rank is None:
        vars(reader)[_OPENED] = tuple(_Opened(str(reader.path), version, crc32(data), checksums))


def _cache_is_current(reader: FileSystemReader, metadata: bytes, checksums: Checksums) -> bool:
    """Whether the reader's cache holds the save that this `.metadata` from the store belongs to."""
    path = f"{reader.path}/{METADATA}"
    # With neither of these, two steps can have the very same `.metadata`.
    if b"save_id" not in metadata and not any(checksums.values()):
        return False
    with contextlib.suppress(Exception), recognise.cache_of(reader).open(path, "rb") as cached:
        return cached.read() == metadata
    return False  # A block cache fails in its own ways on a file that has changed.


def read_plan(
    reader: FileSystemReader, plan: LoadPlan, planner: LoadPlanner, torchs_read: Callable[..., Any]
) -> torch.futures.Future:
    """Takes the place of the reader's `read_data`."""
    call, folder, opened = LoadCall.using(reader), recognise.folder_of(reader), _Opened.by(reader)
    if folder is not None and is_acting("safe_overwrite") and not (call and call.group.rank):
        steps.check_load_of_folder(folder)
    checksums = (opened.checksums if opened else {}) if is_acting("checked_load") else None
    if call is not None and is_logging():
        call.size = sum(reader.storage_data[item.storage_index].length for item in plan.items)
    same_save = functools.partial(_require_same_save, reader)
    return read_items(reader, plan, planner, torchs_read, checksums, same_save)


def _require_same_save(reader: FileSystemReader, consequence: str) -> None:
    """Raises if the folder's `.metadata` is no longer the one that the reader has read."""
    opened, folder = _Opened.by(reader), recognise.folder_of(reader)
    if opened is None or folder is None:
        return
    with contextlib.suppress(FileNotFoundError):
        status = (folder / METADATA).status()
        if status is not None and status.version == opened.version:
            return
        if crc32((folder / METADATA).read_all()[0]) == opened.digest:
            return
    raise CheckpointError(
        f"Another save replaced {show_path(folder.path)} during the load. {consequence} "
        "Load it again."
    )
