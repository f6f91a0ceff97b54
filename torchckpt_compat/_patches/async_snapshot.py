"""`async_save` may not copy CPU tensors, loses structure, and shares the training group."""

from .._engine.patch import Patch, Releases
from ._calls import DCP
from ._saving import AROUND_SAVE

PATCH = Patch(
    name="async_snapshot",
    torch=Releases(since=(2, 3)),
    waits_for=DCP,
    wraps={f"{DCP}:async_save": AROUND_SAVE[f"{DCP}:async_save"]},
    wraps_if_present=AROUND_SAVE,
)
