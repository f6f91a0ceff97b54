"""Tensors that stand under several keys, and that a checkpoint may hold only once."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import torch

from .._torch.tensors import is_a, local_tensor
from .._tree.compact import view_of
from .._tree.tree import Tree


def identity(value: Any) -> Any:
    """Equal for tied tensors, also on the meta device and when they are sharded."""
    local = local_tensor(value) if isinstance(value, torch.Tensor) else None
    if local is None or torch.nn.parameter.is_lazy(local) or is_a(local, "ShardedTensor"):
        return id(value)
    is_wrapper = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_plain = local.layout is torch.strided and not (is_wrapper or local.is_nested)
    return view_of(local) if is_plain else id(value)


def saved_twins(template: Tree, missing: Iterable[str], saved: Container[str]) -> dict[str, str]:
    """For each missing key that is tied to one that was saved, that other key."""
    tensors = {key: node.value for key, node in template.leaves.items() if node.has_tensor}
    wanted = [key for key in missing if key in tensors]
    known = {identity(own): key for key, own in tensors.items() if key in saved} if wanted else {}
    return {key: known[own] for key in wanted if (own := identity(tensors[key])) in known}
