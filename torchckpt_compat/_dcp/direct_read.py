"""Reads the tensors of a DCP load straight into their places, and leaves the rest to torch."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from typing import Any

from .._errors import CheckpointError
from .._formats.items import CutShardError
from .._formats.shards import Shards
from .._formats.trailer import Checksums
from .._storage.base import Storage
from .._torch.tensors import Piece, is_ordinary
from .._transfer.reading import Reading
from .._transfer.stored import StoredTensor
from . import collector
from .assembly import COMMITTED_KEYS


class DirectRead:
    def __init__(
        self, folder: Storage, places: Any, checksums: Checksums | None, devices: set[str]
    ) -> None:
        """With `checksums`, even if empty, it checks what it reads."""
        self._shards, self._devices = Shards(folder, places, checksums or {}), devices
        self._reading = Reading(checked=checksums is not None, pinned=True)
        self.filled: Counter[str] = Counter()  # Tensors, by the type of their device.

    def run(self, requests: list[Any], planner: Any) -> list[Any]:
        """Carries out the read items that torch would treat as plain copies. Returns the rest."""
        places = [self._shards.places[request.storage_index] for request in requests]
        if sum(place.length for place in places) > collector.SHORT_READ:
            collector.resume()
        order = [(p.relative_path, p.offset, number) for number, p in enumerate(places)]
        left: list[int] = []
        with contextlib.closing(self._shards), self._reading:
            for _, group in itertools.groupby(sorted(order), lambda entry: entry[:2]):
                numbers = [entry[2] for entry in group]
                if not self._read([requests[n] for n in numbers], places[numbers[0]], planner):
                    left += numbers
        return [requests[number] for number in sorted(left)]

    def _read(self, requests: list[Any], place: Any, planner: Any) -> bool:
        """Takes all the requests for one item, or none."""
        if requests[0].dest_index.fqn in vars(planner).get(COMMITTED_KEYS, ()):
            return False
        pieces = []
        for request in requests:
            target: Any = planner.resolve_tensor(request) if request.type.name == "TENSOR" else None
            if not is_ordinary(target) or target.is_inference() or target.shape != request.lengths:
                return False
            device = "cpu" if target.is_cpu else "cuda"
            if device not in self._devices:
                return False
            pieces.append(Piece(request.storage_offsets, target.detach()))
        stored = self._stored(requests[0].storage_index, place, planner.metadata)
        if stored is None or not all(_fits(piece, stored) for piece in pieces):
            return False
        self._reading.add(stored.blob, [(stored, piece) for piece in pieces])
        self.filled[device] += len(pieces)
        return True

    def _stored(self, index: Any, place: Any, metadata: Any) -> StoredTensor | None:
        described = metadata.state_dict_metadata.get(index.fqn)
        chunks, number = getattr(described, "chunks", ()), index.index or 0
        is_transformed = getattr(place, "transform_descriptors", None)
        if number >= len(chunks) or is_transformed or not self._shards.is_inside(place):
            return None
        # These only predict the item's pickle. If they are wrong, it is unpickled.
        dtype, shape = described.properties.dtype, tuple(chunks[number].sizes)
        try:
            return self._shards.tensor(index, place, dtype, shape, self._reading)
        except CheckpointError as error:
            if self._reading.has_failed or isinstance(error, CutShardError):
                raise
            # Torch may know a form that we do not, and callers may catch its own error for a
            # missing file. With checks on, the item is examined again on its way to torch.
            return None


def _fits(piece: Piece, stored: StoredTensor) -> bool:
    sizes = piece.tensor.shape
    if sizes == stored.shape and not any(piece.corner):
        return True
    if not len(piece.corner) == len(sizes) == len(stored.shape):
        return False
    return all(0 <= at <= whole - n for at, n, whole in zip(piece.corner, sizes, stored.shape))
