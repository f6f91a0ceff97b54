"""What s3fs needs to be fast: more connections, fewer round trips, and parts sent side by side."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import io
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Any

from .base import REQUESTS_AT_ONCE

SMALLEST_PART, MOST_PARTS = 5 << 20, 10_000  # S3's limits.
_USUAL_BLOCK = 50 << 20  # The size of s3fs's own parts.
_MEMORY_LIMIT = 400 << 20  # For all uploads of a process together.
_PIECE = 256 << 10  # How much of a body goes to the socket at a time.
_running: weakref.WeakSet[Upload] = weakref.WeakSet()


def is_plain(files: Any) -> bool:
    """Whether it is s3fs, and no subclass has its own way to a file, such as one that encrypts."""
    methods = (getattr(files, name, None) for name in ("open", "_open", "_info"))
    homes = {getattr(method, "__module__", "").partition(".")[0] for method in methods}
    return homes == {"s3fs", "fsspec"} and hasattr(files, "_call_s3")


def file_info(files: Any, path: str) -> dict[str, Any]:
    """As `info`, without its second request, which looks for a folder of that name."""
    bucket, key, _ = files.split_path(path)
    reply = files.call_s3("head_object", Bucket=bucket, Key=key)
    return {**reply, "type": "file", "size": reply["ContentLength"]}


def entries_of(files: Any, path: str) -> list[dict[str, Any]]:
    """As `ls`, which for a new folder would go on to list all that stands beside it."""
    listing = asyncio.run_coroutine_threadsafe(files._lsdir(path, refresh=True), files.loop)
    if not (entries := listing.result()):
        raise FileNotFoundError(errno.ENOENT, "No such folder", path)
    return entries


def allow_many_connections(files: Any) -> None:
    """Lifts botocore's default of ten connections, unless the user has chosen a number.

    A second client would miss whatever the user has set up on this one.
    """
    with contextlib.suppress(AttributeError, TypeError):  # Another release is only slower.
        if "max_pool_connections" not in files.config_kwargs:
            pool = files.s3._endpoint.http_session
            pool._max_pool_connections = REQUESTS_AT_ONCE
            sessions = pool._sessions.values() if hasattr(pool, "_sessions") else [pool._session]
            for session in list(sessions):
                session.connector._limit = REQUESTS_AT_ONCE


def part_size(number: int, block_size: int) -> int:
    """Parts start small, so that many are in flight, and grow, so that 550 GB fit.

    On average they have s3fs's block size, which a user can raise for a larger file.

    >>> sum(part_size(number, 50 << 20) for number in range(MOST_PARTS)) // 10**9
    550
    """
    largest = min(2 * max(block_size, _USUAL_BLOCK), 5 << 30)
    return SMALLEST_PART + (largest - SMALLEST_PART) * number // MOST_PARTS


class _Body(bytearray):
    """The bytes of one request.

    Botocore would make a stream of `bytes`, which is copied and waits for a "100 Continue".
    """


@functools.cache
def _register_body() -> None:
    """Has aiohttp send a `_Body` in pieces. It would copy a plain `bytearray`, and warn."""
    from aiohttp import payload

    class Pieces(payload.Payload):
        """The payload for a `_Body`."""

        @property
        def size(self) -> int:
            return len(self._value)

        def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
            return str(self._value, encoding, errors)

        async def write(self, writer: Any) -> None:
            for start in range(0, self.size, _PIECE):
                await writer.write(memoryview(self._value)[start : start + _PIECE])

    payload.register_payload(Pieces, _Body, order=payload.Order.try_first)


async def _let_requests_proceed() -> None:
    """Signing a part holds up the event loop, so earlier parts get their turns before the next."""
    for _ in range(8):
        await asyncio.sleep(0)


class Upload(io.RawIOBase):
    """A file that appears at `commit`, and never otherwise. A small one is one request."""

    def __init__(self, files: Any, path: str) -> None:
        _register_body()
        self._files, self._path = files, path
        bucket, key, _ = files.split_path(path)
        self._names = {"Bucket": bucket, "Key": key}  # Once it has begun, also its `UploadId`.
        self._part_fields = ["ETag", "ChecksumSHA256"]
        self._buffer, self._position = _Body(), 0
        self._parts: list[Future[dict[str, Any]]] = []
        self._in_flight: deque[tuple[int, Future[Any]]] = deque()  # Each part after its size.

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        while len(rest) > (room := self._part_size() - len(self._buffer)):
            self._buffer += rest[:room]
            self._send_part()
            rest = rest[room:]
        self._buffer += rest
        self._position += len(whole)
        return len(whole)

    def commit(self) -> None:
        if not self._parts:
            self._files.call_s3("put_object", Body=self._buffer, **self._names)
            return
        self._send_part()
        parts = [
            {"PartNumber": number, **{f: reply[f] for f in self._part_fields if f in reply}}
            for number, reply in enumerate((part.result() for part in self._parts), 1)
        ]
        done = {"MultipartUpload": {"Parts": parts}, **self._names}
        self._files.call_s3("complete_multipart_upload", **done)
        _running.discard(self)

    def discard(self) -> None:
        _running.discard(self)
        for part in self._parts:
            part.cancel()
        if "UploadId" in self._names:
            self._files.call_s3("abort_multipart_upload", **self._names)

    def _part_size(self) -> int:
        block_size = self._files.default_block_size
        if getattr(self._files, "fixed_upload_size", False):  # Cloudflare's R2 needs equal parts.
            return block_size
        return part_size(len(self._parts), block_size)

    def _begin(self) -> None:
        reply = self._files.call_s3("create_multipart_upload", **self._names)
        self._names["UploadId"] = reply["UploadId"]
        self._part_fields.append(f"Checksum{reply.get('ChecksumAlgorithm')}")
        allow_many_connections(self._files)
        _running.add(self)

    def _send_part(self) -> None:
        """Starts the buffer on its way, once earlier parts have made room."""
        if not self._parts:
            self._begin()
        if len(self._parts) == MOST_PARTS:
            problem = "The file is too large for one upload. Raise s3fs's default_block_size"
            raise OSError(errno.EFBIG, problem, self._path)
        body, self._buffer = self._buffer, _Body()
        # The next part is being filled meanwhile, and over HTTPS botocore copies each one.
        room = (_MEMORY_LIMIT // max(1, len(_running)) - len(body)) // 2 - len(body)
        while self._in_flight and sum(size for size, _ in self._in_flight) > room:
            self._in_flight.popleft()[1].result()
        number = len(self._parts) + 1
        request = self._files._call_s3("upload_part", PartNumber=number, Body=body, **self._names)
        self._parts.append(asyncio.run_coroutine_threadsafe(request, self._files.loop))
        self._in_flight.append((len(body), self._parts[-1]))
        asyncio.run_coroutine_threadsafe(_let_requests_proceed(), self._files.loop).result()
