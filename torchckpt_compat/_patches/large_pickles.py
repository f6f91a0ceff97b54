"""Below protocol 4, bytes, text or an array above 4 GiB overflow, also as a DCP value."""

from __future__ import annotations

from typing import Any

import torch

from .._engine import scopes
from .._engine.patch import Patch
from .._engine.report import acted
from .._pickling import writer
from ._calls import DCP, Args, Kwargs, Wrapped, saved_by_torch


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


def _pin(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """A DCP save writes in threads, which must find the patch on until it ends."""
    with scopes.pin_for_all_threads(PATCH.name):
        return wrapped(*args, **kwargs)


def _pin_until_done(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    pin = scopes.pin_for_all_threads(PATCH.name).open()
    try:
        result = wrapped(*args, **kwargs)
    except BaseException:
        pin.close()
        raise
    future: Any = getattr(result, "upload_completion", result)
    if hasattr(future, "add_done_callback"):
        future.add_done_callback(lambda _: pin.close())
    else:
        pin.close()
    return result


PATCH = Patch(
    name="large_pickles",
    wraps={"torch.serialization:_save": _write, "torch.serialization:_legacy_save": _write},
    wraps_if_present={
        f"{DCP}.state_dict_saver:_save_state_dict": _pin,
        f"{DCP}:async_save": _pin_until_done,
    },
)
