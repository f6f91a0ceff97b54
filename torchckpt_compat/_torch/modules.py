"""The inner parts of modules and optimizers."""

from __future__ import annotations

from typing import Any

import torch


def has_torchs_load_method(value: Any) -> bool:
    """Whether it is a module whose class does not override `load_state_dict`."""
    return getattr(type(value), "load_state_dict", None) is torch.nn.Module.load_state_dict


def has_own_loading_rules(module: Any, key: str) -> bool:
    """Whether the submodule that holds a state dict's key, or one above it, may rewrite the key.

    Torch's own layers do that only for `num_batches_tracked`, which old checkpoints lack.
    """
    *names, last = key.split(".")
    base = torch.nn.Module
    if not has_torchs_load_method(module):
        return True
    while module is not None:
        rule = type(module)._load_from_state_dict
        leaves_it_alone = rule.__module__.startswith("torch.nn.") and last != "num_batches_tracked"
        if rule is not base._load_from_state_dict and not leaves_it_alone:
            return True
        hooks = (getattr(own, "hook", own) for own in module._load_state_dict_pre_hooks.values())
        # The hooks of FSDP and of activation checkpointing only undo their own wrapping.
        homes = (str(getattr(hook, "__module__", "")) for hook in hooks)
        if not all(home.startswith("torch.distributed") for home in homes):
            return True
        module = getattr(module, names.pop(0), None) if names else None
        module = module if isinstance(module, base) else None
    return False


def is_torchs_optimizer(optimizer: Any) -> bool:
    """False for a subclass from elsewhere, whose state may have any layout."""
    return type(optimizer).__module__.startswith("torch.optim.")


def casts_state_to_parameters(optimizer: Any) -> bool:
    """False for an optimizer that may restore its state's dtypes after torch's own loading."""
    kinds = type(optimizer).__mro__
    is_overridden = any(
        "load_state_dict" in vars(k) for k in kinds[: kinds.index(torch.optim.Optimizer)]
    )
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    return not is_overridden and not any(getattr(optimizer, name, None) for name in hooks)


def parameters_of(optimizer: Any) -> list[Any]:
    """In the order that gives them their ids in the state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
