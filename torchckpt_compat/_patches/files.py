"""The patches on the files of `torch.save` and `torch.load`.

The wrappers sit where torch opens the file. So they also act for an alias of `torch.save`, and
another library's wrapper around it sees the real path.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from .._engine.attach import is_acting
from .._engine.call import Call, acted, is_logging, stepped_aside
from .._engine.patch import Patch
from .._errors import FailedWriteError, is_failed_write
from .._formats.steady_zip import SteadyWriter, live_memory, open_zip_on_stream
from .._formats.zip_archive import require_whole
from .._storage import steps
from .._storage.drafts import Replacement, check_step_of_file, create_quickly
from .._storage.local import LocalStorage, is_replaceable, is_scratch_file, why_writes_fail
from .._storage.paths import warn_about_safetensors_name
from .._text import show
from .calls import Args, Kwargs, Wrapped, argument, path_of, saved_by_torch
from .dcp_load import AROUND_LOAD, READ_DATA
from .dcp_save import GUARDED_SAVE

_SMALL = 256 << 10  # A new file of less data than this is made without a claim.


def _save(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Gives a save to a file its line in the log of calls."""
    path = path_of(argument(args, kwargs, 1, "f")) if is_logging() else None
    if path is None or saved_by_torch():
        return wrapped(*args, **kwargs)
    call, file = Call("torch.save", path), LocalStorage(path).anchored()

    def save() -> Any:
        result = wrapped(*args, **kwargs)
        with contextlib.suppress(OSError):
            call.size = os.path.getsize(file.path)
        return result

    return call.run(save)


def _open_zip(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    destination = argument(args, kwargs, 0, "name_or_buffer")
    if (path := path_of(destination)) is not None:
        warn_about_safetensors_name(path)
    if path is None or not isinstance(destination, (str, os.PathLike)):
        return open_zip_on_stream(wrapped, destination)
    open_zip = functools.partial(_open_by_ascii_name, wrapped) if path.isascii() else wrapped
    if is_acting("atomic_save") and "\0" not in path and _is_new(path):
        return _NewZip(open_zip, path)
    return _zip_file(open_zip, path, _patch_for(path))


def _open_by_ascii_name(open_zip: Wrapped, place: str) -> Any:
    """Torch names the records after the file only if the path is ASCII.

    A draft's path is absolute, so it may not be ASCII although the caller's relative one is.
    """
    return open_zip(place if place.isascii() else place.removeprefix(os.getcwd() + os.sep))


def _open_file(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch opens a file here for every load, and for a save in its old format."""
    source, mode = argument(args, kwargs, 0, "name_or_buffer"), argument(args, kwargs, 1, "mode")
    path = path_of(source)
    if path is not None and mode == "wb" and isinstance(source, (str, os.PathLike)):
        return _old_file(wrapped, path)
    if path is not None and mode == "rb" and os.path.isfile(path):
        check_step_of_file(LocalStorage(path))
    return wrapped(*args, **kwargs)


def _is_new(path: str) -> bool:
    """False too for a path that torch has an error for before it pickles anything."""
    folder, slash, name = path.replace(os.sep, "/").rpartition("/")
    return bool(name) and not os.path.lexists(path) and os.access(folder + slash or ".", os.W_OK)


class _NewZip:
    """Stands for torch's zip writer on a new path, and holds records back while they are small.

    Only their size tells a checkpoint from one of millions of samples, which must stay cheap.
    """

    def __init__(self, open_zip: Wrapped, path: str) -> None:
        self._open_zip, self._path = open_zip, path
        self._file = LocalStorage(path).anchored()  # Pickling may change the directory.
        self._held: list[tuple[str, Any, int]] = []
        self._size = 0
        self._opener: Any = None
        self._writer: Any = None

    def __enter__(self) -> _NewZip:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._opener is not None:
            self._opener.__exit__(*error)
        elif error[0] is None and create_quickly(self._file, self._write):
            acted("atomic_save", f"wrote {show(self._path)} in one step")
        elif error[0] is None:
            with self._with_a_claim() as writer:
                self._write_held(writer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened(), name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        self._size += size
        if self._writer is None and self._size < _SMALL:
            live = live_memory(data, size)
            self._held.append((name, data if live is None else bytes(live), size))
        else:
            self._opened().write_record(name, data, size)

    def _opened(self) -> Any:
        if self._writer is None:
            opener = self._with_a_claim()
            self._opener, self._writer = opener, opener.__enter__()
            self._write_held(self._writer)
        return self._writer

    def _with_a_claim(self) -> contextlib.AbstractContextManager[Any]:
        path = self._file.path
        return _zip_file(self._open_zip, path, "atomic_save" if is_replaceable(path) else None)

    def _write(self, draft: str) -> None:
        with self._open_zip(draft) as writer:
            self._write_held(writer)
        require_whole(draft, self._path)

    def _write_held(self, writer: Any) -> None:
        for record in self._held:
            writer.write_record(*record)


@contextlib.contextmanager
def _zip_file(open_zip: Wrapped, path: str, patch: str | None) -> Iterator[Any]:
    """Torch's zip writer on a path. `patch` is the one that gives it a draft, if any does."""
    with _place_to_write(path, patch) as place:
        try:
            with open_zip(place) as writer:
                yield (steady := SteadyWriter(writer))
        except RuntimeError as error:
            if is_failed_write(error) and (reason := why_writes_fail(place)):
                raise FailedWriteError(reason.errno, reason.strerror, path) from error
            raise
        if patch is not None:
            require_whole(place, path)
        steady.mend(place)


@contextlib.contextmanager
def _old_file(open_file: Wrapped, path: str) -> Iterator[Any]:
    with _place_to_write(path, _patch_for(path)) as place, open_file(place, "wb") as file:
        yield file


@contextlib.contextmanager
def _place_to_write(path: str, patch: str | None) -> Iterator[str]:
    """Yields a draft that then becomes the file, or without a patch the path itself."""
    if patch is None:
        yield path
        return
    replacement = Replacement(LocalStorage(path), like_torch=True)
    with replacement.draft() as draft:
        yield draft.path
    if reason := replacement.in_place_because:
        stepped_aside(patch, f"{show(path)} was written in place, because {reason}")
    else:
        acted(patch, f"wrote {show(path)} in one step")


def _patch_for(path: str) -> str | None:
    """The patch that gives this path a draft. `atomic_save` alone takes existing files too."""
    exists = os.path.isfile(path)
    patch = "safe_overwrite" if exists and is_acting("safe_overwrite") else "atomic_save"
    if not is_acting(patch):
        steps.note_new_file(LocalStorage(path).anchored())
        return None
    if not is_replaceable(path):
        return None
    if exists and is_scratch_file(path):
        stepped_aside(patch, f"{show(path)} is empty or open, like a temporary file")
        return None
    return patch


_FILES = {
    "torch:save": _save,
    "torch.serialization:_open_zipfile_writer": _open_zip,
    "torch.serialization:_open_file_like": _open_file,
}

# `torch.save` and `dcp.save` empty the old files first, so a save that dies loses both copies.
SAFE_OVERWRITE = Patch(wraps=_FILES, wraps_if_present=GUARDED_SAVE | AROUND_LOAD | READ_DATA)

# A `torch.save` that dies leaves a cut file, which a resume may take for the newest checkpoint.
ATOMIC_SAVE = Patch(wraps=_FILES)
