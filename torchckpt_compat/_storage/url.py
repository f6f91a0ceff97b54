"""Storage on an fsspec file system, such as S3."""

from __future__ import annotations

import contextlib
import datetime
import errno
import glob
import math
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, TypeVar

from .._errors import warn
from .._text import cause, show_path
from . import s3
from .base import File, Status, Storage
from .claims import SUFFIX

T = TypeVar("T")

_PAUSES = (0.1, 0.5, 2.0)  # Seconds before each further attempt at a request.
_TRY_LATER = (408, 429, 500, 502, 503, 504)  # Statuses of HTTP.
_BLOCK = 1 << 20  # Small reads fetch this many bytes, because the next one is usually near.
# The files of a DCP folder: its metadata, its shards, and the claims of its saves.
_DCP_FILE = re.compile(rf"\.metadata|__\d+_\w+\.distcp|\.[0-9a-f]{{16}}\..*{re.escape(SUFFIX)}")
# The names under which stores report a file's time and its version.
_TIMES = ("LastModified", "last_modified", "mtime", "created")
_VERSIONS = ("ETag", "etag", "generation", *_TIMES, "modify", "modificationTime", "Last-Modified")
# What a store promises is known only by its class. `async_impl` says nothing: sshfs has it, and
# both writes in place and ignores ranges. A zonal bucket of Google's is written in place too.
_UPLOADS_IN_ONE_STEP = {"S3FileSystem", "AzureBlobFileSystem"}
_SERVES_RANGES = {*_UPLOADS_IN_ONE_STEP, "GCSFileSystem", "HTTPFileSystem"}


def layers_of(files: Any) -> list[Any]:
    """A file system, and then each one that it wraps."""
    inner = getattr(files, "fs", None)
    return [files] if inner is None else [files, *layers_of(inner)]


def _is_one_of(files: Any, class_names: set[str]) -> bool:
    """Whether a file system has one of these classes. `dir://` counts as the one that it wraps."""
    while type(files).__name__ == "DirFileSystem":
        files = files.fs
    return any(kind.__name__ in class_names for kind in type(files).__mro__)


def _status_from(info: dict[str, Any]) -> Status:
    """Translates what fsspec says about a path."""
    modified = next((info[name] for name in _TIMES if info.get(name)), 0)
    modified = modified.timestamp() if isinstance(modified, datetime.datetime) else modified
    version = next((info[name] for name in _VERSIONS if info.get(name)), None)
    kind, size = "folder" if info["type"] == "directory" else "file", info.get("size") or 0
    seconds = modified if isinstance(modified, (int, float)) else 0
    return Status(kind, size, seconds, (size, version))


