"""`convert`: reads a checkpoint in any format, changes it as asked, and writes it in another."""

from __future__ import annotations

import argparse
import importlib
import os
import re
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any

import torch

from .._api import save
from .._api.rename import with_renamed_keys
from .._api.whole import load_whole, outline, read_entries, require_one_value_under
from .._dcp.ranks import Group
from .._engine import scopes
from .._errors import warn
from .._formats import hugging_face
from .._formats.checkpoint import Checkpoint, selected
from .._formats.hugging_face import has_weights
from .._formats.manifest import Entry
from .._formats.safetensors_file import NotFlatError, flat_tensors
from .._portable import PortableCopier
from .._storage.base import Storage, refuse
from .._storage.paths import is_part_of_folder, without_suffix
from .._text import listing, show
from .._torch.tensors import identity, is_dense, overflows
from .._transfer.stored import StoredTensor
from .._tree.containers import substitute
from .._tree.reachable import reachable
from .checkpoints import located, opened, tree_of
from .output import FINE, Result, busy, note, progress, size_text

_USUAL_SHARD_SIZE = 5 * 10**9
_STEP = re.compile(r"(^|\.)state\..+\.step$")


def run(arguments: argparse.Namespace) -> Result:
    destination = located(arguments, arguments.destination)
    target = arguments.to or _format_of(arguments.destination, destination)
    if arguments.max_shard_size and target != "huggingface":
        raise ValueError("--max-shard-size needs --to huggingface.")
    _writer(target).check_destination(destination, arguments.overwrite)
    with opened(arguments, arguments.source) as source:
        others = [file.name for file in source.other_files()]
        _refuse_the_source(located(arguments, source.path), others, destination, target)
        if others:
            note(f"these files are not in the checkpoint, and are left behind: {listing(others)}")
        if source.caveat:
            note(source.caveat)
        try:
            if target == "huggingface":
                memory = _convert_by_shard(source, destination, arguments)
            else:
                memory = _convert_whole(source, destination, target, arguments)
        except NotFlatError as error:
            raise ValueError(f"{error} If a part of it fits, pick that with --select.") from error
    data = {
        "source": source.path,
        "destination": destination.path,
        "format": target,
        "memory": memory,
        "left_behind": others,
    }
    return Result(FINE, data, [f"Wrote {destination.path} ({target})"])


def _writer(target: str) -> ModuleType:
    """The module that writes a format. Importing DCP takes seconds, so that waits until here."""
    name = {"dcp": "_api.folders", "huggingface": "_formats.hugging_face"}.get(target, "_api.save")
    return importlib.import_module(f"..{name}", __package__)


def _format_of(typed: str, destination: Storage) -> str:
    """The format that a destination implies, where `--to` names none."""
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
    """Refuses a destination whose writing would replace or remove a file of the source."""
    real = destination.at(destination.resolved())
    is_in_source = destination.parent.resolved() == source.resolved() and (
        is_part_of_folder(real.path) or (real.kind and destination.name not in other_files)
    )
    would_remove_source = target == "huggingface" and (
        source.parent.resolved() == real.path and hugging_face.may_replace(source.name)
    )
    paths = source.path, real.path
    is_link = all(map(os.path.exists, paths)) and os.path.samefile(*paths)
    if real.path == source.resolved() or is_in_source or would_remove_source or is_link:
        raise ValueError(
            f"{destination.path} is the source, or shares files with it. Name another destination."
        )


def _convert_whole(
    source: Checkpoint, destination: Storage, target: str, arguments: argparse.Namespace
) -> int:
    """Loads all of the state, and then writes it. Returns the estimate of its memory."""
    # A cast, or torch's own writer for a folder, can copy every tensor once more.
    memory = source.size * (2 if arguments.dtype or target == "dcp" else 1)
    note(f"this needs up to {size_text(memory)} of memory, besides torch itself")
    with progress("reading", source.size) as advance:
        state = load_whole(source, arguments.select, advance, arguments.first_rank)
    _refuse_if_changed(source)
    state = _with_dtype(_with_new_keys(state, arguments), arguments.dtype)
    if target == "dcp" and not isinstance(state, Mapping):
        raise ValueError(f"A DCP folder holds a dict, and this is a {type(state).__name__}.")
    # Protocol 2, which stock torch reads without a warning.
    patches = {"pickle_protocol_5": False, "portable_save": False, "atomic_save": False}
    with scopes.freeze_for_thread(large_pickles=True, **patches), busy(f"writing {target}"):
        if target == "dcp":
            _writer(target).write_folder(state, destination, arguments.overwrite, Group(alone=True))
        else:
            save_format = "pt" if target == "torch" else target
            save.write_file(state, destination, arguments.overwrite, save_format)
    return memory


