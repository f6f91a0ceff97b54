"""A DCP folder keeps no empty dicts, key types or order, and nothing ties a shard to its save."""

from .._engine.patch import Patch
from ._calls import DCP
from ._saving import GUARDED_SAVE

PATCH = Patch(
    name="recorded_save",
    upstream="https://github.com/pytorch/pytorch/issues/153842",
    waits_for=DCP,
    wraps={},
    wraps_if_present=GUARDED_SAVE,
)
