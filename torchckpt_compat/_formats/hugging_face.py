"""Hugging Face's folders: one file of weights, shards with their index, or each rank's slices."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._errors import CheckpointError, DamagedCheckpointError
from .._storage.base import MemoryFile, Storage
from .._storage.damage import LFS_POINTER, Damage, DamageError, is_lfs_pointer
from .._storage.paths import stays_inside
from .._text import cause, listing, show
from .._torch.chunks import tiles
from .._transfer.reading import Progress
from .._transfer.stored import Slice, SlicedTensor, StoredTensor
from .checkpoint import TrustLevel
from .safetensors_file import MAX_HEADER, SafetensorsFile
from .single_file import SingleFile
from .skeleton import unbuilt_parts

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


def files_in_index(index: Storage) -> tuple[dict[str, str], object]:
    """The file of each key, and the version of the index."""
    status, where = index.status(), show(index.path, 1000)
    if status is not None and status.size > MAX_HEADER:
        raise CheckpointError(f"{where} is larger than {MAX_HEADER:,} bytes, so it is no index.")
    data, version = index.read_all()
    if is_lfs_pointer(data):
        raise CheckpointError(f"{where}: {LFS_POINTER}.")
    try:
        files = dict(json.loads(data)["weight_map"].items())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"it is cut short, or has no weight_map ({cause(error)})"
        raise DamageError(Damage(index.path, None, problem)) from error
    for key, name in files.items():
        if not stays_inside(name):
            raise DamageError(Damage(index.path, key, f"{show(name)} is outside the folder"))
    return files, version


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
        if entry is not None and entry.endswith(INDEX_SUFFIX):
            listed, self._index_version = files_in_index(folder / entry)
            names = list(dict.fromkeys(listed.values()))
        else:
            names = [entry] if entry else sorted(filter(SLICE.fullmatch, folder.names()))
        self._names = names
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            for name in names:
                self._open(name, open_, listed)
            self._collect(listed)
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
