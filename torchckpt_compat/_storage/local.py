"""Storage on a local or mounted file system."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from .._errors import warn
from .._text import show
from .base import File, Status, Storage
from .progress import watched

_WRITE_BACK = 8 << 20
# What a file system answers when it does not have an operation at all.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
# EBUSY and EXDEV come from a file that is a mount point, as in a container.
_NO_RENAME = (*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EBUSY, errno.EXDEV)


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        _, self.size, _, self.version = _status(os.fstat(self._file.fileno()))

    def read(self, start: int, size: int) -> bytes:
        size = max(0, min(size, self.size - start))
        if size < 1 << 30 and hasattr(os, "pread"):
            data = os.pread(self._file.fileno(), size, start) if size else b""
            if len(data) == size:
                return data
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.read_into(start, buffer)])

    def read_into(self, start: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (size := self._read_some(start + done, buffer[done:])):
            done += size
        return done

    def has_changed(self) -> bool:
        return _status(os.fstat(self._file.fileno())).version != self.version

    def close(self) -> None:
        self._file.close()

    def _read_some(self, start: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], start)
        with self._lock:
            self._file.seek(start)
            return self._file.readinto(buffer) or 0


class _EagerFile(io.FileIO):
    """Starts the disk on what has been written, so that the final sync has little left to do."""

    def __init__(self, opened: io.FileIO) -> None:
        super().__init__(opened.fileno(), "wb", closefd=False)
        self._waiting = 0

    def write(self, data: Any) -> int:
        """Takes only a part of large data. The buffer above it comes back with the rest."""
        size = super().write(memoryview(data)[:_WRITE_BACK])
        self._waiting += size
        if self._waiting >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # On Linux this advice starts the writing of dirty pages, and does not wait for it.
            with contextlib.suppress(OSError):
                start = self.tell() - self._waiting
                os.posix_fadvise(self.fileno(), start, self._waiting, os.POSIX_FADV_DONTNEED)
            self._waiting = 0
        return size


class LocalStorage(Storage):
    def __init__(self, path: str) -> None:
        self.path = path.replace(os.sep, "/")

    def at(self, path: str) -> LocalStorage:
        return LocalStorage(path)

    def status(self) -> Status | None:
        try:
            return _status(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def open(self) -> File:
        return LocalFile(self.path)

    @contextlib.contextmanager
    def create(self, sync: bool = True) -> Iterator[BinaryIO]:
        with (
            open(self.path, "wb", buffering=0) as raw,
            io.BufferedWriter(_EagerFile(raw) if sync else raw, 1 << 20) as file,
        ):
            yield watched(file)
            if sync:
                file.flush()
                _flush(file.fileno())

    def publish(self, data: bytes, draft_name: str, sync: bool) -> None:
        draft = self.at(f"{self.parent.path}/{draft_name}")
        with draft.create(sync) as file:
            file.write(data)
        if sync:  # What the new file points to must be durable before it is.
            self.parent.sync()
        self.replace_with(draft)
        if sync:
            self.parent.sync()

    def replace_with(self, draft: LocalStorage) -> None:
        """Renames a finished file over this one, or copies it where that is impossible."""
        exists = _inherit(self.path, draft.path)
        try:
            os.replace(draft.path, self.path)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            if exists:
                warn_not_atomic(self.path, f"it cannot be replaced by a rename ({error.strerror})")
            with open(draft.path, "rb") as source, self.create() as target:
                shutil.copyfileobj(source, target, 1 << 22)
            with contextlib.suppress(OSError):
                draft.remove()

    def make_folder(self) -> None:
        """It asks for the folder and does not look first, because NFS remembers a missing name."""
        try:
            os.mkdir(self.path)
        except FileNotFoundError:
            self.parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
        except OSError as error:
            if os.path.isdir(self.path):
                return
            if error.errno in (errno.EEXIST, errno.ENOTDIR):
                problem = "A folder is needed, but this is none"
                raise NotADirectoryError(errno.ENOTDIR, problem, self.path) from None
            raise
        self.parent.sync()

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            (os.rmdir if stat.S_ISDIR(os.lstat(self.path).st_mode) else os.unlink)(self.path)

    def sync(self) -> None:
        is_folder = os.path.isdir(self.path)
        if is_folder and (sys.platform == "win32" or not os.access(self.path, os.R_OK)):
            return
        descriptor = os.open(self.path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)

    def is_read_only(self) -> bool:
        # In this order, a file that another save has just removed does not pass for read-only.
        return not os.access(self.path, os.W_OK) and os.path.exists(self.path)

    def pass_mode_on(self, others: Iterable[Storage]) -> None:
        with contextlib.suppress(OSError):
            mode = os.stat(self.path).st_mode
            for other in others:
                if os.stat(other.path).st_mode == mode:
                    break  # They were all created alike.
                os.chmod(other.path, stat.S_IMODE(mode))

    def resolved(self) -> str:
        return os.path.realpath(self.path)


def warn_not_atomic(path: str, reason: str) -> None:
    warn(
        f"{show(path, 1000)} is overwritten in place, because {reason}. "
        "A save that dies at that moment loses it."
    )


def _status(found: os.stat_result) -> Status:
    mode = found.st_mode
    kind = "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "other"
    version = found.st_ino, found.st_size, found.st_mtime_ns
    return Status(kind, found.st_size, found.st_mtime, version)


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _inherit(target: str, draft: str) -> bool:
    """Gives the draft the old file's owner, mode and attributes. False if there is no old file."""
    try:
        old = os.stat(target)
    except FileNotFoundError:
        return False
    for owner in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(draft, *owner)
    with contextlib.suppress(OSError):
        shutil.copystat(target, draft)
        os.utime(draft)
    return True
