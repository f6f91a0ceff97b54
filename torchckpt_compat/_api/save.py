"""`save_state_dict_to_disk`."""

from __future__ import annotations

import os
from typing import Any

from .._dcp import agreement
from .._dcp.group import Group
from .._engine import scopes
from .._errors import warn
from .._storage.paths import locate, without_suffix
from .._text import listing, show
from .._torch.tensors import is_sharded
from .._tree.stateful import StateDicts
from .files import write_file

_FORMATS = ("pt", "safetensors")


def save_state_dict_to_disk(
    state_dict: Any,
    destination_file_path: str | os.PathLike[str],
    overwrite: bool = False,
    save_format: str = "pt",
    *,
    process_group: Any = None,
) -> str | None:
    """Saves sharded state as a DCP folder, and any other state as one file, written by rank 0.

    Every rank of the process group must call it. Whatever fails, the destination opens as wholly
    the old checkpoint or wholly the new one, and a failure on one rank raises on all.

    Returns the path on the ranks that wrote, and None on the others.
    """
    group = Group(process_group)
    if group.rank < 0:
        return None
    objects = StateDicts()
    state: Any
    path: str

    def prepare() -> agreement.Request:
        nonlocal state, path
        if save_format not in _FORMATS:
            raise ValueError(f"Unknown save_format {save_format!r}. Use 'pt' or 'safetensors'.")
        path, state = locate(destination_file_path).path, objects.expanded(state_dict)
        digests = agreement.digests(state) if group.size > 1 else {}
        real, is_empty = os.path.realpath(path), not state
        return agreement.Request(
            real, overwrite, save_format, objects.has_sharded, is_empty, digests
        )

    def announce() -> None:
        """A step of its own, because a filter can turn a warning into an error on one rank."""
        if objects.has_sharded and save_format != "pt":
            keys = [key for key, value in agreement.flat_items(state) if is_sharded(value)]
            raise ValueError(
                f"safetensors cannot hold the sharded tensors {listing(keys)}. "
                "Gather them with portable() first, or use save_format='pt'."
            )
        if agreed.is_sharded and without_suffix(path) != path:
            warn(
                f"Sharded state is saved as a folder, so the suffix of {show(path, 1000)} is "
                f"dropped: {show(without_suffix(path), 1000)}"
            )
        for message in agreed.warnings:
            warn(message)

    # The pickle protocol follows the patches. Nothing else about this call does.
    with scopes.freeze_for_thread(large_pickles=True, portable_save=False, atomic_save=False):
        agreed = group.step(prepare, lambda requests: [agreement.agree(requests)] * len(requests))
        if agreed.is_empty:
            return None
        group.step(announce)
        if agreed.is_sharded:
            from .folders import write_folder  # Importing DCP takes seconds.

            write_folder(state, without_suffix(path), overwrite, group, agreed.differing)
            return without_suffix(path)
        group.step(first=lambda _: write_file(state, path, overwrite, save_format))
        return path if group.rank == 0 else None
