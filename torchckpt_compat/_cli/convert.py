"""`convert`: reads a checkpoint in any format, and writes it atomically in any other."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Mapping
from typing import Any

from .._api import files
from .._dcp.group import Group
from .._engine import scopes
from .._formats.checkpoint import Checkpoint, TrustLevel
from .._formats.detect import open_checkpoint
from .._formats.hugging_face import has_weights
from .._plan.whole import load_whole
from .._storage.base import Storage
from .._storage.paths import is_part_of_folder, without_suffix
from .._storage.progress import watching_writes
from .._text import listing
from . import to_hugging_face
from .changes import with_new_dtype, with_options_applied_to_keys
from .options import located
from .output import FINE, Result, note, progress, size_text


def run(arguments: argparse.Namespace) -> Result:
    destination = located(arguments, arguments.destination)
    target = arguments.to or _format_of(arguments.destination, destination)
    if arguments.max_shard_size and target != "huggingface":
        raise ValueError("--max-shard-size needs --to huggingface.")
    _writer(target).check_destination(destination, arguments.overwrite)
    trust = TrustLevel.ANY if arguments.trust else TrustLevel.PLAIN
    with open_checkpoint(located(arguments, arguments.source), trust) as source:
        others = [file.name for file in source.other_files()]
        _refuse_the_source(located(arguments, source.path), others, destination, target)
        if others:
            note(f"these files are not in the checkpoint, and are left behind: {listing(others)}")
        if source.caveat:
            note(source.caveat)
        try:
            if target == "huggingface":
                memory = to_hugging_face.convert(source, destination, arguments)
            else:
                memory = _convert_whole(source, destination, target, arguments)
        except files.NotFlatError as error:
            raise ValueError(f"{error} If a part of it fits, pick that with --select.") from error
    data = {
        "source": source.path,
        "destination": destination.path,
        "format": target,
        "memory": memory,
        "left_behind": others,
    }
    return Result(FINE, data, [f"Wrote {destination.path} ({target})"])


def _convert_whole(
    source: Checkpoint, destination: Storage, target: str, arguments: argparse.Namespace
) -> int:
    """Returns its estimate of the memory that it needs."""
    # A cast, or torch's own writer for a folder, can copy every tensor once more.
    memory = source.size * (2 if arguments.dtype or target == "dcp" else 1)
    note(f"this needs up to {size_text(memory)} of memory, besides torch itself")
    with progress("reading", source.size) as advance:
        state = load_whole(source, arguments.select, advance)
    if source.has_changed():
        raise ValueError(f"{source.path} was saved over during the conversion.")
    state = with_new_dtype(with_options_applied_to_keys(state, arguments), arguments.dtype)
    # Protocol 2, which stock torch reads without a warning.
    patches = {"pickle_protocol_5": False, "portable_save": False, "atomic_save": False}
    frozen = scopes.freeze_for_thread(large_pickles=True, **patches)
    with frozen, progress("writing", source.size) as advance, watching_writes(advance):
        _write(state, destination, target, arguments.overwrite)
    return memory


def _writer(target: str) -> Any:
    """The module that writes a format. Importing DCP takes seconds, so that waits until here."""
    name = {"dcp": "folders", "huggingface": "hugging_face"}.get(target, "files")
    return importlib.import_module(f"{files.__package__}.{name}")


def _format_of(typed: str, destination: Storage) -> str:
    path = destination.path
    extension = os.path.splitext(path)[1].lower()
    if destination.kind == "folder" and has_weights(destination.names()):
        raise ValueError(f"{path} holds Hugging Face weights. Choose the format with --to.")
    if typed.endswith(("/", os.sep)) or destination.kind == "folder":
        return "dcp"
    if without_suffix(path) != path:
        return "safetensors" if extension == ".safetensors" else "torch"
    if extension[1:2].isalpha() and extension != ".dcp":
        raise ValueError(f"The suffix {extension} names no format. Choose one with --to.")
    return "dcp"


def _refuse_the_source(
    source: Storage, other_files: list[str], destination: Storage, target: str
) -> None:
    real = destination.at(destination.resolved())
    is_in_source = destination.parent.resolved() == source.resolved() and (
        is_part_of_folder(real.path) or (real.kind and destination.name not in other_files)
    )
    would_remove_source = target == "huggingface" and (
        source.parent.resolved() == real.path and _writer(target).may_replace(source.name)
    )
    is_link = all(os.path.exists(own.path) for own in (source, real)) and os.path.samefile(
        source.path, real.path
    )
    if real.path == source.resolved() or is_in_source or would_remove_source or is_link:
        raise ValueError(
            f"{destination.path} is the source, or shares files with it. Name another destination."
        )


def _write(state: Any, destination: Storage, target: str, overwrite: bool) -> None:
    if target != "dcp":
        files.write_file(state, destination, overwrite, "pt" if target == "torch" else target)
    elif isinstance(state, Mapping):
        _writer(target).write_folder(state, destination, overwrite, Group(alone=True))
    else:
        raise ValueError(f"A DCP folder holds a dict, and this is a {type(state).__name__}.")
