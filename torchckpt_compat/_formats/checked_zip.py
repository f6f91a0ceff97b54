"""Stands between `torch.load` and its zip reader, and compares each record with its checksum."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

import torch

from .._errors import DamagedCheckpointError
from .._storage.base import Damage, DamageError, File, FileSlice, MemoryFile, StreamFile, refuse
from .._storage.local import LocalFile, LocalStorage
from .._text import show
from .._torch.serialization import ReadStorage, why_torch_refuses
from .._transfer.reading import Reading
from .._transfer.staging import memory_at
from .zip_archive import LOCAL, MemberBlob, SmallRecords, ZipArchive

_WORTH_THREADS = 8 << 20  # In a smaller file, starting them costs more than they save.
_LARGE = 128 << 10  # From this size on, a record is read by the threads.
_AHEAD = 128 << 20  # How much is read before torch asks for it.
_MAPPED = "torchckpt-mapped"
_TO_LOAD_ANYWAY = 'To load it as it is, use `with torchckpt_compat.unpatched("checked_load"):`.'


class CheckedReader:
    """Gives torch's loader the records of the zip file that begins at `start` of a stream.

    From a file or a `BytesIO` it reads them itself, which is faster than torch's reader and pays
    for the check. Any other stream is read by torch, and the result is checked.
    """

    def __init__(self, torchs: Any, stream: IO[bytes], start: int, name: str) -> None:
        """Raises `DamageError` if the list of records cannot be read."""
        self._torchs, self._stream, self.file = torchs, stream, _file_of(stream, name)
        self.has_record = torchs.has_record
        self._start, self.size = start, self.file.size - start
        self._is_direct = not isinstance(self.file, StreamFile)
        self._small = SmallRecords(self.file, start) if self._is_direct else None
        has_listing = self._small is not None and self._small.has_checksum("data.pkl")
        self.has_checksums = has_listing or self.archive.blob("data.pkl").crc is not None
        self.reads_tensors = self.checks_tensors = True
        self._reading: Reading | None = None
        self._ahead: dict[str, torch.Tensor] = {}
        self._end: int | None = None  # Of the last record, if the stream did not move for it.

    @cached_property
    def archive(self) -> ZipArchive:
        return ZipArchive(self.file, self._start, self.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchs, name)

    @contextlib.contextmanager
    def loading(self, is_mapped: bool) -> Iterator[None]:
        """Goes around the load. It ends the threads, and leaves the stream where torch would.

        Torch asks for no tensor of a file that it maps, so those are read through beforehand.
        """
        has_threads = is_mapped or (self._is_direct and self.size >= _WORTH_THREADS)
        try:
            with Reading(checked=True) if has_threads else contextlib.nullcontext() as reading:
                if reading is not None and is_mapped and self.reads_tensors and self.checks_tensors:
                    self._check_all_tensors(reading)
                self._reading = reading
                yield
        except DamageError as error:
            if "checksum" not in error.damage.problem:
                raise
            raise DamagedCheckpointError(f"{error} {_TO_LOAD_ANYWAY}") from None
        finally:
            self._ahead.clear()
        if self._end is not None:
            self._stream.seek(self._end)

    def get_record(self, name: str) -> bytes:
        if self._small is not None and (found := self._small.read(name)):
            data, self._end = found
            return data
        if name not in self.archive.members and self.has_record(name):  # Torch ignores case.
            return self._torchs.get_record(name)
        blob = self.archive.blob(name)
        data = self._by_torch(blob, self._torchs.get_record, name)
        blob.check(data)
        return data

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        """A tensor's checked bytes, read in the fastest way that their size and stream allow."""
        if not self.reads_tensors:  # Older releases read a tensor that goes to the meta device.
            return ReadStorage(torch.UntypedStorage(size))
        if not self.checks_tensors:
            self._end = None
            return self._torchs.get_storage_from_record(name, size, kind)
        found = self._small is not None and size < _LARGE and self._small.read(name)
        if found and len(found[0]) == size:
            (data, self._end), storage = found, torch.UntypedStorage(size)
            ctypes.memmove(storage.data_ptr(), data, size)
            return ReadStorage(storage)
        blob = self.archive.blob(name)
        if self._is_direct and 0 < size == blob.size and blob.compressed_size is None:
            self._end = blob.locate()[1] + size
            if self._reading is not None and size >= _LARGE:
                return self._read_in_threads(blob, self._reading)
            return ReadStorage(_read(blob))
        tensor = self._by_torch(blob, self._torchs.get_storage_from_record, name, size, kind)
        if size != blob.size:  # Torch does not say how much it has read.
            self.get_record(name)
        elif size:
            blob.check(memory_at(tensor.untyped_storage().data_ptr(), size))
        return tensor

    def serialization_id(self) -> str:
        """Torch's reader takes it from a record that it reads unchecked, when it opens the file."""
        try:
            return self._torchs.serialization_id()
        except UnicodeDecodeError:
            raise DamageError(Damage(self.file.path, None, "its id is garbled")) from None

    def note_mapped(self) -> None:
        """Notes that the file is mapped for writing, so that its checksums may go out of date.

        Its bytes stay as they are: the note is an extended attribute, or else a hidden file. It
        names the checksums, so it does not carry over to what is saved there later.
        """
        path, digest = self.file.path, b"%d" % self.archive.digest()
        try:
            os.setxattr(path, f"user.{_MAPPED}", digest)
        except (OSError, AttributeError):
            with contextlib.suppress(OSError), open(_note_beside(path), "wb") as note:
                note.write(digest)

    def was_mapped(self) -> bool:
        """Whether `note_mapped` was called for this file, in any process."""
        path = self.file.path
        try:
            return int(os.getxattr(path, f"user.{_MAPPED}")) == self.archive.digest()
        except (OSError, ValueError, AttributeError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENODATA, errno.ENOENT):
                return False
        with contextlib.suppress(OSError, ValueError), open(_note_beside(path), "rb") as note:
            return int(note.read(16)) == self.archive.digest()
        return False

    def _check_all_tensors(self, reading: Reading) -> None:
        for name in self.archive.members:
            if name.startswith("data/"):
                reading.add(self.archive.blob(name))
        reading.wait()

    def _by_torch(self, blob: MemberBlob, read: Any, *arguments: Any) -> Any:
        self._end = None if blob.size else self._end
        try:
            return read(*arguments)
        except RuntimeError:
            blob.locate()  # It tells a garbled record from another cause.
            raise

    def _read_in_threads(self, blob: MemberBlob, reading: Reading) -> torch.Tensor:
        """Also reads the next large records, which torch asks for in the order of their numbers."""
        if blob.name not in self._ahead:
            self._ahead.clear()
            # Threads fill these tensors, so no mode of the caller's may wrap them.
            with torch.inference_mode(False), torch._C._DisableFuncTorch():
                for upcoming in self._batch_starting_at(blob):
                    self._ahead[upcoming.name] = reading.bytes_of(upcoming)
                reading.wait()
        return self._ahead.pop(blob.name)

    def _batch_starting_at(self, first: MemberBlob) -> Iterator[MemberBlob]:
        """A record, and the large ones after it that fit into `_AHEAD` together with it."""
        yield first
        key, total = first.name.removeprefix("data/"), first.size
        number = int(key) + 1 if key.isdecimal() else -1
        while (name := f"data/{number}") in self.archive.members:
            blob = self.archive.blob(name)
            number, total = number + 1, total + blob.size
            if total > _AHEAD:
                return
            if blob.size >= _LARGE and blob.compressed_size is None:
                yield blob


