"""Notices when checkpoints beside each other hold different steps, because a save died between.

A script overwrites `model.pt` and then `optimizer.pt`, and is killed during the second. Stock
torch leaves a cut file, and refuses it. With a draft both files are whole, but one step apart.
The claim of the dead save shows that, so a process that loads both gets an error.

A checkpoint beside the unfinished one holds the next step if either of these is so:

- The dead process wrote it earlier in the same step. A step ends when a path is saved again.
- It was written clearly nearer to the dead save than to the last save that finished. This finds
  the files of other ranks.

A DCP folder takes part as its `.metadata`.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from .._errors import DamagedCheckpointError
from .._text import show_path
from .base import METADATA, Storage
from .claims import Claim

_TIME_MARGIN = 0.25  # Seconds.
_REMEMBERED = 4096  # Paths or folders. Programs also save and load millions of samples.


class Unfinished(NamedTuple):
    """A checkpoint whose overwrite began and did not end."""

    file: Storage
    modified: float
    claim: Storage
    next_step: float  # What was written beside it from this time on holds the next step.

    def problem(self, newer: Storage) -> str:
        """Says why it cannot be used together with the checkpoint `newer`."""
        return (
            f"a save to it did not finish, so it holds an older step than {_name(newer)}. Resume "
            f"from another checkpoint. If the two do belong together, delete {_name(self.claim)}"
        )


_saved_in_step: set[str] = set()
_first_in_step: dict[str, Storage] = {}  # By folder, the first checkpoint that was finished.
_newest_loaded: dict[str, tuple[float, Storage]] = {}  # By folder, with the time of its save.
_unfinished_loaded: dict[str, dict[str, Unfinished]] = {}  # By folder and path.


def begin_save(file: Storage, unfinished: Unfinished | None = None) -> float | None:
    """Notes a save. Returns when its step began, if a checkpoint beside it has that step already.

    `unfinished` is what earlier saves to the same file left.
    """
    _add_to_step(file)
    firsts = [_first_in_step.get(folder) for folder in _folders(file)]
    times = []
    with contextlib.suppress(OSError):  # That save may have failed on a name that is too long.
        times += [first.modified for first in firsts if first is not None]
    return min(filter(None, [*times, unfinished and unfinished.next_step]), default=None)


def end_save(file: Storage) -> None:
    """Notes that a save has finished."""
    for folder in _folders(file):
        _first_in_step.setdefault(folder, file)


def note_new_file(file: Storage) -> None:
    """Notes a save that needs no claim, because it replaces nothing."""
    _add_to_step(file)
    end_save(file)


def unfinished(file: Storage, claims: Iterable[Claim]) -> Unfinished | None:
    """What the claims on a file say about it. Those from before its last save do not count."""
    found, modified = [], file.modified
    for claim in claims:
        if 0 < modified <= claim.written:
            noted = claim.notes.get("step_began")
            halfway = (modified + claim.written) / 2 + _TIME_MARGIN
            next_step = min(halfway, noted if isinstance(noted, (int, float)) else math.inf)
            found.append(Unfinished(file, modified, claim.file, max(modified, next_step)))
    return min(found, key=lambda candidate: candidate.next_step, default=None)


def check_load(file: Storage, claims: list[Claim]) -> None:
    """Notes a load, and refuses it if this process would then hold two steps."""
    path, modified = _key(file), file.modified
    dead = [claim for claim in claims if not claim.is_known_alive()]
    old = unfinished(file, dead) if dead else None
    for folder in _folders(file):
        newest_time, newest = _newest_loaded.get(folder, (0, file))
        if old is not None and newest_time >= old.next_step and _key(newest) != path:
            raise _mixed(old, newest)
        for other_path, other in list(_unfinished_loaded.get(folder, {}).items()):
            is_unchanged = other_path != path and other.file.modified == other.modified
            if is_unchanged and modified >= other.next_step and other.claim.kind:
                raise _mixed(other, file)
    if len(_newest_loaded) >= _REMEMBERED:
        _newest_loaded.clear()
    for folder in _folders(file):
        if modified >= _newest_loaded.get(folder, (0, file))[0]:
            _newest_loaded[folder] = modified, file
        if old is not None:
            _unfinished_loaded.setdefault(folder, {})[path] = old


def check_load_of_folder(folder: Storage) -> None:
    """As `check_load`, for a DCP folder."""
    folder = folder.anchored()
    try:
        claims = Claim.among(folder, folder.visible_names())
    except Exception:  # A web server has its own ways to refuse a listing.
        return
    check_load(folder / METADATA, claims)


def _add_to_step(file: Storage) -> None:
    path = _key(file)
    if path in _saved_in_step or len(_saved_in_step) >= _REMEMBERED:
        _saved_in_step.clear()
        _first_in_step.clear()
    _saved_in_step.add(path)


def _mixed(old: Unfinished, newer: Storage) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{_name(old.file)}: {old.problem(newer)}.")


def _name(file: Storage) -> str:
    return show_path(file.path.removesuffix(f"/{METADATA}"))


def _key(file: Storage) -> str:
    return file.path if "://" in file.path else os.path.normpath(file.path)


def _folders(file: Storage) -> list[str]:
    """Where its neighbours are. A DCP folder has them both inside it and around it."""
    folder = os.path.dirname(_key(file))
    return [folder, os.path.dirname(folder)] if file.name == METADATA else [folder]
