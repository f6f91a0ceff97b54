"""`load_state_dict_from_disk`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from .._dcp import collector
from .._dcp.group import Group
from .._engine import scopes
from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._plan.rename import Rename
from .._plan.whole import load_whole, with_renamed_keys
from .._storage.paths import locate
from .._text import show
from .._tree.reachable import holds_sharded
from .._tree.stateful import StateDicts
from .fill import CheckpointChanged, Fill, Options

_ATTEMPTS = 5


def load_state_dict_from_disk(
    path: str | os.PathLike[str],
    state_dict: Any = None,
    *,
    weights_only: bool | None = None,
    verify: bool = True,
    process_group: Any = None,
    rename: Rename | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Loads a torch file, a DCP folder, a safetensors file or a Hugging Face folder.

    With `state_dict` as a template, loads in place and returns it. For a DCP folder or a sharded
    template, every rank must then call it. Without one, returns the whole state on the CPU.

    `rename` maps saved keys to the template's by whole leading parts, as in
    `{"model.body": "model.trunk"}`, or is a function of a flat key. With `strict=False`, a key
    that is missing or has another shape keeps its live value, with a warning.

    By default a torch file runs no code, while a DCP folder's pickles are trusted, as `dcp.load`
    trusts them. `weights_only=True` distrusts both, and `False` neither. `verify=False` skips the
    checksums. `path` may be an fsspec URL, whose file system gets `storage_options`.
    """
    trust = TrustLevel.of(weights_only)

    def open_() -> Checkpoint:
        return open_checkpoint(locate(path, storage_options), trust, checked=verify)

    with scopes.freeze_for_thread(safe_load=True, moved_modules=True, optimizer_state=True):
        if state_dict is None:
            return _retried_if_changed(path, lambda: _whole(open_, rename))
        options = Options(rename, strict, Group(process_group).as_rank())
        _load_into(state_dict, path, open_, process_group, options)
    return state_dict


def _whole(open_: Callable[[], Checkpoint], rename: Rename | None) -> Any:
    with open_() as checkpoint:
        try:
            state = load_whole(checkpoint)
        except Exception as error:
            if checkpoint.has_changed() or checkpoint.was_replaced():
                raise CheckpointChanged from error
            raise
        if checkpoint.has_changed():
            raise CheckpointChanged
    return with_renamed_keys(state, rename) if rename else state


def _load_into(
    state: Any, path: Any, open_: Callable[[], Checkpoint], process_group: Any, options: Options
) -> None:
    objects = StateDicts()

    def group(is_folder: bool = False) -> Group:
        is_sharded = objects.has_sharded or holds_sharded(state)
        return Group(process_group, alone=process_group is None and not (is_folder or is_sharded))

    try:
        # First, because `state_dict()` can take long, and the checkpoint may be replaced meanwhile.
        objects.expanded(state)
        with collector.paused():
            first = open_()
    except Exception as error:
        group().step(functools.partial(_raise, error))
        raise
    fill = Fill(state, objects, group(is_folder=first.format == "dcp"), options)
    already_open = [first]  # The first attempt takes it out.
    _retried_if_changed(path, lambda: fill.run(already_open.pop if already_open else open_))


def _retried_if_changed(path: Any, load: Callable[[], Any]) -> Any:
    """Starts again when another process saves over the checkpoint during the load."""
    for _ in range(_ATTEMPTS):
        try:
            return load()
        except CheckpointChanged:
            continue
    raise CheckpointError(
        f"{show(path, 1000)} changed during each of {_ATTEMPTS} attempts to load it, or the ranks "
        "opened different checkpoints. Check that their paths agree, and that no job saves there."
    )


def _raise(error: Exception) -> None:
    """Tells the ranks that did open the checkpoint, and now wait for this one."""
    raise error
