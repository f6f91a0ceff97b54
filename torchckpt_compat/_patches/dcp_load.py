"""The patches on a DCP load. Most are switches on the one load in `_dcp/load.py`."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator, MutableMapping
from typing import Any

from .._dcp.load import PARAMETERS, LoadCall, read_metadata, read_plan
from .._dcp.planned_load import PlannedLoad, Slot
from .._dcp.ranks import Group
from .._engine.attach import NOT_NEEDED, is_acting, verdict
from .._engine.call import acted
from .._engine.patch import Patch, Releases
from .._formats.manifest import refuse_absurd_paths
from .._formats.metadata import manifest_of
from .._plan.plan import Rules
from .._text import listing
from .._torch.tensors import is_a
from .calls import DCP, Args, Kwargs, Wrapped, argument, replaced, targets_up_to_2_2
from .dcp_save import AROUND_SAVE, STAGE_MARKS

_CHANGES = {
    "legacy": ("legacy_flattening", "read as one item, the way torch 2.3 saved it"),
    "structure": ("saved_structure", "restored with the structure that was saved"),
    "optimizer": ("optimizer_state", "given exactly the optimizer state that was saved"),
    "drift": ("drifted_keys", "not kept by the torch that wrote the checkpoint"),
}


def _load(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    arguments = {**dict(zip(PARAMETERS, args)), **kwargs}
    if "storage_reader" not in arguments:
        return wrapped(*args, **kwargs)
    return LoadCall(arguments).load(wrapped)


def _read_metadata(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    return read_metadata(reader, kwargs.get("rank"), lambda: wrapped(*args, **kwargs))


def _read_data(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    return read_plan(reader, plan, planner, wrapped)


def _set_up_planner(wrapped: Wrapped, planner: Any, args: Args, kwargs: Kwargs) -> None:
    """Starts a `PlannedLoad`, with a rule for each patch that is on."""
    if previous := PlannedLoad.of(planner):
        previous.hooks.release()
    state = argument(args, kwargs, 0, "state_dict")
    if not isinstance(state, MutableMapping):
        return wrapped(*args, **kwargs)

    def stock(stand_in: object) -> None:
        new_args, new_kwargs = replaced(args, kwargs, 0, "state_dict", stand_in)
        wrapped(*new_args, **new_kwargs)

    # Planning replaces torch's own, so it must read old checkpoints wherever stock torch does:
    # up to 2.3, and through its fallback from 2.5.
    stock_can = verdict("legacy_flattening")[0] == NOT_NEEDED or f"{DCP}._version" in sys.modules
    call = LoadCall.current()
    rules = Rules(
        trusted=True,
        legacy=stock_can or is_acting("legacy_flattening"),
        structure=is_acting("saved_structure"),
        drift=is_acting("drifted_keys"),
        optimizers=is_acting("optimizer_state"),
        rank=(call.group if call else Group()).as_rank(),
        through_torch=True,
        reader_commits=call is not None and is_a(call.reader, "FileSystemReader"),
    )
    enabled = {rule for rule, (name, _) in _CHANGES.items() if is_acting(name)}

    def report(rule: str, keys: list[str]) -> None:
        if rule in enabled:
            acted(_CHANGES[rule][0], f"{_CHANGES[rule][1]}: {listing(keys)}")

    PlannedLoad(planner, state, rules, report).set_up(stock)


def _create_local_plan(wrapped: Wrapped, planner: Any, args: Args, kwargs: Kwargs) -> Any:
    load = PlannedLoad.of(planner)
    # A subclass that set itself up, or swapped the template, has taken charge of the keys.
    if load is None or planner.metadata is None or planner.original_state_dict is not load.state:
        return wrapped(*args, **kwargs)
    return load.plan(lambda: wrapped(*args, **kwargs))


def _check_paths(wrapped: Wrapped, planner: Any, args: Args, kwargs: Kwargs) -> None:
    """The consolidating planner builds every saved path, whatever its indices claim."""
    metadata = argument(args, kwargs, 1, "metadata")
    if metadata is not None:
        refuse_absurd_paths(manifest_of(metadata).root, "")
    wrapped(*args, **kwargs)


def _create_stream(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch 2.6's fsspec stream deletes its file on any error, even while it is only being read."""
    stream = wrapped(*args, **kwargs)
    return _closed_quietly(stream) if argument(args, kwargs, 1, "mode") == "rb" else stream


@contextlib.contextmanager
def _closed_quietly(stream: Any) -> Iterator[Any]:
    """Leaves `stream` without telling it of an error."""
    with contextlib.closing(contextlib.ExitStack()) as stack:
        yield stack.enter_context(stream)


