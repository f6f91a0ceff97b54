"""DCP moves each GPU tensor through new, pageable host memory.

This lets `direct_read`, `direct_write` and `async_snapshot` take CUDA tensors too, through two
pinned buffers. It has no wrapper of its own.
"""

from .._engine.patch import Patch
from ._calls import DCP

PATCH = Patch(name="cuda_transfer", waits_for=DCP, wraps={})
