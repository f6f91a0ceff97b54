"""Brings tensors to the CPU, whole, keeping those that share memory together."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._torch.chunks import tiles
from .._torch.tensors import (
    as_parameter,
    box,
    is_a,
    is_sharded,
    local_pieces,
    local_tensor,
    process_group_of,
    replicated,
    storage_id,
    whole_shape,
)
from .._tree.compact import Compactor
from .._tree.containers import SCALARS


class Tensors:
    def __init__(self, snapshot: bool) -> None:
        """Without `snapshot`, a CPU tensor is passed as it is."""
        self._snapshot, self._compactor = snapshot, Compactor(())
        self._copies: dict[object, tuple[Any, Any]] = {}  # The original keeps the key in use.

    def expect(self, tensors: Iterable[Any]) -> None:
        """With all tensors known, a small view can be copied without the storage behind it."""
        self._compactor = Compactor(tensors)

    def on_cpu(self, tensor: Any) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            return copy.deepcopy(tensor)
        if not is_sharded(tensor) and tensor.is_cpu and not self._snapshot:
            return tensor
        with torch.no_grad():
            data = self._gathered(tensor) if is_sharded(tensor) else self._copied(tensor.detach())
        if isinstance(tensor, torch.nn.Parameter):
            if is_sharded(tensor) or type(data) is not torch.Tensor:
                return torch.nn.Parameter(data, tensor.requires_grad)
            parameter = as_parameter(type(tensor), data, tensor.requires_grad)
            # Tags such as a learning-rate factor, but not what ties it to a job or a device.
            vars(parameter).update((k, v) for k, v in vars(tensor).items() if type(v) in SCALARS)
            return parameter
        return data.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def _copied(self, tensor: Any) -> Any:
        if tensor.is_meta:
            return tensor.clone()  # It has no data to move.
        odd = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
        odd = odd or tensor.is_conj() or tensor.is_neg() or type(tensor) is not torch.Tensor
        if odd or tensor.device.type not in ("cpu", "cuda"):
            return tensor.clone() if tensor.is_cpu else tensor.cpu()
        if (smaller := self._compactor.smaller(tensor)) is not None:
            return smaller
        # Copying the storage keeps views tied, and needs no contiguous copy on the GPU.
        storage, key = tensor.untyped_storage(), storage_id(tensor)
        if key not in self._copies:
            self._copies[key] = storage, storage.clone() if tensor.is_cpu else storage.cpu()
        view, data = torch.empty(0, dtype=tensor.dtype, device="cpu"), self._copies[key][1]
        return view.set_(data, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _gathered(self, tensor: Any) -> Any:
        if not is_a(tensor, "DTensor"):
            return _gather_shards(tensor)
        local = local_tensor(tensor)
        key = storage_id(local), local.storage_offset(), local.stride(), tensor.shape
        key += (tensor.dtype, tuple(tensor.placements))  # type: ignore[assignment]
        if key not in self._copies:
            self._copies[key] = local, _gather_dtensor(tensor)
        return self._copies[key][1].detach()


def _gather_dtensor(tensor: Any) -> Any:
    if tensor.device_mesh.get_coordinate() is None:
        raise ValueError("This rank is outside a DTensor's device mesh, so it cannot gather it.")
    whole = replicated(tensor)
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return result.copy_(whole)


def _gather_shards(tensor: Any) -> Any:
    own = [(corner, part.to("cpu", copy=True)) for corner, part in local_pieces(tensor)]
    everyone: list[Any] = [own]
    if dist.is_available() and dist.is_initialized():
        everyone = [None] * dist.get_world_size(process_group_of(tensor))
        dist.all_gather_object(everyone, own, process_group_of(tensor))
    pieces = {(at, tuple(part.shape)): part for shards in everyone for at, part in shards}
    if not tiles(whole_shape(tensor), [own for own in pieces if 0 not in own[1]]):
        raise ValueError(
            f"The ranks' shards do not make up a tensor of the shape {list(whole_shape(tensor))}. "
            "Call portable() on every rank that holds a part of it."
        )
    whole = torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="cpu")
    for (corner, sizes), part in pieces.items():
        whole[box(corner, sizes)] = part
    return whole
