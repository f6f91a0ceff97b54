"""`verify`: every shard present, every tensor covered, every checksum right."""

from __future__ import annotations

import argparse

from .._errors import DamagedCheckpointError
from .._formats.checkpoint import TrustLevel
from .._formats.detect import open_checkpoint
from .._plan.whole import outline
from .._storage.damage import Damage
from .._text import count
from .options import located
from .output import FINE, FOUND, Result, progress, shortened, size_text


def run(arguments: argparse.Namespace) -> Result:
    try:
        with open_checkpoint(located(arguments, arguments.path), TrustLevel.PLAIN) as checkpoint:
            with progress("verifying", checkpoint.size) as advance:
                found = list(checkpoint.damage(True, advance))
            if not found:
                outline(checkpoint)  # Follows the pickle or the paths, as a load would.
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
