"""Runs torch's `_save` or `_legacy_save` with a pickler that can change protocol.

Both take (object, destination, pickle module, protocol). The first attempt pickles into memory
and gives up once it meets too much data. The second calls torch afresh, so the destination never
holds half an object, and torch forgets the storages that the first attempt showed it.
"""

from __future__ import annotations

import array
import io
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from .._errors import warn
from .._tree.opaque import Opaque
from .._tree.stateful import as_plain_data
from . import picklers

NATIVE_FROM = 64 << 20
OVERFLOW_FROM = 1 << 32

# Torch's `persistent_id` returns None for these. Not asking it pays for the measuring.
_NEVER_STORAGE = frozenset(
    {int, float, bool, type(None), tuple, list, dict, OrderedDict, FunctionType, torch.Tensor}
)
PersistentId = Callable[[Any], Any]
Save = Callable[..., None]


class _TooLarge(Exception):
    pass


class _MetOpaque(Exception):
    pass


class Outcome(NamedTuple):
    native: bool  # It needed protocol 5's own opcodes.
    relabelled: bool


def can_steer(args: tuple[Any, ...]) -> bool:
    """Whether the call has a binary protocol, and a pickler derived from Python's own."""
    if len(args) < 4 or args[3] not in (1, 2, 3, 4, 5):
        return False
    pickler = getattr(args[2], "Pickler", None)
    return isinstance(pickler, type) and issubclass(pickler, (pickle.Pickler, pickle._Pickler))


def warn_about_readers(reason: str) -> None:
    warn(
        f"This checkpoint {reason}, so it uses the opcodes of pickle protocol 5. "
        "A reader needs `import torchckpt_compat` or `weights_only=False`."
    )


def save(stock: Save, args: tuple[Any, ...], kwargs: dict[str, Any], ordinary: bool) -> Outcome:
    """An ordinary save is labelled protocol 5. Any other gives stock's bytes, if stock can."""
    value, destination, module, protocol, *rest = args
    native = unwrapped = False
    while True:
        attempt = _Attempt(module, 5 if native else protocol, ordinary and not native, native)
        attempt.stop_at_opaque = not unwrapped
        try:
            stock(value, destination, attempt, attempt.protocol, *rest, **kwargs)
            return Outcome(native, attempt.relabelled)
        except _MetOpaque:
            value, unwrapped = as_plain_data(value), True
        except (_TooLarge, OverflowError, struct.error):  # The last is Python's own pickler's.
            if attempt.protocol >= 4 or attempt.written:
                raise
            native = True


class _Attempt:
    """Stands in for the caller's pickle module during one call of torch."""

    def __init__(self, module: Any, protocol: int, relabel: bool, native: bool) -> None:
        self.module, self.protocol, self.relabel, self.native = module, protocol, relabel, native
        self.relabelled = False
        self.stop_at_opaque = True
        self.written = False
        self._headers: list[bytes] = []

    @property
    def Pickler(self) -> type:
        """Torch subclasses this or sets `persistent_id` on it, depending on the release."""
        attempt = self

        class Pickler:
            persistent_id: PersistentId

            def __init__(self, file: Any, protocol: int) -> None:
                self._file = file

            def dump(self, value: Any) -> None:
                subclassed = type(self).__module__ != __name__
                try:
                    attempt.dump_object(value, self._file, self.persistent_id, subclassed)
                finally:
                    if subclassed:  # A class lives until a collection, and this holds the storages.
                        type(self).persistent_id = None  # type: ignore[assignment]

        return Pickler

    def dump(self, value: Any, file: Any, protocol: int) -> None:
        """The old format puts small pickles around the object's. Those before it wait for it."""
        buffer = io.BytesIO()
        self.module.dump(value, buffer, protocol=protocol)
        self._label(buffer)
        if self.written:
            file.write(buffer.getvalue())
        else:
            self._headers.append(buffer.getvalue())

    def dump_object(
        self, value: Any, file: Any, persistent_id: PersistentId, subclassed: bool
    ) -> None:
        buffer = io.BytesIO() if self._headers else file  # Without headers, torch's own buffer.
        kind = picklers.subclass(self.module.Pickler, self.native, subclassed)
        pickler = picklers.build(kind, buffer, self.protocol, self._watch(persistent_id))
        is_modern = self.relabel and picklers.use_modern_names(pickler, buffer)
        pickler.dump(value)
        self.relabelled = self._label(buffer, is_modern)
        self.written = True
        if buffer is not file:
            file.write(b"".join(self._headers))
            file.write(buffer.getvalue())

    def _label(self, buffer: io.BytesIO, is_modern: bool = False) -> bool:
        """A pickler of the user's own may have written something else, which must stay as it is."""
        with buffer.getbuffer() as view:
            fits = self.relabel and bytes(view[:2]) == b"\x80\x02"
            if fits and (is_modern or not picklers.PYTHON_2_NAME.search(view)):
                view[1] = 5
                return True
        return False

    def _watch(self, persistent_id: PersistentId) -> PersistentId:
        """The pickler shows every object to `persistent_id` first, so sizes are measured there."""
        seen: set[int] = set()  # The pickler's memo keeps these objects alive.
        measure = (_Total() if self.relabel else _Largest(self.protocol)).measure
        stop_at_opaque = self.stop_at_opaque
        sized = {str, bytes, bytearray, array.array, picklers.ndarray_type()}

        def watch(value: Any) -> Any:
            kind = type(value)
            if kind in _NEVER_STORAGE:
                return None
            if kind in sized:
                if id(value) not in seen:
                    seen.add(id(value))
                    measure(value)
                return None
            if kind is Opaque and stop_at_opaque:
                raise _MetOpaque
            return persistent_id(value)

        return watch


class _Total:
    """Gives up when the arrays, bytes and text add up to `NATIVE_FROM`."""

    def __init__(self) -> None:
        self._left = NATIVE_FROM
        self._echo = 0

    def measure(self, value: Any) -> None:
        kind = type(value)
        if kind is str and len(value) == self._echo:
            self._echo = 0  # Protocol 2 shows the bytes that were just counted again, as text.
            return
        size = len(value) if kind is str else _size(value)
        if kind is str and size < self._left and not value.isascii():
            size = len(value.encode("utf-8", "surrogatepass"))
        if size >= self._left:
            raise _TooLarge
        if kind is bytes:
            self._echo = size
        if kind in (str, bytes, array.array):  # The others come again, as bytes.
            self._left -= size


class _Largest:
    """Gives up at an object that must overflow, before the pickler makes copies of it."""

    def __init__(self, protocol: int) -> None:
        self._limit = OVERFLOW_FROM if protocol < 4 else sys.maxsize
        self._arrays_are_lists = protocol < 3

    def measure(self, value: Any) -> None:
        if _size(value) >= self._limit and not (
            self._arrays_are_lists and type(value) is array.array
        ):
            raise _TooLarge


def _size(value: Any) -> int:
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, array.array):
        return len(value) * value.itemsize
    return 0 if value.dtype.hasobject else value.nbytes