class UrlStorage(Storage):
    """A URL. A file is replaced by an upload where that takes one step, and else by a rename."""

    def __init__(self, files: Any, path: str) -> None:
        """`files` is the fsspec file system, and `path` the whole URL."""
        self.files, self.path = files, path
        # The last link of a chained URL, such as `simplecache::s3://bucket/name`, is the path.
        self.inner_path = files._strip_protocol(path.rpartition("::")[2])
        self.uploads_in_one_step = _is_one_of(files, _UPLOADS_IN_ONE_STEP)
        self.serves_ranges = _is_one_of(files, _SERVES_RANGES)

    def at(self, path: str) -> UrlStorage:
        return UrlStorage(self.files, path)

    def status(self) -> Status | None:
        self._forget()
        try:
            if self._is_known_object():
                return _status_from(self.ask(lambda: s3.file_info(*self.unwrapped())))
            return _status_from(self.ask(lambda: self.files.info(self.inner_path)))
        except FileNotFoundError:
            return None
        finally:
            self._forget()

    def names(self) -> list[str]:
        itself = self.inner_path.strip("/")
        return [_last_part(path) for path in self._list(detail=False) if path.strip("/") != itself]

    def times_of(self, names: Collection[str]) -> dict[str, float]:
        """One listing has them all."""
        try:
            entries = self._list(detail=True) if names else []
        except (PermissionError, NotImplementedError):
            return super().times_of(names)
        times = {_last_part(info["name"]): _status_from(info).modified for info in entries}
        # An object's own status has whole seconds, and a listing may have more digits.
        rounded = math.floor if self.uploads_in_one_step else float
        return {name: rounded(times.get(name, 0)) for name in names}

    def open(self) -> File:
        return _RangedFile(self) if self.serves_ranges else _StreamedFile(self)

    @contextlib.contextmanager
    def create(self, sync: bool = True) -> Iterator[BinaryIO]:
        """Closing an upload commits it, so after an error it is discarded instead."""
        files, path = self.unwrapped()
        is_s3 = s3.is_plain(files)
        if is_s3:
            file: Any = s3.Upload(files, path)
        else:
            file = self.files.open(self.inner_path, "wb", autocommit=True)
        try:
            with self._naming_the_store():
                yield file
                if is_s3:
                    file.commit()
                file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                if self.uploads_in_one_step and not is_s3:
                    file.closed = True  # Else its finaliser would go on with the upload.
                (file.discard if self.uploads_in_one_step else file.close)()
            raise
        finally:
            self._forget()

    def replace_with(self, draft: Storage) -> str | None:
        assert isinstance(draft, UrlStorage)
        try:
            draft._rename_to(self)
        except OSError as error:
            if not (isinstance(error, FileExistsError) or error.errno == errno.EEXIST):
                raise
        if draft.kind is None:
            return None
        # SMB refuses to rename over a file, and WebHDFS does so in silence.
        self._replace_in_two_steps(draft)
        return "its file system does not rename over a file"

    def _replace_in_two_steps(self, draft: UrlStorage) -> None:
        """Moves this file aside first, and puts it back if the draft does not take its place."""
        warn(
            f"{show_path(self.path)} is replaced in two steps, because its file system does not "
            "rename over a file. A save that dies between them leaves it under a hidden name."
        )
        aside = self.at(f"{draft.path}.old")
        self._rename_to(aside)
        try:
            draft._rename_to(self)
            if draft.kind:
                raise OSError(errno.EIO, "The file could not be renamed", draft.path)
        except BaseException:
            aside._rename_to(self)
            raise
        aside.remove()

    def _rename_to(self, target: UrlStorage) -> None:
        if glob.has_magic(self.inner_path):  # `mv` would take the name for a pattern.
            self.files.cp_file(self.inner_path, target.inner_path)
            self.remove()
        else:
            self.files.mv(self.inner_path, target.inner_path)
        target._forget()

    def make_folder(self) -> None:
        self.files.makedirs(self.inner_path, exist_ok=True)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (kind := "file" if self._is_known_object() else self.kind) == "file":
                try:
                    self.files.rm_file(self.inner_path)
                except NotImplementedError:  # It has only `rm`, which is all that torch needs.
                    self.files.rm(self.inner_path)
            elif kind == "folder" and not self.names():
                self.files.rmdir(self.inner_path)
        self._forget()

    def remove_all(self, names: Collection[str]) -> None:
        """S3 takes a thousand names in one request, and other stores take them side by side."""
        paths = [f"{self.inner_path.rstrip('/')}/{name}" for name in names]
        if paths and not any(map(glob.has_magic, paths)):  # `rm` would take it for a pattern.
            with contextlib.suppress(Exception):  # One is missing, or the store takes no lists.
                self.files.rm(paths)
                return self._forget()
        super().remove_all(names)

    def sync(self) -> None:
        """An upload is durable when it ends."""

    def resolved(self) -> str:
        return self.files.unstrip_protocol(self.inner_path)

    def unwrapped(self) -> tuple[Any, str]:
        """The file system behind any `dir://`, and this path on it."""
        files, path = self.files, self.inner_path
        while type(files).__name__ == "DirFileSystem":
            files, path = files.fs, files._join(path)
        return files, path

    def ask(self, request: Callable[[], T]) -> T:
        """Makes a request that only reads, and repeats it while a web server says to try later.

        The libraries for object stores repeat their requests by themselves.
        """
        with self._naming_the_store():
            for pause in _PAUSES:
                try:
                    return request()
                except Exception as error:
                    if getattr(error.__cause__ or error, "status", None) not in _TRY_LATER:
                        raise
                time.sleep(pause)
            return request()

    @contextlib.contextmanager
    def _naming_the_store(self) -> Iterator[None]:
        """Turns a network library's error into an `OSError` that names the path."""
        try:
            yield
        except Exception as error:
            # For a web server, fsspec reports every failure as a missing file.
            found = (error.__cause__ if type(error) is FileNotFoundError else None) or error
            library = type(found).__module__.partition(".")[0]
            is_answer = hasattr(found, "response") or hasattr(found, "status")
            is_outage = not is_answer or getattr(found, "status", None) in _TRY_LATER
            if library not in ("botocore", "aiobotocore", "aiohttp") or not is_outage:
                raise
            problem = f"The request to the store failed ({cause(found)})"
            raise OSError(errno.EIO, problem, self.path) from error

    def _is_known_object(self) -> bool:
        """Whether it is on S3, under a name that is a file's if anything is there."""
        return bool(_DCP_FILE.fullmatch(self.name)) and s3.is_plain(self.unwrapped()[0])

    def _list(self, detail: bool) -> list[Any]:
        self._forget()
        try:
            if "/" in self.inner_path.strip("/") and s3.is_plain(self.files):
                entries = self.ask(lambda: s3.entries_of(self.files, self.inner_path.rstrip("/")))
                return entries if detail else [entry["name"] for entry in entries]
            return self.ask(lambda: self.files.ls(self.inner_path, detail=detail))
        finally:
            self._forget()

    def _forget(self) -> None:
        """The process shares one cache of listings, which never expires by itself."""
        self.files.invalidate_cache(self.inner_path)
        # FTP takes a file's status from the cached listing of its folder.
        self.files.invalidate_cache(self.inner_path.rpartition("/")[0] or "/")


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


