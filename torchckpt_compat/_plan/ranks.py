"""The decisions that need every rank's plan. They ride on an exchange that the load has anyway."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from .._errors import CheckpointError, UnreadKeysWarning, UnreadTensorsWarning, warn
from .._formats.manifest import Manifest
from .._portable.keys import versions_of
from .._text import count, listing, show
from .._tree.per_rank import RANK_KEY, Rank
from . import drift, explain
from .optimizers import saved_optimizers
from .plan import LoadPlan, Subtree

_NUMBER = re.compile(r"[0-9]{1,9}")
Note = dict[str, Any]  # Builtins only: it is pickled between ranks.


def note(plan: LoadPlan) -> Note | None:
    """What a rank tells the coordinator, if anything."""
    subtrees = [vars(subtree) for subtree in plan.subtrees if subtree.extras]
    has_unread = plan.with_unread or plan.has_unread_tensors
    if not subtrees and not has_unread:
        return None
    root = plan.template.root
    return {
        "subtrees": subtrees,
        "with_unread": plan.with_unread,
        "taken": [node.key for node in plan.taken] if has_unread else [],
        "is_one_object": root.owner is not None or versions_of(root.value) is not None,
        "partial": plan.rules.partial,
    }


def settle(
    reads: Sequence[Collection[str]],
    notes: Sequence[Note | None],
    manifest: Manifest,
    ignore_drift: bool,
    alone_as: Rank | None = None,
) -> list[set[str]]:
    """Given the keys that each rank plans to read, returns those that it must leave to others.

    `alone_as` is for a rank that loads a file without the others of its job.
    """
    subtrees = [[Subtree(**fields) for fields in own["subtrees"]] if own else [] for own in notes]
    named: set[str] = set()  # The keys that some rank's template names.
    for keys, own_subtrees in zip(reads, subtrees):
        named.update(set(keys).difference(*(subtree.extras for subtree in own_subtrees)))
    dropped: list[set[str]] = [set() for _ in notes]
    read = set(named)
    for own_dropped, own, own_subtrees in zip(dropped, notes, subtrees):
        read.update(own["taken"] if own else ())
        for subtree in own_subtrees:
            own_dropped.update(_left_out(subtree, named, manifest, bool(own and own["partial"])))
            read.update(subtree.extras)
    if alone_as and alone_as.world_size > 1 and any(notes):
        read.update(_keys_of_other_ranks(read, manifest, alone_as))
    paths = dict.fromkeys(path for own in filter(None, notes) for path in own["with_unread"])
    _warn_about_unread(paths, read, manifest, ignore_drift)
    if any(notes) and not any(own["partial"] for own in filter(None, notes)):
        is_one_object = any(own["is_one_object"] for own in filter(None, notes))
        _warn_about_unread_tensors(read, manifest, is_one_object)
    return dropped


def refusal_on_one_rank(plan: LoadPlan) -> str | None:
    """What `settle` would raise if there were no other rank."""
    named = set(plan.reads).difference(*(subtree.extras for subtree in plan.subtrees))
    for subtree in plan.subtrees:
        sharded = set(filter(plan.manifest.is_sharded, subtree.extras))
        try:
            if subtree.surplus or not sharded.issubset(subtree.optional):
                _left_out(subtree, named, plan.manifest, partial=False)
        except RuntimeError as error:
            return str(error)
    return None


def _keys_of_other_ranks(read: set[str], manifest: Manifest, rank: Rank) -> Iterator[str]:
    """The keys that have another rank's number where the keys that are read have this one's."""

    def patterns(key: str) -> list[tuple[tuple[str, str], int]]:
        return [((key[: n.start()], key[n.end() :]), int(n[0])) for n in _NUMBER.finditer(key)]

    numbers: dict[tuple[str, str], set[int]] = {}
    for pattern, number in (found for key in read for found in patterns(key)):
        numbers.setdefault(pattern, set()).add(number)
    for key in manifest.entries.keys() - read:
        if any(n < rank.world_size and numbers.get(p) == {rank.number} for p, n in patterns(key)):
            yield key


def _left_out(subtree: Subtree, named: set[str], manifest: Manifest, partial: bool) -> set[str]:
    extras = subtree.extras
    theirs = named.intersection(extras)
    if subtree.was_empty and any(map(manifest.is_tensor, theirs)) and extras != [subtree.key]:
        return set(extras)  # As on a pipeline stage that has no part of this module.
    dropped = set() if subtree.was_empty else theirs
    if surplus := [key for key in subtree.surplus if key not in dropped]:
        if not partial:
            raise CheckpointError(
                f"The checkpoint has more entries under {show(subtree.key)} than the template has "
                f"objects to load them into: {listing(surplus)}."
            )
        dropped = dropped.union(surplus)
    sharded = [key for key in extras if key not in dropped and manifest.is_sharded(key)]
    if not sharded:
        return dropped
    message = (
        f"The template has no tensor for {listing(sharded)}, which the checkpoint holds in "
        f"shards. Filling {show(subtree.key)} would build each one whole on every rank. Take the "
        "template from torch.distributed.checkpoint.state_dict.get_state_dict, which creates "
        "the sharded tensors."
    )
    is_selection = set(subtree.optional).issuperset(sharded)
    if not (partial or is_selection):
        raise RuntimeError(message)
    warn(f"{message} They are not loaded.")
    return dropped.union(subtree.optional if is_selection else extras)


def _warn_about_unread(
    paths: Iterable[Any], read: set[str], manifest: Manifest, ignore_drift: bool
) -> None:
    unread: dict[str, None] = {}
    for top in filter(None, map(manifest.find, paths)):
        for node in top.walk():
            for name, child in node.children.items():
                if child.key is None or child.key in read or RANK_KEY.search(child.key):
                    continue
                if not (ignore_drift and drift.row(name, node.children, in_group=False)):
                    unread[child.key] = None
    if unread:
        warn(
            f"The checkpoint has {count(len(unread), 'key')} that no rank's template names, so "
            f"the load leaves out: {listing(list(unread))}. If that dict gains keys as the run "
            "goes on, wrap it in torchckpt_compat.opaque().",
            UnreadKeysWarning,
        )


def _warn_about_unread_tensors(read: set[str], manifest: Manifest, is_one_object: bool) -> None:
    """Leaving out a whole top-level entry, or a whole optimizer, is a choice."""
    tensors = [key for key in manifest.entries if key not in read and manifest.is_tensor(key)]
    if not tensors:
        return
    paths = [manifest.path(key) for key in read if key in manifest.entries]
    top_level = 0 if is_one_object else 1
    partly_read = {path[:depth] for path in paths for depth in range(top_level, len(path))}
    unread: list[str] = []
    moments: list[str] = []
    optimizers = {key: top for top, keys in saved_optimizers(manifest).items() for key in keys}
    for key in tensors:
        top = optimizers.get(key, manifest.path(key)[:top_level])
        if top in partly_read and 0 not in manifest.entries[key].shape and not RANK_KEY.search(key):
            (moments if key in optimizers else unread).append(key)
    if unread or moments:
        warn(explain.unread_tensors_message(unread, moments), UnreadTensorsWarning)
