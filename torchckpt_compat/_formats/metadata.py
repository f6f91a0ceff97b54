"""Reads DCP's `.metadata` from any torch or Python, tolerating only the harmless differences."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from .._errors import CheckpointError, DamagedCheckpointError
from .._pickling.unpicklers import MovedAwareUnpickler, check_framing
from .._text import cause, show
from . import record
from .manifest import Entry, Manifest

if TYPE_CHECKING:
    from torch.distributed.checkpoint import Metadata

_DCP = "torch.distributed.checkpoint"
_SHARDED = "torch.distributed._shard.sharded_tensor.metadata"
_PATHS = {f"{pure}{system}Path" for pure in ("", "Pure") for system in ("", "Posix", "Windows")}
_PROPERTIES = ("dtype", "layout", "requires_grad", "memory_format", "pin_memory", "strides")

_ALLOWED = {
    *((f"{_DCP}.metadata", name) for name in ("TensorProperties", "_MEM_FORMAT_ENCODING")),
    *((_SHARDED, name) for name in ("TensorProperties", "MEM_FORMAT_ENCODING")),  # Up to 2.2.
    *((f"{_DCP}.metadata", f"{kind}StorageMetadata") for kind in ("Tensor", "Bytes", "Chunk")),
    *((f"{_DCP}.metadata", name) for name in ("Metadata", "MetadataIndex", "StorageMeta")),
    *((f"{_DCP}.{module}", "_StorageInfo") for module in ("filesystem", "_fsspec_filesystem")),
    # Megatron keeps its save plans in the metadata.
    *((f"{_DCP}.planner", name) for name in ("SavePlan", "WriteItem", "WriteItemType")),
    *((f"{_DCP}.planner", name) for name in ("TensorWriteData", "BytesIOWriteData")),
    (f"{_DCP}.filesystem", "_StoragePrefix"),
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("collections", "OrderedDict"),
}
# Plain records that trainers put into the metadata, each with the class that torch has for it.
_MEGATRON = "megatron.core.dist_checkpointing.strategies.torch"
_TRAINERS = {
    (_MEGATRON, "MCoreMetadata"): (f"{_DCP}.metadata", "Metadata"),
    (_MEGATRON, "MCoreSavePlan"): (f"{_DCP}.planner", "SavePlan"),
    ("s3torchconnector.dcp.s3_file_system", "StorageMetadata"): (
        f"{_DCP}.filesystem",
        "_StoragePrefix",
    ),
}


class StorageMeta:
    """Ids of the save, which torch 2.3 and earlier have no class for and no use for."""


class MetadataReader(MovedAwareUnpickler):
    """Unpickles the bytes of a `.metadata`, and notes what it had to tolerate."""

    def __init__(self, data: bytes, where: object, trusted: bool) -> None:
        """Unless `trusted`, only DCP's own classes are allowed, so no foreign code can run."""
        super().__init__(io.BytesIO(data))
        self._data, self._where, self._trusted = data, show(where), trusted
        self.tolerated: dict[str, None] = {}  # The differences on which stock torch here fails.
        self.globals: set[tuple[str, str]] = set()
        self.property_count = 0

    def read(self) -> Metadata:
        """The metadata, or an error that names the file and the cause."""
        try:
            if not self._trusted:
                check_framing(self._data)
            metadata = self.load()
            if type(metadata).__name__ != "Metadata" and not self._trusted:
                raise pickle.UnpicklingError(f"it holds a {type(metadata).__name__}")
            check_fields(metadata, self._where)
        except CheckpointError:
            raise
        except Exception as error:
            is_cut = isinstance(error, EOFError) or "truncated" in str(error)
            why = "it is cut short" if is_cut else cause(error)
            raise DamagedCheckpointError(f"{self._where} is damaged ({why}).") from error
        return metadata

    def find_class(self, module: str, name: str) -> Any:
        """Applies the allow-list, and finds what stands for a class that this torch lacks."""
        self.globals.add((module, name))
        if module in ("pathlib", "pathlib._local") and name in _PATHS:
            return self._path_class(module, name)
        if not self._trusted:
            module, name = _TRAINERS.get((module, name), (module, name))
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (self._trusted or is_dtype or (module, name) in _ALLOWED):
            raise CheckpointError(
                f"{self._where} names {show(module)}.{show(name)}, which is not on the allow-list "
                "of DCP's own classes on this torch. Nothing was run. If you trust the checkpoint, "
                "load it with weights_only=False."
            )
        try:
            found = self._find_or_replace(module, name)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{self._where} needs {show(module)}.{show(name)}, which does not exist beside "
                f"torch {torch.__version__}. It may change how the data must be read, so it is not "
                "skipped. Use the torch and the libraries that wrote the checkpoint."
            ) from error
        return self._properties(found) if name == "TensorProperties" else found

    def found_elsewhere(self, module: str, name: str) -> None:
        difference = "a path from Python 3.13" if "pathlib" in module else f"the class {name}"
        self.tolerated[difference] = None

    def _find_or_replace(self, module: str, name: str) -> Any:
        """The real class, or ours for the one that an old torch can do without."""
        try:
            return super().find_class(module, name)
        except AttributeError:
            if (module, name) != (f"{_DCP}.metadata", "StorageMeta"):
                raise
        self.found_elsewhere(module, name)
        return StorageMeta

    def _path_class(self, module: str, name: str) -> Any:
        """A pure path for one from another system. The path that was saved to is never opened."""
        if name == ("PosixPath" if os.name == "nt" else "WindowsPath"):
            self.tolerated[f"a {name}"] = None
            name = f"Pure{name}"
        return super().find_class(module, name)

    def _properties(self, real: Any) -> type:
        """A `TensorProperties` that takes a newer torch's state, and then becomes the real one."""
        known = len(dataclasses.fields(real))

        def set_state(properties: Any, state: tuple[Any, ...]) -> None:
            self.property_count = len(state)
            if len(state) > max(known, len(_PROPERTIES)):
                raise CheckpointError(
                    f"{self._where} gives TensorProperties {len(state)} fields, and only these are "
                    f"known: {', '.join(_PROPERTIES)}. A new field may change how the data must be "
                    "read. Use the torch that wrote the checkpoint."
                )
            if len(state) > known:  # Each item describes its own strides, so the note can go.
                self.tolerated["the field TensorProperties.strides"] = None
            properties.__class__ = real
            properties.__setstate__(state[:known])

        return type("TensorProperties", (real,), {"__setstate__": set_state})


