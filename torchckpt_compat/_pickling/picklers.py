"""Builds the real pickler, from whichever class the caller's `pickle_module` provides."""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

_ZERO_COPY_FROM = 64 << 10


def ndarray_type() -> Any:
    """None if numpy was never imported, in which case no array exists."""
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def new_pickler(
    base: type, file: Any, protocol: int, persistent_id: Callable[[Any], Any], modern_names: bool
) -> Any:
    """With `modern_names`, protocol 2 writes `builtins` rather than Python 2's `__builtin__`.

    Readers translate the old names only in a stream that is labelled protocol 2.
    """
    kind: Any = _subclass(base, protocol == 5)
    pickler = kind.__new__(kind)
    pickler.persistent_id = persistent_id  # The C pickler looks this up once, in `__init__`.
    pickler.__init__(file, protocol=protocol)
    if modern_names and isinstance(pickler, pickle.Pickler):
        # cloudpickle takes no `fix_imports`, and the C pickler has no attribute for it.
        table = getattr(pickler, "dispatch_table", None)
        pickle.Pickler.__init__(pickler, file, protocol, fix_imports=False)
        if table is not None:
            pickler.dispatch_table = table
    elif modern_names:
        pickler.fix_imports = False
    pickler.persistent_id = persistent_id  # From Python 3.13.1, `__init__` resets it.
    return pickler


@functools.lru_cache(maxsize=32)
def _subclass(base: type, native: bool) -> type:
    inherited = getattr(base, "reducer_override", None)

    def reducer_override(self: Any, value: Any) -> Any:
        reduced = NotImplemented if inherited is None else inherited(self, value)
        if reduced is NotImplemented and type(value) is ndarray_type():
            custom = type(value) in getattr(self, "dispatch_table", copyreg.dispatch_table)
            return NotImplemented if custom else _reduce_array(value)
        return reduced

    members: dict[str, Any] = {"persistent_id": None}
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
