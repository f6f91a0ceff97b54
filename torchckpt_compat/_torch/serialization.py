"""The inner parts of `torch.save` and `torch.load`."""

from __future__ import annotations

import functools
import inspect
import io
import mmap
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from types import CodeType, FrameType, ModuleType
from typing import IO, Any, NamedTuple

import torch

from .tensors import contiguous_strides


def safe_unpickler(file: IO[bytes], **options: Any) -> Any:
    """The unpickler behind `weights_only=True`."""
    return torch._weights_only_unpickler.Unpickler(file, **options)


def allowed_globals(with_users: bool = False) -> Container[str]:
    """The names that `weights_only=True` allows: torch's own, or also those that were added."""
    module = torch._weights_only_unpickler
    added: Any = getattr(module, "_get_user_allowed_globals", dict)() if with_users else {}
    return {**module._get_allowed_globals(), **added}


def is_weights_only_forced() -> bool:
    return os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def saves_as_usual() -> bool:
    """Whether `torch.save` writes data and checksums, which torch has switches to turn off."""
    return getattr(torch.serialization, "get_crc32_options", lambda: True)() and not _skips_data()


def _skips_data() -> bool:
    return getattr(getattr(torch.serialization, "_serialization_tls", None), "skip_data", False)


class RunningLoad(NamedTuple):
    """What the caller passed to a `torch.load`, and what torch has opened for it."""

    source: Any  # A path or a stream.
    stream: Any
    zip_reader: Any
    weights_only_unset: bool  # Whether `weights_only` was left to torch's default.
    called_from: str  # The name of the caller's module.


def running_load() -> RunningLoad | None:
    """The innermost `torch.load` of this thread.

    It is read off the stack, because a wrapper would miss an alias that was imported earlier.
    """
    if (frame := _innermost(torch.serialization, "load")) is None:
        return None
    get = frame.f_locals.get
    weights_only_unset = get("weights_only_not_set") is True and not is_weights_only_forced()
    called_from = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
    return RunningLoad(
        get("f"), get("opened_file"), get("opened_zipfile"), weights_only_unset, called_from
    )


def line_that_unpickles() -> tuple[CodeType, int] | None:
    """Where plain `pickle` was called, if torch is now loading one of its storages."""
    frame = _innermost(torch.storage, "_load_from_bytes")
    caller = None if frame is None else frame.f_back
    return None if caller is None else (caller.f_code, caller.f_lineno)


def _innermost(module: ModuleType, function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == function and frame.f_globals is vars(module)):
        frame = frame.f_back
    return frame


def has_map_location() -> bool:
    """Whether the running load has one, as far as tensor subclasses are told, which is from 2.4."""
    in_2_4 = getattr(torch._utils, "_thread_local_state", None)
    load_state = getattr(torch.serialization, "_serialization_tls", in_2_4)
    return getattr(load_state, "map_location", None) is not None


def is_faking_tensors() -> bool:
    return torch._guards.detect_fake_mode(None) is not None


def takes_no_data(map_location: object) -> bool:
    """Whether a load gives tensors without the file's values."""
    is_meta = isinstance(map_location, (str, torch.device)) and str(map_location) == "meta"
    return is_meta or _skips_data() or is_faking_tensors()


def maps_for_writing() -> bool:
    """Whether a change to a tensor that was loaded with `mmap=True` goes into its file."""
    options = getattr(torch.serialization, "get_default_mmap_options", lambda: None)()
    return options is not None and options == getattr(mmap, "MAP_SHARED", None)


