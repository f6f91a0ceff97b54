"""`portable`: state that loads without a GPU, a process group or a wrapper."""

from __future__ import annotations

from typing import Any

from .copier import PortableCopier


def portable(obj: Any) -> Any:
    """Returns a copy of `obj` on the CPU, without DDP, compile or activation-checkpoint wrappers.

    `obj` is a module, a state dict, or any nesting of them. It is not changed, and later training
    does not change the copy. Sharded tensors are gathered, so every rank must then call this.
    """
    return PortableCopier(snapshot=True).convert(obj)
