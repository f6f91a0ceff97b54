"""A file that numpy 2 wrote names modules that numpy 1 does not have."""

from __future__ import annotations

import pickle
from types import SimpleNamespace
from typing import Any

from .._engine.patch import Patch
from .._engine.report import acted
from .._pickling.moved import MovedAwareUnpickler
from .._text import show
from ._calls import Args, Kwargs, Wrapped, argument, replaced


class _Unpickler(MovedAwareUnpickler):
    def found_elsewhere(self, module: str, name: str) -> None:
        acted(PATCH.name, f"found {show(module)}.{show(name)} under its other name")


_PICKLE = SimpleNamespace(Unpickler=_Unpickler, load=pickle.load, __name__="pickle")


def _load(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """`weights_only=True` passes another module, which stays as it is."""
    if argument(args, kwargs, 2, "pickle_module") is pickle:
        args, kwargs = replaced(args, kwargs, 2, "pickle_module", _PICKLE)
    return wrapped(*args, **kwargs)


PATCH = Patch(
    name="moved_modules",
    wraps={"torch.serialization:_load": _load, "torch.serialization:_legacy_load": _load},
)
