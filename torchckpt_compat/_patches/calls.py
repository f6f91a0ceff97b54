"""Helpers for the calls that patches intercept."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._engine import scopes
from .._engine.patch import Releases, Step, release_of

DCP = "torch.distributed.checkpoint"
_OWN_FRAMES = (
    "torchckpt_compat._engine",
    "torchckpt_compat._patches",
    "wrapt",
    "torch.serialization",
    "torch._dynamo.eval_frame",
)
_FOREIGN_FRAMES = 8  # How many frames another library's wrappers may put between torch and us.

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapped = Callable[..., Any]


def argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    """An argument of a call, whether it was passed by position or by name."""
    return args[position] if position < len(args) else kwargs.get(name, default)


def is_given(args: Args, kwargs: Kwargs, position: int, name: str) -> bool:
    return position < len(args) or name in kwargs


def replaced(
    args: Args, kwargs: Kwargs, position: int, name: str, value: Any
) -> tuple[Args, Kwargs]:
    """Swaps one argument, and leaves it positional or named as the caller wrote it."""
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def with_patches_frozen(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Lets a load end with the patches that it began with."""
    with scopes.freeze_for_thread():
        return wrapped(*args, **kwargs)


def path_of(file: Any) -> str | None:
    """The path itself, or that of an open file."""
    name = os.fspath(file) if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    return name if isinstance(name, str) else None


def targets_up_to_2_2(module: str, function: str, step: Step) -> dict[str, Step]:
    """The targets for DCP's public `save_state_dict` or `load_state_dict`. From 2.3 there are none.

    In 2.1 and in early builds of 2.2, that function does the work. Later it calls a private one,
    which is wrapped instead, so that torch's deprecation warning names the caller's line.
    """

    def unless_private_exists(
        wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs
    ) -> Any:
        if hasattr(sys.modules[f"{DCP}.state_dict_saver"], "_save_state_dict"):
            return wrapped(*args, **kwargs)
        return step(wrapped, instance, args, kwargs)

    is_old = release_of(sys.modules["torch"].__version__) in Releases(before=(2, 3))
    targets = (f"{DCP}:{function}", f"{DCP}.{module}:{function}") if is_old else ()
    return dict.fromkeys(targets, unless_private_exists)


def saved_by_torch() -> bool:
    """Whether the running `torch.save` is torch's own call, as for a DCP item or a storage."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module(frame).startswith(_OWN_FRAMES):
        frame = frame.f_back
    outermost = type(sys.modules["torch"].save).__module__ == "torchckpt_compat._engine.wrapper"
    for _ in range(1 if outermost else _FOREIGN_FRAMES):
        if frame is None:
            break
        if _module(frame).partition(".")[0] == "torch":
            # Torch also calls functions that the user hands it, as `spawn` does.
            return "save" in frame.f_code.co_names
        frame = frame.f_back
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
