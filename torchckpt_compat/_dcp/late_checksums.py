"""Adds checksums to a save that a library drove by itself, as Megatron does.

Such a save reaches this package only in the writer's `finish`, on the coordinator, when all
shards are written. The checksums tie each shard to its `.metadata`.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._engine.call import acted, stepped_aside
from .._errors import CheckpointError
from .._formats import record
from .._formats.items import Shards
from .._storage.base import METADATA
from .._storage.local import LocalStorage
from .._text import cause, show
from .._torch import dcp
from . import recognise

if TYPE_CHECKING:
    from torch.distributed.checkpoint import FileSystemWriter

# One rank reads the end of each item while the others wait, so a large save gets a sample.
_MOST_ITEMS = 10_000
_FEWEST_IN_A_SHARD = 4


def finish(
    writer: FileSystemWriter, results: dcp.Results, torchs_finish: Callable[[], None]
) -> None:
    """Lets torch commit, and then replaces `.metadata` with one that has the checksums."""
    folder = recognise.folder_of(writer)
    if not isinstance(folder, LocalStorage) or recognise.why_foreign(writer):
        return torchs_finish()
    file = folder / METADATA
    before = file.status()
    torchs_finish()
    if file.status() in (before, None):  # It has written one rank's own metadata.
        return None
    try:
        data = record.sealed(file.read_all()[0], _checksums(folder, results))
        file.publish(data, f"{METADATA}.tmp", getattr(writer, "sync_files", True))
    except (CheckpointError, OSError) as error:  # Each node may have a disk of its own.
        with contextlib.suppress(OSError):
            (folder / f"{METADATA}.tmp").remove()
        return stepped_aside("recorded_save", f"{show(folder.path)}: {cause(error)}")
    return acted("recorded_save", f"recorded the checksums of {show(folder.path)}")


def _checksums(folder: LocalStorage, results: dcp.Results) -> record.Checksums:
    """Reads back the checksum of each item, or of a sample from each shard."""
    places = {i: place for i, place in dcp.places_in(results).items() if dcp.is_place(place)}
    by_shard = defaultdict(list)
    checksums: dict[str, dict[int, int]] = defaultdict(dict)
    with contextlib.closing(Shards(folder, places, {})) as shards:
        for index, place in shards.in_file_order(places):
            by_shard[place.relative_path].append((index, place))
        for name, items in by_shard.items():
            step = min(1 + (len(places) - 1) // _MOST_ITEMS, len(items) // _FEWEST_IN_A_SHARD)
            for index, place in items[:: step or 1]:
                checksums[name][place.offset] = shards.read_item(index, place).checksum()
    return checksums
