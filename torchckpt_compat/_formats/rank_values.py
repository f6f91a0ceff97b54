"""Each rank's own values: how a folder keeps them, and what a load on other ranks gets.

A key under which ranks hold different values has the lowest rank's, as any reader expects. The
others are items that only the record names. A rank that loads gets a view of the metadata in which
its own items stand under their keys. `docs/formats.md` specifies the record.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._errors import CheckpointError, warn
from .._text import count, listing, show
from .._torch.tensors import Box, is_a
from .._tree.marks import RANK_KEY, Rank
from .._tree.tree import Node, Path
from . import record

if TYPE_CHECKING:
    from torch.distributed.checkpoint import Metadata
    from torch.distributed.checkpoint.filesystem import _StorageInfo as Place
    from torch.distributed.checkpoint.metadata import MetadataIndex

STATISTICS, WEIGHTS, OTHER = "statistics", "weights", "other"
ATTRIBUTE = f"{record.ATTRIBUTE}_ranks"
_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")
_LARGEST_OTHER = 1 << 20  # Bytes.
Template = Callable[[], Mapping[str, Node]]  # Gives a template's leaves, if they are needed.


class Digest(NamedTuple):
    """What a rank holds under a key. `dtype` and `shape` are None unless it is a tensor."""

    content: bytes | None  # None if the value cannot be saved.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


class Variant(NamedTuple):
    """An item in the record. A sharded value has one for each shard, all with the same ranks."""

    ranks: list[int]
    dtype: str | None
    shape: tuple[int, ...] | None
    place: tuple[Any, ...]
    box: Box | None = None


Holders = dict[Digest, list[int]]  # The ranks that hold each value, the lowest rank's first.


class Differing(NamedTuple):
    """The keys under which the ranks of a save held different values, each with its kind."""

    world_size: int
    kinds: dict[str, str]

    def refuse_or_warn(self, keys: Iterable[str], allow_rank_0: bool) -> None:
        """For a load that reads these keys on another number of ranks, and so gets rank 0's.

        Weights are refused without `allow_rank_0`. Batch-norm statistics need no warning,
        because DDP broadcasts rank 0's anyway.
        """
        keys = [key for key in dict.fromkeys(keys) if self.kinds.get(key, STATISTICS) != STATISTICS]
        if not allow_rank_0 and (refusal := self.refusal(keys)):
            raise CheckpointError(refusal)
        if keys:
            warn(f"{self._held_different} values under {listing(keys)}. This load takes rank 0's.")

    def refusal(self, keys: Iterable[str]) -> str | None:
        """Why another number of ranks cannot load these keys, if they include weights."""
        if not (weights := [key for key in keys if self.kinds.get(key) == WEIGHTS]):
            return None
        return (
            f"{self._held_different} tensors under {listing(weights)}, so no one value is right. "
            "Load it into a template on that many ranks. To take rank 0's, give dcp.load a "
            "DefaultLoadPlanner(allow_partial_load=True), give the one-call load strict=False, or "
            "run convert with --first-rank."
        )

    @property
    def _held_different(self) -> str:
        return f"The {count(self.world_size, 'rank')} that saved the checkpoint held different"


def holders_by_key(all_digests: Sequence[Mapping[str, tuple[Any, ...]]]) -> dict[str, Holders]:
    """Of the keys whose digests differ between ranks, who holds which value.

    >>> holders = holders_by_key([{"a": (b"x",), "b": (b"y",)}, {"a": (b"x",), "b": (b"z",)}])
    >>> {key: list(ranks.values()) for key, ranks in holders.items()}
    {'b': [[0], [1]]}
    """
    first: dict[str, Hashable] = {}
    pairs = (pair for digests in all_digests for pair in digests.items())
    keys = {key: None for key, digest in pairs if first.setdefault(key, digest) != digest}
    holders: dict[str, Holders] = {key: defaultdict(list) for key in keys}
    for rank, digests in enumerate(all_digests):
        for key in keys.keys() & digests.keys():
            holders[key][Digest(*digests[key])].append(rank)
    return holders


def kind_of(key: str, digests: Iterable[Digest]) -> str:
    """What a differing key is taken for, on another number of ranks."""
    if key.rpartition(".")[2] in _BATCH_NORM:
        return STATISTICS
    for _, dtype, shape in digests:
        if shape is None or dtype is None:
            continue
        if len(shape) > 1 or math.prod(shape) * _dtype(dtype).itemsize > _LARGEST_OTHER:
            return WEIGHTS
    return OTHER


def add_to_record(
    metadata: Metadata,
    holders: dict[str, Holders],
    items: Mapping[tuple[str, int], tuple[Place, Box | None]],
    containers: Sequence[Mapping[Path, record.Recorded] | None],
    leaves: Sequence[Container[str]],
) -> None:
    """Records what differs between the ranks, if anything does.

    `items` says where each key's item from each rank is. `containers` and `leaves` have each
    rank's share of the record, and its flat keys.
    """
    values = {}
    for key, by_digest in holders.items():
        variants = [
            Variant(ranks, *digest[1:], _fields(items[key, rank][0]), items[key, rank][1])
            for digest, ranks in by_digest.items()
            for rank in ranks
            if (key, rank) in items
        ]
        values[key] = kind_of(key, by_digest), list(map(tuple, variants))
        first = [variant for variant in variants if variant.ranks == variants[0].ranks]
        metadata.state_dict_metadata[key] = _described(first, metadata.state_dict_metadata[key])
    layouts = {} if None in containers else _differing_containers(metadata, containers, leaves)
    if values or layouts:
        content = {"size": len(leaves), "values": values, "containers": layouts}
        setattr(metadata, ATTRIBUTE, content)


def differing_in(metadata: Metadata) -> Differing:
    size = getattr(metadata, ATTRIBUTE, {}).get("size", 1)
    return Differing(size, {key: kind for key, (kind, _) in _values(metadata).items()})


def other_ranks_items(metadata: Metadata) -> list[tuple[MetadataIndex, Place]]:
    """The items that only the record names. An index has a name such as `rng of rank 1`."""
    return [
        (_index(f"{key} of rank {variant.ranks[0]}", variant), _place(metadata, variant))
        for key, (_, variants) in _values(metadata).items()
        for variant in variants
        if variant.ranks != variants[0].ranks
    ]


def view_for(metadata: Metadata, rank: Rank, template: Template) -> Metadata:
    """The metadata as this rank saved it. On another number of ranks, it is returned as it is.

    What only other ranks had in a list or in a dict of plain values is left out, unless its flat
    key is among the leaves that `template` returns.
    """
    content = getattr(metadata, ATTRIBUTE, None)
    if content is None or content["size"] != rank.world_size:
        return metadata
    view, asked = copy.copy(metadata), functools.cache(template)
    items = view.state_dict_metadata = dict(metadata.state_dict_metadata)
    view.storage_data = dict(metadata.storage_data)
    for key, (_, variants) in _values(metadata).items():
        if any(variant.box for variant in variants) and key in asked():
            _refuse_a_mix(key, asked()[key].value, variants, rank)
        mine = [variant for variant in variants if rank.number in variant.ranks]
        if mine and mine[0] is not variants[0]:
            items[key] = _described(mine, items[key])
            for variant in variants:
                view.storage_data.pop(_index(key, variant), None)
            view.storage_data |= {
                _index(key, variant): _place(metadata, variant) for variant in mine
            }
    layouts = content["containers"].items()
    forms = {path: form for path, held in layouts for ranks, form in held if rank.number in ranks}
    if forms and (recorded := record.record_of(metadata)):
        _hide_other_ranks_entries(view, recorded, forms, asked())
    return view


def _refuse_a_mix(key: str, target: torch.Tensor, variants: list[Variant], rank: Rank) -> None:
    """A DTensor must not get its shards from the ranks of two different saved tensors."""
    if not (is_a(target, "DTensor") and rank.world_size == torch.distributed.get_world_size()):
        return  # A mesh has the job's numbers for its ranks, and not those of a smaller group.
    members = set(target.device_mesh.mesh.flatten().tolist())
    sources = {variant.ranks[0] for variant in variants if members.intersection(variant.ranks)}
    if len(sources) > 1 and not all(placement.is_replicate() for placement in target.placements):
        raise CheckpointError(
            f"Ranks {min(sources)} and {max(sources)} saved different tensors under {show(key)}, "
            "and the template spreads one tensor over them. Load it with the meshes that saved it."
        )


def _hide_other_ranks_entries(
    view: Metadata,
    recorded: dict[str, Any],
    forms: dict[Path, record.Recorded | None],
    asked: Container[str],
) -> None:
    """`forms` has this rank's form of each differing container, or None where it had a leaf."""
    steps = {path: set() if form is None else record.steps_of(form) for path, form in forms.items()}

    def is_foreign(path: Path) -> bool:
        return any(
            path[:n] in steps and str(path[n]) not in steps[path[:n]] for n in range(len(path))
        )

    paths = view.planner_data if isinstance(view.planner_data, dict) else {}
    for key, path in paths.items():
        is_a_container_here = forms.get(tuple(path)) is not None
        if is_a_container_here or (is_foreign(tuple(path)) and key not in asked):
            view.state_dict_metadata.pop(key, None)
    containers = {**recorded["containers"], **forms}.items()
    kept = {path: form for path, form in containers if form and not is_foreign(path)}
    setattr(view, record.ATTRIBUTE, {**recorded, "containers": kept})


