"""A checkpoint without a template: all of it, one part of it, or only its outline."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from .._errors import CheckpointError, warn
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.manifest import SavedNode, refuse_absurd_paths
from .._formats.single_file import SingleFile, manifest_of_state, selected
from .._storage.damage import refuse
from .._text import listing, show
from .._torch.tensors import local_pieces
from .._transfer.reading import Progress, Reading
from .._tree.containers import ABSENT
from . import explain
from .builders import Loaded
from .rebuild import Rebuilder
from .rename import Rename, new_keys, renamed, with_new_parameter_names


def load_whole(
    checkpoint: Checkpoint, select: str | None = None, progress: Progress = lambda size: None
) -> Any:
    """The saved state on the CPU, or its part with the flat name `select`."""
    refuse(checkpoint.damage(checksums=False) if isinstance(checkpoint, SingleFile) else ())
    if isinstance(checkpoint, SingleFile):  # Its outline is the state, with ties and all.
        return checkpoint.load(select, progress)
    manifest = checkpoint.manifest
    top = manifest.root if select is None else manifest.find((select,))
    if top is None:
        holder = manifest.pickle_above(str(select))
        keys = [key for key in manifest.entries if key == holder or key.startswith(f"{select}.")]
        inside = read_entries(checkpoint, keys, progress)
        return selected(inside, select, whole=manifest.root.children)
    state, loaded = _built(checkpoint, top, lambda keys: read_entries(checkpoint, keys, progress))
    if loaded.untyped:
        warn(explain.untyped_keys_message([key or "the top" for key, _ in loaded.untyped.values()]))
    return state


def with_renamed_keys(state: Any, rename: Rename) -> Any:
    """A loaded state in new containers. Its tensors stay the same objects, and so stay tied."""
    manifest, collisions = manifest_of_state(state, None, ())
    if collisions:
        raise ValueError(f"A rename cannot tell apart the keys {listing(sorted(collisions))}.")
    manifest = renamed(manifest, new_keys(manifest.entries, rename), None)
    builder = Rebuilder(trusted=True).builder(manifest.root, "")
    assert builder is not None  # It leaves nothing out.
    values = {
        key: with_new_parameter_names(entry, entry.value) for key, entry in manifest.entries.items()
    }
    return builder.build(Loaded(values))


def outline(checkpoint: Checkpoint) -> Any:
    """The saved structure, with the manifest's `Entry` in the place of each unread value."""
    entries = checkpoint.manifest.entries
    mixed = {node.key for node in checkpoint.manifest.root.walk() if node.children}

    def value(key: str) -> Any:
        entry = entries[key]
        if key in mixed and entry.is_pickle:  # It has to be joined with what other ranks saved.
            return checkpoint.outline_of(key)
        return entry.value if entry.is_pickle and entry.value is not ABSENT else entry

    return _built(checkpoint, checkpoint.manifest.root, lambda keys: {k: value(k) for k in keys})[0]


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
        checkpoint.read_tensors({key: local_pieces(own) for key, own in tensors.items()}, reading)
    return values | tensors


def _built(
    checkpoint: Checkpoint, top: SavedNode, values: Callable[[list[str]], dict[str, Any]]
) -> tuple[Any, Loaded]:
    try:
        refuse_absurd_paths(top, "")
    except ValueError as error:
        raise CheckpointError(f"{show(checkpoint.path, 1000)}: {error}") from error
    builder = Rebuilder(trusted=checkpoint.trust is TrustLevel.ANY).builder(top, "")
    assert builder is not None  # It leaves nothing out.
    loaded = Loaded(values(list(top.keys())))
    return builder.build(loaded), loaded
