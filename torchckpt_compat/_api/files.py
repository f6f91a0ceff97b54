"""Writes one torch or safetensors file, atomically."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Mapping
from typing import Any

import torch

from .._formats.safetensors_file import DTYPES
from .._storage import atomic
from .._storage.paths import is_part_of_folder
from .._storage.write_errors import checking, plain_os_errors
from .._text import show
from .._torch.tensors import plain_values
from .._tree.opaque import without_opaque

# What torch's own writer takes. It is a tenth faster than a file object for many small tensors.
_PLAIN_NAME = re.compile(r"[^.\\][^\\]*")


def check_destination(path: str, overwrite: bool) -> None:
    if os.path.isdir(path):
        code = errno.EISDIR if overwrite else errno.EEXIST
        raise OSError(code, "A folder already exists where this state would be one file", path)
    if is_part_of_folder(path):
        raise ValueError(
            f"{show(path, 1000)} is named like a part of a DCP folder, and would be read as one. "
            "Choose another name."
        )
    if os.path.exists(path) and not overwrite:
        raise atomic.already_exists(path)
    if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "A device or a pipe cannot hold a checkpoint", path)


def write_file(state: Any, path: str, overwrite: bool, save_format: str) -> None:
    check_destination(path, overwrite)
    write = _torch_writer(state) if save_format == "pt" else _safetensors_writer(state)
    atomic.make_folders(os.path.dirname(os.path.realpath(path)))
    with atomic.replacing(path, overwrite) as draft, plain_os_errors():
        write(draft)


def _torch_writer(state: Any) -> Any:
    def write(path: str) -> None:
        with open(path, "ab") as file:
            if not (path.isascii() and _PLAIN_NAME.fullmatch(os.path.basename(path))):
                return torch.save(state, file)
            try:
                with checking(path):
                    torch.save(state, path)
            except (RuntimeError, OSError):
                file.write(bytes(1 << 20))  # Torch hides the system's error, so meet it again.
                raise

    return write


def _safetensors_writer(state: Any) -> Any:
    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ImportError(
            "Writing safetensors needs an extra: install torchckpt-compat[safetensors]."
        ) from error
    state = without_opaque(state)
    if not isinstance(state, Mapping):
        raise ValueError(f"safetensors holds a flat dict of tensors, not a {type(state).__name__}.")
    tensors, storages = {}, set()
    for key, value in state.items():
        if misfit := _misfit(key, value):
            raise ValueError(f"safetensors holds a flat dict of tensors, but {show(key)} {misfit}.")
        tensor = plain_values(value)
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = tensor.clone() if storage in storages else tensor  # The format has no ties.
        storages.add(storage)

    def write(path: str) -> None:
        with open(path, "wb") as file:
            mode = os.fstat(file.fileno()).st_mode
        save_file(tensors, path, metadata={"format": "pt"})
        os.chmod(path, stat.S_IMODE(mode))  # Some releases leave a private temporary file's mode.

    return write


def _misfit(key: object, value: Any) -> str | None:
    if not isinstance(key, str) or key == "__metadata__":
        return f"is a key of type {type(key).__name__} that the format cannot hold"
    if not isinstance(value, torch.Tensor):
        return f"is of type {type(value).__name__}"
    if value.layout != torch.strided or value.is_meta or value.is_nested:
        return "is a sparse, nested or meta tensor"
    if str(value.dtype).removeprefix("torch.") not in DTYPES.values():
        return f"has the dtype {value.dtype}"
    return None
