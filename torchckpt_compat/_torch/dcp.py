"""The inner parts of `torch.distributed.checkpoint`. Callers have imported it already."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .tensors import is_a


def consolidated_keys(planner: Any) -> Callable[[str], bool] | None:
    """Tells which keys torch's planner for loads without a template wants. None for any other."""
    if not is_a(planner, "_EmptyStateDictLoadPlanner"):
        return None
    if getattr(planner, "keys", None) is None:
        return lambda key: True
    return lambda key: planner._should_include_key(key, planner.metadata)


def is_torchs_own(kind: type) -> bool:
    """Whether the class is one of torch's own for local files or for fsspec."""
    package, _, module = kind.__module__.rpartition(".")
    is_storage = module in ("filesystem", "_fsspec_filesystem", "fsspec_filesystem", "fsspec")
    return is_storage and package == "torch.distributed.checkpoint"
