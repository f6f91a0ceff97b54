"""Paths as people type them."""

from __future__ import annotations

import os
import re

from ._text import show

METADATA = ".metadata"
_SUFFIX = re.compile(r"(?<=[^/\\])(\.(pt|pth|ckpt|bin|pkl|safetensors))(\.tar)?$", re.IGNORECASE)
# `Path` turns the two slashes of a URL into one.
_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::)|(s3a?|gs|gcs|az|abfss?|hdfs|oci|https?|hf):/", re.I)


def local_path(path: object) -> str:
    """Expands `~` and drops trailing slashes. A URL is an error."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"Expected a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("The path is empty.")
    if _URL.match(text):
        raise ValueError(
            f"{show(text)} is a URL, and only local or mounted paths are supported. Use a local "
            "path and copy the checkpoint, or use dcp.save and dcp.load with an fsspec URL."
        )
    return os.path.expanduser(text).rstrip("/" + os.sep) or os.sep


def without_suffix(path: str) -> str:
    """Drops a checkpoint suffix such as `.pt`, and leaves a name such as `run-1.5` alone."""
    return _SUFFIX.sub("", path)


def is_part_of_folder(path: str) -> bool:
    """Whether a file is named as DCP names its own."""
    return os.path.basename(path) == METADATA or path.endswith(".distcp")
