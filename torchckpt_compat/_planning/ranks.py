"""The decisions that need every rank's plan. They ride on the exchange that DCP already makes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import UnreadKeysWarning, warn
from .._text import count, listing, show
from . import drift
from .outcome import Match, Site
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
    sites = [vars(site) for site in match.sites if site.extras]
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
        extras = {key for site in (own["sites"] if own else ()) for key in site["extras"]}
        named.update({item.storage_index.fqn for item in plan.items} - extras)
    dropped: list[set[str]] = [set() for _ in notes]
    for keys, own in zip(dropped, notes):
        for site in own["sites"] if own else ():
            keys.update(_left_out(Site(**site), named, saved, bool(own and own["partial"])))

    read = set(named)
    for own in filter(None, notes):
        read.update(own["skipped"], *(site["extras"] for site in own["sites"]))
    paths = dict.fromkeys(path for own in filter(None, notes) for path in own["namespaces"])
    _warn_about_unread(paths, read, saved, drifted_keys)
    return dropped


def _left_out(site: Site, named: set[str], saved: Saved, partial: bool) -> set[str]:
    """`named` holds the keys that some rank's template names."""
    theirs = {key for key in site.extras if key in named}
    if site.was_empty and any(map(saved.is_tensor, theirs)) and site.extras != [site.key]:
        return set(site.extras)  # As on a pipeline stage that has no part of this module.
    dropped = set() if site.was_empty else theirs
    sharded = [key for key in site.extras if key not in dropped and saved.is_sharded(key)]
    if not sharded:
        return dropped
    message = (
        f"The template has no tensor for {listing(sharded)}, which the checkpoint holds in "
        f"shards. Filling {show(site.key)} would build each one whole on every rank. Take the "
        "template from torch.distributed.checkpoint.state_dict.get_state_dict, which creates "
        "the sharded tensors."
    )
    is_selection = set(site.optional).issuperset(sharded)
    if not (partial or is_selection):
        raise RuntimeError(message)
    warn(f"{message} They are not loaded.")
    return dropped.union(site.optional if is_selection else site.extras)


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
