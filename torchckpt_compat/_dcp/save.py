"""One DCP save from top to bottom: torch's own, with a commit around it and a record in it.

Torch's save calls the planner and the writer in a fixed order, and the methods of `SaveCall`
stand in that order. What the ranks have to tell each other travels with the plans, results and
metadata that torch exchanges anyway.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import io
import pickle
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._engine.attach import is_acting
from .._engine.call import Call, acted, pause_collector, resume_collector, stepped_aside
from .._errors import CheckpointError, plain_os_errors, warn
from .._formats import rank_values, record
from .._formats.items import Shards
from .._storage.base import METADATA, Storage
from .._storage.connector import ConnectorStorage
from .._storage.local import LocalStorage
from .._text import listing, show
from .._torch import dcp
from .._transfer import staging
from .._tree import marks
from . import late_checksums, rank_summary, recognise
from .commit import Commit, OldMetadataRemover
from .ranks import Group, share_on_old_torch, with_rank_keys
from .recognise import Intercepted
from .write import CHECKSUM, write_plan

if TYPE_CHECKING:
    from torch.distributed.checkpoint import FileSystemWriter, Metadata, SavePlan, SavePlanner
    from torch.distributed.checkpoint.planner import WriteItem
    from torch.distributed.checkpoint.storage import WriteResult

PARAMETERS = (
    *("state_dict", "storage_writer", "process_group", "coordinator_rank"),
    *("no_dist", "planner", "use_collectives"),
)
_MESSAGE = "_torchckpt_compat_message"  # The attribute that carries it, on whatever is sent.
_USUAL_PREFIX = re.compile(r"__\d+_")


class _WriteInstructions(NamedTuple):
    """What the coordinator tells a rank with its plan."""

    token: str = ""  # For the names of its shards.
    claim_name: str = ""
    old_shard: str = ""  # One whose owner and permissions the new ones take.
    differing: Collection[str] = ()  # The keys whose values differ between ranks.
    to_write: Collection[str] = ()  # Those whose value or shard this rank writes.


class SaveCall(Call):
    """One save on one rank. `arguments` are those of torch's function, by their names."""

    def __init__(
        self, arguments: dict[str, Any], group: Group | None = None, **patches: bool
    ) -> None:
        path = str(getattr(arguments["storage_writer"], "path", ""))
        super().__init__("dcp.save", path, **patches)
        self.keep_on_in_all_threads("large_pickles")
        self.state, self.writer = arguments["state_dict"], arguments["storage_writer"]
        self.planner = arguments.get("planner") or dcp.default_save_planner()
        self.group = group or Group(arguments.get("process_group"), bool(arguments.get("no_dist")))
        self.parts = self.planner, self.writer
        self.has_rank_keys = False  # Whether `per_rank` values were turned into dicts already.
        self.is_staged = False  # Whether the state is a copy, which nothing else writes to.
        self._arguments, self._sync = arguments, getattr(self.writer, "sync_files", True)
        self.is_intercepted = self._is_atomic = self._is_recorded = False
        self._folder: Storage
        self._commit: Commit | None = None  # On the coordinator, or on a node with its own disk.
        self._pickles: rank_summary.Pickles = {}
        self._instructions = _WriteInstructions()
        self._threads: dict[threading.Thread, BaseException | None] = {}  # Those of torch's writer.
        # On the coordinator.
        self._comparison = rank_summary.Comparison([])
        self._checksums: dict[str, dict[int, int]] = defaultdict(dict)
        self._may_publish = self._has_published = False

    def save(self, torchs_save: Callable[..., Metadata]) -> Metadata:
        return self.run(lambda: self._save(torchs_save))

    def _save(self, torchs_save: Callable[..., Metadata]) -> Metadata:
        """Gives torch's save stand-ins for the planner and writer, which call the methods below."""
        given = self.state
        self.state = with_rank_keys(given, self.planner, self.group) if marks.is_in_use else given
        if self.has_rank_keys or self.state is not given:
            share_on_old_torch(self.state, self.group)
        arguments = {**self._arguments, "state_dict": self.state}
        if is_acting("direct_write") and not recognise.overrides(self.writer, "write_data"):
            pause_collector()
        self._is_atomic, self._is_recorded = is_acting("safe_overwrite"), is_acting("recorded_save")
        folder = recognise.folder_to_commit_in(self.writer)
        reason = recognise.why_foreign(self.writer)
        if folder is None or reason:
            self._step_aside(f"of the writer: {reason}")
            return torchs_save(**arguments)
        self._folder = folder.anchored()
        if not arguments.get("use_collectives", True):
            return self._save_without_collectives(lambda: torchs_save(**arguments))
        if not (self._is_atomic or self._is_recorded):
            return torchs_save(**arguments)
        self.is_intercepted = True
        arguments["planner"] = Intercepted(
            self.planner, create_global_plan=self._create_global_plan, finish_plan=self._finish_plan
        )
        arguments["storage_writer"] = Intercepted(
            self.writer,
            prepare_local_plan=self._prepare_local_plan,
            prepare_global_plan=self._prepare_global_plan,
            write_data=self._write_data,
            finish=self._finish,
        )
        try:
            metadata = torchs_save(**arguments)
        except BaseException as error:
            self._after_failure(error)
            raise
        self._after_commit(metadata)
        return metadata

    def _save_without_collectives(self, torchs_save: Callable[[], Metadata]) -> Metadata:
        remover = OldMetadataRemover(self._folder) if self._is_atomic else None
        self._step_aside("of use_collectives=False")
        metadata = torchs_save()
        # A writer with an older signature is not told its rank, and writes `.metadata` itself.
        knows_rank = getattr(self.writer, "rank", None) is not None
        if remover and knows_rank and not self.writer.use_collectives:
            remover.finish()
        return metadata

    def _step_aside(self, because: str) -> None:
        for patch in filter(is_acting, ("safe_overwrite", "recorded_save")):
            stepped_aside(patch, f"{show(self.path)} is left to torch, because {because}")

    # Each rank plans.

    def _prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Adds this rank's summary to its plan."""
        plan = self.writer.prepare_local_plan(plan)
        if str(self.writer.path) != self.path:  # Its set-up has chosen another folder.
            self.path = str(self.writer.path)
            self._folder = (recognise.folder_to_commit_in(self.writer) or self._folder).anchored()
        if not self._is_recorded:
            return plan
        if self.group.size > 1 and not self.is_staged:
            staging.finish_queued_work()
        size = self.group.size
        summary = rank_summary.summarise(self.state, self.planner, plan, self._pickles, size)
        return _with_message(plan, summary)

    # The coordinator compares the plans, and opens the commit.

    def _create_global_plan(self, plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Takes the summaries off the plans, and finds the values that differ between ranks."""
        comparison = rank_summary.Comparison([vars(plan).pop(_MESSAGE, None) for plan in plans])
        self._comparison = comparison
        if not dcp.caches_plans(self.planner):
            may_join_shards = recognise.overrides(self.planner, "create_global_plan")
            plans = comparison.without_clashes(plans, may_join_shards)
        plans, metadata = self.planner.create_global_plan(plans)
        comparison.forget_dropped_and_joined(metadata)
        return plans, metadata

    def _prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Opens the commit, and adds each rank's instructions to its plan."""
        plans, comparison = self.writer.prepare_global_plan(plans), self._comparison
        prefixes: list[Any] = [getattr(plan.storage_data, "prefix", None) for plan in plans]
        self._may_publish = all(type(prefix) is str for prefix in prefixes)
        if comparison.holders and not self._may_publish:
            warn(
                f"Ranks hold different values under {listing(list(comparison.holders))}, and this "
                "writer's format has room for only one rank's."
            )
            comparison.keep_one_value()
        instructions = [_WriteInstructions()] * len(plans)
        if not (self._may_publish and all(map(_USUAL_PREFIX.fullmatch, prefixes))):
            self._step_aside("the writer names its shards in a way of its own")
        elif self._is_atomic:
            instructions = self._begin_commit(plans, prefixes)
        differing, to_write = list(comparison.holders), comparison.keys_to_write()
        messages = (
            tuple(given._replace(differing=differing, to_write=to_write[rank]))
            for rank, given in enumerate(instructions)
        )
        return list(map(_with_message, plans, messages))

    def _begin_commit(self, plans: list[SavePlan], prefixes: list[str]) -> list[_WriteInstructions]:
        writer, commit = self.writer, Commit(self._folder, self._sync)
        self._commit = commit
        counts = {prefix: dcp.shard_count(writer, plan) for prefix, plan in zip(prefixes, plans)}
        has_own_layout = all(recognise.overrides(writer, step) for step in ("write_data", "finish"))
        commit.begin(counts, has_own_layout)
        old = {name[: name.index("_", 2) + 1]: name for name in commit.replaced}
        any_shard, claim_name = next(iter(commit.replaced), ""), commit.claim.file.name
        return [
            _WriteInstructions(commit.token, claim_name, old.get(p, any_shard)) for p in prefixes
        ]

    # Each rank writes its shards.

    def _finish_plan(self, plan: SavePlan) -> SavePlan:
        """Keeps the instructions apart, because a caching planner reuses an old plan."""
        instructions = self._instructions = _WriteInstructions(*vars(plan).pop(_MESSAGE, ()))
        plan, differing = self.planner.finish_plan(plan), set(instructions.differing)
        if self._pickles and recognise.overrides(self.planner, "finish_plan"):
            self._pickles = {}  # It may have changed the values.
        if not differing:
            return plan
        values = self.planner.state_dict
        items = [item for item in plan.items if item.index.fqn not in differing]
        items += [rank_summary.write_item(key, values[key]) for key in instructions.to_write]
        return dataclasses.replace(plan, items=items)

    def _write_data(self, plan: SavePlan, _: object) -> torch.futures.Future:
        """Has the writer write this rank's shards, and returns once they are all complete."""
        try:
            if self._instructions.token:
                plan = self._with_token(plan)
            keys = self._pickles.keys() & {item.index.fqn for item in plan.items}
            self._pickles = {key: self._pickles[key] for key in keys}
            # Asked to sync an upload, torch fails or syncs the whole machine.
            is_upload = self._is_atomic and not isinstance(self._folder, LocalStorage)
            options = {"sync_files": False} if is_upload else {}
            with plain_os_errors(), recognise.swapped(self.writer, **options):
                future = self.writer.write_data(plan, self.planner)
                future.wait()
                for error in filter(None, self._threads.values()):
                    raise error  # Before 2.16, torch loses it, and commits without that shard.
            self._complete_shards(future.value())
            self.size = sum(result.size_in_bytes for result in future.value())
            return future
        except BaseException as error:
            for thread in list(self._threads):  # Torch leaves them writing.
                thread.join()
            vars(error)[_MESSAGE] = "not published"
            raise

    def _with_token(self, plan: SavePlan) -> SavePlan:
        if self._commit is None and (self._folder / self._instructions.claim_name).kind is None:
            self._commit = Commit(self._folder, self._sync, self._instructions.token)
            self._commit.begin_on_own_disk()
        prefix = copy.copy(plan.storage_data)
        vars(prefix)["prefix"] += f"{self._instructions.token}_"
        return dataclasses.replace(plan, storage_data=prefix)

    def planner_with_pickles(self) -> SavePlanner:
        """The planner, but a value that was pickled for its digest is not read a second time."""

        def resolve_data(item: WriteItem) -> torch.Tensor | io.BytesIO:
            if isinstance(pickled := self._pickles.pop(item.index.fqn, None), Exception):
                raise pickled
            return pickled or self.planner.resolve_data(item)

        if self._pickles:
            self.parts += (Intercepted(self.planner, resolve_data=resolve_data),)
        return self.parts[-1] if self._pickles else self.planner

    def run_writer_thread(self, write: Callable[[], None]) -> None:
        """Runs in each further thread that torch's writer starts, and keeps its error."""
        if threading.get_ident() == self._thread:
            return write()
        self._threads[threading.current_thread()] = None
        try:
            with self.scope_for_worker():
                write()
        except BaseException as error:
            self._threads[threading.current_thread()] = error

    def _complete_shards(self, results: list[WriteResult]) -> None:
        """Gives the shards the old ones' permissions. Syncs and checksums those torch wrote."""
        results = [result for result in results if dcp.is_place(result.storage_data)]
        # Torch writes over the old shards, which keeps their permissions.
        if self._instructions.token and self._instructions.old_shard:
            for name in {result.storage_data.relative_path for result in results}:
                (self._folder / self._instructions.old_shard).pass_access_on(self._folder / name)
        by_torch = {result.index: result for result in results if CHECKSUM not in vars(result)}
        places = {index: result.storage_data for index, result in by_torch.items()}
        if self._is_atomic and self._sync:  # Before 2.16, torch syncs before its last flush.
            for name in {place.relative_path for place in places.values()}:
                with contextlib.suppress(FileNotFoundError):  # A subclass may have moved it.
                    (self._folder / name).sync()
        # The connector would download every shard again.
        if not (places and self._is_recorded) or isinstance(self._folder, ConnectorStorage):
            return
        # A place that cannot be read back still takes a save. Its items then have no checksum.
        with contextlib.closing(Shards(self._folder, places, {})) as shards:
            for index, place in shards.in_file_order(places):
                with contextlib.suppress(CheckpointError, OSError):
                    vars(by_torch[index])[CHECKSUM] = shards.read_item(index, place).checksum()

    # The coordinator commits.

    def _finish(self, metadata: Metadata, results: dcp.Results) -> None:
        """Completes the metadata. The writer's `finish` then leads to `publish`."""
        commit = self._commit
        for result in (result for rank_results in results for result in rank_results):
            if dcp.is_place(place := result.storage_data):
                checksums = self._checksums[place.relative_path]
                if CHECKSUM in vars(result):
                    checksums[place.offset] = vars(result)[CHECKSUM]
        if commit and not recognise.overrides(self.writer, "write_data"):
            self._checksums |= {name: {} for name in commit.new_names - self._checksums.keys()}
        may_commit_itself = recognise.overrides(self.writer, "finish") or not self.can_publish()
        before = (self._folder / METADATA).status() if commit and may_commit_itself else None
        for attribute in (record.ATTRIBUTE, rank_values.ATTRIBUTE):
            vars(metadata).pop(attribute, None)  # With plan caching, it is the last save's.
        if self._is_recorded and self._may_publish:
            self._comparison.correct_dtypes(metadata)
            results = self._comparison.add_record(metadata, results)
        try:
            self.writer.finish(metadata=metadata, results=results)
        except BaseException as error:
            if commit and not commit.may_be_published:
                vars(error)[_MESSAGE] = "not published"
            raise
        if commit and not self._has_published:  # A subclass's own `finish` took torch's place.
            commit.may_be_published = True
            if (self._folder / METADATA).status() == before:
                commit.replaced = {}
            commit.finish([*self._checksums, *commit.named_now()])
            self._step_aside("the writer commits in a way of its own")
        if commit and commit.token and self.group.size > 1:
            vars(metadata)[_MESSAGE] = commit.replaced

    def can_publish(self) -> bool:
        """Whether `publish` can take the place of the `finish` of torch's own writer."""
        return self._may_publish and str(self.writer.path) == self.path

    def publish(self, metadata: Metadata, results: dcp.Results) -> None:
        """Replaces `.metadata`, with the record and the checksums in it. That is the commit."""
        if is_acting("direct_write"):
            pause_collector()
        dcp.complete_metadata(self.writer, metadata, results)
        data, where = pickle.dumps(metadata, 4), show(self.path)
        shards = {name: self._checksums.get(name, {}) for name in dcp.shard_names(metadata)}
        data = record.sealed(data, self._checksums | shards) if self._is_recorded else data
        resume_collector()
        if self._commit is None or self._has_published:
            (self._folder / METADATA).publish(data, f"{METADATA}.tmp", self._sync)
        else:
            not_atomic_because = self._commit.publish(data)
            self._commit.finish([*self._checksums, *shards])
            if not_atomic_because and self._commit.token:
                stepped_aside("safe_overwrite", f"{where}: {not_atomic_because}")
            elif self._commit.token:
                acted("safe_overwrite", f"replaced {where} in one step")
        self._has_published = True
        if self._is_recorded:
            acted("recorded_save", f"recorded the structure and checksums of {where}")

    # Every rank has heard the outcome.

    def _after_commit(self, metadata: Metadata) -> None:
        replaced = getattr(metadata, "__dict__", {}).pop(_MESSAGE, None)
        if self._commit is not None and not self._may_publish:  # This node has its own disk.
            self._commit.replaced = replaced or {}
            self._commit.finish(dcp.shard_names(metadata))

    def _after_failure(self, error: BaseException) -> None:
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()]
        is_unpublished = any([vars(cause).pop(_MESSAGE, None) for cause in causes])  # noqa: C419
        if self._commit is not None:
            self._commit.may_be_published &= not is_unpublished
            self._commit.abandon(have_all_stopped=bool(causes) or self.group.size == 1)


