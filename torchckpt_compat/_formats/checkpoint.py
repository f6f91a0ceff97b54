"""What every format has in common, and what those that are read as one file add to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch

from .._errors import CheckpointError
from .._storage.base import Damage, DamageError, File, Storage, refuse
from .._text import listing, show
from .._torch.tensors import Piece, box, is_dense
from .._transfer.reading import Progress, Reading
from .._transfer.stored import Blob, SlicedTensor, StoredTensor
from .._tree.containers import ABSENT, look_up, substitute, with_changes
from .._tree.marks import Rank
from .._tree.tree import STATE, Kind, Node, Tree
from .manifest import Container, Entry, Manifest
from .rank_values import Differing, Template


class TrustLevel(Enum):
    """Which pickled objects a read may build."""

    PLAIN = auto()  # Tensors and plain data, as for the command line.
    DEFAULT = auto()  # Also what `weights_only=True` allows.
    WEIGHTS_ONLY = auto()  # Exactly what torch's `weights_only=True` allows.
    ANY = auto()

    @classmethod
    def of(cls, weights_only: bool | None) -> TrustLevel:
        """The level for the public argument `weights_only`."""
        if weights_only is None:
            return cls.DEFAULT
        return cls.WEIGHTS_ONLY if weights_only else cls.ANY


class NeedsTrustError(CheckpointError):
    """The checkpoint holds objects that `TrustLevel.PLAIN` does not build."""


class Checkpoint(ABC):
    """An open checkpoint of any format. Leaving its `with` block closes it."""

    format: str
    path: str
    size: int
    trust: TrustLevel
    checked: bool  # Whether reads compare checksums.
    digest: int | None = None  # Differs between two saves, if the format lets one tell.
    manifest_is_stored = False  # Else it is made from the state, which has to be outlined first.
    is_exact = False  # Whether it keeps empty dicts, key types and nesting.
    caveat: str | None = None  # What cannot be known about it, for a command to say.
    unchecked = 0  # Records that `damage` had to pass without a checksum.
    differing = Differing(1, {})  # The keys under which its ranks saved different values.

    @property
    @abstractmethod
    def manifest(self) -> Manifest:
        """What it holds, as far as that is known without building objects."""

    @abstractmethod
    def read_tensors(self, targets: Mapping[str, list[Piece]], reading: Reading) -> None:
        """Fills each piece from the saved tensor with its key."""

    @abstractmethod
    def read_values(self, keys: Collection[str]) -> dict[str, Any]:
        """Unpickles entries that are not plain tensors, as far as `trust` allows."""

    @abstractmethod
    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        """All that is wrong with it. Without `checksums`, it reads no tensor data."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Whether a save may have changed bytes that were read, or that are still to be read."""

    @abstractmethod
    def was_replaced(self) -> bool:
        """Whether the path now holds another save."""

    @abstractmethod
    def close(self) -> None: ...

    def require_complete(self, entries: Iterable[Entry]) -> None:  # noqa: B027
        """Refuses tensors whose saved chunks leave a gap, before memory is taken for them."""

    def choose_rank(self, rank: Rank, template: Template) -> None:  # noqa: B027
        """From now on, shows the values that this rank saved, if as many ranks saved as load."""

    def refused_by_default(self, suspects: Iterable[str]) -> list[str]:
        """The keys of the objects that a load refuses unless it is told to trust the checkpoint.

        A format that has to open each item for that looks only at the flat keys in `suspects`.
        """
        return []

    def outline_of(self, key: str) -> Any:
        """What is in a pickled entry, with no object built."""
        return self.manifest.entries[key].value

    def other_files(self) -> list[Storage]:
        """The files in its folder that are no part of it."""
        return []

    def stored_size(self, key: str) -> int:
        """The bytes that a pickled entry takes, if it is stored apart."""
        return 0

    def build_objects_for(
        self, keys: Collection[str], resolve: Callable[[Any], Any] | None
    ) -> bool:
        """Builds the pickled objects that hide any of these flat keys from the manifest.

        Returns whether the manifest changed. `resolve` gives a stateful object's state.
        """
        return False

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class SingleFile(Checkpoint):
    """The base of the formats whose manifest is made from an outline of the saved state."""

    def __init__(
        self, file: File, storage: Storage | None, trust: TrustLevel, checked: bool
    ) -> None:
        """Without `storage`, the file belongs to a DCP folder, which closes it."""
        self.file, self._storage, self.trust, self.checked = file, storage, trust, checked
        self.path, self.size = file.path, file.size
        self._manifest: Manifest | None = None
        # Values for the manifest to show, each after the dict keys and positions that lead to it.
        self._replaced: list[tuple[Sequence[Any], Any]] = []
        self._ambiguous: set[str] = set()  # That of the latest manifest.
        self._resolve: Callable[[Any], Any] | None = None

    @abstractmethod
    def outline(self) -> Any:
        """The saved state, with its tensors still on disk and no object built."""

    def state(self) -> Any:
        """The outline, with those objects built that `build_objects_for` was asked for."""
        return self.outline()

    def load(self, select: str | None = None, progress: Progress = lambda size: None) -> Any:
        """The whole state, or the part with that flat name, on the CPU."""
        return self.with_tensors_read(selected(self.outline(), select), progress)

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            state = self.state()
            for names, value in self._replaced:
                state = _with_value(state, names, value)
            self._manifest = manifest_of_state(state, self._resolve)
            self._ambiguous = self._manifest.ambiguous or set()
        return self._manifest

    def read_tensors(self, targets: Mapping[str, list[Piece]], reading: Reading) -> None:
        by_blob: dict[Blob, list[tuple[StoredTensor, Piece]]] = defaultdict(list)
        for key, pieces in targets.items():
            saved = self.manifest.entries[key].value
            for piece in pieces:
                if type(saved) in (StoredTensor, SlicedTensor):
                    for stored, part in saved.parts_for(piece):
                        stored.blob.key = stored.blob.key or key
                        by_blob[stored.blob].append((stored, part))
                elif not reading.only_check:
                    values = saved.detach()[box(piece.corner, piece.tensor.shape)]
                    reading.copy(key, piece.tensor, values)
        for blob, wanted in by_blob.items():
            reading.add(blob, wanted)
        reading.wait()

    def read_values(self, keys: Collection[str]) -> dict[str, Any]:
        self.build_objects_for(keys, self._resolve)
        return {key: self.manifest.entries[key].value for key in keys}

    def with_tensors_read(self, value: Any, progress: Progress = lambda size: None) -> Any:
        """Reads every tensor in a part of the outline. Tensors that share a storage still do."""
        read: dict[Blob, torch.Tensor] = {}

        def tensor(part: Any) -> Any:
            if type(part) is SlicedTensor:
                whole = torch.empty(part.shape, dtype=part.dtype, device="cpu")
                for stored, piece in part.parts_for(Piece((0,) * whole.dim(), whole)):
                    reading.add(stored.blob, [(stored, piece)])
                return whole
            if type(part) is not StoredTensor:
                return part
            if part.blob not in read:
                read[part.blob] = reading.bytes_of(part.blob)
            return part.view_of(read[part.blob])

        try:
            with Reading(checked=self.checked, progress=progress) as reading:
                return substitute(value, tensor)
        except DamageError:
            refuse(self.damage(self.checked))  # It takes the time to find the key.
            raise

    def has_changed(self) -> bool:
        return self.file.has_changed()

    def was_replaced(self) -> bool:
        status = self._storage.status() if self._storage else None
        return status is None or status.version != self.file.version

    def close(self) -> None:
        self._manifest = None
        if self._storage is not None:
            self.file.close()


