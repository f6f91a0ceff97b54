"""The objects that a `torch.load` without `weights_only` builds as data, once torch has refused."""

from __future__ import annotations

import pathlib
import weakref
from argparse import Namespace
from typing import Any

from . import arrays
from .unpicklers import usable_here

_PATHS = {
    f"{module}.{name}": usable_here(getattr(pathlib, name))
    for module in ("pathlib", "pathlib._local")
    for name in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
}
# Protocol 2 calls these for the bytes of an empty array.
_EMPTY = {"argparse.Namespace": Namespace, "builtins.bytes": bytes, "__builtin__.bytes": bytes}
_NEED_A_STATE = {"numpy.dtype", *arrays.RECONSTRUCT}


class _Unbuilt:
    """A global, or a call of one that still waits for its state. Torch can do nothing with it."""

    def __init__(self, name: str, arguments: tuple[Any, ...] | None) -> None:
        self.name, self.arguments = name, arguments
        self.additions: list[Any] = []


class PlainObjects:
    """Builds numeric numpy values, `argparse.Namespace` and paths for one pickle.

    Nothing that the pickle names is imported or called. `refusal` is raised for anything else
    that the pickle does with these globals.
    """

    NAMES = frozenset({*_PATHS, *_EMPTY, *_NEED_A_STATE, *arrays.NUMPY_FUNCTIONS, "numpy.ndarray"})

    def __init__(self, refusal: Exception) -> None:
        self._refusal = refusal
        self._unbuilt: weakref.WeakSet[_Unbuilt] = weakref.WeakSet()

    def named(self, name: str, arguments: tuple[Any, ...] | None = None) -> _Unbuilt:
        """What takes the place of one of the `NAMES`, or with `arguments` of its result."""
        self._unbuilt.add(unbuilt := _Unbuilt(name, arguments))
        return unbuilt

    def owns(self, target: object) -> bool:
        """Whether it is for this class to call or fill the target."""
        return type(target) in (_Unbuilt, Namespace)

    def call(self, target: Any, arguments: Any) -> Any:
        """What a call of the global gives: its object, or a stand-in that waits for a state."""
        if type(target) is not _Unbuilt or target.arguments is not None:
            raise self._refusal
        name = target.name
        try:
            if name in _NEED_A_STATE:
                return self.named(name, tuple(arguments))
            if name in arrays.NUMPY_FUNCTIONS:
                return arrays.NUMPY_FUNCTIONS[name](*arguments)
            if name in _PATHS and all(type(part) is str for part in arguments):
                return _PATHS[name](*arguments)
            if name in _EMPTY and not arguments:
                return _EMPTY[name]()
        except arrays.NOT_NUMERIC:
            pass
        raise self._refusal

    def fill(self, target: Any, state: Any) -> Any:
        """Returns the finished object."""
        if type(target) is Namespace and type(state) is dict:
            vars(target).update(state)
            return target
        if type(target) is _Unbuilt and target.arguments is not None:
            target.additions = [state]
            build = arrays.numeric_dtype if target.name == "numpy.dtype" else arrays.reconstructed
            try:
                return build(target)
            except arrays.NOT_NUMERIC:
                pass
        raise self._refusal

    def require_all_built(self) -> None:
        """Refuses a result that holds a stand-in, as when a class itself was saved.

        Once the unpickler's memo is empty, only the result can keep one alive.
        """
        if self._unbuilt:
            raise self._refusal
