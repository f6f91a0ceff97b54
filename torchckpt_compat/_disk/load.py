"""`load_state_dict_from_disk`."""

from __future__ import annotations

import functools
import os
from typing import Any

from .._errors import DamagedCheckpointError
from .._formats.base import Checkpoint, Objects
from .._formats.detect import open_checkpoint
from .._tensors import holds_sharded
from .group import Group

_RETRIES = 5


def load_state_dict_from_disk(
    path: str | os.PathLike[str],
    state_dict: Any = None,
    *,
    weights_only: bool | None = None,
    verify: bool = True,
    process_group: Any = None,
) -> Any:
    """Loads a torch file, a DCP folder or a safetensors file, whatever its name.

    With `state_dict` as a template, loads in place and returns it. For a DCP folder or a sharded
    template, every rank must then call it. Without one, returns the whole state on the CPU.

    By default a torch file loads with `weights_only=True`, while a DCP folder's pickles are
    trusted, as `dcp.load` trusts them. `weights_only=True` distrusts both, and `False` neither.
    `verify=False` skips the checksums.
    """
    if state_dict is None:
        return _load_whole(path, weights_only, verify)
    from .fill import fill  # Importing DCP takes seconds.

    is_collective = process_group is not None or holds_sharded(state_dict)
    try:
        checkpoint = open_checkpoint(path, trusted=not weights_only)
    except Exception as error:
        Group(process_group, alone=not is_collective).step(functools.partial(_raise, error))
        raise
    with checkpoint:
        group = Group(process_group, alone=not is_collective and checkpoint.format != "dcp")
        fill(state_dict, checkpoint, _objects(checkpoint, weights_only), verify, group)
    return state_dict


def _load_whole(path: Any, weights_only: bool | None, verify: bool) -> Any:
    """A save that commits meanwhile removes the shards that we are reading, so we start again."""
    for retries_left in reversed(range(_RETRIES)):
        with open_checkpoint(path, trusted=not weights_only) as checkpoint:
            try:
                checkpoint.require_intact(verify)
                return checkpoint.load(_objects(checkpoint, weights_only))
            except (DamagedCheckpointError, OSError):
                if not (retries_left and checkpoint.was_replaced()):
                    raise


def _objects(checkpoint: Checkpoint, weights_only: bool | None) -> Objects:
    if weights_only is None:
        weights_only = checkpoint.format != "dcp"
    return Objects.SAFE if weights_only else Objects.ANY


def _raise(error: Exception) -> None:
    """Tells the ranks that did open the checkpoint, and now wait for this one."""
    raise error
