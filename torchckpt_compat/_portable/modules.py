"""Recognises wrappers, and removes what they leave on the modules inside them."""

from __future__ import annotations

import inspect
from typing import Any

from .._torch.tensors import is_a

_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def inner_of(module: Any) -> Any:
    """The module that a wrapper wraps, or None."""
    name = next((child for kind, child in _WRAPPERS.items() if is_a(module, kind)), None)
    return None if name is None else module._modules.get(name)


def refuse_fsdp(module: Any) -> None:
    if is_a(module, "FullyShardedDataParallel") or is_a(module, "FSDPModule"):
        raise TypeError(
            "portable() cannot unwrap an FSDP module. On every rank, call portable("
            "torch.distributed.checkpoint.state_dict.get_model_state_dict(model)) instead."
        )


def tidy(copy: Any, original: Any) -> None:
    """Functions are not copied, so these would still drive the live model or its process group."""
    for name, value in list(vars(copy).items()):
        is_compiled = inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable")
        # As after `model.forward = torch.compile(model.forward)`.
        if is_compiled and getattr(inspect.unwrap(value), "__self__", None) is original:
            del vars(copy)[name]
    for hooks in (vars(copy).get(name, {}) for name in _HOOKS):
        for handle, hook in list(hooks.items()):
            if str(getattr(hook, "__module__", "")).startswith("torch.distributed."):
                del hooks[handle]
