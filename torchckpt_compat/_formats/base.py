"""What the three formats have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from .._containers import ABSENT, look_up
from .._errors import CheckpointError, DamagedCheckpointError
from .._text import listing, show

Progress = Callable[[int], None]  # Told of each run of bytes that was read.


class Objects(Enum):
    """Which pickled objects a read may build."""

    PLAIN = auto()  # Tensors and plain data.
    SAFE = auto()  # What torch's `weights_only=True` allows.
    ANY = auto()


class NeedsTrustError(CheckpointError):
    pass


class Damage(NamedTuple):
    file: str
    key: str | None
    problem: str

    def __str__(self) -> str:
        at = "" if self.key is None else f", key {show(self.key)}"
        return f"{show(self.file, 1000)}{at}: {self.problem}"


class Checkpoint(ABC):
    format: str
    path: str
    size: int
    # Whether the format keeps empty dicts, key types and nesting.
    is_exact = False
    # Records that `damage` had to pass without a checksum.
    unchecked = 0

    @abstractmethod
    def outline(self) -> Any:
        """The saved structure. Tensors are `Lazy`, and no object is built."""

    @abstractmethod
    def lazy(self, objects: Objects) -> Any:
        """The outline, with every part ready to load under `objects`."""

    @abstractmethod
    def load(self, objects: Objects, select: str | None = None) -> Any:
        """The whole state, or the part with that flat name, on the CPU."""

    @abstractmethod
    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        """Without `checksums`, it reads no tensor data."""

    @abstractmethod
    def close(self) -> None: ...

    def was_replaced(self) -> bool:
        """Whether a save has since removed what this object would read."""
        return False

    def require_intact(self, checksums: bool, progress: Progress = lambda size: None) -> None:
        refuse(self.damage(checksums, progress))

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def refuse(damage: Iterator[Damage]) -> None:
    for first in damage:
        raise DamagedCheckpointError(f"The checkpoint is damaged. {first}.")


def selected(value: Any, select: str | None, whole: Any = None) -> Any:
    found = value if select is None else look_up(value, select)
    found = _under_prefix(value, str(select)) if found is ABSENT else found
    if found is ABSENT:
        top = value if whole is None else whole
        names = f" Its top-level keys: {listing(list(top))}." if isinstance(top, Mapping) else ""
        raise CheckpointError(f"The checkpoint has nothing under {show(select)}.{names}")
    return found


def _under_prefix(value: Any, name: str) -> Any:
    """A state dict is flat, so its `encoder` is the keys that start with `encoder.`."""
    for start in [0, *(end + 1 for end, letter in enumerate(name) if letter == ".")]:
        parent, prefix = look_up(value, name[: start - 1]) if start else value, f"{name[start:]}."
        if isinstance(parent, Mapping) and (
            keys := [k for k in parent if str(k).startswith(prefix)]
        ):
            return {str(key)[len(prefix) :]: parent[key] for key in keys}
    return ABSENT
