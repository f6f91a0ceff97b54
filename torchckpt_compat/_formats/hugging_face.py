"""Reads and writes Hugging Face folders: one file of weights, or shards with their index.

It also reads the slices that each rank of torch's `HuggingFaceStorageWriter` leaves.
"""

from __future__ import annotations

import contextlib
import errno
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, BinaryIO

import torch

from .._errors import CheckpointError
from .._storage import drafts
from .._storage.base import Damage, DamageError, MemoryFile, Storage, refuse_empty_or_pointer
from .._storage.drafts import refuse_read_only
from .._storage.paths import METADATA, stays_inside
from .._text import cause, show, show_path
from .._torch.tensors import tiles
from .._transfer.reading import Progress
from .._transfer.stored import Slice, SlicedTensor, StoredTensor
from .._transfer.workers import ask_each
from .checkpoint import SingleFile, TrustLevel
from .outlining import unbuilt_parts
from .safetensors_file import MAX_HEADER, SafetensorsFile, write_safetensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
INDEX_SUFFIX = ".index.json"
# In the order in which transformers looks for them.
_ENTRY_POINTS = (WEIGHTS, INDEX, "pytorch_model.bin", f"pytorch_model.bin{INDEX_SUFFIX}")
NUMBERED = re.compile(r".*-\d{5,}-of-\d{5,}(\.[0-9a-f]{16})?\.(safetensors|bin)")
SLICE = re.compile(r"shard-\d+-.*\.safetensors")
_OUR_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}(\.[0-9a-f]{16})?\.safetensors")
OpenFile = Callable[[Storage], SingleFile]
Read = Callable[[list[str]], Mapping[str, torch.Tensor]]  # Gives the tensors of one shard.


def entry_point(names: Collection[str]) -> str | None:
    """The file of a folder that holds its weights, or lists them."""
    indices = [name for name in names if name.endswith(f".safetensors{INDEX_SUFFIX}")]
    return next((name for name in _ENTRY_POINTS if name in names), None) or (
        indices[0] if len(indices) == 1 else None
    )


def has_weights(names: Collection[str]) -> bool:
    """Whether a folder with these files holds weights, even if not all of them."""
    return bool(entry_point(names)) or any(NUMBERED.fullmatch(name) for name in names)


def _read_index(index: Storage) -> tuple[dict[str, str], dict[str, Any], object]:
    """The file of each key, the index's own notes, and the version of the index that was read."""
    status, where = index.status(), show_path(index.path)
    if status is not None and status.size > MAX_HEADER:
        raise CheckpointError(f"{where} is larger than {MAX_HEADER:,} bytes, so it is no index.")
    data, version = index.read_all()
    refuse_empty_or_pointer(data, index.path)
    try:
        content = json.loads(data)
        files, notes = dict(content["weight_map"].items()), dict(content.get("metadata") or {})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"it is not valid JSON with a weight_map ({cause(error)})"
        raise DamageError(Damage(index.path, None, problem)) from error
    if not files:
        raise DamageError(Damage(index.path, None, "it lists no weights"))
    for key, name in files.items():
        if not stays_inside(name):
            raise DamageError(Damage(index.path, key, f"{show(name)} is outside the folder"))
    return files, notes, version


class HuggingFaceFolder(SingleFile):
    """Its files' outlines make up one flat dict, so it is read like a single file."""

    format = "huggingface"

    def __init__(
        self, folder: Storage, entry: str | None, open_: OpenFile, trust: TrustLevel, checked: bool
    ) -> None:
        """`entry` is the weights' file or their index. Without it, the folder holds slices."""
        self._has_index = entry is not None and entry.endswith(INDEX_SUFFIX)
        entry_file = folder / str(entry)
        super().__init__(MemoryFile(folder.path, b""), entry_file, trust, checked)
        self._folder, self._entry = folder, entry
        self._parts: dict[str, SingleFile] = {}
        self._problems: list[Damage] = []
        self._weights: dict[str, Any] = {}
        listed: dict[str, str] = {}
        notes: dict[str, Any] = {}
        if self._has_index:  # The folder then has the version of its index.
            listed, notes, self.file.version = _read_index(entry_file)
            self._names = list(dict.fromkeys(listed.values()))
        else:
            self._names = [entry] if entry else sorted(filter(SLICE.fullmatch, folder.names()))
        if entry is None:
            self.caveat = "Slices do not say how many ranks wrote them. Check that none is missing."
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self._open_all(open_, listed)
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
        used = {self._entry, *self._names}
        return [self._folder / name for name in sorted(self._folder.names()) if name not in used]

    def has_changed(self) -> bool:
        """Its writers replace one file after another, so any replaced file may mean a mix."""
        return self.was_replaced() or any(part.has_changed() for part in self._parts.values())

    def was_replaced(self) -> bool:
        if self._has_index and super().was_replaced():
            return True
        return any(part.was_replaced() for part in self._parts.values())

    def close(self) -> None:
        super().close()
        for part in self._parts.values():
            part.close()

    def _open_all(self, open_: OpenFile, listed: dict[str, str]) -> None:
        def open_part(name: str) -> None:
            if (self._folder / name).kind == "file":
                self._parts[name] = open_(self._folder / name)

        ask_each(self._folder, open_part, self._names)
        self._parts = {name: self._parts[name] for name in self._names if name in self._parts}
        for name in (name for name in self._names if name not in self._parts):
            key = next((key for key in listed if listed[key] == name), None)
            self._problems.append(Damage((self._folder / name).path, key, "the file is missing"))

    def _collect(self, listed: dict[str, str]) -> None:
        """Takes the weights from the open files, in the order of the index."""
        slices: dict[str, dict[tuple[int, ...], StoredTensor]] = {}
        for name, part in self._parts.items():
            weights = part.outline()
            weights = part.load() if unbuilt_parts(weights) else weights
            if not isinstance(weights, dict):
                raise CheckpointError(f"{show_path(part.path)} holds no dict of weights.")
            corners = part.corners if isinstance(part, SafetensorsFile) else {}
            for key, tensor in weights.items():
                if key in corners and (self._entry is None or any(corners[key])):
                    slices.setdefault(key, {})[corners[key]] = tensor
                elif listed.get(key, name) == name:
                    self._weights[key] = tensor
        self._weights.update((key, self._joined(key, parts)) for key, parts in slices.items())
        for key, name in listed.items():
            if key not in self._weights and name in self._parts:
                self._problems.append(Damage(self._parts[name].path, key, "the file lacks it"))
        in_order = {key: self._weights[key] for key in listed if key in self._weights}
        self._weights = in_order | self._weights

    def _use_notes(self, notes: dict[str, Any]) -> None:
        """Checks the total size that the writer noted, and brings back the ties that it noted."""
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
        """Joins slices. No file says how large the whole is, so it ends where the last one does."""
        slices = [Slice(corner, part.shape, part) for corner, part in parts.items()]
        ends = [map(sum, zip(part.offsets, part.sizes)) for part in slices]
        whole = SlicedTensor(slices[0].tensor.dtype, tuple(map(max, zip(*ends))), slices)
        boxes = [(part.offsets, part.sizes) for part in slices if 0 not in part.sizes]
        if not tiles(whole.shape, boxes) or len({part.dtype for part in parts.values()}) > 1:
            problem = "its slices leave a gap or overlap, so a rank's file is missing or is stale"
            self._problems.append(Damage(self.path, key, problem))
        return whole


