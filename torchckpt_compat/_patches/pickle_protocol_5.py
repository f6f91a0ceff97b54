"""`torch.save` writes protocol 2, which inflates binary data and holds nothing above 4 GiB."""

from __future__ import annotations

import threading
from typing import Any

from .._engine import scopes
from .._engine.patch import Patch
from .._engine.report import acted
from .._pickling import writer
from ._calls import Args, Kwargs, Wrapped, is_given, saved_by_torch

_call = threading.local()


def _mark_ordinary(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Only here can a default protocol be told from an explicit one.

    The arguments pass unchanged, for the sake of other libraries' wrappers below this one.
    """
    named = {**getattr(wrapped, "keywords", {}), **kwargs}  # It may be a `functools.partial`.
    if is_given(args, named, 3, "pickle_protocol") or saved_by_torch():
        return wrapped(*args, **kwargs)
    with scopes.freeze_for_thread():
        _call.ordinary = True
        try:
            return wrapped(*args, **kwargs)
        finally:
            _call.ordinary = False


def _write(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    ordinary, _call.ordinary = getattr(_call, "ordinary", False), False
    if not (ordinary and writer.can_steer(args) and args[3] == 2):
        return wrapped(*args, **kwargs)
    outcome = writer.save(wrapped, args, kwargs, ordinary=True)
    if outcome.native:
        acted(PATCH.name, "saved with protocol 5 and its own opcodes")
        writer.warn_about_readers("holds 64 MiB or more of arrays, bytes and text outside tensors")
    elif outcome.relabelled:
        acted(PATCH.name, "saved with protocol 5, using the opcodes that stock torch reads")
    return None


PATCH = Patch(
    name="pickle_protocol_5",
    upstream="https://github.com/pytorch/pytorch/issues/118092",
    wraps={
        "torch:save": _mark_ordinary,
        "torch.serialization:_save": _write,
        "torch.serialization:_legacy_save": _write,
    },
)
