"""Compares what the ranks were asked to save, before anything is written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._text import listing, show
from .._torch.tensors import is_dense, is_sharded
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
    # For one file: the keys that rank 0 lacks, each with a rank that has it.
    elsewhere: dict[str, int]


def digests(items: Iterable[tuple[str, Any]], sample: bool) -> dict[str, bytes]:
    """One for each flat key under which all ranks are expected to hold the same value.

    Without `sample`, large tensors and those on a GPU are left out.
    """
    found = {}
    for key, value in items:
        if is_sharded(value):
            continue
        if sample or not isinstance(value, torch.Tensor) or _is_cheap(value):
            found[key] = fingerprint(value, LARGEST_COMPARED_TENSOR)[:12]
    return found


def differing(per_rank: Iterable[Mapping[str, bytes]]) -> list[str]:
    seen: dict[str, bytes] = {}
    pairs = (pair for own in per_rank for pair in own.items())
    return list({key: None for key, digest in pairs if seen.setdefault(key, digest) != digest})


def differing_message(keys: Sequence[str], whose: str) -> str:
    return (
        f"Ranks hold different values under {listing(keys)}, and {whose} is saved. "
        "Wrap state that differs between ranks in torchckpt_compat.per_rank()."
    )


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
    keys = differing(request.digests for request in requests)
    owners: dict[str, int] = {}
    for rank, request in enumerate(() if sharded else requests):
        owners.update((key, rank) for key in request.digests if key not in owners)
    return Agreement(sharded, empty, keys, {key: rank for key, rank in owners.items() if rank})


def _is_cheap(tensor: Any) -> bool:
    return is_dense(tensor) and tensor.is_cpu and tensor.nbytes <= LARGEST_COMPARED_TENSOR
