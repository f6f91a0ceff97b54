"""Paths and URLs as people type them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from .._errors import warn
from .._text import cause, show, show_path
from .base import METADATA as METADATA
from .base import Storage
from .local import LocalStorage
from .url import UrlStorage, layers_of

_SUFFIX = re.compile(r"(?<=[^/\\])(\.(pt|pth|ckpt|bin|pkl|safetensors))(\.tar)?$", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::)", re.IGNORECASE)
# `Path` turns the two slashes of a URL into one.
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|oci|https?|hf|memory):/(?!/)", re.I)


def locate(path: object, storage_options: Mapping[str, Any] | None = None) -> Storage:
    """Expands `~` and drops trailing slashes. `storage_options` are for a URL's file system."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"Expected a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("The path is empty.")
    if _FLATTENED_URL.match(text):
        raise ValueError(
            f"{show(text)} looks like a URL that lost a slash in pathlib. Pass it as a string."
        )
    if not _URL.match(text):
        return LocalStorage(os.path.expanduser(text).rstrip("/" + os.sep) or os.sep)
    if any(link.partition("://")[2] for link in text.split("::")[:-1]):
        raise ValueError(
            f"The URL {show(text)} names a path inside another path, which is not supported. "
            "Keep the part before '::', and give the rest as storage options, such as fo='a.zip'."
        )
    from fsspec.core import url_to_fs

    scheme, colon, rest = text.partition(":")
    text = scheme.lower() + colon + rest
    try:
        files, _ = url_to_fs(text, **(storage_options or {}))
    except (ImportError, ValueError) as error:
        raise ValueError(f"The URL {show(text)} cannot be opened ({cause(error)}).") from error
    if (storage := on_file_system(files, text)) is None:
        raise ValueError(
            f"The URL {show(text)} goes through a cache that may hold an older step, and that "
            "cannot be bypassed. Leave the cache out."
        )
    return storage


def on_file_system(files: Any, url: str) -> Storage | None:
    """The storage behind any `simplecache::` or its like. None if a cache cannot be bypassed.

    A `file://` URL needs renames and syncs, as any local path does.
    """
    from fsspec.implementations.local import LocalFileSystem

    while "::" in url and is_cache(files) and not files.compression:
        files = files.fs
    if any(map(is_cache, layers_of(files))):
        return None
    storage = UrlStorage(files, url.rstrip("/"))
    return LocalStorage(storage.inner_path) if type(files) is LocalFileSystem else storage


def is_cache(files: Any) -> bool:
    """Whether a file system is one of fsspec's that keep local copies of another's files."""
    return hasattr(files, "pop_from_cache")


def without_suffix(path: str) -> str:
    """Drops a checkpoint suffix such as `.pt`, and leaves a name such as `run-1.5` alone."""
    return _SUFFIX.sub("", path)


def is_part_of_folder(path: str) -> bool:
    """Whether a file is named as DCP names its own."""
    return os.path.basename(path) == METADATA or path.endswith(".distcp")


def warn_about_safetensors_name(path: str) -> None:
    """For a path that a torch file is about to be written to."""
    if path.lower().endswith(".safetensors"):
        warn(
            f"{show_path(path)} is written as a torch file, which readers of safetensors refuse. "
            "Choose another name, or save it in that format."
        )


def stays_inside(name: object) -> bool:
    """Whether a file name from a checkpoint names something in the checkpoint's own folder."""
    if not isinstance(name, str) or not name or "\0" in name or "::" in name:
        return False
    steps = name.replace("\\", "/").split("/")
    return not (os.path.isabs(name) or not steps[0] or ".." in steps or _URL.match(name))
