"""The geometry of a tensor that was saved in chunks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .tensors import Piece, box

_MAX_CUT_AXES = 12
Box = tuple[tuple[int, ...], tuple[int, ...]]  # A corner and sizes.


def overlaps(piece: Piece, chunks: Sequence[Any]) -> Iterator[tuple[Any, Box, Piece]]:
    """For each chunk that meets the piece: the chunk, the common box, and what to read from it.

    The box counts from the piece's corner, and the new piece's corner from the chunk's.
    """
    corner, shape = piece.corner, piece.tensor.shape
    if len(chunks) == 1 and chunks[0].sizes == shape and chunks[0].offsets == corner:
        if 0 not in shape:
            yield (
                chunks[0],
                ((0,) * len(shape), tuple(shape)),
                Piece((0,) * len(shape), piece.tensor),
            )
        return
    for axis, (start, size) in enumerate(zip(corner, shape)):  # Most chunks fail on the first axis.
        chunks = [
            chunk
            for chunk in chunks
            if chunk.offsets[axis] < start + size
            and start < chunk.offsets[axis] + chunk.sizes[axis]
        ]
    for chunk in chunks:
        low = list(map(max, corner, chunk.offsets))
        ends = zip(corner, shape, chunk.offsets, chunk.sizes, low)
        sizes = tuple([min(a + m, b + n) - first for a, m, b, n, first in ends])
        inside = tuple([first - at for first, at in zip(low, corner)])
        if 0 not in sizes:
            part = piece.tensor if sizes == shape else piece.tensor[box(inside, sizes)]
            in_chunk = tuple([first - at for first, at in zip(low, chunk.offsets)])
            yield chunk, (inside, sizes), Piece(in_chunk, part)


def tiles(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    """Boxes tile a box exactly when their corners, counted with signs, cancel to its own."""
    whole = ((0,) * len(shape), shape)
    if boxes == [whole] or (not boxes and 0 in shape):
        return min(shape, default=0) >= 0
    if any(
        len(at) != len(shape) or len(sizes) != len(shape) or min(sizes, default=1) < 0
        for at, sizes in boxes
    ):
        return False
    cut = [a for a, size in enumerate(shape) if any((at[a], n[a]) != (0, size) for at, n in boxes)]
    if len(cut) > _MAX_CUT_AXES:
        return sum(math.prod(sizes) for _, sizes in boxes) == math.prod(shape)
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, (at, sizes) in [(-1, whole), *((1, chunk) for chunk in boxes)]:
        for far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(at[axis] + sizes[axis] * end for axis, end in zip(cut, far))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())
