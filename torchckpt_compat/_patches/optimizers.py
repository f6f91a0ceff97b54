"""The patches on optimizers and their state dicts."""

from __future__ import annotations

from typing import Any

from .._engine.call import acted
from .._engine.patch import Patch
from .._errors import warn
from .._plan import moments, schedules, unstepped
from .._plan.messages import UNFREEZE
from .._text import listing
from .._torch.modules import parameters_of
from .._torch.tensors import is_sharded
from .calls import DCP, Args, Kwargs, Wrapped, argument
from .dcp_load import AROUND_LOAD, PLANNER

_SCHEDULERS = "torch.optim.lr_scheduler"


def _unflatten(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch looks up each flat key, so the load marks a parameter without state by None."""
    nested = wrapped(*args, **kwargs)
    for state in nested["state"].values():
        if all(value is None for value in state.values()):
            state.clear()
    return nested


def _split(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """`set_state_dict` drops the state of a frozen parameter here."""
    given, kept = argument(args, kwargs, 2, "optim_state_dict"), wrapped(*args, **kwargs)
    names = [name for group in kept["param_groups"] for name in group["params"]]
    dropped = [name for name in names if given["state"].get(name) and name not in kept["state"]]
    optimizer, info = argument(args, kwargs, 1, "optim"), argument(args, kwargs, 3, "info")
    # Torch would go on to shard or broadcast the state, which takes a live tensor for each value.
    is_spread = info.fsdp_modules or getattr(info, "full_state_dict", False)
    if dropped and (is_spread or any(map(is_sharded, parameters_of(optimizer)))):
        warn(f"The optimizer state of {listing(dropped)} is not restored. {UNFREEZE}")
    else:
        kept["state"].update({name: given["state"][name] for name in dropped})
    return kept


def _init_state(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> None:
    """`get_state_dict` and `set_state_dict` make a new optimizer's state with a real step."""
    optimizer = argument(args, kwargs, 0, "optim")
    if optimizer.state:
        return wrapped(*args, **kwargs)
    with unstepped.not_counting_as_a_step(optimizer):
        wrapped(*args, **kwargs)
    if optimizer.state:
        acted("optimizer_state", "made the state of a new optimizer without counting a step")


def _load_state_dict(wrapped: Wrapped, optimizer: Any, args: Args, kwargs: Kwargs) -> Any:
    """Torch gives out state by position, and casts all of it to its parameter's dtype."""
    state_dict = argument(args, kwargs, 0, "state_dict")
    with moments.loading_exactly(optimizer, state_dict):
        result = wrapped(*args, **kwargs)
    schedules.after_loading(optimizer)
    return result


def _build_scheduler(wrapped: Wrapped, scheduler: object, args: Args, kwargs: Kwargs) -> None:
    """A scheduler's constructor sets the rate of step 0, also in an optimizer that was loaded."""
    with schedules.building(scheduler, argument(args, kwargs, 0, "optimizer")):
        wrapped(*args, **kwargs)


def _load_scheduler(wrapped: Wrapped, scheduler: object, args: Args, kwargs: Kwargs) -> Any:
    """A scheduler that goes back to a saved step leaves the rate as its constructor set it."""
    with schedules.loading(scheduler):
        return wrapped(*args, **kwargs)


# DCP needs the template to have exactly the saved optimizer state, which depends on the run.
OPTIMIZER_STATE = Patch(
    upstream="https://github.com/pytorch/pytorch/issues/192224",
    wraps={"torch.optim.optimizer:Optimizer.load_state_dict": _load_state_dict},
    wraps_if_present={
        **PLANNER,
        **AROUND_LOAD,
        f"{DCP}.state_dict:_unflatten_optim_state_dict": _unflatten,
        f"{DCP}.state_dict:_split_optim_state_dict": _split,
        f"{DCP}.state_dict:_init_optim_state": _init_state,
        # The other schedulers leave this work to the base class, or to the schedulers inside them.
        **{
            f"{_SCHEDULERS}:{kind}.__init__": _build_scheduler
            for kind in ("LRScheduler", "SequentialLR", "CyclicLR", "OneCycleLR")
        },
        **{
            f"{_SCHEDULERS}:{kind}.load_state_dict": _load_scheduler
            for kind in ("LRScheduler", "LambdaLR", "MultiplicativeLR")
        },
        "torch.optim.swa_utils:SWALR.load_state_dict": _load_scheduler,
    },
)
