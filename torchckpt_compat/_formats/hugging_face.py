"""Hugging Face's folders: one file of weights, shards with their index, or each rank's slices."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from .._errors import CheckpointError, DamagedCheckpointError
from .._storage.base import MemoryFile, Storage
from .._storage.damage import LFS_POINTER, Damage, DamageError, is_lfs_pointer
from .._storage.paths import stays_inside
from .._text import cause, listing, show
from .._torch.chunks import tiles
from .._transfer.reading import Progress
from .._transfer.stored import Slice, SlicedTensor, StoredTensor
from .checkpoint import TrustLevel
from .outlining import unbuilt_parts
from .safetensors_file import MAX_HEADER, SafetensorsFile
from .single_file import SingleFile

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
INDEX_SUFFIX = ".index.json"
# In the order in which transformers looks for them.
_ENTRY_POINTS = (WEIGHTS, INDEX, "pytorch_model.bin", f"pytorch_model.bin{INDEX_SUFFIX}")
NUMBERED = re.compile(r".*-\d{5,}-of-\d{5,}(\.[0-9a-f]{16})?\.(safetensors|bin)")
SLICE = re.compile(r"shard-\d+-.*\.safetensors")  # From torch's `HuggingFaceStorageWriter`.
OpenFile = Callable[[Storage], SingleFile]


def entry_point(names: Collection[str]) -> str | None:
    """The file of a folder that holds its weights, or lists them."""
    indices = [name for name in names if name.endswith(f".safetensors{INDEX_SUFFIX}")]
    return next((name for name in _ENTRY_POINTS if name in names), None) or (
        indices[0] if len(indices) == 1 else None
    )


def has_weights(names: Collection[str]) -> bool:
    """Whether a folder with these files holds weights, even if not all of them."""
    return bool(entry_point(names)) or any(NUMBERED.fullmatch(name) for name in names)


class Index(NamedTuple):
    files: dict[str, str]  # By key.
    notes: dict[str, Any]
    version: object


def read_index(index: Storage) -> Index:
    status, where = index.status(), show(index.path, 1000)
    if status is not None and status.size > MAX_HEADER:
        raise CheckpointError(f"{where} is larger than {MAX_HEADER:,} bytes, so it is no index.")
    data, version = index.read_all()
    if is_lfs_pointer(data):
        raise CheckpointError(f"{where}: {LFS_POINTER}.")
    try:
        content = json.loads(data)
        files, notes = dict(content["weight_map"].items()), dict(content.get("metadata") or {})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"it is cut short, or has no weight_map ({cause(error)})"
        raise DamageError(Damage(index.path, None, problem)) from error
    if not files:
        raise DamageError(Damage(index.path, None, "it lists no weights"))
    for key, name in files.items():
        if not stays_inside(name):
            raise DamageError(Damage(index.path, key, f"{show(name)} is outside the folder"))
    return Index(files, notes, version)


class HuggingFaceFolder(SingleFile):
    """Its files' outlines make up one flat dict, so it is read like a single file."""

    format = "huggingface"

    def __init__(
        self, folder: Storage, entry: str | None, open_: OpenFile, trust: TrustLevel, checked: bool
    ) -> None:
        """`entry` is the weights' file or their index. Without it, the folder holds slices."""
        super().__init__(MemoryFile(folder.path, b""), None, trust, checked)
        self._folder, self._entry, self._index_version = folder, entry, None
        self._parts: dict[str, SingleFile] = {}
        self._problems: list[Damage] = []
        self._weights: dict[str, Any] = {}
        listed: dict[str, str] = {}
        notes: dict[str, Any] = {}
        if entry is not None and entry.endswith(INDEX_SUFFIX):
            listed, notes, self._index_version = read_index(folder / entry)
            names = list(dict.fromkeys(listed.values()))
        else:
            names = [entry] if entry else sorted(filter(SLICE.fullmatch, folder.names()))
        self._names = names
        if entry is None:
            self.caveat = "Slices do not say how many ranks wrote them. Check that none is missing."
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            for name in names:
                self._open(name, open_, listed)
            self._collect(listed)
            self._use_notes(notes or getattr(self._parts.get(WEIGHTS), "notes", {}))
            stack.pop_all()
        self.size = sum(part.size for part in self._parts.values())

    def outline(self) -> Any:
        return self._weights

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        yield from self._problems
        for part in self._parts.values():
            yield from part.damage(checksums, progress)
        self.unchecked = sum(part.unchecked for part in self._parts.values())

    def other_files(self) -> list[Storage]:
        own = {self._entry, *self._names}
        return [self._folder / name for name in sorted(self._folder.names()) if name not in own]

    def has_changed(self) -> bool:
        """Its writers replace one file after another, so any replaced file may mean a mix."""
        return self.was_replaced() or any(part.has_changed() for part in self._parts.values())

    def was_replaced(self) -> bool:
        if self._index_version is not None:
            status = (self._folder / str(self._entry)).status()
            if status is None or status.version != self._index_version:
                return True
        return any(part.was_replaced() for part in self._parts.values())

    def close(self) -> None:
        super().close()
        for part in self._parts.values():
            part.close()

    def _open(self, name: str, open_: OpenFile, listed: dict[str, str]) -> None:
        file = self._folder / name
        if file.kind != "file":
            key = next((key for key, own in listed.items() if own == name), None)
            return self._problems.append(Damage(file.path, key, "the file is missing"))
        self._parts[name] = open_(file)

    def _collect(self, listed: dict[str, str]) -> None:
        slices: dict[str, dict[tuple[int, ...], StoredTensor]] = {}
        for name, part in self._parts.items():
            weights = part.outline()
            weights = part.load() if unbuilt_parts(weights) else weights
            if not isinstance(weights, dict):
                raise CheckpointError(f"{show(part.path, 1000)} holds no dict of weights.")
            corners = part.corners if isinstance(part, SafetensorsFile) else {}
            for key, tensor in weights.items():
                if key in corners and (self._entry is None or any(corners[key])):
                    slices.setdefault(key, {})[corners[key]] = tensor
                elif listed.get(key, name) == name:
                    self._weights[key] = tensor
        self._weights.update((key, self._joined(key, own)) for key, own in slices.items())
        for key, name in listed.items():
            if key not in self._weights and name in self._parts:
                self._problems.append(Damage(self._parts[name].path, key, "the file lacks it"))
        self._weights = {
            key: self._weights[key] for key in listed if key in self._weights
        } | self._weights

    def _use_notes(self, notes: dict[str, Any]) -> None:
        # Unless told to keep them apart, the ranks of torch's writer write over each other's file.
        is_from_torch = any(getattr(part, "corners", None) for part in self._parts.values())
        size = sum(tensor.nbytes for tensor in self._weights.values()) if is_from_torch else None
        total = notes.get("total_size")
        if size is not None and type(total) is int and size < total:
            problem = f"its index counts {total:,} bytes and its files hold {size:,}, a rank's part"
            self._problems.append(Damage(self.path, None, problem))
        # A tie that is stored once may be noted as `dropped key: kept key`.
        for key, kept in notes.items():
            if type(kept) is str and kept in self._weights and key != "format":
                self._weights.setdefault(key, self._weights[kept])

    def _joined(self, key: str, parts: dict[tuple[int, ...], StoredTensor]) -> SlicedTensor:
        """The files do not say how large the whole is, so it ends where the last slice does."""
        slices = [Slice(corner, part.shape, part) for corner, part in parts.items()]
        ends = [map(sum, zip(own.offsets, own.sizes)) for own in slices]
        whole = SlicedTensor(slices[0].tensor.dtype, tuple(map(max, zip(*ends))), slices)
        boxes = [(own.offsets, own.sizes) for own in slices if 0 not in own.sizes]
        if not tiles(whole.shape, boxes) or len({part.dtype for part in parts.values()}) > 1:
            problem = "its slices leave a gap or overlap, so a rank's file is missing or is stale"
            self._problems.append(Damage(self.path, key, problem))
        return whole


def why_incomplete(folder: Storage, names: Collection[str]) -> CheckpointError | None:
    if numbered := sorted(filter(NUMBERED.fullmatch, names)):
        return DamagedCheckpointError(
            f"{show(folder.path, 1000)} has the shards {listing(numbered, 3)}, and no index that "
            "lists them. The save or a download did not finish."
        )
    return None
