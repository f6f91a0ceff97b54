"""Compares what the ranks were asked to save, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._text import listing, show
from .._torch.tensors import is_sharded
from .._tree.fingerprint import fingerprint
from .._tree.reachable import TooComplexError, check_size
from .._tree.rules import DCP
from .._tree.tree import Tree

# Larger ones are sampled: reading all replicated weights would slow every save.
LARGEST_COMPARED_TENSOR = 8192


class Request(NamedTuple):
    path: str
    overwrite: bool
    save_format: str
    is_sharded: bool
    is_empty: bool
    digests: dict[str, bytes]


class Agreement(NamedTuple):
    is_sharded: bool
    is_empty: bool
    differing: list[str]
    warnings: list[str]


def digests(state: Mapping[Any, Any]) -> dict[str, bytes]:
    """One for each flat key under which all ranks are expected to hold the same value."""
    plain = ((key, value) for key, value in flat_items(state) if not is_sharded(value))
    return {key: fingerprint(value, LARGEST_COMPARED_TENSOR)[:12] for key, value in plain}


def flat_items(state: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Cut as DCP cuts it. State that only a torch file can hold is cut at the top."""
    try:
        check_size(state)
    except TooComplexError:
        return [(str(name), value) for name, value in state.items()]
    return [(key, node.value) for key, node in Tree(state, DCP, ambiguous=()).leaves.items()]


def agree(requests: list[Request]) -> Agreement:
    for field in ("path", "overwrite", "save_format"):
        values = [getattr(request, field) for request in requests]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"Ranks name a different {field}: {show(values[0], 1000)} on rank 0 and "
                    f"{show(value, 1000)} on rank {rank}. Nothing was written."
                )
    sharded = any(request.is_sharded for request in requests)
    empty = all(request.is_empty for request in requests)
    if requests[0].is_empty and not empty and not sharded:
        raise ValueError(
            "Nothing is sharded, so rank 0 writes the file, but its state dict is empty while "
            "another rank's is not. Nothing was written."
        )
    seen: dict[str, bytes] = {}
    pairs = (pair for request in requests for pair in request.digests.items())
    differing = list({key: None for key, digest in pairs if seen.setdefault(key, digest) != digest})
    lost = [] if sharded else [key for key in seen if key not in requests[0].digests]
    warnings = []
    if differing:
        warnings.append(
            f"Ranks hold different values under {listing(differing)}, and only the lowest rank's "
            "is saved. Give per-rank state a key for each rank."
        )
    if lost:
        warnings.append(
            f"Nothing is sharded, so rank 0 writes the file, and it lacks {listing(lost)}. "
            "Gather that state on rank 0, or use dcp.save."
        )
    return Agreement(sharded, empty, differing, warnings)
