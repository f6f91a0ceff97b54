"""A safetensors file: the length of a JSON header, the header, then the tensors' bytes.

It is read here, so that opening and checking one needs no extra.
"""

from __future__ import annotations

import functools
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import CheckpointError, DamagedCheckpointError
from .._text import cause, show
from .base import Checkpoint, Damage, Objects, Progress, selected
from .stored import Storage, Stored, realise
from .window import Window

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
}


class SafetensorsFile(Checkpoint):
    format = "safetensors"

    def __init__(self, window: Window, path: str) -> None:
        self.window, self.path, self.size = window, path, window.size
        self._tensors: dict[str, Stored] = {}
        self._ends: dict[str, int] = {}
        length = int.from_bytes(window.part(0, 8).read(), "little")
        self._data_start = 8 + length
        if sys.byteorder != "little":
            raise CheckpointError("Use the safetensors package on a big-endian machine.")
        try:
            header = json.loads(window.part(8, length).read())
            for key, entry in header.items():
                if key != "__metadata__":
                    self._add(key, entry, 8 + length)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DamagedCheckpointError(
                f"{show(path, 1000)} is cut short or has a garbled header ({cause(error)})."
            ) from error

    def _add(self, key: str, entry: dict[str, Any], data_start: int) -> None:
        dtype = getattr(torch, DTYPES.get(entry["dtype"], ""), None)
        if dtype is None:
            raise CheckpointError(
                f"{show(self.path, 1000)} holds {show(key)} as {show(entry['dtype'])}, a dtype "
                f"that cannot be read with torch {torch.__version__}."
            )
        shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
        if not all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)):
            raise ValueError(f"{key} has an impossible shape or offset")
        if len(shape) > 64 or math.prod(shape) * dtype.itemsize != end - start:
            raise ValueError(f"the shape of {key} does not fit its bytes")
        open_ = functools.partial(self.window.part, data_start + start, end - start)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._tensors[key] = Stored(Storage(key, dtype, end - start, open_), dtype, shape, strides)
        self._ends[key] = data_start + end

    def outline(self) -> Any:
        return dict(self._tensors)

    def lazy(self, objects: Objects) -> Any:
        return self.outline()

    def load(self, objects: Objects, select: str | None = None) -> Any:
        return realise(selected(self.outline(), select))

    def damage(self, checksums: bool, progress: Progress = lambda size: None) -> Iterator[Damage]:
        self.unchecked = len(self._tensors)  # The format has no checksums.
        reached = self._data_start
        for key, end in sorted(self._ends.items(), key=lambda entry: entry[1]):
            size = self._tensors[key].storage.size
            if end > self.size:
                yield Damage(self.path, key, "the file is cut short")
            elif size and reached != end - size:
                yield Damage(self.path, key, "its bytes do not follow those of the tensor before")
            reached = end
        if reached < self.size:
            yield Damage(self.path, None, "it has bytes after its last tensor")

    def close(self) -> None:
        self.window.file().close()
