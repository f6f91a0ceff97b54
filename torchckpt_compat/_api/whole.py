"""A checkpoint without a template: all of it, one part of it, or only its outline."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from .._errors import CheckpointError, warn
from .._formats.checkpoint import Checkpoint, SingleFile, TrustLevel, selected
from .._formats.manifest import SavedNode, refuse_absurd_paths
from .._formats.objects import safe_keys_of
from .._plan import messages
from .._plan.plan import Whole
from .._plan.restore import Builder
from .._storage.base import refuse
from .._text import show_path
from .._torch.tensors import local_pieces
from .._transfer.reading import Progress, Reading
from .._tree.containers import ABSENT


def load_whole(
    checkpoint: Checkpoint,
    select: str | None = None,
    progress: Progress = lambda size: None,
    takes_first_rank: bool = False,
) -> Any:
    """The saved state on the CPU, or its part with the flat name `select`.

    Weights that differed between ranks are refused, unless it `takes_first_rank`'s.
    """
    require_one_value_under(checkpoint, select, takes_first_rank)
    if isinstance(checkpoint, SingleFile):  # Its outline is the state, with ties and all.
        refuse(checkpoint.damage(checksums=False))
        return checkpoint.load(select, progress)
    manifest = checkpoint.manifest
    top = manifest.root if select is None else manifest.find((select,))
    if top is None:
        holder = manifest.pickle_above(str(select))
        keys = [key for key in manifest.entries if key == holder or key.startswith(f"{select}.")]
        inside = read_entries(checkpoint, keys, progress)
        return selected(inside, select, whole=manifest.root.children)
    builder = _builder_for(checkpoint, top)
    state = builder.build(Whole(top, None, read_entries(checkpoint, list(top.keys()), progress)))
    if builder.untyped_keys:
        warn(messages.untyped_keys(builder.untyped_keys))
    return state


def require_one_value_under(checkpoint: Checkpoint, select: str | None, allow_rank_0: bool) -> None:
    """Applies the rules for another number of ranks to the part with the flat name `select`."""
    differing = checkpoint.differing
    keys = [k for k in differing.kinds if select is None or f"{k}.".startswith(f"{select}.")]
    differing.refuse_or_warn(keys, allow_rank_0)


def outline(checkpoint: Checkpoint) -> Any:
    """The saved structure, with the manifest's `Entry` in the place of each unread value."""
    entries, root = checkpoint.manifest.entries, checkpoint.manifest.root
    builder = _builder_for(checkpoint, root)
    mixed = {node.key for node in root.walk() if node.children}

    def value(key: str) -> Any:
        entry = entries[key]
        if key in mixed and entry.is_pickle:  # It has to be joined with what other ranks saved.
            return checkpoint.outline_of(key)
        return entry.value if entry.is_pickle and entry.value is not ABSENT else entry

    return builder.build(Whole(root, None, {key: value(key) for key in root.keys()}))  # noqa: SIM118


def read_entries(
    checkpoint: Checkpoint, keys: Collection[str], progress: Progress = lambda size: None
) -> dict[str, Any]:
    """Reads pickled values, and tensors into new memory."""
    entries = [checkpoint.manifest.entries[key] for key in keys]
    values = checkpoint.read_values([entry.key for entry in entries if entry.is_pickle])
    checkpoint.require_complete(entry for entry in entries if not entry.is_pickle)
    tensors = {
        entry.key: torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        for entry in entries
        if not entry.is_pickle
    }
    with Reading(checked=checkpoint.checked, progress=progress) as reading:
        checkpoint.read_tensors({key: local_pieces(new) for key, new in tensors.items()}, reading)
    return values | tensors


def _builder_for(checkpoint: Checkpoint, top: SavedNode) -> Builder:
    """A builder for a part of the checkpoint, unless that part's paths are absurd."""
    try:
        refuse_absurd_paths(top, "")
    except ValueError as error:
        raise CheckpointError(f"{show_path(checkpoint.path)}: {error}") from error
    return Builder(checkpoint.trust is TrustLevel.ANY, safe_keys_of(checkpoint))
