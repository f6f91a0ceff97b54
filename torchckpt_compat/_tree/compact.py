"""Saves a small view without the large storage behind it, and keeps tied tensors tied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from .._torch.tensors import is_ordinary, is_sharded, span, storage_id
from .containers import SCALARS, substitute
from .reachable import reachable
from .stateful import as_plain_data

_WORTH_A_COPY = 4096  # Unused bytes in a storage.
View = tuple[Any, ...]  # All that tells one view of a storage from another.


class Compactor:
    def __init__(self, tensors: Iterable[Any]) -> None:
        """`tensors` are all that will be saved. A storage is cut if they use under half of it."""
        by_storage: dict[int, list[Any]] = defaultdict(list)
        for tensor in tensors:
            if _has_plain_storage(tensor) and tensor.untyped_storage().nbytes() >= _WORTH_A_COPY:
                by_storage[storage_id(tensor)].append(tensor)
        self._clusters: dict[View, list[Any]] = {}
        self._copies: dict[int, Any] = {}
        for views in by_storage.values():
            size = views[0].untyped_storage().nbytes()
            is_filled = views[0].is_contiguous() and views[0].nbytes * 2 >= size
            if is_filled or not all(map(_is_bare, views)):
                continue
            clusters = [part for whole in _overlapping(views) for part in _apart_if_thin(whole)]
            needed = sum(map(_needed_bytes, clusters))
            if needed * 2 < size and size - needed >= _WORTH_A_COPY:
                self._clusters |= {view_of(view): own for own in clusters for view in own}

    def __bool__(self) -> bool:
        return bool(self._clusters)

    def smaller(self, tensor: Any) -> Any:
        """A detached copy on the CPU with a storage of its own. None if the tensor is to stay."""
        cluster = (
            self._clusters.get(view_of(tensor)) if self and _has_plain_storage(tensor) else None
        )
        if cluster is None:
            return None
        if id(cluster) not in self._copies:
            self._copies[id(cluster)] = _copy_of(cluster)
        if len(cluster) == 1:
            return self._copies[id(cluster)].detach()
        offset = tensor.storage_offset() - _bytes_of(cluster)[0] // tensor.element_size()
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(self._copies[id(cluster)], offset, tensor.shape, tensor.stride())


def compacted(state: Any) -> Any:
    """The state as a torch file should hold it, with copies in the places of its small views."""
    state = as_plain_data(state)
    tensors = [part for part in reachable(state) if isinstance(part, torch.Tensor)]
    if not Compactor(tensors):
        return state
    in_containers: set[int] = set()

    def note(part: Any) -> Any:
        in_containers.add(id(part))
        return part

    substitute(state, note)
    # A tensor inside an object cannot be replaced, and must stay tied to the others.
    pinned = {
        storage_id(t) for t in tensors if id(t) not in in_containers and _has_plain_storage(t)
    }
    compactor = Compactor(
        t for t in tensors if _has_plain_storage(t) and storage_id(t) not in pinned
    )

    def swap(part: Any) -> Any:
        data = compactor.smaller(part) if isinstance(part, torch.Tensor) else None
        if data is None:
            return part
        if type(part) is torch.nn.Parameter:
            return torch.nn.Parameter(data, part.requires_grad)
        return data.requires_grad_(part.requires_grad)

    return substitute(state, swap, SCALARS)


def view_of(tensor: Any) -> View:
    """Equal for two tensors exactly when they are tied."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return storage_id(tensor), *layout, tensor.is_conj(), tensor.is_neg()


def _has_plain_storage(tensor: Any) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or is_sharded(tensor):
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_strided = tensor.layout is torch.strided and not (tensor.is_nested or is_wrapper)
    return is_strided and (tensor.is_cpu or tensor.is_cuda)


def _is_bare(tensor: Any) -> bool:
    return is_ordinary(tensor) and not vars(tensor)


def _overlapping(views: list[Any]) -> list[list[Any]]:
    """Groups the distinct views whose ranges of bytes meet."""
    clusters: list[list[Any]] = []
    end = -1
    for view in sorted({view_of(v): v for v in views}.values(), key=lambda v: _bytes_of([v])):
        start, own_end = _bytes_of([view])
        if start >= end:
            clusters.append([])
        clusters[-1].append(view)
        end = max(end, own_end)
    return clusters


def _apart_if_thin(cluster: list[Any]) -> list[list[Any]]:
    """Views such as two columns span nearly their whole storage, and use little of it."""
    start, end = _bytes_of(cluster)
    is_thin = 2 * sum(view.nbytes for view in cluster) < end - start
    return [[view] for view in cluster] if is_thin else [cluster]


def _bytes_of(cluster: list[Any]) -> tuple[int, int]:
    """The range of the storage that the views span. It starts where any dtype is aligned."""
    starts = [view.storage_offset() * view.element_size() for view in cluster]
    lengths = [span(view.shape, view.stride()) * view.element_size() for view in cluster]
    widest = max(view.element_size() for view in cluster)
    return min(starts) // widest * widest, max(map(sum, zip(starts, lengths)))


def _needed_bytes(cluster: list[Any]) -> int:
    start, end = _bytes_of(cluster)
    return min(end - start, cluster[0].nbytes) if len(cluster) == 1 else end - start


def _copy_of(cluster: list[Any]) -> Any:
    """For one view, its values. For several, the storage that they span."""
    first, (start, end) = cluster[0].detach(), _bytes_of(cluster)
    if len(cluster) == 1 and first.nbytes <= end - start:
        return first.to("cpu", copy=True)
    whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    storage = whole[start:end].to("cpu", copy=True).untyped_storage()
    if len(cluster) > 1:
        return storage
    return torch.empty(0, dtype=first.dtype, device="cpu").set_(
        storage, 0, first.shape, first.stride()
    )
