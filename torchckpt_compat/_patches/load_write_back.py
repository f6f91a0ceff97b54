"""`dcp.load` drops top-level values up to 2.3, and replaces a `Stateful` in 2.4 and 2.5."""

from __future__ import annotations

import sys
from typing import Any

from .._engine.patch import Patch, Releases
from .._engine.report import acted
from .._text import listing
from ._calls import DCP, Args, Kwargs, Wrapped, argument, replaced


class _Slot:
    """Every release treats a `Stateful` well enough: it asks for the state and hands it back."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, value: Any) -> None:
        self.value = value


def _write_back(wrapped: Wrapped, instance: object, args: Args, kwargs: Kwargs) -> Any:
    state = argument(args, kwargs, 0, "state_dict")
    if not hasattr(state, "items"):
        return wrapped(*args, **kwargs)
    stateful = sys.modules[f"{DCP}.stateful"].Stateful
    slots = {key: _Slot(value) for key, value in state.items() if not isinstance(value, stateful)}
    stand_in = {**state, **slots}
    args, kwargs = replaced(args, kwargs, 0, "state_dict", stand_in)
    result = wrapped(*args, **kwargs)
    # What torch left in the stand-in shows what it would have left in the caller's dict.
    corrected = [key for key in state if key not in slots and stand_in[key] is not state[key]]
    for key, slot in slots.items():
        if slot.value is not state[key]:
            corrected += [key] if stand_in[key] is slot else []
            state[key] = slot.value
    if corrected:
        acted(PATCH.name, f"left the right objects under {listing(corrected)}")
    return result


# No probe: it would have to run `dcp.load`, which joins the program's process group.
PATCH = Patch(
    name="load_write_back",
    torch=Releases(since=(2, 2), before=(2, 6)),
    upstream="https://github.com/pytorch/pytorch/issues/125528",
    waits_for=DCP,
    wraps={f"{DCP}:load": _write_back, f"{DCP}.state_dict_loader:load": _write_back},
)
