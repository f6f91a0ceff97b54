"""The wrapper on `torch.save` that `safe_overwrite` and `atomic_save` share."""

from __future__ import annotations

import os
from typing import Any

from .._engine.attach import is_acting
from .._engine.report import acted
from .._storage.paths import warn_about_safetensors_name
from .._text import show
from ._calls import Args, Kwargs, Wrapped, argument, replaced


def save_through_draft(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """`atomic_save` takes every path, and `safe_overwrite` those that hold a file."""
    destination, takes_all = argument(args, kwargs, 1, "f"), is_acting("atomic_save")
    path = os.fspath(destination) if isinstance(destination, (str, os.PathLike)) else None
    if isinstance(name := path or getattr(destination, "name", None), str):
        warn_about_safetensors_name(name)
    if not isinstance(path, str) or not (takes_all or os.path.isfile(path)):
        return wrapped(*args, **kwargs)
    from .._formats.zip_archive import require_whole
    from .._storage import file_commit
    from .._storage.local import LocalStorage

    if not file_commit.is_replaceable(path) or (
        not takes_all and file_commit.is_scratch_file(path)
    ):
        return wrapped(*args, **kwargs)
    with file_commit.replacing(LocalStorage(path)) as draft:
        args, kwargs = replaced(args, kwargs, 1, "f", draft.path)
        result = wrapped(*args, **kwargs)
        draft.sync()
        require_whole(draft)
    acted("atomic_save" if takes_all else "safe_overwrite", f"replaced {show(path)} in one step")
    return result
