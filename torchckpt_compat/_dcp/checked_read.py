"""Checks what one of torch's readers reads, before torch unpickles it."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._errors import CheckpointError, DamagedCheckpointError
from .._formats.checkpoint import TrustLevel
from .._formats.items import Item
from .._formats.torch_file import ZipFile
from .._formats.trailer import Checksums, checksums_in
from .._formats.zip_archive import ZipArchive
from .._storage.base import MemoryFile
from .._storage.damage import Damage, DamageError, refuse
from .._storage.paths import METADATA
from .._text import show
from .._transfer.checksum import crc32
from . import known
from .instance_hooks import Hook, swapped

_ATTRIBUTE = "_torchckpt_compat_metadata"
_PARTLY = "The template may be partly filled."


class _Opened(NamedTuple):
    """What `.metadata` was when a reader read it."""

    path: str
    version: object
    digest: int
    checksums: Checksums


def check_metadata(reader: Any, is_for_one_rank: bool) -> None:
    """Refuses a damaged `.metadata`, and keeps its checksums for the reader's `read_data`.

    Torch turns to a rank's own metadata after any error, and that may be an older save's.
    """
    vars(reader).pop(_ATTRIBUTE, None)
    folder = known.folder_of(reader)
    try:
        data, version = (folder / METADATA).read_all() if folder else (b"", None)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and known.cache_of(reader) is not None:
            known.bypass_cache(reader)
        return  # Torch's own read fails next, with the error that callers expect.
    checksums = checksums_in(data, f"{reader.path}/{METADATA}")
    has_cache = known.cache_of(reader) is not None
    if data and has_cache and not _cache_is_current(reader, data, checksums):
        known.bypass_cache(reader)
    if data and not is_for_one_rank:
        vars(reader)[_ATTRIBUTE] = tuple(_Opened(str(reader.path), version, crc32(data), checksums))


def _cache_is_current(reader: Any, metadata: bytes, checksums: Checksums) -> bool:
    """Whether the reader's cache holds the save that this `.metadata` from the store belongs to."""
    path = f"{reader.path}/{METADATA}"
    # With neither of these, two steps can have the very same `.metadata`.
    if b"save_id" not in metadata and not checksums:
        return False
    with contextlib.suppress(Exception), known.cache_of(reader).open(path, "rb") as cached:
        return cached.read() == metadata
    return False  # A block cache fails in its own ways on a file that has changed.


def checksums_of(reader: Any) -> Checksums:
    opened = _opened(reader)
    return opened.checksums if opened else {}


@contextlib.contextmanager
def checking_items(reader: Any, requests: list[Any]) -> Iterator[None]:
    """Goes around a `read_data`."""
    # All ranks have read `.metadata` by now. So if none sees it replaced, they read the same one.
    _require_same_save(reader, "Nothing was read.")
    checker = _Checker(reader, requests)
    try:
        with swapped(reader, _slice_file=Hook(checker.slice_file, reader._slice_file)):
            yield
        if not checksums_of(reader):
            _require_same_save(reader, _PARTLY)
    except Exception as error:
        damage = (
            error if isinstance(error, DamagedCheckpointError) else checker.damage_in_last_item()
        )
        if damage is None and not isinstance(error, FileNotFoundError):
            raise
        _require_same_save(reader, _PARTLY)
        if damage is None:
            raise
        raise DamagedCheckpointError(f"{damage} {_PARTLY}") from error


class _Checker:
    def __init__(self, reader: Any, requests: list[Any]) -> None:
        self._reader, self._requests = reader, requests
        self._last: DamageError | ZipArchive | None = None

    def damage_in_last_item(self) -> DamageError | None:
        """Why the last item may have failed in torch.

        A planner can have a format of its own, so an item is not damaged just for being no zip.
        """
        if not isinstance(self._last, ZipArchive):
            return self._last
        item = ZipFile(self._last, None, TrustLevel.PLAIN, checked=True)
        try:
            refuse(item.damage(checksums=False))
            item.outline()
        except CheckpointError as error:
            return error if isinstance(error, DamageError) else None
        return None

    @functools.cached_property
    def _by_place(self) -> dict[int, Any]:
        places = self._reader.storage_data
        return {id(places.get(request.storage_index)): request for request in self._requests}

    def slice_file(self, slice_file: Callable[..., Any], file: Any, place: Any) -> Any:
        """Reads the item's bytes once, for the check and for torch."""
        self._last, stream = None, slice_file(file, place)
        request, reader = self._by_place.get(id(place)), self._reader
        if request is None:
            return stream
        data = stream.read(place.length)
        while len(data) < place.length and (more := stream.read(place.length - len(data))):
            data += more
        path, key = f"{reader.path}/{place.relative_path}", request.storage_index.fqn
        if len(data) < place.length:
            raise DamageError(Damage(path, key, "the shard is cut short"))
        item = Item(MemoryFile(path, data), 0, place, key, request.type.name == "TENSOR")
        expected = checksums_of(reader).get(place.relative_path, {}).get(place.offset)
        item.expect(expected)
        if expected is not None and request.type.name != "TENSOR":  # That covered every byte.
            return io.BytesIO(data)
        try:
            archive = item.archive(
                lambda *how: reader.transforms.transform_load_stream(request, *how)
            )
        except CheckpointError as error:
            self._last = error if isinstance(error, DamageError) else None
        else:
            archive.check_members()
            self._last = archive
        return io.BytesIO(data)


def _opened(reader: Any) -> _Opened | None:
    fields = vars(reader).get(_ATTRIBUTE)  # A plain tuple, because readers get pickled.
    return _Opened(*fields) if fields and fields[0] == str(reader.path) else None


def _require_same_save(reader: Any, consequence: str) -> None:
    opened, folder = _opened(reader), known.folder_of(reader)
    if opened is None or folder is None:
        return
    with contextlib.suppress(FileNotFoundError):
        status = (folder / METADATA).status()
        if status is not None and status.version == opened.version:
            return
        if crc32((folder / METADATA).read_all()[0]) == opened.digest:
            return
    raise CheckpointError(
        f"Another save replaced {show(folder.path, 1000)} during the load. {consequence} "
        "Load it again."
    )
