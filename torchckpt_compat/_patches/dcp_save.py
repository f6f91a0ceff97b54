"""The patches on a DCP save. They are switches on the one save in `_dcp/save.py`."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

import torch

from .._dcp.async_save import AsyncSaveCall, Task, wait_for_saves_with
from .._dcp.ranks import PrivateGroup
from .._dcp.save import PARAMETERS, SaveCall, finish, write_data
from .._dcp.snapshot import Snapshot
from .._dcp.write import write_with_checksum
from .._engine.attach import is_acting
from .._engine.call import acted, stepped_aside
from .._engine.patch import Patch, Releases, runs_while_attached
from .._formats.steady_zip import open_zip_on_stream
from .._text import cause, count
from .._torch.dcp import changes_streams
from .._tree.containers import substitute
from .._tree.marks import Opaque
from .calls import DCP, Args, Kwargs, Wrapped, argument, replaced, targets_up_to_2_2


@runs_while_attached
def _save(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    arguments = {**dict(zip(PARAMETERS, args)), **kwargs}
    if not {"state_dict", "storage_writer"} <= arguments.keys():
        return wrapped(*args, **kwargs)
    if isinstance(task := arguments.get("planner"), Task):
        return task.save(wrapped, arguments)
    if is_acting("safe_overwrite"):
        wait_for_saves_with(arguments["storage_writer"])
    return SaveCall(arguments).save(wrapped)


@runs_while_attached
def _write_data(wrapped: Wrapped, writer: Any, args: Args, kwargs: Kwargs) -> Any:
    plan, planner = argument(args, kwargs, 0, "plan"), argument(args, kwargs, 1, "planner")
    return write_data(writer, plan, planner, wrapped)


@runs_while_attached
def _writer_thread(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Releases differ in the order of the arguments, and one of them is the planner."""
    call = next(filter(None, map(SaveCall.using, [*args, *kwargs.values()])), None)
    if call is None or not call.is_intercepted:
        return wrapped(*args, **kwargs)
    return call.run_writer_thread(lambda: wrapped(*args, **kwargs))


