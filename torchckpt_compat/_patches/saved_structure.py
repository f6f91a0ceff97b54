"""DCP reads only what the template already has, and turns its keys into strings."""

from __future__ import annotations

import copy
from typing import Any

from .._engine.patch import Patch
from .._tree.containers import substitute
from .._tree.opaque import Opaque
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced
from ._loading import AROUND_LOAD
from ._planner import PLANNER
from ._saving import AROUND_SAVE


def _check_paths(wrapped: Wrapped, planner: Any, args: Args, kwargs: Kwargs) -> None:
    """The consolidating planner builds every saved path, whatever its indices claim."""
    from .._formats.manifest import refuse_absurd_paths
    from .._formats.metadata import manifest_of

    metadata = argument(args, kwargs, 1, "metadata")
    if metadata is not None:
        refuse_absurd_paths(manifest_of(metadata).root, "")
    wrapped(*args, **kwargs)


def _stage_opaque(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """Torch 2.3's `async_save` neither accepts nor copies a type such as `opaque`."""
    state = argument(args, kwargs, 0, "state_dict")
    if "type_check" not in kwargs:
        staged = substitute(state, lambda v: copy.deepcopy(v) if type(v) is Opaque else v)
        if staged is not state:
            args, kwargs = replaced(args, {**kwargs, "type_check": False}, 0, "state_dict", staged)
    return wrapped(*args, **kwargs)


PATCH = Patch(
    name="saved_structure",
    upstream="https://github.com/pytorch/pytorch/issues/153842",
    waits_for=DCP,
    wraps=PLANNER,
    wraps_if_present={
        **AROUND_LOAD,
        **AROUND_SAVE,  # For `per_rank`.
        f"{DCP}.default_planner:_EmptyStateDictLoadPlanner.set_up_planner": _check_paths,
        f"{DCP}.format_utils:_EmptyStateDictLoadPlanner.set_up_planner": _check_paths,
        f"{DCP}.state_dict_saver:_offload_state_dict_to_cpu": _stage_opaque,
    },
)
