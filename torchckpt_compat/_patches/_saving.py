"""The wrappers that the patches on a DCP save share."""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any

import torch

from .._dcp import collector
from .._engine import scopes, state
from .._engine.attach import is_acting
from .._engine.patch import Releases, release_of, runs_while_attached
from .._engine.report import acted
from .._text import count, show
from .._tree import per_rank
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced


class Handover:
    """Takes a planner's place on the way from `async_save` to the thread or process that saves."""

    def __init__(self, planner: Any, skeleton: Any, earlier: list[Any]) -> None:
        self.planner, self.skeleton, self.earlier = planner, skeleton, earlier
        self.settings = {name: name in state.acting() for name in state.defaults}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Runs in torch's saving process, which imports the package just to unpickle this.

        That import installed the default patches. They come off again, so that each save there
        has exactly the patches that its caller had.
        """
        vars(self).update(fields)
        scopes.uninstall()
        if not state.wanted().issuperset(name for name, on in self.settings.items() if on):
            scopes.keep_attached(self.settings).open()


@runs_while_attached
def _save(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import background, known, snapshot

    handover = argument(args, kwargs, 5, "planner")
    if not isinstance(handover, Handover):
        folder = known.folder_of(argument(args, kwargs, 1, "storage_writer"))
        if folder is not None and is_acting("safe_overwrite"):
            # Else an older `async_save` could commit after this save, and undo it.
            background.wait_for(background.running([folder.resolved()]))
        if per_rank.is_in_use:
            group = argument(args, kwargs, 2, "process_group"), argument(args, kwargs, 4, "no_dist")
            args, kwargs = _with_rank_keys(args, kwargs, *group)
        with scopes.freeze_for_thread():
            return _guarded(wrapped, args, kwargs)
    args, kwargs = replaced(args, kwargs, 5, "planner", handover.planner)
    if handover.skeleton is not None:
        whole = snapshot.restored(handover.skeleton, argument(args, kwargs, 0, "state_dict"))
        args, kwargs = replaced(args, kwargs, 0, "state_dict", whole)
    background.wait_for(handover.earlier)
    with scopes.freeze_for_thread(**handover.settings):
        return _guarded(wrapped, args, kwargs)


def _guarded(wrapped: Wrapped, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp.instance_hooks import overrides

    with contextlib.ExitStack() as stack:
        if is_acting("large_pickles"):  # Torch may write in further threads, which need it too.
            stack.enter_context(scopes.pin_for_all_threads("large_pickles"))
        writer = argument(args, kwargs, 1, "storage_writer")
        if is_acting("direct_write") and not overrides(writer, "write_data"):
            stack.enter_context(collector.paused())  # Our wrapper on `write_data` ends it.
        is_atomic, is_recorded = is_acting("safe_overwrite"), is_acting("recorded_save")
        if not (is_atomic or is_recorded):
            return wrapped(*args, **kwargs)
        return _with_safety(wrapped, args, kwargs, is_atomic=is_atomic, is_recorded=is_recorded)


def _with_safety(wrapped: Wrapped, args: Args, kwargs: Kwargs, **options: bool) -> Any:
    from .._dcp import known
    from .._dcp.group import Group
    from .._dcp.guarded_save import GuardedSave
    from .._storage.commit import retire_metadata

    writer = argument(args, kwargs, 1, "storage_writer")
    folder = known.folder_of(writer)
    if folder is None or not known.writes_torch_items(writer) or known.names_its_metadata(writer):
        return wrapped(*args, **kwargs)
    if not argument(args, kwargs, 6, "use_collectives", True):
        metadata = wrapped(*args, **kwargs)
        # A writer with an older signature is not told its rank, and writes `.metadata` itself.
        has_own = getattr(writer, "rank", None) is not None and not writer.use_collectives
        if options["is_atomic"] and has_own:
            retire_metadata(known.folder_of(writer) or folder)
        return metadata

    def stock(own_writer: Any, own_planner: Any) -> Any:
        new_args, new_kwargs = replaced(args, kwargs, 1, "storage_writer", own_writer)
        new_args, new_kwargs = replaced(new_args, new_kwargs, 5, "planner", own_planner)
        return wrapped(*new_args, **new_kwargs)

    planner = argument(args, kwargs, 5, "planner") or sys.modules[DCP].DefaultSavePlanner()
    group = Group(argument(args, kwargs, 2, "process_group"), argument(args, kwargs, 4, "no_dist"))
    save = GuardedSave(argument(args, kwargs, 0, "state_dict"), writer, planner, folder, **options)
    metadata = save.run(
        stock, compare_ranks=group.size > 1 and not hasattr(planner, "has_compared_ranks")
    )
    if save.has_replaced:
        acted("safe_overwrite", f"replaced {show(folder.path)} in one step")
    if save.has_recorded:
        acted("recorded_save", f"recorded the structure and checksums of {show(folder.path)}")
    return metadata


def _finish(wrapped: Wrapped, writer: Any, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp.guarded_save import GuardedSave

    save = GuardedSave.finishing(writer)
    if save is None:  # As when Megatron drives the writer itself.
        return wrapped(*args, **kwargs)
    with collector.paused(is_acting("direct_write")):
        return save.publish(
            argument(args, kwargs, 0, "metadata"), argument(args, kwargs, 1, "results")
        )


def _async_save(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    from .._dcp import background

    # Two saves would race for the saving process's pipe, and a caching stager has one buffer.
    is_process = getattr(kwargs.get("async_checkpointer_type"), "name", "") == "PROCESS"
    is_ordered = is_acting("async_snapshot") or is_acting("safe_overwrite")
    stager = kwargs.get("async_stager") or kwargs.get("storage_writer")
    reuses_memory = kwargs.get("async_stager") is not None or getattr(
        stager, "cache_staged_state_dict", False
    )
    shared = [_destination(kwargs), kwargs.get("process_group") or "the default group"]
    shared += ["the saving process"] * is_process + [stager] * bool(reuses_memory)
    earlier = background.running(shared) if is_ordered else []
    if is_process or reuses_memory:
        background.wait_for(earlier)
    skeleton = None
    args, kwargs = _with_states(args, kwargs)  # This may be what first calls `per_rank`.
    if per_rank.is_in_use:
        group = kwargs.get("process_group"), kwargs.get("no_dist")
        args, kwargs = _with_rank_keys(args, kwargs, *group)
    if is_acting("async_snapshot"):
        skeleton, args, kwargs = _take_snapshot(args, kwargs, stager, reuses_memory)
    handover = Handover(kwargs.get("planner"), skeleton, earlier)
    # The caller's `patched()` block may end before the save begins.
    attached = scopes.keep_attached(handover.settings).open()
    try:
        result = wrapped(*args, **{**kwargs, "planner": handover})
    except BaseException:
        attached.close()
        raise
    future: Any = getattr(result, "upload_completion", result)
    background.add(future, shared)
    future.add_done_callback(lambda _: attached.close())
    return result


def _with_states(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Asks the top-level objects for their state, as torch would a moment later."""
    stateful = sys.modules[f"{DCP}.stateful"].Stateful
    given = argument(args, kwargs, 0, "state_dict").items()
    whole = {key: own.state_dict() if isinstance(own, stateful) else own for key, own in given}
    return replaced(args, kwargs, 0, "state_dict", whole)


