"""`verify`: every shard present, every tensor covered, every checksum right."""

from __future__ import annotations

import argparse

from .._errors import DamagedCheckpointError
from .._formats.base import Damage
from .._formats.detect import open_checkpoint
from .._formats.torch_file import ZipFile
from .._text import count
from .output import FINE, FOUND, Result, progress, shortened, size_text


def run(arguments: argparse.Namespace) -> Result:
    try:
        with open_checkpoint(arguments.path, trusted=False) as checkpoint:
            with progress("verifying", checkpoint.size) as advance:
                found = list(checkpoint.damage(True, advance))
            if isinstance(checkpoint, ZipFile) and not found:
                checkpoint.outline()  # Follows the pickle to its storages, as a load would.
        unchecked, lines = checkpoint.unchecked, [str(damage) for damage in found]
    except DamagedCheckpointError as error:
        found = [getattr(error, "damage", None) or Damage(arguments.path, None, str(error))]
        unchecked, lines = 0, [str(getattr(error, "damage", error))]
    data = {
        "path": arguments.path,
        "ok": not found,
        "damage": [damage._asdict() for damage in found],
        "without_checksum": unchecked,
    }
    if found:
        summary = f"DAMAGED: {count(len(found), 'problem')} in {arguments.path}"
        return Result(FOUND, data, [*shortened(lines, arguments.all), summary])
    summary = f"OK: {arguments.path} ({checkpoint.format}, {size_text(checkpoint.size)})"
    caveat = f"No checksum was stored for {count(unchecked, 'record')}, so only sizes were checked."
    return Result(FINE, data, [summary, *([caveat] if unchecked else [])])
