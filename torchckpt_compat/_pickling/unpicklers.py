"""Two variants of Python's unpickler: one that finds moved classes, and one that runs no code."""

from __future__ import annotations

import _compat_pickle
import functools
import io
import os
import pathlib
import pickle
import pickletools
import re
from pickle import UnpicklingError
from typing import IO, Any, NamedTuple

from .._text import cause

_DCP = "torch.distributed.checkpoint"
_SHARDED = "torch.distributed._shard.sharded_tensor.metadata"
# Each prefix that one version of a library pickles, with its place in the versions that lack it.
MOVED = {
    "numpy._core.": "numpy.core.",  # From numpy 2.
    "numpy.rec.recarray": "numpy.recarray",
    "pathlib._local.": "pathlib.",  # Python 3.13 alone.
    f"{_DCP}.metadata.TensorProperties": f"{_SHARDED}.TensorProperties",  # From torch 2.3.
    f"{_DCP}.metadata._MEM_FORMAT_ENCODING": f"{_SHARDED}.MEM_FORMAT_ENCODING",
    f"{_DCP}._fsspec_filesystem._StorageInfo": f"{_DCP}.filesystem._StorageInfo",  # Up to 2.2.
}
# Pickles instantiate what these return: nested classes, and dill's and cloudpickle's by value.
_MAKE_CLASSES = frozenset(
    {"getattr", "_create_type", "_load_type", "_builtin_type", "_make_skeleton_class"}
    | {"_make_skeleton_enum", "_class_setstate", "_create_namedtuple"}
)


class MovedAwareUnpickler(pickle.Unpickler):
    """Looks up a name in `MOVED` if it is not where the pickle says."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            full = f"{module}.{name}"
            old = next(filter(full.startswith, MOVED), None)
            if old is None:
                raise
            try:
                found = super().find_class(*(MOVED[old] + full[len(old) :]).rsplit(".", 1))
            except (ImportError, AttributeError):
                raise error from None
        self.found_elsewhere(module, name)
        return found

    def found_elsewhere(self, module: str, name: str) -> None:
        """Called for each name on which Python's own unpickler would have failed."""


def usable_here(found: Any) -> Any:
    """The pure class for a path class of another operating system. Anything else stays."""
    pure = pathlib.PurePosixPath if os.name == "nt" else pathlib.PureWindowsPath
    is_path = isinstance(found, type) and found.__module__.partition(".")[0] == "pathlib"
    return pure if is_path and issubclass(found, pure) else found


class Foreign:
    """A stand-in for an object that only its own code could build.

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

    def __call__(self, *args: Any) -> Foreign:
        self.additions += args
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


def foreign(name: str) -> type[Foreign]:
    """The class of the stand-ins for the global with this dotted name."""
    return type("Foreign", (Foreign,), {"name": name})


class InertUnpickler(pickle.Unpickler):
    """Unpickles without importing or calling anything that the pickle names."""

    def __init__(self, data: bytes, start: int = 0) -> None:
        self.framing = check_framing(data, start)
        self.globals: dict[str, Any] = {}  # What took the place of each global.
        super().__init__(io.BytesIO(data[start : self.framing.end]), encoding="utf-8")

    def resolve(self, name: str) -> Any:
        """What takes the place of a global. A subclass may give harmless code of its own."""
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
        except (UnpicklingError, MemoryError):
            raise
        except Exception as error:
            raise UnpicklingError(f"the pickle is damaged ({cause(error)})") from error


def globals_in(file: IO[bytes]) -> set[str]:
    """The dotted names of the classes and functions that a pickle uses."""
    unpickler = InertUnpickler(file.read())
    unpickler.load()
    return set(unpickler.globals)


def peek_protocol(file: IO[bytes] | io.RawIOBase) -> int | None:
    """The protocol label at the stream's position, which stays where it is."""
    try:
        start = file.tell()
        file.seek(start)
    except (AttributeError, OSError):
        return None
    head = file.read(2)
    file.seek(start)
    return head[1] if head and len(head) == 2 and head[:1] == pickle.PROTO else None


class Framing(NamedTuple):
    """What the opcodes of a pickle show about it."""

    protocol: int  # As labelled.
    opcodes_from: int  # The newest protocol whose opcodes it uses; at least 2.
    end: int


def check_framing(data: bytes, start: int = 0) -> Framing:
    """Walks the opcodes of the pickle at `start`, and refuses a false length or memo index.

    Python's C unpickler allocates whatever those claim, so untrusted data comes here first.
    `pickletools.genops` would decode every number and array, which can double a load's time.
    """
    position, newest = start, 2
    while True:
        run = _simple_run(newest).match(data, min(position, len(data)))
        position = run.end()  # type: ignore[union-attr]
        if position >= len(data):
            raise UnpicklingError("the pickle is cut short")
        op = _OPCODES.get(data[position])
        if op is None:
            raise UnpicklingError(f"byte {position - start:,} of the pickle is no opcode")
        if op.name.startswith("EXT"):  # Python caches these process-wide, past `find_class`.
            raise UnpicklingError(f"Unsupported operand {ord(op.code)}")
        newest = max(newest, op.proto)
        if op.name == "STOP":
            label = peek_protocol(io.BytesIO(data[start : start + 2]))
            return Framing(label or 0, newest, position + 1)
        number, position = _argument(op, data, position + 1)
        if op.name == "FRAME" and position + number > len(data):
            raise UnpicklingError("the pickle is cut short")
        if op.name in ("PUT", "LONG_BINPUT") and number > position - start + 256:
            raise UnpicklingError(f"the pickle's memo index {number:,} is impossible")


def _argument(op: pickletools.OpcodeInfo, data: bytes, start: int) -> tuple[int, int]:
    """The number that an opcode's argument begins with, and where the argument ends."""
    size, end = op.arg.n if op.arg else 0, start
    if size == pickletools.UP_TO_NEWLINE:
        for _ in range(2 if op.name in ("GLOBAL", "INST") else 1):
            end = data.find(b"\n", end) + 1 or len(data)
        line = data[start : min(end, start + 20)].strip()
        return int(line) if line.isdigit() else 0, end
    end += _LENGTH_WIDTHS.get(size, size)
    number = int.from_bytes(data[start:end], "little")
    return number, end + number if size in _LENGTH_WIDTHS else end


@functools.cache
def _simple_run(protocol: int) -> re.Pattern[bytes]:
    """Matches a run of this protocol's opcodes that need no check, to pass them in one step.

    Those have no argument, one of 1, 2, 4 or 8 bytes, or a string of under 64 bytes. A run is cut
    after 1,000 arguments, because the regex engine takes memory for each repetition.
    """
    by_size: dict[int, bytes] = {}
    for code, op in _OPCODES.items():
        needs_check = op.name.startswith(("STOP", "LONG_BINPUT", "EXT", "FRAME"))
        if op.proto <= protocol and not needs_check:
            size = op.arg.n if op.arg else 0
            by_size[size] = by_size.get(size, b"") + re.escape(bytes([code]))
    commonest_first = (1, 4, 2, 8)
    choices = [b"[%s]%s" % (by_size[size], b"." * size) for size in commonest_first]
    lengths = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(64))
    choices.append(b"[%s](?:%s)" % (by_size[pickletools.TAKEN_FROM_ARGUMENT1], lengths))
    bare = b"[%s]*" % by_size[0]  # Opcodes without an argument.
    return re.compile(b"%s(?:(?:%s)%s){0,1000}" % (bare, b"|".join(choices), bare), re.DOTALL)


_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