def manifest_of(metadata: Metadata) -> Manifest:
    """What a folder holds, with its saved structure if the metadata has the record."""
    paths = getattr(metadata, "planner_data", None)
    paths = paths if isinstance(paths, dict) else {}
    entries = {}
    items = metadata.state_dict_metadata
    # The paths are in the order of the saved state, and the items in that of the ranks.
    for key in filter(items.__contains__, {**paths, **items}):
        path, item = paths.get(key), items[key]
        path = tuple(path) if isinstance(path, (tuple, list)) else None
        if hasattr(item, "chunks"):
            entries[key] = Entry(key, path, item.properties.dtype, item.size, item.chunks)
        else:
            entries[key] = Entry(key, path)
    recorded, containers = record.record_of(metadata), None
    if recorded is not None:
        containers = {p: record.container_of(c) for p, c in recorded["containers"].items()}
    # From 2.4, torch's own writers stamp each save with an id.
    is_stamped = getattr(getattr(metadata, "storage_meta", None), "save_id", None)
    return Manifest(entries, containers, is_flattened=True, maybe_legacy=not is_stamped)


def check_fields(metadata: Metadata, where: object) -> None:
    """Refuses a version or a field that this torch lacks, which its reader would ignore."""
    version = getattr(metadata, "version", None)
    if isinstance(version, str) and version.partition(".")[0] not in ("0", "1"):
        raise CheckpointError(
            f"{show(where)} has DCP format version {show(version)}, and only version 1 is known. "
            "Use the torch that wrote the checkpoint."
        )
    items, places = metadata.state_dict_metadata.values(), metadata.storage_data
    chunks = [chunk for item in items for chunk in getattr(item, "chunks", ())]
    for parts in (items, chunks, *((places, places.values()) if type(places) is dict else ())):
        kinds = set(map(type, parts))
        for kind in kinds:
            if dataclasses.is_dataclass(kind) and kind.__module__.startswith(_DCP):
                alike = parts if len(kinds) == 1 else [p for p in parts if type(p) is kind]
                known = {field.name for field in dataclasses.fields(kind)}
                if not known.issuperset(chain.from_iterable(map(vars, alike))):
                    for part in alike:
                        _refuse_fields_in_use(part, known, where)


def _refuse_fields_in_use(part: Any, known: set[str], where: object) -> None:
    for name, value in vars(part).items():
        if name not in known and value is not None and value not in ([], ()):
            raise CheckpointError(
                f"{show(where)} sets {type(part).__name__}.{show(name)} to {show(repr(value))}, a "
                f"field that torch {torch.__version__} does not know. It may change how the data "
                "must be read. Use the torch that wrote the checkpoint."
            )