def _differing_containers(
    metadata: Metadata, containers: Sequence[Any], leaves: Sequence[Container[str]]
) -> dict[Path, list[tuple[list[int], record.Recorded | None]]]:
    """The forms of each list, and each dict of plain values, that ranks do not all have alike.

    A dict with tensors is a module's or a pipeline stage's, of which a template picks its part.
    """
    if all(found == containers[0] for found in containers):
        return {}
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    tensors = (
        p for key, p in paths.items() if hasattr(metadata.state_dict_metadata.get(key), "size")
    )
    with_tensors = {(), *(tuple(path[:n]) for path in tensors for n in range(len(path)))}
    differing = {}
    for path, first in {path: c for found in containers for path, c in found.items()}.items():
        if path in with_tensors and not any(type(step) is int for step in (*path, first[1])):
            continue
        if any(map(RANK_KEY.fullmatch, record.steps_of(first))):
            continue
        key = ".".join(map(str, path))
        forms: dict[str, tuple[list[int], record.Recorded | None]] = {}
        for rank, found in enumerate(containers):
            if path in found or key in leaves[rank]:
                forms.setdefault(repr(found.get(path)), ([], found.get(path)))[0].append(rank)
        if len(forms) > 1:
            differing[path] = list(forms.values())
    return differing


