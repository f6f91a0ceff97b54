"""Host buffers for tensors whose memory cannot be read or written as a run of bytes.

This is all the code that is specific to a device. Copies to and from these buffers are plain,
blocking `copy_` calls in the caller's thread. So they run on the tensor's own device, after the
work that is queued on the caller's stream, and are done when they return.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._torch.tensors import span

BUFFER_SIZE = 32 << 20
_ANY_SIZE = ctypes.c_char * (1 << 46)  # One type for all sizes, because making a type is slow.


def memory_at(address: int, size: int) -> memoryview:
    """The caller must keep the memory's owner alive."""
    return memoryview(_ANY_SIZE.from_address(address)).cast("B")[:size]


def new_buffer(pinned: bool) -> Any:
    """Pinned memory makes a copy to or from a GPU several times faster, but may not be had."""
    if pinned:
        with contextlib.suppress(RuntimeError):
            return torch.empty(BUFFER_SIZE, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.empty(BUFFER_SIZE, dtype=torch.uint8, device="cpu")


def slabs(tensor: Any, strides: Sequence[int], width: int) -> Iterator[tuple[int, Any]]:
    """Cuts a tensor into views that each fit a buffer, when laid out with `strides`.

    Yields each view after the number of bytes before it in that layout.
    """
    shape = tensor.shape
    if span(shape, strides) * width <= BUFFER_SIZE:
        yield 0, tensor
        return
    axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))
    inner = span([*shape[:axis], 1, *shape[axis + 1 :]], strides)
    rows = 1 + max(0, BUFFER_SIZE // width - inner) // strides[axis]
    for row in range(0, shape[axis], rows):
        part = tensor.narrow(axis, row, min(rows, shape[axis] - row))
        for start, slab in slabs(part, strides, width):
            yield row * strides[axis] * width + start, slab
