"""What each rank tells the coordinator of a save: its containers, and a digest of each value.

Each rank sends its summary with its plan, so no collective is added. A summary is made of
builtins, so a rank without this package can unpickle it.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._formats import record
from .._formats.rank_values import Digest
from .._formats.zip_archive import ZipArchive
from .._storage.base import MemoryFile
from .._torch import dcp
from .._torch.tensors import Box, is_a, is_dense, is_sharded, local_tensor, plain_values
from .._transfer import staging
from .._transfer.checksum import crc32
from .._tree.containers import SCALARS
from .recognise import has_own_data

if TYPE_CHECKING:
    from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner
    from torch.distributed.checkpoint.planner import WriteItem

Summary = dict[str, Any]
Pickles = dict[str, Any]  # By key, a value's item as a `BytesIO`, or the error that it raised.
_PIECE = 256 << 10  # A tensor counts by a CRC-32 for each piece, and a smaller one by its bytes.
_WORDS = 1 << 21  # How many 32-bit words a GPU sums at a time.


def summarise(
    state: Mapping[Any, Any],
    planner: SavePlanner,
    plan: SavePlan,
    pickles: Pickles,
    world_size: int,
) -> Summary:
    """The planner has been set up, so it shows what will really be saved.

    With several ranks, values get digests. What is pickled for that goes into `pickles`, to be
    written later.
    """
    values, paths = getattr(planner, "state_dict", None), getattr(planner, "mappings", None)
    values = values if isinstance(values, Mapping) else {}
    is_flat = getattr(planner, "flatten_state_dict", False) and isinstance(paths, Mapping)
    tensors = values.items() if dcp.caches_plans(planner) else ()
    items = getattr(planner, "plan", plan).items if dcp.caches_plans(planner) else plan.items
    return {
        "containers": record.describe(state, paths or ()) if is_flat else None,
        "digests": _digests(values, planner, items, pickles) if world_size > 1 else {},
        "shards": _shards_on_smaller_meshes(values, items, world_size) if world_size > 1 else {},
        "dtypes": {key: t.dtype for key, t in tensors if isinstance(t, torch.Tensor)},
    }


def _digests(
    values: Mapping[str, Any], planner: SavePlanner, items: list[WriteItem], pickles: Pickles
) -> dict[str, tuple[Any, ...]]:
    """A tensor counts only if the planner writes it whole. It may make it a rank's shard."""
    whole = {item.index.fqn for item in items if item.type.name == "TENSOR"}
    digests, is_usual = {}, not has_own_data(planner)
    for key, value in values.items():
        if is_sharded(value) or (isinstance(value, torch.Tensor) and key not in whole):
            continue
        pickle = pickled
        if is_usual and not isinstance(value, torch.Tensor):
            pickle = functools.partial(_pickled_for_writing, planner, key, pickles)
        digests[key] = tuple(digest(value, pickle))
    return digests


def _shards_on_smaller_meshes(
    values: Mapping[str, Any], items: list[WriteItem], world_size: int
) -> dict[str, tuple[Any, ...]]:
    """The mesh, box and digest of each DTensor that leaves out some ranks of the save.

    The other ranks may have another tensor under the same key, as pipeline stages can.
    """
    shards, meshes = {}, {}
    for item in items:
        value: Any = values.get(key := item.index.fqn)
        if item.type.name != "SHARD" or not is_a(value, "DTensor") or not is_sharded(value):
            continue
        if id(mesh := value.device_mesh) not in meshes:
            members = tuple(mesh.mesh.flatten().tolist())
            meshes[id(mesh)] = hash(members) if len(members) < world_size else None
        # A planner may make it a part of a larger tensor, and a subclass may plan its own shards.
        is_usual = (
            item.tensor_data.size == value.shape and type(local_tensor(value)) is torch.Tensor
        )
        if meshes[id(mesh)] is not None and is_usual:
            box = tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes)
            content, dtype, _ = digest(local_tensor(value))
            shards[key] = meshes[id(mesh)], box, (content, dtype, tuple(value.shape))
    return shards


def merged_digests(
    summaries: Sequence[Summary | None],
) -> tuple[list[dict[str, tuple[Any, ...]]], dict[str, dict[int, Box]]]:
    """Each rank's digests, and for each sharded key among them, each rank's box.

    A shard gets the digest of its whole tensor, so that the ranks of one mesh agree.
    """
    digests = [dict(summary["digests"]) if summary else {} for summary in summaries]
    tensors: dict[tuple[str, int], list[Any]] = defaultdict(list)
    boxes: dict[str, dict[int, Box]] = defaultdict(dict)
    for rank, summary in enumerate(summaries):
        for key, (mesh, box, shard_digest) in summary["shards"].items() if summary else ():
            tensors[key, mesh].append((rank, box, shard_digest))
    for (key, _), shards in tensors.items():
        _, (_, sizes), (content, dtype, shape) = shards[0]
        distinct = sorted({repr(shard[1:]) for shard in shards})
        if len(distinct) > 1 or sizes != shape:  # Else it is whole, and equals a plain tensor.
            content = _hash(repr(distinct).encode())
            boxes[key] |= {rank: box for rank, box, _ in shards}
        for rank, _, _ in shards:
            digests[rank][key] = content, dtype, shape
    return digests, dict(boxes)