def _with_rank_keys(args: Args, kwargs: Kwargs, *group: Any) -> tuple[Args, Kwargs]:
    from .._dcp.group import Group
    from .._dcp.rank_keys import with_rank_keys

    given, planner = argument(args, kwargs, 0, "state_dict"), argument(args, kwargs, 5, "planner")
    whole = with_rank_keys(given, Group(*group))
    if whole is not given and not getattr(planner, "flatten_state_dict", True):
        raise ValueError("per_rank() needs a planner with flatten_state_dict=True.")
    return replaced(args, kwargs, 0, "state_dict", whole)


def _destination(kwargs: Kwargs) -> str | None:
    from .._dcp import known
    from .._storage.paths import locate

    with contextlib.suppress(TypeError, ValueError):
        name, writer = kwargs.get("checkpoint_id"), kwargs.get("storage_writer")
        folder = locate(name) if name else known.folder_of(writer)
        return folder.resolved() if folder else None
    return None


def _take_snapshot(
    args: Args, kwargs: Kwargs, stager: Any, reuses_memory: bool
) -> tuple[Any, Args, Kwargs]:
    """Returns the state without its tensors, and the call that has torch stage only those."""
    from .._dcp import background
    from .._dcp.instance_hooks import overrides
    from .._dcp.snapshot import Snapshot

    if kwargs.get("process_group") is None and not kwargs.get("no_dist"):
        kwargs = {**kwargs, "process_group": background.own_group()}
    if hasattr(stager, "stage") and overrides(stager, "stage"):
        return None, args, kwargs
    try:
        taken = Snapshot(
            argument(args, kwargs, 0, "state_dict"),
            copy_cpu_tensors=release_of(torch.__version__) in Releases(before=(2, 8)),
            copy_gpu_tensors=is_acting("cuda_transfer") and not reuses_memory,
        )
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
        return None, args, kwargs  # Torch's stager may cope.
    acted("async_snapshot", "took a snapshot of the state, with its structure")
    if taken.gpu_tensors:
        acted("cuda_transfer", f"staged {count(taken.gpu_tensors, 'tensor')} through pinned memory")
    return taken.skeleton, *replaced(args, kwargs, 0, "state_dict", taken.tensors)


def _save_on_2_1(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """From 2.2, this function only passes the call on to `_save_state_dict`."""
    if hasattr(sys.modules[f"{DCP}.state_dict_saver"], "_save_state_dict"):
        return wrapped(*args, **kwargs)
    return _save(wrapped, instance, args, kwargs)


AROUND_SAVE = {
    f"{DCP}:save_state_dict": _save_on_2_1,
    f"{DCP}.state_dict_saver:save_state_dict": _save_on_2_1,
    f"{DCP}.state_dict_saver:_save_state_dict": _save,
    f"{DCP}:async_save": _async_save,
    f"{DCP}.state_dict_saver:async_save": _async_save,
}
# Where each release keeps its writer's methods.
WRITERS = (
    f"{DCP}.filesystem:_FileSystemWriter",
    f"{DCP}.filesystem:FileSystemWriter",
    f"{DCP}._fsspec_filesystem:FsspecWriter",
)
GUARDED_SAVE = AROUND_SAVE | {f"{writer}.finish": _finish for writer in WRITERS}
