"""DCP fails on the keys that torch added to or removed from its optimizers and schedulers."""

from .._engine.patch import Patch
from ._calls import DCP
from ._loading import AROUND_LOAD
from ._planner import PLANNER

PATCH = Patch(
    name="drifted_keys",
    upstream="https://github.com/pytorch/pytorch/issues/146157",
    waits_for=DCP,
    wraps=PLANNER,
    wraps_if_present=AROUND_LOAD,
)
