"""The patches on `torch.load`. They wrap its inner functions, so they also act for an alias."""

from __future__ import annotations

import contextlib
import pickle
import re
from typing import IO, Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._engine.call import Call, acted, is_logging, stepped_aside
from .._engine.patch import Patch
from .._errors import DamagedCheckpointError, warn
from .._formats import checked_zip
from .._pickling import reader
from .._storage.base import DamageError
from .._text import show
from .._torch import serialization
from .._torch.serialization import RunningLoad, running_load
from .calls import DCP, Args, Kwargs, Wrapped, argument, path_of, replaced
from .dcp_load import AROUND_LOAD, READ_DATA, READ_METADATA
from .pickles import FIND_CLASSES

# These modules load the items of a DCP folder, which `_dcp/read.py` has checked.
_LOAD_ITEMS = {f"{DCP}.{name}" for name in ("filesystem", "_fsspec_filesystem", "default_planner")}
_ACCELERATOR = re.compile(r"(cuda|mps|xla|mtia|maia|musa|mlu|privateuseone|[hinx]pu)(:\d+)?")
_SAVED_FROM_THE_CPU = ("xla", "mtia", "maia")
_PLAIN_OBJECTS = re.compile(r"\b(numpy|argparse|pathlib)\.")
_opened: list[_Opened] = []  # The files of the running loads, in all threads.
# For each line that has called `pickle`, a storage that came to the CPU there. Python's `weakref`
# cannot hold it: torch 2.1 frees a storage without clearing those, and the process can crash.
_moved_by_pickle: dict[object, StorageWeakRef] = {}


class _Opened:
    """Stands for torch's opener of the file. It reports damage as that, whatever torch says."""

    def __init__(self, opener: Any) -> None:
        self._opener = opener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opener, name)

    def __enter__(self) -> IO[bytes]:
        self.stream, self.start = self._opener.__enter__(), 0
        with contextlib.suppress(OSError):  # Torch has its own error for a pipe.
            self.start = self.stream.tell()
        _opened.append(self)
        return self.stream

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # Up to 2.4, `weights_only=True` calls every `RuntimeError` a refusal.
            buried = error.__context__ if type(error) is pickle.UnpicklingError else None
            if isinstance(buried, DamagedCheckpointError) and str(buried) in str(error):
                raise buried from None
            if error and type(error) in (RuntimeError, OSError, UnicodeDecodeError):
                load = running_load()
                if load and load.stream is self.stream and load.called_from not in _LOAD_ITEMS:
                    with contextlib.suppress(OSError, ValueError, TypeError):  # The stream's own.
                        checked_zip.refuse_garbled(self.stream, self.start, _name(load), error)
        finally:
            _opened.remove(self)
            self._opener.__exit__(kind, error, traceback)


