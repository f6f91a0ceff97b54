"""A DCP folder: `.metadata`, and the shards that it points into."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

from .._errors import CheckpointError, DamagedCheckpointError
from .._storage.base import Damage, DamageError, Storage, refuse, refuse_empty_or_pointer
from .._storage.claims import SUFFIX
from .._storage.paths import METADATA, is_part_of_folder
from .._text import cause, show, show_path
from .._torch import tensors
from .._torch.tensors import Piece, box, is_quantized
from .._transfer.checksum import crc32
from .._transfer.reading import Progress, Reading
from .._transfer.stored import StoredTensor
from .._tree.marks import Rank
from . import rank_values
from .checkpoint import Checkpoint, TrustLevel
from .items import Need, Shards, require_range, usual_tensor
from .manifest import Entry, Manifest
from .metadata import MetadataReader, manifest_of
from .objects import related_to
from .record import checksums_in
from .torch_file import ZipFile

_UNCOVERED = "its chunks do not cover the tensor exactly"
_Shapes = dict[MetadataIndex, tuple[int, ...]]  # Of each item, as the metadata has them.


class Folder(Checkpoint):
    """Reads `.metadata` at once, and each item only when it is asked for."""

    format = "dcp"
    manifest_is_stored = True

    def __init__(self, storage: Storage, trust: TrustLevel, checked: bool) -> None:
        self.trust = trust
        self.path, self.checked, self._metadata_file = storage.path, checked, storage / METADATA
        data, self._version = self._metadata_file.read_all()
        self.digest, self._metadata_size = crc32(data), len(data)
        where = self._metadata_file.path
        refuse_empty_or_pointer(data, where)
        checksums = checksums_in(data, where) if checked else {}
        self.reader = MetadataReader(data, where, trusted=self.trust is TrustLevel.ANY)
        self.metadata = self.reader.read()
        with self._using_metadata():
            self.differing = rank_values.differing_in(self.metadata)
            self.shards = Shards(storage, {}, checksums)
            self._use(self.metadata)

    def choose_rank(self, rank: Rank, template: rank_values.Template) -> None:
        with self._using_metadata():
            if (view := rank_values.view_for(self.metadata, rank, template)) is not self.metadata:
                self._use(view)

    def _use(self, metadata: dcp.Metadata) -> None:
        self._manifest = manifest_of(metadata)
        self.shards.places = dict(metadata.storage_data)
        for entry in self._manifest.entries.values():
            entry.is_pickle |= is_quantized(entry.dtype)  # Its scale is inside its item.
        self.is_exact = self._manifest.has_structure

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def size(self) -> int:  # type: ignore[override]
        with self._using_metadata():
            return self._metadata_size + sum(p.length for p in self.shards.places.values())

    def stored_size(self, key: str) -> int:
        return getattr(self.shards.places.get(MetadataIndex(key)), "length", 0)

    def read_tensors(self, targets: Mapping[str, list[Piece]], reading: Reading) -> None:
        wanted: dict[MetadataIndex, list[Piece]] = defaultdict(list)
        shapes: _Shapes = {}
        with self._using_metadata():
            for key, pieces in targets.items():
                for piece in pieces:
                    found = list(tensors.overlaps(piece, self._manifest.entries[key].chunks))
                    if not tensors.tiles(tuple(piece.tensor.shape), [part for _, part, _ in found]):
                        refuse([self._damage(key, _UNCOVERED)])
                    for chunk, _, part in found:
                        index = MetadataIndex(key, chunk.offsets)
                        wanted[index].append(part)
                        shapes[index] = tuple(chunk.sizes)
            ordered = self._in_file_order(wanted)
            needs = (
                self._need(index, shapes[index], wanted[index], reading) for index, _ in ordered
            )
            self.shards.read_ahead(needs, keep=reading.only_check)
        for index, place in ordered:
            dtype, shape = self._manifest.entries[index.fqn].dtype, shapes[index]
            stored = self.shards.tensor(index, place, dtype, shape, reading)
            stored = stored or self._dense_tensor(self.open_item(index), shape, reading.checked)
            if stored is not None:
                refuse(self._misfit(index, shape, stored))
                reading.add(stored.blob, [(stored, piece) for piece in wanted[index]])
                continue
            tensor = self.open_item(index).load().detach()
            refuse(self._misfit(index, shape, tensor))
            for corner, target in () if reading.only_check else wanted[index]:
                reading.copy(index.fqn, target, tensor[box(corner, target.shape)])
        reading.wait()

    def require_complete(self, entries: Iterable[Entry]) -> None:
        with self._using_metadata():
            refuse(self._gaps(entries, {}))

    def read_values(self, keys: Collection[str]) -> dict[str, Any]:
        indices = [self._only_index(self._manifest.entries[key]) for key in keys]
        ordered = self._in_file_order(indices)
        self.shards.read_ahead(Need(place) for _, place in ordered)
        return {index.fqn: self.open_item(index).load() for index, _ in ordered}

    def open_item(self, index: MetadataIndex, place: Any = None) -> ZipFile:
        """One item, as the torch file that it is."""
        place = place or self._in_file_order([index])[0][1]
        archive = self.shards.read_item(index, place).archive(_decode)
        return ZipFile(archive, None, self.trust, self.checked)

    def outline_of(self, key: str) -> Any:
        return self.open_item(MetadataIndex(key)).outline()

    def refused_by_default(self, suspects: Iterable[str]) -> list[str]:
        # Torch may have stored a container as one item, or cut a list into several.
        items = dict.fromkeys(filter(self._manifest.is_pickle, self._manifest.entries))
        keys = related_to(items, list(suspects))
        return [key for key in keys if self.open_item(MetadataIndex(key)).refused_by_default()]

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        shapes: _Shapes = {}
        with self._using_metadata():
            found = list(self._gaps(self._manifest.entries.values(), shapes))
            ordered = self.shards.in_file_order(self.shards.places)
            ordered += rank_values.other_ranks_items(self.metadata)
            self.shards.open_all(place for _, place in ordered)
            self.shards.read_ahead(Need(place) for _, place in ordered if checksums)
        yield from found
        for index, place in ordered:
            try:
                require_range(self.shards.file(index, place), place.offset, place.length, index.fqn)
                if checksums:
                    yield from self._damage_in_item(index, place, shapes.get(index), progress)
            except DamageError as error:
                yield error.damage

    def other_files(self) -> list[Storage]:
        folder = self._metadata_file.parent
        shards = {place.relative_path for place in self.shards.places.values()}
        names = sorted(set(folder.names()) - shards)
        return [folder / n for n in names if not is_part_of_folder(n) and not n.endswith(SUFFIX)]

    def has_changed(self) -> bool:
        """A new `.metadata` matters only if it names a shard that was opened for the old one."""
        if self.shards.has_changed():
            return True
        if not self.was_replaced():
            return False
        try:
            data, _ = self._metadata_file.read_all()
        except FileNotFoundError:
            return True
        return any(name.encode() in data for name in self.shards.versions)

    def was_replaced(self) -> bool:
        status = self._metadata_file.status()
        return status is None or status.version != self._version

    def close(self) -> None:
        self.shards.close()

    def _need(
        self, index: MetadataIndex, shape: tuple[int, ...], pieces: list[Piece], reading: Reading
    ) -> Need:
        """What a pass reads of an item. A check reads all."""
        place = self.shards.places[index]
        if reading.checked:
            return Need(place)
        boxes = [] if reading.only_check else [(at, tuple(part.shape)) for at, part in pieces]
        return Need(place, boxes, shape, self._manifest.entries[index.fqn].dtype.itemsize)

    def _dense_tensor(
        self, item: ZipFile, shape: tuple[int, ...], checked: bool
    ) -> StoredTensor | None:
        """The tensor in an item, still on disk. None if only torch can rebuild it."""
        dtype = self._manifest.entries[str(item.key)].dtype
        plain = ZipFile(item.archive, None, TrustLevel.PLAIN, checked)
        found = usual_tensor(item.archive, dtype, shape, checked) or plain.outline()
        return found if type(found) is StoredTensor else None

    def _damage_in_item(
        self, index: MetadataIndex, place: Any, shape: tuple[int, ...] | None, progress: Progress
    ) -> list[Damage]:
        item = self.open_item(index, place)
        found = list(item.damage(True, progress))
        self.unchecked += item.unchecked
        if found or shape is None or not (stored := self._dense_tensor(item, shape, False)):
            return found
        return self._misfit(index, shape, stored)

    def _gaps(self, entries: Iterable[Entry], shapes: _Shapes) -> Iterator[Damage]:
        """Checks that the metadata accounts for all of each entry, and fills in `shapes`."""
        for entry in entries:
            boxes = [(tuple(c.offsets), tuple(c.sizes)) for c in entry.chunks if 0 not in c.sizes]
            items = {MetadataIndex(entry.key, corner): sizes for corner, sizes in boxes}
            shapes.update(items)
            indices = [MetadataIndex(entry.key)] if entry.shape is None else items
            if not all(index in self.shards.places for index in indices):
                yield self._damage(entry.key, "no shard holds its data")
            elif entry.shape is not None and not tensors.tiles(tuple(entry.shape), boxes):
                yield self._damage(entry.key, _UNCOVERED)

    def _misfit(self, index: MetadataIndex, shape: tuple[int, ...], found: Any) -> list[Damage]:
        """Reports an item that is intact, but is not the tensor that the metadata describes."""
        key, dtype = index.fqn, self._manifest.entries[index.fqn].dtype
        if found.shape == shape and found.dtype == dtype:
            return []
        place = self.shards.places[index]
        # A planner may cast a tensor as it is written. A checksum shows that it is the right item.
        if found.shape == shape and self.shards.checksum(place) is not None:
            return []
        holds, belongs = f"{found.dtype} {list(found.shape)}", f"{dtype} {list(shape)}"
        path = f"{self.path}/{place.relative_path}"
        return [Damage(path, key, f"the shard holds {holds} where {belongs} belongs")]

    def _only_index(self, entry: Entry) -> MetadataIndex:
        """The item of an entry that is read as a value."""
        if len(entry.chunks) > 1:
            raise CheckpointError(
                f"{show(entry.key)} is quantized and was saved in shards, each with a scale of its "
                "own, so it cannot be put together."
            )
        return MetadataIndex(entry.key, entry.chunks[0].offsets if entry.chunks else None)

    def _in_file_order(self, indices: Collection[MetadataIndex]) -> list[tuple[MetadataIndex, Any]]:
        """Each index with its place. An index that has none is damage."""
        absent = (index for index in indices if index not in self.shards.places)
        refuse(self._damage(index.fqn, "no shard holds its data") for index in absent)
        return self.shards.in_file_order(indices)

    def _damage(self, key: str, problem: str) -> Damage:
        return Damage(self._metadata_file.path, key, problem)

    @contextlib.contextmanager
    def _using_metadata(self) -> Iterator[None]:
        """Reports an error as damage, because a damaged pickle can put anything into a field."""
        try:
            yield
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            where = show_path(self._metadata_file.path)
            raise DamagedCheckpointError(f"{where} is damaged ({cause(error)}).") from error


def _decode(transforms: Sequence[str], stream: IO[bytes]) -> IO[bytes]:
    """Undoes stream transforms, such as compression, with torch's own registry of them."""
    return dcp.FileSystemReader(".").transforms.transform_load_stream(None, transforms, stream)
