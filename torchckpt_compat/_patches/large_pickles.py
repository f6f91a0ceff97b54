"""Below protocol 4, bytes, text or an array above 4 GiB overflow, also as a DCP value."""

from __future__ import annotations

from typing import Any

import torch

from .._engine.patch import Patch
from .._engine.report import acted
from .._pickling import writer
from ._calls import Args, Kwargs, Wrapped, saved_by_torch
from ._saving import AROUND_SAVE


def _write(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    if not writer.can_steer(args) or _is_bare_tensor(args[0]):
        return wrapped(*args, **kwargs)
    if writer.save(wrapped, args, kwargs, ordinary=False).native:
        acted(PATCH.name, f"saved with protocol 5, as protocol {args[3]} cannot hold the object")
        if not saved_by_torch():
            writer.warn_about_readers(f"holds a value that is too large for protocol {args[3]}")
    return None


def _is_bare_tensor(value: object) -> bool:
    return type(value) is torch.Tensor and not vars(value)


PATCH = Patch(
    name="large_pickles",
    wraps={"torch.serialization:_save": _write, "torch.serialization:_legacy_save": _write},
    wraps_if_present=AROUND_SAVE,
)
