"""Values that are still on disk, and reading a tensor's bytes straight into its destination."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._containers import substitute
from .._pickling.inert import Foreign

_SHORTEST_RUN = 512  # Below this many bytes a read, one large read and a copy are faster.


class Lazy:
    """`shape` and `dtype` are None unless the value is a tensor."""

    shape: tuple[int, ...] | None
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * getattr(self.dtype, "itemsize", 0)

    def load(self) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class Unusual(Lazy):
    """A sparse, quantized or meta tensor. Only torch's own loader can rebuild it."""

    oddity: str
    dtype: Any
    shape: tuple[int, ...]


class Storage(Foreign):
    """A run of bytes in a file. On its own it is no plain data, but tensors are views of it."""

    name = "torch.storage.UntypedStorage"
    oddity: str | None = None

    def __init__(self, key: str, dtype: Any, size: int, open_: Callable[[], Any]) -> None:
        self.key, self.dtype, self.size, self.open = key, dtype, size, open_

    def read(self, start: int, size: int) -> Any:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        _fill(self.open(), start, data.data_ptr(), size)
        return data


@dataclass(eq=False)
class Stored(Lazy):
    storage: Storage
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    requires_grad: bool = False
    is_parameter: bool = False
    # What only torch's own loader can rebuild: a subclass, attributes, another byte order.
    oddity: str | None = None

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.strides, self.offset)
        if len(self.shape) != len(self.strides) or not all(
            type(n) is int and n >= 0 for n in numbers
        ):
            raise ValueError("a tensor has an impossible shape")
        span = _span(self.shape, self.strides)
        if span and (self.offset + span) * self.dtype.itemsize > self.storage.size:
            raise ValueError("a tensor is larger than its storage")

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor is given a state")

    def load(self, shared: dict[str, Any] | None = None) -> Any:
        """Tensors that are loaded with one `shared` keep sharing their storages."""
        width = self.dtype.itemsize
        if shared is None:
            size = _span(self.shape, self.strides) * width
            data, offset = self.storage.read(self.offset * width, size), 0
        else:
            if self.storage.key not in shared:
                shared[self.storage.key] = self.storage.read(0, self.storage.size)
            data, offset = shared[self.storage.key], self.offset
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        tensor.set_(data.untyped_storage(), offset, self.shape, self.strides)
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)

    def read_into(self, target: Any, corner: Sequence[int]) -> bool:
        """Fills `target` from the box at `corner`, reading no other byte.

        Returns False, having read nothing, unless that is a plain copy of long runs.
        """
        if self.oddity or not _is_plain_memory(target) or target.dtype != self.dtype:
            return False
        box = list(zip(corner, target.shape, self.shape))
        if not len(corner) == target.dim() == len(self.shape):
            return False
        if not all(start >= 0 and start + size <= whole for start, size, whole in box):
            return False
        width = self.dtype.itemsize
        axes = [axis for axis in zip(target.stride(), self.strides, target.shape) if axis[2] != 1]
        axes.sort(reverse=True)
        run = 1
        while axes and axes[-1][0] == axes[-1][1] == run:
            run *= axes.pop()[2]
        if axes and (run * width < _SHORTEST_RUN or axes[-1][0] < run):
            return False
        stream, address = self.storage.open(), target.data_ptr()
        first = self.offset + sum(start * stride for start, stride in zip(corner, self.strides))
        for index in itertools.product(*(range(size) for _, _, size in axes)):
            here = sum(i * axis[0] for i, axis in zip(index, axes))
            there = first + sum(i * axis[1] for i, axis in zip(index, axes))
            _fill(stream, there * width, address + here * width, run * width)
        torch.autograd.graph.increment_version(target)  # As an in-place copy would.
        return True


def realise(value: Any) -> Any:
    """Loads every tensor that is still on disk. Tied tensors stay tied."""
    shared: dict[str, Any] = {}
    return substitute(value, lambda part: part.load(shared) if type(part) is Stored else part)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def _is_plain_memory(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    odd = tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
    if odd or not tensor.is_cpu or tensor.is_quantized:
        return False
    # FSDP frees a tensor's memory by resizing its storage to nothing.
    end = _span(tensor.shape, tensor.stride())
    needed = (tensor.storage_offset() + end) * tensor.element_size()
    return not tensor.numel() or needed <= tensor.untyped_storage().nbytes()


def _fill(stream: Any, start: int, address: int, size: int) -> None:
    if size:
        stream.seek(start)
        if stream.readinto((ctypes.c_ubyte * size).from_address(address)) != size:
            raise EOFError("the file ends inside a tensor")
