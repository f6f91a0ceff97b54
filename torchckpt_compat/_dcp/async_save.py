"""Takes a save from `async_save` to the thread or process that runs it, in the right order."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._engine import scopes, state
from .._engine.attach import is_acting
from .._engine.call import Call
from .._storage.base import Storage
from .._storage.local import LocalStorage
from .._storage.paths import locate
from .._torch import dcp
from .._tree import marks
from . import recognise
from .ranks import Group, PrivateGroup, with_rank_keys
from .save import SaveCall

if TYPE_CHECKING:
    from torch.distributed.checkpoint import Metadata, StorageWriter

_THE_SAVING_PROCESS = object()
# This process's unfinished saves, each with what it uses: a folder, a group, a writer, a stager.
_unfinished: dict[concurrent.futures.Future[Any], list[object]] = {}


class AsyncSaveCall(Call):
    """The part of `async_save` that runs in the caller's thread. It makes no collective."""

    def __init__(self, state_dict: Any, options: dict[str, Any]) -> None:
        """`options` are the keyword arguments of torch's function."""
        super().__init__("dcp.async_save")
        self._state, self._options = state_dict, dict(options)
        self.private_group: PrivateGroup | None = None

    def start(self, torchs_async_save: Callable[..., Any]) -> Any:
        return self.run(lambda: self._start(torchs_async_save))

    def _start(self, torchs_async_save: Callable[..., Any]) -> Any:
        """Waits for the saves that must come first, and has torch stage the state and start."""
        options, writer = self._options, self._options.get("storage_writer")
        group = Group(options.get("process_group"), bool(options.get("no_dist")))
        is_process = getattr(options.get("async_checkpointer_type"), "name", "") == "PROCESS"
        uses_default_group = group.process_group is None and not group.is_alone
        if uses_default_group and is_acting("async_snapshot"):
            self.private_group = PrivateGroup.of_job()
        task = Task(options.get("planner"), None if is_process else self.private_group)

        # A stager may have one buffer, and the saving process has one pipe. The caller has to wait
        # for those. For everything else, the saving thread does.
        stager = options.get("async_stager")
        exclusive = [writer if getattr(writer, "cache_staged_state_dict", False) else None, stager]
        used = [*exclusive, writer, _place_of(options.get("checkpoint_id"), writer)]
        used += [None if group.size == 1 else group.process_group or "the default group"]
        used += [_THE_SAVING_PROCESS] * is_process
        if is_acting("async_snapshot") or is_acting("safe_overwrite"):
            wait_for(used if is_process else exclusive)
            task.earlier = [] if is_process else _saves_using(used)
            self._pin_destination(task)

        whole = dcp.with_states(self._state)  # This may be what first calls `per_rank`.
        marked = with_rank_keys(whole, task.planner, group) if marks.is_in_use else whole
        task.has_rank_keys = marked is not whole
        if stager is None and writer is None and is_acting("cuda_transfer"):
            options |= dcp.blocking_stager_option()
        # The caller's `patched()` block may end before the save begins.
        attached = scopes.keep_attached(task.patches).open()
        try:
            result = torchs_async_save(marked, **{**options, "planner": task})
        except BaseException:
            attached.close()
            raise
        future = getattr(result, "upload_completion", result)
        _unfinished[future] = [resource for resource in used if resource is not None]
        future.add_done_callback(lambda done: _unfinished.pop(done, None))
        future.add_done_callback(lambda _: attached.close())
        return result

    def _pin_destination(self, task: Task) -> None:
        """The save goes where the call named, whatever happens to the writer or the directory."""
        options, writer = self._options, self._options.get("storage_writer")
        name, folder = options.get("checkpoint_id"), recognise.folder_of(writer)
        if writer is not None and recognise.overrides(writer, "reset") and name:
            folder = None  # Only the writer knows what the name means.
        if name and (writer is None or folder is not None):
            name = options["checkpoint_id"] = _anchored(name)
        if name and writer is not None and _saves_using([writer]):
            # Torch would point the writer there at once, while an earlier save still needs it.
            task.checkpoint_id = options.pop("checkpoint_id")
        elif writer is not None and folder is not None:
            task.checkpoint_id, task.path = name, None if name else _anchored(writer.path)


class Task:
    """What the saving thread or process needs to know.

    It travels as the `planner` argument, which torch passes on without looking at it.
    """

    def __init__(self, planner: object, group: PrivateGroup | None) -> None:
        self.planner, self.group = planner, group
        self.patches = {name: name in state.acting() for name in state.defaults}
        self.earlier: list[concurrent.futures.Future[Any]] = []  # The saves to wait for.
        self.checkpoint_id: Any = None  # What to point the writer at, when its turn has come.
        self.path: Any = None  # The same, if the call named no `checkpoint_id`.
        self.has_rank_keys = False

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Runs in torch's saving process, which imports the package just to unpickle this.

        That import installed the default patches. They come off again, so that each save there
        has exactly the patches that its caller had.
        """
        vars(self).update(fields)
        scopes.uninstall()
        if not state.wanted().issuperset(name for name, on in self.patches.items() if on):
            scopes.keep_attached(self.patches).open()

    def save(self, torchs_save: Callable[..., Metadata], arguments: dict[str, Any]) -> Metadata:
        """In the saving thread or process, runs the save once its turn has come."""
        concurrent.futures.wait(self.earlier)
        self.earlier.clear()
        writer = arguments["storage_writer"]
        if self.checkpoint_id:
            writer.reset(self.checkpoint_id)
        given_path = getattr(writer, "path", None)
        try:
            if self.path is not None:
                writer.path = self.path
            call = SaveCall({**arguments, "planner": self.planner}, self.group, **self.patches)
            call.name, call.is_staged = "dcp.async_save", True
            call.has_rank_keys = self.has_rank_keys
            return call.save(torchs_save)
        finally:
            if self.path is not None and writer.path == self.path:
                writer.path = given_path


def wait_for(resources: Iterable[object]) -> None:
    """Waits for the unfinished saves that use any of these. Their errors are for their callers."""
    concurrent.futures.wait(_saves_using(resources))


def wait_for_saves_to(place: Storage | None) -> None:
    """Else a load could overtake this process's own `async_save`, and get the step before."""
    if _unfinished and place is not None and not SaveCall.is_running_here():
        wait_for([place.resolved()])


def wait_for_saves_with(writer: StorageWriter) -> None:
    """Else an older `async_save` could commit after the writer's next save, and undo it."""
    if _unfinished:
        path = getattr(writer, "path", None)
        wait_for([writer, _place_of(None, writer)])
        if getattr(writer, "path", None) != path:  # Those saves have pointed it elsewhere.
            writer.path = path


def _saves_using(resources: Iterable[object]) -> list[concurrent.futures.Future[Any]]:
    wanted = [resource for resource in resources if resource is not None]
    return [future for future, used in list(_unfinished.items()) if any(r in used for r in wanted)]


def _place_of(checkpoint_id: object, writer: StorageWriter | None) -> str | None:
    """A spelling of the destination that is the same however it was typed."""
    with contextlib.suppress(TypeError, ValueError):
        folder = locate(checkpoint_id) if checkpoint_id else recognise.folder_of(writer)
        return folder.resolved() if folder else None
    return None


def _anchored(path: Any) -> Any:
    """A local path from the root, as a string or a path object like the one given."""
    text = os.fspath(path)
    if not isinstance(text, str) or "://" in text or "::" in text or text.startswith("~"):
        return path
    absolute = LocalStorage(text).anchored().path
    return absolute if isinstance(path, str) else Path(absolute)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)
