"""Tells torch's own readers and writers from those that a patch must leave alone."""

from __future__ import annotations

from typing import Any

from .._storage.base import Storage
from .._storage.local import LocalStorage
from .._storage.paths import on_file_system
from .._torch.dcp import is_torchs_own


def storage_of(reader_or_writer: Any) -> Storage | None:
    """Its folder, if it reaches that through a local or an fsspec file system of torch's own."""
    files, path = getattr(reader_or_writer, "fs", None), str(reader_or_writer.path)
    if files is None:  # Up to 2.2.
        return LocalStorage(path)
    if not hasattr(files, "create_stream"):  # Up to 2.2 it is fsspec's own object.
        return on_file_system(files, path)
    if not is_torchs_own(type(files)) or any(map(callable, vars(files).values())):
        return None
    return on_file_system(files.fs, path) if hasattr(files, "fs") else LocalStorage(path)


def replaces(instance: Any, method: str) -> bool:
    """Whether a subclass, or the object itself, has its own version of one of torch's methods."""
    owner = next((kind for kind in type(instance).__mro__ if method in vars(kind)), None)
    return method in vars(instance) or (owner is not None and not is_torchs_own(owner))