def write_item(key: str, value: Any) -> WriteItem:
    """How torch plans to write a value, or this rank's shard of a DTensor."""
    return torch.distributed.checkpoint.planner_helpers._create_write_items(key, value)[0]


def _pickled_for_writing(
    planner: SavePlanner, key: str, pickles: Pickles, value: Any
) -> io.BytesIO:
    try:
        pickles[key] = planner.transform_object(write_item(key, value), value)
    except Exception as error:
        pickles[key] = error
        raise
    return pickles[key]


def pickled(value: Any) -> io.BytesIO:
    torch.save(value, buffer := io.BytesIO(), pickle_protocol=4)
    return buffer


def digest(value: Any, pickle: Callable[[Any], io.BytesIO] = pickled) -> Digest:
    """Stands for every byte of a tensor, or for the bytes that `pickle` gives any other value.

    Equal values can have different digests, which costs only space.

    >>> digest({"x", "y"}) == digest({"y", "x"}) != digest({"x"})
    True
    """
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        content = _hash(_checksums(value)) if is_dense(value) else _digest_of_pickle(value, pickle)
        return Digest(content, str(value.dtype), None if value.is_nested else tuple(value.shape))
    if type(value) in (bool, type(None)) or (type(value) is int and value.bit_length() < 99):
        return Digest(_hash(repr(value).encode()))
    if type(value) in (set, frozenset) and SCALARS.issuperset(map(type, value)):
        return Digest(_hash(f"{type(value)}{sorted(map(ascii, value))}".encode()))
    return Digest(_digest_of_pickle(value, pickle))


def add_to_metadata(summaries: Sequence[Summary | None], metadata: Metadata) -> None:
    """Adds the record, and corrects the dtypes that a caching planner did not see change."""
    containers: list[Any] = [summary and summary["containers"] for summary in summaries]
    if None not in containers:
        setattr(metadata, record.ATTRIBUTE, record.combined(containers))
    for summary in reversed(list(filter(None, summaries))):
        for key, dtype in summary["dtypes"].items():
            item = metadata.state_dict_metadata.get(key)
            if hasattr(item, "properties") and item.properties.dtype != dtype:
                item.properties = copy.copy(item.properties)
                item.properties.dtype = dtype


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _digest_of_pickle(value: Any, pickle: Callable[[Any], io.BytesIO]) -> bytes | None:
    """None if it cannot be pickled, which matters only on a rank that has to write it."""
    try:
        data = pickle(value).getvalue()
    except Exception:
        return None
    archive = ZipArchive(MemoryFile("", data), 0, len(data))
    names = [name for name in archive.members if name.startswith("data")]  # Not its random id.
    return _hash(b"".join(_hash(archive.blob(name).read(checked=False)) for name in names))


def _checksums(tensor: torch.Tensor) -> bytes:
    """Bytes that differ if any value of a dense tensor does. A GPU's stay on the GPU."""
    if not tensor.numel():
        return b""
    sums = bytearray()
    for _, slab in staging.slabs(tensor.detach()):
        if tensor.is_cuda:
            sums += weighted_sums(slab)
            continue
        values = plain_values(slab)
        memory = staging.memory_of(values)
        if tensor.numel() * tensor.element_size() <= _PIECE:
            return bytes(memory)
        for start in range(0, len(memory), _PIECE):
            sums += crc32(memory[start : start + _PIECE]).to_bytes(4, "little")
    return bytes(sums)


def weighted_sums(tensor: torch.Tensor) -> bytes:
    """Sums of a tensor's 32-bit words, each times a random 64-bit weight for its position."""
    data = tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 4 or len(data) % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    weights = _weights(data.device)
    sums = [(part * weights[: len(part)]).sum() for part in data.view(torch.int32).split(_WORDS)]
    return repr(torch.stack(sums).tolist()).encode()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """The same on every rank. They come from a hash, so no random state is used."""
    data = bytearray(hashlib.shake_128(b"torchckpt_compat").digest(8 * _WORDS))
    return torch.frombuffer(data, dtype=torch.int64).to(device) | 1
