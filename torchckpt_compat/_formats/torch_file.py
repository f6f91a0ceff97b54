"""What `torch.save` writes: a zip archive, or the old run of pickles. Each DCP item is one too.

Where several ranks saved one file, further records hold the values that differ from rank 0's.
"""

from __future__ import annotations

import contextlib
import io
import json
import pickle
import sys
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from .._errors import CheckpointError
from .._pickling.unpicklers import InertUnpickler, check_framing, peek_protocol
from .._storage.base import Damage, DamageError, File, FileSlice, Storage, refuse
from .._text import cause, show_path
from .._torch.serialization import allowed_globals, refuses_old_format
from .._transfer.reading import Progress, Reading
from .._transfer.stored import Blob, StoredTensor
from .._tree.marks import Rank
from .._tree.reachable import TooComplexError, check_size, reachable
from . import objects, outlining
from .checkpoint import SingleFile, TrustLevel, selected
from .rank_values import Differing, Holders, Template, kind_of
from .zip_archive import ZipArchive

OLD_MAGIC = 0x1950A86A20F9469CFC6C
_RANKS, _RANK_RECORD = "torchckpt_compat/ranks.json", "torchckpt_compat/rank-{}"


def records_of_ranks(
    world_size: int, holders: Mapping[str, Holders], files: Mapping[int, bytes]
) -> dict[str, bytes]:
    """The records for the values that differ. `files` has a torch file of each rank's values."""
    if not holders:
        return {}
    values = {key: [kind_of(key, held), *held.values()] for key, held in holders.items()}
    index = json.dumps({"size": world_size, "values": values}).encode()
    return {_RANKS: index, **{_RANK_RECORD.format(rank): file for rank, file in files.items()}}


@contextlib.contextmanager
def _parsing(path: str, key: str | None) -> Iterator[None]:
    """Turns whatever a garbled file provokes into an error that names the file."""
    try:
        yield
    except (CheckpointError, MemoryError, OSError):
        raise
    except TooComplexError as error:
        problem = Damage(path, key, f"cannot be examined: {error}")
        raise CheckpointError(f"{problem}. It may still load without a template.") from error
    except Exception as error:
        raise DamageError(Damage(path, key, f"cut short or garbled ({cause(error)})")) from error