def _values(metadata: Metadata) -> dict[str, tuple[str, list[Variant]]]:
    """The recorded values, but for the keys that a tool has since removed or pointed elsewhere."""
    values = {}
    for key, (kind, rows) in getattr(metadata, ATTRIBUTE, {}).get("values", {}).items():
        variants = [Variant(*row) for row in rows]
        place = metadata.storage_data.get(_index(key, variants[0]))
        if key in metadata.state_dict_metadata and _fields(place) == variants[0].place:
            values[key] = kind, variants
    return values


def _fields(place: Place | None) -> tuple[Any, ...]:
    names = ("relative_path", "offset", "length", "transform_descriptors")
    return tuple(getattr(place, name, None) for name in names)


def _place(metadata: Metadata, variant: Variant) -> Place:
    place = type(next(iter(metadata.storage_data.values())))(*variant.place[:3])
    if variant.place[3] is not None:
        place.transform_descriptors = variant.place[3]
    return place


def _box(variant: Variant) -> Box:
    shape = variant.shape or ()
    return variant.box or ((0,) * len(shape), shape)


def _index(key: str, variant: Variant) -> MetadataIndex:
    offsets = None if variant.dtype is None else _box(variant)[0]
    return torch.distributed.checkpoint.metadata.MetadataIndex(key, offsets)


def _described(shards: list[Variant], present: Any) -> Any:
    """The metadata's entry for one value. It keeps the present entry's properties if they fit."""
    classes, (_, dtype, shape, *_) = torch.distributed.checkpoint.metadata, shards[0]
    if dtype is None:
        return classes.BytesStorageMetadata()
    properties = getattr(present, "properties", None)
    if properties is None or properties.dtype != _dtype(dtype):
        properties = classes.TensorProperties(dtype=_dtype(dtype))
    chunks = [classes.ChunkStorageMetadata(*map(torch.Size, _box(shard))) for shard in shards]
    return classes.TensorStorageMetadata(properties, torch.Size(shape or ()), chunks)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint has the dtype {name!r}, which this torch lacks.")
    return dtype
