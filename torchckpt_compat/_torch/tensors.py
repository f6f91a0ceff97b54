"""Questions about tensors, answered without importing `torch.distributed`'s tensor classes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SHARD_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


class Piece(NamedTuple):
    """A box of a whole tensor: the index of its first corner, and a tensor of the box's shape."""

    corner: tuple[int, ...]
    tensor: Any


def is_a(value: object, class_name: str) -> bool:
    """Whether `value` is an instance of torch's class of that name, wherever it is defined."""
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("torch.")
        for kind in type(value).__mro__
    )


def is_sharded(value: Any) -> bool:
    """Whether DCP takes `value` for one rank's part of a larger tensor."""
    if type(value) in PLAIN_TENSORS:
        return has_shard_fields(value)
    if hasattr(type(value), "__create_write_items__"):
        return True
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and (
        is_a(value, "DTensor") or is_a(value, "ShardedTensor") or has_shard_fields(value)
    )


def has_shard_fields(tensor: Any) -> bool:
    """Whether it is a `CheckpointableTensor` of torch 2.16: a tensor with four attributes."""
    return hasattr(tensor, "global_shape") and all(hasattr(tensor, name) for name in _SHARD_FIELDS)


def shard_fields(tensor: Any) -> dict[str, Any]:
    names = _SHARD_FIELDS if has_shard_fields(tensor) else ()
    return {name: getattr(tensor, name) for name in names}


def whole_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.global_shape if has_shard_fields(tensor) else tensor.size())


def local_pieces(tensor: Any) -> list[Piece]:
    """The boxes of a tensor that this rank holds. Writing to them changes the tensor."""
    if not is_sharded(tensor):
        return [Piece((0,) * tensor.dim(), tensor.detach())]
    if is_a(tensor, "ShardedTensor"):  # FSDP with tensor parallelism nests them.
        return [
            Piece(tuple(map(sum, zip(shard.metadata.shard_offsets, corner))), part)
            for shard in tensor.local_shards()
            for corner, part in local_pieces(shard.tensor)
        ]
    if is_a(tensor, "DTensor") and tensor.device_mesh.get_coordinate() is None:
        return []
    from torch.distributed.checkpoint import metadata, planner_helpers

    if hasattr(tensor, "__create_chunk_list__"):
        corners = [chunk.offsets for chunk in tensor.__create_chunk_list__()]
        indices = [metadata.MetadataIndex("", at, number) for number, at in enumerate(corners)]
        return [Piece(tuple(i.offset), tensor.__get_tensor_shard__(i).detach()) for i in indices]
    if is_a(tensor, "DTensor"):
        corner = planner_helpers._create_chunk_from_dtensor(tensor).offsets
        return [Piece(tuple(corner), tensor._local_tensor.detach())]
    boxes = zip(tensor.global_offsets, tensor.local_offsets, tensor.local_sizes)
    return [Piece(tuple(at), tensor.detach()[box(start, sizes)]) for at, start, sizes in boxes]


def local_tensor(tensor: Any) -> Any:
    """What a DTensor holds on this rank. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_tensor(tensor: Any, local: Any) -> Any:
    """Like `tensor`, but holding `local`, on whatever device. None if this torch cannot do that."""
    if not is_a(tensor, "DTensor"):
        return local
    with contextlib.suppress(TypeError):  # Up to 2.3, the constructor takes other arguments.
        return type(tensor)(local, tensor._spec, requires_grad=False)
    return None


def replicated(dtensor: Any) -> Any:
    """A DTensor's whole value on this rank's device. It is a collective."""
    from torch.distributed._tensor import Replicate

    mesh = dtensor.device_mesh
    whole = dtensor.detach().redistribute(mesh, [Replicate()] * mesh.ndim).to_local()
    return whole.wait() if hasattr(whole, "wait") else whole


def process_group_of(tensor: Any) -> Any:
    """A ShardedTensor's group. None, which means the default group, for any other."""
    return tensor._process_group if is_a(tensor, "ShardedTensor") else None


def storage_id(tensor: Any) -> int:
    """Equal for tensors that share memory, as long as one of them lives."""
    return tensor.untyped_storage()._cdata


def as_parameter(kind: type, data: Any, requires_grad: bool) -> Any:
    """An instance of a subclass of `Parameter`, made without calling its constructor."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def is_meta(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return bool(value.is_meta)
    return isinstance(value, torch.Tensor) and not is_a(value, "ShardedTensor") and value.is_meta


def with_memory(meta: Any) -> Any:
    """An empty tensor like a meta tensor: on its mesh's device, or else on the CPU."""
    mesh = getattr(meta, "device_mesh", None)
    return torch.empty_like(meta, device="cpu" if mesh is None else mesh.device_type)


def is_dense(tensor: Any) -> bool:
    """Whether its values lie in memory of its own, as plain numbers."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or is_sharded(tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def is_ordinary(tensor: Any) -> bool:
    """Whether the bytes in its memory are exactly its values, and that memory is all there."""
    if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided:
        return False
    if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return False
    if not (tensor.is_cpu or tensor.is_cuda):
        return False
    # FSDP frees a tensor's memory by resizing its storage to nothing.
    length = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    end = (tensor.storage_offset() + length) * tensor.element_size()
    return not length or (end <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0)


def is_quantized(dtype: Any) -> bool:
    return str(dtype).startswith("torch.q")


def plain_values(tensor: Any) -> Any:
    """A dense tensor's values, contiguous and on the CPU. It copies only if it must."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def box(corner: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    """The index of a chunk in its whole tensor."""
    return tuple(slice(at, at + size) for at, size in zip(corner, sizes))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements in memory from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides)])


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))
