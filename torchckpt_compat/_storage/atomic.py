"""Replaces a file in one step, and the locks and syncs that any commit needs."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Iterator

if sys.platform != "win32":
    import fcntl

SUFFIX = ".torchckpt-tmp"
LOCK = f".lock{SUFFIX}"
_LOOK_EVERY = 0.05  # Seconds.
_FLUSH_FROM = 16 << 20  # New bytes. A flush of fewer stalls the writer for longer than it saves.
_PROBED_SLOTS = 8
_PRESUMED_DEAD = 24 * 3600  # Seconds, on a file system without locks.


def sync(path: str) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    is_folder = os.path.isdir(path)
    if is_folder and (sys.platform == "win32" or not os.access(path, os.R_OK)):
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # It cannot sync at all.
            raise


@contextlib.contextmanager
def syncing(path: str) -> Iterator[None]:
    """Flushes a file while it is being written, so that the final sync has little left to do."""
    done, errors = threading.Event(), []

    def follow() -> None:
        flushed = 0
        try:
            while not done.wait(_LOOK_EVERY):
                size = os.path.getsize(path) if os.path.exists(path) else 0
                if size >= flushed + _FLUSH_FROM:
                    flushed = size
                    sync(path)
        except OSError as error:  # The system reports a failed write once, perhaps only here.
            errors.append(error)

    thread = threading.Thread(target=follow, daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.ident is not None:
            thread.join()
    if errors:
        raise errors[0]


def make_folders(path: str) -> None:
    path = os.path.abspath(path)
    if not os.path.isdir(path):
        if os.path.lexists(path):
            raise NotADirectoryError(errno.ENOTDIR, "A folder is needed, but this is none", path)
        make_folders(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync(os.path.dirname(path))


class Claim:
    """A lock on a folder. It dies with its process, which tells a dead save from a live one."""

    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor

    @classmethod
    def take(cls, folder: str, patience: float = _PRESUMED_DEAD) -> Claim | None:
        """None if a live save holds it. Without locks, it lives for `patience` seconds."""
        path = os.path.join(folder, LOCK)
        try:
            descriptor, created = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            descriptor, created = os.open(path, os.O_RDWR), False
        won = False
        try:
            locked = _lock(descriptor)
            if locked is None:
                locked = created or time.time() - os.fstat(descriptor).st_mtime >= patience
            # Its last holder may have removed it just before we locked it.
            with contextlib.suppress(FileNotFoundError):
                won = locked and os.path.samestat(os.fstat(descriptor), os.stat(path))
        finally:
            if not won:
                os.close(descriptor)
        return cls(path, descriptor) if won else None

    def release(self) -> None:
        if sys.platform == "win32":  # It cannot remove an open file.
            os.close(self._descriptor)
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # A forked child may share the descriptor.
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)


@contextlib.contextmanager
def replacing(path: str, overwrite: bool = True) -> Iterator[str]:
    """Yields a path to write to, and then moves that file to `path`.

    It has the same name, in a hidden folder beside the target, because torch writes a file's
    name into it.
    """
    target = os.path.realpath(path)
    with _workspace(target) as folder:
        draft = os.path.join(folder, os.path.basename(path))
        with syncing(draft):
            yield draft
        sync(draft)
        inherit(target, draft)
        if overwrite:
            os.replace(draft, target)
        else:
            _move_unless_taken(draft, target)
    sync(os.path.dirname(target))


def already_exists(path: str) -> FileExistsError:
    return FileExistsError(
        errno.EEXIST, "It already exists. Pass overwrite=True to replace it", path
    )


def _lock(descriptor: int) -> bool | None:
    """None where the file system has no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


@contextlib.contextmanager
def _workspace(target: str) -> Iterator[str]:
    """The first numbered slot that no live save holds.

    Fixed names let a save find what a dead one left without listing a folder of any size.
    """
    parent, name = os.path.split(target)
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    own: tuple[str, Claim] | None = None
    try:
        for slot in itertools.count():
            folder = os.path.join(parent, f".{name}.{slot}{SUFFIX}")
            if own is None:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, 0o700)
            elif not os.path.lexists(folder):
                if slot >= _PROBED_SLOTS:
                    break
                continue
            claim = _claim_slot(folder)
            if claim is not None and own is None:
                own = folder, claim
                _empty(folder)
            elif claim is not None:
                _remove(folder, claim)
        assert own is not None
        yield own[0]
    finally:
        if own is not None:
            _remove(*own)


def _claim_slot(folder: str) -> Claim | None:
    try:
        status = os.lstat(folder)
        is_ours = stat.S_ISDIR(status.st_mode) and os.access(folder, os.W_OK)
        return Claim.take(folder) if is_ours else None
    except FileNotFoundError:  # Another save has just cleared it away.
        return None


def _empty(folder: str) -> None:
    for name in os.listdir(folder):
        if name != LOCK:
            os.unlink(os.path.join(folder, name))


def _remove(folder: str, claim: Claim) -> None:
    with contextlib.suppress(OSError):
        _empty(folder)
    claim.release()
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def inherit(target: str, draft: str) -> None:
    """Gives the new file the old one's owner, mode and extended attributes, where allowed."""
    try:
        old = os.stat(target)
    except FileNotFoundError:
        return
    for owner in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(draft, *owner)
    with contextlib.suppress(OSError):
        shutil.copystat(target, draft)
        os.utime(draft)


def _move_unless_taken(draft: str, target: str) -> None:
    try:
        os.link(draft, target)
    except OSError:
        if os.path.lexists(target):
            raise already_exists(target) from None
        os.replace(draft, target)  # The file system has no hard links.
