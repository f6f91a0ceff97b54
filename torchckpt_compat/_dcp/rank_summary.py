"""What each rank tells the coordinator of a save: its containers, and a digest of each value.

Each rank sends its summary with its plan, so no collective is added. A summary is made of
builtins, so a rank without this package can unpickle it.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._formats import rank_values, record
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


class Comparison:
    """On the coordinator: all ranks' summaries, and the values in which the ranks differ."""

    def __init__(self, summaries: Sequence[Summary | None]) -> None:
        """A rank without this package sends no summary."""
        self._summaries = summaries
        digests, self._boxes = _merged_digests(summaries)
        self.holders = rank_values.holders_by_key(digests)

    def without_clashes(self, plans: list[SavePlan], may_join_shards: bool) -> list[SavePlan]:
        """The plans, with each key that torch's planner cannot merge left to its first holders.

        That planner refuses a key whose values differ in being a tensor or in their number of
        axes, and it would mix the shards of two tensors. The other ranks are told later to write
        such a key.
        """
        clashing = [
            key
            for key, digests in self.holders.items()
            if len({-1 if d.shape is None else len(d.shape) for d in digests}) > 1
            or (key in self._boxes and not may_join_shards)
        ]
        if not clashing:
            return plans
        items = self._of_first_holders(clashing, [plan.items for plan in plans])
        return [dataclasses.replace(plan, items=kept) for plan, kept in zip(plans, items)]

    def forget_dropped_and_joined(self, metadata: Metadata) -> None:
        """Forgets the differing keys that the planner has dropped, or joined into one value."""
        for key, digests in list(self.holders.items()):
            item = metadata.state_dict_metadata.get(key)
            if key in self._boxes:
                is_apart = any(d.shape == getattr(item, "size", None) for d in digests)
            else:
                is_apart = len(getattr(item, "chunks", ())) < 2
            if item is None or not is_apart:
                del self.holders[key]

    def keep_one_value(self) -> None:
        """Forgets all differences, so that each key gets the one value that torch chooses."""
        self.holders = {}

    def keys_to_write(self) -> dict[int, list[str]]:
        """For each rank, the differing keys whose value or shard it writes."""
        keys = defaultdict(list)
        for key, holders in self.holders.items():
            for ranks in holders.values():
                for rank in _writers_of(ranks, self._boxes.get(key, {})):
                    keys[rank].append(key)
        return keys

    def add_record(self, metadata: Metadata, results: dcp.Results) -> dcp.Results:
        """Adds the record, and returns the results without the items that only the record names."""
        containers: list[Any] = [summary and summary["containers"] for summary in self._summaries]
        if None not in containers:
            setattr(metadata, record.ATTRIBUTE, record.combined(containers))
        if len(self._summaries) == 1:
            return results
        items = {
            (key, rank): (result.storage_data, self._boxes.get(key, {}).get(rank))
            for rank, written in enumerate(results if self.holders else ())
            for result in written
            if (key := result.index.fqn) in self.holders
        }
        leaves = [summary["digests"] if summary else () for summary in self._summaries]
        rank_values.add_to_record(metadata, self.holders, items, containers, leaves)
        return self._of_first_holders(self.holders, results)

    def correct_dtypes(self, metadata: Metadata) -> None:
        """A planner that caches its plans does not see a dtype change between two saves."""
        for summary in reversed(list(filter(None, self._summaries))):
            for key, dtype in summary["dtypes"].items():
                item = metadata.state_dict_metadata.get(key)
                if hasattr(item, "properties") and item.properties.dtype != dtype:
                    item.properties = copy.copy(item.properties)
                    item.properties.dtype = dtype

    def _of_first_holders(self, keys: Iterable[str], by_rank: list[list[Any]]) -> list[list[Any]]:
        """Keeps these keys in the items or results only of ranks with the lowest rank's value."""
        first = {key: set(next(iter(self.holders[key].values()))) for key in keys}
        return [
            [part for part in parts if rank in first.get(part.index.fqn, (rank,))]
            for rank, parts in enumerate(by_rank)
        ]


def _writers_of(ranks: list[int], boxes: Mapping[int, Box]) -> list[int]:
    """Those of a value's holders that write it: the lowest, or the lowest with each shard.

    >>> _writers_of([2, 3], {}), _writers_of([2, 3], {2: ((0,), (4,)), 3: ((4,), (4,))})
    ([2], [2, 3])
    """
    by_offsets: dict[object, int] = {}
    # Empty shards come last, because one can have the offsets of a real shard.
    for rank in sorted(ranks, key=lambda rank: rank in boxes and 0 in boxes[rank][1]):
        by_offsets.setdefault(boxes[rank][0] if rank in boxes else None, rank)
    return list(by_offsets.values())


def _merged_digests(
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
