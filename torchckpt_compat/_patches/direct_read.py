"""DCP unpickles each item into a new tensor and then copies it, one item at a time."""

from .._engine.patch import Patch
from ._calls import DCP
from ._loading import AROUND_LOAD
from ._transferring import READ, READ_IF_PRESENT

PATCH = Patch(
    name="direct_read", waits_for=DCP, wraps=READ, wraps_if_present=AROUND_LOAD | READ_IF_PRESENT
)