def manifest_of_state(state: Any, resolve: Callable[[Any], Any] | None) -> Manifest:
    """The manifest of an outline or a loaded state. Keys that collide go by their paths.

    >>> list(manifest_of_state({"a": {"b": 1}, "a.b": 2, "c": 3}, None).entries)
    ["('a', 'b')", "('a.b',)", 'c']
    """
    ambiguous: set[str] = set()
    while (tree := Tree(state, STATE, resolve=resolve, ambiguous=ambiguous)).collisions:
        tree.dismantle()
        if tree.collisions <= ambiguous:
            raise CheckpointError(f"The keys {listing(sorted(tree.collisions))} print alike.")
        ambiguous |= tree.collisions
    nodes = list(tree.root.walk())
    entries = {node.key: _entry(node) for node in nodes if node.is_leaf}
    containers = {node.path: _container(node) for node in nodes if not node.is_leaf}
    tree.dismantle()
    return Manifest(entries, containers, is_flattened=False, ambiguous=ambiguous)


def selected(value: Any, select: str | None, whole: Any = None) -> Any:
    """The part of `value` with the flat name `select`. An error lists the keys of `whole`."""
    found = value if select is None else look_up(value, select)
    found = _under_prefix(value, str(select)) if found is ABSENT else found
    if found is ABSENT:
        top = value if whole is None else whole
        names = f" Its top-level keys: {listing(list(top))}." if isinstance(top, Mapping) else ""
        raise CheckpointError(f"The checkpoint has nothing under {show(select)}.{names}")
    return found


def _with_value(container: Any, names: Sequence[Any], value: Any) -> Any:
    """A copy with the value at the end of these dict keys and positions.

    >>> _with_value({"rng": [{"seed": 0}]}, ["rng", 0, "seed"], 7)
    {'rng': [{'seed': 7}]}
    """
    if not names:
        return value
    return with_changes(container, {names[0]: _with_value(container[names[0]], names[1:], value)})


def _under_prefix(value: Any, name: str) -> Any:
    """The keys of a flat state dict that start with the name, without it. Else ABSENT.

    >>> _under_prefix({"model": {"encoder.w": 1, "head.w": 2}}, "model.encoder")
    {'w': 1}
    """
    for start in [0, *(end + 1 for end, letter in enumerate(name) if letter == ".")]:
        parent, prefix = look_up(value, name[: start - 1]) if start else value, f"{name[start:]}."
        if isinstance(parent, Mapping) and (
            keys := [k for k in parent if str(k).startswith(prefix)]
        ):
            return {str(key)[len(prefix) :]: parent[key] for key in keys}
    return ABSENT


def _entry(node: Node) -> Entry:
    """The entry for a leaf. A tensor that is not dense is taken whole, like a pickled value."""
    value = node.value
    is_stored = type(value) in (StoredTensor, SlicedTensor)
    if is_stored or (isinstance(value, torch.Tensor) and is_dense(value)):
        return Entry(node.key, node.path, value.dtype, torch.Size(value.shape), value=value)
    return Entry(node.key, node.path, value=value)


def _container(node: Node) -> Container:
    if node.kind is Kind.LIST:
        return Container(node.value, None, len(node.children))
    return Container(node.value, {text: child.name for text, child in node.children.items()})