class ReadStorage:
    """Stands for the tensor that torch's zip reader returns only to have its storage taken."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._untyped_storage = storage

    def _typed_storage(self) -> ReadStorage:
        return self

    def __getattr__(self, name: str) -> Any:
        """A release that takes the storage in another way gets the real thing."""
        tensor = torch.empty(0, dtype=torch.uint8, device="cpu")
        return getattr(tensor.set_(self._untyped_storage), name)


def storage_dtype(class_name: str) -> torch.dtype:
    """The dtype of a storage class such as `FloatStorage`. An untyped storage holds bytes."""
    return torch.storage._storage_type_to_dtype_map().get(class_name, torch.uint8)


def why_torch_refuses(archive: Any) -> str | None:
    """Opens a zip stream as `torch.load` would, and returns the error if there is one."""
    try:
        reader = torch._C.PyTorchFileReader(archive)
        reader.get_all_records(), reader.serialization_id()
    except (RuntimeError, UnicodeError) as error:
        # Some builds of torch give an empty message if it would hold a garbled name.
        return str(error).partition(". ")[0] or type(error).__name__
    return None


@functools.cache
def refuses_old_format() -> bool:
    """Whether this torch's `weights_only=True` refuses every non-zip file, as 2.16 does."""
    buffer = io.BytesIO()
    torch.serialization.save(0, buffer, _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return True
    return False


class Records(NamedTuple):
    """Stands in for torch's zip reader, so that the caller decides which storages are read."""

    has_record: Callable[[str], bool]
    get_record: Callable[[str], bytes]
    read_storage: Callable[[str], torch.Tensor]  # Returns a tensor of bytes.

    def get_storage_from_record(self, name: str, size: int, kind: object) -> torch.Tensor:
        return self.read_storage(name)

    def serialization_id(self) -> str:
        return ""


def load_records(records: Records, pickle_module: Any, weights_only: bool) -> Any:
    """What `torch.load` does once it has opened a zip file, with the tensors on the CPU."""
    load, options = torch.serialization._load, {}
    if "weights_only" in inspect.signature(load).parameters:
        options["weights_only"] = weights_only
    return load(records, "cpu", pickle_module, encoding="utf-8", **options)


def save_with_records(value: Any, file: IO[bytes], records: Mapping[str, bytes]) -> None:
    """As `torch.save`, with further records in the zip file, which `torch.load` ignores."""
    if not records:
        return torch.save(value, file)
    with torch.serialization._open_zipfile_writer(file) as archive:
        torch.serialization._save(value, archive, pickle, 2, False)
        for name, data in records.items():
            archive.write_record(name, data, len(data))


@functools.cache
def can_pickle(dtype: torch.dtype) -> bool:
    """Whether `tensor_pickle` knows how this torch saves a tensor of the dtype."""
    newer: Any = getattr(torch.storage, "_new_dtypes", set)()
    return dtype in torch.storage._dtype_to_storage_type_map() or dtype in newer


class _TensorPickler(pickle.Pickler):
    """Writes the storage's id wherever it meets itself, so that no real storage is needed."""

    storage_id: tuple[Any, ...]

    def persistent_id(self, value: Any) -> Any:
        return self.storage_id if value is self else None


class _Reduced:
    """Pickles as a call of the given function with the given arguments."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._reduced


@functools.lru_cache(maxsize=4096)
def tensor_pickle(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    """The pickle that `torch.save` writes for a contiguous CPU tensor that fills its storage."""
    rebuild, storage_class, more = _how_to_rebuild(dtype)
    count = torch.Size(shape).numel() * (dtype.itemsize if more else 1)
    buffer = io.BytesIO()
    pickler = _TensorPickler(buffer, 2)
    pickler.storage_id = ("storage", storage_class, "0", "cpu", count)
    arguments = (pickler, 0, shape, contiguous_strides(shape), False, OrderedDict(), *more)
    pickler.dump(_Reduced(rebuild, arguments))
    pickler.clear_memo()  # It holds the pickler itself.
    return buffer.getvalue()


@functools.cache
def _how_to_rebuild(dtype: torch.dtype) -> tuple[Callable[..., Any], type, tuple[torch.dtype, ...]]:
    """The function that the pickle calls, the storage's class, and any further arguments."""
    name = torch.storage._dtype_to_storage_type_map().get(dtype)
    if name is None:  # Newer dtypes have no storage class, so the pickle names the dtype.
        return torch._utils._rebuild_tensor_v3, torch.UntypedStorage, (dtype,)
    return torch._utils._rebuild_tensor_v2, getattr(torch, name), ()
