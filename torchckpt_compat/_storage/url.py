"""Storage on an fsspec file system, such as S3."""

from __future__ import annotations

import contextlib
import datetime
import glob
from collections.abc import Iterator
from typing import Any, BinaryIO

from .base import File, Status, Storage
from .progress import watched

_BLOCK = 1 << 20  # Small reads fetch this many bytes, because the next one is usually near.
# The names under which stores report a file's time and its version.
_TIMES = ("LastModified", "last_modified", "mtime", "created")
_VERSIONS = ("ETag", "etag", "generation", *_TIMES)


class UrlStorage(Storage):
    def __init__(self, files: Any, path: str) -> None:
        """`files` is the fsspec file system, and `path` the whole URL."""
        self.files, self.path = files, path
        # The last link of a chained URL, such as `simplecache::s3://bucket/name`, is the path.
        self.inner_path = files._strip_protocol(path.rpartition("::")[2])

    def at(self, path: str) -> UrlStorage:
        return UrlStorage(self.files, path)

    def status(self) -> Status | None:
        self._forget()
        try:
            info = self.files.info(self.inner_path)
        except FileNotFoundError:
            return None
        finally:
            self._forget()
        time = next((info[name] for name in _TIMES if info.get(name)), 0)
        time = time.timestamp() if isinstance(time, datetime.datetime) else time
        version = next((info[name] for name in _VERSIONS if info.get(name)), None)
        kind, size = "folder" if info["type"] == "directory" else "file", info.get("size") or 0
        return Status(kind, size, time if isinstance(time, (int, float)) else 0, (size, version))

    def names(self) -> list[str]:
        self._forget()
        try:
            paths = self.files.ls(self.inner_path, detail=False)
        finally:
            self._forget()
        own = self.inner_path.strip("/")
        return [path.rstrip("/").rpartition("/")[2] for path in paths if path.strip("/") != own]

    def open(self) -> File:
        return _UrlFile(self)

    @contextlib.contextmanager
    def create(self, sync: bool = True) -> Iterator[BinaryIO]:
        """Closing an upload commits it, also after an error, so the commit is made by hand."""
        is_upload = self.files.async_impl
        file = self.files.open(self.inner_path, "wb", autocommit=not is_upload)
        try:
            yield watched(file)
            file.close()
            if is_upload:
                file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard() if is_upload else file.close()
                file.closed = True  # Else its finaliser would go on with the upload.
            raise
        finally:
            self._forget()

    @contextlib.contextmanager
    def replacing(self, draft_name: str) -> Iterator[Storage]:
        """Yields a place to write to, whose content then becomes this file's in one step.

        The object stores, which are fsspec's asynchronous file systems, do that for any upload.
        """
        if self.files.async_impl:
            yield self
            return
        draft = self.at(f"{self.parent.path}/{draft_name}")
        try:
            yield draft
        except BaseException:
            with contextlib.suppress(OSError):
                draft.remove()
            raise
        if glob.has_magic(draft.inner_path):  # `mv` would take the name for a pattern.
            self.files.cp_file(draft.inner_path, self.inner_path)
            draft.remove()
        else:
            self.files.mv(draft.inner_path, self.inner_path)
        self._forget()

    def publish(self, data: bytes, draft_name: str, sync: bool) -> None:
        with self.replacing(draft_name) as draft, draft.create() as file:
            file.write(data)

    def make_folder(self) -> None:
        self.files.makedirs(self.inner_path, exist_ok=True)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.kind == "file":
                self.files.rm_file(self.inner_path)
        self._forget()

    def sync(self) -> None:
        """An upload is durable when it ends."""

    def resolved(self) -> str:
        return self.files.unstrip_protocol(self.inner_path)

    def _forget(self) -> None:
        """The process shares one cache of listings, which never expires by itself."""
        self.files.invalidate_cache(self.inner_path)


class _UrlFile(File):
    is_remote = True

    def __init__(self, storage: UrlStorage) -> None:
        status = storage.status()
        if status is None or status.kind != "file":
            raise FileNotFoundError(2, "No such file", storage.path)
        self._storage, self.path = storage, storage.path
        self.size, self.version = status.size, status.version
        self._block = 0, b""

    def read(self, start: int, size: int) -> bytes:
        end = min(start + size, self.size)
        block_start, block = self._block
        if end <= start:
            return b""
        if size >= _BLOCK // 4:
            return self._fetch(start, end)
        if not block_start <= start <= end <= block_start + len(block):
            block_start, block = self._block = start, self._fetch(start, start + _BLOCK)
        return block[start - block_start : end - block_start]

    def has_changed(self) -> bool:
        status = self._storage.status()
        return status is None or status.version != self.version

    def _fetch(self, start: int, end: int) -> bytes:
        files, path = self._storage.files, self._storage.inner_path
        return bytes(files.cat_file(path, start=start, end=min(end, self.size)))
