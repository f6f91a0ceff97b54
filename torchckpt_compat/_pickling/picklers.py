"""Builds the real pickler, from whichever class the caller's `pickle_module` provides."""

from __future__ import annotations

import _compat_pickle
import copyreg
import functools
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

_ZERO_COPY_FROM = 64 << 10
_KNOWN = frozenset({"pickle", "_pickle", "cloudpickle", "dill"})
_OLD_MODULES = {
    *_compat_pickle.REVERSE_IMPORT_MAPPING.values(),
    *(module for module, _ in _compat_pickle.REVERSE_NAME_MAPPING.values()),
}
PYTHON_2_NAME = re.compile(f"c({'|'.join(map(re.escape, _OLD_MODULES))})\n".encode())


def ndarray_type() -> Any:
    """None if numpy was never imported, in which case no array exists."""
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def build(kind: Any, file: Any, protocol: int, persistent_id: Callable[[Any], Any]) -> Any:
    pickler = kind.__new__(kind)
    pickler.persistent_id = persistent_id  # The C pickler looks this up once, in `__init__`.
    pickler.__init__(file, protocol=protocol)
    pickler.persistent_id = persistent_id  # From Python 3.13.1, `__init__` resets it.
    return pickler


def use_modern_names(pickler: Any, file: Any) -> bool:
    """Makes protocol 2 write `builtins` rather than Python 2's `__builtin__`, if that is safe.

    Readers translate the old names only in a stream that is labelled protocol 2.
    """
    for name in ("__init__", "dump"):
        owner = next(kind for kind in type(pickler).__mro__ if name in vars(kind))
        if _KNOWN.isdisjoint(owner.__module__.split(".")):
            return False  # It may have chosen another file or protocol.
    if not isinstance(pickler, pickle.Pickler):
        pickler.fix_imports = False
        return True
    # cloudpickle takes no `fix_imports`, and the C pickler has no attribute for it.
    kept = {name: getattr(pickler, name, None) for name in ("dispatch_table", "persistent_id")}
    pickle.Pickler.__init__(pickler, file, 2, fix_imports=False)
    for name, value in kept.items():
        if value is not None:
            setattr(pickler, name, value)
    return True


@functools.lru_cache(maxsize=32)
def subclass(base: type, native: bool, as_torch_does: bool) -> type:
    """dill writes other bytes for a subclass from another module, which torch makes from 2.5."""
    inherited = getattr(base, "reducer_override", None)

    def reducer_override(self: Any, value: Any) -> Any:
        reduced = NotImplemented if inherited is None else inherited(self, value)
        if reduced is NotImplemented and type(value) is ndarray_type():
            custom = type(value) in getattr(self, "dispatch_table", copyreg.dispatch_table)
            return NotImplemented if custom else _reduce_array(value)
        return reduced

    members: dict[str, Any] = {"persistent_id": None}
    members["__module__"] = __name__ if as_torch_does else base.__module__
    if native:
        members["reducer_override"] = reducer_override
    return type(base.__name__, (base,), members)


def _reduce_array(array: Any) -> Any:
    """Reduces as protocol 2 does, but without copying the data.

    Numpy's own protocol 5 form calls `_frombuffer`, which the allow-lists of Trainer and
    accelerate lack. A read-only `PickleBuffer` is written as plain bytes.
    """
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    if array.dtype.hasobject or array.nbytes < _ZERO_COPY_FROM:
        return array.__reduce__()
    rebuild, arguments, (version, *_) = type(array)(0).__reduce__()
    data = memoryview((array.T if fortran else array).ravel().view("u1")).toreadonly()
    return (
        rebuild,
        arguments,
        (version, array.shape, array.dtype, fortran, pickle.PickleBuffer(data)),
    )