class TorchFile(SingleFile):
    """Outlines a file's pickle, and has torch build only those objects that a load asks for."""

    is_exact = True
    key: str | None = None  # Of the DCP item that this is.
    _built: tuple[set[str], Any] | None = None  # The keys of the built objects, and the state.

    @abstractmethod
    def _read_outline(self) -> tuple[outlining.OutlineUnpickler, Any]:
        """The unpickler that made the outline, and the outline."""

    @abstractmethod
    def _unpickle(self, wanted: objects.StandIns | None, lazily: bool) -> Any:
        """Has torch's loader build the `wanted` parts of the outline, or with None everything.

        With `lazily`, the dense tensors in plain containers may stay on disk.
        """

    @cached_property
    def unpickled(self) -> tuple[outlining.OutlineUnpickler, Any]:
        """The outline, after the unpickler that knows the pickle's protocol and globals."""
        with _parsing(self.path, self.key):
            return self._read_outline()

    def refused_by_default(self, suspects: Iterable[str] = ()) -> list[str]:
        """The outline shows every object at once, so a file has no use for `suspects`."""
        allowed = allowed_globals(with_users=True)
        refused = {name for name in self.unpickled[0].globals if name not in allowed}
        return [
            key
            for key, parts in self._stand_ins.items()
            if not refused.isdisjoint(map(outlining.stand_in_name, reachable(parts)))
        ]

    def outline(self) -> Any:
        return self.unpickled[1]

    def state(self) -> Any:
        return self.outline() if self._built is None else self._built[1]

    def load(self, select: str | None = None, progress: Progress = lambda size: None) -> Any:
        wanted = self._wanted([select or ""])
        if wanted == {}:
            return super().load(select, progress)
        return selected(self._build(wanted, lazily=False), select)

    def build_objects_for(
        self, keys: Collection[str], resolve: Callable[[Any], Any] | None
    ) -> bool:
        wanted, built = self._wanted(keys), self._built[0] if self._built else set()
        if built.issuperset([""] if wanted is None else wanted):
            return False
        if wanted is not None:
            wanted = {**wanted, **{key: self._stand_ins[key] for key in built}}
        state = self._build(wanted, lazily=True)
        with _parsing(self.path, self.key):
            check_size(state)
        self._built, self._manifest, self._resolve = (set(wanted or [""]), state), None, resolve
        return True

    def close(self) -> None:
        super().close()
        self._built = None

    @cached_property
    def _has_outline(self) -> bool:
        """False for a sound pickle that only torch can follow, such as one that contains itself."""
        try:
            self.outline()
        except CheckpointError:
            if self.trust is TrustLevel.PLAIN:
                raise
            refuse(self.damage(self.checked))
            return False
        return True

    @cached_property
    def _stand_ins(self) -> objects.StandIns:
        return objects.stand_ins_of(self.outline()) if self._has_outline else {}

    def _wanted(self, keys: Collection[str]) -> objects.StandIns | None:
        """The objects that hide any of the flat keys. None if torch must see the whole pickle."""
        if self.trust is TrustLevel.WEIGHTS_ONLY or not self._has_outline:
            return None
        # A key that collides is called by its path, which does not show the flat keys above it.
        is_by_path = self._ambiguous and any(key.startswith("(") for key in keys)
        return objects.related_to(self._stand_ins, [""] if is_by_path else keys)

    def _build(self, wanted: objects.StandIns | None, lazily: bool) -> Any:
        """Unpickles, and explains a refusal by the keys of the objects."""
        where = self.path, self.key
        with objects.explaining_refusal(*where, self.trust, lambda: wanted or self._stand_ins):
            return self._unpickle(wanted, lazily)

    def _outliner(
        self, data: bytes, start: int, blob: outlining.FindBlob, byte_order: str
    ) -> outlining.OutlineUnpickler:
        is_native, takes_numpy = byte_order == sys.byteorder, self.trust != TrustLevel.WEIGHTS_ONLY
        return outlining.OutlineUnpickler(data, start, blob, is_native, takes_numpy)

    def _name_blobs(self) -> None:
        """Gives each storage the key of a tensor that uses it, for the errors about it."""
        with contextlib.suppress(CheckpointError, ValueError):
            for key, entry in self.manifest.entries.items():
                if type(entry.value) is StoredTensor:
                    entry.value.blob.key = entry.value.blob.key or key


class ZipFile(TorchFile):
    """A zip archive with the pickle in `data.pkl`, and each storage in a record of its own."""

    format = "torch"

    def __init__(
        self, archive: ZipArchive, storage: Storage | None, trust: TrustLevel, checked: bool
    ) -> None:
        super().__init__(archive.file, storage, trust, checked)
        self.archive, self.key, self.size = archive, archive.key, archive.size
        self.digest = archive.digest()

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        found: list[Damage] = []
        if checksums and self.key is None:
            self._name_blobs()
        with Reading(checked=True, progress=progress, on_damage=found.append) as reading:
            for name in self.archive.members if checksums else ():
                try:
                    reading.add(self.archive.blob(name))
                except DamageError as error:
                    found.append(error.damage)
        self.unchecked = reading.unchecked
        return iter(found or self.archive.why_torch_refuses())

    @property
    def differing(self) -> Differing:  # type: ignore[override]
        size, values = self._rank_index
        return Differing(size, {key: kind for key, (kind, *_) in values.items()})

    def choose_rank(self, rank: Rank, template: Template) -> None:
        size, values = self._rank_index
        files: dict[int, Any] = {}  # By rank: a dict that gives each key its path and its value.
        for key, (_, _, *others) in values.items() if size == rank.world_size else ():
            for first in (ranks[0] for ranks in others if rank.number in ranks):
                if first not in files:
                    blob = self.archive.blob(_RANK_RECORD.format(first))
                    archive = ZipArchive(*blob.locate(), blob.size, key)
                    files[first] = ZipFile(archive, None, self.trust, self.checked).load()
                self._replaced.append(files[first][key])
                self._manifest = None

    @cached_property
    def _rank_index(self) -> tuple[int, dict[str, list[Any]]]:
        """The number of ranks, and for each differing key its kind and the ranks of each value."""
        if _RANKS not in self.archive.members:
            return 1, {}
        with _parsing(self.path, None):
            index = json.loads(self.archive.blob(_RANKS).read(self.checked))
            values = index["values"].items()
            return int(index["size"]), {k: [str(v[0]), *map(list, v[1:])] for k, v in values}

    def protocol(self) -> int | None:
        """The label of the pickle, which is not read any further."""
        if "data.pkl" not in self.archive.members:
            return None
        return peek_protocol(FileSlice(*self.archive.blob("data.pkl").locate(), 2))

    def _read_outline(self) -> tuple[outlining.OutlineUnpickler, Any]:
        archive = self.archive

        def blob(key: str, size: int) -> Blob:
            if (found := archive.blob(f"data/{key}")).size < size:
                raise ValueError(f"the record data/{key} is too short")
            return found

        data = archive.blob("data.pkl").read(self.checked)
        unpickler = self._outliner(data, 0, blob, archive.byte_order(self.checked))
        return unpickler, unpickler.load()

    def _unpickle(self, wanted: objects.StandIns | None, lazily: bool) -> Any:
        can_select = (wanted is not None or lazily) and self._has_outline
        selection = objects.Selection(*self.unpickled, wanted, lazily) if can_select else None
        try:
            return objects.unpickle(self.archive, self.trust, self.checked, selection)
        except DamageError:
            refuse(self.damage(self.checked))  # It takes the time to find the key.
            raise