def check_destination(folder: Storage, overwrite: bool) -> None:
    """Refuses a path that cannot take weights. A folder without any needs no `overwrite`."""
    if folder.kind not in (None, "folder"):
        raise OSError(errno.ENOTDIR, "A file already exists where a folder is needed", folder.path)
    names = folder.names() if folder.kind else []
    if METADATA in names:
        raise OSError(errno.EEXIST, "It holds a DCP checkpoint. Name another folder", folder.path)
    if has_weights(names) and not overwrite:
        raise drafts.already_exists(folder.path)
    refuse_read_only(folder / name for name in names if name in (WEIGHTS, INDEX))


def may_replace(name: str) -> bool:
    """Whether writing weights into a folder can replace or remove the file with this name."""
    return name in (WEIGHTS, INDEX) or bool(_OUR_SHARD.fullmatch(name))


def in_shards(sizes: Mapping[str, int], largest: int) -> list[list[str]]:
    """Groups the keys in order, up to `largest` bytes each. A tensor is never split.

    >>> in_shards({"a": 9, "b": 2, "c": 3}, largest=5)
    [['a'], ['b', 'c']]
    """
    shards: list[list[str]] = [[]]
    filled = 0
    for key, size in sizes.items():
        if shards[-1] and filled + size > largest:
            shards, filled = [*shards, []], 0
        shards[-1].append(key)
        filled += size
    return shards


def write_weights(
    folder: Storage, shards: list[list[str]], read: Read, total_size: int, ties: Mapping[str, str]
) -> None:
    """Writes shards so that the folder always opens as wholly its old or its new weights.

    `ties` maps each key that is left out to the one that is stored.
    """
    folder.make_folder()
    if len(shards) == 1:  # Readers prefer this file to an index, so replacing it is the commit.
        with _replacing(folder / WEIGHTS) as file:
            write_safetensors(read(shards[0]), file, ties)
        return _remove_all_but(folder, {WEIGHTS})
    names = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    if not _shards_in_use(folder).isdisjoint(names):  # They must stay whole until the commit.
        token = secrets.token_hex(8)
        names = [name.replace(".safetensors", f".{token}.safetensors") for name in names]
    try:
        for name, keys in zip(names, shards):
            with _replacing(folder / name) as file:
                write_safetensors(read(keys), file)
    except BaseException:
        with contextlib.suppress(OSError):
            folder.remove_all(names)
        raise
    weight_map = {key: name for name, keys in zip(names, shards) for key in keys}
    index = {"metadata": {"total_size": total_size, **ties}, "weight_map": weight_map}
    with _replacing(folder / INDEX) as file:
        file.write(json.dumps(index, indent=2).encode() + b"\n")
    (folder / WEIGHTS).remove()
    _remove_all_but(folder, {INDEX, *names})


@contextlib.contextmanager
def _replacing(target: Storage) -> Iterator[BinaryIO]:
    """Replaces a link itself: in the hub's cache, other revisions share what it points to."""
    with drafts.replacing(target, follow_links=False) as draft, draft.create() as file:
        yield file


def _shards_in_use(folder: Storage) -> set[str]:
    """The files that the folder's present index names."""
    try:
        return set(_read_index(folder / INDEX)[0].values())
    except (FileNotFoundError, CheckpointError):
        return set()


def _remove_all_but(folder: Storage, kept: set[str]) -> None:
    """Removes the other files that hold or list weights. The index goes first."""
    with contextlib.suppress(OSError):
        names = set(filter(may_replace, folder.names())) - kept
        folder.remove_all(names & {INDEX})
        folder.remove_all(sorted(names - {INDEX}, reverse=True))
