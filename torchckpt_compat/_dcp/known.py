"""Tells torch's own readers and writers from those that a patch must leave alone."""

from __future__ import annotations

from typing import Any

from .._storage.base import Storage
from .._storage.local import LocalStorage
from .._storage.paths import is_cache, on_file_system
from .._storage.url import layers_of
from .._torch.dcp import holder_of_files, is_torchs_own
from .instance_hooks import overrides


def folder_of(reader_or_writer: Any) -> Storage | None:
    """Its folder, if it reaches that through a local or an fsspec file system of torch's own."""
    if not any(map(is_torchs_own, type(reader_or_writer).__mro__)):
        return None
    files, path = getattr(reader_or_writer, "fs", None), getattr(reader_or_writer, "path", None)
    if path is None:
        return None
    if files is None:  # Up to 2.2.
        return LocalStorage(str(path))
    if not hasattr(files, "create_stream"):  # Up to 2.2 it is fsspec's own object.
        return on_file_system(files, str(path))
    if not is_torchs_own(type(files)) or any(map(callable, vars(files).values())):
        return None
    return on_file_system(files.fs, str(path)) if hasattr(files, "fs") else LocalStorage(str(path))


def cache_of(reader: Any) -> Any:
    """The caching file system, such as fsspec's `simplecache`, that it reads through, or None."""
    files = getattr(holder_of_files(reader), "fs", None)
    return files if is_cache(files) else None


def bypass_cache(reader: Any) -> None:
    """Has the reader go straight to the store from now on."""
    holder = holder_of_files(reader)
    holder.fs = next(files for files in layers_of(holder.fs) if not is_cache(files))
    reader.path = str(reader.path).rpartition("::")[2]


def writes_torch_items(writer: Any) -> bool:
    """False for the safetensors format, and for a writer that has a format of its own."""
    form = getattr(getattr(writer, "serialization_format", None), "name", "TORCH_SAVE")
    # A `write_data` that only adds to torch's, as for logging, has to name it.
    code = getattr(type(writer).write_data, "__code__", None)
    has_own_data = overrides(writer, "write_data") and "write_data" not in getattr(
        code, "co_names", ()
    )
    return form == "TORCH_SAVE" and not (has_own_data and overrides(writer, "finish"))


def names_its_metadata(writer: Any) -> bool:
    return hasattr(writer, "_get_metadata_path") and overrides(writer, "_get_metadata_path")