class OldFile(TorchFile):
    """Three header pickles, the object, the storages' keys, then each storage after its length."""

    format = "torch (old format)"

    def __init__(self, file: File, storage: Storage, trust: TrustLevel, checked: bool) -> None:
        super().__init__(file, storage, trust, checked)
        self._blobs: dict[str, Blob] = {}

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        try:
            self.outline()
        except DamageError as error:
            return iter([error.damage])
        except CheckpointError:
            if self.trust is TrustLevel.PLAIN:
                raise
        self.unchecked = 1 + len(self._blobs)  # The format has no checksums.
        cut = [blob for blob in self._blobs.values() if blob.start + blob.size > self.size]
        if cut:
            self._name_blobs()
        return iter([blob.damage("the file is cut short") for blob in cut[:1]])

    def _unpickle(self, wanted: objects.StandIns | None, lazily: bool) -> Any:
        refuse(self.damage(self.checked))
        weights_only = self.trust is not TrustLevel.ANY
        if weights_only and refuses_old_format():
            raise pickle.UnpicklingError(
                f"{show_path(self.path)} is in torch's old format, which torch "
                f"{torch.__version__} refuses under weights_only=True. Rewrite it with "
                "`torchckpt-compat convert SOURCE DESTINATION`, which runs no code for plain "
                "data and dense tensors, or pass weights_only=False if you trust it."
            )
        stream = io.BufferedReader(FileSlice(self.file, 0, self.size))
        return torch.load(stream, "cpu", weights_only=weights_only, mmap=False)

    def _read_outline(self) -> tuple[outlining.OutlineUnpickler, Any]:
        """Only the pickle gives the storages' sizes, so their places are worked out after it."""
        blobs, file = self._blobs, self.file

        def blob(key: str, size: int) -> Blob:
            if blobs.setdefault(key, Blob(file, key, 0, size, None)).size < size:
                raise ValueError(f"the storage {key} has two sizes")
            return blobs[key]

        data, starts = self._pickles()
        unpickler = self._outliner(data, starts[3], blob, "little")
        value, keys = unpickler.load(), InertUnpickler(data, starts[4]).load()
        if set(keys) != blobs.keys():
            raise ValueError("a storage is missing")
        position = starts[5]
        for key in keys:
            blobs[key].start = position + 8
            position += 8 + blobs[key].size
        return unpickler, value

    def _pickles(self) -> tuple[bytes, list[int]]:
        """The head of the file, and where in it each pickle starts. Nothing gives their length."""
        length = 1 << 20
        while True:
            data, starts = self.file.read(0, length), [0]
            try:
                for _ in range(5):
                    starts.append(check_framing(data, starts[-1]).end)
                return data, starts
            except pickle.UnpicklingError as error:
                if length >= self.size or "cut short" not in str(error):
                    raise
            length *= 4