@runs_while_attached
def _write_item(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """From 2.7, the writer's transforms come before the stream and the data."""
    at = 1 if args and hasattr(args[0], "transform_save_stream") else 0
    if len(args) < at + 2 or not hasattr(args[at], "write"):
        return wrapped(*args, **kwargs)

    def write(stream: Any) -> Any:
        return wrapped(*args[:at], stream, *args[at + 1 :], **kwargs)

    is_transformed = changes_streams(args[0] if at else None)
    is_plain_tensor = isinstance(args[at + 1], torch.Tensor) and not is_transformed
    return write_with_checksum(write, args[at], is_plain_tensor)


def _open_zip(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Guards each `torch.save` to a stream against changing tensors, as DCP's items are such."""
    return open_zip_on_stream(wrapped, argument(args, kwargs, 0, "name_or_buffer"))


def _finish(wrapped: Wrapped, writer: Any, args: Args, kwargs: Kwargs) -> Any:
    metadata, results = argument(args, kwargs, 0, "metadata"), argument(args, kwargs, 1, "results")
    return finish(writer, metadata, results, lambda: wrapped(*args, **kwargs))


def _async_save(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    options = {name: value for name, value in kwargs.items() if name != "state_dict"}
    if len(args) + ("state_dict" in kwargs) != 1:
        return wrapped(*args, **kwargs)
    return AsyncSaveCall(argument(args, kwargs, 0, "state_dict"), options).start(wrapped)


def _default_group(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """`async_save` asks for it only to insist on a CPU backend, which the private group has."""
    call = AsyncSaveCall.current()
    if call is None or call.private_group is None:
        return wrapped(*args, **kwargs)
    return SimpleNamespace(_device_types=[torch.device("cpu")])


def _exchange(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Has the object through which a save reaches the other ranks use the private group."""
    exchange, call = wrapped(*args, **kwargs), SaveCall.current()
    if call is not None and isinstance(group := call.group, PrivateGroup):
        exchange.gather_object, exchange.scatter_object = group.gather, group.scatter
        exchange.broadcast_object = group.broadcast
        exchange.barrier = lambda: group.broadcast(group.gather(None))
    return exchange


def _stage(wrapped: Wrapped, stager: object, args: Args, kwargs: Kwargs) -> Any:
    """Wraps the blocking stager, and the function that does its work up to 2.6."""
    state = argument(args, kwargs, 0, "state_dict")
    if not isinstance(state, dict) or getattr(stager, "type_check", False):
        return wrapped(*args, **kwargs)
    is_caching = getattr(stager, "cache_staged_state_dict", False)
    snapshot = Snapshot(takes_gpu_tensors=is_acting("cuda_transfer") and not is_caching)

    def stage(tensors: dict[Any, Any]) -> Any:
        new_args, new_kwargs = replaced(args, kwargs, 0, "state_dict", tensors)
        return wrapped(*new_args, **new_kwargs)

    try:
        staged = snapshot.take(state, stage)
    except TypeError as error:  # Up to 2.3, torch's own stager copies no object.
        stepped_aside("async_snapshot", f"the state cannot be copied ({cause(error)})")
        return wrapped(*args, **kwargs)
    acted("async_snapshot", "took a snapshot of the state, with its structure")
    if snapshot.gpu_tensors:
        tensors = count(snapshot.gpu_tensors, "tensor")
        acted("cuda_transfer", f"staged {tensors} through pinned memory")
    return staged


def _stage_marks(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Without `async_snapshot`, torch 2.3's `async_save` neither accepts nor copies `opaque`."""
    state = argument(args, kwargs, 0, "state_dict")
    if "type_check" not in kwargs and not is_acting("async_snapshot"):
        staged = substitute(state, lambda v: copy.deepcopy(v) if type(v) is Opaque else v)
        if staged is not state:
            args, kwargs = replaced(args, {**kwargs, "type_check": False}, 0, "state_dict", staged)
    return wrapped(*args, **kwargs)


AROUND_SAVE = {
    **targets_up_to_2_2("state_dict_saver", "save_state_dict", _save),
    f"{DCP}.state_dict_saver:_save_state_dict": _save,
    f"{DCP}:async_save": _async_save,
    f"{DCP}.state_dict_saver:async_save": _async_save,
}
_WRITERS = (  # Where each release keeps its writer's methods.
    f"{DCP}.filesystem:_FileSystemWriter",
    f"{DCP}.filesystem:FileSystemWriter",
    f"{DCP}._fsspec_filesystem:FsspecWriter",
)
_WRITE = {f"{writer}.write_data": _write_data for writer in _WRITERS}
GUARDED_SAVE = {
    **AROUND_SAVE,
    **_WRITE,
    **{f"{writer}.finish": _finish for writer in _WRITERS},
    f"{DCP}.filesystem:_write_files_from_queue": _writer_thread,
    f"{DCP}._fsspec_filesystem:_write_files_from_queue": _writer_thread,
}
STAGE_MARKS = {f"{DCP}.state_dict_saver:_offload_state_dict_to_cpu": _stage_marks}

# A DCP folder keeps no empty dicts, key types or order, and nothing ties a shard to its save.
RECORDED_SAVE = Patch(
    upstream="https://github.com/pytorch/pytorch/issues/153842",
    waits_for=DCP,
    wraps_if_present={
        **GUARDED_SAVE,
        f"{DCP}.filesystem:_write_item": _write_item,
        f"{DCP}._fsspec_filesystem:_write_item": _write_item,
        "torch.serialization:_open_zipfile_writer": _open_zip,
    },
)

# `async_save` may not copy CPU tensors, loses structure, and shares the training group.
ASYNC_SNAPSHOT = Patch(
    torch=Releases(since=(2, 3)),
    waits_for=DCP,
    wraps={f"{DCP}:async_save": _async_save},
    wraps_if_present={
        **AROUND_SAVE,
        f"{DCP}.staging:BlockingAsyncStager.stage": _stage,
        f"{DCP}.state_dict_saver:_offload_state_dict_to_cpu": _stage,
        f"{DCP}.state_dict_saver:_get_default_group": _default_group,
        f"{DCP}.state_dict_saver:_DistWrapper": _exchange,
    },
)

# DCP calls `torch.save` for each tensor, and keeps its copies until the shard is closed.
DIRECT_WRITE = Patch(waits_for=DCP, wraps_if_present=AROUND_SAVE | _WRITE)

# DCP moves each GPU tensor through pageable host memory. This gives `direct_read` and
# `direct_write` pinned buffers, and lets `async_snapshot` stage CUDA tensors through them.
CUDA_TRANSFER = Patch(waits_for=DCP)
