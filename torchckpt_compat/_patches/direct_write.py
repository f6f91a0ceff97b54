"""DCP calls `torch.save` for each tensor, and keeps its copies until the shard is closed."""

from .._engine.patch import Patch
from ._calls import DCP
from ._saving import AROUND_SAVE
from ._transferring import WRITE

PATCH = Patch(name="direct_write", waits_for=DCP, wraps={}, wraps_if_present=AROUND_SAVE | WRITE)
