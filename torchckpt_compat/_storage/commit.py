"""Replaces the checkpoint in a DCP folder in one step.

New shards get names that no other save uses, so the old checkpoint stays whole beside them.
Renaming the new `.metadata` over the old one is the commit.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import re
import secrets
from typing import Any

from .._errors import CheckpointError
from .._storage.paths import METADATA
from .._text import show
from . import atomic

_DRAFT = f".metadata{atomic.SUFFIX}"
# Lists the shards of a stock checkpoint that is being replaced, whose names do not mark them ours.
_JOURNAL = f".replaced{atomic.SUFFIX}"
_OUR_SHARD = re.compile(r"__\d+_[0-9a-f]{16}_\d+\.distcp")
_ANY_SHARD = re.compile(rb"__\d+_(?:[0-9a-f]{16}_)?\d+\.distcp")


def check_destination(path: str, overwrite: bool) -> None:
    if os.path.exists(path) and not os.path.isdir(path):
        code = errno.ENOTDIR if overwrite else errno.EEXIST
        raise OSError(code, "A file already exists where this state would be a folder", path)
    if not overwrite and os.path.isdir(path) and not all(map(_is_leftover, os.listdir(path))):
        raise atomic.already_exists(path)


class Commit:
    """Rank 0's side of a save, from the lock to the cleaning up."""

    def __init__(self, folder: str, overwrite: bool) -> None:
        self.folder = folder
        self.token = secrets.token_hex(8)
        check_destination(folder, overwrite)
        self._created = not os.path.isdir(folder)
        atomic.make_folders(folder)
        claim = atomic.Claim.take(folder, patience=0)
        if claim is None:
            raise CheckpointError(f"Another process is saving to {show(folder, 1000)} right now.")
        self._claim = claim
        try:
            check_destination(folder, overwrite)  # Another save may have ended just now.
            self._sweep()
        except BaseException:
            claim.release()
            raise

    def publish(self, metadata: Any) -> None:
        """Every rank has written and synced its shards."""
        ends: dict[str, int] = {}
        for place in metadata.storage_data.values():
            name = place.relative_path
            ends[name] = max(ends.get(name, 0), place.offset + place.length)
        for name, end in ends.items():
            if self._size(name) < end:
                raise CheckpointError(
                    f"Rank 0 cannot see all of {show(self._path(name), 1000)}. Every rank must "
                    "write to one shared file system. The save was not committed."
                )
        if stock := [name for name in self._in_use() if not _OUR_SHARD.fullmatch(name)]:
            self._write(_JOURNAL, "\n".join(stock).encode())
        self._write(_DRAFT, pickle.dumps(metadata, 4))
        atomic.inherit(self._path(METADATA), self._path(_DRAFT))
        atomic.sync(self.folder)
        os.replace(self._path(_DRAFT), self._path(METADATA))
        atomic.sync(self.folder)

    def close(self) -> None:
        """Whether or not it was published. What cannot be removed waits for the next save."""
        try:
            self._sweep()
        finally:
            self._claim.release()
        if self._created:
            with contextlib.suppress(OSError):
                os.rmdir(self.folder)  # Succeeds only if the first save failed.

    def _sweep(self) -> None:
        """Removes our files that the current `.metadata` does not name."""
        with contextlib.suppress(OSError):
            names = os.listdir(self.folder)
            ours = {*filter(_OUR_SHARD.fullmatch, names), *self._shards_named_in(_JOURNAL)}
            if unused := ours.intersection(names) - self._in_use():
                atomic.sync(self.folder)  # A commit must be durable before its predecessor goes.
            for name in (*unused, *{_DRAFT, _JOURNAL}.intersection(names)):
                os.unlink(self._path(name))

    def _in_use(self) -> set[str]:
        return self._shards_named_in(METADATA)

    def _shards_named_in(self, name: str) -> set[str]:
        """Searches the bytes, which works for any release's metadata and unpickles nothing."""
        try:
            with open(self._path(name), "rb") as file:
                return {found.decode() for found in _ANY_SHARD.findall(file.read())}
        except FileNotFoundError:
            return set()

    def _write(self, name: str, data: bytes) -> None:
        with open(self._path(name), "wb") as file:
            file.write(data)
        atomic.sync(self._path(name))

    def _size(self, name: str) -> int:
        try:
            with open(self._path(name), "rb") as file:  # Opening refreshes NFS's cached size.
                return os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            return -1

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)


def _is_leftover(name: str) -> bool:
    return name in (_DRAFT, _JOURNAL, atomic.LOCK) or bool(_OUR_SHARD.fullmatch(name))
