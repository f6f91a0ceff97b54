"""The patches on the pickles inside `torch.save` and `torch.load`."""

from __future__ import annotations

import pickle
import threading
from types import SimpleNamespace
from typing import Any

import torch

from .._engine.attach import is_acting
from .._engine.call import acted
from .._engine.patch import Patch
from .._pickling import reader, writer
from .._pickling.unpicklers import MovedAwareUnpickler, globals_in, peek_protocol, usable_here
from .._text import show
from .calls import (
    Args,
    Kwargs,
    Wrapped,
    argument,
    is_given,
    replaced,
    saved_by_torch,
    with_patches_frozen,
)
from .dcp_save import AROUND_SAVE

_call = threading.local()


def _mark_ordinary(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Only here can a default protocol be told from an explicit one.

    The arguments pass unchanged, for the sake of other libraries' wrappers below this one.
    """
    named = {**getattr(wrapped, "keywords", {}), **kwargs}  # It may be a `functools.partial`.
    if is_given(args, named, 3, "pickle_protocol") or saved_by_torch():
        return wrapped(*args, **kwargs)
    _call.ordinary = True
    try:
        return wrapped(*args, **kwargs)
    finally:
        _call.ordinary = False


def _write_protocol_5(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Takes over a save that `_mark_ordinary` has seen begin with the default protocol."""
    ordinary, _call.ordinary = getattr(_call, "ordinary", False), False
    if not (ordinary and writer.can_steer(args) and args[3] == 2):
        return wrapped(*args, **kwargs)
    outcome = writer.save(wrapped, args, kwargs, ordinary=True)
    if outcome.native:
        acted("pickle_protocol_5", "saved with protocol 5 and its own opcodes")
        writer.warn_about_readers("holds 64 MiB or more of arrays, bytes and text outside tensors")
    elif outcome.relabelled:
        acted(
            "pickle_protocol_5", "saved with protocol 5, using the opcodes that stock torch reads"
        )
    return None


# `torch.save` writes protocol 2, which inflates binary data and holds nothing above 4 GiB.
PICKLE_PROTOCOL_5 = Patch(
    upstream="https://github.com/pytorch/pytorch/issues/118092",
    wraps={
        "torch:save": _mark_ordinary,
        "torch.serialization:_save": _write_protocol_5,
        "torch.serialization:_legacy_save": _write_protocol_5,
    },
)


def _write_large(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    if not writer.can_steer(args) or _is_bare_tensor(args[0]):
        return wrapped(*args, **kwargs)
    if writer.save(wrapped, args, kwargs, ordinary=False).native:
        acted(
            "large_pickles", f"saved with protocol 5, as protocol {args[3]} cannot hold the object"
        )
        if not saved_by_torch():
            writer.warn_about_readers(f"holds a value that is too large for protocol {args[3]}")
    return None


def _is_bare_tensor(value: object) -> bool:
    return type(value) is torch.Tensor and not vars(value)


# Below protocol 4, bytes, text or an array above 4 GiB overflow, also as a DCP value.
LARGE_PICKLES = Patch(
    wraps={
        "torch.serialization:_save": _write_large,
        "torch.serialization:_legacy_save": _write_large,
    },
    wraps_if_present=AROUND_SAVE,
)


def _prepare(wrapped: Wrapped, unpickler: Any, args: Args, kwargs: Kwargs) -> None:
    """Has torch's safe unpickler read a pickle of protocol 3 to 5 through `reader`."""
    wrapped(*args, **kwargs)
    file = argument(args, kwargs, 0, "file")
    protocol = peek_protocol(file)
    if protocol not in reader.PROTOCOLS:
        return

    def load() -> Any:
        del unpickler.load  # The cycle would keep the loaded tensors alive.
        value = reader.load(unpickler, file)
        if "persistent_load" in vars(unpickler):  # Not one of the old format's header pickles.
            acted("safe_load", f"read a protocol {protocol} pickle with weights_only=True")
        return value

    unpickler.load = load


def _list_globals(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    file = argument(args, kwargs, 0, "file")
    if peek_protocol(file) not in reader.PROTOCOLS:
        return wrapped(*args, **kwargs)
    return globals_in(file)


# `weights_only=True` refuses the opcodes of pickle protocols 3 to 5.
SAFE_LOAD = Patch(
    probe=reader.stock_refuses_protocol_5,
    upstream="https://github.com/pytorch/pytorch/issues/118092",
    wraps={"torch._weights_only_unpickler:Unpickler.__init__": _prepare},
    wraps_if_present={
        "torch._weights_only_unpickler:get_globals_in_pkl": _list_globals,
        # Unlike a zip file, the old format has several pickles.
        "torch.serialization:_legacy_load": with_patches_frozen,
    },
)


class _Unpickler(MovedAwareUnpickler):
    """Finds moved classes for `moved_modules`, and another system's paths for `portable_load`."""

    def find_class(self, module: str, name: str) -> Any:
        finder = MovedAwareUnpickler if is_acting("moved_modules") else pickle.Unpickler
        found = finder.find_class(self, module, name)
        if (usable := usable_here(found)) is found or not is_acting("portable_load"):
            return found
        acted("portable_load", f"loaded each {found.__name__} as a {usable.__name__}")
        return usable

    def found_elsewhere(self, module: str, name: str) -> None:
        acted("moved_modules", f"found {show(module)}.{show(name)} under its other name")


_PICKLE = SimpleNamespace(Unpickler=_Unpickler, load=pickle.load, __name__="pickle")


def _find_classes(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """`weights_only=True` passes another module, which stays as it is."""
    if argument(args, kwargs, 2, "pickle_module") is pickle:
        args, kwargs = replaced(args, kwargs, 2, "pickle_module", _PICKLE)
    return wrapped(*args, **kwargs)


FIND_CLASSES = {
    "torch.serialization:_load": _find_classes,
    "torch.serialization:_legacy_load": _find_classes,
}

# A file that numpy 2 wrote names modules that numpy 1 does not have.
MOVED_MODULES = Patch(wraps=FIND_CLASSES)
