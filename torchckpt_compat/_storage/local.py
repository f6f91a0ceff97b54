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
from collections.abc import Iterator
from typing import Any, BinaryIO

from .._errors import warn
from .._text import show_path
from .base import File, Status, Storage

if sys.platform != "win32":
    import fcntl

_WRITE_BACK = 8 << 20
_LONGEST_READ = 1 << 30  # macOS refuses a read of 2 GiB.
_LONGEST_ANCHORED = 768  # With a draft's name added, it is within the limit of macOS.
_MOST_LINKS = 40
_OPEN_FILES = ("/dev/fd/", "/dev/std", "/proc/")  # Names for a file that someone holds open.
# What a file system answers when it does not have an operation at all.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
# EBUSY and EXDEV come from a file that is a mount point, as in a container.
_NO_RENAME = (*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EBUSY, errno.EXDEV)


class LocalFile(File):
    """An open file on a local or mounted file system."""

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        """With `descriptor`, it reads a file that someone else holds open, and will close."""
        self.path = path
        self._file = io.FileIO(path) if descriptor is None else io.FileIO(descriptor, closefd=False)
        self._lock = threading.Lock()
        _, self.size, self.modified, self.version = _status(os.fstat(self._file.fileno()))

    def read(self, start: int, size: int) -> bytes:
        size = max(0, min(size, self.size - start))
        if size < _LONGEST_READ and hasattr(os, "pread"):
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
            return os.preadv(self._file.fileno(), [buffer[:_LONGEST_READ]], start)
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
    """A path on a local or mounted file system. A file is replaced by a rename."""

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
            yield file
            if sync:
                file.flush()
                _flush(file.fileno())

    def replace_with(self, draft: Storage) -> str | None:
        exists = self.kind is not None
        self.pass_access_on(draft)
        try:
            os.replace(draft.path, self.path)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            reason = f"it cannot be replaced by a rename ({error.strerror})"
            if exists:
                warn_not_atomic(self.path, reason)
            self.copy_from(draft)
            return reason
        return None

    def copy_from(self, draft: Storage) -> None:
        """Writes a finished draft over this file, in place, and then removes the draft."""
        with open(draft.path, "rb") as source, self.create() as target:
            shutil.copyfileobj(source, target, 1 << 22)
        with contextlib.suppress(OSError):
            draft.remove()

    def make_hidden_folder(self) -> None:
        """In a shared folder such as `/tmp`, it refuses one that another user put in the way."""
        try:
            os.mkdir(self.path)
        except FileExistsError:
            found = os.lstat(self.path)
            is_shared = os.stat(self.parent.path).st_mode & stat.S_ISVTX
            if not stat.S_ISDIR(found.st_mode) or (is_shared and found.st_uid != os.geteuid()):
                raise PermissionError(errno.EACCES, "Its name is taken", self.path) from None

    def anchored(self) -> LocalStorage:
        """A path stays relative where only that works: it is long, or starts in a closed folder."""
        if not os.path.isabs(self.path):
            with contextlib.suppress(OSError):
                absolute = os.path.join(here := os.getcwd(), self.path)
                if len(absolute) <= _LONGEST_ANCHORED and os.access(here, os.F_OK):
                    return LocalStorage(absolute)
        return self

    def behind_links(self) -> LocalStorage:
        """Unlike `realpath`, it works below a folder that this user may not enter."""
        path = self.anchored().path
        for _ in range(_MOST_LINKS):
            if not os.path.islink(path):
                break
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        return LocalStorage(path)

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

    def pass_access_on(self, other: Storage) -> None:
        try:
            old, new = os.stat(self.path), os.stat(other.path)
        except OSError:
            return
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                with contextlib.suppress(OSError):
                    os.chown(other.path, *owner)
        with contextlib.suppress(OSError):  # Access control lists are among the attributes.
            for name in os.listxattr(self.path) if hasattr(os, "listxattr") else ():
                with contextlib.suppress(OSError):
                    os.setxattr(other.path, name, os.getxattr(self.path, name))
        if old.st_mode != new.st_mode:
            with contextlib.suppress(OSError):
                os.chmod(other.path, stat.S_IMODE(old.st_mode))

    def resolved(self) -> str:
        return os.path.realpath(self.path)


def is_replaceable(path: str) -> bool:
    """False for devices and pipes, and for any path that `torch.save` has its own error for."""
    if not os.path.basename(path) or "\0" in path or os.path.abspath(path).startswith(_OPEN_FILES):
        return False
    if os.path.exists(path):
        return os.path.isfile(path) and os.access(path, os.W_OK)
    file = LocalStorage(path).behind_links()
    return os.path.isdir(file.parent.path) and not os.path.islink(file.path)


def is_scratch_file(path: str) -> bool:
    """Whether the caller may expect to see the save through a descriptor that is already open.

    That is how a temporary file is used: it is empty, or open here for reading and writing.
    """
    status, modes = os.stat(path), set()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.fstat(descriptor), status):
                        modes.add(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
    # `torch.save` opens its file write-only. So an empty file that is open that way is no scratch
    # file: a signal handler has interrupted a save to it, which must not share it with this one.
    return os.O_RDWR in modes or (not status.st_size and os.O_WRONLY not in modes)


def why_writes_fail(path: str) -> OSError | None:
    """Repeats a write that failed at the end of a file, to learn the system's reason."""
    try:
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode):
            try:
                with open(path, "ab") as file:
                    file.write(bytes(1 << 20))
                    file.flush()
                    _flush(file.fileno())  # A network file system reports a full disk only now.
            finally:
                os.truncate(path, found.st_size)
        elif stat.S_ISCHR(found.st_mode):
            with open(path, "wb", buffering=0) as device:
                device.write(b"")
    except OSError as error:
        return error
    return None


def warn_not_atomic(path: str, reason: str) -> None:
    warn(
        f"{show_path(path)} is overwritten in place, because {reason}. "
        "A save that dies at that moment loses it."
    )


def _status(found: os.stat_result) -> Status:
    mode = found.st_mode
    kind = "file" if stat.S_ISREG(mode) else "folder" if stat.S_ISDIR(mode) else "other"
    version = found.st_ino, found.st_size, found.st_mtime_ns
    return Status(kind, found.st_size, found.st_mtime, version)


def _flush(descriptor: int) -> None:
    """Makes a file durable, where its file system can."""
    if sys.platform == "darwin":  # There `fsync` stops at the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
