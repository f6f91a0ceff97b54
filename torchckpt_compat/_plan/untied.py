"""Finds tensors that the template ties together, and that were saved with different values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .._formats.checkpoint import Checkpoint
from .._formats.manifest import Entry
from .._torch.tensors import Piece
from .._transfer.reading import Reading
from .._tree.fingerprint import fingerprint
from .plan import LoadPlan
from .ties import identity

_SAMPLE = 1024  # Values.


def saved_untied(checkpoint: Checkpoint, plan: LoadPlan, keys: Iterable[str]) -> list[str]:
    """Of the keys that are read into one tensor, those whose saved values differ in a sample."""
    groups: dict[Any, list[Entry]] = {}
    for key in keys:
        if key not in plan.fresh and plan.manifest.entries[key].nbytes:
            groups.setdefault(identity(plan.reads[key]), []).append(plan.manifest.entries[key])
    tied = [group for group in groups.values() if len(group) > 1]
    samples = {entry.source: [_sample_of(entry)] for group in tied for entry in group}
    with Reading(checked=False) as reading:
        checkpoint.read_tensors(samples, reading)

    def differ(group: list[Entry]) -> bool:
        return len({fingerprint(samples[entry.source][0].tensor) for entry in group}) > 1

    return [entry.key for group in filter(differ, tied) for entry in group]


def _sample_of(entry: Entry) -> Piece:
    """The start of the middle row, because the first is often padding."""
    corner = [size // 2 for size in entry.shape[:-1]] + [0 for _ in entry.shape[-1:]]
    sizes = [1 for _ in entry.shape[:-1]] + [min(size, _SAMPLE) for size in entry.shape[-1:]]
    return Piece(tuple(corner), torch.empty(sizes, dtype=entry.dtype, device="cpu"))
