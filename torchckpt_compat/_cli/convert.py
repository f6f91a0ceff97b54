"""`convert`: reads a checkpoint in any format, and writes it atomically in any other."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from typing import Any

from .._api import files
from .._dcp.group import Group
from .._engine import scopes
from .._formats.checkpoint import TrustLevel
from .._formats.detect import open_checkpoint
from .._plan.whole import load_whole
from .._portable.copier import PortableCopier
from .._storage import commit
from .._storage.paths import locate, without_suffix
from .output import FINE, Result, note, progress, size_text


def run(arguments: argparse.Namespace) -> Result:
    destination = locate(arguments.destination).path
    target = arguments.to or _format_of(arguments.destination, destination)
    (commit if target == "dcp" else files).check_destination(destination, arguments.overwrite)
    trust = TrustLevel.ANY if arguments.trust else TrustLevel.PLAIN
    with open_checkpoint(locate(arguments.source), trust) as source:
        _refuse_the_source(source.path, destination)
        # Writing DCP items or safetensors can copy every tensor once more.
        memory = source.size * (1 if target == "torch" else 2)
        note(f"this needs up to {size_text(memory)} of memory, besides torch itself")
        with progress("reading", source.size) as advance:
            state = load_whole(source, arguments.select, advance)
    if arguments.portable:
        state = PortableCopier(snapshot=False).convert(state)
    # Protocol 2, which stock torch reads without a warning.
    patches = {"pickle_protocol_5": False, "portable_save": False, "atomic_save": False}
    with scopes.freeze_for_thread(large_pickles=True, **patches):
        _write(state, destination, target, arguments.overwrite)
    data = {"source": source.path, "destination": destination, "format": target, "memory": memory}
    return Result(FINE, data, [f"Wrote {destination} ({target})"])


def _format_of(typed: str, path: str) -> str:
    extension = os.path.splitext(path)[1].lower()
    if typed.endswith(("/", os.sep)) or os.path.isdir(path):
        return "dcp"
    if without_suffix(path) != path:
        return "safetensors" if extension == ".safetensors" else "torch"
    if extension[1:2].isalpha() and extension != ".dcp":
        raise ValueError(f"The suffix {extension} names no format. Choose one with --to.")
    return "dcp"


def _refuse_the_source(source: str, destination: str) -> None:
    real_source, real = os.path.realpath(source), os.path.realpath(destination)
    is_same = os.path.exists(destination) and os.path.samefile(source, destination)
    is_part = os.path.dirname(real) == real_source and real.endswith((".distcp", ".metadata"))
    if is_same or is_part:
        raise ValueError(f"{destination} is the source, or a part of it. Name another destination.")


def _write(state: Any, destination: str, target: str, overwrite: bool) -> None:
    if target != "dcp":
        try:
            files.write_file(state, destination, overwrite, "pt" if target == "torch" else target)
        except ValueError as error:
            hint = " Pick a flat dict of tensors with --select." if target == "safetensors" else ""
            raise ValueError(f"{error}{hint}") from error
    elif isinstance(state, Mapping):
        from .._api.folders import write_folder  # Importing DCP takes seconds.

        write_folder(state, destination, overwrite, Group(alone=True))
    else:
        raise ValueError(f"A DCP folder holds a dict, and this is a {type(state).__name__}.")
