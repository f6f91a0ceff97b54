"""`convert --to huggingface`, which holds one shard in memory at a time."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from .._api import files, hugging_face
from .._formats.checkpoint import Checkpoint
from .._formats.manifest import Entry
from .._formats.single_file import selected
from .._plan.ties import identity
from .._plan.whole import outline, read_entries
from .._storage.base import Storage
from .._storage.damage import refuse
from .._storage.progress import watching_writes
from .._text import listing
from .._transfer.stored import StoredTensor
from .._tree.containers import substitute
from .changes import cast, new_dtype, with_options_applied_to_keys
from .output import note, progress, size_text

_USUAL_SHARD_SIZE = 5 * 10**9


def convert(source: Checkpoint, destination: Storage, arguments: argparse.Namespace) -> int:
    """Returns its estimate of the memory that it needs."""
    refuse(source.damage(checksums=False))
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
    chosen = with_options_applied_to_keys(selected(whole, arguments.select), arguments)
    tensors = files.flat_tensors(chosen)
    if not tensors:
        raise ValueError("There is no tensor to write.")
    first: dict[Any, str] = {}
    stored_as = {
        key: first.setdefault(_identity(entries[id(t)]), key) for key, t in tensors.items()
    }
    sizes = {
        key: tensor.numel() * new_dtype(tensor.dtype, arguments.dtype).itemsize
        for key, tensor in tensors.items()
        if stored_as[key] == key
    }
    shards = hugging_face.in_shards(sizes, arguments.max_shard_size or _USUAL_SHARD_SIZE)
    memory = max(sum(max(sizes[key], tensors[key].nbytes) for key in keys) for keys in shards)
    note(f"this needs about {size_text(memory)} of memory, besides torch itself")

    def read(keys: list[str]) -> dict[str, Any]:
        saved = {key: entries[id(tensors[key])].key for key in keys}
        found = read_entries(source, saved.values())
        if source.has_changed():
            raise ValueError(f"{source.path} was saved over during the conversion.")
        return {key: cast(key, found.pop(saved[key]), arguments.dtype) for key in keys}

    ties = {key: other for key, other in stored_as.items() if other != key}
    if ties:
        note(f"these are tied to other keys, and are stored once: {listing(list(ties))}")
    with progress("converting", sum(sizes.values())) as advance, watching_writes(advance):
        hugging_face.write_weights(destination, shards, read, sum(sizes.values()), ties)
    if (destination / "config.json").kind is None:
        note(f"from_pretrained also needs the model's config.json in {destination.path}")
    return memory


def _identity(entry: Entry) -> Any:
    """Equal for tied tensors. A DCP folder does not show ties."""
    saved = entry.value
    if type(saved) is StoredTensor:
        return id(saved.blob), saved.offset, saved.shape, saved.strides, saved.dtype
    return identity(saved) if isinstance(saved, torch.Tensor) else entry.key
