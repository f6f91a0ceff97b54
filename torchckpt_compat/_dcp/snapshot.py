"""The state at the moment of an `async_save`, with the structure that torch's stagers lose."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from .._formats import record
from .._torch.tensors import (
    is_a,
    is_ordinary,
    local_pieces,
    local_tensor,
    shard_fields,
    with_local_tensor,
)
from .._transfer import staging
from .._transfer.workers import Workers
from .._transfer.writing import host_copy
from .._tree.containers import SCALARS, emptied, substitute
from .._tree.rules import DCP
from .._tree.stateful import TupleAsList
from .._tree.tree import Kind, Node, Tree


class _Slot:
    """The place of a tensor that the stager copies."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name, self.fields = name, fields

    def __deepcopy__(self, memo: object) -> _Slot:
        return self

    def filled(self, staged: Mapping[str, Any]) -> Any:
        vars(staged[self.name]).update(self.fields)  # A stager drops them.
        return staged[self.name]


class Snapshot:
    """Copies everything but the tensors, which it lists in `tensors` for torch's stager."""

    def __init__(self, state: Any, *, copy_cpu_tensors: bool, copy_gpu_tensors: bool) -> None:
        """The options are for the tensors that the stager would not copy, or would copy slowly."""
        self.tensors: dict[str, Any] = {}
        self.gpu_tensors = 0
        self._copy_cpu, self._copy_gpu = copy_cpu_tensors, copy_gpu_tensors
        self._memo: dict[int, Any] = {}
        self._buffers: list[Any] = []
        tree = Tree(state, DCP, ambiguous=())
        try:
            if tree.collisions:
                raise ValueError("Two paths have one flat key.")
            with contextlib.closing(Workers()) as self._workers:
                self.skeleton = self._copy(tree.root)
        finally:
            tree.dismantle()

    def _copy(self, node: Node) -> Any:
        if node.kind is Kind.LIST:
            parts = [self._copy(child) for child in node.children.values()]
            return TupleAsList(parts) if type(node.value) is TupleAsList else parts
        if node.kind is Kind.DICT:
            # The copy may be pickled to another process, which a lambda or a local class is not.
            kind = type(node.value)
            is_named = not issubclass(kind, defaultdict) and "<locals>" not in kind.__qualname__
            mapping = emptied(node.value) if is_named else record.empty_as_recorded(node)
            for child in node.children.values():
                mapping[child.name] = self._copy(child)
            return mapping
        if type(node.value) in SCALARS:
            return node.value
        value = substitute(node.value, self._slot) if node.kind is not Kind.OPAQUE else node.value
        return copy.deepcopy(value, self._memo)

    def _slot(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if is_a(value, "ShardedTensor"):  # Most stagers pass it on as it is.
            is_on_cpu = all(piece.tensor.is_cpu for piece in local_pieces(value))
            return value if is_on_cpu else self._for_stager(value, {})
        local, fields = local_tensor(value), shard_fields(value)
        if self._copy_gpu and is_ordinary(local) and staging.is_on_gpu(local) and not fields:
            self._buffers = self._buffers or [staging.new_buffer(pinned=True) for _ in range(2)]
            own = with_local_tensor(value, host_copy(local.detach(), self._buffers, self._workers))
            if own is not None:
                self.gpu_tensors += 1
                self._memo[id(own)] = own  # It is a copy already.
                return own
        is_copied_here = self._copy_cpu and local.is_cpu
        return self._for_stager(value.detach().clone() if is_copied_here else value, fields)

    def _for_stager(self, tensor: Any, fields: dict[str, Any]) -> _Slot:
        slot = _Slot(str(len(self.tensors)), fields)
        self.tensors[slot.name] = tensor
        return slot


def restored(skeleton: Any, staged: Mapping[str, Any]) -> Any:
    """The state to save, given the stager's copies of the tensors."""
    return substitute(skeleton, lambda part: part.filled(staged) if type(part) is _Slot else part)
