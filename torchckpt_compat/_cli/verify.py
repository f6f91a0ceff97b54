"""`verify`: every shard present, every tensor covered, every checksum right."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from .._errors import CheckpointError, DamagedCheckpointError
from .._formats.checkpoint import TrustLevel
from .._formats.detect import open_checkpoint, open_file
from .._formats.zip_archive import LOCAL
from .._plan.whole import outline
from .._storage.base import Storage
from .._storage.damage import Damage
from .._storage.paths import without_suffix
from .._text import count, listing, show
from .options import located
from .output import FINE, FOUND, Result, note, progress, shortened, size_text


def run(arguments: argparse.Namespace) -> Result:
    others: list[Storage] = []
    try:
        with open_checkpoint(located(arguments, arguments.path), TrustLevel.PLAIN) as checkpoint:
            with progress("verifying", checkpoint.size) as advance:
                found = list(checkpoint.damage(True, advance))
            if not found:
                outline(checkpoint)  # Follows the pickle or the paths, as a load would.
            others = [file for file in checkpoint.other_files() if _is_torch_file(file)]
        if checkpoint.caveat:
            note(checkpoint.caveat)
        found += [damage for file in others for damage in _damage_in(file)]
        unchecked, lines = checkpoint.unchecked, [str(damage) for damage in found]
    except DamagedCheckpointError as error:
        found = [getattr(error, "damage", None) or Damage(arguments.path, None, str(error))]
        unchecked, lines = 0, [str(getattr(error, "damage", error))]
    data: dict[str, Any] = {
        "path": arguments.path,
        "ok": not found,
        "damage": [damage._asdict() for damage in found],
        "without_checksum": unchecked,
        "other_files": [file.name for file in others],
    }
    if found:
        summary = f"DAMAGED: {count(len(found), 'problem')} in {arguments.path}"
        return Result(FOUND, data, [*shortened(lines, arguments.all), summary])
    summary = f"OK: {arguments.path} ({checkpoint.format}, {size_text(checkpoint.size)})"
    caveat = f"No checksum was stored for {count(unchecked, 'record')}, so only sizes were checked."
    also = f"Also checked: {listing(data['other_files'])}"
    return Result(FINE, data, [summary, *[caveat] * bool(unchecked), *[also] * bool(others)])


def _is_torch_file(file: Storage) -> bool:
    """By its name, because a damaged file may not look like one. Other programs use `.bin` too."""
    if file.kind != "file" or without_suffix(file.path) == file.path:
        return False
    if not file.name.lower().endswith((".bin", ".pkl", ".ckpt", ".tar")):
        return True
    with contextlib.closing(file.open()) as opened:
        return opened.read(0, len(LOCAL)) == LOCAL


def _damage_in(file: Storage) -> list[Damage]:
    try:
        with (
            open_file(file, TrustLevel.PLAIN, checked=True) as other,
            progress(f"verifying {show(file.name)}", other.size) as advance,
        ):
            return list(other.damage(True, advance))
    except DamagedCheckpointError as error:
        return [
            getattr(error, "damage", None)
            or Damage(file.path, None, _message_without_path(file, error))
        ]
    except CheckpointError as error:  # It is something else, such as a TorchScript program.
        note(f"not checked: {error}")
        return []


def _message_without_path(file: Storage, error: Exception) -> str:
    return str(error).replace(show(file.path, 1000), "it", 1)
