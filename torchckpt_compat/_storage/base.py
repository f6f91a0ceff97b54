"""What local paths and URLs have in common, and what can be wrong with a file."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import IO, Any, BinaryIO, NamedTuple

from .._errors import CheckpointError, DamagedCheckpointError
from .._text import show, show_path

METADATA = ".metadata"
REQUESTS_AT_ONCE = 64  # To a store. They wait for the network, so they need no cores.
LFS_POINTER = "it is a git-LFS pointer, not the data. Run `git lfs pull`"


class Status(NamedTuple):
    """What a file system says about a path."""

    kind: str  # "file", "folder" or "other"
    size: int
    modified: float  # Seconds since the epoch, or 0 if the file system does not say.
    version: object  # Differs once the file was replaced or written to.


class File(ABC):
    """An open file. Reads name their position, so threads can share it if it allows them."""

    path: str
    size: int
    version: object = None  # As in `Status`, when the file was opened.
    modified = 0.0
    is_remote = False
    allows_threads = True  # For a remote file, this holds for `fetch` and `has_changed` alone.
    read_ahead: Any = None  # The `ReadAhead` that serves the reads of a remote file.

    @abstractmethod
    def read(self, start: int, size: int) -> bytes:
        """Returns fewer bytes only at the end of the file."""

    def read_into(self, start: int, buffer: memoryview) -> int:
        data = self.read(start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def fetch(self, start: int, end: int) -> bytes:
        """Reads exactly this range from where the file is kept, and not from a `ReadAhead`."""
        return self.read(start, end - start)

    def has_changed(self) -> bool:
        """Whether reads may now give other bytes than when it was opened."""
        return False

    def disconnect(self) -> None:  # noqa: B027
        """Has a remote file give up its connection and its buffer, until it is read again."""

    def close(self) -> None:  # noqa: B027
        """Releases what the file holds, if anything."""


class MemoryFile(File):
    """Bytes that were read already, under the name of the file that they came from."""

    allows_threads = False  # Starting them would take longer than the reads.

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.size, self._data = path, len(data), data

    def read(self, start: int, size: int) -> bytes:
        return self._data[start : start + size]

    def read_into(self, start: int, buffer: memoryview) -> int:
        part = memoryview(self._data)[start : start + len(buffer)]
        buffer[: len(part)] = part
        return len(part)


class StreamFile(File):
    """The first `size` bytes of a stream that someone else has opened. Reads move its position."""

    allows_threads = False

    def __init__(self, path: str, stream: IO[bytes], size: int) -> None:
        self.path, self.size, self.stream = path, size, stream

    def read(self, start: int, size: int) -> bytes:
        self.stream.seek(start)
        return read_fully(self.stream, min(size, self.size - start))


def read_fully(stream: IO[bytes], size: int) -> bytes:
    """Returns fewer bytes only at the end of the stream."""
    data = stream.read(size) if size > 0 else b""
    while len(data) < size and (more := stream.read(size - len(data))):
        data += more
    return data


class FileSlice(io.RawIOBase):
    """A range of a file, as a stream for code that needs one."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        size = self._file.read_into(self._start + self._position, view) if len(view) else 0
        self._position += size
        return size


