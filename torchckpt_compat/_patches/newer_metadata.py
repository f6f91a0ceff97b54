"""`.metadata` is a plain pickle of torch's classes, so an older torch cannot read a newer one."""

from __future__ import annotations

import os
import sys
from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._formats.metadata import MetadataReader, check_fields
from .._text import cause
from ._calls import DCP, Args, Kwargs, Wrapped, argument, with_patches_frozen
from ._loading import SAFE_ERRORS


def _read(wrapped: Wrapped, reader: Any, args: Args, kwargs: Kwargs) -> Any:
    name = ".metadata" if kwargs.get("rank") is None else f"__{kwargs['rank']}.metadata"
    where = os.path.join(str(reader.path), name)
    try:
        metadata = wrapped(*args, **kwargs)
    except OSError:
        raise
    except Exception:
        with _open(reader, name) as file:
            tolerant = MetadataReader(file.read(), where, trusted=True)
        metadata = tolerant.read()
        if not tolerant.tolerated:
            raise
    else:
        check_fields(metadata, where)
        return metadata
    if hasattr(reader, "load_id"):  # As torch's reader does from 2.4.
        blank = sys.modules[f"{DCP}.metadata"].StorageMeta
        metadata.storage_meta = metadata.storage_meta or blank()
        metadata.storage_meta.load_id = reader.load_id
    acted(PATCH.name, f"read metadata with {', '.join(tolerant.tolerated)}")
    return metadata


def _open(reader: Any, name: str) -> Any:
    files: Any = getattr(reader, "fs", None)
    if hasattr(files, "create_stream"):
        return files.create_stream(files.concat_path(reader.path, name), "rb")
    # Up to 2.2, the local and the fsspec reader share no code.
    opener = open if files is None else sys.modules["fsspec"].open
    return opener(os.path.join(reader.path, name), "rb")


def _name_the_cause(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Some releases swallow the reader's error, and say only `metadata is None`."""
    try:
        return with_patches_frozen(wrapped, instance, args, kwargs)
    except sys.modules[DCP].CheckpointException as error:
        vague = [e for e, _ in error.failures.values() if type(e) is AssertionError]
        vague = [e for e in vague if str(e) in ("", "metadata is None")]
        if vague:
            try:
                argument(args, kwargs, 1, "storage_reader").read_metadata()
            except Exception as real:
                for failure in vague:
                    failure.args = (f"metadata is None; reading it failed with {cause(real)}",)
        raise


PATCH = Patch(
    name="newer_metadata",
    waits_for=DCP,
    wraps={f"{DCP}.filesystem:FileSystemReader.read_metadata": _read},
    wraps_if_present={
        **SAFE_ERRORS,
        f"{DCP}._fsspec_filesystem:FsspecReader.read_metadata": _read,
        f"{DCP}.state_dict_loader:_load_state_dict": _name_the_cause,
    },
)
