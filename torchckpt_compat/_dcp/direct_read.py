"""Reads the tensors of a DCP load straight into their places, and leaves the rest to torch."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

from .._errors import CheckpointError
from .._formats.items import dense_tensor
from .._formats.shards import MissingShardError, Shards
from .._formats.trailer import Checksums
from .._storage.base import Storage
from .._torch.tensors import Piece, is_ordinary
from .._transfer.reading import Reading
from .._transfer.stored import StoredTensor


def read_tensors(
    folder: Storage,
    places: Any,
    checksums: Checksums | None,
    plan: Any,
    planner: Any,
    devices: set[str],
) -> tuple[list[Any], list[Any]]:
    """Carries out the read items that torch would treat as plain copies.

    With `checksums`, even if empty, it checks what it reads. Returns the other read items, and
    the tensors that it filled.
    """
    wanted: dict[Any, list[tuple[Any, Piece]]] = defaultdict(list)
    done: dict[int, Any] = {}
    for request in plan.items:
        if request.type.name == "TENSOR":
            target = planner.resolve_tensor(request)
            is_plain = is_ordinary(target) and not target.is_inference()
            if is_plain and target.shape == request.lengths and target.device.type in devices:
                piece = Piece(request.storage_offsets, target.detach())
                wanted[request.storage_index].append((request, piece))
    reading = Reading(checked=checksums is not None, pinned=True)
    with contextlib.closing(Shards(folder, places, checksums or {})) as shards, reading:
        for index, place in shards.in_file_order(wanted):
            stored, own = _stored(shards, index, place, planner.metadata, reading), wanted[index]
            if stored is not None and all(_fits(piece, stored) for _, piece in own):
                reading.add(stored.blob, [(stored, piece) for _, piece in own])
                done.update([(id(request), piece.tensor) for request, piece in own])
    return [request for request in plan.items if id(request) not in done], list(done.values())


def _stored(
    shards: Shards, index: Any, place: Any, metadata: Any, reading: Reading
) -> StoredTensor | None:
    if getattr(place, "transform_descriptors", None) or not shards.is_inside(place):
        return None
    try:
        item = shards.item(index, place, reading.checked, reading)
    except MissingShardError:
        return None  # Callers may catch torch's own `FileNotFoundError`.
    described = metadata.state_dict_metadata.get(index.fqn)
    chunks = getattr(described, "chunks", ())
    chunk = chunks[index.index or 0] if (index.index or 0) < len(chunks) else None
    # These only predict the item's pickle. If they are wrong, it is unpickled.
    shape, dtype = tuple(chunk.sizes if chunk else ()), chunk and described.properties.dtype
    try:
        return dense_tensor(item.archive(), dtype, shape, reading.checked) if chunk else None
    except CheckpointError:
        return None  # Torch may know a form that we do not. If not, it is checked on its way.


def _fits(piece: Piece, stored: StoredTensor) -> bool:
    sizes = piece.tensor.shape
    if not len(piece.corner) == len(sizes) == len(stored.shape):
        return False
    return all(0 <= at <= whole - n for at, n, whole in zip(piece.corner, sizes, stored.shape))