def refuse_garbled(stream: IO[bytes], start: int, name: str, error: BaseException) -> None:
    """Raises if the stream holds a torch file so damaged that torch's zip reader cannot open it."""
    file = _file_of(stream, name)
    size = file.size - start
    if file.read(start, len(LOCAL)) != LOCAL:
        return
    # From a garbled entry torch takes stray memory for the version, which a second try may not hit.
    about_version = re.search(r"(PyTorch file with|parse the) version.*", str(error))
    why = why_torch_refuses(FileSlice(file, start, size)) or (about_version and about_version[0])
    if not why:
        return
    with contextlib.suppress(DamageError):
        archive = ZipArchive(file, start, size)
        if "data.pkl" not in archive.members and b"/data.pkl" not in file.read(start, 512):
            return  # It is another program's zip file.
        if "maximum supported version" in why and archive.blob("version").read(checked=True):
            return
    raise DamageError(Damage(name, None, f"cut short or garbled ({show(why)})"))


def _note_beside(path: str) -> str:
    folder, name = os.path.split(LocalStorage(path).behind_links().path)
    return os.path.join(folder, f".{name}.{_MAPPED}")


def _read(blob: MemberBlob) -> torch.UntypedStorage:
    file, start = blob.locate()
    storage = torch.UntypedStorage(blob.size)
    memory = memory_at(storage.data_ptr(), blob.size)
    if file.read_into(start, memory) != blob.size:
        refuse([blob.damage("the file is cut short")])
    blob.check(memory)
    return storage


def _file_of(stream: Any, name: str) -> File:
    """A subclass or a wrapper may give other bytes than its descriptor, as `gzip` does."""
    if type(stream) is io.BytesIO:
        return MemoryFile(name, stream.getvalue())  # This makes no copy.
    raw = stream.raw if type(stream) is io.BufferedReader else stream
    is_plain = type(raw) is io.FileIO and hasattr(os, "preadv")
    if is_plain and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        return LocalFile(name, raw.fileno())
    stream.seek(0, io.SEEK_END)  # Torch's reader seeks before each read.
    return StreamFile(name, stream, stream.tell())