def _open(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    opener = wrapped(*args, **kwargs)
    return _Opened(opener) if argument(args, kwargs, 1, "mode") == "rb" else opener


def _load_zip(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    load = running_load()
    if load is None or load.zip_reader is not argument(args, kwargs, 0, "zip_file"):
        return wrapped(*args, **kwargs)  # Its caller has opened the file in a way of its own.
    if load.called_from in _LOAD_ITEMS:
        return wrapped(*args, **kwargs)
    return _in_log(load, lambda: _load_checked(load, wrapped, args, kwargs))


def _load_old_format(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    load = running_load() if is_logging() else None
    if load is None or serialization.line_that_unpickles():
        return wrapped(*args, **kwargs)

    def unchecked() -> Any:
        stepped_aside("checked_load", "torch's old format has no checksums")
        return wrapped(*args, **kwargs)

    return _in_log(load, unchecked)


def _in_log(load: RunningLoad, work: Wrapped) -> Any:
    return Call("torch.load", _name(load)).run(work) if is_logging() else work()


def _load_checked(load: RunningLoad, torchs_load: Wrapped, args: Args, kwargs: Kwargs) -> Any:
    """Runs torch's loader on a `CheckedReader`, in the place of its own zip reader."""
    name = _name(load)
    opened = next((file for file in _opened[::-1] if file.stream is load.stream), None)
    if opened is None:  # The patch came on in the middle of the load.
        return torchs_load(*args, **kwargs)
    try:
        records = checked_zip.CheckedReader(load.zip_reader, load.stream, opened.start, name)
    except DamageError as error:
        return _load_unlisted(error, lambda: torchs_load(*args, **kwargs))
    if (call := Call.current()) and call.name == "torch.load":
        call.size = call.size or records.size
    is_mapped = argument(args, kwargs, 4, "overall_storage") is not None
    is_writable = is_mapped and serialization.maps_for_writing()
    if is_writable:
        records.note_mapped()
    map_location = argument(args, kwargs, 1, "map_location")
    records.reads_tensors = not serialization.takes_no_data(map_location)
    records.checks_tensors = not (is_writable or records.was_mapped())
    new_args, new_kwargs = replaced(args, kwargs, 0, "zip_file", records)
    with records.loading(is_mapped):
        value = torchs_load(*new_args, **new_kwargs)
    if not records.has_checksums:
        stepped_aside("checked_load", f"{show(name)} has no checksums")
    elif not records.checks_tensors:
        stepped_aside("checked_load", f"the tensors of {show(name)} may be changed through mmap")
    else:
        acted("checked_load", f"checked {show(name)}")
    return value


def _load_unlisted(error: DamageError, torchs_load: Wrapped) -> Any:
    """Torch's reader has opened a file whose records we cannot list, so it may be sound."""
    stepped_aside("checked_load", f"only torch can list the records of {error.damage}")
    try:
        return torchs_load()
    except (RuntimeError, pickle.UnpicklingError) as failure:
        if "PytorchStreamReader" in str(failure):
            raise error from failure
        raise


def _name(load: RunningLoad) -> str:
    """For errors. The files of fsspec have a `path`."""
    return path_of(load.source) or path_of(getattr(load.source, "path", None)) or "<stream>"


# Torch writes a checksum for each record and DCP item, and never compares it. A flipped bit loads.
CHECKED_LOAD = Patch(
    upstream="https://github.com/pytorch/pytorch/issues/126952",
    wraps={
        "torch.serialization:_open_file_like": _open,
        "torch.serialization:_load": _load_zip,
        "torch.serialization:_legacy_load": _load_old_format,
    },
    wraps_if_present=AROUND_LOAD | READ_METADATA | READ_DATA,
)


def _restore_location(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch asks once in each load for the function that puts storages on their devices."""
    torchs = wrapped(*args, **kwargs)
    if argument(args, kwargs, 0, "map_location") is not None:
        return torchs
    missing: set[str] = set()

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if location not in missing:
            try:
                return torchs(storage, location)
            except (RuntimeError, AssertionError, ImportError, AttributeError):
                if not _is_missing(location):
                    raise
            if not missing and _is_first_of_its_pickle(storage):
                _warn_of_move(location)
            missing.add(location)
        return storage

    return restore


def _restore_device(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """A wrapper subclass names its device itself, and must follow the tensors inside it."""
    device = wrapped(*args, **kwargs)
    is_chosen = serialization.has_map_location() or serialization.is_faking_tensors()
    if is_chosen or not _is_missing(str(device)):
        return device
    if str(device).startswith(_SAVED_FROM_THE_CPU):  # No storage has the tag, to warn of it.
        _warn_of_move(str(device))
    return torch.device("cpu")


def _is_missing(location: str) -> bool:
    """Whether this is an accelerator that the machine lacks, and not one that is full or broken."""
    if not _ACCELERATOR.fullmatch(location):
        return False
    kind, _, index = location.partition(":")
    backend: Any = getattr(torch, kind, None)
    if hasattr(backend, "is_available") and hasattr(backend, "device_count"):
        return not backend.is_available() or int(index or 0) >= backend.device_count()
    try:
        torch.empty(0, device=location)
    except (RuntimeError, AssertionError, ImportError):
        return True
    return False


def _is_first_of_its_pickle(storage: torch.UntypedStorage) -> bool:
    """Plain `pickle` makes a load for each tensor, and they share one warning."""
    line = serialization.line_that_unpickles()
    if line is None:
        return True
    if line in _moved_by_pickle and not _moved_by_pickle[line].expired():
        return False
    _moved_by_pickle[line] = StorageWeakRef(storage)
    return True


def _warn_of_move(location: str) -> None:
    acted("portable_load", f"loaded the tensors of {location} on the CPU")
    warn(
        f"This checkpoint has tensors from {location}, a device that this machine lacks. "
        "They were loaded on the CPU. Pass map_location to torch.load to choose a device."
    )


def _retry_when_refused(wrapped: Wrapped, unpickler: Any, args: Args, kwargs: Kwargs) -> None:
    """Gives torch's safe unpickler a second attempt, which builds `PlainObjects` as data."""
    wrapped(*args, **kwargs)
    file, first_attempt = argument(args, kwargs, 0, "file"), vars(unpickler).get("load")

    def load() -> Any:
        del unpickler.load  # The cycle would keep the loaded tensors alive.
        if first_attempt is not None:
            unpickler.load = first_attempt
        if "persistent_load" not in vars(unpickler):  # One of the old format's header pickles.
            return unpickler.load()
        start = file.tell()
        try:
            return unpickler.load()
        except pickle.UnpicklingError as refusal:
            caller = running_load()
            if not (caller and caller.weights_only_unset and _PLAIN_OBJECTS.search(str(refusal))):
                raise
            file.seek(start)
            # Torch's loader keeps the storages that it has read, so none is read twice.
            value = reader.load_with_plain_objects(unpickler, file, refusal)
        acted("portable_load", "rebuilt numpy values, namespaces or paths as plain data")
        return value

    unpickler.load = load


# A sound file does not load where its GPU is missing, on another operating system if it holds a
# path, or from 2.6 if it holds a numpy number or the script's arguments.
PORTABLE_LOAD = Patch(
    wraps={
        **FIND_CLASSES,
        "torch.serialization:_get_restore_location": _restore_location,
        "torch._weights_only_unpickler:Unpickler.__init__": _retry_when_refused,
    },
    wraps_if_present={"torch._utils:_get_restore_location": _restore_device},
)
