"""`save_state_dict_to_disk`."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from .._dcp.ranks import Group, share_on_old_torch
from .._engine.call import Call
from .._errors import CheckpointError, plain_os_errors, warn
from .._formats.checkpoint import TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.objects import related_to
from .._formats.safetensors_file import DTYPES, write_safetensors
from .._formats.torch_file import TorchFile
from .._storage import drafts
from .._storage.base import Storage
from .._storage.paths import is_part_of_folder, locate, warn_about_safetensors_name, without_suffix
from .._text import listing, show
from .._torch.tensors import is_sharded
from .._transfer import staging
from .._tree import marks
from .._tree.compact import compacted
from .._tree.marks import Opaque, without_opaque
from .._tree.reachable import is_collection, reachable
from .._tree.stateful import StateDicts, with_own_rank_keys
from .._tree.tree import OnDisk
from . import agreement, own_values

_FORMATS = ("pt", "safetensors", "dcp")
_SURELY_LOADED = {dict, OrderedDict, list, tuple, torch.Tensor, torch.nn.Parameter}


def save_state_dict_to_disk(
    state_dict: Any,
    destination_file_path: str | os.PathLike[str],
    overwrite: bool = False,
    save_format: str = "pt",
    *,
    process_group: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> str | None:
    """Saves sharded state as a DCP folder, and any other state as one file, written by rank 0.

    `save_format="dcp"` writes a folder for any state.

    Every rank of the process group must call it. Whatever fails, the destination opens as wholly
    the old checkpoint or wholly the new one, and a failure on one rank raises on all.

    The destination may be an fsspec URL, whose file system gets `storage_options`.

    Returns the path on the ranks that wrote, and None on the others.
    """
    group = Group(process_group)
    if group.rank < 0:
        return None
    objects = StateDicts()
    state: Any
    target: Storage
    agreed: agreement.Agreement

    def prepare() -> agreement.Request:
        nonlocal state, target
        if save_format not in _FORMATS:
            raise ValueError(f"Unknown save_format {save_format!r}. Use one of {_FORMATS}.")
        target, state = locate(destination_file_path, storage_options), objects.expanded(state_dict)
        state = with_own_rank_keys(state, group.as_rank()) if marks.is_in_use else state
        staging.finish_queued_work()
        return agreement.Request(
            path=target.resolved(),
            overwrite=overwrite,
            save_format=save_format,
            is_sharded=objects.has_sharded or save_format == "dcp",
            is_empty=not state,
        )

    def announce() -> None:
        """A step of its own, because a filter can turn a warning into an error on one rank."""
        if objects.has_sharded and save_format == "safetensors":
            keys = [key for key, value in agreement.flat_items(state) if is_sharded(value)]
            raise ValueError(
                f"safetensors cannot hold the sharded tensors {listing(keys)}. "
                "Gather them with portable() first, or use save_format='pt'."
            )
        path = target.path
        if agreed.is_sharded and without_suffix(path) != path:
            warn(
                f"This state is saved as a folder, so the suffix of {show(path, 1000)} is "
                f"dropped: {show(without_suffix(path), 1000)}"
            )

    def save() -> str | None:
        nonlocal agreed
        agreed = group.step(prepare, lambda requests: [agreement.agree(requests)] * len(requests))
        if agreed.is_empty:
            return None
        group.step(announce)
        if agreed.is_sharded:
            from .folders import write_folder  # Importing DCP takes seconds.

            folder = target.at(without_suffix(target.path))
            if marks.is_in_use:
                share_on_old_torch(state, group)
            write_folder(state, folder, overwrite, group)
            group.step(first=lambda _: _warn_of_objects(state, folder))
            return folder.path
        whole = agreement.gathered(state, group)
        group.step(first=lambda _: _write_gathered(whole, group, target, overwrite, save_format))
        call.size = getattr(target.status(), "size", None) if group.rank == 0 else 0
        return target.path if group.rank == 0 else None

    # The pickle protocol and the speed follow the patches. Nothing else about this call does.
    patches = {"large_pickles": True, "safe_overwrite": True, "portable_save": False}
    call = Call("save_state_dict_to_disk", str(destination_file_path), **patches)
    return call.run(save)


def _write_gathered(
    whole: agreement.Gathered, group: Group, target: Storage, overwrite: bool, save_format: str
) -> None:
    state, records = whole.state, own_values.records_for(whole, group.size, save_format)
    write_file(state, target, overwrite, save_format, records)
    if save_format == "pt":
        _warn_of_objects(state, target)


def _warn_of_objects(state: Any, target: Storage) -> None:
    """Warns now if a load will refuse any of the saved state by default."""
    if not _may_be_refused(state):
        return
    with (
        contextlib.suppress(CheckpointError, OSError),
        open_checkpoint(target, TrustLevel.PLAIN) as saved,
    ):
        keys = saved.refused_by_default() if isinstance(saved, TorchFile) else []
        if hasattr(saved, "open_item"):
            from torch.distributed.checkpoint.metadata import MetadataIndex

            keys = [key for key, value in agreement.flat_items(state) if _may_be_refused(value)]
            # Torch may have stored a container as one item, or cut a list into several.
            items: dict[str, list[Any]] = {
                key: [] for key, entry in saved.manifest.entries.items() if entry.is_pickle
            }
            keys = list(related_to(items, keys))
            keys = [key for key in keys if saved.open_item(MetadataIndex(key)).refused_by_default()]
        if keys:
            warn(
                f"{show(target.path, 1000)} was saved, but {listing(keys)} holds an object that is "
                "neither a tensor nor plain data, so a load needs weights_only=False."
            )


def _may_be_refused(value: Any) -> bool:
    parts = reachable(value, lambda part: is_collection(part) or type(part) is Opaque)
    return not all(type(part) in _SURELY_LOADED or is_sharded(part) for part in parts)


class NotFlatError(ValueError):
    """The state is more than safetensors can hold."""


def check_destination(target: Storage, overwrite: bool) -> None:
    kind, path = target.kind, target.path
    if kind == "folder":
        code = errno.EISDIR if overwrite else errno.EEXIST
        raise OSError(code, "A folder already exists where this state would be one file", path)
    if is_part_of_folder(path):
        raise ValueError(
            f"{show(path, 1000)} is named like a part of a DCP folder, and would be read as one. "
            "Choose another name."
        )
    if kind is not None and not overwrite:
        raise drafts.already_exists(path)
    if kind == "other":
        raise OSError(errno.EINVAL, "A device or a pipe cannot hold a checkpoint", path)
    drafts.refuse_read_only([target])


def write_file(
    state: Any,
    target: Storage,
    overwrite: bool,
    save_format: str,
    records: Mapping[str, bytes] | None = None,
) -> None:
    """Writes one file in one step. A torch file also gets the `records`, which torch ignores."""
    check_destination(target, overwrite)
    tensors = flat_tensors(state) if save_format == "safetensors" else None
    if tensors is None:
        warn_about_safetensors_name(target.path)
    target.at(target.resolved()).parent.make_folder()
    staging.finish_queued_work()
    with drafts.replacing(target, overwrite) as draft, draft.create() as file:
        if tensors is not None:
            return write_safetensors(tensors, file)
        state = compacted(state)
        with plain_os_errors():
            if not records:
                return torch.save(state, file)
            with torch.serialization._open_zipfile_writer(file) as archive:
                torch.serialization._save(state, archive, pickle, 2, False)
                for name, data in records.items():
                    archive.write_record(name, data, len(data))


def flat_tensors(state: Any) -> Mapping[str, Any]:
    """The state, if safetensors can hold it."""
    state = without_opaque(state)
    if not isinstance(state, Mapping):
        raise NotFlatError(
            f"safetensors holds a flat dict of tensors, not a {type(state).__name__}."
        )
    for key, value in state.items():
        if misfit := _misfit(key, value):
            raise NotFlatError(
                f"safetensors holds a flat dict of tensors, but {show(key)} {misfit}."
            )
    return state


def _misfit(key: object, value: Any) -> str | None:
    if not isinstance(key, str) or key == "__metadata__":
        return f"is a key of type {type(key).__name__} that the format cannot hold"
    if not isinstance(value, torch.Tensor):
        return "is no tensor" if isinstance(value, OnDisk) else f"is of type {type(value).__name__}"
    if value.layout != torch.strided or value.is_meta or value.is_nested:
        return "is a sparse, nested or meta tensor"
    if str(value.dtype).removeprefix("torch.") not in DTYPES.values():
        return f"has the dtype {value.dtype}"
    return None