def write_data(
    writer: FileSystemWriter, plan: SavePlan, planner: SavePlanner, torchs_write: Callable[..., Any]
) -> torch.futures.Future:
    """Takes the place of the `write_data` of torch's own writer, which Megatron calls by itself."""
    resume_collector()
    call = SaveCall.using(planner)
    is_live = not (call and call.is_staged)
    # With `per_thread_copy_ahead=0`, torch's own writer does not wait for the GPU either.
    if is_live and getattr(writer, "per_thread_copy_ahead", True):
        staging.finish_queued_work()
    values = call.planner_with_pickles() if call else planner
    return write_plan(writer, plan, planner, values, torchs_write)


def finish(
    writer: FileSystemWriter,
    metadata: Metadata,
    results: dcp.Results,
    torchs_finish: Callable[[], None],
) -> None:
    """Takes the place of the `finish` of torch's own writer."""
    call = SaveCall.current()
    if call is not None and call.writer is writer and call.can_publish():
        return call.publish(metadata, results)
    if call is None and is_acting("recorded_save"):
        return late_checksums.finish(writer, results, torchs_finish)
    return torchs_finish()


def _with_message(plan: SavePlan, message: object) -> SavePlan:
    """A copy, because the planner may have cached the plan."""
    plan = copy.copy(plan)
    vars(plan)[_MESSAGE] = message
    return plan
