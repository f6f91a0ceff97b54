"""The wrapt wrapper, made to pickle, copy and compile like the function inside it."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from .patch import Step


class Wrapper(wrapt.FunctionWrapper):
    """A wrapt wrapper that knows the place where it stands, as `module:attribute`."""

    def __init__(self, wrapped: Callable[..., Any], step: Step, path: str) -> None:
        super().__init__(wrapped, step)
        self._self_path = path

    def __getattribute__(self, name: str) -> Any:
        # Pickle finds a function by module and name, and only the wrapped place holds this one.
        if name == "__module__":
            return self._self_path.partition(":")[0]
        return super().__getattribute__(name)

    def __reduce_ex__(self, protocol: object) -> Any:
        if pkgutil.resolve_name(self._self_path) is self:
            return self._self_path.partition(":")[2]
        return pkgutil.resolve_name, (self._self_path,)

    def __reduce__(self) -> Any:
        return self.__reduce_ex__(2)

    def __copy__(self) -> Wrapper:
        return self

    def __deepcopy__(self, memo: object) -> Wrapper:
        return self


def wrap(wrapped: Callable[..., Any], step: Step, path: str) -> Wrapper:
    """The caller must keep the result alive, because TorchScript knows it by `id()`."""
    wrapper = Wrapper(wrapped, step, path)
    builtins: Any = sys.modules.get("torch.jit._builtins")
    if hasattr(builtins, "_find_builtin") and (operator := builtins._find_builtin(wrapped)):
        builtins._register_builtin(wrapper, operator)
    return wrapper
