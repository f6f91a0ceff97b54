"""Chooses this rank's share of a value that was saved with `per_rank`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._text import count, show
from .._tree.per_rank import RANK_KEY
from .._tree.tree import Node
from .plan import LoadPlan


def saved_key_for_this_rank(plan: LoadPlan, node: Node, saved_keys: Sequence[Any]) -> str | None:
    """The key of this rank's value among the saved ones, or "" if there is just one value.

    None means that there is none, and the plan then says whether that stops the load.
    """
    rank = plan.rules.rank
    matches = [RANK_KEY.fullmatch(key) if isinstance(key, str) else None for key in saved_keys]
    sizes = {int(match[2]) for match in matches if match} if all(matches) else set()
    if sizes and (rank is None or rank.key in saved_keys):
        return rank.key if rank else saved_keys[0]
    if rank is None or (not sizes and rank.world_size == 1):
        return ""
    if node.value.on_resize == "keep" or plan.rules.partial:
        plan.resized.append(node.key)
        return None
    saved = f"for each of {count(min(sizes), 'rank')}" if sizes else "once, without per_rank()"
    saved = "only by other ranks" if sizes == {rank.world_size} else saved
    plan.refusal = (
        f"{show(node.key)} was saved {saved}, and this is rank {rank.number} of {rank.world_size}. "
        'To keep the live value in that case, use per_rank(value, on_resize="keep").'
    )
    return None
