"""What the ranks of a one-call save settle first: that they agree, and which keys to gather."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from .._dcp.rank_summary import digest
from .._dcp.ranks import Group
from .._formats.rank_values import Holders, holders_by_key
from .._text import listing, show
from .._tree.compact import compacted
from .._tree.containers import ABSENT, entries_of, sequence_like, with_changes
from .._tree.reachable import TooComplexError, check_size, reachable
from .._tree.tree import DCP, Kind, Node, Tree, flat

LARGEST_GATHER = 256 << 20  # Bytes, from all ranks together.
USE_A_FOLDER = 'Pass save_format="dcp", so that each rank writes its own part. Nothing was written.'


class Request(NamedTuple):
    """What one rank was asked to save."""

    path: str
    overwrite: bool
    save_format: str
    is_sharded: bool
    is_empty: bool


class Agreement(NamedTuple):
    """What the ranks' requests come to."""

    is_sharded: bool
    is_empty: bool


class Gathered(NamedTuple):
    """On rank 0, what goes into one file."""

    state: Any  # Rank 0's, with the keys that only others have.
    holders: dict[str, Holders]  # Of the values that differ between ranks.
    further_values: dict[int, bytes]  # By rank, a torch file of those that the state lacks.


def flat_items(state: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """Cut as DCP cuts it. State that only a torch file can hold is cut at the top."""
    try:
        check_size(state)
    except TooComplexError:
        return [(str(name), value) for name, value in state.items()]
    return [(key, node.value) for key, node in _values_of(state).items()]


def _values_of(state: Mapping[Any, Any]) -> dict[str, Node]:
    """DCP's leaves, but a list without tensors is one value, so that ranks' lists do not mix."""
    values = {}
    for leaf in Tree(state, DCP, ambiguous=()).leaves.values():
        lists = [node for node in leaf.above() if node.kind is Kind.LIST and not node.has_tensor]
        node = lists[-1] if lists else leaf
        values[node.key] = node
    return values


def agree(requests: list[Request]) -> Agreement:
    """Refuses requests that name different destinations."""
    for field in ("path", "overwrite", "save_format"):
        values = [getattr(request, field) for request in requests]
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"Ranks name a different {field}: {show(values[0], 1000)} on rank 0 and "
                    f"{show(value, 1000)} on rank {rank}. Nothing was written."
                )
    is_sharded = any(request.is_sharded for request in requests)
    return Agreement(is_sharded, all(request.is_empty for request in requests))


def gathered(state: Mapping[Any, Any], group: Group) -> Gathered:
    """Brings to rank 0 the keys that only other ranks hold, and their values that differ."""
    holders: dict[str, Holders] = {}
    keys: dict[str, None] = {}  # Those of which any value has to be sent.
    files: list[bytes] = []

    def assign(all_digests: list[dict[str, Any]]) -> list[tuple[list[str], list[str]] | None]:
        """Tells each rank which keys to add to the state, and which to send beside it."""
        holders.update(holders_by_key(all_digests))
        owners = {key: rank for rank, found in [*enumerate(all_digests)][::-1] for key in found}
        orders: list[Any] = [([], []) for _ in all_digests]
        for rank, found in enumerate(all_digests):
            orders[rank][0].extend(key for key in found if 0 != rank == owners[key])
        for key, by_digest in holders.items():
            for ranks in list(by_digest.values())[1:]:
                orders[ranks[0]][1].append(key)
        keys.update((key, None) for order in orders for own_keys in order for key in own_keys)
        return orders if keys else [None] * len(orders)

    def pack() -> int:
        leaves = _values_of(state) if any(order) else {}
        added = [(_steps(leaves[key]), leaves[key].value) for key in order[0]]
        further = {key: (leaves[key].names, leaves[key].value) for key in order[1]}
        tensors = [part for part in reachable([added, further]) if isinstance(part, torch.Tensor)]
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        for values, protocol in ((added, 4), (further, 2)) if size <= LARGEST_GATHER else ():
            torch.save(compacted(values), buffer := io.BytesIO(), pickle_protocol=protocol)
            files.append(buffer.getvalue() if values else b"")
        return max(size, sum(map(len, files)))

    if group.size == 1:
        return Gathered(state, {}, {})
    order = group.step(lambda: {key: tuple(digest(v)) for key, v in flat_items(state)}, assign)
    if order is None:
        return Gathered(state, {}, {})
    group.step(pack, lambda sizes: _refuse_too_much(sum(sizes), keys))
    added_files, further_files = map(group.collect, files)
    whole = [state]

    def merge(_: object) -> None:
        loaded = (torch.load(io.BytesIO(f), "cpu", weights_only=False) for f in added_files if f)
        if additions := [pair for pairs in loaded for pair in pairs]:
            whole.append(_with_additions(state, additions, ()))

    group.step(first=merge)
    return Gathered(whole[-1], holders, {n: file for n, file in enumerate(further_files) if file})


def _steps(node: Node) -> list[tuple[Any, bool]]:
    """Each dict key or position on the way to a node, with whether it is a position."""
    parents = reversed(list(node.above()))
    return [(name, parent.kind is Kind.LIST) for name, parent in zip(node.names, parents)]


def _refuse_too_much(size: int, keys: Collection[str]) -> None:
    if size > LARGEST_GATHER:
        raise ValueError(
            "Nothing is sharded, so rank 0 writes one file, and only other ranks hold the values "
            f"of {listing(list(keys))}. That is more than the {LARGEST_GATHER >> 20} MiB that are "
            f"gathered. {USE_A_FOLDER}"
        )


def _with_additions(present: Any, additions: list[tuple[Any, Any]], above: tuple[Any, ...]) -> Any:
    """A copy of the container with each value added at the end of its `_steps`.

    >>> _with_additions({"a": 1}, [([("stage", False), (0, True)], 2)], ())
    {'a': 1, 'stage': [2]}
    """
    if present is ABSENT and not additions[0][0]:
        return additions[0][1]
    by_name: dict[Any, list[tuple[Any, Any]]] = {}
    for steps, value in additions:
        by_name.setdefault(steps[0][0] if steps else ABSENT, []).append((steps[1:], value))
    is_list = all(steps and steps[0][1] for steps, _ in additions)
    present = ([] if is_list else {}) if present is ABSENT else present
    if ABSENT in by_name or not isinstance(present, list if is_list else Mapping):
        raise ValueError(
            f"Ranks hold different structures under {show(flat(above))}. {USE_A_FOLDER}"
        )
    entries = dict(entries_of(present))
    changes = {
        name: _with_additions(entries.get(name, ABSENT), inner, (*above, name))
        for name, inner in by_name.items()
    }
    if is_list:
        entries |= changes
        return sequence_like(present, [entries.get(at, {}) for at in range(1 + max(entries))])
    return with_changes(present, changes)