class Storage(ABC):
    """One path, which may name a file, a folder or nothing. `storage / name` is a path in it."""

    path: str  # As it is shown to the user.
    serves_ranges = False  # Whether it is remote, and answers many requests at once.
    uploads_in_one_step = False  # Whether a file appears whole when closed, and so needs no draft.

    @abstractmethod
    def at(self, path: str) -> Storage:
        """Another path on the same file system."""

    @abstractmethod
    def status(self) -> Status | None:
        """None if nothing is there. It never answers from a cache of this process."""

    @abstractmethod
    def names(self) -> list[str]:
        """The entries of a folder."""

    @abstractmethod
    def open(self) -> File: ...

    @abstractmethod
    def create(self, sync: bool = True) -> AbstractContextManager[BinaryIO]:
        """Opens a file for one pass of writes. With `sync`, it is durable once it is closed."""

    @abstractmethod
    def replace_with(self, draft: Storage) -> str | None:
        """Moves a finished file here. Returns why that took more than one step, if it did."""

    @abstractmethod
    def make_folder(self) -> None:
        """Creates the folder and its parents, unless they exist."""

    @abstractmethod
    def remove(self) -> None:
        """Removes a file or an empty folder. It is no error if nothing is there."""

    @abstractmethod
    def sync(self) -> None:
        """Makes a file, or a folder's list of names, durable."""

    @abstractmethod
    def resolved(self) -> str:
        """A spelling of the path that is the same however it was typed."""

    def publish(
        self, data: bytes, draft_name: str, sync: bool, before: Callable[[], None] = lambda: None
    ) -> str | None:
        """Replaces a small file, as `replace_with` does. `before` runs while the old one stands."""
        draft = self if self.uploads_in_one_step else self.parent / draft_name
        with draft.create(sync) as file:
            file.write(data)
            file.flush()
            before()
        if draft is self:
            return None
        if sync:  # What the new file points to must be durable before it is.
            self.parent.sync()
        not_atomic_because = self.replace_with(draft)
        if sync:
            self.parent.sync()
        return not_atomic_because

    def visible_names(self) -> list[str]:
        """As `names`, but empty for a folder that is missing or may not be listed."""
        try:
            return self.names()
        except (FileNotFoundError, PermissionError, NotImplementedError):
            return []

    def remove_all(self, names: Collection[str]) -> None:
        """Removes these files of a folder, in any order. It is no error if one is not there."""
        for name in names:
            (self / name).remove()

    def times_of(self, names: Collection[str]) -> dict[str, float]:
        """When each of these files of a folder was last modified."""
        return {name: (self / name).modified for name in names}

    def make_hidden_folder(self) -> None:
        """Creates a folder for temporary files, in a parent that exists."""
        self.make_folder()

    def anchored(self) -> Storage:
        """The same path, in a spelling that outlasts a `chdir`."""
        return self

    def behind_links(self) -> Storage:
        """The anchored path of the file that this one leads to."""
        return self

    def is_read_only(self) -> bool:
        return False

    def pass_access_on(self, other: Storage) -> None:  # noqa: B027
        """Gives another file this one's owner and permissions, as far as the system allows."""

    def __truediv__(self, name: str) -> Storage:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Storage:
        head, slash, _ = self.path.rpartition("/")
        return self.at(head or slash or ".")

    @property
    def kind(self) -> str | None:
        status = self.status()
        return status.kind if status else None

    @property
    def modified(self) -> float:
        """As in `Status`. 0 if nothing is there."""
        status = self.status()
        return status.modified if status else 0

    def read_all(self) -> tuple[bytes, object]:
        """A small file's bytes, and the version that they belong to."""
        file = self.open()
        try:
            return file.read(0, file.size), file.version
        finally:
            file.close()


class Damage(NamedTuple):
    """What is wrong with a file, and the saved key that this affects, if that is known."""

    file: str
    key: str | None
    problem: str

    def __str__(self) -> str:
        at = "" if self.key is None else f", key {show(self.key)}"
        return f"{show_path(self.file)}{at}: {self.problem}"


class DamageError(DamagedCheckpointError):
    """Carries a `Damage`, for a caller that lists them. Other ranks get the public class."""

    def __init__(self, damage: Damage) -> None:
        super().__init__(f"The checkpoint is damaged. {damage}.")
        self.damage = damage

    def __reduce__(self) -> Any:
        return DamagedCheckpointError, self.args


def refuse(damage: Iterable[Damage]) -> None:
    """Raises the first problem, if there is one."""
    for first in damage:
        raise DamageError(first)


def refuse_empty_or_pointer(head: bytes, path: str) -> None:
    """Refuses a file that a failed copy left empty, or that git-LFS has not fetched."""
    if not head:
        raise DamagedCheckpointError(
            f"{show_path(path)} is empty. The save or a copy was cut short."
        )
    if is_lfs_pointer(head):
        raise CheckpointError(f"{show_path(path)}: {LFS_POINTER}.")


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")
