"""Host buffers for tensors whose memory cannot be read or written as a run of bytes.

This is all the code that is specific to a device. Copies to and from these buffers are plain,
blocking `copy_` calls in the caller's thread. So they run on the tensor's own device, after the
work that is queued on the caller's stream, and are done when they return.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .._engine.attach import is_acting
from .._engine.call import acted
from .._text import count
from .._torch.tensors import PLAIN_TENSORS, contiguous_strides, is_dense, is_ordinary, span

BUFFER_SIZE = 32 << 20
_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
_LAZY = ("xla", "lazy")  # These devices compile a program for each slice.
_ANY_SIZE = ctypes.c_char * (1 << 46)  # One type for all sizes, because making a type is slow.


def memory_at(address: int, size: int) -> memoryview:
    """The caller must keep the memory's owner alive."""
    return memoryview(_ANY_SIZE.from_address(address)).cast("B")[:size]


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller must keep alive."""
    size = tensor.numel() * tensor.element_size()
    return memory_at(tensor.data_ptr(), size) if size else memoryview(b"")


def move(target: memoryview, source: memoryview) -> None:
    """Copies to the start of `target`. Unlike an assignment, it lets other threads run."""
    to, start = (ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in (target, source))
    ctypes.memmove(to, start, len(source))


def can_transfer(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, on whatever device, and so can pass through a buffer."""
    if type(tensor) not in PLAIN_TENSORS or tensor.is_cpu or tensor.is_cuda:
        return is_ordinary(tensor)
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def has_address(tensor: torch.Tensor) -> bool:
    """Whether its views are known to share its memory. A tensor without one is copied whole."""
    with contextlib.suppress(RuntimeError):
        return tensor.is_cpu or (tensor.device.type not in _LAZY and tensor.data_ptr() != 0)
    return False


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def finish_queued_work(tensors: Iterable[torch.Tensor] = ()) -> None:
    """Waits for the caller's current stream, and for its stream on each of the tensors' devices.

    A non-blocking copy on that stream may still be filling a tensor on the CPU.
    """
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        backend: Any = getattr(torch, name, None)
        if hasattr(backend, "current_stream") and getattr(backend, "is_initialized", bool)():
            backend.current_stream().synchronize()
            for device in (device for device in devices if device.type == name):
                backend.current_stream(device).synchronize()


def report_transfers(patch: str, by_device: Counter[str], what: str) -> None:
    """Credits the patch, and `cuda_transfer`. `what` has a place for the number of tensors."""
    for name, number in ((patch, sum(by_device.values())), ("cuda_transfer", by_device["cuda"])):
        if number and is_acting(name):
            acted(name, what.format(count(number, "tensor")))


def new_bytes(size: int) -> torch.Tensor:
    """Asks for huge pages, because the first touch of small ones is most of a load's time."""
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    skipped = -data.data_ptr() % _HUGE_PAGE
    if _madvise is not None and size - skipped >= _HUGE_PAGE:
        first, length = data.data_ptr() + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return data


def new_buffer(pinned: bool) -> torch.Tensor:
    """Pinned memory makes a copy to or from a GPU several times faster, but may not be had."""
    if pinned:
        with contextlib.suppress(RuntimeError):
            return torch.empty(BUFFER_SIZE, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.empty(BUFFER_SIZE, dtype=torch.uint8, device="cpu")


def through(buffer: torch.Tensor, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Copies a tensor into the buffer slab by slab, in row-major order, and yields each copy."""
    for _, slab in slabs(tensor.detach() if has_address(tensor) else tensor.detach().cpu()):
        values = buffer[: slab.numel() * slab.element_size()].view(slab.dtype).view(slab.shape)
        yield values.copy_(slab)


def slabs(
    tensor: torch.Tensor, strides: Sequence[int] = (), width: int = 0
) -> Iterator[tuple[int, torch.Tensor]]:
    """Cuts a tensor into views that each fit a buffer. Yields each view's byte offset and the view.

    `strides` and the `width` of an element give the layout. By default it is row-major.
    """
    shape = tensor.shape
    strides, width = strides or contiguous_strides(shape), width or tensor.element_size()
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