def _sendable_error(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """From Python 3.13 a traceback holds code, so older releases fail to send a rank's error."""
    error, frames = wrapped(*args, **kwargs)
    if any(getattr(frame, "_code", None) for frame in frames):
        frames = traceback.StackSummary.from_list([tuple(frame) for frame in frames])
    return error, frames


def _flattens_plain_dicts() -> bool:
    paths: list[tuple[str, ...]] = []
    traverse = sys.modules[f"{DCP}._traverse"].traverse_state_dict
    traverse({"a": {"b": 0}}, lambda path, value: paths.append(path))
    return paths == [("a", "b")]


def _write_back(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Has torch load into a stand-in, and copies the values from there to the caller's dict."""
    state = argument(args, kwargs, 0, "state_dict")
    if not hasattr(state, "items"):
        return wrapped(*args, **kwargs)
    stateful = sys.modules[f"{DCP}.stateful"].Stateful
    slots = {key: Slot(value) for key, value in state.items() if not isinstance(value, stateful)}
    stand_in = {**state, **slots}
    args, kwargs = replaced(args, kwargs, 0, "state_dict", stand_in)
    result = wrapped(*args, **kwargs)
    # What torch left in the stand-in shows what it would have left in the caller's dict.
    corrected = [key for key in state if key not in slots and stand_in[key] is not state[key]]
    for key, slot in slots.items():
        if slot.value is not state[key]:
            corrected += [key] if stand_in[key] is slot else []
            state[key] = slot.value
    if corrected:
        acted("load_write_back", f"left the right objects under {listing(corrected)}")
    return result


# Every patch on a load needs these. The last two make it safe to raise during one.
AROUND_LOAD = {
    **targets_up_to_2_2("state_dict_loader", "load_state_dict", _load),
    f"{DCP}.state_dict_loader:_load_state_dict": _load,
    f"{DCP}._fsspec_filesystem:FileSystem.create_stream": _create_stream,
    **({f"{DCP}.utils:_wrap_exception": _sendable_error} if sys.version_info >= (3, 13) else {}),
}
PLANNER = {
    f"{DCP}.default_planner:DefaultLoadPlanner.set_up_planner": _set_up_planner,
    f"{DCP}.default_planner:DefaultLoadPlanner.create_local_plan": _create_local_plan,
}
_READERS = (f"{DCP}.filesystem:FileSystemReader", f"{DCP}._fsspec_filesystem:FsspecReader")
READ_METADATA = {f"{reader}.read_metadata": _read_metadata for reader in _READERS}
READ_DATA = {f"{reader}.read_data": _read_data for reader in _READERS}

# Torch 2.4 flattens every dict, and so misses the containers that 2.3 saved as one item.
LEGACY_FLATTENING = Patch(
    torch=Releases(since=(2, 4)),
    probe=_flattens_plain_dicts,
    upstream="https://github.com/pytorch/pytorch/issues/133923",
    waits_for=DCP,
    wraps=PLANNER,
    wraps_if_present=AROUND_LOAD,
)

# DCP reads only what the template already has, and turns its keys into strings.
SAVED_STRUCTURE = Patch(
    upstream="https://github.com/pytorch/pytorch/issues/153842",
    waits_for=DCP,
    wraps=PLANNER,
    wraps_if_present={
        **AROUND_LOAD,
        **AROUND_SAVE,  # For `per_rank`.
        **STAGE_MARKS,
        f"{DCP}.default_planner:_EmptyStateDictLoadPlanner.set_up_planner": _check_paths,
        f"{DCP}.format_utils:_EmptyStateDictLoadPlanner.set_up_planner": _check_paths,
    },
)

# DCP fails on the keys that torch added to or removed from its optimizers and schedulers.
DRIFTED_KEYS = Patch(
    upstream="https://github.com/pytorch/pytorch/issues/146157",
    waits_for=DCP,
    wraps=PLANNER,
    wraps_if_present=AROUND_LOAD,
)

# `.metadata` is a plain pickle of torch's classes, so an older torch cannot read a newer one.
NEWER_METADATA = Patch(waits_for=DCP, wraps_if_present=AROUND_LOAD | READ_METADATA)

# DCP unpickles each item into a new tensor and then copies it, one item at a time.
DIRECT_READ = Patch(waits_for=DCP, wraps_if_present=AROUND_LOAD | READ_DATA)

# `dcp.load` drops top-level values up to 2.3, and replaces a `Stateful` in 2.4 and 2.5.
# It has no probe: that would have to run `dcp.load`, which joins the program's process group.
LOAD_WRITE_BACK = Patch(
    torch=Releases(since=(2, 2), before=(2, 6)),
    upstream="https://github.com/pytorch/pytorch/issues/125528",
    waits_for=DCP,
    wraps={f"{DCP}:load": _write_back, f"{DCP}.state_dict_loader:load": _write_back},
)
