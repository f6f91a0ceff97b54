"""What `torch.save` writes: a zip archive, or the old run of pickles. Each DCP item is one too."""

from __future__ import annotations

import contextlib
import io
import mmap
import pickle
import struct
import sys
import zipfile
from abc import abstractmethod
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import torch

from .._containers import look_up, substitute, with_changes
from .._engine import scopes
from .._errors import CheckpointError, DamagedCheckpointError
from .._pickling.inert import InertUnpickler
from .._pickling.scan import peek_protocol
from .._text import cause, listing, show
from . import skeleton
from .base import Checkpoint, Damage, NeedsTrustError, Objects, Progress, selected
from .stored import Storage, Stored, realise
from .window import Window

OLD_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class TorchFile(Checkpoint):
    is_exact = True

    def __init__(self, window: Window, path: str, key: str | None = None) -> None:
        """With `key`, this is that item of a DCP shard, and the file belongs to the folder."""
        self.window, self.path, self.key, self.size = window, path, key, window.size

    @abstractmethod
    def _unpickle(self) -> tuple[skeleton.Skeleton, Any]: ...

    @cached_property
    def unpickled(self) -> tuple[skeleton.Skeleton, Any]:
        with self.reading():
            return self._unpickle()

    def outline(self) -> Any:
        return self.unpickled[1]

    def lazy(self, objects: Objects) -> Any:
        if not self._foreign():
            return self.outline()
        return _grafted(self.outline(), self._through_torch(objects, None, mapped=True))

    def load(self, objects: Objects, select: str | None = None) -> Any:
        # Under PLAIN the outline is the only safe way. A selection may spare us the objects.
        if (objects is Objects.PLAIN or select is not None) and not self._foreign(select):
            return realise(selected(self.outline(), select))
        return selected(self._through_torch(objects, select, mapped=False), select)

    def mapped(self, objects: Objects) -> Any:
        """The state, with its tensors mapped from the file where torch can do that."""
        return self._through_torch(objects, None, mapped=True)

    def close(self) -> None:
        if self.key is None:
            self.window.file().close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns whatever a garbled file provokes into an error that names the file."""
        try:
            yield
        except (CheckpointError, MemoryError):
            raise
        except skeleton.TooComplexError as error:
            raise CheckpointError(f"{self._damage(f'cannot be examined: {error}')}.") from error
        except Exception as error:
            damage = self._damage(f"cut short or garbled ({cause(error)})")
            raise ItemDamagedError(damage) from error

    def _damage(self, problem: str, key: str | None = None) -> Damage:
        return Damage(self.path, self.key or key, problem)

    def _foreign(self, select: str | None = None) -> dict[str, str]:
        """The objects that are no plain data, each with a key where it stands."""
        outline = self.outline()
        try:
            outline = selected(outline, select)
        except CheckpointError:
            heads = (str(select)[:end] for end, letter in enumerate(str(select)) if letter == ".")
            on_the_way = (outline, *(look_up(outline, head) for head in heads))
            if not any(map(skeleton.foreign_name, on_the_way)):  # An object could hold the key.
                raise
        # What is left of the tensors stands in a key, a set or an attribute.
        rest = substitute(outline, lambda p: None if type(p) is Stored and not p.oddity else p)
        found = {}
        for key, part in skeleton.parts(rest):
            name = skeleton.foreign_name(part)
            if name or type(part) is Stored:
                found[name or "torch.Tensor outside a dict's values"] = key
        return found

    def _through_torch(self, objects: Objects, select: str | None, mapped: bool) -> Any:
        if objects is not Objects.PLAIN:
            return self._torch_load(objects is Objects.SAFE, mapped)
        foreign = self._foreign(select)
        if all(name.startswith("torch.") for name in foreign):  # Sparse tensors and the like.
            with contextlib.suppress(pickle.UnpicklingError):
                return self._torch_load(True, mapped)
        where = [f"{name} at {key or self.key or 'the top'}" for name, key in foreign.items()]
        raise NeedsTrustError(
            f"{show(self.path, 1000)} holds objects that are neither tensors nor plain data: "
            f"{listing(where)}. Unpickling them can run code."
        )

    def _torch_load(self, weights_only: bool, mapped: bool) -> Any:
        # Torch maps only whole zip files with UTF-8 names, and has another loader for this suffix.
        can_map = self.key is None and isinstance(self, ZipFile) and self.is_uncompressed
        is_plain = self.path.isprintable() and not self.path.endswith(".safetensors")
        mapped = mapped and can_map and is_plain
        source = self.path if mapped else io.BufferedReader(self.window.part(0, self.size))
        with scopes.freeze_for_thread(safe_load=True) if weights_only else contextlib.nullcontext():
            return torch.load(source, "cpu", weights_only=weights_only, mmap=mapped)


def _grafted(outline: Any, loaded: Any) -> Any:
    """`loaded`, with its plain tensors left on disk, so that they can be read one at a time."""
    if type(outline) is Stored and not outline.oddity:
        return outline
    if type(outline) is type(loaded) and isinstance(loaded, (dict, list, tuple)):
        names = loaded.keys() & outline.keys() if isinstance(loaded, dict) else range(len(loaded))
        return with_changes(loaded, {name: _grafted(outline[name], loaded[name]) for name in names})
    return loaded


class ItemDamagedError(DamagedCheckpointError):
    def __init__(self, damage: Damage) -> None:
        super().__init__(f"The checkpoint is damaged. {damage}.")
        self.damage = damage

    def __reduce__(self) -> Any:
        return DamagedCheckpointError, self.args


class ZipFile(TorchFile):
    format = "torch"

    def __init__(self, window: Window, path: str, key: str | None = None) -> None:
        super().__init__(window, path, key)
        with self.reading():
            self._archive = zipfile.ZipFile(window)
            # In a cut file, `zipfile` settles for an archive that is stored inside it.
            if min((info.header_offset for info in self._archive.infolist()), default=0):
                raise zipfile.BadZipFile("its list of records is missing")
        infos = [info for info in self._archive.infolist() if not info.filename.endswith("/")]
        self.records = {info.filename.partition("/")[2]: info for info in infos}
        self.is_uncompressed = all(info.compress_type == zipfile.ZIP_STORED for info in infos)

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        intact = True
        for name, info in self.records.items() if checksums else ():
            if info.CRC == 0 and info.file_size:  # After `set_crc32_options(False)`.
                self.unchecked += 1
                continue
            try:
                with self._archive.open(info) as record:
                    while chunk := record.read(_CHUNK):
                        progress(len(chunk))
            except Exception as error:
                intact = intact and name.startswith("data/")
                wrong = "CRC" in str(error)
                problem = "differs from its checksum" if wrong else f"is garbled ({cause(error)})"
                yield self._damage(f"the record {show(name)} {problem}", self._user_of(name))
        if intact and "data.pkl" not in self.records:
            yield self._damage("the record data.pkl is missing")

    def protocol(self) -> int | None:
        return peek_protocol(self._open("data.pkl")) if "data.pkl" in self.records else None

    def _user_of(self, record: str) -> str | None:
        return self._users.get(record) if self.key is None else None

    @cached_property
    def _users(self) -> dict[str, str]:
        try:
            found = list(skeleton.parts(self.outline()))
        except CheckpointError:
            return {}
        return {f"data/{p.storage.key}": key for key, p in reversed(found) if type(p) is Stored}

    def _unpickle(self) -> tuple[skeleton.Skeleton, Any]:
        order = self._open("byteorder").read(10) if "byteorder" in self.records else b"little"

        def storage(key: str, dtype: Any, size: int) -> Storage:
            name = f"data/{key}"
            if name not in self.records or self.records[name].file_size < size:
                raise ValueError(f"the record {name} is missing or too short")
            found = Storage(key, dtype, size, lambda: self._open(name))
            if order != sys.byteorder.encode():
                found.oddity = "torch.Tensor in another byte order"
            return found

        unpickler = skeleton.Skeleton(self._open("data.pkl").read(), 0, storage)
        return unpickler, unpickler.load()

    def _open(self, name: str) -> Any:
        info = self.records[name]
        if info.compress_type != zipfile.ZIP_STORED:
            return self._archive.open(info)
        header = self.window.part(info.header_offset, _LOCAL_HEADER.size).read()
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise ItemDamagedError(
                self._damage(f"the header of the record {show(name)} is garbled")
            )
        return self.window.part(info.header_offset + len(header) + sum(lengths), info.file_size)


class OldFile(TorchFile):
    """Three header pickles, the object, the storages' keys, then each storage after its length."""

    format = "torch (old format)"

    def __init__(self, window: Window, path: str) -> None:
        super().__init__(window, path)
        self._storages: dict[str, Storage] = {}
        self._starts: dict[str, int] = {}

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        try:
            self.outline()
        except ItemDamagedError as error:
            yield error.damage
            return
        self.unchecked = 1 + len(self._starts)  # The format has no checksums.
        cut = {k for k, start in self._starts.items() if start + self._storages[k].size > self.size}
        for key, part in skeleton.parts(self.outline()) if cut else ():
            if type(part) is Stored and part.storage.key in cut:
                yield self._damage("the file is cut short", key)
                return
        if cut:
            yield self._damage("the file is cut short")

    def _torch_load(self, weights_only: bool, mapped: bool) -> Any:
        if weights_only and refuses_old_format():
            raise pickle.UnpicklingError(
                f"{show(self.path, 1000)} is in torch's old format, which torch "
                f"{torch.__version__} refuses under weights_only=True. Rewrite it with "
                "`torchckpt-compat convert SOURCE DESTINATION`, which runs no code for plain "
                "data and dense tensors, or pass weights_only=False if you trust it."
            )
        return super()._torch_load(weights_only, mapped)

    def _unpickle(self) -> tuple[skeleton.Skeleton, Any]:
        def storage(key: str, dtype: Any, size: int) -> Storage:
            found = Storage(key, dtype, size, lambda: self.window.part(self._starts[key], size))
            if sys.byteorder != "little":
                found.oddity = "torch.Tensor in another byte order"
            return self._storages.setdefault(key, found)

        with mmap.mmap(self.window.file().fileno(), 0, access=mmap.ACCESS_READ) as data:
            position = 0
            for _ in range(3):
                position = InertUnpickler(data, position).framing.end
            unpickler = skeleton.Skeleton(data, position, storage)
            value = unpickler.load()
            keys = InertUnpickler(data, unpickler.framing.end)
        position = keys.framing.end
        for key in keys.load():
            self._starts[key] = position + 8
            position += 8 + self._storages[key].size
        if self._starts.keys() != self._storages.keys():
            raise ValueError("a storage is missing")
        return unpickler, value


@cache
def refuses_old_format() -> bool:
    """Whether this torch's `weights_only=True` refuses every such file, as 2.16 does."""
    buffer = io.BytesIO()
    torch.serialization.save(0, buffer, _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return True
    return False
