"""Unpickles without importing or calling anything that the pickle names."""

from __future__ import annotations

import _compat_pickle
import io
import pickle
from typing import Any

from .._text import cause
from . import scan

# Pickles instantiate what these return: nested classes, and dill's and cloudpickle's by value.
_MAKE_CLASSES = frozenset(
    {"getattr", "_create_type", "_load_type", "_builtin_type", "_make_skeleton_class"}
    | {"_make_skeleton_enum", "_class_setstate", "_create_namedtuple"}
)


class Foreign:
    """Takes the place of an object that only its own code could build.

    Each global becomes a subclass. It accepts whatever a pickle can do to an object, and keeps
    what it was given: `arguments` from its construction, and the rest in `additions`.
    """

    name = "object"
    arguments: tuple[Any, ...]
    additions: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.name.rpartition(".")[2] in _MAKE_CLASSES:
            return foreign(f"{cls.name}(...)")
        self = object.__new__(cls)
        self.arguments, self.additions = (*args, *kwargs.values()), []
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> Foreign:
        self._keep(*args)
        return self

    def _keep(self, *args: Any) -> None:
        self.additions += args

    __setstate__ = __setitem__ = append = extend = add = _keep


def foreign(name: str) -> type[Foreign]:
    return type("Foreign", (Foreign,), {"name": name})


class InertUnpickler(pickle.Unpickler):
    """Records the globals. A subclass may `resolve` some to harmless code of its own."""

    def __init__(self, data: Any, start: int = 0) -> None:
        self.framing = scan.check(data, start)
        self.globals: dict[str, Any] = {}
        super().__init__(io.BytesIO(data[start : self.framing.end]), encoding="utf-8")

    def resolve(self, name: str) -> Any:
        return foreign(name)

    def find_class(self, module: str, name: str) -> Any:
        if self.framing.protocol < 3:
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        name = f"{module}.{name}"
        if name not in self.globals:
            self.globals[name] = self.resolve(name)
        return self.globals[name]

    def persistent_load(self, identity: Any) -> Any:
        return Foreign()

    def load(self) -> Any:
        try:
            return super().load()
        except (pickle.UnpicklingError, MemoryError):
            raise
        except Exception as error:
            raise pickle.UnpicklingError(f"the pickle is damaged ({cause(error)})") from error


def globals_in(file: Any) -> set[str]:
    unpickler = InertUnpickler(file.read())
    unpickler.load()
    return set(unpickler.globals)
