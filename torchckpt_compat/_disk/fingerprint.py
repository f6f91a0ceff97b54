"""A digest that is equal for equal values, which their pickles need not be."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from .._containers import MAX_DEPTH, SCALARS
from .._opaque import Opaque


def fingerprint(value: Any, largest_tensor: float = float("inf")) -> bytes:
    """A tensor of more than `largest_tensor` bytes counts by its shape and dtype alone."""
    return _Digests(largest_tensor).of(value, 0)


class _Digests:
    def __init__(self, largest_tensor: float) -> None:
        self._largest = largest_tensor
        self._known: dict[int, tuple[Any, bytes]] = {}

    def of(self, value: Any, depth: int) -> bytes:
        if id(value) in self._known or depth > MAX_DEPTH:
            return self._known.get(id(value), (None, b"deep"))[1]
        if type(value) is Opaque:
            return self.of(value.value, depth)
        is_scalar = type(value) in SCALARS
        if not is_scalar:
            self._known[id(value)] = value, b"cycle"
        digest = hashlib.sha256()
        for piece in self._pieces(value, depth + 1):
            digest.update(piece)
        if not is_scalar:
            self._known[id(value)] = value, digest.digest()
        return digest.digest()

    def _pieces(self, value: Any, depth: int) -> Iterator[Any]:
        family = dict if isinstance(value, Mapping) else type(value)
        yield b"tensor" if isinstance(value, torch.Tensor) else family.__qualname__.encode() + b":"
        if isinstance(value, torch.Tensor):
            yield from self._tensor(value)
        elif isinstance(value, (bytes, bytearray)):
            yield value
        elif type(value) in SCALARS:
            yield (hex(value) if type(value) is int else str(value)).encode(
                "utf-8", "surrogatepass"
            )
        elif isinstance(value, (list, tuple)):
            yield from (self.of(part, depth) for part in value)
        elif isinstance(value, (set, frozenset, Mapping)):
            parts = value.items() if isinstance(value, Mapping) else value
            yield from sorted(self.of(part, depth) for part in parts)
        elif isinstance(value, (type, FunctionType, BuiltinFunctionType)):
            yield f"{value.__module__}.{value.__qualname__}".encode()
        else:
            yield self.of(_reduced(value), depth)

    def _tensor(self, tensor: Any) -> Iterator[Any]:
        if tensor.is_nested:
            yield self.of(list(tensor.unbind()), 0)
            return
        yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        if tensor.numel() * tensor.element_size() <= self._largest and not tensor.is_meta:
            data = plain_bits(tensor)
            if data.numel():
                yield (ctypes.c_ubyte * data.nbytes).from_address(data.data_ptr())


def plain_bits(tensor: Any) -> Any:
    """The values as a dense, contiguous CPU tensor."""
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor.resolve_conj().resolve_neg().contiguous()


def _reduced(value: Any) -> Any:
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # It cannot be saved either, and the save will say so.
        return None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
