"""What a cast from a saved dtype to the template's can lose."""

from __future__ import annotations

import functools
from typing import Any

import torch

_CHUNK = 1 << 20  # Elements that are examined at a time.


@functools.cache
def is_narrowing(saved: Any, target: Any) -> bool:
    """Whether some value of the saved dtype has no exact counterpart in the target's."""
    if saved == target or saved == torch.bool or None in (_limits(saved), _limits(target)):
        return False
    if can_overflow(saved, target) or (saved.is_complex and not target.is_complex):
        return True
    if _is_whole(saved):
        return not _is_whole(target) and torch.iinfo(saved).max > 2 / torch.finfo(target).eps
    return torch.finfo(target).eps > torch.finfo(saved).eps


@functools.cache
def can_overflow(saved: Any, target: Any) -> bool:
    """Whether a value can come out as another altogether. Rounding does not count."""
    own, other = _limits(saved), _limits(target)
    if own is None or other is None or (saved, target) == (torch.float32, torch.bfloat16):
        return False
    loses_fractions = _is_whole(target) and not _is_whole(saved)
    return loses_fractions or own[0] < other[0] or own[1] > other[1]


def overflows(values: Any, target: Any) -> bool:
    """Whether a cast of these values overflows, wraps or cuts off a fraction."""
    if not can_overflow(values.dtype, target) or values.is_complex():
        return False
    low, high = _limits(target) or (0, 0)
    for part in values.detach().reshape(-1).split(_CHUNK):
        part = part.to("cpu", torch.float64)
        is_outside = (part < low) | (part > high)
        is_lost = (
            is_outside | (part != part.trunc())
            if _is_whole(target)
            else is_outside & part.isfinite()
        )
        if is_lost.any():
            return True
    return False


def _is_whole(dtype: Any) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


@functools.cache
def _limits(dtype: Any) -> tuple[float, float] | None:
    """None for quantized and packed dtypes, which are not cast."""
    if dtype == torch.bool:
        return 0, 1
    try:
        info = torch.iinfo(dtype) if _is_whole(dtype) else torch.finfo(dtype)
        return None if str(dtype).startswith("torch.q") else (float(info.min), float(info.max))
    except (TypeError, RuntimeError):
        return None
