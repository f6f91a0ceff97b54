"""The decisions that need every rank's plan. They ride on the exchange that DCP already makes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import UnreadKeysWarning, warn
from .._text import count, listing, show
from . import drift
from .match import Match
from .saved import Saved

_TAG = "torchckpt_compat"
Note = dict[str, Any]  # Builtins only: it is pickled between ranks.


def wrap(plan: Any, message: Any) -> Any:
    plan.planner_data = {_TAG: message, "own": plan.planner_data}
    return plan


def unwrap(plan: Any) -> Any:
    """Takes our message off a plan, and returns it or None."""
    data = getattr(plan, "planner_data", None)
    if not (type(data) is dict and _TAG in data):
        return None
    plan.planner_data = data["own"]
    return data[_TAG]


def note(match: Match, skipped: Iterable[str], partial: bool) -> Note | None:
    """What a rank tells the coordinator, if anything."""
    sites = [(site.key, site.was_empty, site.extras) for site in match.sites if site.extras]
    if not sites and not match.namespaces:
        return None
    return {
        "sites": sites,
        "namespaces": match.namespaces,
        "skipped": list(skipped) if match.namespaces else [],
        "partial": partial,
    }


def settle(
    plans: Sequence[Any], notes: Sequence[Note | None], saved: Saved, drifted_keys: bool
) -> list[set[str]]:
    """For each rank, the extra keys that it must not read after all."""
    named: set[str] = set()
    for plan, own in zip(plans, notes):
        extras = {key for _, _, keys in (own["sites"] if own else ()) for key in keys}
        named.update({item.storage_index.fqn for item in plan.items} - extras)
    dropped = [decide(own, named, saved) if own else set() for own in notes]

    read = set(named)
    for own in filter(None, notes):
        read.update(own["skipped"], *(keys for _, _, keys in own["sites"]))
    paths = dict.fromkeys(path for own in filter(None, notes) for path in own["namespaces"])
    _warn_about_unread(paths, read, saved, drifted_keys)
    return dropped


def decide(own: Note, named: set[str], saved: Saved) -> set[str]:
    dropped: set[str] = set()
    for key, was_empty, extras in own["sites"]:
        theirs = [extra for extra in extras if extra in named]
        if was_empty and any(map(saved.is_tensor, theirs)) and extras != [key]:
            dropped.update(extras)  # As on a pipeline stage that has no part of this module.
            continue
        mine = [extra for extra in extras if was_empty or extra not in named]
        dropped.update(set(extras).difference(mine))
        if sharded := [extra for extra in mine if saved.is_sharded(extra)]:
            message = (
                f"The template has no tensor for {listing(sharded)}, which the checkpoint holds "
                f"in shards. Filling {show(key)} would build each one whole on every rank. Take "
                "the template from torch.distributed.checkpoint.state_dict.get_state_dict, which "
                "creates the sharded tensors."
            )
            if not own["partial"]:
                raise RuntimeError(message)
            warn(f"{message} It was left as it is.")
            dropped.update(extras)
    return dropped


def _warn_about_unread(
    paths: Iterable[Any], read: set[str], saved: Saved, drifted_keys: bool
) -> None:
    unread: dict[str, None] = {}
    for top in filter(None, map(saved.find, paths)):
        for place in top.walk():
            for name, child in place.children.items():
                if child.item is None or child.item in read:
                    continue
                if not (drifted_keys and drift.row(name, place.children, in_group=False)):
                    unread[child.item] = None
    if unread:
        warn(
            f"The checkpoint has {count(len(unread), 'key')} that no rank's template names, so "
            f"the load leaves out: {listing(list(unread))}. If that dict gains keys as the run "
            "goes on, wrap it in torchckpt_compat.opaque().",
            UnreadKeysWarning,
        )
