"""Replaces one file in one step: it is written as a draft, and renamed when it is whole."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator

from . import claims
from .base import Storage
from .local import LocalStorage, warn_not_atomic
from .url import UrlStorage

_OPEN_FILES = ("/dev/fd/", "/dev/std", "/proc/")  # Names for a file that someone holds open.


@contextlib.contextmanager
def replacing(
    target: Storage, overwrite: bool = True, follow_links: bool = True
) -> Iterator[Storage]:
    """Yields a place to write to and sync, and then moves that file to `target`.

    The draft has the target's name, in a hidden folder beside it, because torch writes a file's
    name into the file.
    """
    claim = claims.Claim()
    try:
        if isinstance(target, UrlStorage):
            with target.replacing(f".{target.name}{claim.name}") as draft:
                yield draft
        else:
            real = LocalStorage(target.resolved() if follow_links else target.path)
            yield from _replacing_locally(target, real, overwrite, claim.name)
    finally:
        claim.release()


def _replacing_locally(
    target: Storage, real: LocalStorage, overwrite: bool, claim: str
) -> Iterator[Storage]:
    drafts, had_file = _drafts_of(real), real.kind is not None
    draft = LocalStorage(f"{drafts.path}/{claim}/{target.name}")
    if not _made_folder(draft.parent):
        if had_file:
            warn_not_atomic(target.path, "its folder is not writable")
        yield target
        return
    is_whole = False
    try:
        _remove_dead_drafts(drafts, real)
        yield draft
        is_whole = True
        if overwrite or not _linked(draft, real):
            real.replace_with(draft)
        is_whole = False
    finally:
        # A rename can remove its target and then fail. The draft is then the only copy.
        if not (is_whole and had_file and draft.kind and not real.kind):
            shutil.rmtree(draft.parent.path, ignore_errors=True)
        _remove_dead_drafts(drafts, real)
        with contextlib.suppress(OSError):
            os.rmdir(drafts.path)
    real.parent.sync()


def is_replaceable(path: str) -> bool:
    """False for devices and pipes, and for any path that `torch.save` has its own error for."""
    if not os.path.basename(path) or "\0" in path or os.path.abspath(path).startswith(_OPEN_FILES):
        return False
    if os.path.exists(path):
        return os.path.isfile(path) and os.access(path, os.W_OK)
    return os.path.isdir(os.path.dirname(os.path.realpath(path)))


def is_scratch_file(path: str) -> bool:
    """Whether the caller may expect to see the save through a descriptor that is already open.

    That is how a temporary file is used: it is empty, or open here for reading and writing.
    """
    status, modes = os.stat(path), set()
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.fstat(descriptor), status):
                        modes.add(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
    # `torch.save` opens its file write-only. So an empty file that is open that way is no scratch
    # file: a signal handler has interrupted a save to it, which must not share it with this one.
    return os.O_RDWR in modes or (not status.st_size and os.O_WRONLY not in modes)


def already_exists(path: str) -> FileExistsError:
    return FileExistsError(
        errno.EEXIST, "It already exists. Pass overwrite=True to replace it", path
    )


def _drafts_of(target: LocalStorage) -> Storage:
    """A fixed name lets a save find what a dead one left without listing a folder of any size."""
    name = target.name
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return target.parent / f".{name}.{getattr(os, 'getuid', int)()}{claims.SUFFIX}"


def _made_folder(folder: Storage) -> bool:
    while True:
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder.parent.path, 0o700)
            with contextlib.suppress(FileNotFoundError):  # Another save has just removed it.
                os.mkdir(folder.path, 0o700)
                return True
            if os.path.islink(folder.parent.path):
                return False
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS, errno.ENOTSUP):
                return False
            raise


def _remove_dead_drafts(drafts: Storage, target: Storage) -> None:
    with contextlib.suppress(OSError):
        for name in drafts.names() if target.kind else ():
            if claims.token_in(name) and not claims.is_alive(drafts / name):
                shutil.rmtree((drafts / name).path, ignore_errors=True)


def _linked(draft: Storage, target: Storage) -> bool:
    """A link, unlike a rename, fails if the name is taken. False where there are no links."""
    try:
        os.link(draft.path, target.path)
    except OSError:
        if os.path.lexists(target.path):
            raise already_exists(target.path) from None
        return False
    return True
