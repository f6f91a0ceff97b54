"""Writes a flat dict of tensors in the layout that `from_pretrained` loads."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from .._errors import CheckpointError
from .._formats import hugging_face as layout
from .._formats.safetensors_file import write_safetensors
from .._storage import file_commit
from .._storage.base import Storage
from .._storage.commit import refuse_read_only
from .._storage.local import LocalStorage
from .._storage.paths import METADATA

_OUR_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}(\.[0-9a-f]{16})?\.safetensors")
Read = Callable[[list[str]], Mapping[str, Any]]  # Gives the tensors of one shard.


def check_destination(folder: Storage, overwrite: bool) -> None:
    """A folder that has no weights, only a configuration or a tokenizer, needs no `overwrite`."""
    if folder.kind not in (None, "folder"):
        raise OSError(errno.ENOTDIR, "A file already exists where a folder is needed", folder.path)
    names = folder.names() if folder.kind else []
    if METADATA in names:
        raise OSError(errno.EEXIST, "It holds a DCP checkpoint. Name another folder", folder.path)
    if layout.has_weights(names) and not overwrite:
        raise file_commit.already_exists(folder.path)
    refuse_read_only(folder / name for name in names if name in (layout.WEIGHTS, layout.INDEX))


def may_replace(name: str) -> bool:
    """Whether writing weights into a folder can replace or remove the file with this name."""
    return name in (layout.WEIGHTS, layout.INDEX) or bool(_OUR_SHARD.fullmatch(name))


def in_shards(sizes: Mapping[str, int], largest: int) -> list[list[str]]:
    """Keeps the order. A tensor is never split, so one above `largest` gets a shard of its own."""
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
    """At every moment the folder opens as wholly its old weights or wholly the new ones.

    `ties` maps each key that is left out to the one that is stored.
    """
    folder.make_folder()
    if len(shards) == 1:  # Readers prefer this file to an index, so replacing it is the commit.
        _write(folder / layout.WEIGHTS, read(shards[0]), ties)
        return _remove_all_but(folder, {layout.WEIGHTS})
    usual = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    in_use, names = _shards_in_use(folder), usual
    if not in_use.isdisjoint(usual):
        token = secrets.token_hex(8)
        names = [name.replace(".safetensors", f".{token}.safetensors") for name in usual]

    def publish(files: list[str]) -> None:
        weight_map = {key: name for name, keys in zip(files, shards) for key in keys}
        index = {"metadata": {"total_size": total_size, **ties}, "weight_map": weight_map}
        with _replacing(folder / layout.INDEX) as file:
            file.write(json.dumps(index, indent=2).encode() + b"\n")

    try:
        for name, keys in zip(names, shards):
            _write(folder / name, read(keys), {})
    except BaseException:
        with contextlib.suppress(OSError):
            for name in names:
                (folder / name).remove()
        raise
    publish(names)
    (folder / layout.WEIGHTS).remove()
    if names != usual and _link_to_usual_names(folder, names, usual):
        publish(names := usual)
    _remove_all_but(folder, {layout.INDEX, *names})


def _write(target: Storage, tensors: Mapping[str, Any], notes: Mapping[str, str]) -> None:
    with _replacing(target) as file:
        write_safetensors(tensors, file, notes)


@contextlib.contextmanager
def _replacing(target: Storage) -> Iterator[BinaryIO]:
    # In the hub's cache a file is a link to a blob that other revisions share.
    with file_commit.replacing(target, follow_links=False) as draft, draft.create() as file:
        yield file


def _shards_in_use(folder: Storage) -> set[str]:
    try:
        return set(layout.read_index(folder / layout.INDEX).files.values())
    except (FileNotFoundError, CheckpointError):
        return set()


def _link_to_usual_names(folder: Storage, names: list[str], usual: list[str]) -> bool:
    """Gives the committed shards the usual names too. Without links, they keep their own."""
    if not isinstance(folder, LocalStorage):
        return False
    try:
        for name, other in zip(names, usual):
            (folder / other).remove()
            os.link((folder / name).path, (folder / other).path)
    except OSError:
        return False
    folder.sync()
    return True


def _remove_all_but(folder: Storage, kept: set[str]) -> None:
    """Removes the other files of this layout."""
    with contextlib.suppress(OSError):
        names = set(filter(may_replace, folder.names()))
        for name in sorted(names - kept, reverse=True):  # The index goes first.
            (folder / name).remove()