class _UrlFile(File):
    """An open file at a URL. It holds no connection until it is read."""

    is_remote = True

    def __init__(self, storage: UrlStorage) -> None:
        status = storage.status()
        if status is None or status.kind != "file":
            raise FileNotFoundError(2, "No such file", storage.path)
        self._storage, self.path = storage, storage.path
        _, self.size, self.modified, self.version = status

    def read(self, start: int, size: int) -> bytes:
        return b"".join(self._pieces(start, size))

    def read_into(self, start: int, buffer: memoryview) -> int:
        done = 0
        for piece in self._pieces(start, len(buffer)):
            buffer[done : done + len(piece)] = piece
            done += len(piece)
        return done

    def fetch(self, start: int, end: int) -> bytes:
        """A short reply from a file that has not changed is the network's fault, and no damage."""
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            data = self._storage.ask(lambda: self._request(start, end))
            if len(data) == end - start or self.has_changed():
                return data
        raise OSError(errno.EIO, "The store sends only a part of what it is asked for", self.path)

    def has_changed(self) -> bool:
        status = self._storage.status()
        return status is None or status.version != self.version

    def close(self) -> None:
        self.disconnect()
        if self.read_ahead is not None:
            self.read_ahead.forget(self)

    @abstractmethod
    def _request(self, start: int, end: int) -> bytes: ...

    def _unplanned(self, start: int, end: int) -> bytes:
        return self.fetch(start, end)

    def _pieces(self, start: int, size: int) -> Iterator[bytes | memoryview]:
        """The bytes of a range, from the read-ahead as far as that has them."""
        end = min(start + size, self.size)
        while start < end:
            piece = self.read_ahead and self.read_ahead.bytes_at(self, start)
            if not piece:
                yield self._unplanned(start, end)
                return
            yield piece[: end - start]
            start += len(piece)


class _RangedFile(_UrlFile):
    """A file in an object store or on a web server, which serves many ranges at once."""

    def __init__(self, storage: UrlStorage) -> None:
        super().__init__(storage)
        self._block = 0, b""  # The bytes that were fetched around a small read, and their start.
        # A web server may ignore the range, and send the file. One request at a time finds out.
        self._may_send_all = _is_one_of(storage.files, {"HTTPFileSystem"})
        self._lock = threading.Lock()
        if _is_one_of(storage.files, {"S3FileSystem"}):
            s3.allow_many_connections(storage.unwrapped()[0])

    def disconnect(self) -> None:
        self._block = 0, b""

    def _unplanned(self, start: int, end: int) -> bytes:
        at, block = self._block
        if not at <= start <= end <= at + len(block):
            if end - start >= _BLOCK // 4:
                return self.fetch(start, end)
            at = max(0, min(start, self.size - _BLOCK // 4))  # A zip is read from its end.
            block = self.fetch(at, min(at + _BLOCK, self.size))
            if len(self._block[1]) < self.size:
                self._block = at, block
        return block[start - at : end - at]

    def _request(self, start: int, end: int) -> bytes:
        """One request for a range. If a web server sends the whole file, that is kept."""
        files, path = self._storage.files, self._storage.inner_path
        with self._lock:
            if self._may_send_all:
                data = self._block[1]
                if len(data) < self.size:
                    data = bytes(files.cat_file(path, start=start, end=end))
                if len(data) < self.size:
                    self._may_send_all = False
                    return data
                self._block = 0, data
                return data[start:end]
        data = bytes(files.cat_file(path, start=start, end=end))
        return data[start:end] if len(data) > end - start else data


class _StreamedFile(_UrlFile):
    """A file on HDFS, FTP or the like, whose client may have one connection for all its files."""

    allows_threads = False
    _stream: Any = None

    def disconnect(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _request(self, start: int, end: int) -> bytes:
        if self._stream is None:
            self._stream = self._storage.files.open(self._storage.inner_path, "rb")
        self._stream.seek(start)
        return bytes(self._stream.read(end - start))
