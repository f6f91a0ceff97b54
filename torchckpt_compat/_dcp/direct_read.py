"""Reads the tensors of a DCP load straight into their places, and leaves the rest to torch."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

from .._errors import CheckpointError
from .._formats.items import dense_tensor
from .._formats.shards import Checksums, Shards
from .._storage.base import Storage
from .._torch.tensors import Piece, is_ordinary
from .._transfer.reading import Reading
from .._transfer.stored import StoredTensor


def read_tensors(
    folder: Storage,
    places: Any,
    checksums: Checksums,
    requests: list[Any],
    planner: Any,
    reading: Reading,
) -> list[Any]:
    """Carries out the read items that torch would treat as plain copies. Returns the others."""
    wanted: dict[Any, list[tuple[Any, Piece]]] = defaultdict(list)
    done: set[int] = set()
    for request in requests:
        if request.type.name == "TENSOR" and request.storage_index in places:
            target = planner.resolve_tensor(request)
            if (
                is_ordinary(target)
                and not target.is_inference()
                and target.shape == request.lengths
            ):
                piece = Piece(request.storage_offsets, target.detach())
                wanted[request.storage_index].append((request, piece))
    with contextlib.closing(Shards(folder, places, checksums)) as shards, reading:
        for index, place in shards.in_file_order(wanted):
            stored = _stored(shards, index, place, planner.metadata, reading)
            if stored is not None and all(_fits(piece, stored) for _, piece in wanted[index]):
                reading.add(stored.blob, [(stored, piece) for _, piece in wanted[index]])
                done.update([id(request) for request, _ in wanted[index]])
    return [request for request in requests if id(request) not in done]


def _stored(
    shards: Shards, index: Any, place: Any, metadata: Any, reading: Reading
) -> StoredTensor | None:
    if getattr(place, "transform_descriptors", None) or not shards.is_inside(place):
        return None
    item = shards.item(index, place, reading.checked, reading)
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
