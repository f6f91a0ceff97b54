"""A safetensors file: the length of a JSON header, the header, then the tensors' bytes.

It is read and written here, so that it streams to any storage and needs no extra.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import torch

from .._errors import CheckpointError, DamagedCheckpointError
from .._storage.base import Damage, File, Storage
from .._text import cause, show, show_path
from .._torch.tensors import contiguous_strides, is_ordinary, plain_values
from .._transfer.reading import Progress
from .._transfer.stored import Blob, StoredTensor
from .._transfer.workers import Workers
from .._transfer.writing import Writing
from .._tree.marks import without_opaque
from .._tree.tree import OnDisk
from .checkpoint import SingleFile, TrustLevel

MAX_HEADER = 100_000_000  # The format's own limit.
DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # The header counts values, and torch counts pairs of them.
}
_HOLDS = "safetensors holds a flat dict of tensors"
_GARBLED = ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError


class SafetensorsFile(SingleFile):
    """Reads the header at once. Its outline is a flat dict of tensors that are still on disk."""

    format = "safetensors"

    def __init__(self, file: File, storage: Storage, trust: TrustLevel, checked: bool) -> None:
        super().__init__(file, storage, trust, checked)
        length = int.from_bytes(file.read(0, 8), "little")
        self._data_start = 8 + length
        if sys.byteorder != "little":
            raise CheckpointError("Use the safetensors package on a big-endian machine.")
        try:
            header = json.loads(file.read(8, length))
            self.notes = header.pop("__metadata__", None) or {}
            # Torch's writer notes where in the whole tensor each one belongs.
            places = json.loads(self.notes.get("DCP_SHARDING_INFO", "{}"))
            self.corners = {key: tuple(map(int, at["saved_offsets"])) for key, at in places.items()}
            self._tensors = {key: self._tensor(key, entry) for key, entry in header.items()}
        except _GARBLED as error:
            raise DamagedCheckpointError(
                f"{show_path(self.path)} is cut short or has a garbled header ({cause(error)})."
            ) from error

    def outline(self) -> Any:
        return self._tensors

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        self.unchecked = len(self._tensors)  # The format has no checksums.
        reached = self._data_start
        blobs = [tensor.blob for tensor in self._tensors.values()]
        for blob in sorted(blobs, key=lambda blob: blob.start + blob.size):
            if blob.start + blob.size > self.size:
                yield blob.damage("the file is cut short")
            elif blob.size and blob.start != reached:
                yield blob.damage("its bytes do not follow those of the tensor before")
            reached = blob.start + blob.size
        if reached < self.size:
            yield Damage(self.path, None, "it has bytes after its last tensor")

    def _tensor(self, key: str, entry: dict[str, Any]) -> StoredTensor:
        """The tensor that one entry of the header describes."""
        dtype = getattr(torch, DTYPES.get(entry["dtype"], ""), None)
        if dtype is None:
            raise CheckpointError(
                f"{show_path(self.path)} holds {show(key)} as {show(entry['dtype'])}, a dtype "
                f"that cannot be read with torch {torch.__version__}."
            )
        shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
        if not all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)):
            raise ValueError(f"{key} has an impossible shape or offset")
        if entry["dtype"] == "F4":
            shape = (*shape[:-1], shape[-1] // 2)
        if len(shape) > 64 or math.prod(shape) * dtype.itemsize != end - start:
            raise ValueError(f"the shape of {key} does not fit its bytes")
        blob = Blob(self.file, key, self._data_start + start, end - start, None)
        blob.key = key
        return StoredTensor(blob, dtype, shape, contiguous_strides(shape))


class NotFlatError(ValueError):
    """The state is more than safetensors can hold."""


def flat_tensors(state: Any) -> Mapping[str, torch.Tensor]:
    """The state, if safetensors can hold it."""
    state = without_opaque(state)
    if not isinstance(state, Mapping):
        raise NotFlatError(f"{_HOLDS}, not a {type(state).__name__}.")
    for key, value in state.items():
        if misfit := _misfit(key, value):
            raise NotFlatError(f"{_HOLDS}, but {show(key)} {misfit}.")
    return state


def _misfit(key: object, value: Any) -> str | None:
    if not isinstance(key, str) or key == "__metadata__":
        return f"is a key of type {type(key).__name__} that the format cannot hold"
    if not isinstance(value, torch.Tensor):
        return "is no tensor" if isinstance(value, OnDisk) else f"is of type {type(value).__name__}"
    if value.layout != torch.strided or value.is_meta or value.is_nested:
        return "is a sparse, nested or meta tensor"
    if str(value.dtype).removeprefix("torch.") not in DTYPES.values():
        return f"has the dtype {value.dtype}"
    return None


def write_safetensors(
    tensors: Mapping[str, torch.Tensor], file: BinaryIO, notes: Mapping[str, str] | None = None
) -> None:
    """Writes one tensor at a time. The widest dtypes come first, which keeps each one aligned."""
    names = {name: code for code, name in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {**(notes or {}), "format": "pt"}}
    header.update(dict.fromkeys(tensors))  # It lists them in the caller's order.
    ordered, end = sorted(tensors.items(), key=lambda pair: -pair[1].element_size()), 0
    for key, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        dtype = names[str(tensor.dtype).removeprefix("torch.")]
        shape = [*tensor.shape[:-1], 2 * tensor.shape[-1]] if dtype == "F4" else list(tensor.shape)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with contextlib.closing(Workers()) as workers:
        writing = Writing(file, workers, pinned=False)
        writing.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            writing.write_tensor(tensor if is_ordinary(tensor) else plain_values(tensor))