def _convert_by_shard(source: Checkpoint, folder: Storage, arguments: argparse.Namespace) -> int:
    """Writes a Hugging Face folder, one shard at a time. Returns the estimate of its memory."""
    refuse(source.damage(checksums=False))
    require_one_value_under(source, arguments.select, arguments.first_rank)
    source.build_objects_for([arguments.select or ""], None)
    entries: dict[int, Entry] = {}

    def placeholder(part: Any) -> Any:
        """A tensor that takes no memory, so that keys are chosen as for a loaded state."""
        if type(part) is not Entry or part.is_pickle:
            return part
        tensor = torch.empty((), dtype=part.dtype, device="cpu").expand(part.shape)
        entries[id(tensor)] = part
        return tensor

    whole = substitute(outline(source), placeholder)
    chosen = _with_new_keys(selected(whole, arguments.select), arguments)
    tensors = flat_tensors(chosen)
    if not tensors:
        raise ValueError("There is no tensor to write.")
    first_keys: dict[Hashable, str] = {}
    sizes, ties = {}, {}
    for key, tensor in tensors.items():
        if (first := first_keys.setdefault(_identity(entries[id(tensor)]), key)) != key:
            ties[key] = first
        else:
            sizes[key] = tensor.numel() * _new_dtype(tensor.dtype, arguments.dtype).itemsize
    shards = hugging_face.in_shards(sizes, arguments.max_shard_size or _USUAL_SHARD_SIZE)
    memory = max(sum(max(sizes[key], tensors[key].nbytes) for key in keys) for keys in shards)
    note(f"this needs about {size_text(memory)} of memory, besides torch itself")

    def read(keys: list[str]) -> dict[str, torch.Tensor]:
        saved = {key: entries[id(tensors[key])].key for key in keys}
        found = read_entries(source, saved.values(), advance)
        _refuse_if_changed(source)
        return {key: _cast(key, found.pop(saved[key]), arguments.dtype) for key in keys}

    if ties:
        note(f"these are tied to other keys, and are stored once: {listing(list(ties))}")
    with progress("converting", sum(tensors[key].nbytes for key in sizes)) as advance:
        hugging_face.write_weights(folder, shards, read, sum(sizes.values()), ties)
    if (folder / "config.json").kind is None:
        note(f"from_pretrained also needs the model's config.json in {folder.path}")
    return memory


def _refuse_if_changed(source: Checkpoint) -> None:
    if source.has_changed():
        raise ValueError(f"{source.path} was saved over during the conversion.")


def _identity(entry: Entry) -> Hashable:
    """A key that is equal for tied tensors on disk. A DCP folder does not show ties."""
    saved = entry.value
    if type(saved) is StoredTensor:
        return id(saved.blob), saved.offset, saved.shape, saved.strides, saved.dtype
    return identity(saved) if isinstance(saved, torch.Tensor) else entry.key


# What `--rename`, `--portable` and `--dtype` do


def _with_new_keys(state: Any, arguments: argparse.Namespace) -> Any:
    """Renames the keys. A rule may name them with or without the part that `--select` took off."""
    prefix = f"{arguments.select}."
    rules: dict[str, str] = {}
    keys = [f"{node.key}." for node in tree_of(state).leaves()] if arguments.rename else []
    for old, new in arguments.rename:
        is_whole = arguments.select and old.startswith(prefix) and f"{new}.".startswith(prefix)
        is_whole = is_whole and not any(key.startswith(f"{old.rstrip('.')}.") for key in keys)
        old, new = (old[len(prefix) :], new[len(prefix) :]) if is_whole else (old, new)
        if rules.setdefault(old, new) != new:
            raise ValueError(f"--rename gives {show(old)} two new names.")
    state = with_renamed_keys(state, rules) if rules else state
    return PortableCopier(snapshot=False).convert(state) if arguments.portable else state


def _with_dtype(state: Any, dtype: str | None) -> Any:
    """Casts the floating-point tensors. Those that are tied stay tied."""
    if dtype is None:
        return state
    if any(isinstance(part, torch.nn.Module) for part in reachable(state)):
        raise ValueError("--dtype cannot cast inside a pickled module. Save its state_dict().")
    keys = {id(node.value): node.key for node in tree_of(state).leaves()}
    done: dict[Hashable, torch.Tensor] = {}

    def swap(part: Any) -> Any:
        # An optimizer counts its steps in a float, which a cast would round.
        if not isinstance(part, torch.Tensor) or _STEP.search(keys.get(id(part), "")):
            return part
        if identity(part) not in done:
            done[identity(part)] = _cast(keys.get(id(part), "a tensor"), part, dtype)
        return done[identity(part)]

    return substitute(state, swap)


def _new_dtype(saved: torch.dtype, wanted: str | None) -> torch.dtype:
    """The dtype to write. Only floating-point tensors take the one that was asked for."""
    if wanted is None or not saved.is_floating_point:
        return saved
    if not hasattr(torch, wanted):
        raise ValueError(f"torch {torch.__version__} has no dtype {wanted}.")
    return getattr(torch, wanted)


def _cast(key: str, tensor: torch.Tensor, wanted: str | None) -> torch.Tensor:
    dtype = _new_dtype(tensor.dtype, wanted)
    if dtype != tensor.dtype and "_x2" in str(tensor.dtype):
        raise ValueError(f"{show(key)} is packed as {tensor.dtype}, which torch cannot cast.")
    if is_dense(tensor) and overflows(tensor, dtype):
        warn(f"{show(key)} has values that overflow {wanted}.")
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(tensor.detach().to(dtype), tensor.requires_grad)
    return tensor.to(dtype)
