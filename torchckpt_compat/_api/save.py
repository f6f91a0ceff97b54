"""`save_state_dict_to_disk`."""

from __future__ import annotations

import contextlib
import errno
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._dcp.ranks import Group, share_on_old_torch
from .._engine.call import Call
from .._errors import CheckpointError, plain_os_errors, warn
from .._formats.checkpoint import TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.rank_values import STATISTICS, WEIGHTS, Holders, kind_of
from .._formats.safetensors_file import flat_tensors, write_safetensors
from .._formats.torch_file import records_of_ranks
from .._storage import drafts
from .._storage.base import Storage
from .._storage.paths import is_part_of_folder, locate, warn_about_safetensors_name, without_suffix
from .._text import listing, show_path
from .._torch.serialization import save_with_records
from .._torch.tensors import is_sharded
from .._transfer import staging
from .._tree import marks
from .._tree.compact import compacted
from .._tree.marks import Opaque
from .._tree.reachable import is_collection, reachable
from .._tree.stateful import StateDicts, with_own_rank_keys
from . import agreement

_FORMATS = ("pt", "safetensors", "dcp")
_SURELY_LOADED = {dict, OrderedDict, list, tuple, torch.Tensor, torch.nn.Parameter}


def save_state_dict_to_disk(
    state_dict: Any,
    destination_file_path: str | os.PathLike[str],
    overwrite: bool = False,
    save_format: str = "pt",
    *,
    process_group: torch.distributed.ProcessGroup | None = None,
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
                f"This state is saved as a folder, so the suffix of {show_path(path)} is "
                f"dropped: {show_path(without_suffix(path))}"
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
    """On rank 0, writes the one file, with the values that differ if its format has room."""
    if save_format == "safetensors":
        _check_differences_for_safetensors(whole.holders)
        return write_file(whole.state, target, overwrite, save_format)
    records = records_of_ranks(group.size, whole.holders, whole.further_values)
    write_file(whole.state, target, overwrite, save_format, records)
    _warn_of_objects(whole.state, target)


def _check_differences_for_safetensors(holders: Mapping[str, Holders]) -> None:
    """Refuses weights that differ between ranks, and warns of other values that do."""
    kinds = {key: kind_of(key, held) for key, held in holders.items()}
    problem = "Ranks hold different values under {}, and safetensors has room for one. {}"
    if weights := [key for key, kind in kinds.items() if kind == WEIGHTS]:
        raise ValueError(problem.format(listing(weights), agreement.USE_A_FOLDER))
    if others := [key for key, kind in kinds.items() if kind != STATISTICS]:
        warn(problem.format(listing(others), "The lowest rank's is saved."))


def _warn_of_objects(state: Any, target: Storage) -> None:
    """Warns now if a load will refuse any of the saved state by default."""
    if not _may_be_refused(state):
        return
    with (
        contextlib.suppress(CheckpointError, OSError),
        open_checkpoint(target, TrustLevel.PLAIN) as saved,
    ):
        if keys := saved.refused_by_default(_suspects(state)):
            warn(
                f"{show_path(target.path)} was saved, but {listing(keys)} holds an object that is "
                "neither a tensor nor plain data, so a load needs weights_only=False."
            )


def _suspects(state: Any) -> Iterator[str]:
    """The flat keys that may hold an object. It is lazy, because only a folder needs them."""
    yield from (key for key, value in agreement.flat_items(state) if _may_be_refused(value))


def _may_be_refused(value: Any) -> bool:
    parts = reachable(value, lambda part: is_collection(part) or type(part) is Opaque)
    return not all(type(part) in _SURELY_LOADED or is_sharded(part) for part in parts)


def check_destination(target: Storage, overwrite: bool) -> None:
    """Refuses a path that cannot take one file."""
    kind, path = target.kind, target.path
    if kind == "folder":
        code = errno.EISDIR if overwrite else errno.EEXIST
        raise OSError(code, "A folder already exists where this state would be one file", path)
    if is_part_of_folder(path):
        raise ValueError(
            f"{show_path(path)} is named like a part of a DCP folder, and would be read as one. "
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
        with plain_os_errors():
            save_with_records(compacted(state), file, records or {})
