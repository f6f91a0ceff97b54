"""The range of torch releases that could have written a checkpoint.

Each bound comes from a feature that real releases were seen to write or to lack.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .._formats.checkpoint import Checkpoint
from .._formats.record import record_of
from .._formats.torch_file import ZipFile


class Origin(NamedTuple):
    oldest: str | None = None
    newest: str | None = None

    def __str__(self) -> str:
        if self.oldest and self.newest:
            span = self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
            return f"torch {span}"
        if self.oldest or self.newest:
            return f"torch {self.oldest or self.newest} or {'later' if self.oldest else 'earlier'}"
        return "any torch"


def origin(checkpoint: Checkpoint) -> Origin:
    if checkpoint.format == "dcp":
        return _of_folder(checkpoint)
    if not isinstance(checkpoint, ZipFile):
        return Origin()
    if ".format_version" in checkpoint.archive.members:
        return Origin("2.7")
    return Origin("2.1" if "byteorder" in checkpoint.archive.members else None, "2.6")


def _of_folder(folder: Any) -> Origin:
    if record := record_of(folder.metadata):
        return Origin(str(record.get("torch")), str(record.get("torch")))
    fields, properties = vars(folder.metadata), folder.reader.property_count
    if "storage_meta" not in fields:
        if any("sharded_tensor" in module for module, _ in folder.reader.globals):
            return Origin(None, "2.2")
        return Origin("2.3" if properties else None, "2.3")
    if properties > 5:
        return Origin("2.15")
    if "version" in fields:
        return Origin("2.9", "2.15" if properties else None)
    if fields["storage_meta"] is None:
        return Origin("2.4", "2.8")
    return (
        Origin("2.7", "2.8") if "modules" in vars(fields["storage_meta"]) else Origin("2.4", "2.6")
    )
